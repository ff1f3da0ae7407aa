"""What holds for all seven trainers."""

import math

import numpy as np
import pytest
import torch
from oracle import flat_weights

import pyacrl
from pyacrl.config import CONFIGS


@pytest.mark.parametrize("name", CONFIGS)
def test_each_trainer_learns_cartpole_from_the_command_line(name, run):
    """Far below what the presets reach and far above a random policy's 22, so for any seed."""
    seed = 1000  # the presets were tuned on 0 to 9
    short = "--total-steps 30000" if name in ("npg", "trpo") else ""
    code, printed, _ = run(f"train CartPole-v1 --algo {name} --seed {seed} --threads 1 {short}")
    assert code == 0 and "the tuned preset" in printed and "fused engine" in printed
    assert float(printed.split("episodes: ")[1].split()[0]) > 150


@pytest.mark.parametrize("name", ["REINFORCE", "VPG", "NPG", "TRPO"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_seed_repeats_a_run_however_it_is_split(name, env):
    def make(seed):
        return getattr(pyacrl, name)(env, n_steps=40, hidden=(8,), normalize=True, seed=seed)

    whole = make(0).learn(1).learn(1).learn(1)
    again = make(0).learn(whole.num_timesteps)
    assert torch.equal(flat_weights(whole.policy), flat_weights(again.policy))
    first, other = (make(seed).learn(1) for seed in (0, 1))
    assert not torch.equal(flat_weights(first.policy), flat_weights(other.policy))


@pytest.mark.parametrize("name", ["REINFORCE", "VPG", "A3C", "NPG", "TRPO"])
def test_the_smallest_sizes_give_a_finite_result(name, engine):
    envs = pyacrl.make_vec("Pendulum-v1", 1, max_episode_steps=1)
    agent = getattr(pyacrl, name)(envs, n_steps=1, hidden=(), seed=0, engine=engine).learn(3)
    assert agent.num_timesteps == 3 and math.isfinite(agent.metrics.policy_loss)
    assert np.isfinite(agent.predict(np.ones(3))).all()
