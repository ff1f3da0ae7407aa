"""Training on envs that are not native: a user's own, MuJoCo's and Atari's."""

from dataclasses import replace

from benchmarks import bars, text
from benchmarks.charts import Chart
from benchmarks.results import Record, Row
from benchmarks.suites.training import SB3_PACKAGES
from benchmarks.versus import (
    SB3,
    Case,
    Comparison,
    memory,
    on_any_threads,
    ratio,
    sb3,
    value_of,
    way,
)
from benchmarks.worker import Way
from benchmarks.workloads import DEFAULT, INVENTORY, KEY_DOOR, Workload

RUNGS = ("plain", "workers", "NumPy batch", "jit", "C++")
COMPILING = "Compiling"


def _training(workload: Workload, mode: str, *needs: str) -> Way:
    return way("with_pyacrl.training", workload, vectorization_mode=mode, needs=needs)


def _own(title: str, env: str, algorithm: str, others: dict[str, tuple[str, ...]]) -> Case:
    workload = Workload(title, env, 256, 32, 4, 2048)
    contenders = {
        SB3: sb3("training", workload, algorithm=algorithm),
        "plain": _training(workload, "sync"),
        "workers": _training(workload, "async"),
        "jit": _training(workload, "jit", "numba"),
        **{
            name: _training(replace(workload, env_id=other), "auto", *needs)
            for name, (other, *needs) in others.items()
        },
    }
    return Case({"Env": title}, contenders, workload.steps)


def _rungs(record: Record) -> str:
    def cells(row: Row, who: str) -> list[str]:
        return [value_of(row, who), ratio(who, SB3)(row) * (who != SB3)]

    header = [title for name in record for title in (OWN.cases[name].cells["Env"], "Over SB3")]
    lines = (
        [who, *(c for row in record.values() for c in cells(row, who))] for who in (SB3, *RUNGS)
    )
    return text.table(["Way", *header], lines)


def _chart(record: Record) -> Chart:
    panels = {
        OWN.cases[name].cells["Env"]: bars.of(row, [SB3, *RUNGS], "pyacrl, ")
        for name, row in record.items()
    }
    return bars.chart("PPO on two envs written in Python", record, panels)


def _compiled(title: str, env: str) -> Case:
    workload = Workload(title, env, 256)
    contenders = {
        "In Python": way("with_gymnasium.step_own", workload),
        "Compiled": way("with_pyacrl.compiled_step", workload, needs=["numba"]),
    }
    code = f"import pyacrl; pyacrl.make_vec({env!r}, 1, vectorization_mode='jit').reset()"
    once = {COMPILING: way("processes.python", "-c", code, needs=["numba"])}
    goals = [("Compiled", "In Python", 20)]
    return Case({"Env": title}, contenders, workload.steps, goals, once=once)


def _in_any_process(workload: Workload, kind: str, *needs: str) -> dict[str, Way]:
    return on_any_threads(
        {
            name: way("with_sb3.training", workload, envs=envs, needs=["sb3_contrib", *needs])
            for name, envs in (("DummyVecEnv", kind), ("SubprocVecEnv", f"{kind} forked"))
        }
    )


def _mujoco(env: str, goal: float) -> Case:
    workload = Workload(env, env, 16, 128, 4, 512)
    contenders = {
        "In process": _training(workload, "sync", "mujoco"),
        "Workers": _training(workload, "async", "mujoco"),
        "On EnvPool": _training(workload, "envpool", "envpool"),
        SB3: _in_any_process(workload, "", "mujoco"),
    }
    return Case({"Env": env}, contenders, workload.steps, [("Workers", "In process", goal)])


def _atari() -> Case:
    workload = Workload("pong", "ALE/Pong-v5", 8, 32, 4, 64, hidden=())
    bare = replace(workload, env_id=f"ale_py:{workload.env_id}")
    contenders = {
        "pyacrl": _training(workload, "auto", "ale_py"),
        SB3: _in_any_process(workload, "atari", "ale_py", "cv2"),
        "The games alone": way("with_gymnasium.step", bare, needs=["ale_py"]),
    }
    return Case(workload.cells, contenders, workload.steps, is_fresh=True)


def _general(title: str, env: str, *needs: str) -> Case:
    contenders = {
        "pyacrl": way("with_pyacrl.general_preset", env, DEFAULT.steps, 1_000_000, needs=needs),
        SB3: sb3("training", replace(DEFAULT, env_id=env), needs=needs),
    }
    return Case({"Env": title}, contenders, DEFAULT.steps)


OWN = Comparison(
    "own-envs",
    "PPO on the envs of examples/envs, in each way that they can be run",
    {
        "inventory": _own(
            "Inventory",
            INVENTORY,
            "MaskablePPO",
            {
                "NumPy batch": ("inventory_batch:InventoryBatch",),
                "C++": ("Inventory-v0", "pyacrl_env_inventory"),
            },
        ),
        "key-door": _own("KeyDoor", KEY_DOOR, "PPO", {}),
    },
    {},
    "your-own-envs",
    RUNGS,
    (*SB3_PACKAGES, "numba"),
    phrases={"": "a slow Python env that is not compiled"},
)
COMPARISONS = [
    Comparison(
        "compiled",
        "step() of a compiled env, beside the same env in Python",
        {
            "inventory": _compiled("Inventory", INVENTORY),
            "key-door": _compiled("KeyDoor", KEY_DOOR),
        },
        {
            "Ratio": ratio("Compiled", "In Python"),
            "Starting and compiling": lambda row: value_of({"seconds": row["seconds"]}, COMPILING),
        },
        "your-own-envs",
        packages=["numba"],
    ),
    Comparison(
        "workers",
        "PPO on MuJoCo: in process, in workers, on EnvPool and in Stable-Baselines3",
        {"half-cheetah": _mujoco("HalfCheetah-v5", 1.6), "ant": _mujoco("Ant-v5", 1.7)},
        {
            "Workers over in process": ratio("Workers", "In process"),
            "Over SB3": ratio("Workers", SB3),
        },
        "workers",
        ["Workers"],
        (*SB3_PACKAGES, "mujoco", "envpool"),
    ),
    Comparison(
        "atari",
        "PPO on Pong, beside Stable-Baselines3 and the games alone",
        {"pong": _atari()},
        {
            "Over SB3": ratio("pyacrl", SB3),
            "pyacrl's memory": memory("pyacrl"),
            "SB3's memory": memory(SB3),
        },
        "atari",
        packages=(*SB3_PACKAGES, "ale-py"),
        phrases={"": "training a CNN"},
    ),
    Comparison(
        "general-speed",
        "The general preset on Python envs, beside Stable-Baselines3's default settings",
        {
            "battery": _general("Battery", "benchmarks.physical_envs:Battery"),
            "inventory": _general("Inventory", INVENTORY),
            "lunar-lander": _general("LunarLander-v3", "LunarLander-v3", "Box2D"),
            "hopper": _general("Hopper-v5", "Hopper-v5", "mujoco"),
        },
        {"Ratio": ratio("pyacrl", SB3)},
        "the-general-preset",
        packages=(*SB3_PACKAGES, "mujoco", "Box2D"),
    ),
]
SUITES = [
    OWN.suite({"table": _rungs}, charts={"own_envs.png": _chart}),
    *(each.suite() for each in COMPARISONS),
]
COMPARISONS += [OWN]
