"""Both engines against float64 autograd, over random shapes and every setting."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import SyncVectorEnv
from oracle import NoiseEnv, ReferenceLearner, distribution_and_values, flat_weights, relative_error

import pyacrl
from pyacrl.arrays import to_numpy
from pyacrl.networks.default import NETWORK_SETTINGS
from pyacrl.rollout.sequences import sequence_minibatches


def random_agent(case, device, engine, algorithm=None, is_structured=False, adjust=None):
    """Case numbers walk through the on/off settings; sizes and coefficients are drawn."""
    random = np.random.default_rng(case)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    inputs, outputs = int(pick(1, 3, 4, 8, 17, 40)), int(pick(1, 2, 3, 6, 19))
    observations = pick(
        Box(-2, 2, (inputs,)),
        Box(-2, 2, (inputs,), np.float64),
        Box(0, 3, (2, inputs), np.uint8),
        Discrete(inputs + 1, start=-1),
    )
    actions = Box(-1, 1, (outputs,)) if case % 2 else Discrete(outputs + 1, start=pick(0, 5))
    masked = is_structured and case % 4 != 3
    if is_structured:
        counts = random.integers(1, 7, pick(1, 2, 5))
        actions = (
            Discrete(outputs + 1, start=-2),
            MultiDiscrete(counts + 1, start=counts),
            pick(MultiBinary(outputs), MultiDiscrete([1, 3, 1])),
        )[case % 3]
        observations = pick(observations, MultiDiscrete(counts), Dict(a=observations, b=actions))
    num_envs, n_steps = int(pick(1, 3, 8, 21)), int(pick(7, 16, 50))
    settings = {
        "n_steps": n_steps,
        "hidden": tuple(
            int(pick(2, 7, 16, 33, 64, 70, 128)) for _ in range(pick(0, 1, 2, 2, 3, 4))
        ),
        "activation": ("tanh", "relu")[case // 2 % 2],
        "shared": case // 4 % 2 == 1,
        "optimizer": pick("adam", "rmsprop"),
        "optimizer_eps": pick(1e-5, 1e-3),
        "learning_rate": 1e-3,
        "learning_rate_schedule": pick("constant", "linear", "cosine"),
        "total_steps": 3 * n_steps * num_envs,
        "ent_coef": pick(0.0, 0.1),
        "vf_coef": pick(0.5, 2.0),
        "max_grad_norm": pick(None, 0.5, 100.0),
        "normalize_advantage": pick(True, False),
        "normalize": pick(True, False),
        "log_std_init": pick(0.0, -0.7),
    }
    algorithm = algorithm or (pyacrl.A2C if case % 3 == 0 else pyacrl.PPO)
    if algorithm in (pyacrl.REINFORCE, pyacrl.VPG):
        settings["total_steps"] *= 100  # their rollouts run past n_steps
    if algorithm is pyacrl.REINFORCE:
        del settings["shared"], settings["vf_coef"]
    if algorithm is pyacrl.PPO:
        settings |= {
            "batch_size": max(2, n_steps * num_envs // pick(1, 2, 3) - pick(0, 1)),
            "n_epochs": pick(1, 3),
            "clip_range": pick(0.2, 0.01),
            "clip_range_schedule": pick("constant", "linear"),
            "clip_range_vf": pick(None, 0.02),
            "target_kl": pick(None, None, 1e-4),
        }
    if adjust:
        observations, actions = adjust(pick, settings, observations, actions)
    envs = SyncVectorEnv(
        [lambda: NoiseEnv(observations, actions, masked)] * num_envs,
        autoreset_mode=pick("NextStep", "SameStep", "Disabled"),
    )
    agent = algorithm(envs, seed=case, device=device, engine=engine, **settings)
    generator = torch.Generator().manual_seed(case)
    with torch.no_grad():  # away from zero biases and a uniform policy, which hide mistakes
        for parameter in agent.policy.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(agent.device)
    return agent


def learn_and_recall_batches(agent):
    """One iteration, and the minibatches that its update drew."""
    buffer, config = agent.buffer, agent.config
    statistics = {
        name: copy.deepcopy(x)
        for name, x in buffer.normalizer.arrays.items()
        if "observation_" in name
    }
    agent.learn(1)
    statistics = {
        name: (copy.deepcopy(buffer.normalizer.arrays[name]), old)
        for name, old in statistics.items()
    }
    for name, (_, during) in statistics.items():
        buffer.normalizer.arrays[name][:] = during
    buffer.rewind()
    epochs = range(getattr(config, "n_epochs", 1))
    size = getattr(config, "batch_size", None)
    draw = sequence_minibatches if buffer.state_size else type(buffer).minibatches
    batches = [batch for _ in epochs for batch in draw(buffer, size, encode=True)]
    for name, (after, _) in statistics.items():
        buffer.normalizer.arrays[name][:] = after
    return batches


def assert_matches_reference(agent, iterations, tolerance=1.0):
    reference, start, config = ReferenceLearner(agent), flat_weights(agent.policy), agent.config
    for _ in range(iterations):
        done = agent.num_timesteps / config.total_steps
        decay = {"constant": 1, "linear": 1 - done, "cosine": math.cos(math.pi * done / 2) ** 2}
        rate = config.learning_rate * decay[config.learning_rate_schedule]
        clip = (
            config.clip_range * decay[config.clip_range_schedule] if reference.is_ppo else math.inf
        )
        expected = reference.update(learn_and_recall_batches(agent), rate, clip)

        assert agent.metrics.learning_rate == pytest.approx(rate)
        for name, value in expected.items():
            slack = 5e-3 if name == "clip_fraction" else 2e-5
            found = getattr(agent.metrics, name)
            assert found == pytest.approx(value, rel=2e-4 * tolerance, abs=slack * tolerance), name
        if not getattr(config, "target_kl", None):
            assert relative_error(agent.optimizer.gradient, reference.gradient) < 3e-4 * tolerance
    moved, should_move = flat_weights(agent.policy) - start, flat_weights(reference.policy) - start
    assert relative_error(moved, should_move) < 1e-3 * tolerance


@pytest.mark.parametrize("case", range(32))
def test_fused_updates_match_autograd(case, any_back_end):
    agent = random_agent(case, any_back_end, "fused")
    assert_matches_reference(agent, iterations=3)


@pytest.mark.parametrize("case", range(16))
def test_torch_updates_match_the_reference(case, device):
    assert_matches_reference(random_agent(case, device, "torch"), iterations=3)


@pytest.mark.parametrize("case", range(12))
def test_masks_and_several_components_match_autograd(case, any_back_end):
    algorithm = (pyacrl.PPO, pyacrl.A2C, pyacrl.PPO, pyacrl.PPO, pyacrl.VPG)[case % 5]
    for engine in ("fused", "torch") if case < 4 else ("fused",):
        agent = random_agent(case, any_back_end, engine, algorithm, is_structured=True)
        assert_matches_reference(agent, iterations=2)


@pytest.mark.parametrize("case", range(8))
@pytest.mark.parametrize("algorithm", ["REINFORCE", "VPG"])
def test_whole_episode_updates_match_autograd(algorithm, case, any_back_end):
    for engine in ("fused", "torch") if case < 2 else ("fused",):
        agent = random_agent(case, any_back_end, engine, getattr(pyacrl, algorithm))
        assert_matches_reference(agent, iterations=2)


@pytest.mark.parametrize("case", range(32, 56))
def test_one_fused_gradient_is_right_in_every_parameter(case, any_back_end):
    assert_each_gradient_matches(random_agent(case, any_back_end, "fused"))


def assert_each_gradient_matches(drawn, iterations=1):
    """Parameter by parameter, since a large gradient would hide a wrong small one."""
    settings = {k: v for k, v in vars(drawn.config).items() if k not in NETWORK_SETTINGS}
    if drawn.name == "ppo":
        settings |= {"n_epochs": 1, "batch_size": 10**6}
    agent = type(drawn)(drawn.envs, policy=drawn.policy, **settings)
    for _ in range(iterations - 1):
        agent.learn(1)
    reference = ReferenceLearner(agent)
    reference.update(
        learn_and_recall_batches(agent), 0, getattr(agent.config, "clip_range", math.inf)
    )
    sizes = [parameter.numel() for parameter in agent.policy.parameters()]
    for found, expected in zip(
        agent.optimizer.gradient.split(sizes), reference.gradient.split(sizes), strict=True
    ):
        np.testing.assert_allclose(
            to_numpy(found), expected, atol=3e-5 * expected.abs().max() + 3e-7
        )


@pytest.mark.parametrize(
    ("env", "shared"), [("CartPole-v1", False), ("Pendulum-v1", True), ("FrozenLake8x8-v1", False)]
)
def test_large_minibatches_are_sharded_without_loss(env, shared, any_back_end):
    agent = pyacrl.PPO(
        env,
        num_envs=301,
        n_steps=17,
        batch_size=3001,
        n_epochs=1,
        hidden=(24, 40),
        shared=shared,
        normalize=True,
        seed=0,
        device=any_back_end,
        engine="fused",
    )
    assert_matches_reference(agent, iterations=2)


@pytest.mark.parametrize(
    ("env", "shared"), list(itertools.product(["Acrobot-v1", "Pendulum-v1"], [False, True]))
)
def test_a_native_rollout_holds_what_the_module_and_the_envs_would_give(
    env, shared, any_back_end, engine
):
    envs = pyacrl.make_vec(env, 37, max_episode_steps=5, device=any_back_end)
    agent = pyacrl.PPO(
        envs,
        n_steps=12,
        hidden=(20, 33),
        shared=shared,
        learning_rate=0,
        n_epochs=1,
        log_std_init=1,
        seed=3,
        device=any_back_end,
        engine=engine,
    )
    agent.learn(1)
    twin = pyacrl.make_vec(env, 37, max_episode_steps=5, autoreset_mode="SameStep")
    twin.reset(seed=0)
    for name in ("_variables", "_streams", "_elapsed"):
        getattr(twin, name)[:] = to_numpy(getattr(envs, name))
    agent.learn(1)

    stored = {name: to_numpy(array) for name, array in agent.buffer.experience().items()}
    policy = copy.deepcopy(agent.policy).cpu().double().requires_grad_(False)

    def run(observations):
        return distribution_and_values(policy, torch.tensor(np.stack(observations)).double())

    assert stored["truncated"].sum() == 2 * 37
    for t in range(12):
        distribution, values = run(stored["observations"][t])
        actions = stored["actions"][t]
        np.testing.assert_allclose(stored["values"][t], values, atol=1e-5)
        np.testing.assert_allclose(
            stored["log_probs"][t], distribution.log_prob(torch.tensor(actions)), atol=1e-5
        )
        observations, rewards, terminated, truncated, info = twin.step(actions)
        np.testing.assert_allclose(stored["rewards"][t], rewards, rtol=1e-6)
        np.testing.assert_array_equal(stored["terminated"][t], terminated)
        np.testing.assert_array_equal(stored["truncated"][t], truncated)
        if truncated.any():
            np.testing.assert_allclose(
                stored["final_values"][t], run(info["final_obs"])[1], atol=1e-5
            )
        if t < 11:
            np.testing.assert_allclose(stored["observations"][t + 1], observations, atol=1e-6)
    np.testing.assert_allclose(to_numpy(agent.buffer.last_values), run(observations)[1], atol=1e-5)


def test_discrete_actions_are_drawn_with_their_probabilities(any_back_end, engine):
    agent = pyacrl.A2C(
        "Acrobot-v1",
        num_envs=500,
        n_steps=40,
        hidden=(),
        learning_rate=0,
        seed=0,
        device=any_back_end,
        engine=engine,
    )
    probabilities = np.array([0.1, 0.6, 0.3])
    with torch.no_grad():
        agent.policy.actor[0].weight.zero_()
        agent.policy.actor[0].bias.copy_(torch.tensor(np.log(probabilities) + 50))
    first = to_numpy(agent.learn(1).buffer.actions).copy()
    second = to_numpy(agent.learn(1).buffer.actions)
    # Pairs across envs, steps and rollouts are independent. 0.015 is over four standard errors.
    for a, b in [(first[:, 1:], first[:, :-1]), (first[1:], first[:-1]), (first, second)]:
        joint = np.bincount((3 * a + b).ravel(), minlength=9) / a.size
        np.testing.assert_allclose(
            joint, np.outer(probabilities, probabilities).ravel(), atol=0.015
        )


def test_continuous_actions_are_normal(any_back_end, engine):
    agent = pyacrl.A2C(
        "Pendulum-v1",
        num_envs=500,
        n_steps=40,
        hidden=(),
        learning_rate=0,
        seed=0,
        log_std_init=math.log(3),
        device=any_back_end,
        engine=engine,
    )
    with torch.no_grad():
        agent.policy.actor[0].weight.zero_()
        agent.policy.actor[0].bias.fill_(5)
    actions = torch.tensor(np.sort(to_numpy(agent.learn(1).buffer.actions).ravel()))
    distance = torch.distributions.Normal(5, 3).cdf(actions) - torch.linspace(0, 1, len(actions))
    assert distance.abs().max() < 2 / math.sqrt(len(actions))  # Kolmogorov-Smirnov at p = 0.001


@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 4, "n_steps": 128, "batch_size": 128},
        {"num_envs": 333, "n_steps": 20, "batch_size": 2500, "normalize": True},
        {"num_envs": 50, "n_steps": 30, "batch_size": 300, "shared": True, "hidden": (200, 150)},
    ],
)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_the_thread_count_changes_no_bit(env, settings):
    def train(threads):
        agent = pyacrl.PPO(
            env, n_epochs=2, seed=5, threads=threads, device="cpu", engine="fused", **settings
        )
        agent.learn(4 * settings["num_envs"] * settings["n_steps"])
        return flat_weights(agent.policy), agent.metrics[:-1]

    weights, metrics = train(1)
    for threads in (2, 5):
        other_weights, other_metrics = train(threads)
        assert torch.equal(weights, other_weights)
        np.testing.assert_array_equal(metrics, other_metrics)
