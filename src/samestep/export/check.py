"""Compares a written export with its base model. It reads both folders, independently of the code that wrote them."""

import logging
from pathlib import Path

from samestep.errors import some
from samestep.export.base_files import BaseFiles, read_json
from samestep.export.files import PROCESSOR_FILES, TOKENIZER_FILES, matching

log = logging.getLogger(__name__)

_RESIZES = "it resizes"
# An export has weights and a model card of its own.
_NOT_EXPECTED = (
    ".*", "readme*.md", "samestep.json", "*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack",
    "*.ot", "*.onnx", "*.tflite", "*.gguf",
)  # fmt: skip


def differences(base: BaseFiles, folder: Path, *, tensors: bool, tokenizer: bool) -> tuple[list[str], list[str]]:
    """Returns the differences that affect loading the export, and the base's other files that it lacks.

    `tensors` and `tokenizer` say whether the run took these from the base.
    """
    export, problems = BaseFiles(str(folder)), []
    is_full_model = "config.json" in export.files
    if is_full_model:
        before, now = (read_json(item.path("config.json")).get("architectures") for item in (base, export))
        if before and before != now:
            problems.append(f"its class is {some(now or ['not named'])}, and the base's is {some(before)}")
    if is_full_model and tensors:
        if missing := sorted(base.tensors.keys() - export.tensors.keys()):
            problems.append(f"it lacks the tensors {some(missing)}")
        if extra := sorted(export.tensors.keys() - base.tensors.keys()):
            problems.append(f"it adds the tensors {some(extra)}")
        old, new = base.shapes(), export.shapes()
        changed = [key for key in sorted(old) if new.get(key, old[key]) != old[key]]
        if resized := [f"{key} from {old[key]} to {new[key]}" for key in changed]:
            problems.append(f"{_RESIZES} {some(resized)}")
    absent = set(base.files) - {*export.files, "config.json", *matching(base.files, _NOT_EXPECTED)}
    absent -= set() if tokenizer else {*matching(absent, TOKENIZER_FILES)}
    if needed := matching(sorted(absent), (*TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json")):
        problems.append(f"it lacks the files {some(needed, 8)}")
    return problems, sorted(absent - {*needed})


def check_export(base: BaseFiles, folder: Path, *, tensors: bool, tokenizer: bool) -> None:
    problems, other_files = differences(base, folder, tensors=tensors, tokenizer=tokenizer)
    left_out = f". Left out, since no loader is known to read them: {some(other_files, 8)}" if other_files else ""
    if problems:
        expected = all(item.startswith(_RESIZES) for item in problems)  # added tokens resize the embeddings
        level = logging.INFO if expected else logging.WARNING
        log.log(level, f"The export differs from {base.name}: {'; '.join(problems)}{left_out}")
    else:
        is_full_model = (folder / "config.json").exists()
        same = (
            "class, tensors and files" if is_full_model and tensors else "class and files" if is_full_model else "files"
        )
        log.info(f"The export matches {base.name} in its {same}{left_out}")
