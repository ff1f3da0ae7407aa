"""PettingZoo games, whose players share one policy."""

import functools
from typing import ClassVar

import numpy as np
import pytest
import supersuit
import torch
from gymnasium.spaces import Box, Dict, Discrete
from mpe2 import simple_adversary_v3, simple_spread_v4
from oracle import flat_weights
from pettingzoo import ParallelEnv
from test_engines import assert_matches_reference

import pyacrl

# The steps of a game of five in which each acts. The last one is cut short, and one never comes.
STAYS = {"early": range(2), "whole": range(5), "late": range(2, 4), "never": range(0)}
SMALL = {"num_envs": 2, "n_steps": 10, "hidden": (8,), "seed": 0}


class Quiz(ParallelEnv):
    """Each player is paid `prize` for naming the number that it sees."""

    metadata: ClassVar = {"name": "quiz"}
    possible_agents: ClassVar = [*STAYS]
    state_space = Box(0, 5, (1,))

    def __init__(self, masks=None, asks_once=False):
        self.masks, self.asks_once, self.prize = masks, asks_once, 1.0

    def observation_space(self, name):
        seen = Box(0, 9, (2,))
        return Dict(observation=seen, action_mask=Box(0, 1, (3,))) if self.masks == "key" else seen

    def action_space(self, name):
        return Discrete(3, start=1)

    def state(self):
        return np.float32([self.time])

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed) if seed is not None else self.random
        self.time, self.asked, self.earned = 0, {}, dict.fromkeys(STAYS, 0)
        return self._ask([])

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        assert not self.masks or all(x != self.asked[k] % 3 + 1 for k, x in actions.items())
        rewards = {name: self.prize * (x == self.asked[name]) for name, x in actions.items()}
        self.time += 1
        observations, infos = self._ask(actions)
        has_left = {name: name not in self.agents for name in observations}
        for name, reward in rewards.items():
            self.earned[name] += reward
            infos[name]["earned"] = self.earned[name]
        terminated = {name: left and name != "late" for name, left in has_left.items()}
        truncated = {name: left and name == "late" for name, left in has_left.items()}
        return observations, dict.fromkeys(observations, 99) | rewards, terminated, truncated, infos

    def _ask(self, leaving):
        self.agents = [name for name, steps in STAYS.items() if self.time in steps]
        observations, infos = {}, {}
        for name in dict.fromkeys([*self.agents, *leaving]):
            is_new = not (self.asks_once and name in self.asked)
            if is_new:
                self.asked[name] = int(self.random.integers(1, 4))
            seen, mask = np.float32([self.asked[name] * is_new, self.time]), np.ones(3, np.float32)
            mask[self.asked[name] % 3] = 0
            is_key = self.masks == "key"
            observations[name] = {"observation": seen, "action_mask": mask} if is_key else seen
            infos[name] = {"action_mask": mask} if self.masks == "info" else {}
        return observations, infos


def test_absent_players_enter_no_loss_and_no_statistic(device):
    agent = pyacrl.PPO(Quiz, normalize=True, batch_size=9, n_epochs=1, device=device, **SMALL)
    first = agent.learn(1).metrics
    stored = {k: torch.as_tensor(x).cpu().numpy() for k, x in agent.buffer.experience().items()}
    present = np.tile([[t in stay for stay in STAYS.values()] for t in range(5)], (2, 2))
    np.testing.assert_array_equal(stored["valid"], present)
    assert first.steps == present.sum() == 36 and agent.config.num_envs == 2
    assert np.argwhere(stored["truncated"]).tolist() == [[3, 2], [3, 6], [8, 2], [8, 6]]
    assert np.argwhere(stored["terminated"][:5, :4]).tolist() == [[1, 0], [4, 1]]
    seen = stored["observations"][present]
    np.testing.assert_array_equal(
        stored["rewards"][present], stored["actions"][present] + 1 == seen[:, 0]
    )
    np.testing.assert_allclose(
        torch.as_tensor(agent.buffer.observation_mean).cpu(), seen.mean(0), 1e-6
    )
    assert first.episode_length == 3
    assert first.episode_return == pytest.approx(stored["rewards"].sum() / 12)
    assert first.info["earned"] == pytest.approx(first.episode_return)
    assert_matches_reference(pyacrl.PPO(Quiz, batch_size=9, n_epochs=1, device=device, **SMALL), 2)


def test_a_player_who_is_cut_short_is_valued_on_what_it_saw_last():
    agent = pyacrl.A2C(Quiz, learning_rate=0, **SMALL).learn(1)
    values = agent.value(np.float32([[asked, 4] for asked in (1, 2, 3)]))
    for found in agent.buffer.final_values[agent.buffer.truncated]:
        assert np.isclose(values, found).sum() == 1


@pytest.mark.parametrize(
    ("keywords", "settings"),
    [
        ({}, {"critic_only": ("state",)}),
        ({"masks": "info"}, {}),
        ({"masks": "key"}, {"critic_only": ("state",)}),
        ({"asks_once": True}, {"recurrent": "gru", "recurrent_size": 16}),
    ],
)
def test_the_known_best_is_learnt(keywords, settings):
    """Its three players can earn 2, 5 and 2."""
    settings |= {"num_envs": 8, "n_steps": 20, "learning_rate": 2e-3, "gamma": 0.5, "seed": 0}
    settings |= {"learning_rate_schedule": "linear", "total_steps": 8000}
    agent = pyacrl.PPO(Quiz, env_kwargs=keywords, normalize=True, **settings).learn()
    result = agent.evaluate(7)
    assert agent.engine == "fused" and result.info["earned"] == pytest.approx(3)
    assert result.returns.tolist() == [3] * 7 and result.lengths.tolist() == [5] * 7
    observations, infos = (game := Quiz(**keywords)).reset(seed=0)
    seen = observations["whole"]
    mask = (seen if isinstance(seen, dict) else infos["whole"]).get("action_mask")
    assert agent.predict(seen, action_masks=mask, episode_start=True) == game.asked["whole"]


def test_the_critic_sees_the_state_and_a_checkpoint_keeps_that(tmp_path):
    agent = pyacrl.A2C(Quiz, critic_only=("state",), **SMALL).learn(1)
    np.testing.assert_array_equal(agent.buffer.observations[:, 1, 2], [*range(5)] * 2)
    assert agent.policy.actor[0].in_features == 2 and agent.policy.critic[0].in_features == 3
    agent.save(tmp_path / "agent")
    loaded = pyacrl.load(tmp_path / "agent", Quiz)
    np.testing.assert_array_equal(loaded.evaluate(9, Quiz()).returns, agent.evaluate(9).returns)
    assert pyacrl.load_policy(tmp_path / "agent").predict([1, 0]) == agent.predict([1, 0])


def test_workers_play_the_same_games_and_take_changes():
    def train(mode):
        settings = SMALL | {"num_envs": 3, "recurrent": "lstm", "critic_only": ("state",)}
        agent = pyacrl.A2C(functools.partial(Quiz, "info"), vectorization_mode=mode, **settings)
        agent.learn(200).envs.set_attr("prize", 7.0)
        result = agent.learn(50).evaluate(5)
        assert agent.envs.get_attr("prize") == (7.0,) * 3
        agent.close()
        return flat_weights(agent.policy), result.returns

    weights, returns = train("sync")
    assert returns.any() and not (np.round(3 * returns) % 7).any()
    other_weights, other_returns = train("async")
    assert torch.equal(weights, other_weights) and (returns == other_returns).all()


def test_evaluation_gives_the_mean_return_of_pettingzoos_own_loop():
    agent = pyacrl.PPO.from_preset(simple_spread_v4.parallel_env, total_steps=200, seed=0)
    assert agent.config.gamma == 0.92  # for its 25 cycles
    game, expected = simple_spread_v4.parallel_env(), np.zeros(2)
    for episode in range(2):
        observations = game.reset(seed=5 + episode)[0]
        while game.agents:
            actions = {name: agent.predict(observations[name]) for name in game.agents}
            observations, rewards, *_ = game.step(actions)
            expected[episode] += np.mean([*rewards.values()])
    np.testing.assert_allclose(agent.evaluate(2, seed=5).returns, expected, 1e-6)


def test_the_command_line_trains_scores_and_films_a_game(run):
    env = "mpe2.simple_spread_v4:parallel_env"
    code, _, errors = run(f"train {env} --total-steps 600 --critic-only state --out run")
    assert code == 0, errors
    for command in ("eval run --episodes 2", "record run --episodes 1 --out film.gif"):
        code, _, errors = run(f"{command} --env {env}")
        assert code == 0, errors


def test_supersuits_vector_env_is_the_same_run():
    def make():
        return simple_spread_v4.parallel_env(max_cycles=4)

    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(make()), 2)
    envs.single_observation_space = envs.observation_space  # as CleanRL's script has it
    envs.single_action_space, envs.is_vector_env = envs.action_space, True
    ours = pyacrl.A2C(make, **SMALL).learn(120)
    theirs = pyacrl.A2C(envs, **SMALL | {"num_envs": 6}).learn(120)
    assert torch.equal(flat_weights(ours.policy), flat_weights(theirs.policy))
    assert theirs.metrics.episode_return == pytest.approx(ours.metrics.episode_return)


class Stateless(Quiz):
    state_space = None


ONLY = Quiz()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "words"),
    [
        (
            "PPO",
            simple_adversary_v3.parallel_env,
            {},
            "'adversary_0' has the obs.*pad_observations",
        ),
        ("PPO", simple_spread_v4.env, {}, r"turn-based.*parallel_env\(\)"),
        ("PPO", simple_spread_v4.env(), {}, "turn-based"),
        ("PPO", Stateless, {"critic_only": ("state",)}, "quiz has no state_space"),
        ("PPO", lambda: ONLY, {"num_envs": 2}, "a new env on each call"),
        ("PPO", Quiz, {"vectorization_mode": "jit"}, "several players"),
        ("TRPO", Quiz, {}, "only PPO and A2C"),
        ("A3C", Quiz, {}, "only PPO and A2C"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(algorithm, env, settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        getattr(pyacrl, algorithm)(env, **settings)
