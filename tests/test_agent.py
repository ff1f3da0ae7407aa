import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode
from oracle import NoiseEnv, distribution_and_values, flat_weights
from scripted import CountingEnv, counting_envs
from torch import nn

from pyacrl import A2C, PPO, make_vec
from pyacrl.arrays import to_numpy

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1, "device": "cpu"}


def ppo(env="CartPole-v1", kind=PPO, **settings):
    return kind(env, **SMALL | {"n_epochs": 2} | settings)


def history(agent, steps=None):
    seen = []
    agent.learn(steps, callback=seen.append)
    return seen


def same_weights(first, second):
    return torch.equal(flat_weights(first.policy), flat_weights(second.policy))


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("n_steps", [3, 8])  # with 3, the second rollout opens on a filler step
@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_in_every_autoreset_mode(engine, device, mode, n_steps, terminates):
    envs = counting_envs(2, mode, terminates=terminates)
    settings = {"n_steps": n_steps, "learning_rate": 0, "gae_lambda": 0, "gamma": 0.5}
    agent = ppo(envs, engine=engine, device=device, **settings)
    values = agent.value([[0], [1], [2], [3]]) * [1, 1, 1, not terminates]
    errors = np.array([1, 2, 3]) + 0.5 * values[1:] - values[:3]
    for _ in range(4):
        metrics, buffer = agent.learn(1).metrics, agent.buffer
        valid = to_numpy(buffer.valid)
        counts = to_numpy(buffer.observations)[valid, 0].astype(int)
        assert counts.max() < 3
        np.testing.assert_allclose(to_numpy(buffer.advantages)[valid], errors[counts], atol=1e-5)
        assert metrics.value_loss == pytest.approx(np.mean(errors[counts] ** 2), rel=1e-4)
        assert (metrics.episode_length, metrics.episode_return) == (3, 6)
    assert metrics.episodes == 2 * (len(envs.envs[0].actions) // 3)
    result = agent.evaluate(3)
    assert (result.lengths.tolist(), result.returns.tolist()) == ([3] * 3, [6] * 3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_final_observations_are_normalised_and_filler_steps_are_not_counted(engine, device, mode):
    envs = counting_envs(2, mode)
    agent = ppo(envs, engine=engine, device=device, n_steps=12, normalize=True, learning_rate=0)
    buffer = agent.learn(48).buffer
    assert to_numpy(buffer.observation_mean) == pytest.approx([1])
    assert to_numpy(buffer.observation_variance) == pytest.approx([2 / 3])
    assert 1 / buffer.reward_scale == pytest.approx(np.std([1, 2.99, 2.99 * 0.99 + 3]), rel=1e-5)
    expected = agent.policy(torch.tensor([[2 / math.sqrt(2 / 3)]], device=device))[-1].item()
    finals = to_numpy(buffer.final_values)[to_numpy(buffer.truncated)]
    assert finals.size and finals == pytest.approx(expected, abs=1e-5)
    assert agent.value([3]) == pytest.approx(expected / buffer.reward_scale, abs=1e-5)
    assert agent.metrics.episode_return == 6


def test_an_env_function_may_reuse_its_observation_array(engine):
    agent, twin = (ppo(env, engine=engine).learn(16) for env in (CountingEnv, counting_envs(1)))
    assert same_weights(agent, twin)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_native_time_limits_are_bootstrapped(engine, device, mode):
    options = {"max_episode_steps": 3, "device": device}
    envs = make_vec("Pendulum-v1", 3, autoreset_mode=mode, **options)
    agent = ppo(envs, engine=engine, device=device, learning_rate=0).learn(1)
    assert (agent.metrics.episode_length, agent.metrics.episodes) == (3, 6)
    reference = gymnasium.make("Pendulum-v1").unwrapped
    cos, sin, speed = to_numpy(agent.buffer.observations)[2, 1]
    reference.state = np.array([math.atan2(sin, cos), speed])
    final = reference.step(to_numpy(agent.buffer.actions)[2, 1])[0]
    assert float(agent.buffer.final_values[2, 1]) == pytest.approx(agent.value(final), abs=1e-4)


def test_the_env_gets_clipped_actions_and_storage_keeps_the_sample(engine, device):
    envs = counting_envs(1)
    agent = ppo(envs, engine=engine, device=device, n_epochs=1, log_std_init=-1)
    nn.init.constant_(agent.policy.actor[-1].bias, 5)
    metrics = agent.learn(8).metrics
    assert envs.envs[0].actions == [1] * 8
    assert to_numpy(agent.buffer.actions).min() > 3
    assert metrics.approx_kl < 1e-9 and metrics.clip_fraction == 0
    assert agent.predict([0]).tolist() == [1]


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_observation_dtypes_train_alike(engine, dtype):
    agent, twin = (
        ppo(counting_envs(2, dtype=each), engine=engine).learn(32) for each in (dtype, np.float32)
    )
    assert agent.buffer.observations.dtype == dtype
    assert same_weights(agent, twin)


@pytest.mark.parametrize(
    ("observed", "acted", "settings"),
    [
        (Discrete(1), Discrete(1), {}),
        (Discrete(4, start=-2), Discrete(3, start=5), {"normalize": True}),
        (Box(-1, 1, (1,)), Box(-1, 1, ()), {"hidden": ()}),
        (Box(-1, 1, (2, 3)), Box(-1, 1, (3, 2), np.float64), {"hidden": (1,), "shared": True}),
        (Box(-1, 1, (2,)), Box(-np.inf, np.inf, (1,)), {"n_steps": 1, "normalize": True}),
        (Box(-1e30, 1e30, (2,)), Discrete(2), {"normalize": True, "batch_size": 7}),
        (Box(-1, 1, (2,)), Box(-1, 1, (2,)), {"log_std_init": -10, "gamma": 1, "gae_lambda": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Casting input x")  # Gymnasium, on a Box of shape ()
def test_edge_cases_stay_finite(engine, observed, acted, settings):
    agent = ppo(lambda: NoiseEnv(observed, acted), engine=engine, **settings).learn(24)
    assert flat_weights(agent.policy).isfinite().all()
    assert acted.contains(agent.predict(observed.sample(), deterministic=False))
    assert np.isfinite(agent.evaluate(2).mean)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_predict_and_value_follow_the_module(engine, device, env):
    agent = ppo(env, engine=engine, device=device).learn(16)
    observations = make_vec(env, 5).reset(seed=0)[0]
    tensor = torch.tensor(observations, device=device)
    for _ in range(2):  # the second time, with weights changed behind the agent's back
        outputs, *_, values = map(to_numpy, agent.policy(tensor))
        greedy = outputs.argmax(1) if env == "CartPole-v1" else outputs.clip(-2, 2)
        np.testing.assert_allclose(agent.predict(observations), greedy, atol=1e-5)
        np.testing.assert_allclose(agent.value(observations.tolist()), values, atol=1e-5)
        for parameter in agent.policy.parameters():
            parameter.data.mul_(-1.5)
    assert agent.envs.single_action_space.contains(agent.predict(observations[0]))
    assert agent.value(observations[0]).shape == ()
    assert agent.predict(tensor).device == agent.value(tensor).device == tensor.device


def test_sampled_actions_follow_the_policy(engine):
    agent = ppo(engine=engine)
    agent.policy.actor[-1].bias.data = torch.tensor([0.3, 0.7]).log()
    assert agent.predict(np.zeros((4000, 4)), False).mean() == pytest.approx(0.7, abs=0.03)
    agent = ppo("Pendulum-v1", engine=engine, log_std_init=math.log(0.25))
    assert agent.predict(np.zeros((4000, 3)), False).std() == pytest.approx(0.25, rel=0.05)


def test_a_separate_critic_changes_no_action(engine):
    agent, twin = ppo(engine=engine, n_steps=64), ppo(engine=engine, n_steps=64)
    nn.init.constant_(twin.policy.critic[0].weight, 3)
    np.testing.assert_array_equal(agent.learn(1).buffer.actions, twin.learn(1).buffer.actions)


def test_seeds(engine):
    def trained(seed):
        return ppo(engine=engine, seed=seed, batch_size=4).learn(24)

    state = torch.get_rng_state()
    fresh = trained(None)
    assert same_weights(trained(0), trained(0)) and same_weights(fresh, trained(fresh.config.seed))
    assert not same_weights(trained(0), trained(1)) and not same_weights(fresh, trained(None))
    assert torch.equal(state, torch.get_rng_state())


def test_pauses_and_evaluation_change_nothing(engine, device):
    schedules = {"learning_rate_schedule": "linear", "clip_range_schedule": "cosine"}
    settings = {"engine": engine, "device": device, "total_steps": 32, "normalize": True}
    agent, twin = (ppo(**settings, **schedules, learning_rate=0.04) for _ in range(2))
    seen = history(agent, 9)
    assert agent.num_timesteps == 16
    agent.evaluate(3, deterministic=False)
    agent.predict(np.ones(4), deterministic=False)
    seen += history(agent)
    assert [each.learning_rate for each in seen] == pytest.approx([0.04, 0.03, 0.02, 0.01])
    assert same_weights(agent, twin.learn())
    assert agent.learn().num_timesteps == 32


def test_a_callback_stops_the_run():
    assert ppo().learn(800, lambda metrics: metrics.steps < 24).num_timesteps == 24


def test_metrics_match_direct_computation(engine, device):
    settings = {"num_envs": 3, "n_steps": 50, "learning_rate": 0}
    agent = A2C("CartPole-v1", **SMALL | settings | {"engine": engine, "device": device})
    metrics, buffer = agent.learn(1).metrics, agent.buffer
    batch = next(buffer.minibatches()).to(device)
    distribution, values = distribution_and_values(agent.policy, batch.observations)
    ends = [np.flatnonzero(column) for column in to_numpy(buffer.terminated).T]
    lengths = np.concatenate([np.diff(each, prepend=-1) for each in ends])
    expected = {
        "episodes": len(lengths),
        "episode_length": lengths.mean(),
        "episode_return": lengths.mean(),
        "policy_loss": -(distribution.log_prob(batch.actions) * batch.advantages).mean(),
        "value_loss": (values - batch.returns).square().mean(),
        "entropy": distribution.entropy().mean(),
        "explained_variance": 1 - (batch.returns - values).var() / batch.returns.var(),
    }
    for name, value in expected.items():
        assert getattr(metrics, name) == pytest.approx(float(to_numpy(value)), 1e-4, 1e-5), name
    assert (metrics.steps, metrics.updates) == (150, 1)


def test_episode_means_forget_old_episodes():
    envs = counting_envs(4, length=50)
    agent = ppo(envs, n_steps=50)
    assert agent.learn(1).metrics.episode_length == 50
    for env in envs.envs:
        env.length = 1
    assert agent.learn(1).metrics.episode_length == 1
    assert math.isnan(ppo(CountingEnv, n_steps=2).learn(1).metrics.episode_return)


def test_a_custom_loss_runs_on_torch_and_keeps_the_fused_rollout():
    class Idle(PPO):
        def loss(self, batch):
            stock = super().loss(batch)
            return stock._replace(total=0 * stock.total)

    class Renamed(PPO):
        pass

    agent = ppo(kind=Idle).learn(8)
    assert agent.engine == "torch" and "loss" in agent.engine_reason
    assert same_weights(agent, ppo())
    np.testing.assert_array_equal(agent.buffer.log_probs, ppo().learn(8).buffer.log_probs)
    assert ppo(kind=Renamed).engine == "fused"
    with pytest.raises(ValueError, match=r"fused engine cannot be used.*loss"):
        ppo(kind=Idle, engine="fused")


def test_a_hook_added_later_is_run():
    agent, calls = ppo().learn(8), []
    hook = agent.policy.actor[0].register_forward_hook(lambda *_: calls.append(1))
    assert agent.learn(8).engine == "torch" and calls
    hook.remove()
    assert agent.learn(8).engine == "fused"


def test_frozen_and_unknown_layers():
    agent = ppo().learn(8)
    frozen = agent.policy.actor.requires_grad_(False)
    before = flat_weights(frozen), flat_weights(agent.policy.critic)
    assert agent.learn(8).engine == "torch"
    assert torch.equal(flat_weights(frozen), before[0])
    assert not torch.equal(flat_weights(agent.policy.critic), before[1])
    agent = ppo()
    agent.policy.critic[1] = nn.Mish()
    assert "Mish" in agent.learn(8).engine_reason


def test_a_module_whose_critic_outputs_a_column():
    class Column(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = ppo().policy

        def forward(self, observations):
            logits, values = self.inner(observations)
            return logits, values[:, None]

    agent = PPO("CartPole-v1", policy=Column(), n_steps=8, n_epochs=2, seed=0, device="cpu")
    expected = flat_weights(ppo(engine="torch").learn(16).policy)
    torch.testing.assert_close(flat_weights(agent.learn(16).policy), expected)


def test_evaluation_does_not_depend_on_the_number_of_envs():
    agent = ppo()
    expected = agent.evaluate(7, seed=3).returns
    assert len(set(expected)) > 1
    for mode in AutoresetMode:
        envs = make_vec("CartPole-v1", 3, autoreset_mode=mode)
        np.testing.assert_array_equal(agent.evaluate(7, envs, seed=3).returns, expected)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_preset_solves_cartpole_also_on_gymnasium(seed):
    agent = PPO.from_preset("CartPole-v1", seed=seed, threads=1).learn()
    assert agent.engine == "fused"
    assert agent.evaluate(100).mean >= 475
    theirs = gymnasium.make_vec("CartPole-v1", 10, vectorization_mode="sync")
    np.testing.assert_array_equal(agent.evaluate(10, theirs).returns, agent.evaluate(10).returns)
