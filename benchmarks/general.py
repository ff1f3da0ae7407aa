"""The general preset beside Stable-Baselines3's default settings, at equal steps.

The constructor's defaults stand in for Stable-Baselines3, since they compute the same thing.
--speed times the library itself. Envs whose packages are missing are left out.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

import pyacrl
from benchmarks import physical_envs
from examples.envs import inventory, key_door
from pyacrl.config import CONFIGS
from pyacrl.envs.outline import outline_of
from pyacrl.general_preset import general_preset

FIRST_SEED = 100  # tuning uses 0 to 9


class Task(NamedTuple):
    env: Any
    steps: int = 200_000
    mode: str = "auto"
    episodes: int = 500
    needs: str = "gymnasium"
    is_greedy: bool = True  # where the view is partial, a policy may need its dice


def imported(module: str, name: str, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module(module), name)(*arguments, **keywords)


def compiled(make: Callable[[], Any], steps: int = 200_000, **others: Any) -> Task:
    return Task(make, steps, "jit", needs="numba", **others)


def pooled(env_id: str, steps: int = 200_000, episodes: int = 10) -> Task:
    return Task(env_id, steps, "envpool", episodes, "envpool")


def minatar(game: str) -> Task:
    make = imported("minatar.gym", "BaseEnv", game, use_minimal_action_set=True)
    return Task(lambda: gymnasium.wrappers.TimeLimit(make(), 2500), episodes=50, needs="minatar")


def popgym(name: str) -> Task:
    return Task(imported("popgym.envs", name), 100_000, episodes=200, needs="popgym")


SUITES = {
    "tuned-on": {
        "CartPole": Task("CartPole-v1", 50_000),
        "Acrobot": Task("Acrobot-v1", 100_000),
        "Pendulum": Task("Pendulum-v1", 100_000),
        "FrozenLake": Task("FrozenLake-v1", 100_000),
        "Battery": compiled(physical_envs.Battery),
        "Furnace": compiled(physical_envs.Furnace, 100_000),
        "Docking": compiled(physical_envs.Docking),
        "Inventory": compiled(inventory.Inventory),
        "KeyDoor": compiled(key_door.make, is_greedy=False),
        "LunarLander": pooled("LunarLander-v3", episodes=30),
        "BipedalWalker": pooled("BipedalWalker-v3"),
        "Hopper": pooled("Hopper-v5"),
        "Ant": pooled("Ant-v5", episodes=5),
        "DoorKey-6x6": pooled("MiniGrid-DoorKey-6x6-v0", 150_000, 50),
        "Breakout": minatar("breakout"),
        "PositionOnlyCartPole": popgym("PositionOnlyCartPoleEasy"),
    },
    "held-out": {
        "Taxi": Task("Taxi-v4"),
        "FrozenLake8x8": Task("FrozenLake8x8-v1"),
        "Reservoir": compiled(physical_envs.Reservoir),
        "Dispatch": compiled(physical_envs.Dispatch),
        "LunarLanderContinuous": pooled("LunarLanderContinuous-v3", episodes=30),
        "Reacher": pooled("Reacher-v5", 100_000, 100),
        "InvertedDoublePendulum": pooled("InvertedDoublePendulum-v5", 100_000),
        "Walker2d": pooled("Walker2d-v5"),
        "LavaGap": pooled("MiniGrid-LavaGapS6-v0", 100_000, 100),
        "SpaceInvaders": minatar("space_invaders"),
        "HigherLower": popgym("HigherLowerEasy"),
    },
}
TASKS = {name: task for suite in SUITES.values() for name, task in suite.items()}


def settings_for(task: Task, algorithm: str, is_general: bool) -> dict[str, Any]:
    """The general preset also for an id that has its own."""
    given = {"total_steps": task.steps, "vectorization_mode": task.mode}
    if not is_general:  # Stable-Baselines3's convolutions do not fit a small image
        return given | {"network": "mlp"}
    return general_preset(algorithm, outline_of(task.env, task.mode, {}), given) | given


def score(name: str, algorithm: str, is_general: bool, seed: int, out: Path) -> float:
    """A run is kept in `out`, and trained again only if its settings have changed."""
    task = TASKS[name]
    settings = json.loads(json.dumps(settings_for(task, algorithm, is_general)))
    path = out / f"{algorithm}-{name}-{'general' if is_general else 'defaults'}-{seed}.json"
    if not path.exists() or json.loads(path.read_text())["settings"] != settings:
        kind = getattr(pyacrl, algorithm.upper())
        with closing(kind(task.env, seed=seed, device="cpu", threads=1, **settings)) as agent:
            result = agent.learn().evaluate(task.episodes, deterministic=task.is_greedy)
        path.write_text(json.dumps({"settings": settings, "score": result.mean}))
        print(f"{path.stem}: {result.mean:.4g}", file=sys.stderr)
    return float(json.loads(path.read_text())["score"])


def speeds(name: str) -> str:
    """Steps a second of processor time, on one thread and on plain Python envs."""
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    task, steps, rates = TASKS[name], 8192, []
    make = (lambda: gymnasium.make(task.env)) if isinstance(task.env, str) else task.env
    ours = pyacrl.PPO.from_preset(make, total_steps=task.steps, threads=1, device="cpu")
    policy = "MultiInputPolicy" if ours.envs.single_observation_space.shape is None else "MlpPolicy"
    for agent in (ours, PPO(policy, make(), device="cpu")):
        start = time.process_time()
        agent.learn(steps)
        rates.append(steps / (time.process_time() - start))
    return f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[0] / rates[1]:.1f} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.general", description=__doc__)
    add = parser.add_argument
    add("envs", nargs="*", metavar="ENV", help=f"any of {', '.join([*SUITES, *TASKS])}")
    add("--algo", choices=CONFIGS, default="ppo")
    add("--seeds", type=int, default=3, help=f"how many, from {FIRST_SEED} up")
    add("--speed", action="store_true", help="time PPO beside Stable-Baselines3 instead")
    add("--out", type=Path, default=Path("runs/general"), help="default: runs/general")
    args = parser.parse_args(argv)
    names = [name for word in args.envs or SUITES for name in SUITES.get(word, [word])]
    if unknown := set(names) - set(TASKS):
        parser.error(f"no env {', '.join(sorted(unknown))}")
    names = [name for name in names if find_spec(TASKS[name].needs)]
    if args.speed:
        print("| Env | General preset | Stable-Baselines3 | Ratio |\n|---|--:|--:|--:|")
        for name in names:
            print(speeds(name), flush=True)
        return

    args.out.mkdir(parents=True, exist_ok=True)
    print("| Env | Steps | General preset | Its seeds | Defaults | Their seeds |")
    print("|---|--:|--:|---|--:|---|")
    for name in names:
        cells = [name, f"{TASKS[name].steps:,}"]
        for is_general in (True, False):
            seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
            scores = [score(name, args.algo, is_general, seed, args.out) for seed in seeds]
            cells += _text(statistics.fmean(scores)), " ".join(map(_text, scores))
        print(f"| {' | '.join(cells)} |", flush=True)


def _text(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"


if __name__ == "__main__":
    main()
