"""The log-probability of each answer under the weights that the run began with, so that no second model is held.

The run's own model scores the documents that the run will read, before the first step. Each group of scores goes to the
cache as soon as it is computed, and every checkpoint has all of them. If more are needed later, the initial weights
are loaded in place of the trained ones for as long as that takes.
"""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep import storage
from samestep.callbacks.watchdog import report_progress
from samestep.checkpoint.store import Checkpoint
from samestep.config.schema.bitwise import layout_in_recipe
from samestep.console import progress_logger
from samestep.data.cache import cache_root
from samestep.data.logprob_table import LogprobTable
from samestep.data.token_dataset import Document, TokenDataset
from samestep.distributed import local_part
from samestep.engine.engine import Engine
from samestep.errors import InputError, RunError, first_line, reraise_as
from samestep.metrics import widest_float
from samestep.modalities.base import Modality
from samestep.models.base_weights import base_weights, checksummed
from samestep.objectives.registry import WrappedObjective
from samestep.trainer import bitwise
from samestep.trainer.kl_baseline import kl_baseline
from samestep.types import Batch, Head, Objective, StepData

log = logging.getLogger(__name__)

_FORMAT = 1
_ENTRIES_PER_RANK = 64
_ACTIVITY = "computing the reference's log-probabilities"


class ScoringInterrupted(Exception):
    """Raised on all ranks. The scores so far are in the cache, and the model has its own weights again."""


class ReferenceLogprobs:
    """Serves an objective that has `Needs.reference`. Every rank makes every call."""

    def __init__(
        self,
        modality: Modality,
        engine: Engine,
        precision: str,
        checkpoint: Checkpoint | None,
        sampler: Any | None,
        should_stop: Callable[[], bool],
    ) -> None:
        """The engine has the weights of `checkpoint`. Without a `sampler`, only the evaluation sets are scored.

        `should_stop` is asked between groups of documents, so every start scores at least one group.
        """
        self._modality, self._config, self._engine, self._world = modality, modality.config, engine, engine.world
        self._precision, self._should_stop, training = precision, should_stop, sampler is not None
        self._unit = "pairs" if modality.needs.pairs else "documents"
        self._tables: dict[TokenDataset, LogprobTable] = {}
        self._inherited = checkpoint if checkpoint and self._continues(checkpoint) else None
        begins_here = training and not self._inherited
        self.weights_have_moved = checkpoint is not None and not begins_here
        if self._inherited:
            self._origin: dict[str, Any] = self._inherited.metadata["reference"]
            if self._origin["format"] > _FORMAT:
                raise InputError(f"{self._inherited.path} was written by a newer samestep")
        else:
            origin, where = checkpoint if begins_here else None, None
            if origin:
                where = str(origin.path if isinstance(origin.path, storage.Url) else origin.path.resolve())
            if checkpoint:
                log.info(f"The reference model is {where or self._config.model.name}")
            identity = self._world.on_rank0(lambda: self._identity(origin))
            self._origin = {"format": _FORMAT, "weights": identity, "checkpoint": where}
        # Everything is scored now, while the weights may still be the initial ones.
        splits = ["eval", *["test"] * training, *["train"] * bool(self._config.eval.train_rows)]
        held_out = (rows for split in splits for rows in modality.evaluation_sets(split).values())
        self._rows_scored = sampler.timeline.total_rows if sampler else 0
        self._require(sampler.rows_used() if sampler else (), *held_out)

    def require_for_training(self, sampler: Any) -> None:
        if sampler.timeline.total_rows > self._rows_scored:
            self._require(sampler.rows_used())
            self._rows_scored = sampler.timeline.total_rows

    def added_to(self, objective: Objective, trains: bool = False) -> Objective:
        return _WithReference(objective, self, trains)

    def metadata(self) -> dict[str, Any]:
        return {"reference": self._origin}

    def state_dict(self) -> dict[str, Tensor]:
        return {f"reference/{table.name}": torch.from_numpy(table.values) for table in self._tables.values()}

    def attach(self, step: StepData) -> StepData:
        """Give each micro-batch its documents' scores, and the step's KL baseline if the objective needs it."""
        batches, baseline, dtype = [], None, widest_float(self._world.device)
        if mismatched := [document for row in step.rows for document in self._mismatched(row)]:
            baseline = kl_baseline(self._engine, mismatched, sum(self._scores_of(mismatched)))
        for batch, documents in zip(step.batches, step.documents, strict=True):
            values = {"reference": self._engine.loader.pinned(torch.tensor(self._scores_of(documents), dtype=dtype))}
            values |= {} if baseline is None else {"kl": baseline.expand(len(documents))}
            batches.append(replace(batch, per_document={**batch.per_document, **values}))
        return replace(step, batches=batches)

    def _scores_of(self, documents: Sequence[Document]) -> list[float]:
        return [self._tables[document.dataset].of(document) for document in documents]

    def _mismatched(self, row: Sequence[Document]) -> list[Document]:
        return list(map(self._modality.datasets.mismatched, row)) if self._modality.needs.kl_baseline else []

    def _require(self, *groups: Iterable[Sequence[Document]]) -> None:
        """Get the scores of these rows from the cache, or compute them."""
        wanted: dict[LogprobTable, list[int]] = {}
        for row in (row for rows in groups for row in rows):
            report_progress(_ACTIVITY)
            for document in (*row, *self._mismatched(row)):
                wanted.setdefault(self._table(document.dataset), []).append(document.start)
        missing = {}
        for table, starts in wanted.items():
            if len(entries := table.unknown(starts)):
                table.add(*self._world.on_rank0(partial(table.cached, self._key, entries)))
                missing[table] = table.unknown(starts)
        if total := sum(map(len, missing.values())):
            log.info(f"Computing the reference's log-probabilities of {total:,} {self._unit}")
            with self._initial_weights():
                done = self._compute(missing, total)
            if done < total:
                share = f"{done:,} of {total:,} {self._unit}"
                raise ScoringInterrupted(f"The reference's log-probabilities of {share} are cached")

    def _continues(self, checkpoint: Checkpoint) -> bool:
        """False if the checkpoint's own weights are the reference: in a new run, or after another objective."""
        return "reference" in checkpoint.metadata and checkpoint.is_continued_by(self._config)

    def _table(self, dataset: Any) -> LogprobTable:
        if dataset not in self._tables:
            table = LogprobTable(dataset, self._modality.datasets.seq_len)
            same_tokens = next((other for other in self._tables.values() if other.name == table.name), None)
            key = f"reference/{table.name}"
            if same_tokens is None and self._inherited and key in self._inherited.tensors.entries:
                self._inherited.tensors.load_into({key: torch.from_numpy(table.values)})
            self._tables[dataset] = same_tokens or table
        return self._tables[dataset]

    @cached_property
    def _key(self) -> list[Any]:
        """The cache key. The layout changes the scores by rounding only, which matters only to a bitwise run."""
        architecture, spec = self._modality.model.architecture, self._config.model
        model = [architecture.fingerprint, repr(sorted(spec.overrides.items())), architecture.added_tokens]
        model += [spec.quantize, spec.keep_trainable] if spec.quantize else []  # trained layers are not quantized
        key = [self._origin["weights"], model, self._precision, self._world.device.type]
        if self._engine.is_bitwise:
            key += [bitwise.environment(self._engine, self._precision), layout_in_recipe(self._config.layout)]
        return key

    def _identity(self, checkpoint: Checkpoint | None) -> str:
        """A hash of the weights themselves, since a folder or a Hub id may hold other weights later."""
        if checkpoint:
            return checkpoint.digest
        config, checksum = self._config, torch.zeros((), dtype=torch.int64, device="cpu")
        for _ in checksummed(base_weights(self._modality.model.architecture, config.model, config.seed), checksum):
            report_progress(_ACTIVITY)
        return f"{int(checksum):x}{self._modality.model.added_weights_id()}"

    @contextmanager
    def _initial_weights(self) -> Iterator[None]:
        if not self.weights_have_moved:
            yield
            return
        where = self._origin["checkpoint"]
        origin = Checkpoint(storage.place(where)) if where else None

        def check() -> None:
            try:
                problem = "it has other weights now" if self._identity(origin) != self._origin["weights"] else None
            except (InputError, RunError, OSError, ValueError) as error:
                problem = first_line(error)
            if problem:
                raise InputError(
                    f"new {self._unit} need the reference model, {where or self._config.model.name}, as it was when "
                    f"this run began ({problem}); put it back, or leave those {self._unit} out"
                )

        self._world.on_rank0(check)
        model, spec = self._engine.model, self._modality.model
        tensors = model.tensors()
        saved = set(map(id, spec.state_dict(tensors).values()))  # which leaves out the frozen base under LoRA
        trained = {name: tensor for name, tensor in tensors.items() if id(tensor) in saved}
        parts = [part for tensor in trained.values() if (part := local_part(tensor.detach())).numel()]
        with ExitStack() as stack:
            backup = self._world.on_all_ranks(lambda: _back_up(parts, stack))
            spec.load(trained, origin, self._world)
            model.refresh()
            yield
            for part in parts:
                part.copy_(torch.from_numpy(np.load(backup)).view(part.dtype).view(part.shape))
            model.refresh()

    def _compute(self, missing: dict[LogprobTable, np.ndarray], total: int) -> int:
        size, done, report = _ENTRIES_PER_RANK * self._engine.loader.batching.dp_size, 0, progress_logger(log)
        for table, entries in missing.items():
            for group in (entries[first : first + size] for first in range(0, len(entries), size)):
                report_progress(_ACTIVITY)
                if done and self._world.all_reduce_max([self._should_stop()])[0]:
                    return done
                values = self._score([table.documents(entry) for entry in group])
                if not np.isfinite(values).all():
                    entry = int(group[np.isfinite(values).all(axis=1).argmin()])
                    cause = "the initial model gives this record no finite log-probability"
                    raise table.dataset.bad_record(table.width * entry, cause)
                table.add(group, values)
                self._world.on_rank0(partial(table.keep, self._key, group))
                done += len(group)
                report(f"The reference's log-probabilities: {done:,} of {total:,} {self._unit}")
        return done

    def _score(self, rows: list[list[Document]]) -> np.ndarray:
        def logprobs(batch: Batch, head: Head) -> tuple[Tensor, None]:
            return batch.sum_per_document(head.logprobs() * batch.target_weights), None

        engine, indices = self._engine, {d.start: index for index, d in enumerate(chain.from_iterable(rows))}
        scores = torch.zeros(len(indices), dtype=torch.float64, device="cpu")
        # Which rows are scored together depends on what the cache had, and on where a start was interrupted.
        loader = replace(engine.loader, batching=replace(engine.loader.batching, rows_alone=True))
        with engine.evaluating():
            for data in loader.steps(self._modality.feed_of(rows, loader.batching)):
                results = engine.model.forward([batch.to(self._world.device) for batch in data.batches], logprobs)
                for documents, result in zip(data.documents, results, strict=True):
                    if engine.model.reports_metrics:
                        scores[[indices[document.start] for document in documents]] = result[0].cpu().double()
        return self._world.all_reduce_sum(scores).view(len(rows), -1).numpy()


class _WithReference(WrappedObjective):
    """Adds the reference's log-probabilities to each micro-batch before the objective sees it."""

    def __init__(self, objective: Objective, reference: ReferenceLogprobs, trains: bool) -> None:
        super().__init__(objective, objective.needs)
        self._reference, self._trains = reference, trains

    def prepare(self, step: StepData, engine: Any) -> StepData:
        self._reference.weights_have_moved |= self._trains
        return self._objective.prepare(self._reference.attach(step), engine)


def _back_up(parts: Sequence[Tensor], stack: ExitStack) -> Any:
    """Write the tensors to an unnamed temporary file, so that a kill leaves nothing behind."""
    with reraise_as(RunError, f"cannot set the weights aside in {cache_root()} (set by SAMESTEP_CACHE)", OSError):
        cache_root().mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(tempfile.TemporaryFile(dir=cache_root()))  # noqa: SIM115
        for part in parts:
            np.save(file, part.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        file.seek(0)
    return file
