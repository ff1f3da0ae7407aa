"""The choice of a thread count, on made-up timings."""

import ctypes
import math
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch

import pyacrl

TESTS = Path(__file__).parent
# Seconds for an iteration, by thread count.
MACHINES = {
    "a second thread hurts": lambda n: 70e-6 if n == 1 else 95e-6,
    "two are best": lambda n: {1: 1.5e-3, 2: 0.89e-3}.get(n, 0.96e-3),
    "all help": lambda n: 0.02 / n**0.85,
    "all help, slowly": lambda n: 0.5 / n,
    "a few hurt and many help": lambda n: {1: 1e-3, 2: 1.3e-3, 4: 1.1e-3}.get(n, 4e-3 / n**0.8),
}


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    library, csrc = tmp_path_factory.mktemp("threads") / "chooser.so", TESTS.parent / "csrc"
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{csrc}", f"-I{csrc}/include", "-o", library]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *options, TESTS / "thread_chooser.cpp"], check=True
    )
    loaded = ctypes.CDLL(str(library))
    loaded.record.argtypes = ctypes.c_int, ctypes.c_double, ctypes.c_double
    return loaded


def slowdown(chooser, machine, most, seconds, noise=0.0, works=(1,), waking=0.0):
    """The time that the chosen counts take, over that of the best one.

    With `noise`, timings also stall now and then. `waking` is what adding threads costs.
    """
    rng, best = random.Random(0), min(map(machine, range(1, most + 1)))
    spent = ideal = 0.0
    last = chooser.threads(most)
    while ideal < seconds:
        threads, work = chooser.threads(most), rng.choice(works)
        assert 1 <= threads <= most
        taken = work * machine(threads)
        stall = 0.01 if noise and rng.random() < 2 * taken else 0
        seen = taken * rng.lognormvariate(0, noise) + stall + waking * (threads > last)
        chooser.record(most, seen, work)
        spent, ideal, last = spent + taken, ideal + work * best, threads
    return spent / ideal


@pytest.mark.parametrize("most", [1, 2, 12, 16])
@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("name", MACHINES)
def test_any_allowance_runs_near_its_best_count(chooser, name, most, noise):
    chooser.start()
    machine = MACHINES[name]
    assert slowdown(chooser, machine, most, max(5, 500 * machine(most)), noise) < 1.025


def test_a_short_job_of_long_iterations_is_never_slowed(chooser):
    chooser.start()
    assert slowdown(chooser, MACHINES["all help, slowly"], 2, 30) == pytest.approx(1)


def test_a_small_job_sheds_its_threads_at_once(chooser):
    chooser.start()
    assert slowdown(chooser, MACHINES["a second thread hurts"], 16, 0.5) < 1.1


def test_the_cost_of_waking_threads_is_not_held_against_them(chooser):
    chooser.start()
    slowdown(chooser, MACHINES["a second thread hurts"], 2, 1)
    assert slowdown(chooser, lambda n: 70e-6 if n == 1 else 60e-6, 2, 5, waking=8e-4) < 1.025


def test_iterations_of_different_sizes_are_compared_by_their_work(chooser):
    chooser.start()
    assert slowdown(chooser, MACHINES["all help"], 2, 60, works=(1, 2, 8)) < 1.025


@pytest.mark.parametrize("later", ["two are best", "a few hurt and many help"])
def test_the_choice_follows_a_machine_that_changes(chooser, later):
    chooser.start()
    slowdown(chooser, MACHINES["a second thread hurts"], 16, 2)
    slowdown(chooser, MACHINES[later], 16, 2)
    assert slowdown(chooser, MACHINES[later], 16, 2) < 1.025


def test_long_iterations_get_their_threads_back_when_a_busy_spell_ends(chooser):
    chooser.start()
    slowdown(chooser, lambda n: 0.5 if n == 1 else 0.52, 2, 200)
    assert chooser.threads(2) == 1
    assert slowdown(chooser, MACHINES["all help, slowly"], 2, 60) < 1.05


def test_a_thread_is_used_only_if_it_shortens_the_longest_share(chooser):
    for tasks in range(1, 40):
        for allowed in range(1, 20):
            share = math.ceil(tasks / allowed)
            fewest = min(n for n in range(1, allowed + 1) if math.ceil(tasks / n) == share)
            assert chooser.useful_threads(tasks, allowed) == fewest


def test_a_run_long_enough_to_change_its_count_keeps_its_bits():
    def weights(threads):
        agent = pyacrl.A2C("CartPole-v1", num_envs=40, seed=0, device="cpu", threads=threads)
        return torch.nn.utils.parameters_to_vector(agent.learn(200_000).policy.parameters())

    assert torch.equal(weights(1), weights(4))
