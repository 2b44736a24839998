"""The divergence between a student's and a teacher's distributions, fused with both output layers.

It runs in the chunks of `cross_entropy`, with one more matrix product for the teacher's logits. The sums are over the
whole vocabulary. If that is sharded, the ranks exchange three or four numbers for each target, and never logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.devices import is_gpu
from samestep.kernels.cross_entropy import Chunks, LogitRule, compiled_for_logits
from samestep.types import Divergence, TeacherOutput

_AllGather = Callable[[Tensor, int], Tensor]


def chunk_divisor(compiled: bool) -> int:
    """A chunk has this many times fewer rows than the cross-entropy's, because it needs more tensors of its size."""
    return 2 if compiled else 4


def chunked_divergence(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    rule: LogitRule,
    teacher: TeacherOutput,
    divergence: Divergence,
    *,
    expected_gradient: Tensor | None = None,
    compiled: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `Head.divergence` for the result, and `chunked_cross_entropy` for the other arguments."""
    plain = Chunks.of(hidden, weight, targets, rule, compiled, **options)
    divergences, lm_losses = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
    chunks = _DivergenceChunks(
        **vars(replace(plain, rows=max(1, plain.rows // chunk_divisor(compiled)))),
        # A pipeline keeps the teacher's hidden states on the host until they are needed.
        teacher=teacher._replace(hidden=teacher.hidden.to(hidden.device, non_blocking=is_gpu(hidden.device))),
        divergence=divergence,
        compare=_compiled_compare() if compiled else _compare,
        divergences=divergences,
        lm_losses=lm_losses,
    )
    loss, _, hits = chunks.weighted_sum(hidden, weight, bias, weights, expected_gradient)
    return loss, divergences, lm_losses, hits


def full_divergence(logits: Tensor, teacher_logits: Tensor, divergence: Divergence) -> Tensor:
    """Each row's divergence by the textbook's formula, for autograd to differentiate."""
    shared = min(logits.shape[1], teacher_logits.shape[1])
    student, teacher = (_log_softmax(each[:, :shared], divergence.temperature) for each in (logits, teacher_logits))

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(dim=1)

    if divergence.kind == "jsd":
        mixture = torch.logaddexp(student, teacher) - math.log(2)
        return (kl(student, mixture) + kl(teacher, mixture)) / 2
    return kl(teacher, student) if divergence.kind == "forward" else kl(student, teacher)


@dataclass(frozen=True, kw_only=True)
class _DivergenceChunks(Chunks):
    teacher: TeacherOutput
    divergence: Divergence
    compare: Callable[..., Any]
    # The two terms of each target's loss, which the loop fills in.
    divergences: Tensor
    lm_losses: Tensor

    def score_chunk(self, raw: Tensor, part: slice, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        teacher, share, ids = self.teacher, self.divergence.lm_share, slice(self.first_id, self.first_id + raw.shape[1])
        assert teacher.weight is not None
        teacher_raw = F.linear(teacher.hidden[part], teacher.weight[ids], _rows_of(teacher.bias, ids))
        scaled = None if weights is None else weights * (1 - share)
        self.divergences[part], gradient = self.compare(
            raw, teacher_raw, scaled, self.rule, teacher.rule, self.divergence, self.all_gather
        )
        del teacher_raw
        # This comes second, because it may overwrite `raw`.
        lm_weights = weights * share if weights is not None and share else None
        self.lm_losses[part], hits, lm_gradient = super().score_chunk(raw, part, lm_weights)
        if lm_gradient is not None:
            gradient += lm_gradient
        return self.divergence.loss(self.divergences[part], self.lm_losses[part]), hits, gradient


def _rows_of(bias: Tensor | None, ids: slice) -> Tensor | None:
    return None if bias is None else bias[ids]


def _log_softmax(logits: Tensor, temperature: float, all_gather: _AllGather | None = None) -> Tensor:
    """On a CPU, torch's own is off by up to 1e-4 for a large vocabulary, because it adds the terms one by one."""
    logits = logits if temperature == 1 else logits / temperature
    total = logits.logsumexp(dim=1)
    return logits - (total if all_gather is None else all_gather(total[None], 0).logsumexp(dim=0))[:, None]


def _compare(
    raw: Tensor,
    teacher_raw: Tensor,
    scaled_weights: Tensor | None,
    rule: LogitRule,
    teacher_rule: LogitRule,
    divergence: Divergence,
    all_gather: _AllGather | None,
) -> tuple[Tensor, Tensor | None]:
    """A chunk's divergences, and their gradient with respect to `raw`, whose columns beyond the teacher's are padding.

    With the student's distribution p and the teacher's q, the gradient for the softmax's input is p - q for KL(q ‖ p),
    and p (log p - log r - KL(p ‖ r)) for KL(p ‖ r) with a constant r. The Jensen-Shannon divergence has half of the
    latter, with r = (p + q) / 2: the terms that come from the dependence of r on p cancel.
    """

    def kl(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """KL(first ‖ second), its term for each token, and the first distribution, which overwrites `first`."""
        terms = (first - second).mul_(probabilities := first.exp_())
        total = terms.sum(dim=1)
        return total if all_gather is None else all_gather(total[None], 0).sum(dim=0), terms, probabilities

    shared = raw[:, : teacher_raw.shape[1]]
    student = _log_softmax(rule(shared.float()), divergence.temperature, all_gather)
    teacher = _log_softmax(teacher_rule(teacher_raw.float()), divergence.temperature, all_gather)
    factor = rule.scale / divergence.temperature
    if divergence.kind == "forward":
        values, teacher = kl(teacher, student)[::2]
        gradient = None if scaled_weights is None else student.exp_().sub_(teacher)
    elif divergence.kind == "reverse":
        values, terms, student = kl(student, teacher)
        gradient = None if scaled_weights is None else terms.sub_(student.mul_(values[:, None]))
    else:
        mixture = torch.logaddexp(student, teacher).sub_(math.log(2))
        of_teacher = kl(teacher, mixture)[0]
        del teacher
        of_student, terms, student = kl(student, mixture)
        values, factor = (of_student + of_teacher) / 2, factor / 2
        gradient = None if scaled_weights is None else terms.sub_(student.mul_(of_student[:, None]))
    if gradient is None or scaled_weights is None:
        return values, None
    gradient.mul_(scaled_weights[:, None] * factor)
    if rule.cap is not None:
        gradient.mul_(1 - (rule(shared.float()) / rule.cap) ** 2)
    padding = raw.shape[1] - shared.shape[1]
    return values, F.pad(gradient.to(raw.dtype), (0, padding)) if padding else gradient.to(raw.dtype)


@cache
def _compiled_compare() -> Callable[..., Any]:
    return compiled_for_logits(_compare)
