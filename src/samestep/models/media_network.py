"""The `Network` of a model that takes images or audio through a processor.

The text decoder runs like any language model's, on packed documents. A tower runs only in the micro-batches that have
its kind of media, so FSDP gathers its weights with the root group, in which every rank takes part.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.kernels.attention import AttentionMask
from samestep.models import placeholders, towers
from samestep.models.cost import block_flops
from samestep.models.kernel_set import Kernels
from samestep.models.network import Network, block_forward
from samestep.models.structure import batch_norms, random_settings
from samestep.types import Batch

# The models read these as Python numbers.
_ON_HOST = ("image_grid_thw", "image_sizes")
_BIDIRECTIONAL_FAMILIES = ("gemma3",)  # in which `token_type_ids` marks the tokens of images
_FEATURES = ("pixel_values", "input_features", "input_values")


class MediaNetwork(Network):
    has_media = True

    def __init__(self, model: Any, longest_document: int, dtype: torch.dtype) -> None:
        super().__init__(model, longest_document)
        config, self._dtype = model.config, dtype
        self._is_qwen = config.model_type in towers.QWEN_FAMILIES
        self.bidirectional_images = config.model_type in _BIDIRECTIONAL_FAMILIES
        #: Each tower block's width, and its FLOPs per position without and with a backward pass.
        self._tower_blocks = {
            block: (towers.input_width(block), 2 * _matrix_elements(block), block_flops(block, model))
            for block in towers.tower_blocks(model)
        }
        self._concatenating = towers.concatenating_tower(model)
        if self._concatenating is not None:
            self._concatenating.register_forward_pre_hook(towers.add_indices, with_kwargs=True)
            self._default_tower_attention = self._concatenating.config._attn_implementation
        if config.is_encoder_decoder:
            self.padding_reason = "each row attends to its own clip"
        elif hasattr(model.base_model, "get_rope_index") and not self._is_qwen:
            self.padding_reason = "it computes its own positions"

        for module in model.modules() if self._is_qwen else ():
            if type(module) is nn.Conv3d:
                module.forward = partial(_embed_patches, module)  # type: ignore[method-assign]
        for norm in batch_norms(model) if dtype != torch.float32 else ():
            norm.forward = partial(_batch_norm_in_fp32, norm)

        skips_layers = any(key.endswith("layerdrop") for key in self.random_settings())
        self.sharded_blocks = [block for block in self.blocks if not skips_layers and self._always_runs(block)]
        always_used = [*self.sharded_blocks, model.get_input_embeddings(), model.get_output_embeddings()]
        used = {weight for module in always_used for weight in module.parameters()}
        self.optional_weights = [name for name, w in model.named_parameters() if w.requires_grad and w not in used]
        if self.optional_weights and not config.is_encoder_decoder:
            self._embedded = _with_gradient

    def random_settings(self) -> list[str]:
        return random_settings(self.model, towers=True)

    def use(self, kernels: Kernels) -> None:
        """The reference kernels leave the tower's attention to transformers, so that the probe checks ours."""
        if (tower := self._concatenating) is not None:  # transformers would refuse a name with "flash" in it
            tower.config._attn_implementation = self._default_tower_attention
        super().use(kernels)
        if tower is not None and kernels.batch_format != "single":
            tower.config._attn_implementation = towers.PER_IMAGE_ATTENTION

    def _always_runs(self, block: nn.Module) -> bool:
        """Whisper's dummy rows get a clip, and Llama 3.2 Vision skips its cross-attention without an image."""
        is_optional = block in self._tower_blocks or "CrossAttention" in type(block).__name__
        return self.model.config.is_encoder_decoder or not is_optional

    def _inputs(self, batch: Batch, stack: ExitStack) -> dict[str, Any]:
        on_host, device = batch.on_host or batch, batch.input_ids.device
        media = {
            name: on_host.model_inputs[name].cpu() if name in _ON_HOST and self._concatenating is not None else value
            for name, value in batch.model_inputs.items()
        }
        media |= {name: value.to(self._dtype) for name, value in media.items() if name.startswith(_FEATURES)}
        if self.model.config.is_encoder_decoder:
            return self._whisper_inputs(batch, media)
        inputs = super()._inputs(batch, stack) | media
        if self.kernels.batch_format == "packed":
            if self.bidirectional_images:  # `_attention_mask` takes their place
                inputs.pop("token_type_ids", None)
            for name in (name for name in media if name.endswith("attention_mask") and "cross" in name):
                raise NotImplementedError(f"it takes a {name}")
        if self._is_qwen:
            positions = batch.position_ids.expand(3, -1, -1)
            if "image_grid_thw" in media:
                positions = placeholders.to_device(self._image_positions(on_host), device)
            inputs["position_ids"] = torch.cat([batch.position_ids[None], positions])
        if media:
            stack.enter_context(placeholders.found_on_host(self.model, batch.input_ids, on_host.input_ids.cpu()))
        return inputs

    def _whisper_inputs(self, batch: Batch, media: dict[str, Tensor]) -> dict[str, Any]:
        ids, config = batch.input_ids, self.model.config
        inputs = {"decoder_input_ids": ids, **self._options, **media}
        if "input_features" not in media:  # a dummy or a trial micro-batch
            shape = len(ids), config.num_mel_bins, 2 * config.max_source_positions
            inputs["input_features"] = ids.new_zeros(shape, dtype=self._dtype)
        if self.kernels.batch_format == "padded":
            # Rows are padded on the right, so a causal mask is enough. transformers would wait to find that out.
            hidden = ids.new_full((ids.shape[1], ids.shape[1]), torch.finfo(self._dtype).min, dtype=self._dtype)
            inputs["decoder_attention_mask"] = hidden.triu(1).expand(len(ids), 1, -1, -1)
        return inputs

    def _image_positions(self, batch: Batch) -> Tensor:
        """M-RoPE's three axes, from the model's own function. It gets each document as a row, to begin it at 0."""
        lengths, real = torch.tensor(batch.lengths, device="cpu"), batch.attention_mask.cpu()
        mask = torch.arange(max(batch.lengths), device="cpu") < lengths[:, None]

        def as_rows(values: Tensor) -> Tensor:
            return torch.zeros_like(mask, dtype=values.dtype).masked_scatter_(mask, values.cpu()[real])

        by_document, _ = self.model.base_model.get_rope_index(
            as_rows(batch.input_ids),
            mm_token_type_ids=as_rows(batch.model_inputs["mm_token_type_ids"]),
            image_grid_thw=batch.model_inputs["image_grid_thw"].cpu(),
            attention_mask=mask,
        )
        positions = by_document.new_zeros(3, *real.shape)
        positions[:, real] = by_document[:, mask]
        return positions

    def _attention_mask(self, batch: Batch) -> AttentionMask:
        mask = super()._attention_mask(batch)
        if not self.bidirectional_images:
            return mask
        token_types = batch.model_inputs.get("token_type_ids", torch.zeros_like(batch.input_ids))
        return replace(mask, last_seen=last_of_each_image(token_types[0] == 1, batch.position_ids[0]))

    def _run_block(self, index: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if block not in self._tower_blocks:
            return super()._run_block(index, block, *args, **kwargs)
        if not torch.is_grad_enabled():
            return block_forward(block, *args, **kwargs)
        compiled = self.kernels.compile and self._concatenating is None  # whose attention reads the images' sizes
        forward: Callable[..., Any] = self.switch.for_blocks(block_forward) if compiled else block_forward
        # A tower runs first, so it counts among the first blocks that selective checkpointing takes.
        output = self.activation_policy.run(index, -1, block, partial(forward, block, **kwargs), args, compiled)
        if self._batch and self._batch.documents:
            hidden = output[0] if isinstance(output, tuple) else output
            width, forward_only, with_backward = self._tower_blocks[block]
            scores = 4 * width * towers.attended_pairs(hidden, kwargs)
            positions = hidden.numel() // width
            self.tower_flops += (
                positions * with_backward + 3 * scores if hidden.requires_grad else positions * forward_only + scores
            )
        return output


def last_of_each_image(is_image: Tensor, positions: Tensor) -> Tensor:
    """For each token of a packed row, the index of the last token of its image. A text token gets its own."""
    indices = torch.arange(len(is_image), device=is_image.device)
    goes_on = is_image & (is_image & (positions > 0)).roll(-1)
    return indices.masked_fill(goes_on, len(is_image) - 1).flip(0).cummin(0).values.flip(0)


def _matrix_elements(block: nn.Module) -> int:
    return sum(weight.numel() for weight in block.parameters() if weight.ndim > 1)


def _with_gradient(embeddings: Tensor, batch: Batch) -> Tensor:
    """If only a tower trains, a rank without media still has to take part in the collectives of a backward pass."""
    if embeddings.requires_grad or not torch.is_grad_enabled():
        return embeddings
    return embeddings + embeddings.new_zeros((), requires_grad=True)


def _embed_patches(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    """Qwen's kernel covers an entire patch, so this is one matrix product. Without cuDNN, Conv3d loops over patches."""
    if patches.shape[2:] != conv.kernel_size or any(conv.padding) or conv.groups > 1:
        return nn.Conv3d.forward(conv, patches)
    return nn.functional.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]


def _batch_norm_in_fp32(norm: nn.Module, hidden: Tensor) -> Tensor:
    """The running statistics stay in fp32, and torch's kernel needs the weights in the same dtype."""
    clone = copy.copy(norm)
    clone._parameters = {name: None if weight is None else weight.float() for name, weight in norm._parameters.items()}  # type: ignore[misc]
    return type(norm).forward(clone, hidden)
