"""Decoding with transformers' own caches, for models with recurrent layers, a tower, an encoder or their own attention.

Each prompt runs alone, so it needs no padding and its media need no collating. Its cache is then repeated for its
samples and joined to that of the running ones, with the shorter keys and values padded on the left.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from samestep.data.collate import collate
from samestep.engine.generation.samples import Capacity, Decoder, Draw, Group, Sample, upload
from samestep.engine.parallel_model import ParallelModel

# These hold only keys, values and recurrent states. Other layers may hold anything, so their caches are never joined.
_JOINABLE_LAYERS = {
    "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer",
}  # fmt: skip


@dataclass
class _Row:
    """A sample's row in the cache."""

    sample: Sample
    position_offset: Tensor  # (1,): an image can take fewer positions than tokens, and some models count from 1
    encoded: Tensor | None  # (frames, hidden): the output of an encoder
    image_mask: Tensor | None  # which tiles of its images a new token attends to, in a model with cross-attention


class CachedDecoder(Decoder):
    def __init__(self, model: ParallelModel, limits: Capacity) -> None:
        self._network, self._limits, self._device = model.network, limits, model.world.device
        self._module = module = model.network.model
        self._prefix = "decoder_" if module.config.is_encoder_decoder else ""
        accepted = inspect.signature(module.forward).parameters
        self._takes_positions = f"{self._prefix}position_ids" in accepted
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._no_inputs: Any = collate([], "padded")
        self._cache: Any = None
        self._cache_argument = ""  # its name differs between models, and between versions of transformers
        self._rows: list[_Row] = []
        self._length = 0  # of the cache, with the padding
        self._joinable = self._has_keys = True
        self._masks_encoder = False
        self._token_bytes = self._fixed_bytes = 0.0  # of a row, as last measured

    def has_standard_cache(self) -> bool:
        """Every rank calls it, because it runs the model."""
        return bool(self._prefix) or _cache_of(self._run_one_token()) is not None

    def group_size(self, sample: Sample) -> int:
        return max(1, min(self._limits.samples, int(self._limits.bytes // self._row_bytes(sample.max_length))))

    def admit(self, waiting: list[Group], running: Sequence[Sample]) -> list[Group]:
        if not waiting or not running:
            return [waiting.pop()] if waiting else []
        group, rows = waiting[-1], len(running) + len(waiting[-1])
        prompt_tokens, lengths = len(group[0].request.prompt), {sample.length - 1 for sample in running}
        # Without the argument `position_ids`, a model would count the padding as positions.
        can_join = self._joinable and (self._takes_positions or not self._has_keys or lengths == {prompt_tokens})
        longest = max(prompt_tokens, *lengths) + max(sample.limit - sample.drawn for sample in (*running, group[0]))
        fits = rows <= self._limits.samples and rows * self._row_bytes(longest) <= self._limits.bytes
        return [waiting.pop()] if can_join and fits else []

    def prefill(self, groups: Sequence[Group], draw: Draw) -> Tensor:
        (group,) = groups
        self._keep([row.sample for row in self._rows if not row.sample.is_finished])
        request = group[0].request
        ids = upload([list(request.prompt)], self._device)
        inputs = {
            name: upload(value, self._device) for name, value in (request.inputs() if request.inputs else {}).items()
        }
        positions = [ids.new_full((1,), ids.shape[1] - 1)]

        def note_positions(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if isinstance(given := kwargs.get("position_ids"), Tensor):
                positions.append(given.flatten()[-1:])

        with self._module.get_decoder().register_forward_pre_hook(note_positions, with_kwargs=True):
            output = self._run(ids, torch.ones_like(ids), inputs)
        named_cache = _cache_of(output)
        assert named_cache is not None
        self._cache_argument, cache = named_cache
        self._measure(cache, ids.shape[1])
        self._masks_encoder = bool(self._prefix) and "input_ids" in inputs
        encoded, image_mask = output.get("encoder_last_hidden_state"), inputs.get("cross_attention_mask")
        extras = None if encoded is None else encoded[0], None if image_mask is None else image_mask[0, -1:]
        rows = [_Row(sample, positions[-1] - (ids.shape[1] - 1), *extras) for sample in group]
        cache.reorder_cache(ids.new_zeros(len(group)))
        if self._rows:
            self._length = max(self._length, ids.shape[1])
            _join(self._cache, cache, self._length)
        else:
            self._cache, self._length = cache, ids.shape[1]
        self._rows += rows
        return draw(output.logits[:, -1].expand(len(group), -1))

    def step(self, running: Sequence[Sample], tokens: Tensor, draw: Draw) -> Tensor:
        self._keep(running)
        self._length += 1
        rows, lengths = self._rows, upload([sample.length for sample in running], self._device)[:, None]
        arguments: dict[str, Any] = {self._cache_argument: self._cache}
        if self._takes_positions:
            offsets = torch.stack([row.position_offset for row in rows])
            arguments[f"{self._prefix}position_ids"] = lengths - 1 + offsets
        if encoded := [row.encoded for row in rows if row.encoded is not None]:
            # The cache has the cross-attention's keys and values, so only the shape of the encoder's output is read.
            longest = max(encoded, key=len)
            arguments["encoder_outputs"] = BaseModelOutput(last_hidden_state=longest.expand(len(rows), -1, -1))
            if self._masks_encoder:
                frames = upload(list(map(len, encoded)), self._device)[:, None]
                arguments["attention_mask"] = _left_padding_mask(frames, len(longest))
        if image_masks := [row.image_mask for row in rows if row.image_mask is not None]:
            arguments["cross_attention_mask"] = torch.stack(image_masks).expand(-1, self._length, -1, -1)
        # With a mask, transformers may wait for the device to see whether it is all ones.
        is_padded = self._has_keys and any(sample.length < self._length for sample in running)
        mask = _left_padding_mask(lengths, self._length) if is_padded else None
        return draw(self._run(tokens[:, None], mask, {}, **arguments).logits[:, -1])

    def idle(self) -> None:
        self._run_one_token()

    def _run_one_token(self) -> Any:
        ids = upload([[0]], self._device)
        output = self._run(ids, None, {})
        if not self._rows and (named_cache := _cache_of(output)):
            self._measure(named_cache[1], 1)
        return output

    def _run(self, ids: Tensor, mask: Tensor | None, inputs: Mapping[str, Tensor], **arguments: Any) -> Any:
        arguments |= {f"{self._prefix}input_ids": ids, f"{self._prefix}attention_mask": mask, "use_cache": True}
        field = "model_inputs" if self._network.has_media or self._prefix else "per_token"
        return self._network.run_model(arguments | self._options, replace(self._no_inputs, **{field: inputs}))

    def _keep(self, samples: Sequence[Sample]) -> None:
        """Drop the rows of all other samples, and the columns that then hold only padding."""
        if len(samples) == len(self._rows):
            return
        kept = set(samples)
        indices = [index for index, row in enumerate(self._rows) if row.sample in kept]
        self._rows = [self._rows[index] for index in indices]
        if not indices:
            self._cache = None
            return
        self._cache.reorder_cache(upload(indices, self._device))
        if self._joinable:
            self._length = max(sample.length - 1 for sample in samples)
            for layer in _self_attention(self._cache).layers:
                _resize(layer, self._length)
            for layer in _cross_attention_layers(self._cache) if self._masks_encoder else ():
                _resize(layer, max(len(row.encoded) for row in self._rows if row.encoded is not None))

    def _measure(self, cache: Any, tokens: int) -> None:
        layers = _self_attention(cache).layers
        with_keys = [layer for layer in layers if _has_keys(layer)]
        self._has_keys = bool(with_keys)
        is_known = all(type(layer).__name__ in _JOINABLE_LAYERS for layer in layers)
        has_cross_attention = bool(getattr(self._module.config.get_text_config(), "cross_attention_layers", None))
        self._joinable = is_known and not has_cross_attention
        self._token_bytes = sum((layer.keys.nbytes + layer.values.nbytes) / layer.keys.shape[-2] for layer in with_keys)
        every_layer = (*layers, *_cross_attention_layers(cache))
        all_bytes = sum(holder[name].nbytes for layer in every_layer for holder, name in _states(vars(layer)))
        self._fixed_bytes = all_bytes - sum(layer.keys.nbytes + layer.values.nbytes for layer in with_keys)

    def _row_bytes(self, tokens: int) -> float:
        """The margin is for a layer's copies: its cache as it grows, and its keys repeated for each head."""
        return 1.25 * (self._fixed_bytes + tokens * self._token_bytes) + self._limits.sample_bytes


def _cache_of(output: Any) -> tuple[str, Any] | None:
    kinds = DynamicCache, EncoderDecoderCache
    return next(((name, value) for name, value in output.items() if type(value) in kinds), None)


def _self_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _cross_attention_layers(cache: Any) -> list[Any]:
    return cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else []


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4


def _states(attributes: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a cache layer holds the tensors that have a row for each sample."""
    for name, value in attributes.items():
        if isinstance(value, dict):
            yield from _states(value)
        elif isinstance(value, Tensor) and value.ndim > 1:
            yield attributes, name


def _resize(layer: Any, length: int) -> None:
    """Pad or cut a layer's keys and values on the left, as if it had seen `length` tokens."""
    if not _has_keys(layer):
        return
    if layer.is_sliding:
        layer.cumulative_length, length = length, min(length, layer.sliding_window - 1)
    if change := length - layer.keys.shape[-2]:
        layer.keys, layer.values = (F.pad(part, (0, 0, change, 0)) for part in (layer.keys, layer.values))


def _join(cache: Any, other: Any, length: int) -> None:
    """Append the rows of `other` to `cache`."""
    pairs = [(*pair, length) for pair in zip(_self_attention(cache).layers, _self_attention(other).layers, strict=True)]
    for pair in zip(_cross_attention_layers(cache), _cross_attention_layers(other), strict=True):
        pairs.append((*pair, max(layer.get_seq_length() for layer in pair)))
    for layer, added, tokens in pairs:
        _resize(layer, tokens)
        _resize(added, tokens)
        for (holder, name), (added_holder, _) in zip(_states(vars(layer)), _states(vars(added)), strict=True):
            holder[name] = torch.cat([holder[name], added_holder[name]])


def _left_padding_mask(lengths: Tensor, width: int) -> Tensor:
    return (torch.arange(width, 0, -1, device=lengths.device) <= lengths).long()
