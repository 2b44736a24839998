"""The sets of a classifier or a reward model, and the labels that follow from them."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from samestep.checkpoint.run_folder import RunFolder
from samestep.config import Config, schema
from samestep.config.schema.objective import BooleanName
from samestep.data import announcements
from samestep.data.encoder import Encoder
from samestep.data.examples import BadRecord
from samestep.data.labels import (
    REGRESSION,
    SINGLE_LABEL,
    LabelColumn,
    Labels,
    class_names_in,
    infer_problem_type,
    is_whole_number,
    likely_mistakes,
    names_in,
)
from samestep.data.locations import File
from samestep.data.rows import RowRules, Rows
from samestep.data.sampler import Sampler
from samestep.data.scored import ScoredEncoder
from samestep.data.source_files import SourceFiles
from samestep.data.sources import Source
from samestep.data.splits import Split
from samestep.data.token_dataset import Document, TokenDataset
from samestep.errors import InputError, RunError, some
from samestep.modalities.datasets import DEFAULT_SEQ_LEN, Datasets, EvalSets
from samestep.modalities.model_spec import SCORE_HEAD
from samestep.modalities.scored.model_spec import LABELS_ORDERED, ScoredModelSpec
from samestep.models.architecture import position_limit
from samestep.types import Needs

log = logging.getLogger(__name__)

_FEW_LABELS = 20
_POSITIONS = "a whole number is a position among them, counted from 0"


class ScoredDatasets(Datasets):
    """Each row is one document, or one pair."""

    model_class = ScoredModelSpec
    model: ScoredModelSpec

    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        super().__init__(config, needs)
        data = config.data
        self._impossible = f"is not possible with objective.kind = {config.objective.kind}, which scores whole texts"
        if data.packing not in ("auto", "none"):
            raise InputError(f"data.packing = {data.packing} {self._impossible}; leave it out")
        if data.overlong == "split":
            raise InputError(f"data.overlong = split {self._impossible}; use cut, drop or error")

    @cached_property
    def seq_len(self) -> int:
        if self.config.data.seq_len != "auto" or not self.config.model.name:
            return super().seq_len
        return min(DEFAULT_SEQ_LEN, self.model.positions or DEFAULT_SEQ_LEN)

    @cached_property
    def encoder(self) -> Encoder:
        cut_at = self.seq_len if self.config.data.overlong == "cut" else None
        return ScoredEncoder(self.tokenizer, "set model.tokenizer to a model that has one, or to bytes", cut_at)

    @cached_property
    def last_tokens(self) -> set[int]:
        """The tokens that the documents end with. Of a stream, those of its first block."""
        tokens: set[int] = set()
        for rows in self._prepared:
            starts, lengths = rows.example_spans()
            tokens.update(np.unique(rows.dataset.tokens[starts + lengths - 1]).tolist())
        return tokens

    def _files_of(self, source: schema.Source, split: str) -> SourceFiles:
        files = super()._files_of(source, split)
        if files.reading.train_on != "answers":
            raise InputError(f"data.train_on = {files.reading.train_on} {self._impossible}; leave it out")
        return replace(files, reading=replace(files.reading, scored=True))

    def _rules(self, share: Split | None = None) -> RowRules:
        return replace(super()._rules(share), packing="none")

    def _announce_template_use(self, sources: Sequence[Source]) -> None:
        for source in sources if self.needs.pairs else ():
            announcements.warn_of_plain_prompts(source.name, source.rows.dataset)

    def _check(self, rows: Rows) -> None:
        has_limit = not self.model.is_decoder and position_limit(self.model.architecture.config)
        if has_limit and rows.longest_document > (positions := self.model.positions or 0):
            problem = f"a document has {rows.longest_document} tokens, and the model takes {positions}"
            raise InputError(f"{problem}; set data.seq_len={positions}")
        super()._check(rows)


class PairDatasets(ScoredDatasets):
    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        super().__init__(config, needs)
        stored = self.model.stored_labels
        self.model.use_labels(Labels(REGRESSION, stored.names if stored and len(stored.names) == 1 else ("reward",)))


class LabeledDatasets(ScoredDatasets):
    """The labels are those of the training rows, so that neither the layout nor the held-out sets change the model."""

    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        super().__init__(config, needs)
        self._class_names: dict[File, tuple[str, ...]] = {}
        self._columns: WeakKeyDictionary[TokenDataset, LabelColumn] = WeakKeyDictionary()

    @cached_property
    def labels(self) -> Labels:
        """An evaluation outside a run takes those of the run's checkpoints, or else those of the model."""
        stored = None if self.trains else _labels_of_run(self.config)
        if stored is None and not self._train_specs and (stored := self.model.stored_labels) is None:
            raise InputError(
                f"{self.config.model.name} is no classifier, and there is no data.train to take labels from"
            )
        if stored is None:
            _ = self.train
            return self.labels
        if stored.has_positions:
            log.info(f"Labels: {some(stored.names, 8)}; {_POSITIONS}")
        self.model.use_labels(stored)
        return stored

    @cached_property
    def train(self) -> Sampler:
        sampler = super().train
        if "labels" not in vars(self):
            self.labels = self._labels_for([source.rows for source in sampler.sources])
        for source in sampler.sources:
            self._check_training_labels(source.rows)
        return sampler

    def label_of(self, document: Document) -> tuple[Any, LabelColumn]:
        return document.annotation["label"], self._column(document.dataset)

    def _labels_for(self, parts: Sequence[Rows]) -> Labels:
        settings, stored = self.config.objective, self.model.stored_labels
        found = [(value, self._column(rows.dataset)) for rows in parts for value, _, _ in _distinct_labels(rows)]
        problem_type, reason = settings.problem_type, "objective.problem_type says so"
        if problem_type == "auto":
            problem_type, reason = infer_problem_type([value for value, _ in found])
            reason += " (objective.problem_type overrides this)"
        in_data = names_in(found, problem_type)
        _check_quoted(settings.labels, in_data)
        names = tuple(map(str, settings.labels)) or in_data
        is_ordered = bool(settings.labels) or any(column.class_names for _, column in found)
        if stored and not settings.labels and _agree(stored, Labels(problem_type, names)):
            is_ordered |= set(names) != set(stored.names)  # the data has the indices of the model's labels
            names = stored.names
        if problem_type == SINGLE_LABEL and len(names) < 2:
            raise InputError(f"every training record has the label {some(names)}; a classifier needs at least two")
        if not names:
            raise InputError("every training record has an empty list of labels")
        outputs = f"{len(names):,} output{'s' * (len(names) > 1)} ({some(names, 8)})"
        labels = Labels(problem_type, names, is_ordered=is_ordered)
        log.info(f"Labels: {problem_type}, since {reason}; {outputs}" + f"; {_POSITIONS}" * labels.has_positions)
        for mistake in likely_mistakes([value for value, _ in found], labels, settings.problem_type == "auto"):
            log.warning(f"Labels: {mistake}")
        if problem_type == SINGLE_LABEL and len(names) > max(_FEW_LABELS, (records := sum(map(len, parts))) / 2):
            log.warning(
                f"{records:,} records have {len(names):,} different labels. Is that the right column? "
                f"If the labels are amounts, set objective.problem_type={REGRESSION}"
            )
        self.model.use_labels(labels)
        return labels

    def _check_training_labels(self, rows: Rows) -> None:
        for name, record, _ in self._unknown_labels(rows):
            advice = (
                _POSITIONS if self.labels.has_positions and is_whole_number(name) else "list all in objective.labels"
            )
            raise rows.dataset.bad_record(
                record, f"the label {name!r} is not among {some(self.labels.names, 8)}; {advice}"
            )

    def _inspect_block(self, name: str, block: Rows) -> None:
        super()._inspect_block(name, block)
        self._check_training_labels(block)

    def _held_out(
        self, key: str, sources: Sequence[schema.Source] | float | None, after: float, split: str
    ) -> EvalSets:
        _ = self.labels
        sets = super()._held_out(key, sources, after, split)
        for name, parts in sets.items():
            counts = Counter[str]()
            for label, _, count in (entry for rows in parts for entry in self._unknown_labels(rows)):
                counts[label] += count
            if counts:
                self.labels = replace(self.labels, unseen=tuple(sorted({*self.labels.unseen, *counts})))
                listed = some((f"{label!r} ({counts[label]:,})" for label in sorted(counts)), 20)
                log.warning(
                    f"Data, {name}: the model has no output for the labels {listed}, which are not among those of "
                    "the training data. Their examples count as wrong, and these labels add nothing to the loss"
                    + self._advice_on_numbers()
                    * any(map(is_whole_number, counts))
                )
        return sets

    def _advice_on_numbers(self) -> str:
        if self.labels.has_positions:
            return ". Whole numbers count the labels from 0"
        if any(map(is_whole_number, self.labels.names)):
            return ""
        return ". If the numbers stand for names, list those in their order in objective.labels"

    def _unknown_labels(self, rows: Rows) -> Iterator[tuple[str, int, int]]:
        """Each label without an output, a record that has it, and a number of records. It refuses malformed labels."""
        for value, record, count in _distinct_labels(rows):
            try:
                names = self.labels.unknown(value, self._column(rows.dataset))
            except BadRecord as error:
                raise rows.dataset.bad_record(record, f"{error}; see objective.problem_type") from None
            yield from ((name, record, count) for name in names)

    def _files_of(self, source: schema.Source, split: str) -> SourceFiles:
        files = super()._files_of(source, split)
        if (first := files.files[0]) not in self._class_names:
            columns = files.reading.columns
            self._class_names[first] = class_names_in(first, columns.get("label") or columns.get("labels"))
        return files

    def _column(self, dataset: TokenDataset) -> LabelColumn:
        if dataset not in self._columns:
            values = (json.loads(stored)["label"] for stored in set(dataset.annotations))
            self._columns[dataset] = LabelColumn.of(values, self._class_names[dataset.files[0]])
        return self._columns[dataset]


def _distinct_labels(rows: Rows) -> list[tuple[Any, int, int]]:
    """Each label as the records write it, the first record that has it, and the number of those that do."""
    records = rows.dataset.records_at(rows.example_spans()[0]).tolist()
    stored = [rows.dataset.annotations[record] for record in records]
    first = dict(zip(reversed(stored), reversed(records), strict=True))
    return [(json.loads(label)["label"], first[label], count) for label, count in Counter(stored).items()]


def _check_quoted(listed: Sequence[str], in_data: Sequence[str]) -> None:
    booleans = [name for name in listed if isinstance(name, BooleanName)]
    if booleans and not set(booleans) & set(in_data):
        raise InputError(
            f"objective.labels has {some(booleans)}, which is how YAML reads words like no and yes, and the data has "
            "no such labels; put the names in quotes, like \"objective.labels=['no', 'yes']\""
        )


def _agree(stored: Labels, found: Labels) -> bool:
    """Whether a pretrained classifier has the outputs that the data needs, by their names or their indices."""
    if REGRESSION in (stored.problem_type, found.problem_type):
        return stored.problem_type == found.problem_type and len(stored.names) == len(found.names)
    return set(found.names) in (set(stored.names), set(map(str, range(len(stored.names)))))


def _labels_of_run(config: Config) -> Labels | None:
    """Loading the checkpoint reports any damage."""
    if config.output is None:
        return None
    checkpoints = RunFolder(config.output).checkpoints
    for step in reversed(checkpoints.steps()):
        with suppress(RunError, KeyError):
            metadata = checkpoints.at(step).metadata
            stored = metadata[SCORE_HEAD]
            return Labels(stored["problem_type"], tuple(stored["names"]), is_ordered=metadata.get(LABELS_ORDERED, True))
    return None
