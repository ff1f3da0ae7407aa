"""Checkpoints under kills, a full disk, damage and age."""

import errno
import json
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors

import pyacrl
from pyacrl.checkpoint import container

FIXTURES = Path(__file__).parent / "checkpoints"


@pytest.fixture
def agent():
    return pyacrl.A2C("CartPole-v1", num_envs=2, threads=1, seed=0, device="cpu").learn(10)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_hundred_kills_leave_a_checkpoint_that_loads(agent, tmp_path):
    path, forking = tmp_path / "agent", multiprocessing.get_context("fork")
    agent.save(path)

    def save_for_ever(started):
        while True:
            agent.learn(10).save(path)
            started.send(None)

    for delay in np.random.default_rng(0).uniform(0, 0.005, 100):
        ours, theirs = forking.Pipe(duplex=False)
        child = forking.Process(target=save_for_ever, args=(theirs,))
        child.start()
        theirs.close()
        ours.recv()
        time.sleep(delay)
        child.kill()
        child.join()
        assert pyacrl.load(path).num_timesteps >= 20


def test_a_full_disk_keeps_the_last_checkpoint_and_leaves_nothing_else(agent, tmp_path):
    agent.save(path := tmp_path / "agent")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            agent.learn(10).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert pyacrl.load(path).num_timesteps == 10 and list(tmp_path.iterdir()) == [path]


def test_any_cut_or_flipped_bit_is_found(agent, tmp_path):
    agent.save(path := tmp_path / "agent")
    whole, random = path.read_bytes(), np.random.default_rng(0)
    places = [*range(40), *random.integers(10_000, size=200), *random.integers(len(whole), size=50)]
    for place in [*places, len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << random.integers(8)
        for damaged in (whole[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="cut or corrupt"):
                pyacrl.load(path)


def test_other_programs_can_read_the_file(agent, tmp_path):
    agent.save(path := tmp_path / "agent")
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["pyacrl"])
        assert file.get_tensor("policy/actor.0.weight").equal(agent.policy.actor[0].weight)
    assert (description["format"], description["algorithm"]) == (container.FORMAT, "a2c")


def test_the_checkpoint_of_format_1_still_loads(engine):
    """The file is never written again. It is read here by the documented format, without pyacrl."""
    with safetensors.safe_open(FIXTURES / "format-1.safetensors", "np") as file:
        assert json.loads(file.metadata()["pyacrl"])["format"] == 1
        saved = file.get_tensors()
    agent = pyacrl.load(FIXTURES / "format-1.safetensors", engine=engine, device="cpu")

    def network(name):
        mean = saved["statistics/observation_moments"][1:4]
        x = (observations - mean) * saved["statistics/observation_scale"]
        x = np.tanh(x @ saved[f"policy/{name}.0.weight"].T + saved[f"policy/{name}.0.bias"])
        return x @ saved[f"policy/{name}.2.weight"].T + saved[f"policy/{name}.2.bias"]

    observations = saved["episodes/rollout/observations"]
    np.testing.assert_allclose(agent.predict(observations), network("actor"), atol=1e-5)
    values = network("critic")[:, 0] / saved["statistics/reward_scale"]
    np.testing.assert_allclose(agent.value(observations), values, rtol=1e-4)
    moment = saved["optimizer/second_moment/log_std"]
    assert agent.optimizer.state_dict()["second_moment/log_std"].tolist() == moment.tolist()

    assert (agent.num_timesteps, agent.metrics.episodes) == (512, 2)
    agent.learn(1)
    np.testing.assert_array_equal(agent.buffer.observations[0], observations)
    assert agent.metrics.learning_rate == pytest.approx(0.005) and agent.optimizer.steps[0] == 90
    assert agent.learn().metrics.episode_length == 200
