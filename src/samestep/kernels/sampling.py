"""Drawing tokens from logits, with random numbers that depend only on a key and a position.

A draw uses the Gumbel-max method twice: among blocks of the vocabulary, and then within the chosen block. That is
exact, and needs a few hundred random numbers instead of one for each token of the vocabulary. Unlike with the inverse
of the cumulative distribution, rounding changes the outcome only at a near-tie.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256


def penalize_repeats(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """transformers' repetition penalty, in fp32. `seen` marks the tokens of each row's prompt and answer so far."""
    logits = logits.float()
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def sampling_logprobs(logits: Tensor, temperature: float, top_p: float = 1.0, top_k: int = 0) -> Tensor:
    """The distribution that `draw` samples from, in fp32. It is differentiable, so that a trainer can reproduce it.

    Top-k keeps each token that has fewer than `top_k` strictly likelier ones. Of those, top-p keeps each token for
    which the strictly likelier ones have less than `top_p` of the probability.
    Greedy decoding, at temperature 0, reports the model's own distribution.
    """
    logits = logits.float() if temperature in (0, 1) else logits.float() / temperature
    if temperature and 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.detach().topk(top_k).values[..., -1:], -torch.inf)
    if temperature and top_p < 1:
        ranked = logits.detach().sort(dim=-1, descending=True).values
        kept = (ranked.softmax(dim=-1).cumsum(dim=-1)[..., :-1] < top_p).sum(dim=-1, keepdim=True)
        logits = logits.masked_fill(logits < ranked.gather(-1, kept), -torch.inf)
    return logits.log_softmax(dim=-1)


def draw(
    logits: Tensor, keys: Tensor, positions: Tensor, temperature: float, top_p: float, top_k: int = 0
) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-probability. `keys` and `positions` are int64, one for each row."""
    logprobs = sampling_logprobs(logits, temperature, top_p, top_k)
    if not temperature:
        tokens = logits.argmax(dim=-1)
    else:
        rows, vocabulary = logprobs.shape
        probabilities, padding = logprobs.exp(), -vocabulary % _BLOCK
        blocks = (F.pad(probabilities, (0, padding)) if padding else probabilities).view(rows, -1, _BLOCK)
        noise = _exponential_noise(keys, positions, blocks.shape[1] + _BLOCK)
        block = (blocks.sum(dim=-1) / noise[:, _BLOCK:]).argmax(dim=-1)
        within = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
        tokens = block * _BLOCK + (within / noise[:, :_BLOCK]).argmax(dim=-1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def _exponential_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """`count` draws for each row. A hash replaces a generator's state, so every device and batch gives the same."""
    counters = (positions[:, None] << 20) + torch.arange(count, device=keys.device)
    bits = _mix(keys[:, None] + counters * _signed(0x9E3779B97F4A7C15))
    return -((_shift(bits, 41).float() + 0.5) / 2**23).log()


def _mix(state: Tensor) -> Tensor:
    """SplitMix64's output function."""
    state = (state ^ _shift(state, 30)) * _signed(0xBF58476D1CE4E5B9)
    state = (state ^ _shift(state, 27)) * _signed(0x94D049BB133111EB)
    return state ^ _shift(state, 31)


def _shift(bits: Tensor, by: int) -> Tensor:
    """A logical shift to the right. torch's `>>` keeps the sign."""
    return (bits >> by) & ((1 << (64 - by)) - 1)


def _signed(constant: int) -> int:
    return constant - (1 << 64)
