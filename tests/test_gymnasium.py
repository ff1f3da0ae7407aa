"""Native envs through Gymnasium's own entry points, checker and wrappers."""

import copy
import json
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.wrappers import vector as wrappers
from parity import random_actions, reference

import pyacrl
from pyacrl.arrays import to_numpy
from pyacrl.envs import NativeVectorEnv, Table, native_envs

COIN = Table(np.full((2, 2, 2), 0.5), start=[1, 0], rewards=[[[0, 1]]], features=np.eye(2))
CUSTOMISED = [
    ("Pendulum-v1", {"g": np.float32(3), "autoreset_mode": "SameStep"}),
    ("FrozenLake-v1", {"desc": np.array(["SFF", "FHG"], "c"), "reward_schedule": (1, -1, 0)}),
    ("DeathOvers-v0", {}),
    (COIN, {}),
]


def play(envs, steps=12):
    random = np.random.default_rng(0)
    results = [envs.step(random_actions(envs, None, random))[:4] for _ in range(steps)]
    return np.concatenate([to_numpy(array).ravel() for result in results for array in result])


def both(env_id, count=3, **keywords):
    pair = (
        gymnasium.make_vec(f"pyacrl/{env_id}", count, **keywords),
        reference(env_id, count, **keywords),
    )
    for envs in pair:
        envs.reset(seed=0)
    return pair


def test_the_import_registers_without_torch():
    script = (
        "import sys, gymnasium; "
        "gymnasium.make_vec('pyacrl:pyacrl/CartPole-v1', 2).reset(); "
        "gymnasium.make('pyacrl:pyacrl/DeathOvers-v0').reset(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("env_id", native_envs())
def test_a_batch_and_single_envs_agree(env_id):
    batch = gymnasium.make_vec(f"pyacrl:pyacrl/{env_id}", 3, max_episode_steps=5)
    singles = reference(f"pyacrl/{env_id}", 3, max_episode_steps=5)
    assert type(batch) is NativeVectorEnv
    assert data_equivalence(batch.reset(seed=0), singles.reset(seed=0), exact=True)
    assert np.array_equal(play(batch), play(singles))
    if env_id in gymnasium.registry:
        ours, theirs = gymnasium.spec(f"pyacrl/{env_id}"), gymnasium.spec(env_id)
        assert ours.max_episode_steps == theirs.max_episode_steps
        assert ours.reward_threshold == theirs.reward_threshold


# The checker gives the same advice about Gymnasium's own spaces.
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("env_id", native_envs())
def test_check_env(env_id, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = gymnasium.make(f"pyacrl/{env_id}").unwrapped
    check_env(env, skip_render_check=env_id not in ("CartPole-v1", "DeathOvers-v0"))


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "FrozenLake-v1"])
def test_a_single_env_shares_its_generator(env_id):
    results = []
    for env in (gymnasium.make(f"pyacrl/{env_id}"), gymnasium.make(env_id)):
        env.np_random = random = np.random.default_rng(5)
        env.action_space.seed(0)
        seen = [env.reset()[0], random.random(), env.step(env.action_space.sample())[0]]
        twin = copy.deepcopy(env)
        results.append(np.hstack([*seen, random.random(), twin.reset()[0]]))
    np.testing.assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.ClipAction,
        wrappers.FlattenObservation,
        lambda envs: wrappers.RescaleAction(envs, np.float32(-1), np.float32(1)),
        lambda envs: wrappers.ClipReward(envs, -1, 0),
    ],
)
def test_vector_wrappers(wrap):
    ours, theirs = (wrap(envs) for envs in both("Pendulum-v1", max_episode_steps=5))
    results = []
    for envs in (ours, theirs):
        results.append([envs.reset(seed=1)[0]])
        for t in range(12):
            results[-1] += envs.step(np.full((3, 1), t / 12, np.float32))[:4]
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_episode_statistics_as_a_list_of_infos():
    totals = []
    for envs in both("FrozenLake-v1"):
        envs = wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))
        envs.reset(seed=0)
        infos = [info for _ in range(40) for info in envs.step(np.array([1, 2, 1]))[4]]
        totals.append([(i["episode"]["r"], i["episode"]["l"]) for i in infos if "episode" in i])
    assert totals[0] and totals[0] == totals[1]


@pytest.mark.parametrize(
    ("env_id", "names"),
    [
        ("CartPole-v1", ["gravity", "x_threshold", "state", "action_space", "render_mode"]),
        ("Pendulum-v1", ["g", "max_torque", "state"]),
        ("Taxi-v4", ["s", "P", "desc"]),
    ],
)
def test_get_attr(env_id, names):
    ours, theirs = both(env_id)
    for name in names:
        np.testing.assert_equal(ours.get_attr(name), theirs.get_attr(name))
    for found, wanted in zip(ours.get_attr("np_random"), theirs.get_attr("np_random"), strict=True):
        assert found.random() == wanted.random()
    for name in ("missing", "step", "unwrapped", "lastaction"):
        with pytest.raises(AttributeError, match=name):
            ours.get_attr(name)


def test_call():
    ours, theirs = both("Taxi-v4", render_mode="ansi")
    assert ours.call("render") == theirs.call("render")
    assert ours.call("decode", 123) == theirs.call("decode", 123)
    assert np.array_equal(ours.call("action_masks"), ours.action_masks())


@pytest.mark.parametrize(
    ("env_id", "name", "values"),
    [
        ("Pendulum-v1", "g", 2.0),
        ("Pendulum-v1", "state", np.array([1.0, -2.0])),
        ("CartPole-v1", "state", [np.full(4, x) for x in (0.1, 0.0, -0.1)]),
        ("FrozenLake-v1", "s", [14, 9, 2]),
        ("FrozenLake-v1", "np_random", [np.random.default_rng(seed) for seed in (7, 8, 9)]),
    ],
)
def test_set_attr_changes_the_dynamics_as_in_gymnasium(env_id, name, values):
    batches = [*both(env_id), reference(f"pyacrl/{env_id}", 3)]
    for envs in batches:
        envs.reset(seed=0)
        envs.set_attr(name, copy.deepcopy(values))
    batch, wanted, singles = map(play, batches)
    np.testing.assert_allclose([batch, singles], [wanted, wanted], atol=1e-5)
    assert not np.allclose(wanted, play(both(env_id)[1]))


@pytest.mark.parametrize(
    ("env_id", "name", "values", "message"),
    [
        ("CartPole-v1", "gravity", 1.0, "would not change"),
        ("CartPole-v1", "state", np.zeros(3), "shape"),
        ("CartPole-v1", "state", np.full(4, np.nan), "finite"),
        ("Pendulum-v1", "g", [1, 2, 3], "share one g"),
        ("Pendulum-v1", "g", [1, 1], "a value per env"),
        ("Pendulum-v1", "g", "1", "must be a number"),
        ("FrozenLake-v1", "is_slippery", False, "would not change"),
        ("FrozenLake-v1", "s", [0, 1, 16], "at most 15"),
        ("FrozenLake-v1", "np_random", np.random.RandomState(0), "PCG64"),
    ],
)
def test_set_attr_refuses_and_changes_nothing(env_id, name, values, message):
    ours, theirs = both(env_id)
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        ours.set_attr(name, values)
    np.testing.assert_allclose(play(ours), play(theirs), atol=1e-5)


def test_a_single_env_refuses_what_it_would_ignore():
    env = gymnasium.make("pyacrl/CartPole-v1")
    env.reset()
    with pytest.raises(AttributeError, match="would not change"):
        env.unwrapped.length = 2
    with pytest.raises(AttributeError, match="would not change"):
        env.set_wrapper_attr("gravity", 2)
    with pytest.raises(ValueError, match="read-only"):
        env.unwrapped.state[0] = 1


def through_json(envs):
    rebuilt = pyacrl.make_vec(**json.loads(json.dumps(envs.settings())))
    rebuilt.set_state(envs.get_state())
    return rebuilt


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs)), through_json]
)
@pytest.mark.parametrize(("env", "settings"), CUSTOMISED)
def test_a_clone_goes_on_as_the_original(env, settings, clone, device):
    envs = pyacrl.make_vec(env, 9, max_episode_steps=5, device=device, **settings)
    envs.reset()
    observations = [envs.step(envs.action_space.sample())[0] for _ in range(5)][-1]
    twin = clone(envs)
    assert np.array_equal(to_numpy(twin.observe()), to_numpy(observations))
    assert np.array_equal(play(twin), play(envs))


def test_the_state_of_another_batch_is_refused():
    envs = both("CartPole-v1")[0]
    before = envs.get_state()
    for state in (both("Pendulum-v1")[0].get_state(), both("CartPole-v1", 4)[0].get_state(), {}):
        with pytest.raises(ValueError, match="must"):
            envs.set_state(state)
    np.testing.assert_equal(envs.get_state(), before)


def test_trainers_know_namespaced_ids():
    assert type(pyacrl.A2C("pyacrl:pyacrl/CartPole-v1").envs) is NativeVectorEnv
