import pytest
import torch

import pyacrl

SMALL = {"num_envs": 3, "n_steps": 24, "hidden": (8,), "seed": 5, "threads": 1}
REPEATABLE = ["REINFORCE", "VPG", "A2C", "NPG", "TRPO", "PPO"]


def weights(agent):
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach().cpu()


def assert_same_run(one, other):
    assert torch.equal(weights(one), weights(other))
    assert repr(one.metrics[:-1]) == repr(other.metrics[:-1])  # all but the speed


@pytest.mark.parametrize("algorithm", REPEATABLE)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, algorithm, env, engine, device):
    settings = SMALL | {"total_steps": 1300, "learning_rate_schedule": "linear", "normalize": True}
    unbroken, broken = (
        getattr(pyacrl, algorithm)(env, engine=engine, device=device, **settings) for _ in range(2)
    )
    for steps in (0, 300):
        broken.learn(steps).save(tmp_path / "run" / "agent")
        broken = pyacrl.load(tmp_path / "run" / "agent")
    assert type(broken) is type(unbroken) and broken.config == unbroken.config
    assert_same_run(broken.learn(), unbroken.learn())
