"""Imports the optional packages that audio needs."""

import importlib
from typing import Any

from samestep.errors import InputError, first_line


def need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise InputError(f"audio needs the {package} package: pip install soundfile soxr jiwer") from None
    except OSError as error:  # soundfile without its C library
        raise InputError(f"{package} cannot be loaded ({first_line(error)}); install libsndfile") from None


def check_installed() -> None:
    """Call it before a run, which would otherwise notice a missing jiwer only at its first evaluation."""
    for package in ("soundfile", "soxr", "jiwer"):
        need(package)
