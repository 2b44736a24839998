"""Files of a model folder or a hub repository."""

from pathlib import Path

from transformers.utils import cached_file

from samestep.errors import InputError, first_line


def find_file(name: str, file: str) -> Path | None:
    """The local path of `file`, downloaded if need be, or None if the model has no such file."""
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise InputError(f"{name}: no such folder")
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is not a folder, and the hub does not give it: {first_line(error)}") from None
    return None if found is None else Path(found)
