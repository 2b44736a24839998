"""Files of a model folder or a Hub repository.

The Hub's client retries a failed request. If the Hub stays unavailable, the local cache is used in its place, so
that a downloaded model works offline. An error about a missing file then names the outage.

Wherever a name is taken, REPOSITORY@REVISION selects a branch, a tag or a commit.
"""

import logging
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, list_repo_files, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from samestep.errors import InputError, first_line
from samestep.storage.remote import http_status, hub_outage, retrying

log = logging.getLogger(__name__)

# For this long after an outage only the cache is used, or every optional file would wait for its own retries.
_CACHE_ONLY_SECONDS = 300
_MAIN_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "adapter_config.json")
_outages: dict[str, tuple[float, str]] = {}  # repository -> (when its last request failed, why)


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository and the revision. A folder has no revision, even if its path has an @."""
    repository, _, revision = name.partition("@")
    return (name, None) if is_folder(name) else (repository, revision or None)


def is_folder(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).is_dir()


def refuse_run_folder(name: str, role: str) -> None:
    if Path(name, "run.json").is_file() and not Path(name, "config.json").exists():
        raise InputError(f"{role} {name} is a run folder; its model is {Path(name, 'model')}")


def pinned(name: str) -> str:
    """REPOSITORY@COMMIT, which names the same files even after its branch has moved. A folder's name is unchanged."""
    for file in () if is_folder(name) else ("config.json", "adapter_config.json"):
        if path := find_file(name, file):
            return f"{split_revision(name)[0]}@{path.parent.name}"  # the cache has a folder for each commit
    return name


def cached_file(name: str, file: str) -> Path | None:
    """A file of a Hub repository, if it has been downloaded."""
    repository, revision = split_revision(name)
    cached = try_to_load_from_cache(repository, file, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def find_file(name: str, file: str) -> Path | None:
    """The local path of `file`, downloaded if need be, or None if the model has no such file."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"{name}: no such folder")
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    repository, revision = split_revision(name)
    if not _recent_outage(name):
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the errors of the Hub's client and of its HTTP library share no narrower class
            if isinstance(error, LocalEntryNotFoundError) and http_status(error.__cause__) == 404:
                return None  # a mirror's plain 404, without the Hub's own error code
            if not (cause := hub_outage(error)):
                problem = first_line(error.__cause__ or error)
                raise InputError(f"{name} is not a folder, and the Hub does not provide it: {problem}") from None
            if not any(cached_file(name, main) for main in _MAIN_FILES):
                raise _unavailable(name, cause) from None
            _outages[repository] = time.monotonic(), cause
            if not is_offline_mode():
                log.warning(f"The Hub is unavailable ({cause}), so only the cached files of {name} are used")
    return cached_file(name, file)


def missing_file_error(name: str, message: str) -> InputError:
    """The error for a file that `find_file` did not find: `message`, unless an outage may be the real cause."""
    cause = _recent_outage(name)
    return _unavailable(name, cause) if cause else InputError(message)


def list_files(name: str) -> list[str]:
    """The files of a Hub repository. Raises OSError if the Hub does not list them."""
    if cause := _recent_outage(name):
        raise OSError(cause)
    repository, revision = split_revision(name)
    return retrying(name, lambda: list_repo_files(repository, revision=revision))


def from_pretrained(kind: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """Load a transformers model, tokenizer or processor. Given True or False, transformers never prompts."""
    (repository, revision), cause = split_revision(name), _recent_outage(name)
    options |= {"revision": revision, "trust_remote_code": trust_remote_code, "local_files_only": bool(cause)}
    try:
        return kind.from_pretrained(repository, **options)
    except (OSError, ValueError) as error:
        if cause := cause or hub_outage(error):
            raise _unavailable(name, cause) from None
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise untrusted_code_error(name) from None
        raise


def untrusted_code_error(name: str) -> InputError:
    return InputError(
        f"{name} needs its own Python code to run. If you have read that code and trust it, "
        "set model.trust_remote_code=true, or give samestep generate --trust-remote-code"
    )


def _recent_outage(name: str) -> str | None:
    when, cause = _outages.get(split_revision(name)[0], (0, None))
    return cause if time.monotonic() - when < _CACHE_ONLY_SECONDS else None


def _unavailable(name: str, cause: str) -> InputError:
    return InputError(f"the Hub is unavailable ({cause}), and the local cache lacks files of {name}")
