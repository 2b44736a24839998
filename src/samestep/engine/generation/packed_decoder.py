"""Decoding through the packed forward pass of training, for a model that mixes tokens only in attention.

The model is told of no cache. A prefill is a packed micro-batch of prompts, and a step is a row with one token of each
running sample, at its own position. Keys and values are kept by the function that stands in for attention. So every
parallel axis, kernel and adapter works as it does in training.

The cache has a slot for each running group. A slot holds the prompt once, and each sample's own tokens apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.collate import collate
from samestep.engine.generation.samples import Capacity, Decoder, Draw, Group, Sample, upload
from samestep.engine.parallel_model import ParallelModel
from samestep.kernels import decode_attention, fp8
from samestep.kernels.attention import AttentionMask, ScoreMod
from samestep.types import Batch

_FIRST_OWN_WIDTH = 32  # the room for a sample's own tokens, which doubles when it is full


@dataclass
class _Layer:
    """One attention layer's keys and values, in the shapes that `decode_attention.attend` takes."""

    prompt: tuple[Tensor, ...]
    own: tuple[Tensor, ...]


@dataclass(frozen=True)
class _Shape:
    slots: int = 0
    samples: int = 0  # in each slot
    prompt_tokens: int = 0
    new_tokens: int = 0


class PackedDecoder(Decoder):
    def __init__(self, model: ParallelModel, limits: Capacity) -> None:
        """Every rank calls it, because it runs the model once to learn the size of a token's keys and values."""
        self._model, self._limits, self._device = model, limits, model.world.device
        network = model.network
        self._multiple = network.sharding.sequence_shards("packed") * (fp8.MULTIPLE if network.kernels.fp8 else 1)
        self._shape, self._layers = _Shape(), list[_Layer]()
        self._places: dict[Sample, tuple[int, int]] = {}  # each sample's slot, and its index there
        self._admissible = 0  # the waiting groups that the present shape is meant for
        self._token_bytes = 0
        self.idle()
        (self._token_bytes,) = model.world.all_reduce_max([self._token_bytes])

    def group_size(self, sample: Sample) -> int:
        free = self._limits.bytes - len(sample.request.prompt) * self._token_bytes
        fitting = free // (sample.limit * self._token_bytes + self._limits.sample_bytes)
        return max(1, min(self._limits.samples, int(fitting)))

    def admit(self, waiting: list[Group], running: Sequence[Sample]) -> list[Group]:
        if waiting and not running and not self._admissible:
            self._choose_shape(waiting)
        self._places = {sample: self._places[sample] for sample in running}
        taken, entering, tokens = {slot for slot, _ in self._places.values()}, list[Group](), 0
        for slot in (slot for slot in range(self._shape.slots if self._admissible else 0) if slot not in taken):
            request = waiting[-1][0].request
            tokens += len(request.prompt)
            if entering and (
                tokens > self._limits.prompt_tokens or bool(request.inputs) != bool(entering[0][0].request.inputs)
            ):
                break
            entering.append(waiting.pop())
            self._places |= {sample: (slot, index) for index, sample in enumerate(entering[-1])}
            self._admissible -= 1
            if not self._admissible:
                break
        return entering

    def prefill(self, groups: Sequence[Group], draw: Draw) -> Tensor | None:
        """A prefix that all these prompts share, such as a system message, is computed once."""
        requests = [group[0].request for group in groups]
        prompts: list[Any] = [list(request.prompt) for request in requests]
        lengths = np.array([len(prompt) for prompt in prompts])
        # Beside other inputs, equal ids do not mean equal tokens.
        shared = 0 if requests[0].inputs else min(len(commonprefix(prompts)), lengths.min() - 1)
        padding = -(lengths.sum() - shared * (len(prompts) - 1)) % self._multiple
        batch = _packed([*prompts, *[[0]] * padding])

        # Attention gets the full prompts, in which a shared token appears once for each.
        positions, indices = batch.position_ids[0].numpy(), np.arange(lengths.sum() + padding)
        is_repeat = (positions < shared) & (indices >= lengths[0]) & (indices < lengths.sum())
        origins = np.where(is_repeat, positions, np.cumsum(~is_repeat) - 1)
        computed = torch.from_numpy(indices[~is_repeat])
        slots = np.repeat([self._places[group[0]][0] for group in groups], lengths)
        last = np.repeat(origins[lengths.cumsum() - 1], [len(group) for group in groups])
        stored_at = upload(np.stack([slots, positions[: len(slots)]]), self._device)
        sharing = (upload(origins, self._device), upload(computed, self._device)) if is_repeat.any() else None

        inputs, per_token = [request.inputs() for request in requests if request.inputs], {}
        for name in inputs[0] if inputs else ():
            joined = torch.cat([values[name] for values in inputs], dim=1)
            per_token[name] = torch.cat([joined, joined.new_zeros(1, padding, *joined.shape[2:])], dim=1)
        per_computed = {
            name: getattr(batch, name)[:, computed] for name in ("input_ids", "position_ids", "attention_mask")
        }
        batch = replace(batch, per_token=per_token, **per_computed).map(partial(upload, device=self._device))
        attention = partial(self._attend_prompts, count(), stored_at, sharing)
        return self._forward(batch, attention, upload(last, self._device), draw)

    def step(self, running: Sequence[Sample], tokens: Tensor, draw: Draw) -> Tensor | None:
        self._compact(running)
        rows = [(*self._places[sample], len(sample.request.prompt), sample.length - 1) for sample in running]
        used = _Shape(
            max(row[0] for row in rows) + 1,
            self._shape.samples,
            max(row[2] for row in rows),
            max(sample.drawn for sample in running),
        )
        slots, members, lengths, positions = upload(list(zip(*rows, strict=True)), self._device)
        padding = -len(running) % self._multiple
        batch = _packed([[0] * (len(running) + padding)]).map(partial(upload, device=self._device))
        batch = replace(
            batch, input_ids=F.pad(tokens, (0, padding))[None], position_ids=F.pad(positions, (0, padding))[None]
        )
        attention = _StepAttention(self._layers, self._shape, used, slots, members, lengths, positions)
        return self._forward(batch, attention, slice(len(running)), draw)

    def idle(self) -> None:
        sizes = []

        def attention(kernel: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            sizes.append(key[:, :, 0].nbytes + value[:, :, 0].nbytes)
            return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

        batch = _packed([[0] * self._multiple]).map(partial(upload, device=self._device))
        self._model.forward([replace(batch, attention=attention)], lambda batch, head: (batch.sources, None))
        self._token_bytes = max(self._token_bytes, sum(sizes))

    def _forward(self, batch: Batch, attention: Callable[..., Tensor], last: Any, draw: Draw) -> Tensor | None:
        def read(batch: Batch, head: Any) -> tuple[Tensor, None]:
            return draw(head.logits_at(last)), None

        (result,) = self._model.forward([replace(batch, attention=attention)], read)
        return None if result is None else result[0]

    def _choose_shape(self, waiting: list[Group]) -> None:
        """Size the slots for the longest groups. If not all fit at once, much shorter ones wait for smaller slots."""
        shape, limits, longest, self._admissible = _Shape(), self._limits, waiting[-1][0].max_length, 0
        for group in reversed(waiting):
            first = group[0]
            sizes = max(shape.samples, len(group)), max(shape.prompt_tokens, len(first.request.prompt))
            wider = _Shape(0, *sizes, max(shape.new_tokens, first.limit))
            slot_bytes = (wider.prompt_tokens + wider.samples * wider.new_tokens) * self._token_bytes
            fitting = min(
                limits.bytes // (slot_bytes + wider.samples * limits.sample_bytes), limits.samples // wider.samples
            )
            if self._admissible and (not fitting or (fitting <= self._admissible and 2 * first.max_length < longest)):
                break
            self._admissible += 1
            shape = replace(wider, slots=max(1, min(int(fitting), self._admissible)))
        self._shape, self._layers = shape, []

    def _compact(self, running: Sequence[Sample]) -> None:
        """Attention covers all slots up to the last that is in use, so a sparse cache is moved to the first slots."""
        taken = sorted({self._places[sample][0] for sample in running})
        if 2 * len(taken) > taken[-1] + 1:
            return
        sources, moved = upload(taken, self._device), {slot: new for new, slot in enumerate(taken)}
        for tensor in (tensor for layer in self._layers for tensor in (*layer.prompt, *layer.own)):
            tensor[: len(taken)] = tensor[sources]
        self._places = {sample: (moved[self._places[sample][0]], self._places[sample][1]) for sample in running}

    def _attend_prompts(
        self,
        numbers: "count[int]",
        stored_at: Tensor,
        sharing: tuple[Tensor, Tensor] | None,
        kernel: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: AttentionMask,
        scores: ScoreMod,
    ) -> Tensor:
        if sharing:
            query, key, value = (part.transpose(1, 2)[:, sharing[0]].transpose(1, 2) for part in (query, key, value))
        if (number := next(numbers)) == len(self._layers):
            shape, heads = self._shape, key.shape[1]
            own = shape.samples, min(_FIRST_OWN_WIDTH, shape.new_tokens)
            self._layers.append(
                _Layer(
                    tuple(
                        part.new_zeros(shape.slots, heads, shape.prompt_tokens, part.shape[-1]) for part in (key, value)
                    ),
                    tuple(part.new_zeros(shape.slots, heads, *own, part.shape[-1]) for part in (key, value)),
                )
            )
        slots, positions = stored_at
        for cache, part in zip(self._layers[number].prompt, (key, value), strict=True):
            cache[slots, :, positions] = part[0, :, : len(slots)].transpose(0, 1)
        output = kernel(query, key, value, mask, scores)
        return output[:, sharing[1]] if sharing else output


class _StepAttention:
    """Stands in for the attention of each layer in turn, during one step. Its tensors have an entry for each sample."""

    def __init__(
        self,
        layers: list[_Layer],
        shape: _Shape,
        used: _Shape,
        slots: Tensor,
        members: Tensor,
        lengths: Tensor,
        positions: Tensor,
    ) -> None:
        self._layers, self._shape, self._used = iter(layers), shape, used
        self._slots, self._members, self._columns = slots, members, positions - lengths
        self._grids = lengths.new_zeros(2, used.slots, used.samples)
        self._grids[:, slots, members] = torch.stack([lengths, positions])
        self._biases: dict[tuple[int | None, int | None], Tensor] = {}

    def __call__(
        self, kernel: Any, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod
    ) -> Tensor:
        layer, used, slots, members = next(self._layers), self._used, self._slots, self._members
        padding = query.shape[2] - len(slots)
        query, key, value = (part[0, :, : len(slots)].transpose(0, 1) for part in (query, key, value))
        if (width := layer.own[0].shape[-2]) < used.new_tokens:
            layer.own = tuple(F.pad(part, (0, 0, 0, min(width, self._shape.new_tokens - width))) for part in layer.own)
        for cache, part in zip(layer.own, (key, value), strict=True):
            cache[slots, :, members, self._columns] = part
        if (reach := (mask.window, mask.chunk)) not in self._biases:
            lengths, positions = self._grids
            self._biases[reach] = decode_attention.mask_bias(
                lengths, positions, used.prompt_tokens, used.new_tokens, mask
            )

        grouped = query.unflatten(1, (key.shape[1], -1))
        queries = query.new_zeros(used.slots, key.shape[1], used.samples, *grouped.shape[2:])
        queries[slots, :, members] = grouped
        prompt = [part[: used.slots, :, : used.prompt_tokens] for part in layer.prompt]
        own = [part[: used.slots, :, :, : used.new_tokens] for part in layer.own]
        output = decode_attention.attend(queries, prompt, own, self._biases[reach], scores)[slots, :, members].flatten(
            1, 2
        )
        return (F.pad(output, (0, 0, 0, 0, 0, padding)) if padding else output)[None]


def _packed(documents: Sequence[Sequence[int]]) -> Batch:
    """A micro-batch on the host, without targets."""
    return collate([(np.array(ids), np.zeros(len(ids), np.float32)) for ids in documents], "packed")
