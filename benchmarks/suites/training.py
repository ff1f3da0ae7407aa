"""Training on native envs, beside other libraries."""

from dataclasses import replace

from benchmarks import bars, machine, text
from benchmarks.charts import Chart
from benchmarks.results import Record
from benchmarks.versus import SB3, Case, Comparison, in_jax, memory, on_any_threads, ratio, sb3, way
from benchmarks.workloads import BIG, LEAN, PPO, SMALL, WIDE, Workload, remembering

SB3_PACKAGES = ("stable-baselines3", "sb3-contrib")
SGEMM_SIZE = 2048
AUTOGRAD = "pyacrl, torch engine"


def _net(workload: Workload) -> str:
    return f"{'-'.join(map(str, workload.hidden))} {workload.activation.replace('relu', 'ReLU')}"


def _ppo(workload: Workload) -> Case:
    contenders = {
        "pyacrl": way("with_pyacrl.ppo", workload),
        "rejax": in_jax("with_rejax.ppo", workload, needs=["rejax"]),
        SB3: sb3("training", workload),
        AUTOGRAD: way("with_pyacrl.ppo", workload, engine="torch"),
    }
    goals = [("pyacrl", "rejax", 2 if workload is BIG else 5)]
    if workload is LEAN:
        needs = "rltools", "scipy_openblas32"
        contenders["RLtools"] = way("with_rltools.ppo", workload, needs=needs)
        goals.append(("pyacrl", "RLtools", 2.5))
    return Case({"Workload": f"`{workload.name}`"}, contenders, workload.steps, goals)


def _workloads(_: Record) -> str:
    lines = [{"Workload": f"`{each.name}`", **each.cells, "Networks": _net(each)} for each in PPO]
    return text.table([*lines[0]], (line.values() for line in lines))


def _share_of_sgemm(record: Record) -> str:
    limit = 2 * SGEMM_SIZE**3 / record.others["sgemm"]["sgemm"]["seconds"]["torch"]
    rates = [w.flops / record[w.name]["seconds"]["pyacrl"] for w in PPO if w.name in record]
    return f"{text.span([100 * rate / limit for rate in rates])}% of the {limit / 1e9:,.0f} GFLOP/s"


def _chart(record: Record) -> Chart:
    panels = {
        f"{w.name}: {w.cells['Env']}, {w.num_envs:,} env{'s' * (w.num_envs > 1)}, {_net(w)}": (
            bars.of(record[w.name], ["pyacrl", "RLtools", "rejax", SB3])
        )
        for w in PPO
        if w.name in record
    }
    return bars.chart("PPO", record, panels)


def _other(title: str, workload: Workload, algorithm: str, goal: float, *needs: str) -> Case:
    contenders = {
        "pyacrl": way("with_pyacrl.training", workload, algorithm=algorithm, needs=needs),
        SB3: sb3("training", workload, algorithm=algorithm, needs=needs),
    }
    cells = {"Algorithm": title, **dict([*workload.cells.items()][:2])}
    return Case(cells, contenders, workload.steps, [("pyacrl", SB3, goal)])


def _memory(title: str, workload: Workload, goal: float = 2) -> tuple[str, Case]:
    contenders = {
        "pyacrl": way("with_pyacrl.ppo", workload),
        "JAX": in_jax("with_jax.recurrent_ppo", workload),
    }
    cells = {"Memory": title, **dict([*workload.cells.items()][1:])}
    return workload.name, Case(cells, contenders, workload.steps, [("pyacrl", "JAX", goal)])


def _layer(title: str, **options: object) -> Case:
    workload = Workload("96-48", "CartPole-v1", 256, 32, 4, 2048, hidden=(96, 48))
    contenders = {
        "With it": way("with_pyacrl.ppo", workload, **options),
        "With tanh alone": way("with_pyacrl.ppo", workload),
    }
    return Case({"Layer": title}, contenders, workload.steps, [(*contenders, 0.8)])


def _own_module(keyword: str) -> Case:
    workload = Workload("own", "CartPole-v1", 64, 32, 4, 512, hidden=())
    contenders = {
        name: way("with_torch.own_module", workload, keyword, compiles)
        for name, compiles in (("pyacrl", False), ("With `compile=True`", True))
    }
    peer = way("with_torch.own_module_in_sb3", workload, needs=["sb3_contrib"])
    return Case(
        {"Given as": f"`{keyword}=`"}, contenders | {SB3: on_any_threads(peer)}, workload.steps
    )


def _population() -> Case:
    workload = replace(SMALL, agents=32)
    contenders = {
        "pyacrl": way("with_pyacrl.population", workload),
        "rejax": in_jax("with_rejax.population", workload, needs=["rejax"]),
    }
    goals = [("pyacrl", "rejax", 3)]
    return Case({"Agents": "32 of `small`"}, contenders, workload.steps, goals, is_fresh=True)


def _ranks(workload: Workload, *goal: float) -> Case:
    alone = way("with_pyacrl.training", workload)
    ranks = way("processes.together", alone, machine.core_count(), as_ranks=True)
    contenders = {"One process": alone, "A rank on each core": ranks}
    goals = [("A rank on each core", "One process", each) for each in goal]
    return Case(
        {"Networks": _net(workload), **dict([*workload.cells.items()][1:])},
        contenders,
        workload.steps,
        goals,
    )


PPO_TABLE = Comparison(
    "ppo",
    "PPO on five workloads, beside rejax, RLtools and Stable-Baselines3",
    {workload.name: _ppo(workload) for workload in PPO},
    {
        "Over rejax": ratio("pyacrl", "rejax"),
        "Over RLtools": ratio("pyacrl", "RLtools"),
        "Over SB3": ratio("pyacrl", SB3),
    },
    "training",
    packages=(*SB3_PACKAGES, "rltools", "scipy-openblas32"),
)
AUTOGRAD_TABLE = replace(
    PPO_TABLE,
    anchor="your-own-modules",
    ours=(AUTOGRAD,),
    phrases={"": "training through autograd against a compiled peer"},
    columns={"Over SB3": ratio(AUTOGRAD, SB3), "Over rejax": ratio(AUTOGRAD, "rejax")},
)
COMPARISONS = [
    Comparison(
        "algorithms",
        "A2C, TRPO, and PPO on MuJoCo, beside Stable-Baselines3",
        {
            "a2c": _other("A2C", Workload("a2c", "CartPole-v1", 8, 5), "A2C", 50),
            "trpo": _other("TRPO", Workload("trpo", "CartPole-v1", 8, 256), "TRPO", 10),
            "mujoco": _other(
                "PPO", Workload("mujoco", "HalfCheetah-v5", 1, 2048, 10, 64), "PPO", 10, "mujoco"
            ),
        },
        {"Ratio": ratio("pyacrl", SB3)},
        "training",
        packages=(*SB3_PACKAGES, "mujoco"),
    ),
    Comparison(
        "memory",
        "PPO with an LSTM, a GRU or a minGRU, beside a jitted JAX PPO",
        dict(
            [
                _memory("GRU 128", remembering("gru", "gru", 128, 64, 128, 4, 2048)),
                _memory("LSTM 64", remembering("lstm", "lstm", 64, 16, 32, 4, 256), 3),
                _memory(
                    "two minGRU layers of 64",
                    remembering("mingru", "mingru", 64, 256, 32, 4, 2048, recurrent_layers=2),
                ),
                _memory("GRU 20", remembering("narrow-gru", "gru", 20, 1024, 16, 4, 4096)),
                _memory("LSTM 512", remembering("wide-lstm", "lstm", 512, 32, 64, 4, 1024)),
                _memory("LSTM 100", remembering("long-lstm", "lstm", 100, 4, 512, 4, 1024)),
            ]
        ),
        {"Ratio": ratio("pyacrl", "JAX")},
        "layers-and-memory",
    ),
    Comparison(
        "layers",
        "Other activations and layer norm, beside tanh",
        {
            "elu": _layer("ELU", activation="elu"),
            "silu": _layer("SiLU", activation="silu"),
            "gelu": _layer("GELU", activation="gelu"),
            "layer-norm": _layer("layer norm, then tanh", layer_norm=True),
        },
        {"Ratio": ratio("With it", "With tanh alone")},
        "layers-and-memory",
    ),
    Comparison(
        "own-modules",
        "A torch module of your own, with and without torch.compile",
        {keyword: _own_module(keyword) for keyword in ("policy", "encoder")},
        {"Over SB3": ratio("pyacrl", SB3)},
        "your-own-modules",
        phrases={"": "training a module of your own"},
        packages=SB3_PACKAGES,
    ),
    Comparison(
        "population",
        "32 agents at once, beside rejax under vmap",
        {"32-small": _population()},
        {
            "Ratio": ratio("pyacrl", "rejax"),
            "pyacrl's memory": memory("pyacrl"),
            "rejax's memory": memory("rejax"),
        },
        "populations",
    ),
    Comparison(
        "ranks",
        "A rank on each core, beside one process on them all",
        {
            "256-256": _ranks(replace(WIDE, hidden=(256, 256)), 0.8),
            "64-64": _ranks(WIDE),
            "64-64-small": _ranks(replace(SMALL, num_envs=16, batch_size=256)),
        },
        {"Ratio": ratio("A rank on each core", "One process")},
        "ranks",
    ),
    Comparison(
        "sgemm",
        "torch's matrix product, the limit on any network's speed",
        {
            "sgemm": Case(
                {"Size": f"{SGEMM_SIZE:,}"}, {"torch": way("with_torch.sgemm", SGEMM_SIZE)}
            )
        },
        {},
    ),
]
SUITES = [
    PPO_TABLE.suite(
        {
            "table": lambda record: PPO_TABLE.table(record, "pyacrl", "rejax", "RLtools", SB3),
            "torch-engine": lambda record: AUTOGRAD_TABLE.table(record, AUTOGRAD, SB3, "rejax"),
            "workloads": _workloads,
            "share-of-sgemm": _share_of_sgemm,
        },
        charts={"speed.png": _chart},
    ),
    *(each.suite() for each in COMPARISONS),
]
COMPARISONS += [PPO_TABLE, AUTOGRAD_TABLE]
