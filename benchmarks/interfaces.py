"""Times each feature through the interface that users call, beside a peer's fastest way."""

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import pyacrl
import pyacrl.sb3
from benchmarks import machine, report
from benchmarks.contenders import inputs
from benchmarks.timing import PAUSE, Job, compare, repeat, wall_clock
from examples.pixel_catch import Catch

Setup = Callable[[], Job]
Rows = dict[str, tuple[Setup, ...]]  # ours, then each way in which a peer does that work
POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
# Sizes that nothing was tuned to.
ENVS, HIDDEN = 12, (72, 40)
SETTINGS: dict[str, Any] = {"n_steps": 96, "batch_size": 384, "n_epochs": 3, "device": "cpu"}
ROLLOUT = ENVS * SETTINGS["n_steps"]


class MaskedTaxi(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("Taxi-v4"))

    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s)


def ours(env: Any, **settings: Any) -> Any:
    return pyacrl.PPO(env, num_envs=ENVS, seed=0, **{"hidden": HIDDEN} | SETTINGS | settings)


def theirs(env: Any, algorithm: Any = sb3.PPO, policy: str = "MlpPolicy", **network: Any) -> Any:
    envs = env if isinstance(env, VecNormalize) else make_vec_env(env, ENVS, seed=0)
    model = algorithm(policy, envs, policy_kwargs={"net_arch": list(HIDDEN)} | network, **SETTINGS)
    model.set_logger(Logger(None, []))
    return model


def training(env: Any, **settings: Any) -> Setup:
    return lambda: repeat(partial(ours(env, **settings).learn, ROLLOUT))


def sb3_training(*args: Any, **network: Any) -> tuple[Setup, Setup]:
    return on_any_threads(
        lambda: repeat(partial(theirs(*args, **network).learn, ROLLOUT, reset_num_timesteps=False))
    )


def on_any_threads(setup: Setup) -> tuple[Setup, Setup]:
    """On torch's default threads, and on one, which small networks often prefer."""

    def alone(job: Job, units: int) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        job(units)
        torch.set_num_threads(threads)

    return setup, lambda: partial(alone, setup())


def pool_stepping(env_id: str, count: int) -> Job:
    import envpool

    envs = envpool.make_gymnasium(env_id, num_envs=count, num_threads=machine.core_count())
    envs.reset()
    return inputs.stepping(envs, inputs.random_actions(envs.action_space, count).astype(np.int32))


def calling(make: Callable[[], Any], call: Callable[[Any], object]) -> Setup:
    return lambda: repeat(partial(call, make()))


def each_time(call: Callable[[], object]) -> Setup:
    return lambda: repeat(call)


def process(*arguments: str) -> Setup:
    command = [sys.executable, *arguments]
    return each_time(lambda: subprocess.run(command, check=True, capture_output=True))


def stepping(make: Callable[..., Any], *args: Any, **keywords: Any) -> Setup:
    return lambda: inputs.random_stepping(make(*args, **keywords))


def single_stepping(env_id: str) -> Job:
    env, action = gymnasium.make(env_id, max_episode_steps=-1), np.zeros(1, np.float32)
    env.reset(seed=0)
    return repeat(lambda: env.step(action))


def vec_env_stepping(make: Callable[[str, int], Any], count: int) -> Job:
    envs = make(POLE, count)
    envs.reset()
    return inputs.stepping(envs, inputs.random_actions(envs.action_space, count))


def trainers() -> Rows:
    lstm = sb3_contrib.RecurrentPPO, "MlpLstmPolicy"
    return {
        "plain": (training(POLE), *sb3_training(POLE)),
        "shared trunk": (training(POLE, shared=True),),
        "normalised": (
            training(POLE, normalize=True),
            *sb3_training(VecNormalize(make_vec_env(POLE, ENVS))),
        ),
        "masks, 500 states": (
            training("Taxi-v4"),
            *sb3_training(MaskedTaxi, sb3_contrib.MaskablePPO),
        ),
        "Python env": (training(POLE, vectorization_mode="sync"), *sb3_training(POLE)),
        "LSTM": (
            training(POLE, recurrent="lstm", sequence_length=SETTINGS["n_steps"]),
            *sb3_training(POLE, *lstm, lstm_hidden_size=64),
        ),
        "CNN, 40x40": (
            training(Catch, hidden=()),
            *sb3_training(FromZero, sb3.PPO, "CnnPolicy", net_arch=[]),
        ),
    }


class FromZero(Catch):
    """Stable-Baselines3 takes no Discrete space that starts elsewhere."""

    action_space = gymnasium.spaces.Discrete(3)

    def step(self, action: int) -> tuple[Any, ...]:
        return super().step(action - 1)


def agents(folder: Path) -> Rows:
    agent, model = partial(ours, PENDULUM), partial(theirs, PENDULUM)
    one, many = np.zeros(3, np.float32), np.zeros((10_000, 3), np.float32)
    saved, zipped = folder / "agent", folder / "model.zip"
    agent().save(saved)
    model().save(zipped)

    side_by_side = make_vec_env(PENDULUM, 24)  # as ours plays them

    def both(call: Callable[[Any], object]) -> tuple[Setup, ...]:
        return calling(agent, call), *on_any_threads(calling(model, call))

    return {
        "make an agent": (each_time(agent), *on_any_threads(each_time(model))),
        "predict, 1 observation": both(lambda each: each.predict(one, deterministic=True)),
        "predict, 10,000": both(lambda each: each.predict(many, deterministic=True)),
        "evaluate, 24 episodes": (
            calling(agent, lambda each: each.evaluate(24)),
            *on_any_threads(calling(model, lambda each: evaluate_policy(each, side_by_side, 24))),
        ),
        "save": both(lambda each: each.save(folder / "again")),
        "load": (each_time(lambda: pyacrl.load(saved)), each_time(lambda: sb3.PPO.load(zipped))),
    }


def envs(own: str | None) -> Rows:
    sync = partial(gymnasium.make_vec, vectorization_mode="sync")

    def seeded(count: int, *peers: Callable[[str, int], Any]) -> tuple[Setup, ...]:
        makers = pyacrl.make_vec, gymnasium.make_vec, *peers
        return tuple(each_time(lambda m=make: m(POLE, count).reset(seed=0)) for make in makers)

    rows: Rows = {
        "make and seed 1 env": seeded(1, sync),
        "make and seed 1,000": seeded(1000),
        "make and seed 1,000,000": seeded(10**6),
        "step 1,000,000": (
            stepping(pyacrl.make_vec, POLE, 10**6),
            stepping(gymnasium.make_vec, POLE, 10**6),
        ),
        "step 300, same-step reset": (
            stepping(pyacrl.make_vec, POLE, 300, autoreset_mode="SameStep"),
            stepping(gymnasium.make_vec, POLE, 300),  # resets a step later, which is no more work
            partial(pool_stepping, POLE, 300),
        ),
        "step 300, Taxi": (
            stepping(pyacrl.make_vec, "Taxi-v4", 300),
            stepping(sync, "Taxi-v4", 300),
            partial(pool_stepping, "Taxi-v3", 300),
        ),
        "gymnasium.make, step": (
            partial(single_stepping, f"pyacrl/{PENDULUM}"),
            partial(single_stepping, PENDULUM),
        ),
        "SB3 VecEnv, step 300": (
            partial(vec_env_stepping, pyacrl.sb3.VecEnv, 300),
            partial(vec_env_stepping, make_vec_env, 300),
        ),
    }
    if own:
        rows[f"step 300, {own}"] = (stepping(pyacrl.make_vec, own, 300),)
        rows[f"PPO iteration, {own}"] = (training(own),)
    return rows


def start_up(folder: Path) -> Rows:
    code = "from {} import PPO; PPO({}, n_steps=64, batch_size=64, n_epochs=10).learn(64)"
    train = f"import tempfile, pyacrl.cli as c; c.main(['train', '{POLE}', '--out', {{}}])"
    return {
        "import": (process("-c", "import pyacrl"), process("-c", "import gymnasium")),
        "first update": (
            process("-c", code.format("pyacrl", f"'{POLE}', num_envs=1")),
            process("-c", code.format("stable_baselines3", f"'MlpPolicy', '{POLE}'")),
        ),
        "pyacrl --help": (process("-m", "pyacrl", "--help"),),
        "pyacrl train CartPole-v1": (
            process("-c", train.format(f"tempfile.mkdtemp(dir={str(folder)!r})")),
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--match", default="", help="only the rows whose name holds this")
    parser.add_argument("--own-env", metavar="ID", help="also an installed C++ env of your own")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="length of one turn")
    args = parser.parse_args()

    table, failed = report.table("", "pyacrl, µs", "peer, µs", "ratio"), False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = {f"PPO iteration, {name}": pair for name, pair in trainers().items()}
        for row, ways in (rows | agents(folder) | envs(args.own_env) | start_up(folder)).items():
            if args.match not in row:
                continue
            setups = {
                f"peer {i}" if i else "pyacrl": partial(lambda setup: wall_clock(setup()), setup)
                for i, setup in enumerate(ways)
            }
            results = compare(setups, args.seconds, args.repeats, PAUSE)
            report.print_problems((f"{row}: {who}", each) for who, each in results.items())
            failed |= any(each.error for each in results.values())
            own, *peers = results.values()
            fastest = sorted(peers, key=lambda each: each.median or math.inf)[:1]
            ratio = report.speedup(own, *fastest) if fastest else None
            times = [*map(report.microseconds, [own, *fastest]), ""][:2]
            table.add_row(row, *times, report.times(ratio))
    report.console.print(table)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
