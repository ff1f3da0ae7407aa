"""The exact KL losses against torch's own distributions."""

import math

import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from pyacrl import losses

CASES = {
    "categorical": (
        2,
        losses.categorical_kl,
        lambda new, old: kl_divergence(Categorical(logits=old), Categorical(logits=new)),
    ),
    "gaussian": (
        4,
        losses.gaussian_kl,
        lambda m, s, old_m, old_s: kl_divergence(
            Normal(old_m, old_s.exp()), Normal(m, s.exp())
        ).sum(-1),
    ),
}


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("masked", [False, True])
def test_value_and_gradient_ignore_masked_padding(kind, masked):
    count, loss, oracle = CASES[kind]
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 5, 4, 3, generator=generator, dtype=torch.float64)
    keep = torch.rand(5, 4, generator=generator) < (0.6 if masked else 2)
    inputs[:, ~keep] = math.nan
    inputs.requires_grad_()
    found, expected = loss(*inputs, keep if masked else None), oracle(*inputs[:, keep]).mean()
    torch.testing.assert_close(found, expected)
    (gradient,), (wanted,) = (torch.autograd.grad(each, inputs) for each in (found, expected))
    wanted[count // 2 :] = 0  # nothing flows into the old distribution
    torch.testing.assert_close(gradient, wanted)


def test_an_impossible_action_adds_nothing():
    logits = torch.tensor([[0.0, math.log(3), -math.inf]], requires_grad=True)
    kl = losses.categorical_kl(logits, torch.tensor([[0.0, 0.0, -math.inf]]))
    kl.backward()
    assert kl.item() == pytest.approx(0.5 * math.log(4 / 3))
    assert logits.grad[0].tolist() == pytest.approx([-0.25, 0.25, 0])


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match="shapes differ"):
        losses.categorical_kl(torch.zeros(4, 2), torch.zeros(1, 2))
    with pytest.raises(ValueError, match="mask must have shape"):
        losses.categorical_kl(torch.zeros(4, 2), torch.zeros(4, 2), torch.ones(4, 2))
