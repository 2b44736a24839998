"""The vision and audio towers of a multimodal model: their sizes, and attention within each image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, vision_utils

from samestep.kernels import attention
from samestep.models.cost import block_flops
from samestep.models.placeholders import to_device
from samestep.models.structure import blocks, decoder_blocks

#: Qwen's towers take each image's grid of patches, and their decoders take positions with three axes (M-RoPE).
QWEN_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
#: With "flash" in its name, a tower passes its images' boundaries. Otherwise it loops over them, or builds a mask.
PER_IMAGE_ATTENTION = "samestep_flash_per_image"


def tower_blocks(model: Any) -> list[nn.Module]:
    """The blocks outside the text decoder, which include Whisper's encoder."""
    in_decoder = set(decoder_blocks(model))
    return [block for block in blocks(model).values() if block not in in_decoder]


@dataclass(frozen=True)
class TowerSizes:
    """For the planner. A position is a patch of an image, or a frame of a clip."""

    blocks: int
    hidden: int
    block_weights: float
    flops_per_position: float  # over all blocks, with the backward pass if there is one
    trains: bool
    positions_per_token: float  # of the placeholder tokens that they become
    positions_per_row: int  # of a tower that pads each clip to a fixed length

    @classmethod
    def of(cls, model: Any) -> "TowerSizes | None":
        if not (all_blocks := tower_blocks(model)):
            return None
        weights = [weight for block in all_blocks for weight in block.parameters()]
        numel, trains = sum(weight.numel() for weight in weights), any(weight.requires_grad for weight in weights)
        flops = sum(block_flops(block, model) for block in all_blocks) if trains else 2 * numel
        hidden, frames = input_width(all_blocks[0]), frames_per_clip(model.config)
        patches = _patches_per_token(model.config) if hasattr(model.config, "vision_config") or not frames else 0
        return cls(len(all_blocks), hidden, numel / len(all_blocks), flops, trains, patches, frames)

    @property
    def block_activations(self) -> float:
        """The elements that a block saves per position: its linear layers' outputs, and its norms' and residuals'."""
        return self.block_weights / self.hidden + 6 * self.hidden

    def positions(self, tokens: float, rows: float) -> float:
        """If all `tokens` are placeholders, and each row has one clip."""
        return max(self.positions_per_token * tokens, self.positions_per_row * rows)


def input_width(block: nn.Module) -> int:
    return next(weight.shape[1] for weight in block.parameters() if weight.ndim == 2)


def frames_per_clip(config: Any) -> int:
    """The positions of an audio tower that pads every clip to the same length, as Whisper's does. Otherwise 0."""
    return getattr(getattr(config, "audio_config", None) or config, "max_source_positions", 0)


def _patches_per_token(config: Any) -> float:
    vision = getattr(config, "vision_config", None)
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return (vision.image_size // vision.patch_size) ** 2 / tokens  # type: ignore[union-attr]
    sides = (getattr(part, name, None) for part in (config, vision) for name in ("spatial_merge_size", "scale_factor"))
    return next((side for side in sides if isinstance(side, int)), 1) ** 2


def concatenating_tower(model: Any) -> Any | None:
    """The vision tower, if it takes the patches of all images as one sequence."""
    vision_type = getattr(getattr(model.config, "vision_config", None), "model_type", None)
    concatenates = model.config.model_type in QWEN_FAMILIES or vision_type == "pixtral"
    return model.get_encoder("image") if concatenates else None


def add_indices(tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook for a `concatenating_tower`. It computes from the images' sizes, which are on the host."""
    if (sizes := kwargs.get("image_sizes")) is not None:
        patches = (torch.as_tensor(sizes).cpu() // tower.patch_size).prod(dim=1)
        return args, kwargs | {"host_boundaries": F.pad(patches.cumsum(0), (1, 0)).int()}
    if (grid := kwargs.get("grid_thw")) is None or not grid.is_cpu:
        return args, kwargs
    return args, kwargs | dict(_qwen_indices(tower, grid, args[0].device))


def _qwen_indices(tower: Any, grid: Tensor, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    merge = tower.spatial_merge_size
    yield "position_ids", to_device(vision_utils.get_vision_position_ids(grid, merge), device)
    if hasattr(tower, "num_grid_per_side"):
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        )
        yield from (("interp_indices", to_device(indices, device)), ("interp_weights", to_device(weights, device)))
    if hasattr(tower, "window_size"):
        order, boundaries = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        yield from (("window_index", to_device(order, device)), ("cu_window_seqlens", boundaries))


def attended_pairs(hidden: Tensor, kwargs: dict[str, Any]) -> int:
    """The (query, key) pairs of a tower's block that is called with `hidden` and `kwargs`."""
    boundaries = kwargs.get("host_boundaries", kwargs.get("cu_seqlens"))
    if isinstance(boundaries, Tensor) and boundaries.is_cpu:
        return int(boundaries.diff().long().square().sum())
    return hidden.shape[:-1].numel() * hidden.shape[-2] if hidden.ndim == 3 else 0


def _attend_per_image(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: Tensor,
    host_boundaries: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Bidirectional attention within each image or window. The shapes are those of `kernels.attention`."""
    boundaries = cu_seq_lens_q.cpu() if host_boundaries is None else host_boundaries
    lengths = boundaries.diff().tolist()
    if not dropout and query.shape[-1] % 8 == 0 and attention.is_available("flash", query.device, query.dtype):
        bounds, longest = to_device(boundaries, query.device), max(lengths)
        query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
        # This window hides nothing. Without one, torch would choose cuDNN, which samestep uses only when asked to.
        window = longest, longest
        output: Any = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=scaling, window_size=window
        )
        return output[None], None
    images = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scaling) for q, k, v in images]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register(PER_IMAGE_ATTENTION, _attend_per_image)
