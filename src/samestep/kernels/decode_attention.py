"""Attention of one new token for each sample, where the samples of a prompt share the prompt's keys and values.

A prompt's keys are multiplied with the queries of all its samples and of all heads of a group at once, so they are
read once. The scores with the prompt and with a sample's own tokens then go through one softmax.
"""

import torch
from torch import Tensor

from samestep.kernels.attention import AttentionMask, ScoreMod


def mask_bias(
    prompt_lengths: Tensor, positions: Tensor, prompt_width: int, own_width: int, mask: AttentionMask
) -> Tensor:
    """Minus infinity for the keys that a query does not see and 0 for the others, in the shape that `attend` takes.

    `prompt_lengths` and the queries' `positions` are (prompts, samples).
    """
    lengths, positions = prompt_lengths[..., None], positions[..., None]
    columns = torch.arange(-prompt_width, own_width, device=positions.device)
    in_prompt = columns < 0
    keys = columns + torch.where(in_prompt, prompt_width, lengths)
    hidden = (keys > positions) | (in_prompt & (keys >= lengths))
    if mask.window is not None:
        hidden |= keys <= positions - mask.window
    if mask.chunk is not None:
        hidden |= keys // mask.chunk != positions // mask.chunk
    return torch.where(hidden, -torch.inf, 0.0)[:, None, :, None]


def attend(query: Tensor, prompt: list[Tensor], own: list[Tensor], bias: Tensor, scores: ScoreMod) -> Tensor:
    """`query` and the result are (prompts, key heads, samples, heads per key head, dim).

    The `prompt` keys and values are (prompts, key heads, tokens, dim), and the `own` ones have an axis of samples
    before that of tokens.
    """
    query = query * (query.shape[-1] ** -0.5 if scores.scale is None else scores.scale)  # first, or fp16 may overflow
    per_prompt, widths = query.shape[2:4], [prompt[0].shape[-2], own[0].shape[-2]]
    with_prompt = (query.flatten(2, 3) @ prompt[0].mT).unflatten(2, per_prompt)
    logits = torch.cat([with_prompt, query @ own[0].mT], dim=-1).float()
    if scores.softcap is not None:
        logits = logits.div_(scores.softcap).tanh_().mul_(scores.softcap)
    logits = logits.add_(bias)
    if scores.sinks is not None:
        sinks = scores.sinks.float().view(query.shape[1], 1, -1, 1)
        logits = torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], dim=-1)
    on_prompt, on_own = logits.softmax(dim=-1)[..., : sum(widths)].to(query.dtype).split(widths, dim=-1)
    return (on_own @ own[1]).add_((on_prompt.flatten(2, 3) @ prompt[1]).unflatten(2, per_prompt))
