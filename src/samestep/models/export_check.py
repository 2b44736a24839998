"""Comparing a written export with its base model. It reads both folders, and trusts nothing that wrote them."""

import logging
from pathlib import Path

from samestep.errors import some
from samestep.models.base_files import BaseFiles, read_json
from samestep.models.export_files import PROCESSOR_FILES, TOKENIZER_FILES, matching

log = logging.getLogger(__name__)

_RESIZES = "it resizes"
# An export has weights and a model card of its own.
_NOT_EXPECTED = (
    ".*", "readme*.md", "samestep.json", "*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack",
    "*.ot", "*.onnx", "*.tflite", "*.gguf",
)  # fmt: skip


def differences(base: BaseFiles, folder: Path, *, tensors: bool, tokenizer: bool) -> tuple[list[str], list[str]]:
    """How the export differs for a program that loads it, and the base's other files that it lacks.

    `tensors` and `tokenizer` say whether the run took these from the base.
    """
    export, found = BaseFiles(str(folder)), []
    is_whole = "config.json" in export.files
    if is_whole:
        before, now = (read_json(each.path("config.json")).get("architectures") for each in (base, export))
        if before and before != now:
            found.append(f"its class is {some(now or ['not named'])}, and the base's is {some(before)}")
    if is_whole and tensors:
        if missing := sorted(base.tensors.keys() - export.tensors.keys()):
            found.append(f"it lacks the tensors {some(missing)}")
        if extra := sorted(export.tensors.keys() - base.tensors.keys()):
            found.append(f"it adds the tensors {some(extra)}")
        old, new = base.shapes(), export.shapes()
        if resized := [
            f"{key} from {old[key]} to {new[key]}" for key in sorted(old) if new.get(key, old[key]) != old[key]
        ]:
            found.append(f"{_RESIZES} {some(resized)}")
    absent = set(base.files) - {*export.files, "config.json", *matching(base.files, _NOT_EXPECTED)}
    absent -= set() if tokenizer else {*matching(absent, TOKENIZER_FILES)}
    if needed := matching(sorted(absent), (*TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json")):
        found.append(f"it lacks the files {some(needed, 8)}")
    return found, sorted(absent - {*needed})


def check_export(base: BaseFiles, folder: Path, *, tensors: bool, tokenizer: bool) -> None:
    found, others = differences(base, folder, tensors=tensors, tokenizer=tokenizer)
    left_out = f". Left out, since no loader is known to read them: {some(others, 8)}" if others else ""
    if found:
        expected = all(each.startswith(_RESIZES) for each in found)  # as added tokens do
        level = logging.INFO if expected else logging.WARNING
        log.log(level, f"The export differs from {base.name}: {'; '.join(found)}{left_out}")
    else:
        is_whole = (folder / "config.json").exists()
        same = "class, tensors and files" if is_whole and tensors else "class and files" if is_whole else "files"
        log.info(f"The export matches {base.name} in its {same}{left_out}")
