"""What only a card can show: graphs, deferred faults, streams and precision."""

import logging
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from oracle import NoiseEnv, ReferenceLearner, flat_weights, relative_error
from scripted import CountingTensors
from test_engines import learn_and_recall_batches
from torch import nn

import pyacrl
from pyacrl import native

pytestmark = pytest.mark.cuda

SMALL = {
    "num_envs": 100,
    "n_steps": 8,
    "batch_size": 300,
    "n_epochs": 2,
    "seed": 0,
    "device": "cuda",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))
        self.temperature = 1.0

    def forward(self, observations):
        outputs = self.body(observations)
        return outputs[:, :2] / self.temperature, outputs[:, 2]


class AsksTheHost(Net):
    def forward(self, observations):
        return super().forward(observations / max(1.0, observations.abs().max().item()))


class CountsCalls(Net):
    def forward(self, observations):
        self.temperature += 0.01
        return super().forward(observations)


class WaitsUnnoticed(Net):
    def forward(self, observations):
        torch.cuda.synchronize()
        return super().forward(observations)


def graphs(agent):
    return agent.trainer.learner.graphs


def with_and_without_graphs(make, steps, callback=None):
    agents = []
    for cuda_graphs in (True, False):
        torch.manual_seed(0)
        agent = make(cuda_graphs=cuda_graphs)
        agents.append(agent.learn(steps, callback and (lambda _, agent=agent: callback(agent))))
    assert torch.equal(*(flat_weights(agent.policy) for agent in agents))
    np.testing.assert_array_equal(*(agent.metrics[:-1] for agent in agents))
    return agents[0]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_graphs_change_no_bit_with_schedules_and_early_stops(env, engine):
    settings = SMALL | {
        "engine": engine,
        "normalize": True,
        "total_steps": 6400,
        "n_epochs": 6,
        "learning_rate": 0.01,
        "learning_rate_schedule": "linear",
        "clip_range_schedule": "cosine",
        "target_kl": 0.002,
    }
    updates = []
    agent = with_and_without_graphs(
        lambda **more: pyacrl.PPO(env, **settings, **more),
        6400,
        lambda agent: updates.append(agent.metrics.updates),
    )
    assert set(graphs(agent).captured) == {"rollout", "update"}
    assert min(updates[2:8]) < max(updates[2:8])  # replays stopped at different minibatches


def test_an_iteration_waits_for_the_card_only_to_read_its_metrics(engine, recwarn):
    agent = pyacrl.PPO("Pendulum-v1", normalize=True, engine=engine, **SMALL).learn(2400)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        recwarn.clear()
        warnings.simplefilter("always")
        agent.learn(4000)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # And the call itself looks once for a state that the user has written.
    assert sum("called a synchronizing" in str(each.message) for each in recwarn) == 5 + 1


def test_a_changed_attribute_reaches_a_captured_module():
    def cool(agent):
        if agent.num_timesteps == 2400:
            agent.policy.temperature = 0.5

    agent = with_and_without_graphs(
        lambda **more: pyacrl.PPO("CartPole-v1", policy=Net(), **SMALL, **more), 5600, cool
    )
    assert set(graphs(agent).captured) == {"rollout", "update"}


@pytest.mark.parametrize(
    ("module", "reason"),
    [(AsksTheHost, "waits for the GPU"), (CountsCalls, "changes Python"), (WaitsUnnoticed, "")],
)
def test_a_module_that_cannot_be_captured_runs_eagerly(module, reason, caplog):
    with caplog.at_level(logging.WARNING, "pyacrl"):
        agent = with_and_without_graphs(
            lambda **more: pyacrl.PPO("CartPole-v1", policy=module(), **SMALL, **more), 3200
        )
    assert not graphs(agent).captured
    assert f"the update runs without a CUDA graph: {'it ' if reason else ''}{reason}" in caplog.text
    assert torch.randn(3, device="cuda").isfinite().all()  # torch's generator survived
    block = torch.empty(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30  # and its allocator


@pytest.mark.parametrize("poisoned", ["env", "gradient"])
def test_a_nan_inside_a_replay_is_raised_before_it_reaches_anything(poisoned, engine):
    agent = pyacrl.PPO("Pendulum-v1", normalize=True, engine=engine, **SMALL).learn(2400)
    critic = agent.policy.critic[-1].weight.data
    if poisoned == "env":
        agent.envs.state[2, 1] = torch.nan
    else:
        critic *= 1e30

    def everything():
        optimizer = agent.optimizer
        kept = [
            optimizer.first_moment,
            optimizer.second_moment,
            optimizer.steps,
            agent.buffer.observation_mean,
        ]
        return [flat_weights(agent.policy), *(tensor.clone() for tensor in kept)]

    before = everything()
    with pytest.raises(
        ValueError, match="observation of env 2 at step 0" if poisoned == "env" else "gradient"
    ):
        agent.learn(800)
    assert all(map(torch.equal, before, everything()))
    if poisoned == "gradient":
        critic /= 1e30
    assert flat_weights(agent.learn(800).policy).isfinite().all()


def test_a_bad_action_in_a_users_graph_holds_the_envs_still_until_it_is_raised():
    envs = pyacrl.make_vec("CartPole-v1", 200, device="cuda")
    envs.reset(seed=0)
    actions, graph = torch.zeros(200, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        observations = envs.step(actions)[0]
    graph.replay()
    before = envs.state.clone()
    assert torch.equal(observations, before.float())
    actions[131] = 2
    graph.replay()
    assert torch.equal(envs.state, before)
    with pytest.raises(ValueError, match="env 131"):
        envs.check()


def test_kernels_follow_torchs_current_stream():
    rewards, zeros = torch.zeros(64, 300, device="cuda"), torch.zeros(64, 300, device="cuda")
    ended = torch.ones(64, 300, dtype=torch.bool, device="cuda")
    pyacrl.gae(rewards, zeros, zeros[0], ended)  # loading a kernel waits for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        advantages, _ = pyacrl.gae(rewards.fill_(7), zeros, zeros[0], ended)
        assert (advantages == 7).all()


@pytest.mark.parametrize(
    ("precision", "low", "high"), [("float32", 0, 1e-5), ("tf32", 1e-5, 5e-3), ("bf16", 1e-5, 5e-2)]
)
def test_each_precision_is_as_exact_as_it_says(precision, low, high, engine):
    before = torch.backends.cuda.matmul.fp32_precision
    settings = SMALL | {"n_epochs": 1, "batch_size": 800, "precision": precision, "engine": engine}
    agent = pyacrl.PPO("Acrobot-v1", normalize=True, **settings)
    reference = ReferenceLearner(agent)
    reference.update(learn_and_recall_batches(agent), 0, 0.2)
    assert low <= relative_error(agent.optimizer.gradient, reference.gradient) < high
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_float32_holds_for_convolutions_too():
    def make():
        return NoiseEnv(
            gymnasium.spaces.Box(0, 255, (4, 40, 40), np.uint8), gymnasium.spaces.Discrete(3)
        )

    settings = SMALL | {"num_envs": 8, "n_epochs": 1, "batch_size": 64}
    agent = pyacrl.PPO(make, **settings)
    reference = ReferenceLearner(agent)
    reference.update(learn_and_recall_batches(agent), 0, 0.2)
    assert relative_error(agent.optimizer.gradient, reference.gradient) < 2e-5


def test_host_envs_that_are_passed_in_feed_the_card_the_same_run(engine):
    def train(device):
        envs = pyacrl.make_vec("Taxi-v4", 100, max_episode_steps=5, device=device)
        return pyacrl.PPO(envs, **SMALL, engine=engine).learn(2400)

    assert torch.equal(flat_weights(train("cpu").policy), flat_weights(train("cuda").policy))


def test_many_tiles_a_block_give_the_reference_gradient():
    settings = SMALL | {"num_envs": 9001, "n_epochs": 1, "batch_size": 10**6, "engine": "fused"}
    agent = pyacrl.PPO("Pendulum-v1", **settings)
    reference = ReferenceLearner(agent)
    reference.update(learn_and_recall_batches(agent), 0, 0.2)
    assert relative_error(agent.optimizer.gradient, reference.gradient) < 1e-5


def test_auto_takes_the_card_only_for_large_jobs():
    assert pyacrl.PPO("CartPole-v1").device.type == "cpu"
    large = pyacrl.PPO("CartPole-v1", num_envs=4096, n_steps=32, batch_size=32768)
    assert (large.device.type, large.engine) == ("cuda", "fused")
    assert large.envs.state.is_cuda and large.buffer.observations.is_cuda
    assert "large enough" in large.device_reason


def test_a_network_too_wide_for_the_kernels_is_refused():
    with pytest.raises(ValueError, match="too wide"):
        pyacrl.PPO("CartPole-v1", hidden=(1024, 1024), engine="fused", **SMALL)


def test_python_envs_feed_the_card_and_the_policy_answers_in_kind(engine):
    settings = SMALL | {"num_envs": 4, "n_steps": 64, "engine": engine}
    agent = pyacrl.PPO(lambda: gymnasium.make("CartPole-v1"), **settings).learn(1024)
    assert set(graphs(agent).captured) == {"update", *["acting step"] * (engine == "torch")}
    observations = agent.buffer.observations[0]
    actions = agent.predict(observations)
    assert actions.is_cuda
    np.testing.assert_array_equal(agent.predict(observations.cpu().numpy()), actions.cpu())
    assert agent.evaluate(3).lengths.min() > 5


@pytest.mark.parametrize("recurrent", [None, "lstm"])
@pytest.mark.parametrize("env", ["python", "next step", "tensors"])
def test_the_acting_graph_changes_no_bit(env, recurrent):
    def masked():
        return NoiseEnv(
            gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8), gymnasium.spaces.Discrete(3), True
        )

    def make(**more):
        envs = {"python": masked, "tensors": CountingTensors(4, "cuda")}.get(env)
        envs = envs or gymnasium.make_vec("Pendulum-v1", 4, max_episode_steps=5)
        settings = SMALL | {"num_envs": 4, "engine": "torch", "recurrent": recurrent}
        return pyacrl.PPO(envs, **settings, **more)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert "acting step" in graphs(with_and_without_graphs(make, 128)).captured


def test_without_the_cuda_module_cpu_envs_feed_networks_on_the_card(monkeypatch):
    built = native.is_built
    monkeypatch.setattr(native, "is_built", lambda name: name != "cuda" and built(name))
    agent = pyacrl.PPO("Pendulum-v1", **SMALL).learn(800)
    assert isinstance(agent.buffer.rewards, np.ndarray) and agent.policy.log_std.is_cuda
    monkeypatch.undo()
    on_cpu = pyacrl.PPO("Pendulum-v1", **SMALL | {"device": "cpu"}).learn(800)
    assert relative_error(flat_weights(agent.policy), flat_weights(on_cpu.policy)) < 1e-5
