"""Native envs allow what Gymnasium's do, and an assignment to one takes effect or raises."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from parity import reference

import pyacrl
import pyacrl.sb3

ZEROS = np.zeros((3, 1), np.float32)


def both(env_id="Pendulum-v1", **keywords):
    pair = pyacrl.make_vec(env_id, 3, **keywords), reference(env_id, 3, **keywords)
    for envs in pair:
        envs.reset(seed=5)
    return pair


def singles(env_id="Pendulum-v1", **keywords):
    return [gymnasium.make(prefix + env_id, **keywords) for prefix in ("pyacrl/", "")]


def play(envs):
    return [np.column_stack(envs.step(ZEROS)[:4]) for _ in range(8)]


@pytest.mark.parametrize("mode", [None, "rgb_array"])
def test_a_closed_env_can_be_used_again(mode):
    for pair, action in [(both(render_mode=mode), ZEROS), (singles(render_mode=mode), ZEROS[0])]:
        seen = []
        for env in pair:
            env.close()
            first = env.reset(seed=1)[0]
            env.close()
            seen.append([first, env.step(action)[0]])
        np.testing.assert_allclose(*seen, atol=1e-6)
        if mode:
            np.testing.assert_array_equal(*(env.render() for env in pair))


def test_rendering_without_a_mode_warns_and_gives_nothing():
    ours, theirs = both()
    with pytest.warns(UserWarning, match="render_mode"):
        assert ours.render() == theirs.render() == (None,) * 3
    with pytest.warns(UserWarning, match="render_mode"):
        assert singles()[0].unwrapped.render() is None


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("env_id", "mode"), [("CartPole-v1", "rgb_array_list"), ("Taxi-v4", "ansi_list")]
)
def test_a_batch_collects_frames(env_id, mode, autoreset_mode):
    ours, theirs = pair = both(
        env_id, render_mode=mode, max_episode_steps=4, autoreset_mode=autoreset_mode
    )
    assert ours.render_mode == theirs.render_mode and mode in ours.metadata["render_modes"]
    for steps, resets in [(2, False), (0, False), (4, False), (1, True)]:
        for envs in pair:
            for _ in range(steps):
                envs.step(np.array([0, 1, 0]))
            if resets:
                envs.reset(options={"reset_mask": np.array([False, True, False])})
        np.testing.assert_equal(ours.render(), theirs.render())


def test_a_batch_has_a_seed_and_a_generator_for_each_env():
    ours, theirs = pair = both()
    for change in [
        lambda envs: None,
        lambda envs: envs.reset(),
        lambda envs: envs.reset(seed=[2**100, None, 0]),
        lambda envs: envs.reset(seed=20, options={"reset_mask": np.array([False, True, False])}),
        lambda envs: envs.set_attr("np_random", [np.random.default_rng(i) for i in range(3)]),
    ]:
        for envs in pair:
            change(envs)
        assert ours.np_random_seed == ours.get_attr("np_random_seed") == theirs.np_random_seed
        np.testing.assert_equal(*([g.bit_generator.state for g in e.np_random] for e in pair))

    unseeded = pyacrl.make_vec("Pendulum-v1", 3)
    first = unseeded.reset()[0]
    np.testing.assert_allclose(first, theirs.reset(seed=list(unseeded.np_random_seed))[0], 1e-5)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "DeathOvers-v0"])
def test_attributes_of_ones_own_are_kept(env_id):
    env, envs = gymnasium.make(f"pyacrl/{env_id}"), pyacrl.make_vec(env_id, 3)
    vec_env = pyacrl.sb3.VecEnv(env_id, 3)
    env.unwrapped.tag = envs.tag = vec_env.tag = 1
    env.set_wrapper_attr("tag", 2)
    envs.set_attr("level", [1, 2, 3])
    vec_env.set_attr("level", 0)
    vec_env.set_attr("level", 7, indices=1)
    env, envs, vec_env = pickle.loads(pickle.dumps((env, envs, vec_env)))
    assert (env.unwrapped.tag, envs.tag, vec_env.tag) == (2, 1, 1)
    assert envs.get_attr("level") == (1, 2, 3) and vec_env.get_attr("level") == [0, 7, 0]


@pytest.mark.parametrize(
    ("name", "value", "theirs"),
    [
        ("max_episode_steps", 3, "_max_episode_steps"),
        ("_max_episode_steps", 3, "_max_episode_steps"),
        ("state", np.ones((3, 2)), "state"),
        ("threads", 1, "unused"),
    ],
)
def test_an_assignment_to_a_batch_takes_effect(name, value, theirs):
    ours, wanted = both()
    setattr(ours, name, value)
    wanted.set_attr(theirs, list(value) if name == "state" else value)
    np.testing.assert_array_equal(getattr(ours, name.lstrip("_")), value)
    clone = copy.deepcopy(ours)
    np.testing.assert_allclose([play(ours), play(clone)], [play(wanted)] * 2, atol=1e-5)


def test_a_time_limit_is_set_as_gymnasiums_is():
    (ours, theirs), vec_env = both(), pyacrl.sb3.VecEnv("Pendulum-v1", 3)
    for envs in (ours, theirs, vec_env):
        envs.set_attr("_max_episode_steps", 3)
    np.testing.assert_allclose(play(ours), play(theirs), atol=1e-5)
    vec_env.reset()
    assert [vec_env.step(ZEROS)[2].all() for _ in range(3)] == [False, False, True]


def test_a_trainer_follows_a_new_time_limit(engine):
    agent = pyacrl.A2C("Pendulum-v1", num_envs=2, n_steps=8, seed=0, engine=engine).learn(16)
    agent.envs.max_episode_steps = 10
    assert agent.learn(64).metrics.episode_length == 10


def test_a_render_mode_can_be_given_later():
    ours, theirs = singles()
    vec_env = pyacrl.sb3.VecEnv("Pendulum-v1", render_mode=None, seed=0)
    for env in (ours.unwrapped, theirs.unwrapped, vec_env):
        env.render_mode = "rgb_array"
    ours.reset(seed=0), theirs.reset(seed=0), vec_env.reset()
    np.testing.assert_array_equal([ours.render(), vec_env.render()], [theirs.render()] * 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("g", 1.0), ("max_torque", 1.0), ("num_envs", 2), ("autoreset_mode", "Disabled")],
        *[("device", "cuda"), ("np_random", np.random.default_rng(0)), ("np_random_seed", 1)],
        *[("single_action_space", gymnasium.spaces.Discrete(2)), ("table", None)],
        *[("state", np.zeros(5)), ("state", np.full((3, 2), np.nan)), ("render_mode", "ansi")],
        *[("max_episode_steps", 0), ("threads", 0)],
    ],
)
def test_any_other_assignment_to_a_batch_raises(name, value):
    (ours, theirs), vec_env = both(), pyacrl.sb3.VecEnv("Pendulum-v1", 3)
    for envs in (ours, vec_env):
        with pytest.raises((AttributeError, ValueError), match=name):
            setattr(envs, name, value)
    np.testing.assert_allclose(play(ours), play(theirs), atol=1e-5)


def test_a_batchs_step_cannot_be_replaced_since_trainers_do_not_call_it():
    with pytest.raises(AttributeError, match="wrapper"):
        both()[0].step = print


@pytest.mark.parametrize(
    "name", ["gravity", "_sutton_barto_reward", "max_episode_steps", "autoreset_mode", "s"]
)
def test_a_single_env_refuses_names_that_would_do_nothing(name):
    with pytest.raises(AttributeError, match=name):
        setattr(singles("CartPole-v1")[0].unwrapped, name, 1)


@pytest.mark.filterwarnings("ignore:.*already returned terminated")
@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [("CartPole-v1", {}), ("CartPole-v1", {"sutton_barto_reward": True}), ("FrozenLake-v1", {})],
)
def test_a_single_env_can_be_stepped_past_its_end(env_id, keywords):
    seen = []
    for env in singles(env_id, **keywords):
        seen.append([])
        for seed in (0, 1):
            env.reset(seed=seed)
            seen[-1] += [np.hstack(env.step(1)[:4]) for _ in range(25)]
    np.testing.assert_allclose(*seen, atol=1e-5)
    assert seen[1][-2][-2]


def test_a_batch_has_its_envs_methods_for_attributes():
    ours, theirs = both()
    for call in [
        ("set_wrapper_attr", "g", 2.0),
        ("get_wrapper_attr", "g"),
        ("has_wrapper_attr", "max_torque"),
        ("has_wrapper_attr", "missing"),
    ]:
        assert ours.call(*call) == theirs.call(*call)
    with pytest.raises(AttributeError, match="would not change"):
        ours.set_attr("_elapsed_steps", 199)
