"""What native envs do with odd input, threads and forks."""

import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium import error
from parity import random_actions

import pyacrl
from pyacrl.arrays import to_numpy
from pyacrl.envs import native_envs


def started(env_id="CartPole-v1", count=4, **settings):
    envs = pyacrl.make_vec(env_id, count, **settings)
    envs.reset(seed=0)
    return envs


def play(envs, steps=30):
    random = np.random.default_rng(0)
    return [
        to_numpy(array).tobytes()
        for _ in range(steps)
        for array in envs.step(random_actions(envs, None, random))[:4]
    ]


@pytest.mark.parametrize("env_id", native_envs())
def test_thread_count_changes_no_bit(env_id):
    runs = [play(started(env_id, 20_011, threads=n, max_episode_steps=4), 6) for n in (1, 3)]
    assert runs[0] == runs[1]


def test_kept_arrays_stay_as_they_were(device):
    envs = started(device=device, autoreset_mode="SameStep", max_episode_steps=1)
    *kept, info = envs.step([0, 1, 0, 1])
    kept += [info["final_obs"][0], info["_final_obs"]]
    copies = [to_numpy(array).copy() for array in kept]
    play(envs)
    assert all(np.array_equal(to_numpy(a), b) for a, b in zip(kept, copies, strict=True))


def test_every_form_of_actions_gives_the_same_step(device):
    actions = np.array([1, 0, 0, 1])
    forms = [
        actions.astype(np.int32),
        actions.astype(">i8"),
        actions.astype(bool),
        actions.astype(float),
        actions.tolist(),
        actions[:, None],
        actions.repeat(2)[::2],
        np.frombuffer(actions.tobytes(), np.int64),
        np.frombuffer(b"." + actions.tobytes(), np.int64, offset=1),
        torch.tensor(actions),
    ]
    wanted = to_numpy(started(device=device).step(actions)[0])
    for form in forms:
        assert np.array_equal(to_numpy(started(device=device).step(form)[0]), wanted)


@pytest.mark.parametrize(
    ("env_id", "actions", "message"),
    [
        ("CartPole-v1", [0, 1, 2, 0], "env 2 .* outside 0 to 1"),
        ("CartPole-v1", [0, -1, 0, 0], "env 1 .* outside"),
        ("CartPole-v1", [0, 0, 0, 2**32], "env 3 .* outside"),
        ("CartPole-v1", [0, 0.5, 0, 0], "whole numbers"),
        ("CartPole-v1", np.zeros(3, np.int64), r"shape \(4,\)"),
        ("CartPole-v1", np.zeros((2, 2), np.int64), r"shape \(4,\)"),
        ("CartPole-v1", None, "real numbers"),
        ("CartPole-v1", ["a"] * 4, "real numbers"),
        ("Pendulum-v1", [0, np.nan, 0, 0], "env 1 .* not finite"),
        ("Pendulum-v1", [0, 0, 0, 1e300], "env 3 .* not finite"),
        ("Pendulum-v1", np.zeros((1, 4), np.float32), r"shape \(4, 1\)"),
    ],
)
def test_bad_actions_are_named_and_change_nothing(env_id, actions, message, any_back_end):
    envs = started(env_id, device=any_back_end)
    with pytest.raises((ValueError, TypeError), match=message):
        envs.step(actions)
    assert play(envs, 3) == play(started(env_id, device=any_back_end), 3)


@pytest.mark.parametrize("env_id", native_envs())
def test_an_autoreset_ignores_its_action(env_id, any_back_end):
    results = []
    for filler in (0, 2**30 if not native_envs()[env_id].action_space().shape else np.nan):
        envs = started(env_id, device=any_back_end, max_episode_steps=1)
        envs.step([0] * 4)
        results.append([to_numpy(array).tobytes() for array in envs.step([filler] * 4)[:4]])
    assert results[0] == results[1]


def test_calls_out_of_order(device):
    envs = pyacrl.make_vec(
        "CartPole-v1", 2, autoreset_mode="Disabled", max_episode_steps=1, device=device
    )
    with pytest.raises(error.ResetNeeded, match="before step"):
        envs.step([0, 0])
    with pytest.raises(error.ResetNeeded, match="partial reset"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(error.ResetNeeded, match=r"env 1 .* has ended"):
        envs.step([0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": -1}, "seed must be at least 0"),
        ({"seed": 2**128}, "seed must be at most"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"seed": [1, 2]}, "one per env"),
        ({"seed": [1, 2, 3, -4]}, "seed must be at least 0"),
        ({"seed": 1, "options": {"lo": 0}}, "did you mean 'low'"),
        ({"seed": 1, "options": {"low": 1}}, "must not exceed"),
        ({"seed": 1, "options": {"low": np.nan}}, "low must be"),
        ({"seed": 1, "options": {"reset_mask": np.ones(4, int)}}, "bools"),
        ({"seed": 1, "options": {"reset_mask": np.ones(3, bool)}}, "shape"),
    ],
)
def test_bad_resets_are_named_and_change_nothing(arguments, message):
    envs = started()
    with pytest.raises((ValueError, TypeError), match=message):
        envs.reset(**arguments)
    assert play(envs) == play(started())


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("Cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs must be at least 1"),
        ("CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps must be at least 1"),
        ("CartPole-v1", {"autoreset_mode": "same_step"}, "did you mean 'SameStep'"),
        ("CartPole-v1", {"render_mode": "ansi"}, "render_mode 'ansi'"),
        ("CartPole-v1", {"threads": 0}, "threads"),
        ("CartPole-v1", {"g": 3}, "unknown keyword 'g'"),
        ("Pendulum-v1", {"g": np.inf}, "g must be"),
        ("Pendulum-v1", {"g": "9.8"}, "g must be a number"),
    ],
)
def test_bad_settings_are_named(env_id, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pyacrl.make_vec(env_id, **settings)


def test_a_batch_larger_than_memory_is_refused(monkeypatch):
    monkeypatch.setattr(pyacrl.machine, "host_memory", lambda: 2**30)
    with pytest.raises(MemoryError, match="100,000,000 envs"):
        pyacrl.make_vec("CartPole-v1", 10**8)


def test_seeds_repeat_and_no_seed_is_fresh():
    def first(seed):
        return pyacrl.make_vec("CartPole-v1").reset(seed=seed)[0].tobytes()

    assert first(0) == first(np.int64(0))
    assert len({first(0), first(1), first(None), first(None)}) == 4


def test_two_threads_on_one_batch_lose_no_step():
    envs, steps = started("Pendulum-v1", 4096, max_episode_steps=-1), []
    actions = np.ones((4096, 1), np.float32)

    def work():
        for _ in range(200):
            try:
                steps.append(len(envs.step(actions)))
            except RuntimeError as refusal:
                assert "in use by another thread" in str(refusal)

    workers = [threading.Thread(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    alone = started("Pendulum-v1", 4096, max_episode_steps=-1)
    for _ in steps:
        alone.step(actions)
    assert steps and np.array_equal(envs.state, alone.state)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_with_threads():
    envs = started("Acrobot-v1", 20_000, threads=2)
    play(envs, 2)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(play(envs, 2)))
    child.start()
    assert ours.poll(60) and ours.recv() == play(envs, 2)
    child.join()


def test_stepping_does_not_import_torch():
    script = (
        "import sys, pyacrl; envs = pyacrl.make_vec('CartPole-v1', 2); envs.reset(); "
        "envs.step([0, 1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
