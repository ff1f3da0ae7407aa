"""Every count is started just short of 2**31 or 2**32, and carried past it."""

import csv

import gymnasium
import numpy as np
import pytest
import torch
from oracle import ReferenceLearner, flat_weights, relative_error

import pyacrl
from pyacrl.config import CONFIGS

pytestmark = pytest.mark.parametrize("limit", [2**31, 2**32])
SMALL = {"n_steps": 8, "hidden": (4,), "seed": 0, "threads": 1}


def short_episodes(device="cpu"):
    return pyacrl.make_vec("Pendulum-v1", 2, max_episode_steps=4, device=device)


def counts(agent):
    arrays = agent.buffer.normalizer.arrays
    native = agent.optimizer.steps, arrays["observation_moments"], arrays["return_moments"]
    return [agent.num_timesteps, agent._progress.episodes, *(float(x[0]) for x in native)]


def start_counts_at(agent, count):
    agent._progress.steps = agent._progress.episodes = count
    agent.optimizer.steps[0] = count
    for name in ("observation_moments", "return_moments"):
        if name in agent.buffer.normalizer.arrays:
            agent.buffer.normalizer.arrays[name][0] = count


@pytest.mark.parametrize("name", CONFIGS)
def test_counts_rise_as_they_do_from_zero_and_survive_a_checkpoint(
    name, engine, device, limit, tmp_path
):
    device = "cpu" if name == "a3c" else device

    def make():
        trainer, envs = getattr(pyacrl, name.upper()), short_episodes(device)
        return trainer(envs, **SMALL, normalize=True, engine=engine, device=device)

    young, old, start = make().learn(64), make(), limit - 1
    start_counts_at(old, start)
    old.learn(32).save(tmp_path / "agent")
    assert counts(old) == [start + count / 2 for count in counts(young)]
    resumed = pyacrl.load(tmp_path / "agent")
    assert counts(resumed) == counts(old) and resumed.metrics.steps == start + 32
    assert counts(resumed.learn(32)) == [start + count for count in counts(young)]
    assert resumed.metrics[:2] == (start + 64, start + 16) and resumed.metrics.episode_length == 4
    assert f"steps {start + 64:,} " in str(resumed.metrics)
    if name != "a3c":
        assert torch.equal(flat_weights(resumed.policy), flat_weights(old.learn(32).policy))


def test_adam_and_the_schedules_follow_the_true_count(engine, device, limit):
    schedules = {"learning_rate_schedule": "linear", "clip_range_schedule": "linear"}
    settings = SMALL | schedules | {"learning_rate": 0.01, "n_epochs": 4, "total_steps": 4 * limit}
    agent = pyacrl.PPO(short_episodes(device), **settings, engine=engine, device=device)
    start_counts_at(agent, limit - 2)
    reference = ReferenceLearner(agent)
    for weights in reference.policy.parameters():
        moments = {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
        reference.optimizer.state[weights] = moments | {"step": torch.tensor(limit - 2.0).double()}
    for done in (limit - 2, limit + 14):
        before, left = flat_weights(agent.policy), 1 - done / (4 * limit)
        agent.learn(1)
        assert agent.metrics.learning_rate == pytest.approx(0.01 * left, rel=1e-12)
        reference.update([*agent.minibatches()] * 4, 0.01 * left, 0.2 * left)
        changes = (flat_weights(each.policy) - before for each in (agent, reference))
        assert relative_error(*changes) < 1e-3


def test_a_rollout_has_its_true_share_of_the_running_statistics(device, limit):
    agent = pyacrl.A2C(short_episodes(device), **SMALL, normalize=True, device=device)
    start_counts_at(agent, limit - 1)
    seen = torch.as_tensor(agent.learn(1).buffer.observations).cpu().double().reshape(16, 3)
    mean = seen.sum(0) / (limit + 15)  # the earlier ones have mean 0 and variance 1
    variance = (limit - 1 + seen.square().sum(0)) / (limit + 15) - mean**2
    assert relative_error(agent.buffer.observation_mean, mean) < 1e-9
    assert relative_error(agent.buffer.observation_variance - 1, variance - 1) < 1e-5


def test_an_endless_episode_is_not_cut_and_keeps_its_length(device, limit):
    envs = pyacrl.make_vec("Pendulum-v1", 1, max_episode_steps=-1, device=device)
    envs.reset(seed=0)
    envs.set_state(envs.get_state() | {"elapsed": np.array([2**31 - 3])})
    for _ in range(6):
        assert not envs.step(np.zeros((1, 1)))[3].any()

    agent = pyacrl.A2C(short_episodes(device), **SMALL | {"n_steps": 2}, device=device).learn(1)
    agent.buffer.carries[:, 1] = limit - 1
    assert agent.learn(1).metrics.episode_length == limit + 1


def test_env_streams_equal_numpy_s_across_that_many_draws_and_seeds(limit):
    ours, theirs = pyacrl.make_vec("CartPole-v1", 2), gymnasium.make_vec("CartPole-v1", 2, "sync")
    assert np.array_equal(ours.reset(seed=limit - 1)[0], theirs.reset(seed=limit - 1)[0])
    for envs in (ours, theirs):
        streams = [np.random.Generator(np.random.PCG64(i).advance(limit - 2)) for i in range(2)]
        envs.set_attr("np_random", streams)
    for _ in range(2):
        assert np.array_equal(ours.reset()[0], theirs.reset()[0])


def test_action_noise_depends_on_every_bit_of_its_key(engine, limit):
    def actions(key):
        agent = pyacrl.A2C(short_episodes(), **SMALL, engine=engine)
        agent.buffer.key[0] = key
        return agent.learn(1).buffer.actions

    assert np.array_equal(actions(limit), actions(limit))
    assert not np.isin(actions(limit), actions(0)).any()


def test_a_run_folder_logs_and_resumes_past_it(run, tmp_path, limit):
    options = "--eval-episodes 0 --log-every 1 --num-envs 2 --n-steps 8 --threads 1"
    assert run(f"train CartPole-v1 --algo a2c --out run --total-steps 16 {options}")[0] == 0
    agent = pyacrl.load(tmp_path / "run")
    start_counts_at(agent, limit - 17)
    agent.save(tmp_path / "run/latest.safetensors")
    for total in (limit + 15, limit + 31):
        assert run(f"train --resume run --total-steps {total}")[0] == 0
    rows = list(csv.DictReader((tmp_path / "run/metrics.csv").read_text().splitlines()))
    assert [int(row["steps"]) for row in rows] == [16, limit - 1, limit + 15, limit + 31]
    assert int(rows[-1]["episodes"]) == pyacrl.load(tmp_path / "run").metrics.episodes >= limit - 17
