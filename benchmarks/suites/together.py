"""Features in combination, through the library and the command line, at two sizes."""

from dataclasses import replace
from typing import Any

from benchmarks import text
from benchmarks.results import Row
from benchmarks.text import TIMES
from benchmarks.versus import Case, Comparison, ratio, way
from benchmarks.worker import Way
from benchmarks.workloads import INVENTORY, KEY_DOOR, Workload

ALL, PLAIN, COMMAND = "Together", "Plain", "Command"
SIZES = {"small": 10, "large": 200}  # envs; like the other sizes here, nothing was tuned to them
N_STEPS, EPOCHS, MINIBATCHES, HIDDEN = 50, 4, 2, (80, 48)
EVAL_ROLLOUTS, EVAL_EPISODES = 4, 10


def _workload(env: str, num_envs: int, **others: Any) -> Workload:
    batch = num_envs * N_STEPS // MINIBATCHES
    return Workload(env, env, num_envs, N_STEPS, EPOCHS, batch, hidden=HIDDEN, **others)


def _case(
    title: str, workload: Workload, ways: tuple[Way, Way], total: int, unit: int, **flags: Any
) -> Case:
    """The command trains for `total` steps in all, with the same settings."""
    given = workload.settings | workload.memory | {"num_envs": workload.num_envs} | flags
    given |= {"total_steps": total // workload.agents, "seeds": workload.agents, "seed": 0}
    words = [workload.env_id, "--no-preset", "--device", "cpu", "--hidden", *map(str, HIDDEN)]
    for name, value in ({"eval_episodes": 0} | given).items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    command = way("processes.train", *words, needs=ways[0].needs)
    size = f"{workload.agents} {TIMES} " * (workload.agents > 1) + str(workload.num_envs)
    cells = {"Features": title, "Envs": size}
    contenders = dict(zip((ALL, PLAIN), ways, strict=True))
    return Case(cells, contenders, unit, once={COMMAND: command}, notes={"command_steps": total})


def _memory(envs: int) -> Case:
    plain = _workload(INVENTORY, envs)
    full, jit = replace(plain, recurrent="lstm"), {"vectorization_mode": "jit"}
    ways = tuple(way("with_pyacrl.training", w, needs=["numba"], **jit) for w in (full, plain))
    flags = {"shared": True, "sequence_length": N_STEPS, **jit}
    return _case("compiled, masks, LSTM", full, ways, 400_000, full.steps, **flags)


def _evaluation(envs: int) -> Case:
    workload, workers = _workload(INVENTORY, envs), {"vectorization_mode": "async"}
    unit = EVAL_ROLLOUTS * workload.steps
    scoring = {"eval_every": unit, "eval_episodes": EVAL_EPISODES}
    ways = tuple(
        way("with_pyacrl.training", workload, EVAL_ROLLOUTS, each, **workers)
        for each in (scoring, {})
    )
    return _case("workers, `info`, evaluation", workload, ways, 80_000, unit, **workers, **scoring)


def _population(envs: int) -> Case:
    workload, jit = _workload(KEY_DOOR, envs, agents=6), {"vectorization_mode": "jit"}
    rollouts = 600_000 // workload.steps
    ways = tuple(
        way("with_pyacrl.population", workload, rollouts, saves, needs=["numba"], **jit)
        for saves in (True, False)
    )
    return _case("population, compiled, run folders", workload, ways, 1_800_000, 600_000, **jit)


def _game(envs: int) -> Case:
    workload = _workload("mpe2.simple_spread_v4:parallel_env", envs // 5)
    options = {"vectorization_mode": "async", "critic_only": ("state",)}
    ways = (
        way("with_pyacrl.training", workload, needs=["mpe2"], **options),
        way("with_gymnasium.game", workload, needs=["mpe2"]),
    )
    flags = options | {"critic_only": "state"}
    return _case("game, workers, central critic", workload, ways, 24_000, workload.steps, **flags)


def _mixed(envs: int) -> Case:
    workload = _workload("benchmarks.contenders.envs:PricedInventory", envs)
    plain, jit = _workload(INVENTORY, envs), {"vectorization_mode": "jit"}
    ways = tuple(way("with_pyacrl.training", w, needs=["numba"], **jit) for w in (workload, plain))
    return _case("compiled, masks, mixed actions", workload, ways, 400_000, workload.steps, **jit)


def _command(row: Row) -> str:
    if COMMAND not in row["seconds"]:
        return ""
    return f"{text.duration(row['seconds'][COMMAND])} for {text.rate(row['command_steps'])}"


def _overhead(row: Row) -> str:
    if not {ALL, COMMAND} <= {*row["seconds"]}:
        return ""
    training = row["seconds"][ALL] * row["command_steps"] / row["steps"]
    return f"{row['seconds'][COMMAND] - training:.1f} s"


KINDS = {
    "memory": _memory,
    "evaluation": _evaluation,
    "population": _population,
    "game": _game,
    "mixed": _mixed,
}
COMPARISONS = [
    Comparison(
        "together",
        "Features in combination, through the library and the command line",
        {f"{kind}-{size}": make(n) for kind, make in KINDS.items() for size, n in SIZES.items()},
        {"Ratio": ratio(ALL, PLAIN), "`pyacrl train`": _command, "Beyond training": _overhead},
        "features-together",
        packages=("numba", "pettingzoo", "mpe2"),
    )
]
SUITES = [each.suite() for each in COMPARISONS]
