"""Resolves a config's sources to files, reading options and names."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath

from samestep.config import schema
from samestep.data.examples import Annotated, BadRecord, Chat, Example, Pair
from samestep.data.locations import TOKEN_KINDS, File, dataset_files, dataset_originals, find_files
from samestep.data.readers import read_records
from samestep.data.readers.base import Reading, Request
from samestep.data.tokenizing import read_as
from samestep.errors import InputError

_PEEKED_FILES, PEEKED_RECORDS = 10, 100


@dataclass(frozen=True)
class SourceFiles:
    files: list[File]
    reading: Reading

    @classmethod
    def of(cls, source: schema.Source, data: schema.Data, split: str) -> "SourceFiles":
        """The source's options override those of `data`. `split` is used for a Hugging Face dataset that names none."""
        options = {
            name: getattr(source if getattr(source, name) is not None else data, name) for name in schema.READING
        }
        options["chat_template_kwargs"] = data.chat_template_kwargs | options["chat_template_kwargs"]
        del options["max_records"]
        if source.dataset is None:
            files = find_files(str(source.path))
        elif options["stream"] and split == "train":
            files = dataset_originals(source.dataset, source.subset, source.split or split)
            options["text_unit"] = "line"  # as `datasets` reads text files
        else:
            files = dataset_files(source.dataset, source.subset, source.split or split)
        reading, limit = Reading(**options), source.max_records or (data.max_records if split == "train" else None)
        return cls(files if limit is None else _with_first_records(files, reading, limit), reading)

    def begins_with_chats(self) -> bool:
        return any(isinstance(example, Chat) for example in self.first_examples())

    def first_examples(self) -> Iterator[Example]:
        """Those of the first records of the first files. A pair gives its chosen side."""
        reading = replace(self.reading, stream=True)
        for file in self.files[:_PEEKED_FILES]:
            if file.has_columns:
                with closing(read_records(Request(file, reading, lambda note: None))) as records:
                    for record in islice(records, PEEKED_RECORDS):
                        with suppress(BadRecord):
                            example = read_as(record.value, reading)[0]
                            example = example.example if isinstance(example, Annotated) else example
                            yield example.chosen if isinstance(example, Pair) else example


def _with_first_records(files: list[File], reading: Reading, limit: int) -> list[File]:
    """The files that hold the first `limit` records. The last of them is read in part."""
    for index, file in enumerate(files[:-1]):
        if file.kind in TOKEN_KINDS:
            raise InputError(f"max_records takes one token file, and {file} is one of {len(files)}; name that alone")
        with closing(read_records(Request(replace(file, max_records=limit), reading, lambda note: None))) as records:
            if (count := sum(1 for _ in records)) == limit:
                return [*files[:index], replace(file, max_records=limit)]
        limit -= count
    return [*files[:-1], replace(files[-1], max_records=limit)]


def names_of(sources: Sequence[schema.Source]) -> list[str]:
    """Each source's `name`. The default is its file's stem, or its full path if two sources share a stem."""
    paths = [
        str(File(source.path or f"{source.dataset}/{source.subset or ''}/{source.split or ''}")) for source in sources
    ]
    short = [next((part for part in PurePosixPath(path).parts[::-1] if "*" not in part), path) for path in paths]
    short = [name.partition(".")[0] or name for name in short]
    return [
        source.name or (name if short.count(name) == 1 else path)
        for source, name, path in zip(sources, short, paths, strict=True)
    ]
