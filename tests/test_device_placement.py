"""The GPU code path on meta tensors, which hold no data: any read by the host raises."""

import math

import pytest
import torch
from scripted import CountingTensors

import pyacrl
from pyacrl import arrays, native
from pyacrl.config import PPOConfig
from pyacrl.envs.hosted.moves import MoveWatch
from pyacrl.envs.hosted.vector import VectorBatch
from pyacrl.training import placement

META = torch.device("meta")


class Kernels:
    """Stands in for the CUDA module. Computes nothing, and notes what it is given."""

    def __init__(self, calls, name=""):
        self._calls, self._name = calls, name

    def __getattr__(self, name):
        return Kernels(self._calls, name)

    def __call__(self, *arguments, **named):
        self._calls.append((self._name, torch.utils._pytree.tree_leaves((arguments, named))))
        return self


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []
    place = arrays.Gpu(META)
    monkeypatch.setattr(native, "cuda", lambda: Kernels(calls))
    monkeypatch.setattr(placement, "parse_device", torch.device)
    monkeypatch.setattr(placement, "storage_device", str)
    for module in ("pyacrl.rollout.buffer", "pyacrl.envs.native.vector"):
        monkeypatch.setattr(
            f"{module}.place_of", lambda name: arrays.HOST if name == "cpu" else place
        )
    return calls


class Report:
    """Stands in for the one array that the host may read, and counts how often it does."""

    reads = 0

    def tolist(self):
        self.reads += 1
        return [math.inf] + [0.0] * (len(native.cpu().REPORT) - 1)


def learn_once(agent):
    agent.buffer.report = report = Report()
    agent.trainer.collector.resume()
    agent.trainer.iterate(0, lambda _: None)
    return report.reads


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("A2C", {}), ("PPO", {"batch_size": 8, "n_epochs": 2, "target_kl": 0.01, "clip_range_vf": 1})],
)
def test_an_iteration_keeps_to_the_device_and_never_reads_it(
    env, algorithm, settings, engine, kernel_calls
):
    agent = getattr(pyacrl, algorithm)(
        env,
        num_envs=4,
        n_steps=5,
        normalize=True,
        engine=engine,
        device="meta",
        cuda_graphs=False,
        **settings,
    )
    assert learn_once(agent) == 1

    called = {name for name, _ in kernel_calls}
    own = {"collect", "update"} if engine == "fused" else {"sample", "step", "gather", "plan_step"}
    assert own | {"count_episodes", "compute_advantages", "add_observations"} <= called
    given = [x for _, arguments in kernel_calls for x in arguments if "shape" in dir(x)]
    assert all(x.device == META and x.is_contiguous() for x in given)


@pytest.mark.parametrize("recurrent", [None, "lstm"])
@pytest.mark.parametrize("env", ["Taxi-v4", "tensors"])
def test_masks_memory_and_tensor_envs_never_read_the_device(
    env, recurrent, kernel_calls, monkeypatch
):
    monkeypatch.setattr(VectorBatch, "probe", lambda batch, _: setattr(batch, "device", "meta"))
    monkeypatch.setattr(MoveWatch, "is_learning", False)  # it reads an env in its first steps
    agent = pyacrl.PPO(
        CountingTensors(4, META) if env == "tensors" else env,
        num_envs=4,
        n_steps=6,
        batch_size=8,
        n_epochs=1,
        recurrent=recurrent,
        sequence_length=3,
        device="meta",
        cuda_graphs=False,
    )
    assert learn_once(agent) == 1
    given = [x for _, arguments in kernel_calls for x in arguments if "shape" in dir(x)]
    assert all(x.device == META and x.is_contiguous() for x in given)


def test_a_card_gets_the_fused_engine_unasked(kernel_calls):
    assert pyacrl.PPO("CartPole-v1", device="meta", cuda_graphs=False).engine == "fused"


@pytest.mark.parametrize(
    ("weights", "settings", "device"),
    [
        (9_000, {}, "cpu"),
        (9_000, {"num_envs": 4096, "n_steps": 32, "batch_size": 32768}, "cuda"),
        (130_000, {"batch_size": 2048}, "cpu"),  # a lone env would wait for the card at each step
        (1_700_000, {"num_envs": 8, "n_steps": 128, "batch_size": 256, "n_epochs": 4}, "cuda"),
    ],
)
def test_auto_weighs_the_work_of_each_step(weights, settings, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(placement, "parse_device", torch.device)
    config = PPOConfig(threads=8, **settings)
    assert placement.choose_device(config, torch.nn.Linear(weights, 1), "cpu")[0].type == device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_asking_for_a_missing_card_is_a_clear_error():
    for make in (pyacrl.make_vec, pyacrl.PPO):
        with pytest.raises(RuntimeError, match=r"'cuda' is not available: .*(GPU|CPU-only)"):
            make("CartPole-v1", device="cuda")
    large = pyacrl.PPO("CartPole-v1", num_envs=4096, n_steps=8, batch_size=32768)
    assert (large.device.type, large.device_reason) == ("cpu", "no GPU is available")
