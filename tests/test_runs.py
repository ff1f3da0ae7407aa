"""Run folders, and the commands that read them."""

import csv
import json
import math
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
import time
import tomllib
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pyacrl
from pyacrl import machine
from pyacrl.checkpoint import container
from pyacrl.records import stopping
from pyacrl.records.logs import Log
from pyacrl.runs import curves, statistics
from pyacrl.training import keeping
from pyacrl.training.trainer import Trainer

SMALL = "--n-steps 16 --num-envs 2 --hidden 8 --eval-episodes 3 --threads 1 --algo a2c"
TRAIN = f"train CartPole-v1 {SMALL} --seed 4 --total-steps 1600"


def rows(folder):
    with open(Path(folder, "metrics.csv")) as file:
        return [row | {"steps_per_second": None} for row in csv.DictReader(file)]


def config(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def assert_same_run(one, other):
    assert rows(one) == rows(other)
    ours, theirs = (container.read(Path(x, "latest.safetensors"))["policy"] for x in (one, other))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def after_row(monkeypatch, steps, act):
    write = Log.write

    def write_and_act(log, metrics):
        write(log, metrics)
        if metrics["steps"] == steps:
            monkeypatch.setattr(Log, "write", write)
            act()

    monkeypatch.setattr(Log, "write", write_and_act)


def test_a_run_folder_holds_what_training_in_python_gives(run, monkeypatch):
    monkeypatch.setattr(keeping, "_SAVE_SHARE", math.inf)
    assert run(f"{TRAIN} --out a --tensorboard")[0] == 0
    loaded, seen = pyacrl.load("a"), []
    agent = pyacrl.A2C("CartPole-v1", **vars(loaded.config)).learn(callback=seen.append)
    logged = [float(row["episode_return"] or "nan") for row in rows("a")]
    np.testing.assert_allclose(logged, [each.episode_return for each in seen], rtol=1e-6)
    best = pyacrl.load("a/best.safetensors").metrics.episode_return
    assert best == pytest.approx(np.nanmax(logged))
    assert json.loads(Path("a/score.json").read_text())["mean"] == agent.evaluate(3).mean
    assert json.loads(Path("a/versions.json").read_text())[0]["numpy"] == np.__version__
    events = EventAccumulator("a/tensorboard").Reload().Scalars("entropy")
    assert [(e.step, e.value) for e in events] == [
        (m.steps, pytest.approx(m.entropy)) for m in seen
    ]

    assert run("train --config a/config.toml --out b")[0] == 0
    assert_same_run("a", "b")


def test_no_run_is_overwritten(run):
    for _ in range(2):
        run(TRAIN)
    assert sorted(os.listdir("runs")) == ["CartPole-v1-a2c-1", "CartPole-v1-a2c-2"]
    before = {path: path.read_bytes() for path in Path("runs").glob("*/*")}
    for options, said in [
        ("--out runs/CartPole-v1-a2c-1", "--resume"),
        ("--out runs", "not empty"),
        ("--resume runs/CartPole-v1-a2c-1 --seed 5", "has seed 4, not 5"),
        ("--resume runs/CartPole-v1-a2c-1 --hidden 9", "hidden cannot change"),
    ]:
        code, _, errors = run(f"{TRAIN} {options}")
        assert code == 2 and said in errors
    other = Log(Path("runs/CartPole-v1-a2c-1"))
    assert "another process" in run("train --resume runs/CartPole-v1-a2c-1")[2]
    other.close()
    assert before == {path: path.read_bytes() for path in Path("runs").glob("*/*")}


@pytest.mark.parametrize("number", stopping.SIGNALS)
def test_a_signal_saves_and_the_resumed_run_equals_an_unbroken_one(run, monkeypatch, number):
    handler = signal.getsignal(number)
    run(f"{TRAIN} --out whole")
    after_row(monkeypatch, 640, lambda: signal.raise_signal(number))
    code, _, errors = run(f"{TRAIN} --out parts")
    assert code == 128 + number and "pyacrl train --resume parts" in errors
    assert pyacrl.load("parts").num_timesteps == 640 and signal.getsignal(number) is handler
    assert run("train --resume parts")[0] == 0
    assert_same_run("parts", "whole")


def test_an_iteration_that_does_not_end_is_interrupted_and_saved(run, monkeypatch):
    monkeypatch.setattr(stopping, "_PATIENCE", 0.01)
    after_row(monkeypatch, 640, lambda: (signal.raise_signal(signal.SIGTERM), time.sleep(1000)))
    assert run(f"{TRAIN} --out a")[0] == 143
    assert "Trained 960 steps" in run(f"{TRAIN} --out a --resume")[1]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_signal_that_also_ends_the_envs_processes_is_a_plain_stop(run, monkeypatch):
    def end_all():
        for child in multiprocessing.active_children():
            child.terminate()
        signal.raise_signal(signal.SIGTERM)

    iterate = Trainer.iterate
    monkeypatch.setattr(
        Trainer, "iterate", lambda t, n, f: (n == 64 and end_all(), iterate(t, n, f))
    )
    assert run(f"{TRAIN} --vectorization-mode async --out a")[0] == 143
    assert container.read("a/latest.safetensors")["progress"]["steps"] == 64


def test_rows_that_a_kill_left_past_the_checkpoint_are_not_repeated(run, monkeypatch):
    run(f"{TRAIN} --out whole")
    after_row(monkeypatch, 640, lambda: signal.raise_signal(signal.SIGTERM))
    run(f"{TRAIN} --out parts")
    Path("parts/metrics.csv").write_bytes(Path("whole/metrics.csv").read_bytes()[:-30])
    (partial := Path("parts/.0123.partial")).touch()
    run("train --resume parts")
    assert not partial.exists()
    assert_same_run("parts", "whole")


def test_a_disk_that_fills_up_ends_the_run_with_its_last_checkpoint(run):
    run(f"{TRAIN} --no-preset --out a")
    before, limits = (
        Path("a/latest.safetensors").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (Path("a/metrics.csv").stat().st_size + 20, limits[1])
    )
    try:
        code, _, errors = run("train --resume a --total-steps 3200")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2 and errors.count("\n") == 1 and "too large" in errors
    assert Path("a/latest.safetensors").read_bytes() == before
    run("train --resume a")
    run(f"{TRAIN} --no-preset --total-steps 3.2e3 --out whole")
    assert_same_run("a", "whole")


def test_a_finished_run_goes_on_with_a_larger_budget(run):
    run(f"{TRAIN} --out a")
    assert "raise --total-steps" in run("train --resume a")[1]
    assert "Trained 320 steps" in run("train --resume a --total-steps 1920")[1]
    assert config("a")["total_steps"] == 1920 and rows("a")[-1]["steps"] == "1920"


OWN_ENV = """\
import gymnasium

def short(**keywords):
    return gymnasium.make("Pendulum-v1", max_episode_steps=7, **keywords)

def broken():
    return int("x")

gymnasium.register("Short-v0", short)
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Forgets the module when it is called."""

    def forget():
        sys.modules.pop("my_envs", None)
        gymnasium.registry.pop("Short-v0", None)

    (tmp_path / "my_envs.py").write_text(OWN_ENV)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield forget
    forget()


@pytest.mark.parametrize("env", ["my_envs:short", "my_envs:Short-v0"])
def test_ones_own_env_is_imported_only_when_it_is_named(run, own_module, env):
    assert run(f"train {env} {SMALL} --total-steps 32 --out a")[0] == 0
    own_module()
    assert f"pyacrl train {env} --resume a" in run("train --resume a")[2]
    assert "--env" in run("eval a")[2] and "--env" in run("record a")[2]
    assert run("plot a")[0] == 0 and "my_envs" not in sys.modules
    assert "Trained 32 steps" in run(f"train {env} --resume a --total-steps 64")[1]
    assert "Episode length: 7 " in run(f"eval a --env {env} --episodes 2")[1]
    assert "7 steps" in run(f"record a --env {env}")[1]


def test_a_mistake_in_ones_own_env_is_placed(run, own_module):
    assert run("train my_envs:broken")[2].endswith("my_envs.py, line 7)\n")
    assert "line" not in run("train my_envs:absent")[2]


def test_the_command_line_goes_over_a_windows_config_which_goes_over_the_preset(run):
    lines = ['env = "CartPole-v1"  # é', "total-steps = 1e3", "gamma = 0.9", "n_epochs = 2"]
    text = "\r\n".join([*lines, 'max_grad_norm = "None"'])
    Path("c.toml").write_bytes(text.encode("utf-8-sig"))
    assert run("train --config c.toml --n-epochs 1 --out a --eval-episodes 0")[0] == 0
    wanted = {"total_steps": 1000, "gamma": 0.9, "n_epochs": 1, "max_grad_norm": None}
    wanted["gae_lambda"] = pyacrl.PPO.from_preset("CartPole-v1").config.gae_lambda
    assert wanted.items() <= vars(pyacrl.load("a").config).items()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"lerning_rate = 0.1", "did you mean 'learning_rate'"),
        (b"gamma = 0,9", "line 1"),
        (b'gamma = "0.9"', "gamma must be a number"),
        (b"[ppo]\ngamma = 0.9", "section [ppo]"),
        (b"n_steps = 1\nn-steps = 2", "twice"),
        ("gamma = 0.9".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_gets_its_cause(run, content, said):
    Path("c.toml").write_bytes(content)
    code, _, errors = run("train CartPole-v1 --config c.toml")
    assert code == 2 and said in errors


def test_seeds_stop_together_resume_and_match_single_runs(run, monkeypatch):
    def stop_once_training():
        while not (any(Path("many").glob("*/versions.json")) or over.wait(0.01)):
            pass
        if not over.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(machine, "usable_cores", lambda: 2)  # so that one seed has to wait
    over, common = threading.Event(), f"train CartPole-v1 {SMALL} --no-preset --log-every 3200"
    (watcher := threading.Thread(target=stop_once_training)).start()
    try:
        assert run(f"{common} --seed 4 --seeds 3 --total-steps {10**12} --out many")[0] == 143
    finally:
        over.set()
        watcher.join()
    steps = max(pyacrl.load(each).num_timesteps for each in Path("many").glob("*/latest.*")) + 3200
    monkeypatch.setattr(machine, "usable_cores", lambda: 1)
    code, output, _ = run(f"train --resume many --total-steps {steps}")
    scores = [json.loads(path.read_text())["mean"] for path in Path("many").glob("*/score.json")]
    assert code == 0 and f"over 3 seeds: {statistics.describe_mean(sorted(scores))}" in output
    for seed in (4, 6):
        run(f"{common} --seed {seed} --total-steps {steps} --out {seed}")
        assert_same_run(f"many/seed-{seed}", str(seed))


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (1001, 1.9623)])
def test_intervals_match_the_table_of_students_t(count, t):
    samples = np.random.default_rng(0).normal(size=count)
    wanted = t * samples.std(ddof=1) / math.sqrt(count)
    assert statistics.margin(samples) == pytest.approx(wanted, rel=1e-4)


def test_eval_reports_the_mean_and_its_interval(run):
    run(f"{TRAIN} --out a")
    output = run("eval a --episodes 10 --seed 1 --stochastic")[1]
    shown = re.search(r"10 episodes: (\S+) \(95% confidence interval (\S+) to (\S+);", output)
    returns = pyacrl.load("a").evaluate(10, seed=1, deterministic=False).returns
    wanted = returns.mean() + np.array([0, -1, 1]) * 2.2622 * returns.std(ddof=1) / math.sqrt(10)
    np.testing.assert_allclose([*map(float, shown.groups())], wanted, atol=0.051)


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium.envs:CartPole-v1"])
def test_films_show_the_episode_as_gymnasium_draws_it(run, env):
    run(f"{TRAIN} --out a")
    agent, twin = pyacrl.load("a"), gymnasium.make("CartPole-v1", render_mode="rgb_array")
    for name in ("a.gif", "a.mp4"):
        assert run(f"record a --out {name} --seed 3 --max-steps 6 --env {env}")[0] == 0
    observation = twin.reset(seed=3)[0]
    for _ in range(6):
        observation = twin.step(agent.predict(observation))[0]
    with Image.open("a.gif") as gif:
        shown = [
            (np.array(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(gif)
        ]
    assert sum(duration for _, duration in shown) == 6 * 20 + 500
    first, last = (abs(shown[i][0] - twin.render().astype(int)).max() for i in (0, -1))
    assert last < 32 < first
    assert imageio_ffmpeg.count_frames_and_secs("a.mp4")[0] == 7


def test_an_atari_film_shows_what_the_agent_sees(run):
    pytest.importorskip("ale_py")
    run(f"train ALE/Pong-v5 {SMALL} --network mlp --total-steps 1 --eval-episodes 0 --out a")
    assert run("record a --max-steps 3 --out a.gif")[0] == 0
    with Image.open("a.gif") as gif:
        assert gif.size == (4 * 84, 4 * 84) and len(gif.getcolors()) > 2


def test_an_env_that_cannot_draw_says_so(run):
    run(f"train DeathOvers-v0 {SMALL} --total-steps 32 --out a")
    assert "cannot draw" in run("record a")[2] and not Path("a/latest.gif").exists()


def test_plot_joins_seeds_and_names_what_differs(run):
    for options in ("--seed 1", "--seed 2", "--seed 2", "--seed 3", "--gamma 0.5"):
        run(f"{TRAIN} {options}")
    (axes,) = curves.draw(curves.find_groups([Path("runs")], "entropy"), "entropy").axes
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["A2C gamma=0.99 (3 seeds)", "A2C gamma=0.5"] and len(axes.collections) == 1
    seeds = [
        [float(row["entropy"]) for row in rows(f"runs/CartPole-v1-a2c-{i}")] for i in (1, 2, 4)
    ]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), np.mean(seeds, 0))
    assert run("plot runs")[0] == 0 and Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert "did you mean 'entropy'" in run("plot runs --metric entropie")[2]


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        (f"{TRAIN} --tensorboard", "tensorboard", "tensorboard"),
        ("plot a", "matplotlib.figure", "plot"),
        ("record a", "PIL.Image", "video"),
        ("export a", "onnxscript", "onnx"),
    ],
)
def test_a_missing_package_names_its_extra(run, monkeypatch, command, module, extra):
    run(f"{TRAIN} --out a")
    monkeypatch.setitem(sys.modules, module, None)
    code, _, errors = run(command)
    assert code == 2 and f"pyacrl[{extra}]" in errors
