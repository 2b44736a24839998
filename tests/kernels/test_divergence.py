"""The chunked divergence against autograd on full logits."""

import random

import pytest
import teachers
import torch
import torch.nn.functional as F

from samestep.kernels.cross_entropy import LogitRule
from samestep.kernels.divergence import chunked_divergence
from samestep.types import Divergence, TeacherOutput

import plain


def check(seed, kind, **options):
    """Random sizes, rules, biases and padding."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, size = draw.choice([1, 7, 23]), draw.randint(5, 40)
    shared = size - draw.choice([0, 3])
    rule, teacher_rule = (LogitRule(draw.choice([1.0, 0.4]), draw.choice([None, 3.0])) for _ in range(2))
    divergence = Divergence(kind, draw.choice([1.0, 0.7, 2.0]), draw.choice([0.0, 0.3]))
    inputs = {"hidden": torch.randn(count, 6), "weight": torch.randn(size, 6), "bias": torch.randn(size)}
    teacher = TeacherOutput(torch.randn(count, 9), torch.randn(shared, 9), torch.randn(shared), teacher_rule)
    targets, weights = torch.randint(shared, (count,)), torch.rand(count)
    tensors = [tensor.requires_grad_() for tensor in inputs.values()]

    logits = rule(F.linear(*tensors))
    divergences = teachers.divergences(logits, teacher_rule(F.linear(*teacher[:3])), kind, divergence.temperature)
    lm_losses = F.cross_entropy(logits, targets, reduction="none")
    loss = (((1 - divergence.lm_share) * divergences + divergence.lm_share * lm_losses) * weights).sum()
    expected = loss.float(), divergences.float(), lm_losses, logits.argmax(1) == targets

    options |= {"chunk_rows": draw.choice([1, 20, 400]), "expected_gradient": torch.tensor(4.0)}
    found = chunked_divergence(*tensors, targets, weights, rule, teacher, divergence, **options)
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)
    gradients = (torch.autograd.grad(0.5 * values[0], tensors) for values in (found, expected))
    plain.assert_close(*(dict(zip(inputs, each, strict=True)) for each in gradients))
    with torch.no_grad():
        assert chunked_divergence(*tensors, targets, weights, rule, teacher, divergence, **options)[0] == found[0]


@pytest.mark.parametrize("kind", ["forward", "reverse", "jsd"])
def test_values_and_gradients_are_those_of_full_logits(kind):
    for seed in range(30):
        check(seed, kind)


@pytest.mark.parametrize("kind", ["forward", "reverse", "jsd"])
def test_a_large_vocabulary_with_one_likely_token_loses_no_digits(kind):
    torch.manual_seed(0)
    hidden, weight, teacher_weight = torch.ones(1, 1), *(2.5 * torch.randn(2, 152_000, 1))
    weight[7], teacher_weight[7] = 17.0, 18.0
    arguments = torch.tensor([7]), torch.ones(1), LogitRule(), TeacherOutput(hidden, teacher_weight), Divergence(kind)
    weight = weight.clone().requires_grad_()
    losses = (
        chunked_divergence(hidden, weight, None, *arguments)[0],
        teachers.divergences(weight.T, teacher_weight.T, kind),
    )
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=2e-5)
    plain.assert_close(*({"weight": torch.autograd.grad(loss, weight)[0]} for loss in losses))


@pytest.mark.slow
def test_the_compiled_kernel_agrees_too(fresh_compiler):
    check(5, "jsd", compiled=True)


def test_without_targets_the_loss_and_the_gradients_are_zero():
    hidden, weight = torch.zeros(0, 4, requires_grad=True), torch.ones(5, 4, requires_grad=True)
    teacher, targets = TeacherOutput(torch.zeros(0, 3), torch.ones(5, 3)), torch.zeros(0, dtype=torch.int64)
    loss, *_ = chunked_divergence(hidden, weight, None, targets, torch.zeros(0), LogitRule(), teacher, Divergence())
    loss.backward()
    assert loss == 0 and not weight.grad.any()
