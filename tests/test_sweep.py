"""`pyacrl sweep`, on a bandit whose best settings are known and on CartPole."""

import csv
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import pyacrl
from pyacrl.cli import main
from pyacrl.cli import sweep as sweep_command
from pyacrl.config import CONFIGS
from pyacrl.runs.job import read_values
from pyacrl.runs.sweep.plan import Plan, held, parse_duration
from pyacrl.runs.sweep.ranges import default_ranges, parse_ranges

optuna = pytest.importorskip("optuna")
pytest.importorskip("matplotlib")

QUICK = "--hidden 8 --eval-episodes 5 --seeds 2 --final-seeds 2 --jobs 1 --total-steps"
CARTPOLE = f"sweep CartPole-v1 {QUICK} 5120"
hooks = []  # each is called when a `Bandit` is made


class Bandit(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(4)

    def __init__(self, is_broken=False):
        self.is_broken = is_broken
        for hook in hooks:
            hook()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.is_broken:
            raise RuntimeError("the lever came off")
        return 0, float(action == 2), True, False, {}


BANDIT = f"sweep test_sweep:Bandit --no-preset --n-steps 16 --n-epochs 1 {QUICK} 160"


def rows(folder):
    with open(f"{folder}/trials.csv") as file:
        return sorted(csv.DictReader(file), key=lambda row: int(row["trial"]))


def trials(journal):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal))
    return optuna.load_study(study_name="pyacrl", storage=storage).trials


def test_scores_are_those_of_plain_runs_and_train_takes_the_winner(run):
    code, output, _ = run(f"{CARTPOLE} --trials 4 --seed 7 --gamma 0.97 --out a")
    assert code == 0 and Path("a/sweep.png").read_bytes().startswith(b"\x89PNG")
    table, names = rows("a"), [*Plan.read(Path("a")).ranges]
    assert len(table) == 4 and "gamma" not in names

    def plain(seeds, **settings):
        common = {"total_steps": 5120, "hidden": (8,), "gamma": 0.97} | settings
        agents = [pyacrl.PPO.from_preset("CartPole-v1", seed=seed, **common) for seed in seeds]
        return [agent.learn().evaluate(5).mean for agent in agents]

    assert float(table[0]["score"]) == np.mean(plain([7, 8]))  # the starting settings come first
    best = max(table, key=lambda row: float(row["score"]))
    settings = {name: json.loads(best[name]) for name in names}
    assert float(best["score"]) == np.mean(plain([7, 8], **settings))
    fresh = {"seeds": [9, 10], "winner": plain([9, 10], **settings), "start": plain([9, 10])}
    assert json.loads(Path("a/scores.json").read_text()) == fresh

    assert "pyacrl train --config a/best.toml" in output
    assert run("train --config a/best.toml --seed 9 --out b")[0] == 0
    assert json.loads(Path("b/score.json").read_text())["mean"] == fresh["winner"][0]


@pytest.mark.parametrize("option", ["--pruning", "--no-pruning"])
def test_a_windows_file_of_ranges_finds_the_rate_that_learns_and_poor_trials_are_pruned(
    run, option
):
    text = (
        'learning-rate = [1e-9, 0.3]\r\nhidden = [[4], [8, 8]]\r\nmax_grad_norm = ["None", 1]\r\n'
    )
    Path("r.toml").write_text(text + "[n_epochs]\r\nlow = 1\r\nhigh = 3\r\n", "utf-8-sig")
    command = BANDIT.replace("--hidden 8", "").replace("--n-epochs 1", "")
    assert run(f"{command} --ranges r.toml --trials 16 {option} --out a")[0] == 0
    table, best = rows("a"), read_values(Path("a/best.toml"))
    assert best["learning_rate"] == 0.3
    assert {row["n_epochs"] for row in table} == {"1", "2", "3"}
    assert {row["hidden"] for row in table} == {"[4]", "[8, 8]"}
    assert {row["max_grad_norm"] for row in table} == {"", "1"}
    pruned = [t for t in trials("a/study.journal") if t.state.name == "PRUNED"]
    assert bool(pruned) == (option == "--pruning")
    assert [str(t.number) for t in pruned] == [x["trial"] for x in table if x["state"] == "pruned"]


def test_a_resumed_sweep_draws_what_an_unbroken_one_would(run):
    assert run(f"{CARTPOLE} --trials 4 --out whole")[0] == 0
    assert run(f"{CARTPOLE} --trials 2 --out parts")[0] == 0
    assert run("sweep --resume parts --trials 3 --jobs 1")[0] == 0
    assert run(f"{CARTPOLE} --trials 4 --out parts --resume")[0] == 0
    whole, parts = ([row | {"seconds": 0} for row in rows(each)] for each in ("whole", "parts"))
    assert whole == parts
    code, _, errors = run(f"{CARTPOLE} --gamma 0.5 --out parts --resume")
    assert code == 2 and "has gamma 0.98, not 0.5" in errors
    with held(Path("parts")):
        assert "another process is sweeping" in run("sweep --resume parts")[2]


def test_after_a_kill_the_trials_under_way_are_tried_again(run):
    command = CARTPOLE.replace("--jobs 1", "--jobs 2").replace("5120", "51200").split()
    command = [sys.executable, "-m", "pyacrl", *command, "--trials", "1000", "--out", "a"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            next(line for line in process.stdout if line.startswith(b"Trial"))
            while True:  # for a moment with a trial in training, and the journal's lock free
                os.killpg(process.pid, signal.SIGSTOP)
                running = [t for t in trials("a/study.journal") if t.state.name == "RUNNING"]
                is_locked = os.path.lexists("a/study.journal.lock")
                if running and all(t.intermediate_values for t in running) and not is_locked:
                    break
                os.killpg(process.pid, signal.SIGCONT)
                time.sleep(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    count = len(trials("a/study.journal"))
    assert run(f"sweep --resume a --trials {count} --jobs 1")[0] == 0
    after = trials("a/study.journal")
    assert len(rows("a")) == count and not any(t.state.name == "RUNNING" for t in after)
    assert [t.params for t in after[count:]] == [t.params for t in running]


def test_a_signal_stops_it_and_loses_no_trial(run, monkeypatch):
    made = []

    def count():
        made.append(None)
        if len(made) == 7:  # in the second trial
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr("test_sweep.hooks", [count])
    code, _, errors = run(f"{BANDIT} --trials 3 --out a")
    assert code == 143 and "pyacrl sweep test_sweep:Bandit --resume a" in errors
    assert len(rows("a")) == 1 and not Path("a/scores.json").exists()
    assert "imports a module" in run("sweep --resume a")[2]
    assert run("sweep test_sweep:Bandit --resume a --jobs 1")[0] == 0
    assert [row["state"] for row in rows("a")] == ["complete"] * 3


def test_a_budget_of_time_counts_what_earlier_starts_have_spent(run, monkeypatch):
    clock = [1e9]  # each env that is made takes a minute, so a trial takes four
    monkeypatch.setattr(time, "time", lambda: clock[0])
    monkeypatch.setattr("test_sweep.hooks", [lambda: clock.__setitem__(0, clock[0] + 60)])
    code, _, errors = run(f"{BANDIT} --time 1m --out a")
    assert code == 2 and "no trial has finished in 60 seconds" in errors
    clock[0] += 86_400
    assert run("sweep test_sweep:Bandit --resume a --time 11m --jobs 1")[0] == 0
    assert [float(row["seconds"]) for row in rows("a")] == [360, 600]
    assert [parse_duration(each) for each in ("90", "1.5h", "2 M")] == [90, 5400, 120]


@pytest.mark.parametrize("storage", ["shared.journal", "sqlite:///shared.db"])
def test_two_machines_share_one_budget_and_a_third_with_other_settings_is_refused(
    run, storage, monkeypatch
):
    lock, parse = threading.Lock(), sweep_command.parse

    def parse_alone(arguments):  # it redirects stderr, which two machines would not share
        with lock:
            return parse(arguments)

    monkeypatch.setattr(sweep_command, "parse", parse_alone)
    command, codes = f"{CARTPOLE} --trials 6 --storage {storage}", []
    threads = [
        threading.Thread(
            target=lambda x: codes.append(main(x.split())), args=[f"{command} --out {x}"]
        )
        for x in "ab"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert codes == [0, 0]
    assert "name its --storage again" in run("sweep --resume a")[2]
    assert run(f"sweep --resume a --storage {storage} --jobs 1")[0] == 0
    assert len(table := rows("a")) == 6 == len({row["learning_rate"] for row in table})
    assert not any(storage.encode() in path.read_bytes() for path in Path("a").iterdir())

    code, _, errors = run(f"{command} --normalize --out c")
    assert code == 2 and "has normalize False, not True" in errors and not Path("c").exists()


def test_a_database_that_another_machine_is_still_making_is_tried_again(run, monkeypatch):
    real, waits = optuna.storages.RDBStorage.__init__, []

    def contended(self, *arguments):
        if len(waits) < 3:
            raise RuntimeError("the table exists already")
        real(self, *arguments)

    monkeypatch.setattr(optuna.storages.RDBStorage, "__init__", contended)
    monkeypatch.setattr(time, "sleep", waits.append)
    assert run(f"{BANDIT} --trials 1 --storage sqlite:///shared.db --out a")[0] == 0
    assert len(set(waits)) > 1


def test_some_failures_are_noted_and_nothing_but_failures_is_an_error(run):
    Path("r.toml").write_text('network = ["mlp", "cnn"]')  # a bandit has no images
    assert run(f"{BANDIT} --ranges r.toml --trials 8 --out a")[0] == 0
    outcomes = {(row["network"], row["state"], row["error"][:10]) for row in rows("a")}
    assert outcomes == {("mlp", "complete", ""), ("cnn", "failed", "ValueError")}
    code, _, errors = run(f"{BANDIT} --env-kwargs is_broken=True --out b")
    assert code == 2 and "the lever came off" in errors and len(rows("b")) == 5


@pytest.mark.parametrize("algorithm", CONFIGS)
def test_the_default_ranges_suit_each_algorithm_and_hold_its_own_settings(algorithm):
    config = CONFIGS[algorithm]()
    for name, each in parse_ranges(default_ranges(config, True, []), config).items():
        trial = optuna.trial.FixedTrial({name: each.nearest(getattr(config, name))})
        assert each.draw(trial, name) == getattr(config, name)


@pytest.mark.parametrize(
    ("ranges", "options", "said"),
    [
        ("gama = [0.9]", "", "did you mean 'gamma'? (in r.toml)"),
        ("gamma = [0.9, 2]", "", "gamma must be between 0 and 1"),
        ("gamma = 0.9", "", "a list of choices or a table"),
        ("gamma = {low = 1, high = 0.5}", "", "low below high"),
        ("gamma = {low = 0, high = 1, step = 0.1}", "", "unknown key of gamma 'step'"),
        ("ent_coef = {low = 0, high = 1, log = true}", "", "low above 0"),
        ("n_steps = {low = 1.5, high = 8}", "", "must be an integer"),
        ("seed = [1, 2]", "", "seed cannot be tuned"),
        ("", "", "no setting to tune"),
        ("gamma = [0.9]", "--gamma 0.5", "--gamma fixes a setting that r.toml tunes"),
        ("gamma = [0.9]", "--time soon", "such as 90s"),
        ("gamma = [0.9]", "--trials 0", "--trials must be at least 1"),
        ("gamma = [0.9]", "--eval-episodes 0", "--eval-episodes must be at least 1"),
        ("gamma = [0.9]", "--tensorboard", "no effect"),
        ("gamma = [0.9]", "--storage r.toml", "not an Optuna journal"),
        ("gamma = [0.9]", "--storage sqlite:///r.toml", "cannot be opened"),
        ("gamma = [0.9]", "--resume", "no sweep to resume"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, ranges, options, said):
    Path("r.toml").write_text(ranges)
    code, _, errors = run(f"sweep CartPole-v1 --ranges r.toml --out a {options}")
    assert code == 2 and said in errors and errors.count("\n") == 1
    assert os.listdir() == ["r.toml"] and Path("r.toml").read_text() == ranges
