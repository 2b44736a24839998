"""The training, evaluation and test sets that a config names, checked against its model."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from samestep.config import Config, schema
from samestep.data import announcements
from samestep.data.cached_dataset import CachedDataset
from samestep.data.encoder import Encoder
from samestep.data.locations import File
from samestep.data.mismatched import MismatchedDataset
from samestep.data.origins import Origins
from samestep.data.readers.base import Reading, Record
from samestep.data.rows import RowRules, Rows
from samestep.data.sampler import Sampler, Stage
from samestep.data.source_files import SourceFiles, names_of
from samestep.data.sources import IndexedSource, Source
from samestep.data.splits import Split
from samestep.data.stream import Stream
from samestep.data.template import ChatTemplate
from samestep.data.token_dataset import Document, TokenDataset
from samestep.data.tokenizing import RecordTokenizer
from samestep.errors import InputError, some
from samestep.modalities import data_checks
from samestep.modalities.model_spec import ModelSpec
from samestep.modalities.prompt_format import PromptFormat
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.models.architecture import position_limit
from samestep.schedule import derive_seed
from samestep.tools.functions import Functions
from samestep.types import Needs

log = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 2048

EvalSets = dict[str, list[Rows]]  # a set that is split off from several sources has a part from each


class Datasets:
    """Each set is prepared when it is first asked for. The log then says what it holds and what was left out."""

    model_class = ModelSpec

    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        self.config, self.needs = config, needs or Needs()
        self.model = self.model_class(config, self.needs, self._has_chats)
        self._prepared: list[Rows] = []
        self._files: dict[str, SourceFiles] = {}
        self._datasets: dict[str, CachedDataset] = {}
        self._mismatched: dict[Rows, MismatchedDataset] = {}

    @property
    def tokenizer(self) -> Any | None:
        return self.model.tokenizer

    @cached_property
    def teacher(self) -> TeacherSpec | None:
        if not self.needs.divergence:
            return None
        teacher = TeacherSpec.of(self.config)
        _ = teacher.architecture  # so that a name which is no model is refused as such
        teacher.check_tokenizer(self.model)
        return teacher

    @property
    def max_positions(self) -> int:
        """The most tokens of a prompt together with its generated answer."""
        return min(self.seq_len, self.model.architecture.positions or self.seq_len)

    @cached_property
    def seq_len(self) -> int:
        if self.config.data.seq_len != "auto":
            return self.config.data.seq_len
        positions = self.model.architecture.positions if self.config.model.name else None
        return min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)

    @cached_property
    def train(self) -> Sampler:
        config, specs = self.config, self._train_specs
        names = ["train"] if len(specs) == 1 and not specs[0].name else names_of(specs)
        if repeated := {name for name in names if names.count(name) > 1}:
            raise InputError(f"two training sources are called {some(repeated)}; give each a name")
        sources = [
            self._source(number, name, spec) for number, (name, spec) in enumerate(zip(names, specs, strict=True))
        ]
        stages = []
        for stage in config.data.training_stages:
            members = [specs.index(_unweighted(source)) for source in stage.train]
            weights = [Fraction(str(source.weight)) for source in stage.train if source.weight is not None]
            if len(set(members)) < len(members):
                raise InputError("a training source is listed twice; give it a weight instead")
            if not weights and len(members) > 1 and any(sources[member].size is None for member in members):
                raise InputError("a stream's size is not known, so the sources that are mixed with one need weights")
            stages.append(Stage(members, weights or None, stage.length))
        train = config.train
        length = None if train.length == "auto" else train.length
        rows = train.batch_size // self.needs.iterations  # steps that train on the same prompts each read a part
        sampler = Sampler(sources, stages, length, rows, train.batch_ramp, train.drop_last)
        timeline = sampler.timeline
        if train.drop_last:
            announcements.announce_dropped_rows(timeline.epoch_info, config.data.shuffle)
        if getattr(self.tokenizer, "chat_template", None):
            self._announce_template_use(sources)
        if (ramp := timeline.ramp) and ramp.length > (timeline.total_steps if ramp.in_steps else timeline.total_rows):
            log.warning("train.batch_ramp is longer than the run, so train.batch_size is never reached")
        return sampler

    @cached_property
    def eval(self) -> EvalSets:
        return self._held_out("eval", self.config.data.eval, 0.0, "validation")

    @cached_property
    def test(self) -> EvalSets:
        sets = self._held_out("test", self.config.data.test, self._share_of("eval"), "test")
        if shared := sets.keys() & self.eval.keys():
            raise InputError(f"data.eval and data.test both have a set called {some(shared)}; give one a name")
        return sets

    @cached_property
    def prompt_format(self) -> PromptFormat:
        """How the model is given its prompts: as in the first source with chats, or as plain text if none has any."""
        forms = [source.rows.dataset.stats.forms for source in self.train.sources]
        chats = [spec for spec, counts in zip(self._train_specs, forms, strict=True) if counts["chat"]]
        if chats:
            return PromptFormat(
                chat_template_kwargs=dict(self._files_of(chats[0], "train").reading.chat_template_kwargs)
            )
        is_text = any(counts["text"] or counts["completion"] for counts in forms)
        if is_text and getattr(self.tokenizer, "chat_template", None):
            return PromptFormat(plain_text=True)
        return PromptFormat(chat_template_kwargs=self.config.data.chat_template_kwargs)

    @cached_property
    def stops(self) -> list[str]:
        """The texts that end an answer in the training data's chats."""
        has_chats = any(source.rows.dataset.stats.forms["chat"] for source in self.train.sources)
        return self.prompt_format.stops(self.tokenizer) if has_chats else []

    @property
    def longest_row(self) -> int:
        """In tokens, over the sets that have been prepared so far."""
        return self._with_answer(max((rows.longest_row for rows in self._prepared), default=self._longest_without_data))

    @property
    def longest_document(self) -> int:
        longest = max((rows.longest_document for rows in self._prepared), default=self._longest_without_data)
        return self._with_answer(longest)

    @property
    def answer_tokens(self) -> int:
        """The most tokens that sampling adds to a prompt."""
        return self.needs.answer_tokens(self.config.sampling.max_new_tokens)

    def _with_answer(self, tokens: int) -> int:
        """An answer ends at the model's last position."""
        limit = position_limit(self.model.architecture.config) if self.answer_tokens else None
        return min(tokens + self.answer_tokens, limit) if limit else tokens + self.answer_tokens

    def mismatched(self, document: Document) -> Document:
        """The document's prompt with another answer from its own set."""
        for rows in (rows for rows in self._prepared if rows.dataset is document.dataset):
            if rows not in self._mismatched:
                self._mismatched[rows] = MismatchedDataset(rows)
            if found := self._mismatched[rows].with_prompt_of(document):
                return found
        raise LookupError("the document is in none of the prepared sets")

    @property
    def largest_id(self) -> int:
        """The largest token id in the sets that have been prepared so far, or 0."""
        return max((rows.dataset.stats.largest_id[0] for rows in self._prepared), default=0)

    def records_of(self, documents: Iterable[Document]) -> Iterator[tuple[File, Record, Reading]]:
        """The records that these documents were made from, as they are in their files. Each is listed once."""
        starts: dict[TokenDataset, list[int]] = {}
        for document in documents:
            starts.setdefault(document.dataset, []).append(document.start)
        for dataset, offsets in starts.items():
            source = self._files[next(key for key, known in self._datasets.items() if known is dataset)]
            entries = dataset.lengths[:].cumsum().searchsorted(offsets, side="right")
            origins, entries = self._origins(
                dataset, replace(source, reading=replace(source.reading, stream=False)), entries
            )
            yield from ((file, record, origins.reading) for file, record in origins.records(entries.tolist()))

    def _origins(self, dataset: Any, source: SourceFiles, entries: np.ndarray) -> tuple[Origins, np.ndarray]:
        """Where the dataset's entries are from, and the numbers that `entries` have there."""
        encode = RecordTokenizer(source.files, source.reading, self.encoder)
        return Origins.of(dataset, source.reading, encode), entries

    @property
    def _longest_without_data(self) -> int:
        """A model that is loaded only to generate or for tasks has no data, and is planned for the default length."""
        needs_no_data = not self._train_specs or self.config.eval.tasks
        return self.max_positions if self.config.model.name and needs_no_data else 0

    @property
    def trains(self) -> bool:
        """False in an evaluation outside a run, which does not need the training files to exist."""
        return "train" in vars(self)

    def _has_chats(self) -> bool:
        lists = {"train": self._train_specs, "validation": self.config.data.eval, "test": self.config.data.test}
        sources = ((source, split) for split, listed in lists.items() if isinstance(listed, list) for source in listed)
        return any(self._files_of(*source).begins_with_chats() for source in sources)

    @property
    def chat_template(self) -> ChatTemplate:
        return self.encoder.template

    @cached_property
    def tools(self) -> Functions | None:
        return Functions(self.needs.tools.functions) if self.needs.tools else None

    @cached_property
    def encoder(self) -> Encoder:
        reason = f"{self.config.model.name} has none, so " if self.config.model.name else ""
        return Encoder(self.tokenizer, f"{reason}set model.tokenizer to a model that has one, or to bytes")

    @cached_property
    def _train_specs(self) -> list[schema.Source]:
        """The training sources, each listed once however many stages use it."""
        specs = [_unweighted(source) for stage in self.config.data.training_stages for source in stage.train]
        return [spec for at, spec in enumerate(specs) if spec not in specs[:at]]

    def _files_of(self, source: schema.Source, split: str) -> SourceFiles:
        key = repr((source, split))
        if key not in self._files:
            files = SourceFiles.of(source, self.config.data, split)
            if self.needs.reference and files.reading.stream and split == "train":
                raise InputError(
                    f"objective.kind = {self.config.objective.kind} scores its data with the reference model before "
                    "the first step, so it cannot stream; set data.stream=false"
                )
            if self.needs.pairs:
                data_checks.check_pairs(self.config, files)
                files = replace(files, reading=replace(files.reading, pairs=True))
            elif self.needs.feedback:
                data_checks.check_single_rows(self.config, files, "one labeled answer")
                files = replace(files, reading=replace(files.reading, feedback=True))
            elif self.needs.reference:
                data_checks.check_whole_documents(self.config)
            if self.needs.samples:
                data_checks.check_single_rows(self.config, files, "one prompt")
                tools = self.tools.schemas if self.tools else ()
                files = replace(files, reading=replace(files.reading, prompts=True, tools=tools))
            self._files[key] = files
        return self._files[key]

    def _record_tokenizer(self, source: schema.Source, split: str) -> RecordTokenizer:
        files = self._files_of(source, split)
        reading, kind = files.reading, self.config.objective.kind
        if self.needs.samples and self.tokenizer is None:
            raise InputError(f"objective.kind = {kind} samples answers, which needs a tokenizer; set model.tokenizer")
        if reading.end_token is None and self.tokenizer is not None:
            reading = replace(reading, end_token=self.tokenizer.eos_token_id, begin_token=self.tokenizer.bos_token_id)
        return RecordTokenizer(files.files, reading, self.encoder)

    def _dataset(self, source: schema.Source, split: str) -> CachedDataset:
        key = repr((source, split))
        if key not in self._datasets:
            record_tokenizer = self._record_tokenizer(source, split)
            self._datasets[key] = CachedDataset(
                record_tokenizer.files, replace(record_tokenizer.reading, stream=False), self.encoder
            )
        return self._datasets[key]

    def _rules(self, share: Split | None = None) -> RowRules:
        data = self.config.data
        if self.needs.samples:  # a prompt that was cut would be another question, and its answer needs a position
            seq_len = min(self.seq_len, (position_limit(self.model.architecture.config) or self.seq_len + 1) - 1)
            return RowRules(seq_len, "none", "error" if data.overlong == "error" else "drop", share)
        if self.needs.reference and not self.needs.pairs and data.packing == "auto":  # which might cut documents
            return RowRules(self.seq_len, "none", data.overlong, share)
        return RowRules(self.seq_len, data.packing, data.overlong, share)

    def _rows(self, dataset: CachedDataset, rules: RowRules) -> Rows:
        return Rows(dataset, rules)

    def _source(self, number: int, name: str, spec: schema.Source) -> Source:
        data, seed = self.config.data, derive_seed(self.config.seed, "source", number)
        share = self._share(self._share_of("eval") + self._share_of("test"), 1)
        if not self._files_of(spec, "train").reading.stream:
            indexed = IndexedSource(name, self._dataset(spec, "train"), self._rules(share), seed, data.shuffle)
            self._admit(name, [indexed.rows])
            return indexed
        record_tokenizer, inspect = self._record_tokenizer(spec, "train"), partial(self._inspect_block, name)
        stream = Stream(
            name, record_tokenizer, self._rules(), data.stream_block, seed if data.shuffle else None, inspect
        )
        announcements.announce(name, stream.rows, is_stream=True)
        self._check(stream.rows)
        return stream

    def _inspect_block(self, name: str, block: Rows) -> None:
        self._check_vocabulary(block.dataset)
        announcements.warn_of_read_problems(f"{name}, next block", block)
        announcements.warn_of_dropped_tokens(f"{name}, next block", block)

    def _announce_template_use(self, sources: Sequence[Source]) -> None:
        announcements.announce_template_use({source.name: source.rows.dataset for source in sources})

    def _share_of(self, key: str) -> float:
        value = getattr(self.config.data, key)
        return value if isinstance(value, float) else 0.0

    def _share(self, low: float, high: float) -> Split | None:
        if (low, high) == (0, 1):
            return None
        if not self._train_specs:
            raise InputError("data.train is missing, and a share for data.eval or data.test is taken from it")
        if any(self._files_of(spec, "train").reading.stream for spec in self._train_specs):
            raise InputError("a share cannot be taken from a stream; give data.eval and data.test files of their own")
        return Split.between(low, high, [self._dataset(spec, "train") for spec in self._train_specs], self.config.seed)

    def _held_out(
        self, key: str, sources: Sequence[schema.Source] | float | None, after: float, split: str
    ) -> EvalSets:
        if isinstance(sources, float | int):
            rules = self._rules(self._share(after, after + sources))
            parts = [self._rows(self._dataset(spec, "train"), rules) for spec in self._train_specs]
            return {key: self._admit(key, parts)}
        sources = sources or []
        names = [key] if len(sources) == 1 and not sources[0].name else names_of(sources)
        if repeated := {name for name in names if names.count(name) > 1}:
            raise InputError(f"data.{key} has two sets called {some(repeated)}; give each a name")
        trained = (
            {file.path for spec in self._train_specs for file in self._files_of(spec, "train").files}
            if self.trains
            else set()
        )
        files = [file for source in sources for file in self._files_of(source, split).files]
        if shared := [str(file) for file in files if file.path in trained]:
            log.warning(f"data.{key} is not held out, since the training data has {some(shared)} too")
        sets = zip(names, sources, strict=True)
        return {
            name: self._admit(name, [self._rows(self._dataset(source, split), self._rules())]) for name, source in sets
        }

    def _admit(self, name: str, parts: list[Rows]) -> list[Rows]:
        if not any(map(len, parts)):
            announcements.warn_of_read_problems(name, parts[0])
            raise InputError(f"{name}: {announcements.why_empty(parts[0])}")
        for rows in parts:
            self._check(rows)
            announcements.announce(name, rows)
            if self.needs.feedback:
                announcements.announce_feedback(name, rows)
            if not any(other.dataset is rows.dataset for other in self._prepared[:-1]):
                announcements.warn_of_read_problems(name, rows)
            announcements.warn_of_dropped_tokens(name, rows)
        return parts

    def _check(self, rows: Rows) -> None:
        self._check_vocabulary(rows.dataset)
        for role, spec in {"model": self.model if self.config.model.name else None, "teacher": self.teacher}.items():
            if spec and (positions := spec.architecture.positions) and rows.longest_document > positions:
                problem = f"a document has {rows.longest_document} tokens, and the {role} has {positions} positions"
                if not getattr(spec.architecture.text, "rope_parameters", None):
                    raise InputError(f"{problem}; set data.seq_len={positions}")
                log.warning("%s; its rotary embeddings will extrapolate", problem.capitalize())
        limit = position_limit(self.teacher.architecture.config) if self.teacher else None
        if limit and (longest := self._with_answer(rows.longest_document)) > limit:
            raise InputError(
                f"a prompt with its answer may have {longest} tokens, and the teacher has {limit} positions; "
                "lower sampling.max_new_tokens or data.seq_len"
            )
        self._prepared.append(rows)

    def _check_vocabulary(self, dataset: TokenDataset) -> None:
        if self.config.model.name:
            size, advice = self.model.architecture.text.vocab_size, ""
            if self.tokenizer is not None and len(self.tokenizer) > size:
                advice = f"; the tokenizer needs a model with vocab_size {len(self.tokenizer)}"
                if token := self.tokenizer.added_tokens_decoder.get(size):
                    advice += f"; set model.add_tokens=[{token.content!r}] to grow the embeddings"
            dataset.check_vocabulary(size, advice)
        if self.teacher:
            dataset.check_vocabulary(self.teacher.architecture.text.vocab_size, ", which is that of objective.teacher")


def _unweighted(source: schema.Source) -> schema.Source:
    return source.model_copy(update={"weight": None})
