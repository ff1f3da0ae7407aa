"""ONNX models in onnxruntime, against `predict`."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from torch import nn

import pyacrl


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space, **info):
        self.observation_space, self.action_space, self.info = observation_space, action_space, info

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, self.info


def decisive(agent, gain=200):
    """Far from the first, nearly constant policy."""
    for name, parameter in agent.policy.named_parameters():
        parameter.data *= gain if name.endswith("actor.4.weight") else 1
    return agent


def play(path, observations):
    return onnxruntime.InferenceSession(path).run(["action"], {"observation": observations})[0]


def test_the_command_puts_normalisation_and_clipping_inside(run):
    observed = spaces.Box(1e9, 1e9 + 1, (2, 3), np.float64)  # float32 would see one value
    acted = spaces.Box(np.float32([[-0.5], [0]]), np.float32([[0.25], [np.inf]]))
    agent = pyacrl.A2C(lambda: Noise(observed, acted), normalize=True, seed=0).learn(50)
    decisive(agent).save("agent")
    assert run("export agent") == (0, "Wrote agent.onnx\n", "")
    observations = 1e9 + np.random.default_rng(0).normal(0.5, 2, (200, 2, 3))
    wanted = agent.predict(observations)
    assert (wanted == -0.5).any() and (wanted == 0.25).any() and len(np.unique(wanted)) > 50
    np.testing.assert_allclose(play("agent.onnx", observations), wanted, atol=1e-4, strict=True)
    assert play("agent.onnx", observations[:1]).shape == (1, 2, 1)


def test_discrete_spaces_keep_their_starts(tmp_path, device):
    both = spaces.Discrete(40, start=-3), spaces.Discrete(5, start=10)
    agent = decisive(pyacrl.REINFORCE(lambda: Noise(*both), seed=0, device=device))
    pyacrl.export_onnx(agent, tmp_path / "a.onnx")
    states = np.arange(-3, 37)
    np.testing.assert_array_equal(
        play(tmp_path / "a.onnx", states), agent.predict(states), strict=True
    )


def test_a_dict_with_an_image_masks_and_several_choices(run):
    observed = spaces.Dict(
        view=spaces.Box(0, 255, (6, 5, 3), np.uint8),
        rest=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[-1, 4]), spaces.Box(-1, 3, (2,))]),
    )
    acted = spaces.MultiDiscrete([3, 4], np.int32, start=[5, -2])
    settings = {"normalize": True, "learning_rate": 0, "seed": 0}
    agent = pyacrl.A2C(lambda: Noise(observed, acted, action_mask=[1] * 7), **settings)
    decisive(agent.learn(20)).save("agent")
    assert run("export agent")[0] == 0
    many = gymnasium.vector.utils.batch_space(observed, 100)
    many.seed(0)
    batch = many.sample()
    masks = np.random.default_rng(0).random((100, 7)) < 0.7
    masks[:, [0, 3]] = True
    inputs = {f"observation.rest.{i}": each for i, each in enumerate(batch["rest"])}
    inputs |= {"observation.view": batch["view"], "action_mask": masks}
    (actions,) = onnxruntime.InferenceSession("agent.onnx").run(None, inputs)
    np.testing.assert_array_equal(actions, agent.predict(batch, action_masks=masks), strict=True)
    assert len(np.unique(actions, axis=0)) > 5


def test_a_recurrent_policy_hands_its_state_on(tmp_path):
    both = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (2,), np.int64)
    agent = pyacrl.A2C(lambda: Noise(*both), recurrent="lstm", recurrent_size=8, seed=0)
    decisive(agent, gain=5000)
    pyacrl.export_onnx(agent, tmp_path / "a.onnx")
    session, random = onnxruntime.InferenceSession(tmp_path / "a.onnx"), np.random.default_rng(0)
    state, starts = np.zeros((5, 32), np.float32), np.ones(5, bool)
    for observations in random.normal(0, 3, (20, 5, 3)).astype(np.float32):
        inputs = {"observation": observations, "state": state, "episode_start": starts}
        actions, state = session.run(["action", "next_state"], inputs)
        wanted = agent.predict(observations, episode_start=starts)
        np.testing.assert_array_equal(actions, wanted, strict=True)
        starts = random.random(5) < 0.2
    assert len(np.unique(actions)) > 1
    assert {each.shape[0] for each in session.get_inputs() + session.get_outputs()} == {"batch"}


def test_a_module_of_ones_own_is_exported_as_it_predicts(tmp_path):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Dropout(), nn.Flatten())

        def forward(self, observations):
            outputs = self.body(observations / 255 - 0.5)
            return outputs, outputs.sum(-1)

    both = spaces.Box(0, 255, (2, 3), np.uint8), spaces.Discrete(6)
    agent = pyacrl.A2C(lambda: Noise(*both), policy=Own(), seed=0).learn(10)
    pyacrl.export_onnx(agent, tmp_path / "a.onnx")
    images = np.random.default_rng(0).integers(256, size=(50, 2, 3), dtype=np.uint8)
    np.testing.assert_array_equal(play(tmp_path / "a.onnx", images), agent.predict(images))


def test_a_module_that_branches_on_its_input_is_refused(tmp_path):
    class Branching(nn.Linear):
        def forward(self, observations):
            logits = super().forward(observations if observations.sum() > 0 else -observations)
            return logits, logits[:, 0]

    with pytest.raises(RuntimeError, match="cannot export"):
        pyacrl.export_onnx(pyacrl.A2C("CartPole-v1", policy=Branching(4, 2)), tmp_path / "a.onnx")
    assert not any(tmp_path.iterdir())
