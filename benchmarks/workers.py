"""PPO's steps per second on a Gymnasium env: in this process, in workers and in EnvPool."""

import argparse
import contextlib
import importlib.util
import sys
from functools import partial

import pyacrl
from benchmarks.timing import NotInstalledError, Timer, compare, wall_clock
from pyacrl import machine

WAYS = {"in process": "sync", "workers": "async", "EnvPool": "envpool"}
N_STEPS, EPOCHS, MINIBATCHES = 128, 4, 4


def training(undo: contextlib.ExitStack, env: str, mode: str, envs: int, threads: int) -> Timer:
    if mode == "envpool" and not importlib.util.find_spec("envpool"):
        raise NotInstalledError("envpool")
    rollout = envs * N_STEPS
    agent = pyacrl.PPO(
        env,
        vectorization_mode=mode,
        num_envs=envs,
        n_steps=N_STEPS,
        n_epochs=EPOCHS,
        batch_size=rollout // MINIBATCHES,
        threads=threads,
        device="cpu",
        seed=0,
    )
    undo.callback(agent.close)
    return wall_clock(lambda rollouts: agent.learn(rollouts * rollout))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers", description=__doc__)
    parser.add_argument("--env", nargs="+", default=["HalfCheetah-v5", "Ant-v5"])
    parser.add_argument("--envs", type=int, nargs="+", default=[16])
    parser.add_argument("--threads", type=int, default=machine.thread_count(None))
    parser.add_argument("--seconds", type=float, default=0.4, help="of one turn")
    parser.add_argument("--repeats", type=int, default=7, help="turns of each")
    options = parser.parse_args()
    print(f"threads: {options.threads}\n\n| Env | Envs | {' | '.join(WAYS)} |")
    print("|---|--:|" + "--:|" * len(WAYS))
    errors = []
    for env in options.env:
        for envs in options.envs:
            with contextlib.ExitStack() as undo:
                setups = {
                    way: partial(training, undo, env, mode, envs, options.threads)
                    for way, mode in WAYS.items()
                }
                results = compare(setups, options.seconds, options.repeats)
            base, cells = results["in process"].median, []
            for result in results.values():
                errors += filter(None, [result.error])
                if (seconds := result.median) is None:
                    cells.append(result.skipped or "failed")
                else:
                    ratio = f" ({base / seconds:.2f}x)" if base else ""
                    cells.append(f"{envs * N_STEPS / seconds:,.0f}{ratio}")
            print(f"| {env} | {envs} | {' | '.join(cells)} |", flush=True)
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
