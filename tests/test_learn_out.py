"""`learn` with a run folder and scores on the way, and forks."""

import contextlib
import json
import random
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from sameness import weights
from test_lost_data import contents
from test_runs import TRAIN, assert_same_run, config, own_module, rows  # noqa: F401

import pyacrl
from pyacrl.records.logs import read_curve

SMALL = {"n_steps": 16, "num_envs": 2, "hidden": (8,), "threads": 1}
SEEDED = SMALL | {"seed": 4}


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.2))

    def forward(self, observations):
        outputs = self.body(observations)
        return outputs[:, :2], outputs[:, 2]


def noisy():
    """It draws from all three global streams."""

    def noise(reward):
        return reward + random.random() + np.random.random() + float(torch.rand(()))

    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    return gymnasium.wrappers.TransformReward(env, noise)


def test_the_library_keeps_the_commands_folder(run):
    run(f"{TRAIN} --no-preset --eval-every 500 --out command")
    agent = pyacrl.A2C("CartPole-v1", total_steps=1600, **SEEDED)
    agent.learn(out="library", eval_every=500, eval_episodes=3)
    assert_same_run("library", "command")
    for name in ("config.toml", "score.json", "versions.json"):
        assert Path("library", name).read_text() == Path("command", name).read_text()
    assert [x for x, _ in read_curve(Path("command"), "eval/return")] == [512, 1024, 1504, 1600]


@pytest.mark.parametrize("name", ["PPO", "A3C", "TRPO", "REINFORCE"])
def test_the_best_checkpoint_is_the_one_that_scored_best(name, tmp_path):
    def harder():
        return gymnasium.make("CartPole-v1", max_episode_steps=60, sutton_barto_reward=False)

    agent, seen = getattr(pyacrl, name)("CartPole-v1", learning_rate=0.05, **SEEDED), []
    for _ in range(2):
        agent.learn(192, seen.append, out=tmp_path, eval_every=64, eval_env=harder, eval_episodes=2)
    scores = {each.steps: each.evaluation.mean for each in seen if each.evaluation}
    assert read_curve(tmp_path, "eval/return") == [*scores.items()] and len(scores) > 3
    best = pyacrl.load(tmp_path / "best.safetensors")
    assert best.num_timesteps == max(scores, key=lambda steps: (scores[steps], steps))
    assert best.evaluate(2, harder).mean == max(scores.values())
    assert pyacrl.load(tmp_path).evaluate(2, harder).mean == scores[agent.num_timesteps]

    before = (tmp_path / "best.safetensors").read_bytes()
    agent.learn(64, out=tmp_path)  # without scores, nothing can beat it
    assert (tmp_path / "best.safetensors").read_bytes() == before


@pytest.mark.parametrize("case", ["native", "recurrent", "own", "elsewhere"])
def test_scoring_and_keeping_change_no_bit(case, tmp_path):
    def train(**options):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        settings = (
            SEEDED | {"normalize": True} | {"recurrent": "gru"} if case == "recurrent" else SEEDED
        )
        if case == "own":
            settings = {"policy": Own(), "n_steps": 32, "seed": 0}
        agent = pyacrl.A2C("CartPole-v1" if case in ("native", "recurrent") else noisy, **settings)
        return weights(agent.learn(160, **options))

    scoring = {
        "eval_every": 32,
        "eval_episodes": 2,
        "eval_env": noisy if case == "elsewhere" else None,
    }
    assert train(out=tmp_path, **scoring).equal(train())


def test_the_workers_of_a3c_rest_for_a_score():
    def note(metrics):
        if metrics.evaluation:
            seen.append((metrics.steps, 32 * int(agent.optimizer.steps[0])))

    agent, seen = pyacrl.A3C("CartPole-v1", **SEEDED), []
    agent.learn(960, note, eval_every=320, eval_episodes=1)
    assert seen == [(320, 320), (640, 640), (960, 960)]


def test_a_callback_can_stop_at_a_score_and_any_stop_is_scored(tmp_path):
    agent = pyacrl.A2C("CartPole-v1", **SEEDED)
    agent.learn(10**6, lambda metrics: metrics.evaluation is None, eval_every=90, eval_episodes=2)
    assert agent.num_timesteps == 96 and agent.metrics.evaluation.mean == agent.evaluate(2).mean

    def stop(metrics):
        agent.log("mine", 3)
        return metrics.steps < 160

    agent.learn(640, stop, out=tmp_path, eval_every=1e6, eval_episodes=2)
    last = rows(tmp_path)[-1]
    assert [row["steps"] for row in rows(tmp_path)] == ["128", "160"] and last["logged/mine"] == "3"
    assert float(last["eval/return"]) == json.loads((tmp_path / "score.json").read_text())["mean"]
    assert pyacrl.load(tmp_path / "best.safetensors").num_timesteps == 160


def script(folder, killed_at=None, **settings):
    """Two stages, the first steered by a callback."""

    def steer(metrics):
        if metrics.steps == 64:
            agent.configure(learning_rate=0.01, vf_coef=0.1)
        if metrics.steps == killed_at:
            signal.raise_signal(signal.SIGINT)

    settings = SMALL | {"learning_rate_schedule": "linear", "total_steps": 320} | settings
    agent = pyacrl.A2C("CartPole-v1", **settings)
    options = {"out": folder, "resume": True, "log_every": 1}
    agent.learn(150, steer, **options).configure(learning_rate=0.02).learn(160, steer, **options)
    return agent


@pytest.mark.parametrize("killed_at", [32, 96, 160, 224])
def test_a_script_that_is_run_again_ends_as_if_it_had_never_stopped(killed_at, run):
    with pytest.raises(KeyboardInterrupt):
        script("parts", killed_at)  # with a seed that is drawn
    assert pyacrl.load("parts").num_timesteps == killed_at
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ended = script("parts")
    whole = script("whole", seed=config("parts")["seed"])
    assert_same_run("parts", "whole")
    assert ended.config == whole.config and ended.evaluate(2).mean == whole.evaluate(2).mean
    assert weights(script("parts")).equal(weights(whole))


def test_the_command_resumes_what_a_callback_configured(run):
    with pytest.raises(KeyboardInterrupt):
        script("a", 96, seed=0)
    unbroken = pyacrl.load("a").learn()
    assert run("train --resume a")[0] == 0 and config("a")["vf_coef"] == 0.1
    assert weights(pyacrl.load("a")).equal(weights(unbroken))


def test_a_resumed_script_takes_an_edited_setting_and_refuses_a_fixed_one(run):
    with pytest.raises(KeyboardInterrupt):
        script("a", 96, seed=0)
    for change, said in (({"seed": 1}, "seed 0, not 1"), ({"hidden": (9,)}, "has hidden")):
        with pytest.raises(ValueError, match=said):
            script("a", **change)
    with pytest.raises(TypeError, match="holds A2C"):
        pyacrl.PPO("CartPole-v1").learn(out="a", resume=True)
    assert script("a", vf_coef=0.7, n_steps=8).config.vf_coef == config("a")["vf_coef"] == 0.7


def test_only_the_agent_of_the_latest_checkpoint_goes_on_in_a_folder(run):
    agent = pyacrl.A2C("CartPole-v1", **SEEDED).learn(64, out="a")
    stale, state = pyacrl.load("a"), pyacrl.load("a").state_dict()
    agent.learn(64, out="a")
    agent.load_state_dict(state)
    before = contents("a")
    for other in (stale, agent, pyacrl.A2C("CartPole-v1", **SEEDED)):
        with pytest.raises(FileExistsError, match="resume=True"):
            other.learn(64, out="a")
    assert contents("a") == before
    pyacrl.load("a").learn(32, out="a")
    assert [row["steps"] for row in rows("a")] == ["32", "64", "96", "128", "160"]


def test_an_error_in_a_callback_saves_and_own_code_is_not_dropped(run):
    class Mine(pyacrl.A2C):
        pass

    def make(**more):
        return Mine(lambda: gymnasium.make("CartPole-v1"), policy=Own(), n_steps=16, **more)

    with pytest.raises(ZeroDivisionError):
        (agent := make()).learn(64, lambda metrics: 1 / (32 - metrics.steps), out="a")
    assert weights(make().learn(32, out="a", resume=True)).equal(weights(agent))
    assert json.loads(Path("a/versions.json").read_text())[0]["code"] == ["Mine", "Own"]
    assert "passed in Python" in run("train --resume a")[2]
    assert "your own Mine" in run("train CartPole-v1 --resume a")[2]


def test_a_handler_of_the_users_hears_its_signal_after_the_save(tmp_path):
    def hear(*_):
        heard.append(pyacrl.load(tmp_path).num_timesteps)

    heard, previous = [], signal.signal(signal.SIGTERM, hear)
    try:
        agent = pyacrl.A2C("CartPole-v1", **SEEDED)
        agent.learn(640, lambda _: signal.raise_signal(signal.SIGTERM), out=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert heard == [32]


def test_a_folder_can_be_kept_on_another_thread_and_in_silence(run, capsys):
    agent, options = pyacrl.A2C("CartPole-v1", **SEEDED), {"out": "a", "progress": False}
    (thread := threading.Thread(target=agent.learn, args=(64,), kwargs=options)).start()
    thread.join()
    assert pyacrl.load("a").num_timesteps == 64 and not capsys.readouterr().out
    agent.learn(32, progress=True)
    assert "Trained 32 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"eval_every": 0}, "eval_every must be at least 1"),
        ({"eval_every": 5, "eval_episodes": 0}, "no effect"),
        ({"eval_every": 5}, "cannot be copied"),
        ({"eval_env": "Acrobot-v1"}, "spaces"),
        ({"eval_every": 5, "eval_env": "own"}, "very env"),
        ({"steps": -1}, "steps"),
        ({"resume": True, "out": None}, "out="),
    ],
)
def test_a_mistake_is_refused_before_any_step_or_file(options, said, tmp_path):
    with contextlib.closing(gymnasium.make("CartPole-v1")) as env:
        agent = pyacrl.A2C(env)
        options = {k: env if v == "own" else v for k, v in options.items()}
        with pytest.raises(ValueError, match=said):
            agent.learn(**{"out": tmp_path / "a"} | options)
    assert not agent.num_timesteps and not any(tmp_path.iterdir())


def test_an_eval_env_without_the_training_envs_normalisation_is_refused_at_once():
    agent = pyacrl.A2C(noisy)
    with pytest.raises(ValueError, match="no such wrapper"):
        agent.learn(10, eval_env="CartPole-v1")
    assert not agent.num_timesteps


def test_a_fork_goes_on_in_a_new_folder_and_leaves_its_parent(run):
    run(f"{TRAIN} --log-every 320 --out a")
    before = contents("a")
    assert (
        "Forking a at step 1,600" in run("train --fork a --out b --total-steps 2240 --gamma 0.5")[1]
    )
    pyacrl.load("a", total_steps=2240, gamma=0.5).learn(out="c", log_every=320)
    assert_same_run("b", "c")
    assert [row["steps"] for row in rows("b")] == ["1920", "2240"] and contents("a") == before
    for fork in "bc":
        start = json.loads(Path(fork, "versions.json").read_text())[0]
        assert (start["forked_from"], start["from_step"]) == ("a/latest.safetensors", 1600)
    assert run("train --resume b --total-steps 2272")[0] == 0

    pyacrl.load("a").save("file")
    assert run("train --fork file --seed 9 --total-steps 1632 --eval-episodes 1")[0] == 0
    assert config("runs/CartPole-v1-a2c-1")["seed"] == 9
    for options, said in [
        ("--fork a --out a", "holds a run"),
        ("--fork a --resume a", "give one"),
        ("--fork absent", "No such file"),
        ("--fork a --seeds 2", "one run of A2C"),
        ("--fork a --hidden 3", "hidden cannot change"),
        ("Acrobot-v1 --fork a", "observation space"),
    ]:
        code, _, errors = run(f"train {options}")
        assert code == 2 and said in errors
    assert contents("a") == before and len([*Path("runs").iterdir()]) == 1


def test_an_eval_env_is_imported_only_when_it_is_named(run, own_module):  # noqa: F811
    command = TRAIN.replace("CartPole", "Pendulum") + " --eval-every 800 --eval-env my_envs:short"
    assert run(f"{command} --out a")[0] == 0
    assert read_curve(Path("a"), "eval/length") == [(800, 7), (1600, 7)]
    own_module()
    for way in ("--resume", "--fork"):
        assert f"pyacrl train --eval-env my_envs:short {way} a" in run(f"train {way} a")[2]
    assert run("train --resume a --eval-env my_envs:short")[0] == 0


def keep_on_rank(rank, folder):
    def make():
        agent = pyacrl.A2C("CartPole-v1", **SMALL)
        return agent if rank else agent.configure(vf_coef=0.1)

    seen, options = [], {"out": folder, "resume": True, "eval_every": 64, "eval_episodes": 2}
    make().learn(64, seen.append, **options)
    agent = make().learn(128, seen.append, **options)
    whole = pyacrl.A2C("CartPole-v1", seed=agent.config.seed, vf_coef=0.1, **SMALL).learn(128)
    assert weights(agent).equal(weights(whole))
    with pytest.raises((FileExistsError, RuntimeError), match="holds a run"):
        make().learn(out=folder)
    return [(each.steps, each.evaluation.mean) for each in seen if each.evaluation]
