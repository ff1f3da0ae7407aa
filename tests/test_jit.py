"""Compiled envs play, train, save and draw as the Python envs that they are made from."""

import copy
import functools
import itertools
import pickle
import sys
from pathlib import Path

import everyday_envs
import gymnasium
import more_envs
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import pyacrl
from pyacrl.envs.compiled.jit import fields
from pyacrl.runs.saved import SavedAgent

EXAMPLES = Path(__file__).parents[1] / "examples" / "envs"
sys.path.append(str(EXAMPLES))
import inventory  # noqa: E402
import key_door  # noqa: E402

compiled = functools.partial(pyacrl.make_vec, vectorization_mode="jit")
SMALL = {"num_envs": 4, "n_steps": 30, "batch_size": 60, "n_epochs": 1, "seed": 1, "verbose": 0}


def assert_same(found, expected, tolerance=0):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], [*expected.values()]
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        np.testing.assert_allclose(1.0 * found, 1.0 * expected, rtol=tolerance, atol=tolerance)


def play_both(ours, theirs, steps, tolerance=0):
    """Gives the number of episodes that ended."""
    assert_same(ours.reset(seed=7)[0], theirs.reset(seed=7)[0], tolerance)
    theirs.action_space.seed(0)
    ended = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        found, expected = ours.step(actions), theirs.step(actions)
        assert_same(found[:4], expected[:4], tolerance)
        assert_same(found[4].get("counts", 0), expected[4].pop("counts", 0))
        for key in expected[4].keys() - {"action_mask", "_action_mask"}:
            # Gymnasium gives a key the dtype of its first value, so it may cut a float short.
            given = expected[4].get(f"_{key}", slice(None))
            values = np.array(expected[4][key][given].tolist())
            assert_same(found[4][key][given].astype(values.dtype), values, tolerance)
        ended += np.sum(expected[2] | expected[3])
    return ended


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (inventory.Inventory, 0),
        (key_door.make, 0),
        (everyday_envs.Battery, 0),
        (everyday_envs.Boat, 1e-5),
        (everyday_envs.Lights, 0),
        (everyday_envs.Bandit, 0),
        (everyday_envs.GridWorld, 0),
        (more_envs.Maze, 0),
        (more_envs.Portfolio, 1e-5),
        (more_envs.Clinic, 0),
        ("CartPole-v1", 1e-6),
        ("Pendulum-v1", 1e-5),
        ("MountainCar-v0", 1e-6),
    ],
)
def test_a_seed_gives_python_s_episodes(make, tolerance):
    one = functools.partial(gymnasium.make, make) if isinstance(make, str) else make
    assert play_both(compiled(make, 5, threads=2), SyncVectorEnv([one] * 5), 230, tolerance) >= 5


def test_acrobot_plays_python_s_first_steps():
    """It is chaotic, and rounds its first state otherwise."""
    ours, theirs = compiled("Acrobot-v1", 3), gymnasium.make_vec("Acrobot-v1", 3, "sync")
    play_both(ours, theirs, 30, 1e-4)


@pytest.mark.parametrize("clone", [copy.copy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_copy_goes_on_as_the_original_with_its_lists(clone):
    envs, env = compiled(more_envs.Clinic, 2), SyncVectorEnv([more_envs.Clinic] * 2)
    for each in (envs, env):
        each.set_attr("hours", [[0.5, 1, 2], [0, 0, 7]])
    play_both(envs, env, 8)
    for name in ("queue", "busy", "hours"):
        assert envs.get_attr(name) == env.get_attr(name) and any(env.get_attr(name))
    other = clone(envs)
    for _ in range(30):
        assert data_equivalence(other.step(np.ones((2, 3))), envs.step(np.ones((2, 3))), exact=True)


def test_masks_are_python_s():
    ours = compiled(inventory.Inventory, 3, autoreset_mode=AutoresetMode.SAME_STEP)
    theirs = SyncVectorEnv([inventory.Inventory] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    ours.reset(seed=0), theirs.reset(seed=0)
    forbidden = 0
    for _ in range(60):
        ours.step(np.full((3, 3), 4)), theirs.step(np.full((3, 3), 4))
        assert_same(ours.action_masks(), np.array(theirs.call("action_masks")))
        forbidden += np.sum(~ours.action_masks())
    assert forbidden


def test_copies_that_are_made_differently_stay_so():
    def maker():
        scales = itertools.count(1)
        return lambda: everyday_envs.Battery(everyday_envs.tariff() * (n := next(scales)), n / 50)

    assert play_both(compiled(maker(), 3), SyncVectorEnv([maker()] * 3), 30) == 3


def test_equal_tables_are_held_once_and_count_no_references():
    program = compiled(everyday_envs.Battery, 3).program
    (field,) = (each for each in program._states.fields if each.name == "prices")
    flag, owner, _, _, _, data = program._states.words[:, field.offset : field.offset + 6].T
    assert (flag == fields.PRESENT).all() and not owner.any() and len(set(data)) == 1
    with pytest.raises(ValueError, match="read-only"):
        program.get_attr("prices")[0][0] = 1


def test_what_is_set_reaches_the_envs_and_their_siblings():
    ours, theirs = compiled(everyday_envs.Battery, 2), SyncVectorEnv([everyday_envs.Battery] * 2)
    for envs in (ours, theirs):
        envs.set_attr("wear", [0.5, 2])
        envs.set_attr("prices", [everyday_envs.tariff(3) + 1] * 2)
    sibling = ours.sibling(2)
    play_both(ours, theirs, 30)
    assert ours.get_attr("charge") == theirs.get_attr("charge")
    theirs.set_attr("days_played", 0)
    play_both(sibling, theirs, 30)


def test_what_could_not_reach_the_envs_is_refused():
    envs = compiled(everyday_envs.Battery, 2)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="hour was compiled as a number of int64"):
        envs.set_attr("hour", 0.5)
    with pytest.raises(AttributeError, match="options is fixed"):
        envs.set_attr("options", {"fee": 1, "mode": "net"})
    with pytest.raises(ValueError, match=r"step changes self\."):
        envs.call("step", 1)
    assert envs.call("_info") == ({"profit": 0},) * 2


def test_the_class_draws_the_compiled_state():
    ours = compiled(key_door.make, 2, render_mode="ansi")
    theirs = SyncVectorEnv([functools.partial(key_door.make, render_mode="ansi")] * 2)
    play_both(ours, theirs, 120)
    assert ours.render() == theirs.render()


class Windowed(gymnasium.Env):
    """One attribute is a view of another."""

    observation_space, action_space = (
        gymnasium.spaces.Box(0, 99, (4,)),
        gymnasium.spaces.Discrete(2),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counts = np.zeros(4)
        self.odd = self.counts[:0:-2]
        return self.counts, {}

    def step(self, action):
        self.odd[action] += self.np_random.integers(3)
        return self.counts, 0, False, False, {}


def test_a_saved_state_keeps_views_and_the_random_stream():
    first, second = compiled(Windowed, 2), compiled(Windowed, 2)
    first.reset(seed=0), first.step([0, 1])
    second.set_state(first.get_state())
    for _ in range(9):
        assert data_equivalence(outcome := second.step([0, 1]), first.step([0, 1]), exact=True)
    assert outcome[0].sum() > 5
    with pytest.raises(ValueError, match="not a state of 3 of Windowed"):
        compiled(Windowed, 3).program.set_state(first.program.get_state())


def weights(agent):
    return torch.cat([each.detach().ravel() for each in agent.policy.parameters()])


@pytest.mark.parametrize("make", [inventory.Inventory, everyday_envs.Battery])
def test_a_resumed_run_equals_an_unbroken_one(make, tmp_path):
    unbroken, broken = (pyacrl.PPO(make, vectorization_mode="jit", **SMALL) for _ in range(2))
    broken.learn(120).save(tmp_path / "agent")
    resumed = pyacrl.load(tmp_path / "agent", env=make)
    assert torch.equal(weights(resumed.learn(240)), weights(unbroken.learn(360)))


def test_evaluation_gives_python_s_returns():
    ours, theirs = (
        pyacrl.PPO(inventory.Inventory, vectorization_mode=mode, **SMALL).evaluate(6, seed=3)
        for mode in ("jit", "sync")
    )
    assert_same(ours.returns, theirs.returns, 1e-6)


def test_the_commands_train_evaluate_and_record(run, tmp_path):
    flags = "--vectorization-mode jit --num-envs 4 --total-steps 256"
    assert run(f"train CartPole-v1 {flags} --out run")[0] == 0
    assert type(pyacrl.load(tmp_path / "run").envs.program).__name__ == "JitProgram"
    assert run("eval run")[0] == 0
    assert run("record run --out film.gif --max-steps 5")[0] == 0
    assert (tmp_path / "film.gif").stat().st_size


@pytest.mark.parametrize(
    ("keywords", "episodes", "mode"),
    [({}, 100, "sync"), ({}, 10**5, "jit"), ({"max_episode_steps": 9}, 100, "jit")],
)
def test_a_saved_agent_compiles_only_where_that_pays(keywords, episodes, mode, tmp_path):
    settings = {"vectorization_mode": "jit", "env_kwargs": keywords, "n_steps": 128, "seed": 0}
    agent = pyacrl.A2C("key_door:make", **settings).learn(256)
    agent.save(tmp_path / "agent")
    player = SavedAgent(tmp_path / "agent").player("key_door:make", episodes)
    assert player.config.vectorization_mode == mode
    assert player.evaluate(9).returns.tolist() == agent.evaluate(9).returns.tolist()


def test_make_vec_names_its_modes():
    with pytest.raises(ValueError, match="vectorization_mode='jit'"):
        pyacrl.make_vec(key_door.make, 2)
