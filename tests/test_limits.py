"""What is too large, or cannot be used, is refused at once and by name."""

import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Dict, Discrete, Text
from oracle import NoiseEnv
from scripted import CountingEnv

import pyacrl
from pyacrl import machine


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("PPO", {"num_envs": 10**7, "n_steps": 1}, "at most 100,000"),
        ("PPO", {"num_envs": 5000, "vectorization_mode": "async"}, "at most 1,024"),
        ("A3C", {"num_envs": 5000, "num_workers": 100}, "at most 100,000"),
        ("PPO", {"num_envs": 10**5, "n_steps": 10**6}, "GiB"),
    ],
)
def test_too_many_envs_are_refused_before_one_is_made(name, settings, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        getattr(pyacrl, name)(lambda: pytest.fail("an env was made"), **settings)


def test_envs_that_would_fill_the_memory_are_refused_after_a_few(monkeypatch):
    made = []
    monkeypatch.setattr(machine, "resident_memory", lambda: len(made) * 2**30, raising=False)
    with pytest.raises(MemoryError, match="a batch of 50,000 envs"):
        pyacrl.A2C(lambda: made.append(0) or CountingEnv(), num_envs=50_000)
    assert len(made) < 50


@pytest.mark.parametrize("start", [b"", b"\xff" * 8, b"PK\x03\x04", "safetensors"])
def test_a_large_file_that_is_no_checkpoint_is_not_read(start, tmp_path):
    with (path := tmp_path / "large").open("wb") as file:
        file.write(safetensors.numpy.save({"a": np.ones(1)}) if start == "safetensors" else start)
        file.truncate(2**29)
    load = pyacrl.load
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="not a pyacrl checkpoint"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "settings"), [("TRPO", {}), ("NPG", {}), ("A2C", {"engine": "torch"})]
)
def test_autograd_on_a_whole_rollout_counts_against_the_memory(name, settings, monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: 500 * 2**20)
    shape = {"num_envs": 300, "n_steps": 1000, "device": "cpu"}
    with pytest.raises(MemoryError, match="an update on 300,000 samples"):
        getattr(pyacrl, name)("CartPole-v1", **shape, **settings)
    assert pyacrl.A2C("CartPole-v1", **shape).engine == "fused"


def test_long_sequences_count_against_the_memory(monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: 500 * 2**20)
    shape = {"num_envs": 16, "n_steps": 10_000, "batch_size": 160_000, "recurrent": "lstm"}
    with pytest.raises(MemoryError, match="sequences of 10,000 steps"):
        pyacrl.PPO("CartPole-v1", sequence_length=10_000, device="cpu", threads=1, **shape)
    assert pyacrl.PPO("CartPole-v1", device="cpu", threads=1, **shape).engine == "fused"


def test_a_part_of_an_observation_that_cannot_be_used_is_named():
    space = Dict(image=Box(0, 1, (2,)), mission=Text(9))
    with pytest.raises(TypeError, match=r"Text.*\['mission'\].*FilterObservation"):
        pyacrl.PPO(lambda: NoiseEnv(space, Discrete(2)))
