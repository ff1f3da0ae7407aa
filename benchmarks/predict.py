"""How long one greedy action takes, from a loaded policy, an agent and Stable-Baselines3."""

import argparse
import functools
import statistics
import timeit

import stable_baselines3
import torch

import pyacrl
from benchmarks import machine, report

CALLS = 500


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.predict", description=__doc__)
    parser.add_argument("--repeats", type=int, default=15, help=f"rounds of {CALLS} calls")
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)  # which is torch's fastest for one observation
    table = report.table("Env", "load_policy, us", "Agent, us", "Stable-Baselines3, us")
    for env in ("CartPole-v1", "Pendulum-v1"):
        agent = pyacrl.PPO(env, device="cpu")
        policy = pyacrl.load_policy(agent)
        players = policy, agent, stable_baselines3.PPO("MlpPolicy", env, device="cpu")
        observation = policy.observation_space.sample()
        calls = [functools.partial(x.predict, observation, deterministic=True) for x in players]
        rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(repeats)]
        medians = (statistics.median(each) / CALLS * 1e6 for each in zip(*rounds, strict=True))
        table.add_row(env, *(f"{each:.1f}" for each in medians))
    report.console.print(f"{machine.cpu_name()}, {machine.core_count()} cores; medians")
    report.console.print(table)


if __name__ == "__main__":
    main()
