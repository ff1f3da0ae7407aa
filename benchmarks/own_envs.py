"""PPO's steps per second on the envs of examples/envs, in each way that they can be run."""

import argparse
import contextlib
import importlib.util
import sys
from functools import partial
from pathlib import Path

import pyacrl
from benchmarks.timing import NotInstalledError, Timer, compare, wall_clock

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "envs"))

PEER = "Stable-Baselines3"
# By env and way, a trainer's first argument and its vectorization_mode.
WAYS = {
    "Inventory": {
        PEER: ("inventory:Inventory", ""),
        "plain": ("inventory:Inventory", "sync"),
        "workers": ("inventory:Inventory", "async"),
        "NumPy batch": ("inventory_batch:InventoryBatch", "auto"),
        "jit": ("inventory:Inventory", "jit"),
        "C++": ("Inventory-v0", "auto"),
    },
    "KeyDoor": {
        PEER: ("key_door:make", ""),
        "plain": ("key_door:make", "sync"),
        "workers": ("key_door:make", "async"),
        "jit": ("key_door:make", "jit"),
    },
    "CartPole": {"C++": ("CartPole-v1", "auto")},
}
N_STEPS, EPOCHS, MINIBATCHES = 32, 4, 4


def training(undo: contextlib.ExitStack, env: str, mode: str, envs: int) -> Timer:
    rollout = envs * N_STEPS
    settings = {"n_steps": N_STEPS, "n_epochs": EPOCHS, "batch_size": rollout // MINIBATCHES}
    needs = {"": "sb3_contrib", "jit": "numba"}.get(mode)
    if needs and not importlib.util.find_spec(needs):
        raise NotInstalledError(needs)
    if ":" not in env and env not in pyacrl.envs.native_envs():
        raise NotInstalledError("examples/inventory_cpp")
    if not mode:
        return peer_training(env, envs, settings)
    agent = pyacrl.PPO(env, vectorization_mode=mode, num_envs=envs, seed=0, **settings)
    undo.callback(agent.close)
    return wall_clock(lambda rollouts: agent.learn(rollouts * rollout))


def peer_training(env: str, envs: int, settings: dict[str, int]) -> Timer:
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    module, _, name = env.partition(":")
    batch = DummyVecEnv([getattr(importlib.import_module(module), name)] * envs)
    kind = MaskablePPO if batch.has_attr("action_masks") else PPO
    policy = "MultiInputPolicy" if batch.observation_space.shape is None else "MlpPolicy"
    model = kind(policy, batch, device="cpu", seed=0, **settings)
    return wall_clock(lambda n: model.learn(n * envs * N_STEPS, reset_num_timesteps=False))


def draw(rates: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {env: ways for env, ways in rates.items() if PEER in ways}
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    heights = [len(ways) for ways in shown.values()]
    rows = figure.subplots(len(shown), sharex=True, height_ratios=heights)
    for axes, (env, ways) in zip(rows, shown.items(), strict=True):
        colours = ["#7f7f7f" if way == PEER else "#1f77b4" for way in ways]
        labels = [way if way == PEER else f"pyacrl, {way}" for way in ways]
        bars = axes.barh(labels, [*ways.values()], color=colours)
        axes.bar_label(bars, [f"{rate / 1e3:,.0f}k" for rate in ways.values()], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(f"{env}: PPO's env steps a second, with training", loc="left")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.own_envs", description=__doc__)
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=0.4, help="of one turn")
    parser.add_argument("--repeats", type=int, default=5, help="turns of each")
    parser.add_argument("--chart", type=Path, help="a PNG to draw; needs the plot extra")
    options = parser.parse_args()
    with contextlib.ExitStack() as undo:
        setups = {
            f"{env} | {way}": partial(training, undo, *arguments, options.envs)
            for env, ways in WAYS.items()
            for way, arguments in ways.items()
        }
        results = compare(setups, options.seconds, options.repeats, pause=0.05)
    rates: dict[str, dict[str, float]] = {env: {} for env in WAYS}
    print("| Env | Way | Steps/s |\n|---|---|--:|")
    for name, result in results.items():
        cell = result.skipped or "failed"
        if result.median is not None:
            env, way = name.split(" | ")
            rates[env][way] = options.envs * N_STEPS / result.median
            cell = f"{rates[env][way]:,.0f}"
        print(f"| {name} | {cell} |")
    if errors := [result.error for result in results.values() if result.error]:
        sys.exit("\n".join(errors))
    if options.chart:
        draw(rates, options.chart)


if __name__ == "__main__":
    main()
