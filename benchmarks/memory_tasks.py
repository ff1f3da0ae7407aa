"""Trains each kind of memory, and an MLP, on tasks that need one. Prints greedy scores by seed."""

import argparse
import statistics
from typing import Any

import gymnasium

import pyacrl
from examples.envs import key_door
from examples.recurrent_cartpole import positions_only


def repeat_previous() -> gymnasium.Env[Any, Any]:
    from popgym.envs.repeat_previous import RepeatPreviousEasy

    return RepeatPreviousEasy()  # type: ignore[no-any-return]


SHARED: dict[str, Any] = {
    "num_envs": 32,
    "n_steps": 32,
    "batch_size": 512,
    "n_epochs": 8,
    "hidden": (64,),
    "shared": True,
    "learning_rate": 3e-3,
    "learning_rate_schedule": "linear",
    "normalize": True,
}
TASKS: dict[str, tuple[Any, dict[str, Any]]] = {
    "cartpole": (
        positions_only,
        {"total_steps": 300_000, "gamma": 0.98, "sequence_length": 16, "shared": False},
    ),
    "repeat-previous": (
        repeat_previous,
        {"total_steps": 300_000, "gamma": 0.5, "learning_rate": 1e-2},
    ),
    "key-door": (
        key_door.make,
        {"total_steps": 1_000_000, "n_epochs": 4, "ent_coef": 0.01, "vectorization_mode": "jit"},
    ),
}
POLICIES: dict[str, dict[str, Any]] = {
    "lstm": {"recurrent": "lstm"},
    "gru": {"recurrent": "gru"},
    "mingru": {"recurrent": "mingru", "recurrent_layers": 2},
    "mlp": {"hidden": (64, 64)},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory_tasks", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=[*POLICIES])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    seeds = range(100, 100 + args.seeds)  # not those that the settings were chosen on
    for task in args.tasks:
        env, tuned = TASKS[task]
        for policy in args.policies:
            settings = SHARED | tuned | POLICIES[policy] | {"threads": args.threads}
            agents = (pyacrl.PPO(env, seed=seed, **settings) for seed in seeds)
            scores = [agent.learn().evaluate(100).mean for agent in agents]
            each = " ".join(f"{score:.3g}" for score in scores)
            print(f"{task} {policy}: median {statistics.median(scores):.3g}; {each}", flush=True)


if __name__ == "__main__":
    main()
