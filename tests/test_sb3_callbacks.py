"""What callbacks see and can do under pyacrl.sb3.PPO, and when a native env steps for it."""

import copy

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, acrobot
from sb3_runs import WITH_COUNTERPART, build, close, one_torch_thread, run_both  # noqa: F401
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import pyacrl.sb3


def short(env_id="Pendulum-v1", **options):
    return make_vec_env(env_id, 2, 0, env_kwargs={"max_episode_steps": 17}, **options)


def with_callbacks(make_callback, make_env=short):
    """Our callback and the stock run's, after runs that agreed."""
    made = []

    def drive(model):
        made.append(make_callback())
        model.learn(144, made[-1])

    run_both("PPO", make_env, drive)
    return made


class Spy(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def note(self, event):
        arrays = {k: v for k, v in self.locals.items() if isinstance(v, np.ndarray | torch.Tensor)}
        numbers = self.n_calls, self.num_timesteps, self.locals.get("n_steps")
        keys = set(self.locals), [set(info) for info in self.locals.get("infos", [])]
        self.seen.append(((event, numbers, keys), copy.deepcopy(arrays)))
        return True

    def _on_step(self):
        return self.note("step")

    def _on_rollout_start(self):
        self.note("start")

    def _on_rollout_end(self):
        self.note("end")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_callback_gets_sb3s_calls_and_locals(env_id):
    ours, stock = with_callbacks(Spy, lambda: short(env_id))
    assert len(stock.seen) == 3 * (24 + 2)
    for (event, mine), (expected, theirs) in zip(ours.seen, stock.seen, strict=True):
        assert event == expected
        for key, value in theirs.items():
            assert (type(mine[key]), mine[key].shape) == (type(value), value.shape), (event, key)
            assert mine[key].dtype == value.dtype
            close(mine[key], value, key)


class Meddler(callbacks.BaseCallback):
    def _on_step(self):
        policy = self.model.policy
        self.locals["rewards"] *= 0.5
        if self.n_calls == 5:
            policy.value_net.bias.data += 1
        if self.n_calls == 9:
            policy.load_from_vector(0.9 * policy.parameters_to_vector())
        if self.n_calls == 12:
            self.training_env.envs[1].unwrapped.g = 3.0
        if self.n_calls == 30:
            self.hook = policy.value_net.register_forward_hook(lambda _, __, value: value + 1)
        if self.n_calls == 40:
            self.hook.remove()
        return True

    def _on_rollout_end(self):
        self.model.rollout_buffer.advantages[::2] += 1


def test_a_callback_may_change_rewards_weights_envs_and_the_buffer():
    assert with_callbacks(Meddler)[0].n_calls == 72


@pytest.mark.parametrize(
    "make_callback",
    [
        lambda: callbacks.StopTrainingOnMaxEpisodes(2),
        lambda: callbacks.EveryNTimesteps(67, callbacks.ConvertCallback(lambda *_: False)),
        lambda: callbacks.EvalCallback(
            short(), callbacks.StopTrainingOnRewardThreshold(-1e9), None, 2, 34, verbose=0
        ),
    ],
)
def test_training_stops_at_the_same_step(make_callback):
    ours, stock = with_callbacks(make_callback)
    assert ours.model.num_timesteps == 68 and ours.n_calls == stock.n_calls == 34


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_evaluations_and_checkpoints_come_at_the_same_steps(tmp_path, wrap):
    folders = iter([tmp_path / "ours", tmp_path / "stock"])

    def make_callback():
        evaluation = callbacks.EvalCallback(wrap(short()), eval_freq=25, n_eval_episodes=2)
        return callbacks.CallbackList([evaluation, callbacks.CheckpointCallback(36, next(folders))])

    ours, stock = with_callbacks(make_callback, lambda: wrap(short()))
    assert ours.model.fallbacks == {}
    for mine, theirs in zip([ours, *ours.callbacks], [stock, *stock.callbacks], strict=True):
        assert (mine.n_calls, mine.num_timesteps) == (theirs.n_calls, theirs.num_timesteps)
    names = {"rl_model_72_steps.zip", "rl_model_144_steps.zip"}
    assert {path.name for path in (tmp_path / "ours").iterdir()} == names
    assert sb3.PPO.load(tmp_path / "ours/rl_model_72_steps", device="cpu").num_timesteps == 72


def test_evaluating_on_the_training_env_itself():
    def drive(model):
        model.learn(144, callbacks.EvalCallback(model.env, eval_freq=30, n_eval_episodes=3))

    assert run_both("PPO", lambda: short("CartPole-v1"), drive)[0].fallbacks == {}


def test_the_progress_bar_counts_every_step():
    bar = callbacks.ProgressBarCallback()
    with pytest.warns(Warning, match="experimental"):
        build(pyacrl.sb3, "PPO", short())[0].learn(96, bar)
    assert bar.pbar.n == 96


@pytest.mark.parametrize("env_id", WITH_COUNTERPART)
def test_the_users_envs_end_up_where_sb3_leaves_them(env_id, tmp_path):
    folders = iter([tmp_path / "ours", tmp_path / "stock"])
    ours, stock = run_both("A2C", lambda: short(env_id, monitor_dir=next(folders)))
    assert ours.fallbacks == {}
    for mine, theirs in zip(ours.env.envs, stock.env.envs, strict=True):
        assert mine.np_random.bit_generator.state == theirs.np_random.bit_generator.state
        for name in ("episode_returns", "episode_lengths", "rewards", "total_steps"):
            close(getattr(mine, name), getattr(theirs, name), name)
    actions = np.stack([ours.action_space.sample()] * 2)
    for _ in range(17):
        for mine, theirs in zip(ours.env.step(actions)[:3], stock.env.step(actions), strict=False):
            close(mine * 1.0, theirs * 1.0)
    ours.env.close(), stock.env.close()
    mine, theirs = (
        np.loadtxt(tmp_path / name / "1.monitor.csv", delimiter=",", skiprows=2)[:, :2]
        for name in ("ours", "stock")
    )
    close(mine, theirs)


def test_a_stand_in_takes_every_step_of_an_env_given_by_id():
    model = build(pyacrl.sb3, "PPO", "Pendulum-v1")[0].learn(48)
    assert model.get_env().envs[0].unwrapped.last_u is None  # Pendulum's own step would set it
    assert model.get_env().envs[0].get_total_steps() == 48


def test_keywords_and_time_limits_carry_over():
    def drive(model):
        model.learn(48)
        model.env.envs[0].env._max_episode_steps = 5
        model.learn(48, reset_num_timesteps=False)

    ours, _ = run_both("PPO", lambda: gymnasium.make("Pendulum-v1", g=2.0), drive)
    assert ours.fallbacks == {}


class Heavy(CartPoleEnv):
    def step(self, action):
        return super().step(0)


def posing_as_cartpole():
    env = Heavy()
    env.spec = gymnasium.spec("CartPole-v1")
    return env


def changed(env_id, **attributes):
    env = gymnasium.make(env_id)
    vars(env.unwrapped).update(attributes)
    return env


def with_patched_limit():
    env = gymnasium.make("CartPole-v1")
    env.step = lambda action: env.env.step(0)
    return env


@pytest.mark.parametrize(
    ("make_env", "patch", "reason"),
    [
        (lambda: gymnasium.wrappers.ClipReward(changed("CartPole-v1"), 0, 0.5), None, "ClipReward"),
        (lambda: changed("CartPole-v1", gravity=1.0), None, "gravity"),
        (lambda: changed("Acrobot-v1", LINK_MASS_1=2.0), None, "LINK_MASS_1"),
        (lambda: changed("CliffWalking-v1", initial_state_distrib=np.eye(48)[9]), None, "initial"),
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), None, "fickle"),
        (posing_as_cartpole, None, "Heavy"),
        (with_patched_limit, None, "TimeLimit"),
        (lambda: changed("Acrobot-v1"), (AcrobotEnv, "dt", 0.1), "dt"),
        (lambda: changed("Acrobot-v1"), (AcrobotEnv, "_terminal", lambda _: True), "_terminal"),
        (lambda: changed("Acrobot-v1"), (acrobot, "bound", lambda *_: 0.0), "bound"),
        (
            lambda: DummyVecEnv([lambda g=g: gymnasium.make("Pendulum-v1", g=g) for g in (1, 9)]),
            None,
            "differ",
        ),
    ],
)
def test_an_env_that_may_differ_is_stepped_itself(make_env, patch, reason, monkeypatch):
    if patch:
        monkeypatch.setattr(*patch)
    ours, _ = run_both("A2C", make_env)
    assert reason in ours.fallbacks["env"]


def test_an_env_changed_half_way_is_stepped_itself_from_then_on():
    def lighten(variables, _):
        variables["env"].envs[0].unwrapped.m = 0.5
        return True

    ours, _ = with_callbacks(
        lambda: callbacks.EveryNTimesteps(70, callbacks.ConvertCallback(lighten))
    )
    assert ours.model.fallbacks == {"env": "its m was changed"}


def test_a_failed_rollout_leaves_the_envs_where_the_model_saw_them():
    model = build(pyacrl.sb3, "PPO", short())[0].learn(48)
    states, weights = model.env.get_attr("state"), model.policy.parameters_to_vector()
    model.policy.load_from_vector(weights * np.nan)
    with pytest.raises(ValueError, match="not finite"):
        model.learn(48, reset_num_timesteps=False)
    np.testing.assert_array_equal(model.env.get_attr("state"), states)
    model.policy.load_from_vector(weights)
    assert model.learn(48, lambda *_: True, reset_num_timesteps=False).num_timesteps == 96


def test_envs_that_were_never_reset_are_not_stepped():
    model = build(pyacrl.sb3, "PPO", short())[0].learn(48)
    for env in (pyacrl.sb3.VecEnv("Pendulum-v1", 2), short()):
        model.set_env(env, force_reset=False)
        with pytest.raises((gymnasium.error.ResetNeeded, RuntimeError), match="reset"):
            model.learn(48, reset_num_timesteps=False)


def test_what_a_callback_keeps_is_not_changed_by_later_steps():
    class Reusing(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.info = {"array": np.zeros(1), "inner": {"steps": 0}, "list": []}

        def step(self, action):
            self.info["array"] += 1
            self.info["inner"]["steps"] += 1
            self.info["list"].append(0)
            return *self.env.step(action)[:4], self.info

    def keep(variables, _):
        kept.append((variables["infos"], variables["new_obs"]))
        return True

    kept, (model, _) = [], build(pyacrl.sb3, "A2C", short(wrapper_class=Reusing))
    model.learn(48, keep)
    for step, (infos, _) in enumerate(kept, 1):
        info = infos[0]
        assert type(infos) is list
        assert (info["array"][0], info["inner"]["steps"], len(info["list"])) == (step,) * 3
    assert len({observations.tobytes() for _, observations in kept}) == 24
    assert type(model.env.buf_infos) is list
