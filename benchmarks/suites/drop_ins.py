"""The drop-ins, each beside the stock code that it replaces."""

from dataclasses import replace
from typing import Any

from benchmarks.suites.training import SB3_PACKAGES
from benchmarks.text import TIMES
from benchmarks.versus import Case, Comparison, on_any_threads, ratio, way
from benchmarks.workloads import DEFAULT, INVENTORY, Workload

TRAINER, BOTH, PIECES = "Trainer", "Trainer and `VecEnv`", "`VecEnv` and buffer"
SCRIPT_STEPS = 128


def _swapped(
    title: str,
    workload: Workload,
    needs: tuple[str, ...] = (),
    envs: str = "monitored",
    ours: str = "",
    has_pieces: bool = False,
    goal: float = 0,
    **options: Any,
) -> Case:
    """`ours` is the kind of pyacrl.sb3.VecEnv that can take the place of the stock envs."""

    def swapping(part: str, envs: str) -> Any:
        packages = ["sb3_contrib", *needs]
        return way("with_sb3.training", workload, swaps=part, envs=envs, needs=packages, **options)

    contenders = {
        "Stock": on_any_threads(swapping("", envs)),
        TRAINER: swapping("trainer", envs),
        **({BOTH: swapping("trainer", ours)} if ours else {}),
        **({PIECES: on_any_threads(swapping("buffer", "native"))} if has_pieces else {}),
    }
    goals = [(TRAINER, "Stock", goal)] if goal else []
    return Case({"What runs": title}, contenders, workload.steps, goals)


def _script(num_envs: int) -> Case:
    contenders = {
        name: on_any_threads(way("with_cleanrl.script", num_envs, SCRIPT_STEPS, is_native))
        for name, is_native in (("Stock", False), ("pyacrl", True))
    }
    return Case({"Envs": f"{num_envs} CartPoles"}, contenders, num_envs * SCRIPT_STEPS)


SHORTER = replace(DEFAULT, n_steps=1024)  # a stock rollout is slow to time
ON_INVENTORY = replace(SHORTER, env_id=INVENTORY)
DROP_IN = Comparison(
    "sb3",
    "pyacrl.sb3 beside stock Stable-Baselines3",
    {
        "default": _swapped(f"one env {TIMES} 2,048 steps", DEFAULT, has_pieces=True),
        "wide": _swapped(
            f"CartPole, 256 envs {TIMES} 32 steps, 4 epochs of batch 2,048",
            Workload("wide", "CartPole-v1", 256, 32, 4, 2048),
            ours="native",
            has_pieces=True,
        ),
        "a2c": _swapped(
            "A2C on 8 CartPoles",
            Workload("a2c", "CartPole-v1", 8, 5),
            has_pieces=True,
            algorithm="A2C",
        ),
        "stock-callbacks": _swapped(
            "an `EvalCallback` of one episode and a `CheckpointCallback` in each rollout",
            SHORTER,
            callback="stock",
        ),
        "own-callback": _swapped(
            "a callback of your own at every step", SHORTER, ours="native", callback="own"
        ),
        "normalize": _swapped(
            f"`VecNormalize`, 4 envs {TIMES} 256 steps",
            replace(SHORTER, num_envs=4, n_steps=256),
            normalize=True,
        ),
        "python-env": _swapped(
            "the env under a wrapper, so stepped in Python",
            replace(SHORTER, env_id="benchmarks.contenders.envs:wrapped_pendulum"),
        ),
        "inventory": _swapped("Inventory, with `MultiInputPolicy`", ON_INVENTORY, goal=8),
        "masked": _swapped(
            "`MaskablePPO` on Inventory; the `VecEnv` compiles it",
            ON_INVENTORY,
            ("numba",),
            ours="jit",
            algorithm="MaskablePPO",
        ),
        "workers": _swapped(
            f"`MaskablePPO` on Inventory in a `SubprocVecEnv`, 16 envs {TIMES} 64 steps",
            replace(ON_INVENTORY, num_envs=16, n_steps=64),
            envs="monitored forked",
            ours="native",
            algorithm="MaskablePPO",
        ),
        "half-cheetah": _swapped(
            "HalfCheetah-v5", replace(SHORTER, env_id="HalfCheetah-v5"), ("mujoco",)
        ),
        "sde": _swapped("`use_sde=True`", SHORTER, use_sde=True),
        "cnn": _swapped(
            f"`CnnPolicy` on 40 {TIMES} 40 frames, 4 envs {TIMES} 64 steps, 4 epochs",
            Workload("cnn", "benchmarks.contenders.envs:Catch", 4, 64, 4, 64, hidden=()),
        ),
    },
    {who: ratio(who, "Stock") for who in (TRAINER, BOTH, PIECES)},
    "stable-baselines3",
    (TRAINER, BOTH, PIECES),
    (*SB3_PACKAGES, "numba", "mujoco"),
    phrases={"": "some uses of the Stable-Baselines3 drop-in"},
)
COMPARISONS = [
    DROP_IN,
    Comparison(
        "cleanrl",
        "A CleanRL-style script on pyacrl's parts, beside Gymnasium's envs and a loop",
        {f"{count}-envs": _script(count) for count in (4, 256)},
        {"Ratio": ratio("pyacrl", "Stock")},
        "cleanrl",
    ),
]
SUITES = [each.suite() for each in COMPARISONS]
