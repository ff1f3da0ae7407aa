"""End-to-end gains of the drop-ins, each beside the stock code that it replaces."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import pyacrl.sb3
from benchmarks import machine, report
from benchmarks.timing import PAUSE, NotInstalledError, Timer, compare, wall_clock
from examples import cleanrl_style_ppo as example
from examples.envs.inventory import Inventory

ENV = "Pendulum-v1"
CALLBACK_PERIOD = 1000  # steps; so that they fire twice in every rollout
Setup = Callable[[], Timer]


def _model(algorithm: Any, env: Any, **settings: Any) -> Any:
    is_dict = isinstance(getattr(env, "observation_space", None), gymnasium.spaces.Dict)
    model = algorithm(
        "MultiInputPolicy" if is_dict else "MlpPolicy", env, seed=0, device="cpu", **settings
    )
    model.set_logger(Logger(None, []))  # the default one makes a directory in each `learn`
    return model


def _learning(model: Any, callback: Any = None) -> Timer:
    steps = model.n_steps * model.n_envs
    return wall_clock(lambda units: model.learn(units * steps, callback, reset_num_timesteps=False))


def plain(algorithm: Any, make_env: Callable[[], Any], **settings: Any) -> Timer:
    return _learning(_model(algorithm, make_env(), **settings))


def with_own_callback(algorithm: Any, make_env: Callable[[], Any]) -> Timer:
    return _learning(_model(algorithm, make_env()), lambda variables, _: "infos" in variables)


def with_eval_and_checkpoints(algorithm: Any, folder: str) -> Timer:
    """The time inside evaluate_policy and save is left out. The callbacks are SB3's, untouched."""
    model, left_out = _model(algorithm, ENV), [0.0]
    evaluate, save = callbacks.evaluate_policy, sb3.common.base_class.save_to_zip_file

    def untimed(function: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        left_out[0] += time.perf_counter() - start
        return result

    eval_env = make_vec_env(ENV, env_kwargs={"max_episode_steps": 20})
    both = [
        callbacks.EvalCallback(eval_env, n_eval_episodes=1, eval_freq=CALLBACK_PERIOD, verbose=0),
        callbacks.CheckpointCallback(CALLBACK_PERIOD, folder),
    ]
    learning = _learning(model, both)

    def timer(units: int) -> float:
        left_out[0] = 0.0
        callbacks.evaluate_policy = partial(untimed, evaluate)
        sb3.common.base_class.save_to_zip_file = partial(untimed, save)
        try:
            return learning(units) - left_out[0]
        finally:
            callbacks.evaluate_policy, sb3.common.base_class.save_to_zip_file = evaluate, save

    return timer


def half_cheetah() -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make("HalfCheetah-v5")
    except gymnasium.error.DependencyNotInstalled:
        raise NotInstalledError("mujoco") from None


def script(num_envs: int, is_native: bool) -> Timer:
    """The example, on pyacrl's envs and GAE or on Gymnasium's envs and a loop in torch."""
    make_vec, gae = (pyacrl.make_vec, pyacrl.gae) if is_native else (_sync, _gae_loop)
    parts = SimpleNamespace(make_vec=make_vec, gae=gae, RolloutBuffer=pyacrl.RolloutBuffer)

    def job(units: int) -> None:
        example.pyacrl = parts
        steps = units * num_envs * example.Args.num_steps
        example.train(example.Args(total_timesteps=steps, num_envs=num_envs, log_every=0))

    return wall_clock(job)


def _sync(env_id: str, num_envs: int, **vector_kwargs: Any) -> Any:
    return gymnasium.make_vec(env_id, num_envs, "sync", vector_kwargs)


def _gae_loop(*arrays: Any, gamma: float, gae_lambda: float) -> tuple[np.ndarray, np.ndarray]:
    rewards, values, following, terminated, truncated, finals = map(torch.as_tensor, arrays)
    advantages, later = torch.zeros_like(rewards), torch.zeros_like(following)
    for t in reversed(range(len(rewards))):
        future = torch.where(truncated[t], finals[t], following) * ~terminated[t]
        carried = gae_lambda * later * ~(terminated[t] | truncated[t])
        advantages[t] = later = rewards[t] + gamma * (future + carried) - values[t]
        following = values[t]
    return advantages.numpy(), (advantages + values).numpy()


def groups(folder: str) -> dict[str, tuple[int, dict[str, Setup]]]:
    """Each group's steps per unit of work and its contenders, the stock one first."""
    ours, pieces = pyacrl.sb3, {"rollout_buffer_class": pyacrl.sb3.RolloutBuffer}

    def pair(setup: Any, *args: Any, name: str = "PPO", **settings: Any) -> dict[str, Setup]:
        stock = sb3_contrib if name == "MaskablePPO" else sb3
        return {
            label: partial(setup, getattr(library, name), *args, **settings)
            for label, library in (("stock", stock), ("whole", ours))
        }

    def with_pieces(
        env_id: str, count: int, name: str = "PPO", **settings: Any
    ) -> dict[str, Setup]:
        both = pair(plain, partial(make_vec_env, env_id, count), name=name, **settings)
        native = partial(ours.VecEnv, env_id, count)
        return both | {"pieces": partial(plain, getattr(sb3, name), native, **pieces, **settings)}

    own = partial(with_own_callback, ours.PPO, partial(ours.VecEnv, ENV))
    compiled = partial(ours.VecEnv, Inventory, vectorization_mode="jit")
    in_workers = {
        label: partial(
            plain, kind, partial(make_vec_env, Inventory, 16, vec_env_cls=envs), n_steps=128
        )
        for label, kind, envs in (
            ("stock", sb3_contrib.MaskablePPO, partial(SubprocVecEnv, start_method="fork")),
            ("whole", ours.MaskablePPO, partial(SubprocVecEnv, start_method="fork")),
            ("whole + VecEnv", ours.MaskablePPO, ours.VecEnv),
        )
    }
    return {
        "default": (2048, with_pieces(ENV, 1)),
        "wide": (
            256 * 32,
            with_pieces("CartPole-v1", 256, n_steps=32, batch_size=2048, n_epochs=4),
        ),
        "a2c": (8 * 5, with_pieces("CartPole-v1", 8, "A2C")),
        "eval-checkpoint": (2048, pair(with_eval_and_checkpoints, folder)),
        "own-callback": (2048, pair(with_own_callback, lambda: ENV) | {"whole + VecEnv": own}),
        "normalize": (2048, pair(plain, lambda: VecNormalize(make_vec_env(ENV, 4)), n_steps=512)),
        "python-env": (2048, pair(plain, lambda: gymnasium.Wrapper(gymnasium.make(ENV)))),
        "inventory": (2048, pair(plain, Inventory)),
        "masked": (
            2048,
            pair(plain, Inventory, name="MaskablePPO")
            | {"whole + jit": partial(plain, ours.MaskablePPO, compiled)},
        ),
        "workers": (2048, in_workers),
        "half-cheetah": (2048, pair(plain, half_cheetah)),
        **{
            f"script-{count}": (
                count * example.Args.num_steps,
                {"stock": partial(script, count, False), "pyacrl": partial(script, count, True)},
            )
            for count in (4, 256)
        },
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drop_in", description=__doc__)
    add, names = parser.add_argument, list(groups(""))
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(names)} (default: all)")
    add("--repeats", type=int, default=5, help="timed rounds (default: 5)")
    add("--seconds", type=float, default=1.0, help="length of one turn (default: 1)")
    add("--json", type=Path, metavar="FILE", help="also write every round's time here")
    args = parser.parse_args(argv)
    if unknown := set(args.groups) - set(names):
        parser.error(f"no group {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if args.repeats < 1 or args.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")

    report.console.print(f"{machine.cpu_name()}, {machine.core_count()} cores")
    report.console.print(report.version_list(machine.versions(*machine.PACKAGES)))
    rows, record = report.table("group", "", "median steps/s", "gain"), {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.groups or names:
            steps, setups = groups(folder)[name]
            record[name] = results = compare(setups, args.seconds, args.repeats, PAUSE)
            for label, result in results.items():
                gain = None if label == "stock" else report.speedup(result, results["stock"])
                rows.add_row(name, label, report.rate(steps, result), report.times(gain))
            report.print_problems((f"{name} {label}", each) for label, each in results.items())
            report.write_json(args.json, record)
    report.console.print(rows)
    return int(any(each.error for results in record.values() for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
