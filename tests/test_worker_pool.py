"""Several envs a worker: the same results, how many workers there are, and what ends them."""

import functools
import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import SyncVectorEnv
from oracle import NoiseEnv, flat_weights
from scripted import CountingEnv

import pyacrl
from pyacrl import A2C, PPO, machine
from pyacrl.envs.hosted.workers import choice, processes, trial

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "device": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def four_cores_and_no_worker_left(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    yield
    gc.collect()
    assert not multiprocessing.active_children()


def workers():
    return len(multiprocessing.active_children())


def normalized():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def masked(is_masked=True):
    space = Dict(a=Box(0, 1, (2,), np.float64), b=Discrete(3))
    return NoiseEnv(space, MultiDiscrete([3, 2]), masked=is_masked)


def outcome(agent):
    agent.learn(120)
    found = flat_weights(agent.policy).tolist(), agent.metrics.episode_return
    return *found, agent.evaluate(1).returns.tolist()


@pytest.mark.parametrize("make", [normalized, masked])
@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_any_number_of_workers_gives_the_run_in_process(make, threads):
    agent = PPO(make, num_envs=5, vectorization_mode="async", threads=threads, **SMALL)
    assert workers() == threads
    assert outcome(agent) == outcome(PPO(make, num_envs=5, vectorization_mode="sync", **SMALL))


@pytest.mark.parametrize(
    "make", [functools.partial(masked, False), lambda: gymnasium.make("CartPole-v1")]
)
def test_the_envs_play_as_gymnasiums_own(make):
    agent = A2C(make, num_envs=5, vectorization_mode="async", threads=2, **SMALL)
    ours, theirs = agent.envs, SyncVectorEnv([make] * 5, autoreset_mode="SameStep")
    np.testing.assert_equal(ours.reset(seed=3), theirs.reset(seed=3))
    for _ in range(12):
        actions = np.ones(ours.action_space.shape, int)
        np.testing.assert_equal(
            *(unboxed(envs.step(actions)) for envs in (ours, theirs)),
        )
    mask = np.arange(5) == 3
    np.testing.assert_equal(*(envs.reset(options={"reset_mask": mask}) for envs in (ours, theirs)))
    ours.set_attr("tag", [*"abcde"])
    with pytest.raises(AttributeError, match="lacking"):
        ours.get_attr("lacking")
    assert ours.get_attr("tag") == (*"abcde",) and ours.np_random_seed == (3, 4, 5, 6, 7)


def unboxed(step):
    """NumPy cannot compare arrays of arrays."""
    *rows, info = step
    return rows, {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in info.items()}


def test_envs_in_one_worker_draw_distinct_global_numbers():
    def make():
        once = np.random.random()
        return wrappers.TransformReward(CountingEnv(), lambda _: once + np.random.random())

    def rewards():
        agent = A2C(make, num_envs=4, vectorization_mode="async", threads=2, **SMALL).learn(1)
        return agent.buffer.rewards.ravel().tolist()

    assert len(set(first := rewards())) == 32 and rewards() == first


class Slow(CountingEnv):
    def __init__(self, how="computes", render_mode=None):
        super().__init__()
        self.how, self.render_mode, self.home = how, render_mode, os.getpid()

    def step(self, action):
        if self.how == "fails in a fork" and multiprocessing.parent_process():
            raise RuntimeError("no device")
        if self.how == "draws":
            np.random.random()
        end = time.thread_time() + 3e-4
        while self.how != "sleeps" and time.thread_time() < end:
            pass
        time.sleep(2e-3) if self.how == "sleeps" else None
        observation, _, *rest = super().step(action)
        return observation.copy(), self.np_random.random() + action[0], *rest


def registered(monkeypatch, kind=Slow, **keywords):
    spec = gymnasium.envs.registration.EnvSpec(
        "Slow-v0", lambda: kind(**keywords), disable_env_checker=True
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


def test_envs_that_wait_or_exist_once_get_a_process_each():
    one = CountingEnv()
    for make in (lambda: Slow("sleeps"), lambda: one):
        agent = A2C(make, num_envs=3, vectorization_mode="async", threads=1, **SMALL)
        assert workers() == 3
        agent.close()


def test_one_wait_does_not_make_an_env_one_that_waits():
    class Loads(Slow):
        def step(self, action):
            time.sleep(0.02) if not self.actions else None
            return super().step(action)

    agent = A2C(Loads, num_envs=3, vectorization_mode="async", threads=1, **SMALL)
    assert len(agent.envs.processes) == 1


def test_a_slow_id_takes_workers_and_trains_as_without(monkeypatch):
    settings = SMALL | {"env": registered(monkeypatch), "num_envs": 8}
    agent, twin = PPO(**settings), PPO(vectorization_mode="sync", **settings)
    assert workers() == 4 and outcome(agent) == outcome(twin)
    assert agent.evaluate(3, deterministic=False).returns.tolist() == (
        twin.evaluate(3, deterministic=False).returns.tolist()
    )
    with pytest.raises(AttributeError, match="vectorization_mode='sync'"):
        _ = agent.envs.envs


@pytest.mark.parametrize(
    ("keywords", "settings"),
    [
        ({"how": "draws"}, {}),
        ({"how": "fails in a fork"}, {}),
        ({"render_mode": "human"}, {}),
        ({}, {"num_envs": 1}),
        ({}, {"threads": 1}),
        ({}, {"total_steps": 64}),
        ({}, {"num_workers": 2}),
        ({}, {"ranks": 4, "threads": 4}),
        ({}, {"daemon": True}),
    ],
)
def test_an_id_stays_in_process_where_workers_would_not_do(keywords, settings, monkeypatch):
    settings = SMALL | {"num_envs": 8} | settings
    monkeypatch.setattr(machine, "_LOCAL_RANKS", settings.pop("ranks", 1))
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", settings.pop("daemon", False))
    kind = pyacrl.A3C if "num_workers" in settings else A2C
    agent = kind(registered(monkeypatch, **keywords), **settings).learn(1)
    assert set(agent.envs.get_attr("home")) == {os.getpid()}


@pytest.mark.parametrize(("seconds", "count"), [(5e-6, 256), (25e-6, 2)])
def test_nor_do_quick_steps_take_workers(seconds, count, monkeypatch):
    monkeypatch.setattr(trial, "measure", lambda *_: trial.Cost(seconds, False))
    agent = A2C(registered(monkeypatch), num_envs=count, total_steps=10**9, **SMALL)
    assert len(agent.envs.envs) == count


def test_a_slow_function_is_told_once(caplog):
    choice._advise.cache_clear()
    with caplog.at_level(logging.WARNING, "pyacrl"):
        A2C(Slow, num_envs=4, vectorization_mode="sync", **SMALL).learn(200)
        assert not caplog.records
        for _ in range(2):
            agent = A2C(Slow, num_envs=4, **SMALL).learn(200)
    assert caplog.text.count("vectorization_mode='async'") == 1 and len(agent.envs.envs) == 4


class Breaks(CountingEnv):
    """At its next step, in the way that has been set."""

    how = None

    def step(self, action):
        how, self.how = self.how, None
        if how and self.armed.exists():
            self.armed.unlink()
            match how:
                case "raises":
                    raise OSError("jammed")
                case "exits":
                    os._exit(3)
                case "deadlocks":
                    threading.Event().wait()
                case "stops":
                    os.kill(os.getpid(), signal.SIGSTOP)
                case "sleeps":
                    time.sleep(1)
                case "waits for a thread":
                    (thread := threading.Thread(target=time.sleep, args=(1,))).start()
                    thread.join()
                case "waits for a process":
                    subprocess.run(["sleep", "1"], check=True)
        return super().step(action)


@pytest.fixture
def breaking(monkeypatch, tmp_path):
    def make(how):
        agent = A2C(Breaks, num_envs=4, vectorization_mode="async", threads=2, **SMALL).learn(1)
        (armed := tmp_path / "armed").touch()
        agent.envs.set_attr("armed", armed)
        agent.envs.set_attr("how", [None, None, None, how])
        monkeypatch.setattr(processes, "_LOOK", 0.002)
        monkeypatch.setattr(processes, "_SILENCE", 0.5)
        return agent

    return make


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "env 3 raised OSError: jammed"),
        ("exits", "envs 2 to 3 died: exit code 3"),
        ("deadlocks", "envs 2 to 3 is stuck: it waits for a lock"),
        ("stops", "envs 2 to 3 is stuck: it was stopped"),
    ],
)
def test_a_worker_that_cannot_go_on_is_named_and_replaced(how, message, breaking):
    agent = breaking(how)
    with pytest.raises(RuntimeError, match=message):
        agent.learn(1)
    assert not workers()
    assert agent.envs.get_attr("how") == (None, None, None, how)
    assert agent.learn(1).buffer.rewards[:3, 3].tolist() == [1, 2, 3]


@pytest.mark.parametrize("how", ["sleeps", "waits for a thread", "waits for a process"])
def test_a_slow_env_is_waited_for_with_a_word(how, breaking, caplog):
    assert breaking(how).learn(1).num_timesteps == 64
    assert "Ctrl-C ends the workers" in caplog.text


def test_a_worker_weighs_the_whole_batch(monkeypatch):
    made = []
    monkeypatch.setattr(machine, "resident_memory", lambda: len(made) * 2**30)
    monkeypatch.setattr(machine, "host_memory", lambda: 100 * 2**30)
    monkeypatch.setattr(trial, "measure", lambda *_: trial.Cost(1e-3, False))
    with pytest.raises(MemoryError, match="a batch of 160 envs"):
        A2C(lambda: made.append(0) or CountingEnv(), num_envs=160, vectorization_mode="async")


@pytest.mark.parametrize("wrap", [lambda envs: envs, gymnasium.vector.VectorWrapper])
def test_another_agent_may_take_the_envs(wrap):
    def make():
        return wrappers.NormalizeReward(CountingEnv())

    agent = A2C(make, num_envs=2, vectorization_mode="async", threads=1, **SMALL).learn(1)
    assert A2C(wrap(agent.envs), **SMALL).learn(1).metrics.episode_return == pytest.approx(6)
    assert agent.learn(1).buffer.observations[0].tolist() == [[0], [0]]
    agent.close()


def test_workers_close_their_envs_when_the_agent_is_dropped(tmp_path):
    class Marks(CountingEnv):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    agent = A2C(Marks, num_envs=2, vectorization_mode="async", **SMALL).learn(1)
    pids = {str(process.pid) for process in agent.envs.processes}
    del agent
    assert not workers() and {path.name for path in tmp_path.iterdir()} == pids


ORPHANS = """
import os, time, gymnasium, pyacrl
def make():
    def hang(reward):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(100)
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), hang)
pyacrl.A2C(make, num_envs=2, threads=2, vectorization_mode="async").learn()
"""


@pytest.mark.timeout(60)
def test_nothing_outlives_a_killed_parent():
    settings = os.environ | {"PYTHONPATH": os.path.dirname(pyacrl.__path__[0])}
    command = [sys.executable, "-c", ORPHANS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=settings) as parent:
        maps = Path(f"/proc/{int(parent.stdout.readline())}/maps").read_text().splitlines()
        parent.kill()
        parent.stdout.read()  # until the last worker has gone
    shared = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared and all(line.endswith("(deleted)") for line in shared)
