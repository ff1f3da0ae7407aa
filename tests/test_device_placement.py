"""The GPU code path on meta tensors, which hold no data: any read by the host raises."""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from oracle import NoiseEnv, flat_weights
from scripted import CountingEnv, CountingTensors, counting_envs

import pyacrl
from pyacrl import arrays, native
from pyacrl.config import CONFIGS, PPOConfig
from pyacrl.envs.hosted.moves import MoveWatch
from pyacrl.envs.hosted.vector import VectorBatch
from pyacrl.envs.tally import RowTally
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
    monkeypatch.setattr(RowTally, "take", lambda _: {})  # read after the report, with no more wait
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


def job(
    name, envs, steps, epochs, batch, hidden=(64, 64), kind="movable", runs="fused", threads=16
):
    settings = {"n_epochs": epochs, "batch_size": batch} if name == "ppo" else {}
    settings = {"batch_size": batch} if name == "trpo" else settings
    config = CONFIGS[name](num_envs=envs, n_steps=steps, **settings)
    work = placement.work_of(pyacrl.MlpPolicy(Box(0, 1, (4,)), Discrete(2), hidden))
    return placement.Job(config, work, kind, runs, threads)


WIDE, WIDER = (256, 256), (512, 256, 128)
# Thousands of env steps a second on 16 Xeon cores, and on an H100 beside them.
MEASURED = [
    (job("ppo", 1, 2048, 10, 64), 196, 46),
    (job("ppo", 8, 128, 4, 256), 651, 356),
    (job("ppo", 16, 128, 4, 512), 642, 707),
    (job("ppo", 32, 128, 4, 1024), 1104, 1420),
    (job("ppo", 64, 128, 4, 2048), 2300, 2800),
    (job("ppo", 64, 128, 4, 2048, threads=2), 679, 2800),
    (job("ppo", 256, 32, 4, 256), 649, 1546),
    (job("ppo", 256, 32, 4, 2048), 2126, 6105),
    (job("ppo", 1024, 32, 4, 4096), 2800, 17500),
    (job("ppo", 4096, 32, 4, 32768), 4000, 68000),  # the CPU's are its best at any size
    (job("ppo", 16384, 32, 4, 131072), 4000, 110000),
    (job("ppo", 1, 2048, 2, 64, WIDE), 63, 21),
    (job("ppo", 1, 2048, 2, 64, WIDER), 26, 23),
    (job("ppo", 8, 128, 4, 256, WIDE), 46, 127),
    (job("ppo", 256, 64, 4, 4096, WIDE), 288, 2700),
    (job("a2c", 8, 5, 1, 0), 304, 145),
    (job("a2c", 128, 5, 1, 0), 1557, 2144),
    (job("a2c", 1024, 5, 1, 0), 6356, 16487),
    (job("a2c", 256, 32, 1, 0), 7089, 10341),
    (job("a2c", 4096, 32, 1, 0), 15000, 126000),
    (job("trpo", 1, 2048, 10, 128), 81, 32),
    (job("trpo", 8, 256, 10, 128), 89, 63),
    (job("trpo", 64, 128, 10, 2048), 236, 344),
    (job("trpo", 4096, 32, 10, 32768), 362, 6600),
    (job("vpg", 8, 128, 1, 0), 1027, 209),
    (job("vpg", 256, 128, 1, 0), 6032, 7418),
    (job("vpg", 4096, 128, 1, 0), 11642, 81503),
    (job("ppo", 256, 32, 1, 2048, kind="native"), 6000, 900),
    (job("ppo", 4096, 32, 1, 32768, kind="native"), 13700, 10600),
    (job("ppo", 4096, 32, 1, 32768, kind="native"), 13014, 16175),
    (job("ppo", 32768, 32, 1, 262144, kind="native"), 13900, 20000),
    (job("ppo", 8, 128, 4, 256, kind="python"), 85, 28),
    (job("ppo", 64, 64, 4, 1024, kind="python"), 98, 75),
    (job("ppo", 64, 64, 10, 1024, WIDE, "python"), 32, 69),
    (job("ppo", 8, 256, 10, 256, WIDER, "python"), 8, 21),
    (job("ppo", 4, 128, 4, 128, runs="captured"), 12.5, 46),
    (job("ppo", 8, 64, 4, 256, kind="python", runs="captured"), 14.9, 10.5),
    (job("ppo", 8, 64, 4, 256, WIDE, "python", "captured"), 9.9, 10.6),
]


@pytest.mark.parametrize(("job", "on_cpu", "on_card"), MEASURED)
def test_auto_is_within_a_fifth_of_the_best_device(job, on_cpu, on_card):
    assert (on_card if placement.prefers_card(job) else on_cpu) >= 0.8 * max(on_cpu, on_card)


@pytest.mark.parametrize(
    ("hidden", "precision", "fused", "by_torch"),
    [
        ((128, 128), "bf16", 35, 6.7),
        (WIDE, "bf16", 11, 5.6),
        ((384, 384), "bf16", 10, 8.7),
        (WIDER, "float32", 2.6, 2.0),
        (WIDER, "tf32", 3.1, 3.2),
        (WIDER, "bf16", 3.1, 4.1),
        ((512, 512), "float32", 3.8, 3.3),
        ((512, 512), "tf32", 4.6, 5.9),
    ],
)
def test_a_card_takes_the_faster_engine(hidden, precision, fused, by_torch):
    config = PPOConfig(num_envs=4096, n_steps=24, batch_size=24576, precision=precision)
    is_torch = placement.prefers_torch_on_card(config, job("ppo", 1, 1, 1, 1, hidden).work)
    assert (by_torch if is_torch else fused) >= 0.95 * max(fused, by_torch)


def test_the_main_jobs_take_the_tuned_path(monkeypatch, kernel_calls):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(placement, "parse_device", lambda _: META)
    monkeypatch.setattr(placement, "missing_kernels", lambda _: None)
    first = pyacrl.PPO.from_preset("CartPole-v1")
    assert (first.device.type, first.engine) == ("cpu", "fused")
    large = pyacrl.PPO(
        "CartPole-v1", num_envs=4096, n_steps=32, batch_size=32768, cuda_graphs=False
    )
    assert (large.device, large.engine, large.envs.state.device) == (META, "fused", META)


def test_a_card_that_cannot_run_the_kernels_gets_host_storage_and_the_reason(monkeypatch):
    old_card = SimpleNamespace(check_device=lambda _: "the card is older than sm_80")
    monkeypatch.setattr(native, "cuda", lambda: old_card)
    monkeypatch.setattr(native, "is_built", lambda _: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(placement, "parse_device", lambda _: torch.device("cuda:0"))
    assert placement.storage_device(torch.device("cuda:0")) == "cpu"
    device, reason = placement.choose_device(job("ppo", 256, 32, 4, 2048), torch.nn.Tanh(), "cpu")
    assert device.type == "cpu" and "older than sm_80" in reason
    with pytest.raises(RuntimeError, match="older than sm_80"):
        _ = arrays.Gpu(torch.device("cuda:0")).backend


@pytest.mark.parametrize(
    ("shape", "rates"),  # thousands of steps a second, by the number of torch's threads
    [
        ((4, 128, 4, 128), {1: 12.5, 2: 11.5, 4: 11.6, 8: 10.3, 16: 7.5}),
        ((64, 64, 4, 2048), {1: 89, 2: 92, 4: 103, 8: 92, 16: 91}),
        ((1024, 16, 2, 8192), {1: 227, 2: 338, 4: 469, 8: 584, 16: 590}),
        ((8, 64, 4, 256, WIDE), {1: 9.7, 2: 10.6, 4: 12.7, 8: 11.7, 16: 8.8}),
        ((64, 32, 4, 1024, WIDE), {1: 15, 2: 23, 4: 31, 8: 40, 16: 29}),
        ((8, 64, 4, 128, (1024, 1024)), {1: 0.7, 2: 1.05, 4: 1.8, 8: 2.4, 16: 1.8}),
    ],
)
def test_torch_gets_about_as_many_threads_as_pay(shape, rates):
    chosen = placement.torch_threads(job("ppo", *shape, runs="eager"))
    assert np.interp(chosen, [*rates], [*rates.values()]) >= 0.85 * max(rates.values())


def test_a_small_job_on_the_torch_engine_uses_one_thread_of_many():
    seen, before = set(), torch.get_num_threads()
    agent = pyacrl.A2C("CartPole-v1", engine="torch", threads=16, device="cpu")
    agent.learn(5, lambda _: seen.add(torch.get_num_threads()))
    assert seen == {1} and torch.get_num_threads() == before
    agent.policy.actor.register_forward_hook(lambda *_: seen.add(-torch.get_num_threads()))
    agent.evaluate(1)
    assert seen == {1, -1} and torch.get_num_threads() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_asking_for_a_missing_card_is_a_clear_error():
    for make in (pyacrl.make_vec, pyacrl.PPO):
        with pytest.raises(RuntimeError, match=r"'cuda' is not available: .*(GPU|CPU-only)"):
            make("CartPole-v1", device="cuda")
    large = pyacrl.PPO("CartPole-v1", num_envs=4096, n_steps=8, batch_size=32768)
    assert (large.device.type, large.device_reason) == ("cpu", "no GPU is available")


@pytest.mark.parametrize("name", ["PPO", "VPG", "lstm"])
@pytest.mark.parametrize("env", ["native", "masked", "next step", "clipped"])
def test_steps_through_a_relay_give_the_same_run(env, name, monkeypatch):
    def train():
        envs = {
            "native": lambda: pyacrl.make_vec("Taxi-v4", 3, max_episode_steps=5),
            "masked": lambda: lambda: NoiseEnv(Box(0, 1, (2,)), Discrete(3), masked=True),
            "next step": lambda: counting_envs(3, "NextStep"),
            "clipped": lambda: lambda: gymnasium.wrappers.ClipReward(CountingEnv(), 0, 1),
        }[env]()
        kind, more = (
            (pyacrl.PPO, {"recurrent": name}) if name == "lstm" else (getattr(pyacrl, name), {})
        )
        agent = kind(envs, num_envs=3, n_steps=8, normalize=True, seed=0, device="cpu", **more)
        agent.learn(72)
        return flat_weights(agent.policy).tolist(), agent.metrics[:4], agent.trainer.collector

    *near, _ = train()
    elsewhere = arrays.Host()
    elsewhere.name = "cpu:0"  # the same memory, which the collector takes for another
    monkeypatch.setattr("pyacrl.envs.batch.EnvBatch.place", elsewhere)
    monkeypatch.setattr("pyacrl.envs.hosted.vector.HOST", elsewhere)
    monkeypatch.setattr("pyacrl.envs.native.vector.place_of", lambda _: elsewhere)
    *far, collector = train()
    assert collector._relay is not None and far == near
