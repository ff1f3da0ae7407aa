"""Single calls: stepping envs, advantages, and what users do with an agent."""

from dataclasses import replace
from typing import Any

from benchmarks.results import Row
from benchmarks.suites.training import SB3_PACKAGES
from benchmarks.text import TIMES
from benchmarks.versus import (
    FASTEST,
    SB3,
    THREADS,
    Case,
    Comparison,
    Ways,
    in_jax,
    ratio,
    ratio_of,
    sb3,
    way,
)
from benchmarks.worker import Way
from benchmarks.workloads import Workload

POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
UNTUNED = Workload("untuned", POLE, 12, 96, 3, 384, hidden=(72, 40))  # sizes that fit nothing


def _envpool(workload: Workload) -> dict[str, Way]:
    return {
        f"EnvPool, {name}": way("with_envpool.step", workload, count, needs=["envpool"])
        for count, name in THREADS.items()
    }


def _gymnasium(setup: str, workload: Workload) -> dict[str, Way]:
    """Only CartPole has a NumPy class, and from a few envs up nothing else comes near it."""
    modes = {"Gymnasium's NumPy class": "vector_entry_point"} if workload.env_id == POLE else {}
    if not modes or workload.num_envs <= 8:
        modes["Gymnasium's `SyncVectorEnv`"] = "sync"
    return {name: way(f"with_gymnasium.{setup}", workload, mode) for name, mode in modes.items()}


def _step(env: str, count: int) -> Case:
    workload = Workload(env, f"{env}-v1", count)
    contenders = {
        "pyacrl": way("with_pyacrl.step", workload),
        "EnvPool": _envpool(workload),
        "Gymnasium": _gymnasium("step", workload),
    }
    goal = 10 if env == "CartPole" or count == 8 else 30
    return Case({"Env": env, "Envs": f"{count:,}"}, contenders, count, [("pyacrl", FASTEST, goal)])


def _gae(n_steps: int, num_envs: int) -> Case:
    workload = Workload("gae", num_envs=num_envs, n_steps=n_steps)
    contenders = {
        "pyacrl": way("with_pyacrl.gae", workload),
        "JAX": in_jax("with_jax.gae", workload),
        SB3: way("with_sb3.gae", workload, needs=["sb3_contrib"]),
    }
    cells = {f"Steps {TIMES} envs": f"{n_steps:,} {TIMES} {num_envs:,}"}
    return Case(cells, contenders, goals=[("pyacrl", "JAX", 3)])


def _predict(env: str, count: int) -> Case:
    workload = Workload("predict", env, 1, 64, 1, 64)
    contenders = {
        "`load_policy`": way("with_pyacrl.call", workload, "predict", count, is_served=True),
        "An agent": way("with_pyacrl.call", workload, "predict", count),
        SB3: sb3("call", workload, "predict", count),
    }
    return Case({"Env": env, "Observations": f"{count:,}"}, contenders)


def _run(title: str, env: str, algorithm: str = "PPO", **settings: Any) -> Case:
    contenders = {
        name: way("with_pyacrl.whole_run", env, algorithm, saves, **settings)
        for name, saves in (("No folder", False), ("In a run folder", True))
    }
    return Case({"Run": title}, contenders)


def _added(row: Row) -> str:
    share = ratio_of(row, "No folder", "In a run folder")
    return f"{share - 1:+z.0%}" if share else ""


def _call(title: str, ours: Way, peer: Ways | None = None, name: str = "") -> Case:
    """The name of the peer's fastest way is shown, after `name` if there is one."""
    ways = {"": peer} if isinstance(peer, Way) else peer or {}
    named = {", ".join(filter(None, (name, how))): each for how, each in ways.items()}
    return Case({"Call": title}, {"pyacrl": ours} | ({"Peer": named} if named else {}))


def _iteration(title: str, workload: Workload, theirs: dict[str, Any] | None, **ours: Any) -> Case:
    keywords = dict(theirs or {})
    given = replace(workload, env_id=keywords.pop("env", workload.env_id))
    peer = None if theirs is None else sb3("training", given, **keywords)
    return _call(
        f"PPO iteration{title}", way("with_pyacrl.training", workload, **ours), peer, "SB3"
    )


def _agent(title: str, *call: Any) -> Case:
    workload = replace(UNTUNED, env_id=PENDULUM)
    return _call(
        title, way("with_pyacrl.call", workload, *call), sb3("call", workload, *call), "SB3"
    )


def _envs(title: str, setup: str, count: int, **options: Any) -> Case:
    workload = Workload(setup, POLE, count)
    return _call(
        title, way(f"with_pyacrl.{setup}", workload, **options), _gymnasium(setup, workload)
    )


def _python(*arguments: str, needs: tuple[str, ...] = ()) -> Way:
    return way("processes.python", *arguments, needs=needs)


ENVS = "benchmarks.contenders.envs"
TAXIS, POLES = Workload("taxi", "Taxi-v4", 300), Workload("poles", POLE, 300)
UPDATE = "from {} import PPO; PPO({}, n_steps=64, batch_size=64, n_epochs=10).learn(64)"
OTHER_CALLS = {
    "iteration": _iteration("", UNTUNED, {}),
    "shared": _iteration(", with a shared trunk", UNTUNED, None, shared=True),
    "normalize": _iteration(", with normalisation", UNTUNED, {"normalize": True}, normalize=True),
    "masks": _iteration(
        ", with masks, on Taxi",
        replace(UNTUNED, env_id="Taxi-v4"),
        {"env": f"{ENVS}:MaskedTaxi", "algorithm": "MaskablePPO"},
    ),
    "python-env": _iteration(", on CartPole in Python", UNTUNED, {}, vectorization_mode="sync"),
    "lstm": _iteration(
        ", with an LSTM", replace(UNTUNED, recurrent="lstm"), {"algorithm": "RecurrentPPO"}
    ),
    "cnn": _iteration(
        f", with a CNN, on 40 {TIMES} 40 frames",
        replace(UNTUNED, env_id=f"{ENVS}:Catch", hidden=()),
        {},
    ),
    "make": _agent("Make an agent", "make"),
    "evaluate": _agent("`evaluate`, 24 episodes", "evaluate", 24),
    "save": _agent("`save`", "save"),
    "load": _agent("`load`", "load"),
    **{
        f"seed-{count}": _envs(
            f"Make and seed {count:,} CartPole{'s' * (count > 1)}", "seeding", count
        )
        for count in (1, 1000, 10**6)
    },
    "step-million": _envs("Step 1,000,000 CartPoles", "step", 10**6),
    "same-step": _envs("Step 300, with same-step reset", "step", 300, autoreset_mode="SameStep"),
    "taxi": _call(
        "Step 300 Taxis", way("with_pyacrl.step", TAXIS), _envpool(replace(TAXIS, env_id="Taxi-v3"))
    ),
    "vec-env": _call(
        "Step 300 CartPoles in an SB3 `VecEnv`",
        *(way("with_sb3.step", POLES, kind, needs=["sb3_contrib"]) for kind in ("native", "dummy")),
        "SB3's `DummyVecEnv`",
    ),
    "single-env": _call(
        "Step one Pendulum from `gymnasium.make`",
        *(way("with_gymnasium.single_step", at + PENDULUM) for at in ("pyacrl:pyacrl/", "")),
        "Gymnasium",
    ),
    "import": _call(
        "Start Python and import",
        *(_python("-c", f"import {name}") for name in ("pyacrl", "gymnasium")),
        "Gymnasium",
    ),
    "first-update": _call(
        "Start Python and take one update",
        _python("-c", UPDATE.format("pyacrl", f"'{POLE}', num_envs=1")),
        _python(
            "-c",
            UPDATE.format("stable_baselines3", f"'MlpPolicy', '{POLE}'"),
            needs=("stable_baselines3",),
        ),
        "SB3",
    ),
    "help": _call("`pyacrl --help`", _python("-m", "pyacrl", "--help")),
    "train": _call(f"`pyacrl train {POLE}`, start to end", way("processes.train", POLE)),
}
PHRASES = {  # for the sentence that lists where a peer wins
    "cnn": "training a CNN",
    "make": "making an agent",
    "save": "saving",
    "load": "loading",
    "seed-1000000": "making a million envs",
    "import": "importing",
}
COMPARISONS = [
    Comparison(
        "step",
        "step() of native envs from Python, beside EnvPool and Gymnasium",
        {
            f"{env.lower()}-{count}": _step(env, count)
            for env in ("CartPole", "Pendulum", "Acrobot")
            for count in (8, 256, 4096)
        },
        {"Over the faster": ratio("pyacrl", FASTEST)},
        "step",
        packages=["envpool"],
    ),
    Comparison(
        "gae",
        "gae() beside a jitted JAX scan and Stable-Baselines3",
        {f"{t}x{n}": _gae(t, n) for t, n in ((128, 4), (2048, 1), (128, 4096))},
        {"Over the faster": ratio("pyacrl", FASTEST)},
        "gae",
        packages=SB3_PACKAGES,
    ),
    Comparison(
        "predict",
        "Greedy actions from a loaded policy, an agent and Stable-Baselines3",
        {
            "cartpole": _predict(POLE, 1),
            "pendulum": _predict(PENDULUM, 1),
            "batch": _predict(PENDULUM, 10_000),
        },
        {"`load_policy` over SB3": ratio("`load_policy`", SB3)},
        "predict",
        ("`load_policy`", "An agent"),
        SB3_PACKAGES,
    ),
    Comparison(
        "run-folder",
        "What a run folder adds to a short run",
        {
            "cartpole": _run("PPO's preset for CartPole", POLE),
            "acrobot": _run("PPO's preset for Acrobot", "Acrobot-v1"),
            "a2c": _run(
                "A2C on 8 CartPoles, 500,000 steps", POLE, "A2C", num_envs=8, total_steps=500_000
            ),
        },
        {"Added": _added},
        "run-folders",
    ),
    Comparison(
        "other-calls",
        "Each other call that users make, beside a peer's fastest way",
        OTHER_CALLS,
        {"Ratio": ratio("pyacrl", "Peer"), "Which peer": lambda row: row["way"].get("Peer", "")},
        "other-calls",
        packages=(*SB3_PACKAGES, "envpool"),
        phrases=PHRASES,
    ),
]
SUITES = [each.suite() for each in COMPARISONS]
