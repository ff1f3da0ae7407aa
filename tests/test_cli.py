import re
import subprocess
import sys

import pytest

import pyacrl
from pyacrl import native
from pyacrl.envs import native_envs

QUICK = "--total-steps 64 --n-steps 16 --num-envs 2 --eval-episodes 3 --threads 1 --seed 4"


def score(output):
    return float(re.search(r"Greedy return over \d+ episodes: (\S+)", output)[1])


def test_train_solves_cartpole_with_the_preset(run):
    code, output, _ = run("train CartPole-v1 --seed 2 --threads 1")
    assert code == 0 and "tuned preset" in output and "fused engine" in output
    assert score(output) >= 475


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("CartPole-v1 --no-preset", "PPO on CartPole-v1 with default settings, seed 4"),
        ("--algo a2c Pendulum-v1 --hidden 8 4 --normalize", "A2C on Pendulum-v1"),
        ("FrozenLake-v1 --engine torch --max-grad-norm None", "torch engine"),
    ],
)
def test_options_reach_the_agent_and_a_seed_repeats(run, options, said):
    (code, output, _), again = (run(f"train {options} {QUICK}") for _ in range(2))
    assert code == 0 and said in output and "Trained 64 steps" in output
    assert score(output) == score(again[1])


def test_help_shows_the_algorithms_own_settings(run):
    assert "--clip-range" in run("train --help")[1]
    code, output, _ = run("train --algo a2c --help")
    assert code == 0 and "--gae-lambda" in output and "--clip-range" not in output


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("", "required"),
        ("trian", "invalid choice"),
        ("train CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --gamma 1.5", "gamma must be between 0 and 1"),
        ("train CartPole-v1 --num-envs 0", "num_envs"),
        ("train CartPole-v1 --gama 0.9", "--gama"),
        ("train CartPole-v1 --algo pop", "--algo"),
        ("train CartPole-v1 --eval-episodes -1", "--eval-episodes"),
        ("train CartPole-v1 --n-steps 2000000000 --num-envs 4096", "GiB"),
        ("train", "name an env"),
        ("train CartPole-v1 --gamma x", "--gamma"),
        ("train CartPole-v1 --activation sine", "--activation"),
        ("train CartPole-v1 --seeds 0", "--seeds"),
        ("train CartPole-v1 --config absent.toml", "absent.toml: No such file"),
        ("train --resume absent", "no run to resume in absent"),
        ("train CartPole-v1 --resume", "--resume FOLDER"),
        ("eval", "required"),
        ("eval absent", "absent: No such file"),
        ("export .", "holds no latest.safetensors"),
        ("plot .", "no run in"),
        ("plot . --out curves.txt", ".png"),
    ],
)
def test_mistakes_get_a_message_and_status_2(run, tmp_path, command, said):
    code, _, errors = run(command)
    assert code == 2 and said in errors and errors.count("\n") == 1
    assert not any(tmp_path.iterdir())


def test_no_help_imports_torch():
    program = """
import contextlib, sys
from pyacrl.cli import main
for command in ("", "train", "eval", "record", "plot", "export"):
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
assert "torch" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.count("usage:") == 6


def test_envs_lists_every_native_env(run):
    code, output, _ = run("envs")
    assert code == 0 and all(env_id in output for env_id in native_envs())


def test_info(run):
    code, output, _ = run("info")
    assert code == 0 and f"instruction set: {native.instruction_set()}" in output
    assert "threads: " in output and "CUDA" in output


@pytest.mark.parametrize("layout", ["site-packages", "linked", "target"])
def test_a_librarys_line_is_never_blamed(run, tmp_path, monkeypatch, layout):
    home = tmp_path / ("packages" if layout == "target" else "elsewhere/site-packages")
    (home / "some-1.dist-info").mkdir(parents=True)
    (home / "some_library.py").write_text("def fail():\n    raise ValueError('no')\n")
    if layout == "target":  # as `pip install --target` leaves it
        (home / "some-1.dist-info/RECORD").write_text("some_library.py,,\n")
    elif layout == "linked":
        (tmp_path / "link").symlink_to(home)
        home = tmp_path / "link"
    (tmp_path / "mine.py").write_text("import some_library\ndef env():\n    some_library.fail()\n")
    monkeypatch.syspath_prepend(home)
    try:
        assert run("train mine:env")[2].endswith("mine.py, line 3)\n")
        assert run("train some_library:fail")[2] == "pyacrl: error: no\n"
    finally:
        del sys.modules["mine"], sys.modules["some_library"]


def test_eval_leaves_the_longest_episode_to_evaluate(run, monkeypatch):
    def evaluate(agent, episodes, **options):
        seen.append(options.get("max_steps", "default"))
        return real(agent, episodes, **options)

    seen, real = [], pyacrl.A2C.evaluate
    pyacrl.A2C("CartPole-v1", seed=0).save("a.safetensors")
    monkeypatch.setattr(pyacrl.A2C, "evaluate", evaluate)
    run("eval a.safetensors"), run("eval a.safetensors --max-steps 900")
    assert seen == ["default", 900]
