"""Drawing tokens from logits."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from samestep.kernels.sampling import draw, sampling_logprobs

DRAWS = 8000


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 0.9), (1.5, 0.3), (1.0, 1e-6)])
def test_the_distribution_is_that_of_transformers_temperature_and_top_p(temperature, top_p):
    logits = torch.randn(16, 700, generator=torch.Generator().manual_seed(0)) * 3
    expected = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits)).log_softmax(-1)
    torch.testing.assert_close(sampling_logprobs(logits, temperature, top_p), expected)


@pytest.mark.parametrize("top_k", [1, 50, 900])
def test_top_k_comes_before_top_p_as_in_transformers(top_k):
    logits = torch.randn(16, 700, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(top_k)(None, logits / 0.7)).log_softmax(-1)
    torch.testing.assert_close(sampling_logprobs(logits, 0.7, 0.8, top_k), expected)


@pytest.mark.parametrize("varied", ["keys", "positions"])
def test_draws_follow_the_distribution_across_blocks_of_the_vocabulary(varied):
    logits = torch.full((700,), -30.0)
    likely = [0, 1, 255, 256, 257, 512, 699]
    logits[likely] = torch.tensor([0.0, 1.0, -1.0, 0.5, 2.0, 0.0, -0.5])
    counting, constant = torch.arange(DRAWS), torch.full((DRAWS,), 7)
    keys, positions = (counting, constant) if varied == "keys" else (constant, counting)
    tokens, logprobs = draw(logits.expand(DRAWS, -1), keys, positions, 0.9, 1.0)
    expected = (logits / 0.9).softmax(0)
    counts = tokens.bincount(minlength=700)[likely]
    chi_squared = ((counts - DRAWS * expected[likely]) ** 2 / (DRAWS * expected[likely])).sum()
    assert counts.sum() == DRAWS and chi_squared < 22.5  # the 99.9th percentile, with 6 degrees of freedom
    torch.testing.assert_close(logprobs, expected.log()[tokens])


def test_rounding_seldom_changes_a_draw_from_a_wide_distribution():
    generator = torch.Generator().manual_seed(0)
    logits, numbers = torch.randn(500, 8000, generator=generator), torch.arange(500)
    rounded = logits + 1e-3 * torch.randn(logits.shape, generator=generator)
    assert (draw(logits, numbers, numbers, 1.0, 1.0)[0] != draw(rounded, numbers, numbers, 1.0, 1.0)[0]).sum() <= 3
