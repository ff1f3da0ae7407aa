"""NPG and TRPO against an explicit Fisher matrix, in float64."""

import copy

import pytest
import torch
from oracle import distribution_and_values, flat_weights, relative_error
from torch import nn
from torch.distributions import kl_divergence

import pyacrl
from pyacrl.training.natural import LocalPolicy, conjugate_gradient

ENVS = ["Acrobot-v1", "Pendulum-v1"]


def make(algorithm, env, **settings):
    network = {} if "policy" in settings else {"hidden": (5,)}
    settings = {"num_envs": 4, "n_steps": 32, "n_critic_updates": 2, "device": "cpu"} | settings
    agent = algorithm(env, seed=0, **(network | settings))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # away from a uniform policy, which hides mistakes
        for parameter in agent.policy.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator).to(agent.device)
    return agent


def iterate(agent):
    """The policy before one iteration and after it, and that iteration's batch."""
    old = copy.deepcopy(agent.policy).cpu().double().eval()
    (batch,) = agent.learn(1).minibatches()
    return old, copy.deepcopy(agent.policy).cpu().double().eval(), batch.to("cpu")


def distribution(policy, batch):
    return distribution_and_values(policy, batch.observations.double())[0]


def actor_parameters(policy):
    return {name: p for name, p in policy.named_parameters() if not name.startswith("critic")}


def flat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def explicit_fisher_and_gradient(policy, batch):
    """The Hessian of the mean KL from the present policy, and the surrogate's gradient."""
    named, old = actor_parameters(policy), distribution(copy.deepcopy(policy), batch)

    def at(weights):
        parts = weights.split([p.numel() for p in named.values()])
        given = {name: x.view(named[name].shape) for name, x in zip(named, parts, strict=True)}
        return distribution(lambda x: torch.func.functional_call(policy, given, x), batch)

    weights = flat(named.values()).detach().requires_grad_()
    fisher = torch.autograd.functional.hessian(lambda w: kl_divergence(old, at(w)).mean(), weights)
    advantages = (batch.advantages - batch.advantages.mean()) / batch.advantages.std()
    objective = (at(weights).log_prob(batch.actions) * advantages).mean()
    return fisher, torch.autograd.grad(objective, weights)[0]


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("shared", [False, True])
def test_fisher_products_match_the_explicit_matrix(env, shared):
    agent = make(pyacrl.NPG, env, shared=shared)
    _, policy, batch = iterate(agent)
    fisher, _ = explicit_fisher_and_gradient(policy, batch)
    local = LocalPolicy(agent.policy, batch, agent.buffer.action_layout)
    found = torch.stack([local.fisher_product(row) for row in torch.eye(len(fisher))])
    assert relative_error(found, fisher) < 1e-5


def test_conjugate_gradient_solves_a_system_in_as_many_steps_as_it_has_rows():
    root = torch.randn(8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrix, target = root @ root.T + torch.eye(8), root[0]
    found, image = conjugate_gradient(lambda v: matrix @ v, target, 8)
    assert relative_error(found, torch.linalg.solve(matrix, target)) < 1e-3
    assert relative_error(image, matrix @ found) < 1e-12
    assert not conjugate_gradient(lambda v: 0 * v, target, 8)[0].any()


@pytest.mark.parametrize("env", ENVS)
def test_npg_takes_the_natural_step(env, engine, device):
    old, new, batch = iterate(make(pyacrl.NPG, env, cg_max_steps=100, engine=engine, device=device))
    fisher, gradient = explicit_fisher_and_gradient(old, batch)
    direction = torch.linalg.solve(fisher + 0.1 * torch.eye(len(fisher)), gradient)
    expected = direction * (2 * 0.01 / (direction @ gradient)).sqrt()
    moved = flat(actor_parameters(new).values()) - flat(actor_parameters(old).values())
    assert relative_error(moved, expected) < 1e-3


@pytest.mark.parametrize("env", ENVS)
def test_the_critic_is_fitted_as_adam_would(env, engine, any_back_end):
    agent = make(pyacrl.TRPO, env, batch_size=50, engine=engine, device=any_back_end)
    old, new, _ = iterate(agent)
    start, adam = flat_weights(old.critic), torch.optim.Adam(old.critic.parameters(), eps=1e-5)
    agent.buffer.rewind()
    for batch in [batch.to("cpu") for _ in range(2) for batch in agent.minibatches(50)]:
        adam.zero_grad()
        (old(batch.observations.double())[-1] - batch.returns).square().mean().backward()
        adam.step()
    assert relative_error(flat_weights(new.critic) - start, flat_weights(old.critic) - start) < 1e-3
    assert agent.metrics.updates == 6


class Unusual(nn.Module):
    """Attention, dropout and batch norm in a shared trunk, and a spread that follows the state."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.trunk = nn.Sequential(
                nn.Linear(3, 8),
                nn.BatchNorm1d(8),
                nn.Unflatten(1, (2, 4)),
                nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
                nn.Flatten(),
            )
            self.actor, self.critic = nn.Linear(8, 2), nn.Linear(8, 1)

    def forward(self, observations):
        features = self.trunk(observations)
        return *self.actor(features).split(1, dim=1), self.critic(features)


@pytest.mark.parametrize("target_kl", [0.003, 0.5])
@pytest.mark.parametrize(
    ("env", "network"),
    [(env, {"shared": shared}) for env in ENVS for shared in (False, True)]
    + [("Pendulum-v1", None)],
)
def test_trpo_stays_inside_the_bound_after_the_critics_fit(env, network, target_kl):
    network = network or {"policy": Unusual()}
    agent = make(
        pyacrl.TRPO, env, target_kl=target_kl, cg_damping=1e-3, learning_rate=0.1, **network
    )
    moves = []
    for _ in range(4):
        old, new, batch = iterate(agent)
        with torch.no_grad():
            kl = kl_divergence(distribution(old, batch), distribution(new, batch)).mean().item()
        assert kl <= target_kl * (1 + 1e-4)
        assert agent.metrics.approx_kl == pytest.approx(kl, rel=1e-3)
        assert not torch.equal(flat_weights(old.critic), flat_weights(new.critic))
        moves.append(kl)
    assert max(moves) > target_kl / 10


def assert_only_the_critic_moves(agent):
    old, new, _ = iterate(agent)
    assert torch.equal(*(flat(actor_parameters(each).values()) for each in (old, new)))
    assert not torch.equal(flat_weights(old.critic), flat_weights(new.critic))
    assert agent.metrics.approx_kl == 0


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("algorithm", ["NPG", "TRPO"])
def test_zero_advantages_leave_the_actor_unchanged(algorithm, shared):
    class Indifferent(getattr(pyacrl, algorithm)):
        def before_descent(self):
            self.buffer.advantages[:] = 0
            return super().before_descent()

    assert_only_the_critic_moves(make(Indifferent, "Pendulum-v1", shared=shared))


@pytest.mark.parametrize("shared", [False, True])
def test_a_failed_line_search_leaves_the_actor_unchanged(shared):
    class Overshooting(pyacrl.TRPO):
        def take_step(self, actor, step):
            return super().take_step(actor, 1000 * step)

    assert_only_the_critic_moves(make(Overshooting, "Pendulum-v1", shared=shared))


def test_a_critic_with_no_layer_of_its_own_is_refused():
    class OneHead(nn.Linear):
        def forward(self, observations):
            return super().forward(observations).split(2, dim=1)

    with pytest.raises(ValueError, match="the critic needs a layer of its own"):
        pyacrl.TRPO("CartPole-v1", policy=OneHead(4, 3), n_steps=8, seed=0).learn(1)
