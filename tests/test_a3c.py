"""A3C's workers: what they share, that they never wait for each other, and how they stop."""

import copy
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from oracle import ReferenceLearner, flat_weights, relative_error

import pyacrl


class Watched(gymnasium.Wrapper):
    def __init__(self, on_step):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.on_step = on_step

    def step(self, action):
        self.on_step(self)
        return super().step(action)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [each for each in threading.enumerate() if each.name.startswith("pyacrl")]


def test_two_workers_of_five_updates_take_ten_shared_steps(engine):
    """The barrier lets neither worker step its env unless the other is doing so too."""
    barrier, seen = threading.Barrier(2, timeout=30), set()

    def meet(env):
        seen.add((id(env), threading.get_ident(), torch.get_num_threads()))
        barrier.wait()

    threads = torch.get_num_threads()
    agent = pyacrl.A3C(lambda: Watched(meet), num_workers=2, seed=0, engine=engine).learn(50)
    assert agent.optimizer.steps[0] == 10 and agent.num_timesteps == 50
    envs, idents, counts = map(set, zip(*seen, strict=True))
    assert len(envs) == len(idents) == len(seen) == 2 and counts == {1}
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("normalize", [False, True])
def test_no_step_is_lost_among_racing_workers(normalize):
    agent = pyacrl.A3C("CartPole-v1", num_workers=8, hidden=(4,), normalize=normalize, seed=0)
    heard = []
    agent.learn(10_000, lambda metrics: heard.append((metrics.steps, threading.get_ident())))
    assert agent.learn(5_000).optimizer.steps[0] == 3_000
    assert heard == [(steps, threading.get_ident()) for steps in range(5, 10_001, 5)]
    if normalize:
        for name in ("observation_moments", "return_moments"):
            assert agent.buffer.normalizer.arrays[name][0] == 15_000


@pytest.mark.parametrize("optimizer", ["rmsprop", "adam"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_workers_in_turn_act_as_one_optimiser(env, optimizer, engine):
    agent = pyacrl.A3C(
        env, num_workers=2, num_envs=3, optimizer=optimizer, ent_coef=0.1, seed=0, engine=engine
    ).learn(0)
    reference, start = ReferenceLearner(agent), flat_weights(agent.policy)
    for worker in 3 * agent.trainer.workers:
        agent.trainer._thread.worker = worker
        worker.iterate(0, lambda _: None)
        del agent.trainer._thread.worker
        reference.update(worker.learner.buffer.minibatches(encode=True), 7e-4, np.inf)
        assert relative_error(worker.learner.optimizer.gradient, reference.gradient) < 3e-4
    moved = flat_weights(agent.policy) - start
    assert relative_error(moved, flat_weights(reference.policy) - start) < 1e-3
    first, second = (worker.learner.buffer.observations for worker in agent.trainer.workers)
    assert not np.array_equal(first, second)


def test_a_worker_that_raises_stops_the_rest_and_the_agent_can_go_on(engine):
    faults = [KeyError("boom")]

    def fail_once(_):
        if faults and agent.num_timesteps > 20:
            raise faults.pop()

    agent = pyacrl.A3C(lambda: Watched(fail_once), num_workers=3, seed=0, engine=engine)
    with pytest.raises(KeyError, match="boom"):
        agent.learn(10**9)
    assert agent.learn(50).num_timesteps == 5 * agent.optimizer.steps[0]


def test_ctrl_c_stops_every_worker():
    once = [signal.SIGINT]

    def interrupt(_):
        if once and agent.num_timesteps > 20:
            signal.pthread_kill(threading.main_thread().ident, once.pop())

    agent = pyacrl.A3C(lambda: Watched(interrupt), num_workers=2, seed=0)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(10**9)
    assert agent.learn(10).metrics.updates == 1


def test_a_callback_may_evaluate_and_stop_the_run():
    agent, calls = pyacrl.A3C("CartPole-v1", seed=0), []

    def callback(metrics):
        calls.append(agent.evaluate(2).mean)
        return len(calls) < 3

    agent.learn(10**9, callback)
    assert len(calls) == 3 and agent.num_timesteps == 5 * agent.optimizer.steps[0]


def test_workers_follow_a_module_that_changes_in_mid_run():
    agent, frozen = pyacrl.A3C("CartPole-v1", seed=0), []

    def callback(_):
        agent.policy.critic.requires_grad_(False)
        if all(worker.learner.unfused_because for worker in agent.trainer.workers):
            frozen.append(copy.deepcopy(agent.policy))
        return len(frozen) < 20

    agent.learn(10**9, callback)
    assert torch.equal(flat_weights(frozen[0].critic), flat_weights(agent.policy.critic))


def test_workers_use_a_subclass_loss_and_gradient_hooks():
    class Still(pyacrl.A3C):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss._replace(total=loss.value)

    agent = Still("CartPole-v1", num_workers=2, seed=0)
    agent.policy.critic[0].weight.register_hook(torch.zeros_like)
    before = copy.deepcopy(agent.policy)
    agent.learn(50)
    assert torch.equal(flat_weights(before.actor), flat_weights(agent.policy.actor))
    assert torch.equal(before.critic[0].weight, agent.policy.critic[0].weight)
    assert not torch.equal(before.critic[2].weight, agent.policy.critic[2].weight)


def test_what_workers_cannot_share_is_refused():
    with pytest.raises(TypeError, match="needs envs of its own"):
        pyacrl.A3C(gymnasium.make_vec("CartPole-v1", 2, "sync"))
    with pytest.raises(ValueError, match="A3C runs on the CPU"):
        pyacrl.A3C("CartPole-v1", device="cuda")
