"""compile=True trains as the same module does without it."""

import pytest
import torch
from oracle import flat_weights, relative_error
from torch._dynamo.utils import counters

import pyacrl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.mark.timeout(300)
def test_a_compiled_run_follows_its_schedules_with_no_break_and_no_second_compiling(device):
    def train(compiles):
        torch.manual_seed(0)
        encoder = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Mish())
        settings = {"clip_range": 0.02, "clip_range_schedule": "linear", "total_steps": 640}
        settings |= {"ent_coef": 0.5, "ent_coef_schedule": "linear", "learning_rate": 3e-3}
        settings |= {"num_envs": 8, "n_steps": 16, "n_epochs": 3, "hidden": (), "seed": 0}
        agent = pyacrl.PPO(
            "Pendulum-v1", encoder=encoder, compile=compiles, device=device, **settings
        )
        start = flat_weights(agent.policy)
        agent.learn().evaluate(3)
        agent.value([0, 1, 0])
        return flat_weights(agent.policy) - start, agent

    counters.clear()
    moved, agent = train(True)
    assert counters["stats"]["unique_graphs"] == 2 and not counters["graph_break"]  # act, loss
    assert not agent.trainer.learner.graphs.eager_because
    assert relative_error(moved, train(False)[0]) < 1e-3


def test_compile_is_refused_where_it_would_do_nothing():
    assert "compile=True" in pyacrl.A2C("CartPole-v1", compile=True).engine_reason
    with pytest.raises(ValueError, match="compile=True"):
        pyacrl.A2C("CartPole-v1", compile=True, engine="fused")
    for algorithm in (pyacrl.A3C, pyacrl.TRPO):
        with pytest.raises(TypeError, match="unknown setting 'compile'"):
            algorithm("CartPole-v1", compile=True)
