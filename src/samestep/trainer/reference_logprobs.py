"""Each answer's log-probability under the weights that the run began with, so that no second model is held.

Only the pairs that the run will read are scored, by the run's own model. Each group of scores goes
to the cache once it is made, and every checkpoint has all of them. If more are needed later, the
initial weights take the place of the trained ones meanwhile.
"""

import hashlib
import json
import logging
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep import storage
from samestep.callbacks.watchdog import still_working
from samestep.checkpoint import manifest
from samestep.checkpoint.store import Checkpoint
from samestep.data.cache import cache_root
from samestep.data.logprob_table import LogprobTable
from samestep.data.token_dataset import Document, TokenDataset
from samestep.distributed import local_part
from samestep.errors import InputError, RunError, first_line, why_unwritten
from samestep.modalities import model_spec
from samestep.modalities.datasets import Datasets
from samestep.models.base_weights import base_weights, checksummed
from samestep.objectives.dpo import REFERENCE, log_probabilities, wide_type
from samestep.trainer.build import Machine
from samestep.types import Batch, Head

log = logging.getLogger(__name__)

_FORMAT = 1
_PAIRS_PER_HAND = 64
_PROGRESS_EVERY_SECONDS = 30
_DOING = "computing the reference's log-probabilities"


class ReferenceLogprobs:
    """Every rank makes every call, but for `complete`."""

    def __init__(self, inputs: Datasets, machine: Machine, checkpoint: Checkpoint | None, training: bool) -> None:
        """`machine` has the weights of `checkpoint`."""
        self._inputs, self._machine, self._world = inputs, machine, machine.engine.world
        self._tables: dict[TokenDataset, LogprobTable] = {}
        self._inherited = checkpoint if checkpoint and self._goes_on_from(checkpoint) else None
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
                log.info(f"The reference model is {where or inputs.config.model.name}")
            identity = self._world.on_rank0(lambda: self._identity(origin))
            self._origin = {"format": _FORMAT, "weights": identity, "checkpoint": where}

    def metadata(self) -> dict[str, Any]:
        return {"reference": self._origin}

    def tensors(self) -> dict[str, Tensor]:
        return {f"reference/{table.name}": torch.from_numpy(table.values) for table in self._tables.values()}

    def complete(self, batch: Batch, documents: Sequence[Document]) -> Batch:
        values = [self._tables[document.store].of(document) for document in documents]
        return replace(batch, per_document={REFERENCE: torch.tensor(values, dtype=wide_type(self._world.device))})

    def require(self, *groups: Iterable[Sequence[Document]]) -> None:
        """Have the scores of these rows."""
        wanted: dict[LogprobTable, list[int]] = {}
        for row in (row for rows in groups for row in rows):
            still_working(_DOING)
            wanted.setdefault(self._table(row[0].store), []).append(row[0].start)
        missing = {}
        for table, starts in wanted.items():
            if len(pairs := table.unknown(starts)):
                table.add(*self._world.on_rank0(partial(table.cached, self._key, pairs)))
                missing[table] = table.unknown(starts)
        if total := sum(map(len, missing.values())):
            log.info(f"Computing the reference's log-probabilities of {total:,} pairs")
            with self._initial_weights():
                self._compute(missing, total)

    def _goes_on_from(self, checkpoint: Checkpoint) -> bool:
        """Otherwise preference tuning begins at it: in a new run, or after another objective."""
        config = self._inputs.config
        is_ours = checkpoint.path.parent.parent == storage.place(str(config.output))
        return "reference" in checkpoint.metadata and (is_ours or "data" not in config.resume.without)

    def _table(self, store: Any) -> LogprobTable:
        if store not in self._tables:
            table = LogprobTable(store, self._inputs.seq_len)
            twin = next((other for other in self._tables.values() if other.name == table.name), None)
            key = f"reference/{table.name}"
            if twin is None and self._inherited and key in self._inherited.tensors.entries:
                self._inherited.tensors.load_into({key: torch.from_numpy(table.values)})
            self._tables[store] = twin or table
        return self._tables[store]

    @cached_property
    def _key(self) -> list[Any]:
        """Of the cache. The layout is no part of it, as it changes the scores by rounding only."""
        architecture, spec = self._inputs.architecture, self._inputs.config.model
        model = [architecture.fingerprint, repr(sorted(spec.overrides.items())), architecture.added_tokens]
        return [self._origin["weights"], model, self._machine.precision, self._world.device.type]

    def _identity(self, checkpoint: Checkpoint | None) -> str:
        """Of the weights themselves: a folder or a hub id may hold others tomorrow."""
        if checkpoint:
            files = {
                name: entry for name, entry in (manifest.read(checkpoint.path) or {}).items() if "tensors/" in name
            }
            return hashlib.sha256(json.dumps(files or checkpoint.metadata, sort_keys=True).encode()).hexdigest()[:32]
        config, checksum = self._inputs.config, torch.zeros((), dtype=torch.int64, device="cpu")
        for _ in checksummed(base_weights(self._inputs.architecture, config.model, config.seed), checksum):
            still_working(_DOING)
        return f"{int(checksum):x}"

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
                    f"new pairs need the reference model, {where or self._inputs.config.model.name}, as it was when "
                    f"this run began ({problem}); put it back, or leave those pairs out"
                )

        self._world.on_rank0(check)
        saved, placement = self._machine.tensors(), self._machine.engine.placement
        held = {key.removeprefix("model/"): tensor for key, tensor in saved.items() if key.startswith("model/")}
        parts = [part for tensor in saved.values() if (part := local_part(tensor.detach())).numel()]
        with ExitStack() as stack:
            aside = self._world.on_all_ranks(lambda: _set_aside(parts, stack))
            model_spec.load(held, self._inputs, origin, self._world)
            placement.refresh()
            yield
            for part in parts:
                part.copy_(torch.from_numpy(np.load(aside)).view(part.dtype).view(part.shape))
            placement.refresh()

    def _compute(self, missing: dict[LogprobTable, np.ndarray], total: int) -> None:
        size, done, said = _PAIRS_PER_HAND * self._machine.loader.dealing.dp_size, 0, time.monotonic()
        self._machine.network.eval()
        for table, pairs in missing.items():
            for group in (pairs[first : first + size] for first in range(0, len(pairs), size)):
                still_working(_DOING)
                values = self._score([table.documents(pair) for pair in group])
                if not np.isfinite(values).all():
                    pair = int(group[np.isfinite(values).all(axis=1).argmin()])
                    raise table.store.bad_record(
                        2 * pair, "the initial model gives this pair no finite log-probability"
                    )
                table.add(group, values)
                self._world.on_rank0(partial(table.keep, self._key, group))
                done += len(group)
                if time.monotonic() - said > _PROGRESS_EVERY_SECONDS:
                    said = time.monotonic()
                    log.info(f"The reference's log-probabilities: {done:,} of {total:,} pairs")
        self._machine.engine.placement.refresh()

    @torch.no_grad()
    def _score(self, rows: list[list[Document]]) -> np.ndarray:
        places = {document.start: at for at, document in enumerate(document for row in rows for document in row)}

        def number(batch: Batch, documents: Sequence[Document]) -> Batch:
            return replace(batch, per_document={"places": torch.tensor([places[d.start] for d in documents]).long()})

        def read(batch: Batch, head: Head) -> tuple[Tensor, None]:
            return log_probabilities(batch, head)[0], None

        engine, found = self._machine.engine, torch.zeros(len(places), dtype=torch.float64, device="cpu")
        batches = replace(self._machine.loader, complete=number).batches(rows)
        for batch, result in zip(batches, engine.run(list(map(engine.on_device, batches)), read, None), strict=True):
            if engine.reports:
                found[batch.per_document["places"]] = result[0].cpu().double()
        return self._world.all_reduce_sum(found).view(-1, 2).numpy()


def _set_aside(parts: Sequence[Tensor], stack: ExitStack) -> Any:
    """In a file without a name, so that a kill leaves nothing behind."""
    try:
        cache_root().mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(tempfile.TemporaryFile(dir=cache_root()))  # noqa: SIM115
        for part in parts:
            np.save(file, part.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        file.seek(0)
    except OSError as error:
        raise RunError(
            f"cannot set the weights aside in {cache_root()} (set by SAMESTEP_CACHE): {why_unwritten(error)}"
        ) from None
    return file
