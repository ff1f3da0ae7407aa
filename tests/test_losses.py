import math

import pytest
import torch

from pyacrl import losses

ADVANTAGE = 0.1925


def tensor(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def test_ascent_direction_on_the_logits():
    logits = tensor([math.log(0.3), math.log(0.7)], grad=True)
    advantages = tensor([ADVANTAGE], grad=True)
    losses.policy_gradient_loss(logits.log_softmax(0)[:1], advantages).backward()
    assert (-logits.grad).tolist() == pytest.approx([0.13475, -0.13475])
    assert advantages.grad is None


def test_a_baseline_leaves_the_expected_gradient_unchanged():
    logits, returns = tensor([0.2, -1, 0.7], grad=True), tensor([1, 5, -2])

    def expected_gradient(baseline):
        log_probs = logits.log_softmax(0)
        weighted = log_probs.exp() * (returns - baseline)
        return torch.autograd.grad(losses.policy_gradient_loss(log_probs, weighted), logits)

    torch.testing.assert_close(expected_gradient(0), expected_gradient(7.5))


@pytest.mark.parametrize(
    ("probability", "sign", "objective", "slope"),
    [
        (0.3, 1, 0.1925, 0.1925),
        *((probability, 1, 0.2310, 0) for probability in (0.4, 0.5, 0.6)),
        (0.15, 1, 0.09625, 0.09625),
        (0.15, -1, -0.154, 0),
        (0.6, -1, -0.385, -0.385),
    ],
)
def test_clipped_objective(probability, sign, objective, slope):
    new, old = tensor([math.log(probability)], grad=True), tensor([math.log(0.3)], grad=True)
    loss = losses.clipped_surrogate_loss(new, old, tensor([sign * ADVANTAGE]), 0.2)
    loss.backward()
    assert (-loss.item(), -new.grad.item()) == pytest.approx((objective, slope))
    assert old.grad is None


def test_nothing_is_broadcast():
    assert losses.value_loss(tensor([[1], [2]]), tensor([1, 2])) == 0
    assert losses.value_loss(tensor([1, 2]), tensor([[1], [4]])) == 2
    for other in ([1], [[1, 2]], [1, 2, 3]):
        with pytest.raises(ValueError, match="shapes differ"):
            losses.value_loss(tensor([1, 2]), tensor(other))


def test_value_clipping():
    values = tensor([3, 1.25], grad=True)
    loss = losses.value_loss(values, tensor([2, 2]), tensor([1, 1]), clip_range=0.5)
    loss.backward()
    assert loss == (0.5**2 + 0.75**2) / 2
    assert values.grad.tolist() == [0, -0.75]
    with pytest.raises(ValueError, match="needs old_values"):
        losses.value_loss(values, values, clip_range=0.5)


def test_approx_kl_is_exact_on_samples_in_the_old_proportions():
    old, new = tensor([0.25, 0.75, 0.75, 0.75]).log(), tensor([0.5] * 4).log()
    exact = 0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5)
    assert losses.approx_kl(new, old).item() == pytest.approx(exact)
    assert losses.clip_fraction(new, old, 0.5) == 0.25


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda a, b, c, mask: losses.policy_gradient_loss(a, b, mask), id="gradient"),
        pytest.param(lambda *x: losses.clipped_surrogate_loss(*x[:3], 0.2, x[3]), id="surrogate"),
        pytest.param(lambda *x: losses.value_loss(*x[:3], 0.3, x[3]), id="value"),
        pytest.param(lambda a, b, c, mask: losses.entropy_loss(a, mask), id="entropy"),
        pytest.param(lambda a, b, c, mask: losses.approx_kl(a, b, mask), id="kl"),
        pytest.param(
            lambda a, b, c, mask: losses.standardize(a, mask).pow(3).sum(), id="standardize"
        ),
    ],
)
def test_a_mask_is_the_same_as_leaving_samples_out(loss):
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 6, 4, dtype=torch.float64, generator=random)
    mask = torch.rand(6, 4, generator=random) < 0.6
    inputs[:, ~mask] = math.nan
    inputs.requires_grad_()
    masked, selected = loss(*inputs, mask), loss(*inputs[:, mask], None)
    torch.testing.assert_close(masked, selected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs) for each in (masked, selected)))
    assert loss(*inputs, torch.zeros_like(mask)) == 0


def test_standardize():
    assert losses.standardize(tensor([1, 2, 3])).tolist() == pytest.approx([-1, 0, 1])
    assert losses.standardize(tensor([4, 4])).tolist() == [0, 0]
    assert losses.standardize(tensor([4])).tolist() == [4]
    assert losses.standardize(tensor([4, 9]), torch.tensor([True, False])).tolist() == [4, 0]
