"""The env's own numbers and the user's, from an iteration to the files, the plot and the line."""

import csv
import itertools
import math
import pickle
import re
import socket
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pyacrl
from pyacrl.records.logs import Log, read_curve
from pyacrl.runs import curves

SMALL = {"n_steps": 12, "hidden": (4,), "seed": 0, "threads": 1}
ODD = [
    "=1+1",
    "+a",
    "-b",
    "@c",
    'a,"b"',
    "two\nlines",
    "cr\r",
    "$x^$",
    "$array",
    "\x1b[2Jé",
    "steps",
]


class Numbered(gymnasium.Env):
    """Episode k lasts three steps, and says k. Other keys come from the ninth on."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, late=("late",), offset=0):
        self.late, self.offset, self.episodes = late, offset, 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 3
        self.episodes += ended
        info = {"k": self.episodes + self.offset if ended else -1000, "is_success": action == 1}
        if self.episodes > 8:
            info |= {key: float(i) for i, key in enumerate(self.late)}
        return np.zeros(1, "f4"), float(action), ended, False, info


def table(folder):
    with open(Path(folder, "metrics.csv"), newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("name", ["PPO", "A3C", "VPG", "NPG"])
def test_info_is_the_mean_over_the_episodes_behind_the_return(name):
    settings = {"PPO": {"n_epochs": 1}, "A3C": {"num_workers": 1}}.get(name, {})
    seen, kind = [], getattr(pyacrl, name)
    kind(Numbered, **SMALL, **settings).learn(60 if name == "NPG" else 360, seen.append)
    for metrics in seen:
        ks = range(max(metrics.episodes - 100, 0) + 1, metrics.episodes + 1)
        assert metrics.info["k"] == pytest.approx(np.mean(ks))
        assert ("late" in metrics.info) == (metrics.episodes > 8)
    assert f"k {seen[-1].info['k']:.4g}" in str(seen[-1]) and "is_success" in seen[-1].brief()


def test_a_checkpoint_and_a_pickle_keep_the_info(tmp_path):
    agent = pyacrl.A2C(lambda: Numbered(ODD), **SMALL).learn(48)
    agent.save(tmp_path / "a")
    loaded = pyacrl.load(tmp_path / "a", lambda: Numbered(ODD))
    assert (
        loaded.metrics.info == agent.metrics.info == pickle.loads(pickle.dumps(agent.metrics)).info
    )
    assert loaded.learn(12).metrics.info["k"] == pytest.approx(np.mean([*range(1, 17), 1, 2, 3, 4]))


def test_keys_that_come_late_and_hold_anything_reach_every_output(run, capsys):
    seen, agent = [], pyacrl.A2C(lambda: Numbered([*ODD, "\udc80"]), **SMALL)
    agent.learn(36, seen.append, out="a", tensorboard=True)
    assert "\x1b[2J" not in capsys.readouterr().out and str(agent.metrics).isprintable()
    path = Path("a/metrics.csv")  # as a spreadsheet saves it
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b",\n", b",\r\n"))
    agent.learn(12, [lambda _: agent.log("=mine", 7), seen.append], out="a", tensorboard=True)

    rows, board = table("a"), EventAccumulator("a/tensorboard").Reload()
    assert not any(name.startswith(tuple("=+-@")) for name in rows[0])
    assert [float(row["info/k"]) for row in rows] == [each.info["k"] for each in seen]
    assert [row["logged/=mine"] for row in rows] == ["", "", "", "7"]
    for i, key in enumerate(ODD):
        assert [row[f"info/{key}"] for row in rows] == ["", "", str(i), str(i)]
        assert [(x.step, x.value) for x in board.Scalars(f"info/{key}")] == [(36, i), (48, i)]
        assert read_curve(Path("a"), f"info/{key}") == [(36, i), (48, i)]

    pyacrl.A2C(Numbered, **SMALL).learn(12, out="b")  # which has no such column
    (axes,) = curves.draw(curves.find_groups([Path()], "$x^$"), "$x^$").axes
    assert axes.lines[0].get_xydata().tolist() == [[36, 7], [48, 7]]
    assert "Numbered" in axes.get_title("left") and run("plot . --metric $x^$")[0] == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_log_holds_what_was_written_through_new_columns_and_kills(seed, tmp_path):
    random, wanted, steps = np.random.default_rng(seed), [], 0
    for _ in range(4):
        log = Log(tmp_path)
        log.start(["steps"], steps, False)
        for steps in range(steps + 1, steps + 6):  # noqa: B020
            names = random.choice(ODD[:-1], 2).tolist()
            wanted.append({"steps": steps} | dict.fromkeys(names, steps / 4))
            log.write(wanted[-1])
        with pytest.raises(RuntimeError, match="another process"):
            Log(tmp_path)
        log.close()
        with open(tmp_path / "metrics.csv", "ab") as file:
            file.write(b"99,0.")
        steps -= int(random.integers(3))
        del wanted[steps:]
    (log := Log(tmp_path)).start(["steps"], steps, False)
    log.close()
    assert [{k: float(x) for k, x in row.items() if x} for row in table(tmp_path)] == wanted


def logging_agent(kind, env="CartPole-v1", **settings):
    class Logging(kind):
        def loss(self, batch):
            loss = super().loss(batch)
            self.log("again", loss.entropy)
            self.log("size", len(batch.returns))
            return loss

    return Logging(env, **SMALL | settings)


@pytest.mark.parametrize("name", ["PPO", "A3C", "REINFORCE"])
def test_a_loss_logs_means_over_its_minibatches(name, device):
    settings = {"batch_size": 5, "target_kl": 1e-4, "learning_rate": 0.01} if name == "PPO" else {}
    settings |= {} if name == "A3C" else {"device": device}
    seen = []
    logging_agent(getattr(pyacrl, name), **settings).learn(72, seen.append)
    for metrics in seen:
        assert metrics.logged["again"] == pytest.approx(metrics.entropy)
        assert name != "A3C" or metrics.logged["size"] == 12


def test_sums_on_a_card_skip_the_steps_after_a_stop():
    logbook = pyacrl.A2C("CartPole-v1").trainer.learner.logbook
    for _ in range(2):
        logbook.stopped = torch.zeros((), dtype=torch.float64)
        for value in (torch.tensor([1.0, 3.0], requires_grad=True), 4):
            logbook.add("a", value)
        logbook.stopped += 1
        logbook.add("a", torch.tensor(math.nan))
        assert logbook.take_all() == {"a": (6, 2)}
    assert logbook.take_all() == {}


@pytest.mark.parametrize("name", ["A2C", "A3C"])
def test_what_a_callback_logs_between_two_rows_is_not_lost(name, tmp_path):
    def log(metrics):
        if (count := next(counter)) in (1, 2, 5):
            agent.log("rare", np.float32(count))

    agent, counter, seen = getattr(pyacrl, name)("CartPole-v1", **SMALL), itertools.count(1), []
    agent.log("before", True)
    agent.learn(144, [log, seen.append], out=tmp_path, log_every=48)
    assert [row["logged/rare"] for row in table(tmp_path)] == ["1.5", "5", ""]
    assert [each.logged for each in seen[:3]] == [{"before": 1, "rare": 1}, {"rare": 2}, {}]
    for name, value in (("a", "text"), (1, 1)):
        with pytest.raises(TypeError, match="must be a"):
            agent.log(name, value)


def numbers_of_rank(rank):
    def make():
        return Numbered(["late"] * rank, offset=10 * rank)

    agent = logging_agent(pyacrl.A2C, make, num_envs=2)
    agent.log("rank", rank)
    logged = agent.learn(24).metrics.logged
    return agent.learn(48).metrics.info, logged


@pytest.mark.filterwarnings("ignore")
def test_the_docs_callback_for_mlflow_logs_every_number(monkeypatch, tmp_path):
    def refuse(*arguments):
        reached.append(arguments)
        raise OSError("this test is offline")

    reached, names = [], {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # which the block's own call replaces
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    page = (Path(__file__).parents[1] / "docs/runs.md").read_text("utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)

    mlflow, metrics = names["mlflow"], names["agent"].metrics
    run = mlflow.last_active_run()
    assert run.data.metrics == pytest.approx(metrics.scalars()) and not reached
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "eval/return")
    assert [each.step for each in history] == [2048, 4096] and run.data.params["n_steps"] == "128"
