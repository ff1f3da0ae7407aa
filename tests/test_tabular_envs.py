"""Grids against Gymnasium, and tables and their solver against sampling and linear algebra."""

import functools
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from parity import MODES, random_actions, record, reference

import pyacrl
from pyacrl.arrays import to_numpy
from pyacrl.envs import Table, native_envs, planning
from pyacrl.envs.tables import death_overs

GRIDS = [
    env_id
    for env_id in ("FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4")
    if env_id in gymnasium.registry
]
recorded = functools.cache(record)


@functools.cache
def best_actions(env_id):
    return planning.solve(native_envs()[env_id].table, 0.99).policy.argmax(1)


def mostly_best(envs, observations, random):
    best = best_actions(envs.spec.id)[observations]
    return np.where(random.random(len(best)) < 0.8, best, random_actions(envs, None, random))


def random_table(seed, states=5, actions=3, **changes):
    random, shape = np.random.default_rng(seed), (states, actions, states)
    arguments = {
        "probabilities": random.dirichlet(np.ones(states), shape[:2]),
        "start": random.dirichlet(np.ones(states)),
        "rewards": random.normal(size=shape),
        "terminated": random.random(shape) < 0.3,
    }
    return Table(**arguments | changes)


def first_returns(envs, choices):
    """Of one episode in each env."""
    envs.reset(seed=0)
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        step = envs.step(choices[to_numpy(envs.state)[:, 0].astype(int)])
        rewards, terminated, truncated = map(to_numpy, step[1:4])
        returns += playing * rewards
        playing &= ~(terminated | truncated)
    return returns


def assert_near(samples, exact):
    assert abs(samples.mean() - exact) < 4.5 * samples.std() / len(samples) ** 0.5 + 1e-9


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", GRIDS)
def test_grids_give_gymnasiums_episodes(env_id, mode, any_back_end):
    run = recorded(env_id, 5, 60, mostly_best, autoreset_mode=mode, max_episode_steps=16)
    assert run.total(2) > 0 and run.total(3) > 0
    run.replay(any_back_end)


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        ("FrozenLake-v1", {"is_slippery": False}),
        ("FrozenLake-v1", {"map_name": "8x8"}),
        ("FrozenLake-v1", {"desc": ["SFH", "FSG"], "success_rate": 0.7}),
        ("FrozenLake-v1", {"success_rate": 1.0, "reward_schedule": (5, -3, -0.5)}),
        ("CliffWalking-v1", {"is_slippery": True}),
        ("Taxi-v4", {"is_rainy": True, "rainy_probability": 0.6}),
    ],
)
def test_grid_keywords(env_id, keywords):
    if env_id not in GRIDS or not keywords.keys() <= native_envs()[env_id].keywords.keys():
        pytest.skip("needs a newer Gymnasium")
    record(env_id, 3, 80, autoreset_mode="SameStep", **keywords).replay()


@pytest.mark.parametrize(
    ("env_id", "keywords", "message"),
    [
        ("Taxi-v4", {"fickle_passenger": True}, "fickle_passenger has no native"),
        ("FrozenLake-v1", {"map_name": None}, "map_name=None"),
        ("FrozenLake-v1", {"map_name": "5x5"}, "KeyError.*5x5"),
        ("FrozenLake-v1", {"success_rate": 1.5}, "success_rate.*is negative"),
        ("FrozenLake-v1", {"slippery": True}, "did you mean 'is_slippery'"),
    ],
)
def test_grid_keywords_that_are_refused(env_id, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pyacrl.make_vec(env_id, **keywords)


@pytest.mark.parametrize("mode", ["ansi", "rgb_array"])
@pytest.mark.parametrize("env_id", GRIDS)
def test_grid_frames_spaces_and_limits(env_id, mode):
    ours, theirs = (make(env_id, 2, render_mode=mode) for make in (pyacrl.make_vec, reference))
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.max_episode_steps == (gymnasium.spec(env_id).max_episode_steps or -1)
    for envs in (ours, theirs):
        envs.reset(seed=0)
    for actions in ([2, 3], [ours.single_action_space.n - 1, 1], [0, 0]):
        assert np.array_equal(ours.render(), theirs.render())
        for envs in (ours, theirs):
            envs.step(actions)


def test_action_masks_follow_the_state(device):
    envs = pyacrl.make_vec("Taxi-v4", 50, device=device)
    envs.reset(seed=0)
    observations = to_numpy(envs.step(np.arange(50) % 6)[0])
    taxi = gymnasium.make("Taxi-v4").unwrapped
    masks = to_numpy(envs.action_masks())
    assert envs.has_action_masks and masks.dtype == bool
    assert np.array_equal(masks, [taxi.action_mask(state) for state in observations])
    assert pyacrl.make_vec("FrozenLake-v1").action_masks() is None


@pytest.mark.parametrize("state", [-1, 1e18, 500])
def test_no_state_leads_outside_the_table(state, any_back_end):
    envs = pyacrl.make_vec("Taxi-v4", 2, device=any_back_end)
    envs.reset(seed=0)
    envs.state[:] = state
    assert envs.observation_space.contains(to_numpy(envs.step([0, 5])[0]))


@pytest.mark.parametrize("seed", range(3))
def test_values_and_visits_solve_the_linear_equations(seed):
    table, gamma = random_table(seed), 0.9
    policy = np.random.default_rng(seed).dirichlet(np.ones(3), 5)
    moves = np.einsum("sa,sat->st", policy, table.probabilities * ~table.terminated)
    rewards = np.einsum("sa,sat->s", policy, table.probabilities * table.rewards)
    inverse = np.linalg.inv(np.eye(5) - gamma * moves)
    np.testing.assert_allclose(planning.evaluate(table, policy, gamma).values, inverse @ rewards)
    np.testing.assert_allclose(planning.visits(table, policy, gamma), table.start @ inverse)


@pytest.mark.parametrize("masks", [None, [[0, 1], [1, 1], [1, 0], [0, 1]]])
def test_the_optimum_is_the_best_of_all_policies(masks):
    table = random_table(0, 4, 2, action_masks=masks)
    allowed = [
        p for p in np.ndindex(2, 2, 2, 2) if not masks or np.choose(p, np.transpose(masks)).all()
    ]
    best = np.max([planning.evaluate(table, policy).values for policy in allowed], 0)
    np.testing.assert_allclose(planning.solve(table).values, best)


def test_known_optima():
    assert planning.solve(native_envs()["CliffWalking-v1"].table).expected_return == -13
    lake = pyacrl.make_vec("FrozenLake-v1", is_slippery=False).table
    assert planning.evaluate(lake, planning.solve(lake).policy).expected_return == 1
    slippery = native_envs()["FrozenLake-v1"].table
    assert planning.solve(slippery).expected_return == pytest.approx(14 / 17)


def test_a_policy_that_never_ends_is_reported(monkeypatch):
    monkeypatch.setattr(planning, "_MAX_SWEEPS", 100)
    cliff, upwards = native_envs()["CliffWalking-v1"].table, np.zeros(48, int)
    with pytest.raises(ValueError, match="never to end"):
        planning.evaluate(cliff, upwards)
    assert planning.evaluate(cliff, upwards, horizon=7).expected_return == -7


def test_an_own_table_pays_its_exact_value(any_back_end):
    table, choices = random_table(1), np.array([0, 2, 1, 1, 0])
    envs = pyacrl.make_vec(table, 20_000, max_episode_steps=4, device=any_back_end)
    exact = planning.evaluate(table, choices, horizon=4).expected_return
    assert_near(first_returns(envs, choices), exact)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"probabilities": np.ones((5, 3))}, r"\[states, actions, outcomes\]"),
        ({"probabilities": np.ones((5, 3, 5))}, r"probabilities\[0, 0\] does not sum to 1"),
        ({"start": [2, -1, 0, 0, 0]}, r"start\[1\] is negative"),
        ({"start": [0, 0, 0, 0, 0]}, "start does not sum to 1"),
        ({"start": [1]}, r"start must have shape \(5,\)"),
        ({"rewards": np.ones((3, 5))}, "rewards must have shape"),
        ({"rewards": np.nan}, "rewards.* is not a finite"),
        ({"terminated": 2}, "only 0 and 1"),
        ({"next_states": 5}, "next_states.* is outside 0 to 4"),
        ({"next_states": 0.5}, "whole numbers"),
        ({"features": np.ones(5)}, r"\[states, size\]"),
        ({"action_masks": np.eye(5, 3)}, r"action_masks\[3\] allows no action"),
    ],
)
def test_bad_tables_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        random_table(0, **changes)


def test_bad_transitions_and_policies_are_named():
    with pytest.raises(ValueError, match=r"transitions\[s\]\[a\] must list"):
        Table.from_transitions({1: {0: [(1, 0, 0, True)]}}, start=[1])
    with pytest.raises(ValueError, match="actions from 0 to 2"):
        planning.evaluate(random_table(0), [0, 0, 0, 0, -1])


@pytest.mark.parametrize("features", [None, np.arange(10).reshape(5, 2) / 10])
def test_rollouts_hold_the_tables_own_transitions(features, engine, any_back_end):
    table = random_table(2, features=features)
    envs = pyacrl.make_vec(table, 70, max_episode_steps=3, device=any_back_end)
    agent = pyacrl.A2C(envs, n_steps=8, hidden=(8,), seed=0, engine=engine).learn(1)
    buffer = agent.buffer
    observed, actions = to_numpy(buffer.observations)[:8], to_numpy(buffer.actions).reshape(8, 70)
    states = observed if features is None else np.rint(observed[..., 0] * 5).astype(int)
    goes_on = ~to_numpy(buffer.terminated | buffer.truncated)[:-1]
    paid = table.rewards[states[:-1], actions[:-1], states[1:]].astype(np.float32)
    assert goes_on.any() and np.array_equal(to_numpy(buffer.rewards)[:-1][goes_on], paid[goes_on])
    assert len(agent.evaluate(10).returns) == 10


def test_death_overs_follows_the_rules_of_the_game():
    @functools.cache
    def chance(runs, balls, wickets, batter):
        if runs <= 0 or balls == 0 or wickets == 0:
            return float(runs > 0)
        after = [
            chance(runs, balls - 1, wickets, batter),
            sum(chance(runs - 1, balls - 1, wickets, other) for other in range(3)) / 3,
            *(chance(runs - scored, balls - 1, wickets, batter) for scored in (2, 4, 6)),
            chance(runs - 1, balls, wickets, batter),
            sum(chance(runs, balls - 1, wickets - 1, other) for other in range(3)) / 3,
        ]
        return max(np.dot(death_overs.PERCENTAGES[batter], after)) / 100

    values = planning.solve(death_overs.table()).values.reshape(death_overs.SHAPE)[1:, 1:, 1:]
    wanted = [chance(r + 1, b + 1, w + 1, batter) for r, b, w, batter in np.ndindex(values.shape)]
    np.testing.assert_allclose(values.ravel(), wanted, atol=1e-12)


def test_death_overs_rewards_choosing_the_delivery(device):
    table = death_overs.table()
    best = planning.solve(table)
    constant = [planning.evaluate(table, np.full(table.states, a)) for a in range(4)]
    assert best.expected_return >= max(each.expected_return for each in constant) + 0.03
    assert (planning.visits(table, best.policy) @ best.policy > 0.5).all()  # each has its use
    envs = pyacrl.make_vec("DeathOvers-v0", 30_000, device=device)
    assert_near(first_returns(envs, best.policy.argmax(1)), best.expected_return)


@pytest.mark.parametrize("seed", range(2))
def test_ppo_bowls_nearly_as_well_as_possible_and_knows_its_chances(seed):
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "death_overs.py")
    exact, error = example["judge"](example["train"](seed))
    assert exact.expected_return > planning.solve(death_overs.table()).expected_return - 0.01
    assert error < 0.02
