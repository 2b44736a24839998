"""Everything that a config names and that can be checked before any weight is loaded."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.config import Config
from samestep.config.schema import Source
from samestep.data.corpus import Corpus, File
from samestep.data.encoder import Encoder
from samestep.data.files import find_files
from samestep.data.rows import RowRules, Rows
from samestep.errors import InputError, some
from samestep.models.architecture import Architecture
from samestep.models.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

_DEFAULT_SEQ_LEN = 2048


class Inputs:
    """Each part is prepared when it is first asked for, and says then what it holds and what it lost."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._sets: list[Rows] = []

    @cached_property
    def tokenizer(self) -> Any | None:
        return load_tokenizer(self.config.model)

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.load(self.config.model, self.tokenizer)

    @cached_property
    def seq_len(self) -> int:
        if self.config.data.seq_len != "auto":
            return self.config.data.seq_len
        positions = self.architecture.positions if self.config.model.name else None
        return min(_DEFAULT_SEQ_LEN, positions or _DEFAULT_SEQ_LEN)

    @cached_property
    def train(self) -> Rows:
        return self._rows("train", self._train_corpus, (self._share("eval") + self._share("test"), 1))

    @cached_property
    def eval(self) -> dict[str, Rows]:
        return self._held_out("eval", self.config.data.eval, 0.0)

    @cached_property
    def test(self) -> dict[str, Rows]:
        sets = self._held_out("test", self.config.data.test, self._share("eval"))
        if both := sets.keys() & self.eval.keys():
            raise InputError(f"data.eval and data.test both have a set called {some(both)}; give one a name")
        return sets

    @property
    def longest_row(self) -> int:
        """Of the sets prepared so far."""
        return max(rows.longest_row for rows in self._sets)

    @property
    def longest_document(self) -> int:
        return max(rows.longest_document for rows in self._sets)

    @cached_property
    def _encoder(self) -> Encoder:
        whose = f"{self.config.model.name} has none, so " if self.config.model.name else ""
        return Encoder(self.tokenizer, f"{whose}set model.tokenizer to a model that has one, or to bytes")

    @cached_property
    def _train_corpus(self) -> Corpus:
        if self.config.data.train is None:
            raise InputError("data.train is missing, and a share for data.eval or data.test is taken from it")
        return self._corpus(self.config.data.train)

    def _share(self, key: str) -> float:
        value = getattr(self.config.data, key)
        return value if isinstance(value, float) else 0.0

    def _held_out(self, key: str, sources: Sequence[Source] | float | None, after: float) -> dict[str, Rows]:
        if isinstance(sources, float | int):
            return {key: self._rows(key, self._train_corpus, (after, after + sources))}
        sets = {}
        for source in sources or ():
            name = source.name or (key if len(sources or ()) == 1 else Path(source.path).stem)
            if name in sets:
                raise InputError(f"data.{key} has two sets called {name}; give each a name")
            sets[name] = self._rows(name, self._corpus([source]), (0, 1))
        return sets

    def _corpus(self, sources: Sequence[Source]) -> Corpus:
        files = [
            File(path, {str(role): name for role, name in (source.columns or self.config.data.columns).items()})
            for source in sources
            for path in find_files(source.path)
        ]
        corpus = Corpus(files, self._encoder)
        if self.config.model.name:
            size, advice = self.architecture.text.vocab_size, ""
            if self.tokenizer is not None and len(self.tokenizer) > size:
                advice = f"; the tokenizer needs a model with vocab_size {len(self.tokenizer)}"
            corpus.check_vocabulary(size, advice)
        return corpus

    def _rows(self, name: str, corpus: Corpus, share: tuple[float, float]) -> Rows:
        data = self.config.data
        seed = 0 if share == (0, 1) else self.config.seed
        rows = Rows(corpus, RowRules(self.seq_len, data.packing, data.overlong, share, seed))
        if not len(rows):
            raise InputError(f"{name}: {_why_empty(rows)}")
        _announce(name, rows)
        if self.config.model.name:
            self._check_positions(rows)
        self._sets.append(rows)
        return rows

    def _check_positions(self, rows: Rows) -> None:
        positions = self.architecture.positions
        if positions is not None and rows.longest_document > positions:
            problem = f"a document has {rows.longest_document} tokens, and the model has {positions} positions"
            if not getattr(self.architecture.text, "rope_parameters", None):
                raise InputError(f"{problem}; set data.seq_len={positions}")
            log.warning("%s; its rotary embeddings will extrapolate", problem.capitalize())


def _why_empty(rows: Rows) -> str:
    counts, files = rows.counts, some(map(str, rows.corpus.paths))
    if not len(rows.corpus.lengths):
        return f"there is no record in {files}"
    if not counts.records:
        return (
            f"the shares in data.eval and data.test leave it none of the {len(rows.corpus.lengths)} records "
            "(a text file is one record); give the held-out sets files of their own"
        )
    if counts.dropped_overlong:
        return f"no record of {files} has a target left within data.seq_len = {rows.seq_len}; raise it"
    return f"no record of {files} has a token to train on"


def _announce(name: str, rows: Rows) -> None:
    counts, corpus = rows.counts, rows.corpus
    log.info(
        f"Data, {name}: {counts.records:,} records ({', '.join(corpus.shapes)}), {counts.tokens:,} tokens, "
        f"{counts.target_tokens:,} targets; {len(rows):,} rows of up to {rows.seq_len}, packing {rows.packing}"
    )
    if corpus.unused_columns:
        log.info(f"Data, {name}: columns not used: {some(corpus.unused_columns, 8)}")
    long = f"longer than data.seq_len = {rows.seq_len}"
    fates = {
        f"cut, being {long}": counts.cut,
        f"split, being {long}": counts.split,
        f"dropped, being {long}": counts.dropped_overlong,
        "dropped, having no token to train on": counts.dropped - counts.dropped_overlong,
    }
    if said := [f"{number:,} {fate}" for fate, number in fates.items() if number]:
        share = counts.lost_tokens / (counts.tokens + counts.lost_tokens)
        log.warning(
            f"Data, {name}: of {counts.records:,} records, {'; '.join(said)}. "
            f"{counts.lost_tokens:,} tokens ({share:.1%}) are left out"
        )
