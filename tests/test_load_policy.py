"""`load_policy` against the agent that was saved."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from oracle import NoiseEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from test_learn_out import Own

import pyacrl
from pyacrl.checkpoint import container

SMALL = {"n_steps": 8, "seed": 0, "learning_rate": 0.05}
VECTOR, GOAL = Box(-3, 9, (3,)), Dict(goal=Discrete(3, start=2), state=Box(0, 5, (2, 2)))
CASES = {
    "plain": (VECTOR, Discrete(4, start=-1), {}),
    "stretched": (VECTOR, Box(10, 500, (2,)), {"normalize": True, "layer_norm": True}),
    "indices": (Discrete(5, start=3), MultiDiscrete([2, 3]), {"activation": "elu"}),
    "nested": (Tuple([GOAL, MultiBinary(2)]), MultiBinary(3), {"normalize_observations": True}),
    "lstm": (VECTOR, Box(-1, 1, (2,)), {"recurrent": "lstm", "recurrent_layers": 2}),
    "mingru": (GOAL, Discrete(3), {"recurrent": "mingru", "critic_only": ("state",)}),
    "pixels": (Box(0, 255, (6, 6, 1), np.uint8), Discrete(3), {"normalize_rewards": True}),
}


def trained(case, path):
    observed, acted, settings = CASES[case]
    is_masked = not isinstance(acted, Box) and case != "plain"
    agent = pyacrl.A2C(lambda: NoiseEnv(observed, acted, is_masked), **SMALL, **settings).learn(32)
    agent.save(path)
    return agent


def copies(policy):
    return copy.copy(policy), copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))


@pytest.mark.parametrize("case", CASES)
def test_it_and_its_copies_act_as_the_agent_does(case, tmp_path):
    agent = trained(case, tmp_path / "a")
    policies = [pyacrl.load_policy(tmp_path / "a"), pyacrl.load_policy(agent)]
    assert policies[0].engine == agent.engine and policies[0].action_space == CASES[case][1]
    space, random, state = batch_space(CASES[case][0], 5), np.random.default_rng(0), None
    space.seed(0)
    for step in range(5):
        if step == 2:  # in mid-episode
            policies += copies(policies[0])
        observations, options = space.sample(), {"episode_start": random.random(5) < 0.2}
        value = agent.value(observations, **options)
        for policy in policies:
            np.testing.assert_array_equal(policy.value(observations, **options), value)
        if agent.buffer.is_masked:
            options["action_masks"] = agent.buffer.action_masks[step : step + 1, 0].repeat(5, 0)
        wanted = agent.predict(observations, **options)
        found, state = policies[0].predict_with_state(observations, state, **options)
        for each in (found, *(policy.predict(observations, **options) for policy in policies)):
            np.testing.assert_array_equal(each, wanted, strict=True)


def test_a_snapshot_stays_as_it_was_and_lends_its_statistics(tmp_path):
    agent, observations = trained("stretched", tmp_path / "a"), np.eye(3)
    policy, before, features = (
        pyacrl.load_policy(agent),
        agent.predict(observations),
        agent.normalizer(observations),
    )
    policy.normalizer.fit(observations)
    assert not np.array_equal(agent.learn(32).predict(observations), before)
    np.testing.assert_array_equal(policy.predict(observations), before)
    np.testing.assert_array_equal(
        agent.normalizer.copy_from(policy.normalizer)(observations), features
    )


@pytest.mark.parametrize("case", ["stretched", "lstm", "own"])
def test_many_threads_get_what_one_would(case, tmp_path):
    def episode(seed):
        observations = np.random.default_rng(seed).normal(size=(6, 1 + 100 * (seed % 3), width))
        return [policy.predict(x, episode_start=not i).tolist() for i, x in enumerate(observations)]

    is_own = case == "own"
    agent = pyacrl.A2C("CartPole-v1", policy=Own()) if is_own else trained(case, tmp_path / "a")
    policy, width = pyacrl.load_policy(agent), 3 + is_own
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(episode, range(12))] == [*map(episode, range(12))]


def sample(policy):
    return policy.predict(np.zeros((40, 4)), deterministic=False).tolist()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_copies_sample_alike_only_with_a_seed():
    agent = pyacrl.PPO("CartPole-v1")
    seeded, free = pyacrl.load_policy(agent, seed=1), pyacrl.load_policy(agent)
    assert sample(seeded) == sample(pyacrl.load_policy(agent, seed=1))
    assert len({str(sample(each)) for each in (*copies(seeded), seeded)}) == 1
    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: there.send(sample(free)))
    child.start(), child.join()
    assert len({str(x) for x in (here.recv(), *map(sample, (*copies(free), free)))}) == 5


@pytest.mark.parametrize("role", ["policy", "encoder"])
def test_a_module_of_ones_own_is_asked_for_and_left_as_it_was(role, tmp_path):
    def make():
        return {role: Own() if role == "policy" else torch.nn.Linear(4, 6)}

    agent, given = pyacrl.A2C("CartPole-v1", **SMALL, **make()).learn(16), make()
    agent.save(tmp_path / "a")
    with pytest.raises(TypeError, match=f"{role}="):
        pyacrl.load_policy(tmp_path / "a")
    before = copy.deepcopy(given[role].state_dict())
    policy, observations = pyacrl.load_policy(tmp_path / "a", **given), torch.eye(4)
    for each in (policy, pyacrl.load_policy(agent), *copies(policy)):
        assert each.value(observations).equal(agent.value(observations))
    torch.testing.assert_close(given[role].state_dict(), before)
    assert all(each.requires_grad for each in given[role].parameters())


def test_a_tables_masks_are_known_and_other_masks_are_asked_for(tmp_path):
    agent = pyacrl.REINFORCE("Taxi-v4", seed=0)
    policy = pickle.loads(pickle.dumps(pyacrl.load_policy(agent)))
    np.testing.assert_array_equal(policy.predict(np.arange(500)), agent.predict(np.arange(500)))
    with pytest.raises(TypeError, match="no critic"):
        policy.value(0)
    with pytest.raises(ValueError, match="needs action_masks="):
        pyacrl.load_policy(trained("indices", tmp_path / "a")).predict(3)


def test_run_folders_and_the_first_format_open(tmp_path):
    agent = pyacrl.A2C("CartPole-v1", **SMALL)
    agent.learn(16, out=tmp_path, eval_every=16, eval_episodes=1).learn(16, out=tmp_path)
    assert [pyacrl.load_policy(tmp_path, best=x).num_timesteps for x in (False, True)] == [32, 16]
    with pytest.raises(ValueError, match="run folder"):
        pyacrl.load_policy(tmp_path / "best.safetensors", best=True)
    old = Path(__file__).parent / "checkpoints/format-1.safetensors"
    observation = (policy := pyacrl.load_policy(old)).observation_space.sample()
    assert policy.value(observation) == pyacrl.load(old).value(observation)


def noise(space=VECTOR):
    return NoiseEnv(space, Box(-1, 1, (2,)))


def normalized():
    return wrappers.ClipAction(wrappers.NormalizeObservation(noise(), epsilon=0.3))


@pytest.mark.parametrize("kind", ["sync", "async", "vector", "sb3"])
def test_raw_observations_get_what_the_wrapper_did(kind, tmp_path):
    raw = np.random.default_rng(0).normal(3, 5, (7, 3)).astype("f4")
    if kind == "sb3":
        space = Dict(a=VECTOR, b=VECTOR)
        inner = DummyVecEnv([lambda: noise(space)] * 2)
        wrapper = VecNormalize(inner, clip_obs=1.0, epsilon=0.3, norm_obs_keys=["b"])
        agent, raw = pyacrl.A2C(VecMonitor(wrapper), **SMALL).learn(32), {"a": raw, "b": raw}
        seen = wrapper.normalize_obs(raw)
    elif kind == "vector":
        wrapper = wrappers.vector.NormalizeObservation(gymnasium.vector.SyncVectorEnv([noise]), 0.3)
        agent = pyacrl.A2C(wrappers.vector.NormalizeReward(wrapper), **SMALL).learn(32)
        wrapper.update_running_mean = False
        seen = wrapper.observations(raw)
    else:
        agent = pyacrl.A2C(normalized, num_envs=2, vectorization_mode=kind, **SMALL).learn(32)
        wrapper = normalized().env
        wrapper.obs_rms, wrapper.update_running_mean = agent.envs.get_attr("obs_rms")[0], False
        seen = wrapper.observation(raw)
    agent.save(tmp_path / "a")
    agent.close()
    policy, wanted = pyacrl.load_policy(tmp_path / "a"), agent.value(seen)
    for each in (policy, *copies(policy)):
        np.testing.assert_allclose(each.value(raw), wanted, atol=1e-6)
    np.testing.assert_allclose(policy.predict(raw), agent.predict(seen), atol=1e-6)
    np.testing.assert_array_equal(
        pyacrl.load_policy(agent, apply_wrapper=False).value(seen), wanted
    )


def test_it_does_not_guess_what_a_later_wrapper_does(tmp_path):
    def make():
        return wrappers.TransformObservation(normalized(), lambda x: x.clip(-0.5, 0.5), None)

    agent, raw = pyacrl.A2C(make, **SMALL).learn(32), np.float32([8, -2, 0])
    with pytest.raises(ValueError, match="TransformObservation comes after"):
        pyacrl.load_policy(agent)
    policy = pyacrl.load_policy(agent, apply_wrapper=True)
    assert policy.value(raw) == agent.value(policy.wrapper(raw))
    with pytest.raises(ValueError, match=r"must have shape \(3,\)"):
        policy.predict([1.0])

    state = pyacrl.A2C(normalized, **SMALL).state_dict()
    del state["normalizing_wrapper"]
    (tmp_path / "old").write_bytes(container.encode(state))
    with pytest.raises(ValueError, match="too old"):
        pyacrl.load_policy(tmp_path / "old")
