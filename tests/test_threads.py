"""One agent, used from several threads."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import flat_weights
from scripted import CountingEnv

import pyacrl
from pyacrl import A2C, PPO
from pyacrl.training import asynchronous

SMALL = {"n_steps": 16, "hidden": (32,), "seed": 0, "threads": 1}


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_threads_predict_as_each_would_alone(recurrent, device):
    agent = A2C("Pendulum-v1", recurrent=recurrent, device=device, **SMALL)
    runs = np.random.default_rng(0).normal(size=(4, 50, 2000, 3))

    def play(run):
        return [agent.predict(batch, episode_start=not t) for t, batch in enumerate(run)]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(play, runs)], [*map(play, runs)])


@pytest.mark.parametrize("mode", ["auto", "sync"])
def test_another_thread_may_evaluate_predict_and_save_during_learn(mode, engine, device, tmp_path):
    def make():
        settings = {"engine": engine, "device": device, "vectorization_mode": mode}
        return PPO("CartPole-v1", num_envs=8, n_epochs=2, normalize=True, **settings, **SMALL)

    agent, paths, is_over = make(), [], threading.Event()

    def meddle():
        try:
            while len(paths) < 4:
                agent.evaluate(2), agent.predict(np.ones(4))
                if agent.num_timesteps:
                    agent.save(path := tmp_path / str(len(paths)))
                    paths.append(path)
        finally:
            is_over.set()

    with ThreadPoolExecutor(1) as pool:
        meddling = pool.submit(meddle)
        agent.learn(10**9, lambda _: not is_over.is_set())
        meddling.result()
    alone = make()
    for each in [*map(pyacrl.load, paths), agent]:
        alone.learn(each.num_timesteps - alone.num_timesteps)
        assert torch.equal(flat_weights(each.policy), flat_weights(alone.policy))
        assert each.optimizer.steps[0] == alone.optimizer.steps[0]
        assert each.buffer.observation_mean.tolist() == alone.buffer.observation_mean.tolist()


class Sticks(CountingEnv):
    def __init__(self, stuck, freed):
        super().__init__()
        self.stuck, self.freed = stuck, freed

    def step(self, action):
        if len(self.actions) == 40 and not self.stuck.is_set():
            self.stuck.set()
            self.freed.wait(60)
        return super().step(action)


def test_a_stuck_env_keeps_no_other_thread_from_saving(tmp_path):
    stuck, freed = threading.Event(), threading.Event()
    agent = A2C(lambda: Sticks(stuck, freed), **SMALL)
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(agent.learn, 48)
        stuck.wait()
        agent.save(tmp_path / "agent")
        freed.set()
        learning.result()
    assert pyacrl.load(tmp_path / "agent", CountingEnv).num_timesteps == 32


def test_ctrl_c_ends_a3c_with_a_stuck_env_and_it_can_go_on(monkeypatch, tmp_path):
    monkeypatch.setattr(asynchronous, "_PATIENCE", 0.2, raising=False)
    stuck, freed = threading.Event(), threading.Event()
    agent = pyacrl.A3C(lambda: Sticks(stuck, freed), num_workers=2, **SMALL)

    def interrupt():
        stuck.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        agent.learn(10**9)
    (left,) = (each for each in threading.enumerate() if each.name.startswith("pyacrl"))
    agent.learn(64).save(tmp_path / "agent")
    before = flat_weights(agent.policy)
    freed.set()
    left.join()
    assert torch.equal(flat_weights(agent.policy), before)
    assert agent.num_timesteps == 16 * agent.optimizer.steps[0]
