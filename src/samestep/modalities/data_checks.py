"""Refusing the keys of `data` that do not fit what a row is under the run's objective."""

from samestep.config import Config
from samestep.data.source_files import SourceFiles
from samestep.errors import InputError


def check_pairs(config: Config, source: SourceFiles) -> None:
    data, impossible = config.data, f"is not possible with objective.kind = {config.objective.kind}"
    if data.packing not in ("auto", "none"):
        raise InputError(
            f"data.packing = {data.packing} {impossible}, where a row is one pair; "
            "leave it out. No padding is computed either way"
        )
    if data.overlong == "split":
        raise InputError(f"data.overlong = split {impossible}; use cut, drop or error")
    if source.reading.train_on == "each_turn":
        raise InputError(f"data.train_on = each_turn {impossible}; use answers")


def check_whole_documents(config: Config) -> None:
    for key, value in (("packing", "concat"), ("overlong", "split")):
        if getattr(config.data, key) == value:
            raise InputError(
                f"data.{key} = {value} is not possible with objective.kind = {config.objective.kind}, "
                "whose reference scores each record as one document; leave it out"
            )


def check_single_rows(config: Config, source: SourceFiles, row: str) -> None:
    data, kind = config.data, f"objective.kind = {config.objective.kind}"
    unusable = {
        "data.packing": data.packing not in ("auto", "none") and data.packing,
        "data.overlong": data.overlong == "split" and data.overlong,
        "data.train_on": source.reading.train_on != "answers" and source.reading.train_on,
    }
    for key, value in ((key, value) for key, value in unusable.items() if value):
        raise InputError(f"{key} = {value} is not possible with {kind}, where a row is {row}; leave it out")
