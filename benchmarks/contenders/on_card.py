"""The timers of the card suites. On the CPU they serve only to test the logic."""

import math
import os
from typing import Any

import gymnasium
import torch

import pyacrl
from benchmarks.contenders import inputs, with_pyacrl
from benchmarks.suites import seeds
from benchmarks.timing import Job, Timer, repeat, wall_clock
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload

# Bytes in each of the copy's two buffers, and in all of a GAE timer's input sets: many times the
# 50 MB of an H100's L2 cache.
COPY_BYTES = {"cuda": 2**30, "cpu": 2**24}
GAE_POOL_BYTES = {"cuda": 2**28, "cpu": 2**20}
# Rewards, values and terminated are read; advantages and returns are written.
GAE_BYTES_PER_STEP = 4 + 4 + 1 + 4 + 4
WARM_UP_ROLLOUTS = 4  # pyacrl compiles and captures its CUDA graphs during these


def _device_clock(job: Job, device: str) -> Timer:
    if device == "cpu":
        return wall_clock(job)
    event: Any = torch.cuda.Event  # torch leaves its constructor untyped
    start, end = event(enable_timing=True), event(enable_timing=True)

    def timer(units: int) -> float:
        start.record()
        job(units)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return timer


def copy(device: str) -> Timer:
    source, target = torch.rand(2, COPY_BYTES[device] // 4, device=device)
    return _device_clock(repeat(lambda: target.copy_(source)), device)


def step(num_envs: int, device: str) -> Timer:
    if device == "cpu":
        return wall_clock(with_pyacrl.step(Workload("step", "CartPole-v1", num_envs)))
    envs = pyacrl.make_vec("CartPole-v1", num_envs=num_envs, device=device)
    envs.reset(seed=0)
    actions = torch.from_numpy(inputs.random_actions(envs.single_action_space, num_envs))
    # No graph here: the cost of the call from Python is part of what is measured.
    return _device_clock(inputs.stepping(envs, actions.to(device)), device)


def gae(n_steps: int, num_envs: int, device: str) -> Timer:
    """Times calls that take turns among input sets, so that they come from memory, not cache.

    The cap on the sets leaves only the smallest shapes in the cache; latency bounds those anyway.
    """
    count = math.ceil(GAE_POOL_BYTES[device] / (n_steps * num_envs * GAE_BYTES_PER_STEP))
    count = min(max(count, 4), 64)
    rewards, values, advantages, returns = torch.randn(4, count, n_steps, num_envs, device=device)
    last_values = torch.randn(count, num_envs, device=device)
    terminated = torch.rand(count, n_steps, num_envs, device=device) < 0.01

    def calls() -> None:
        for i in range(count):
            arrays = rewards[i], values[i], last_values[i], terminated[i]
            pyacrl.gae(*arrays, gamma=GAMMA, gae_lambda=GAE_LAMBDA, out=(advantages[i], returns[i]))

    calls()  # loads the kernels, which must not happen during a capture
    job = repeat(calls)
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        job = repeat(graph.replay)
    clock = _device_clock(job, device)

    # A graph does not own its tensors: holding `calls` keeps them from being freed.
    def timer(units: int, _keep_alive: object = calls) -> float:
        passes = math.ceil(units / count)
        return clock(passes) * units / (passes * count)

    return timer


def ppo(workload: Workload, device: str, **settings: Any) -> Timer:
    job = with_pyacrl.ppo(workload, device=device, **settings)
    job(WARM_UP_ROLLOUTS)
    return wall_clock(job)


def jax_ppo(workload: Workload, device: str, precision: str) -> Timer:
    seeds.require("jax", "optax")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the card
    os.environ["JAX_PLATFORMS"] = device  # an error is better than a silent turn to the CPU
    from benchmarks import jax_ppo, jax_recurrent_ppo

    peer: Any = jax_recurrent_ppo if workload.recurrent else jax_ppo
    shape = {"num_envs": workload.num_envs, "hidden": workload.hidden, "precision": precision}
    return wall_clock(peer.PPO(peer.Config(**shape, **workload.settings, **workload.memory)).train)


def atari_envs(workload: Workload) -> Timer:
    """Random actions and no learning, which is the most that any trainer could reach."""
    envs = gymnasium.make_vec(f"ale_py:{workload.env_id}", workload.num_envs)
    job = inputs.random_stepping(envs)
    return wall_clock(lambda rollouts: job(rollouts * workload.n_steps))
