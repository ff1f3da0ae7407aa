import re
import subprocess
import sys

import pytest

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
