"""The files beside an export's weights: the base model's tokenizer, processor, code and license.

transformers 5 saves a tokenizer in a form of its own, without the SentencePiece model and under class names that
older readers refuse. So an export gets the base's files, with the run's changes written into them.
"""

import logging
import shutil
import tempfile
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from samestep.errors import InputError
from samestep.export.base_files import TEMPLATES_FOLDER, BaseFiles, files_in, read_json, write_json
from samestep.models.tokenizer import read_tokenizer

log = logging.getLogger(__name__)

_SETTINGS, _VOCABULARY = "tokenizer_config.json", "tokenizer.json"
_TEMPLATES = ("chat_template.jinja", f"{TEMPLATES_FOLDER}/*.jinja")
TOKENIZER_FILES = (
    _SETTINGS, _VOCABULARY, "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt",
    "tokenizer.model*", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "*.tiktoken", "tekken.json",
    "normalizer.json", "chat_template.json", *_TEMPLATES,
)  # fmt: skip
PROCESSOR_FILES = ("processor_config.json", "*preprocessor_config.json", "audio_tokenizer_config.json")
_LICENSES = ("licen[cs]e*", "notice*", "use_policy*")
# These describe how a tokenizer was saved or loaded, or are handled separately.
_NOT_SETTINGS = {
    "tokenizer_class", "processor_class", "auto_map", "backend", "is_local", "local_files_only", "chat_template",
    "added_tokens_decoder", "extra_special_tokens", "model_specific_special_tokens",
}  # fmt: skip
_PROBE = " It's 12345.6 km\tto Zürich,  or 北京?\n\n"


def matching(files: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Returns the files that match any pattern. A `*` does not match a `/`."""
    return [
        file
        for file in files
        if any(fnmatchcase(file.lower(), pattern) and file.count("/") == pattern.count("/") for pattern in patterns)
    ]


def copy_files(source: BaseFiles, files: Iterable[str], folder: Path) -> None:
    """Copies files without their permissions, since the source may be read-only."""
    for file, path in {file: source.path(file) for file in files}.items():
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / file)


def copy_licenses(source: BaseFiles, folder: Path) -> None:
    copy_files(source, matching(source.files, _LICENSES), folder)


def write_tokenizer(source: BaseFiles, saved: Path, folder: Path, trust_remote_code: bool = False) -> None:
    """Replaces the tokenizer in `folder` with the files of `source`, edited to match the run's, which is in `saved`."""
    trained = read_tokenizer(str(saved), trust_remote_code)
    if trained is None or not (files := matching(source.files, TOKENIZER_FILES)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        saved_files = matching(files_in(folder), ("config.json", "*.py", _VOCABULARY, _SETTINGS))
        copy_files(BaseFiles(str(folder)), saved_files, draft)
        copy_files(source, files, draft)
        # An adapter has no config.json to infer the class from.
        if "tokenizer_class" not in (settings := read_json(draft / _SETTINGS)):
            tokenizer_class = read_json(folder / _SETTINGS)["tokenizer_class"]
            write_json(draft / _SETTINGS, settings | {"tokenizer_class": tokenizer_class})
        loaded = read_tokenizer(scratch, trust_remote_code)
        if _write_changes(loaded, trained, saved, draft):
            loaded = read_tokenizer(scratch, trust_remote_code)
        if _behavior(loaded) != _behavior(trained):
            raise InputError("they do not give the tokenizer that the run used, which the export has in their place")
        for file in matching(files_in(folder), TOKENIZER_FILES):
            (folder / file).unlink()
        copy_files(BaseFiles(scratch), matching(files_in(draft), TOKENIZER_FILES), folder)


def make_tokenizer_portable(folder: Path) -> None:
    """Renames what transformers 5 has saved, so that transformers 4 can load it too."""
    if (file := folder / _SETTINGS).exists():
        settings = read_json(file)
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        write_json(file, settings)


def write_processor(source: BaseFiles, options: Collection[str], folder: Path) -> None:
    """Copies the processor files. `options` are the keys of `model.processor`, which keep the run's values."""
    processor_file = folder / "processor_config.json"
    saved = read_json(processor_file) if options and processor_file.exists() else {}
    files = [file for file in matching(source.files, PROCESSOR_FILES) if not (options and (folder / file).exists())]
    copy_files(source, files, folder)
    for file in files:
        parts = ("video_processor",) if file.startswith("video") else ("image_processor", "feature_extractor")
        chosen = {key: value for part in parts for key, value in saved.get(part, {}).items() if key in options}
        if chosen:
            write_json(folder / file, read_json(folder / file) | chosen)


def copy_code(sources: Iterable[BaseFiles], folder: Path) -> None:
    """Copies the Python files that an `auto_map` names, and those that they import. None of them is run."""
    source_of = {file: source for source in sources for file in source.files}
    pending = [module for file in _with_auto_map(folder) for module in _modules(read_json(file)["auto_map"])]
    while pending:
        if (file := f"{pending.pop()}.py") in source_of and not (folder / file).exists():
            copy_files(source_of[file], [file], folder)
            pending += get_relative_imports(folder / file)


def drop_missing_code(folder: Path) -> None:
    """Removes an `auto_map` whose files are missing, since it would break loading with trust_remote_code."""
    for file in _with_auto_map(folder):
        fields = read_json(file)
        if missing := [module for module in _modules(fields["auto_map"]) if not (folder / f"{module}.py").exists()]:
            log.warning(f"The export's {file.name} has no auto_map, since the base's {missing[0]}.py is not there")
            write_json(file, {key: value for key, value in fields.items() if key != "auto_map"})


def _with_auto_map(folder: Path) -> list[Path]:
    files = [folder / file for file in matching(files_in(folder), ("config.json", _SETTINGS, *PROCESSOR_FILES))]
    return [file for file in files if read_json(file).get("auto_map")]


def _modules(auto_map: Any) -> list[str]:
    """Lists the modules in an `auto_map`, except those of other repositories (REPOSITORY--MODULE.CLASS)."""
    if isinstance(auto_map, str):
        return [] if "--" in auto_map else [auto_map.rpartition(".")[0]]
    entries = auto_map.values() if isinstance(auto_map, dict) else auto_map or ()
    return [module for entry in entries for module in _modules(entry)]


def _write_changes(loaded: Any, trained: Any, saved: Path, draft: Path) -> bool:
    """Edits the base's files in `draft`, which load as `loaded`, to match `trained`. Returns whether any changed."""

    def value(tokenizer: Any, key: str) -> str:
        return str(getattr(tokenizer, key, tokenizer.init_kwargs.get(key)))

    written = read_json(saved / _SETTINGS)
    keys = [key for key in written if key not in _NOT_SETTINGS and value(loaded, key) != value(trained, key)]
    changes = {key: written[key] for key in keys}
    _update(draft / "special_tokens_map.json", {key: changes[key] for key in keys if key.endswith("_token")})

    tokens = {number: token.__getstate__() for number, token in trained.added_tokens_decoder.items()}
    if added := {number: token for number, token in tokens.items() if number not in loaded.added_tokens_decoder}:
        changes["added_tokens_decoder"] = {str(number): token for number, token in tokens.items()}
        _update(draft / "added_tokens.json", {token["content"]: number for number, token in added.items()})
        if (draft / _VOCABULARY).exists():
            listed = read_json(draft / _VOCABULARY).get("added_tokens", [])
            _update(draft / _VOCABULARY, {"added_tokens": listed + [{"id": n} | token for n, token in added.items()]})
    _update(draft / _SETTINGS, changes)
    if changes.keys() & {"bos_token", "eos_token"} and (saved / _VOCABULARY).exists():  # which it may add to each text
        _update(draft / _VOCABULARY, {"post_processor": read_json(saved / _VOCABULARY)["post_processor"]})

    if new_template := loaded.chat_template != trained.chat_template:
        for file in matching(files_in(draft), _TEMPLATES):
            (draft / file).unlink()
        copy_files(BaseFiles(str(saved)), matching(files_in(saved), _TEMPLATES), draft)
        settings, template = read_json(draft / _SETTINGS), trained.chat_template
        is_single = isinstance(template, str)
        if settings.pop("chat_template", None) is not None:
            write_json(draft / _SETTINGS, settings | ({"chat_template": template} if is_single else {}))
        if is_single:
            _update(draft / "chat_template.json", {"chat_template": template})
        else:
            (draft / "chat_template.json").unlink(missing_ok=True)
    if added or new_template:  # Mistral's own format has its tokens and its template built in
        (draft / "tekken.json").unlink(missing_ok=True)
    return bool(changes or new_template)


def _update(file: Path, changes: dict[str, Any]) -> None:
    if changes and file.exists():
        write_json(file, read_json(file) | changes)


def _behavior(tokenizer: Any) -> tuple[Any, ...]:
    special = {number: token.special for number, token in tokenizer.added_tokens_decoder.items()}
    ids = tokenizer(_PROBE + (tokenizer.eos_token or "") + _PROBE)["input_ids"]
    return tokenizer.get_vocab(), special, tokenizer.special_tokens_map, tokenizer.chat_template, ids
