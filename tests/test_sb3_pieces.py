"""pyacrl.sb3.VecEnv and RolloutBuffer under stock Stable-Baselines3 and sb3-contrib."""

import pickle

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from sb3_runs import WITH_COUNTERPART, Tape, assert_same_runs, close, one_torch_thread  # noqa: F401
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from pyacrl.sb3 import RolloutBuffer, VecEnv

SHORT = {"max_episode_steps": 17}


def assert_same_infos(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.keys() == expected.keys()
        for key in expected.keys() - {"episode"}:
            close(np.asarray(mine[key], float), np.asarray(expected[key], float), key)
        for key in expected.get("episode", {}).keys() - {"t"}:
            close(mine["episode"][key], expected["episode"][key], key)


@pytest.mark.parametrize("env_id", WITH_COUNTERPART)
def test_steps_are_those_of_make_vec_env(env_id):
    ours, stock = (make(env_id, 3, 5, env_kwargs=SHORT) for make in (VecEnv, make_vec_env))
    assert (ours.observation_space, ours.action_space) == (
        stock.observation_space,
        stock.action_space,
    )
    ours.action_space.seed(0)
    for _ in range(2):  # the second reset goes on with the streams, and forgets half an episode
        close(ours.reset(), stock.reset())
        kept = []
        for _ in range(40):
            actions = np.stack([ours.action_space.sample() for _ in range(3)])
            kept.append((ours.step(actions), stock.step(actions)))
            assert_same_infos(ours.reset_infos, stock.reset_infos)
        for mine, theirs in kept:
            for array, expected in zip(mine[:3], theirs[:3], strict=True):
                assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
                close(array * 1.0, expected * 1.0)
            assert_same_infos(mine[3], theirs[3])
    for name in ("get_episode_lengths", "get_total_steps"):
        assert ours.env_method(name, indices=[2, 0]) == stock.env_method(name, indices=[2, 0])


@pytest.mark.parametrize(
    "options", [{"low": 0.1, "high": 0.15}, [{"low": 0.1, "high": 0.15}, {}, {"low": -0.01}]]
)
def test_seeds_and_options_apply_to_one_reset(options):
    ours, stock = VecEnv("CartPole-v1", num_envs=3, seed=1), make_vec_env("CartPole-v1", 3, 1)
    for seed in (None, 7, None):
        for env in (ours, stock):
            env.set_options(options)
            if seed:
                env.seed(seed)
        for _ in range(2):
            np.testing.assert_array_equal(ours.reset(), stock.reset())


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (sb3.PPO, {"batch_size": 16, "n_epochs": 2}),
        (sb3.A2C, {}),
        (sb3_contrib.TRPO, {"batch_size": 16, "n_critic_updates": 2, "cg_max_steps": 3}),
    ],
)
def test_a_stock_run_is_the_same_on_our_pieces(algorithm, settings, env_id):
    def ours():
        return VecEnv(env_id, 2, monitor=False, **SHORT)

    def theirs():
        return DummyVecEnv([lambda: gymnasium.make(env_id, **SHORT)] * 2)

    tapes = []
    for make, buffer_class in ((ours, RolloutBuffer), (theirs, None)):
        env, eval_env = (VecNormalize(VecMonitor(make())) for _ in range(2))
        eval_env.seed(9)
        options = {"n_steps": 24, "seed": 0, "device": "cpu", "rollout_buffer_class": buffer_class}
        model = algorithm("MlpPolicy", env, **options, **settings)
        tapes.append(Tape(model))
        model.learn(96, EvalCallback(eval_env, n_eval_episodes=2, eval_freq=30), log_interval=1)
    assert any("eval/mean_reward" in values for _, values, _ in tapes[0].logs)
    assert_same_runs(*tapes)


def test_evaluate_policy_reports_raw_returns():
    model = sb3.A2C("MlpPolicy", "Pendulum-v1", seed=0, device="cpu")
    ours, stock = (
        evaluate_policy(model, VecNormalize(make("Pendulum-v1", 3, 1, env_kwargs=SHORT)), 7)
        for make in (VecEnv, make_vec_env)
    )
    close(ours, stock)


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (5, 3)])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
    ],
)
def test_the_buffer_holds_and_yields_what_sb3s_does(space, shape):
    (steps, count), random = shape, np.random.default_rng(0)
    space.seed(0), torch.manual_seed(0)
    pair = [
        kind(steps, space, space, "cpu", gae_lambda=0.7, gamma=0.9, n_envs=count)
        for kind in (RolloutBuffer, buffers.RolloutBuffer)
    ]
    for _ in range(steps):
        drawn = [np.stack([space.sample() for _ in range(count)]) for _ in range(2)]
        tensors = torch.randn(count, 1), torch.randn(count)
        row = *drawn, random.normal(size=count), random.random(count) < 0.3, *tensors
        for buffer in pair:
            buffer.add(*row)
    last_values, dones, epochs = torch.randn(count, 1), random.random(count) < 0.5, []
    for buffer in pair:
        buffer.compute_returns_and_advantage(last_values, dones)
        np.random.seed(0)
        epochs.append([tuple(batch) for size in (4, None) for batch in buffer.get(size)])
    torch.testing.assert_close(*epochs)


class Subclass(RolloutBuffer):
    pass


def test_only_our_own_buffer_class_is_pickled_as_sb3s():
    assert pickle.loads(pickle.dumps((RolloutBuffer, Subclass))) == (
        buffers.RolloutBuffer,
        Subclass,
    )


def test_monitor_files_and_pictures(tmp_path):
    env = VecEnv("Pendulum-v1", 2, 0, monitor_dir=tmp_path / "logs", **SHORT)
    stock = make_vec_env("Pendulum-v1", 2, 0)
    assert env.env_is_wrapped(Monitor) == [True, True]
    assert env.env_is_wrapped(gymnasium.wrappers.ClipAction, 0) == [False]
    env.reset(), stock.reset()
    np.testing.assert_array_equal(env.render(), stock.render())
    total = sum(env.step(np.zeros((2, 1)))[1][1] for _ in range(17))
    env.close(), stock.close()
    header, _, row = (tmp_path / "logs/1.monitor.csv").read_text().splitlines()
    assert "Pendulum-v1" in header
    close([float(field) for field in row.split(",")[:2]], [total, 17])


def test_bad_input_is_named_and_leaves_the_envs_usable():
    with pytest.raises(ValueError, match="CartPole-v1"):
        VecEnv("Cartpole-v1")
    with pytest.raises(TypeError, match="Dict observations"):
        RolloutBuffer(4, spaces.Dict(x=spaces.Discrete(2)), spaces.Discrete(2))
    env = VecEnv("CartPole-v1", 2)
    env.reset()
    with pytest.raises(ValueError, match="env 1"):
        env.step(np.array([0, 2]))
    assert not env.has_attr("no_such_thing") and not env.has_attr("action_masks")
    env.step(np.array([0, 1]))
    assert env.get_attr("total_steps") == [1, 1]


def test_attributes_are_read_and_set_by_index():
    ours, stock = (make("Pendulum-v1", 3, 0) for make in (VecEnv, make_vec_env))
    for env in (ours, stock):
        env.reset()
        env.env_method("set_wrapper_attr", "g", 3.0)
        env.env_method("set_wrapper_attr", "state", np.array([1.0, 2.0]), indices=1)
    for name in ("g", "max_torque", "state"):
        close(ours.get_attr(name, [1, 2]), stock.get_attr(name, [1, 2]))
    close(ours.step(np.ones((3, 1)))[0], stock.step(np.ones((3, 1)))[0])
    with pytest.raises(AttributeError, match="would not change"):
        ours.set_attr("max_torque", 1.0)


def test_a_copy_goes_on_as_the_original_does():
    env = VecEnv("CartPole-v1", 2, 0, **SHORT)
    env.reset()
    actions = np.array([0, 1])
    env.step(actions)
    twin = pickle.loads(pickle.dumps(env))
    for _ in range(20):
        mine, theirs = twin.step(actions), env.step(actions)
        np.testing.assert_array_equal(mine[0], theirs[0])
        assert_same_infos(mine[3], theirs[3])


def test_maskable_ppo_gets_taxis_masks():
    def masked(env):
        return ActionMasker(env, lambda each: each.unwrapped.action_mask(each.unwrapped.s))

    tapes = []
    for env in (VecEnv("Taxi-v4", 2), make_vec_env("Taxi-v4", 2, wrapper_class=masked)):
        options = {"n_steps": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
        model = sb3_contrib.MaskablePPO("MlpPolicy", env, **options)
        tapes.append(Tape(model))
        model.learn(128)
        assert model.rollout_buffer.rewards.min() > -10  # the cost of an illegal action
    assert_same_runs(*tapes)


def test_an_env_that_gymnasium_lacks():
    model = sb3.A2C("MlpPolicy", VecEnv("DeathOvers-v0", 4), seed=0, device="cpu").learn(200)
    assert {episode["r"] for episode in model.ep_info_buffer} <= {0, 1}
    assert len(model.ep_info_buffer) >= 8


def test_sb3_makes_an_env_that_cannot_be_drawn():
    with pytest.raises(TypeError, match="takes no render_mode"):
        VecEnv("DeathOvers-v0", render_mode="rgb_array")
    model = sb3.PPO("MlpPolicy", "pyacrl/DeathOvers-v0", n_steps=64, device="cpu")
    assert model.learn(64).num_timesteps == 64
