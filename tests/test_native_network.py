"""The native Network, Storage and Learner by themselves, against float64 autograd."""

import math
import weakref

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from pyacrl import native

STEPS, ENVS, FEATURES, HIDDEN, ACTIONS = 5, 41, 5, 24, 3
SCALE, OFFSET = [1e-3, 200.0, 1.5], [2e-3, -300.0, 0.0]
ENT_COEF, VF_COEF, CLIP, RATE = 0.02, 0.5, 0.2, 0.01
SHAPES = {  # hidden layers, has the policy, has the value
    "separate": [(2, True, False), (2, False, True)],
    "shared": [(1, True, True)],
    "linear": [(0, True, True)],
}


class Rig:
    """Random towers for continuous actions, and the native objects that run them."""

    def __init__(self, device, shape="separate"):
        self.device, self.parameters = device, []
        self.backend = native.cuda() if device == "cuda" else native.cpu()
        self._generator = torch.Generator().manual_seed(0)
        self.towers = [self._tower(*each) for each in SHAPES[shape]]
        self.encoding = self.new_encoding()

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device)

    def zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def new_encoding(self, **changes):
        settings = {"dtype": "float32", "size": FEATURES, "classes": 0, "start": 0} | changes
        return self.backend.Encoding(**settings, threads=1, like=self.zeros(1))

    def network(self, **changes):
        settings = {"towers": self.towers, "activation": "tanh", "tf32": False} | changes
        network = self.backend.Network(self.encoding, **settings, threads=2)
        network.refresh()
        return network

    def storage(self, steps=STEPS, encoding=None, action_size=ACTIONS):
        floats = "log_probs", "values", "rewards", "final_values", "advantages", "returns"
        flags = "terminated", "truncated", "valid"
        arrays = {name: self.random(steps, ENVS) for name in floats}
        arrays |= {name: self.zeros(steps, ENVS, dtype=torch.bool) for name in flags}
        arrays |= {
            "observations": self.random(steps, ENVS, FEATURES),
            "actions": self.zeros(steps, ENVS, action_size),
            "last_values": self.zeros(ENVS),
            "key": self.zeros(1, dtype=torch.int64),
            "carries": self.zeros(ENVS, 3, dtype=torch.float64),
            "report": self.zeros(len(self.backend.REPORT), dtype=torch.float64),
        }
        sizes = {"steps": steps, "envs": ENVS, "action_choices": 0, "action_size": action_size}
        storage = self.backend.Storage(encoding or self.encoding, **sizes, threads=2, arrays=arrays)
        storage.begin()
        return storage, arrays

    def step_once(self, learner):
        optimizer = self.backend.OptimizerSettings(
            adam=True,
            beta1=0.9,
            beta2=0.999,
            eps=1e-5,
            max_grad_norm=math.inf,
            steps=self.zeros(1, dtype=torch.float64),
            schedule=torch.tensor([RATE, CLIP], dtype=torch.float64, device=self.device),
        )
        settings = self.backend.UpdateSettings(
            epochs=1,
            batch_size=STEPS * ENVS,
            kl_limit=math.inf,
            use_ratio=True,
            normalize_advantage=False,
            clip_range_vf=math.inf,
            ent_coef=ENT_COEF,
            vf_coef=VF_COEF,
        )
        learner.update(optimizer, settings, None)

    def means(self, network, observations):
        means = self.zeros(*observations.shape[:-1], ACTIONS)
        network.forward(observations, means, None, None)
        return means.double()

    def reference(self, observations, scale=None, offset=None):
        """The policy, the values and the float64 copies of the parameters that they come from."""
        leaves = {id(each): each["value"].double().requires_grad_() for each in self.parameters}
        scale = self.zeros(ACTIONS) + 1 if scale is None else scale
        offset = self.zeros(ACTIONS) if offset is None else offset

        def apply(layer, x):
            return x @ leaves[id(layer["weight"])].T + leaves[id(layer["bias"])]

        for tower in self.towers:
            x = observations.double()
            for layer in tower["hidden"]:
                x = apply(layer, x).tanh()
            if tower["policy"]:
                log_std = leaves[id(tower["log_std"])] + scale.double().log()
                policy = Normal(offset + scale * apply(tower["policy"], x), log_std.exp())
            if tower["value"]:
                values = apply(tower["value"], x)[..., 0]
        return policy, values, list(leaves.values())

    def _parameter(self, *shape):
        state = {name: self.zeros(*shape) for name in ("gradient", "first_moment", "second_moment")}
        self.parameters.append({"value": 0.3 * self.random(*shape), **state})
        return self.parameters[-1]

    def _layer(self, inputs, outputs):
        return {"weight": self._parameter(outputs, inputs), "bias": self._parameter(outputs)}

    def _tower(self, depth, has_policy, has_value):
        widths = [FEATURES, *[HIDDEN] * depth]
        return {
            "hidden": [self._layer(inputs, HIDDEN) for inputs in widths[:-1]],
            "policy": self._layer(widths[-1], ACTIONS) if has_policy else None,
            "value": self._layer(widths[-1], 1) if has_value else None,
            "log_std": self._parameter(ACTIONS) if has_policy else None,
        }


def assert_means(means, policy):
    """In standard deviations, so that the smallest scale counts as much as the largest."""
    assert ((means - policy.mean) / policy.stddev).abs().max() < 1e-4


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("given", [(SCALE, OFFSET), (SCALE, None), (None, [*OFFSET[::2], 3.0])])
def test_scaled_actions_equal_autograd(any_back_end, shape, given):
    rig = Rig(any_back_end, shape)
    scale, offset = (x and torch.tensor(x, device=any_back_end) for x in given)
    network = rig.network(action_scale=scale, action_offset=offset)
    storage, arrays = rig.storage()
    observations = arrays["observations"]
    policy, values, leaves = rig.reference(observations, scale, offset)
    assert_means(rig.means(network, observations), policy)

    for step in range(STEPS):
        storage.act(network, step)
    log_probs = policy.log_prob(arrays["actions"]).sum(-1)
    assert_close(arrays["log_probs"].double(), log_probs, rtol=0, atol=2e-4)
    assert_close(arrays["values"].double(), values, rtol=0, atol=1e-4)
    spread = ((arrays["actions"] - policy.mean) / policy.stddev).std((0, 1))
    assert (spread - 1).abs().max() < 0.2

    arrays["log_probs"] += 0.2 * rig.random(STEPS, ENVS)  # so that some ratios are clipped
    ratios, advantages = (log_probs - arrays["log_probs"]).exp(), arrays["advantages"]
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    entropy = policy.entropy().sum(-1).mean()
    value_loss = (values - arrays["returns"]).square().mean()
    (VF_COEF * value_loss - gains.mean() - ENT_COEF * entropy).backward()
    rig.step_once(rig.backend.Learner(network, storage))
    for parameter, leaf in zip(rig.parameters, leaves, strict=True):
        assert_close(parameter["gradient"].double(), leaf.grad, rtol=1e-3, atol=5e-5)
        assert 0.9 * RATE < (parameter["value"] - leaf).abs().max() < 1.01 * RATE
    report = dict(zip(rig.backend.REPORT, arrays["report"].tolist(), strict=True))
    norm = torch.cat([leaf.grad.flatten() for leaf in leaves]).norm()
    assert report["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert report["entropy"] == pytest.approx(entropy.item(), rel=1e-4)
    # The step leaves the network fresh.
    assert_means(rig.means(network, observations), rig.reference(observations, scale, offset)[0])


def test_the_scale_is_read_at_refresh_and_at_no_other_time(any_back_end):
    rig = Rig(any_back_end)
    first, second = (torch.tensor(x, device=any_back_end) for x in (SCALE, SCALE[::-1]))
    scale = first.clone()
    network = rig.network(action_scale=scale)
    storage, arrays = rig.storage()
    observations = arrays["observations"]
    scale.copy_(second)
    for step in range(STEPS):
        storage.act(network, step)
    rig.step_once(rig.backend.Learner(network, storage))
    assert_means(rig.means(network, observations), rig.reference(observations, first)[0])
    network.refresh()
    assert_means(rig.means(network, observations), rig.reference(observations, second)[0])


def test_a_network_without_gradients_acts_for_several_storages(any_back_end):
    rig = Rig(any_back_end)
    for parameter in rig.parameters:
        parameter.update(gradient=None, first_moment=None, second_moment=None)
    network = rig.network()
    for storage, arrays in (rig.storage(steps=2), rig.storage(steps=7)):
        storage.act(network, 1)
        policy = rig.reference(arrays["observations"][1])[0]
        log_probs = policy.log_prob(arrays["actions"][1]).sum(-1)
        assert_close(arrays["log_probs"][1].double(), log_probs, rtol=0, atol=2e-4)
        with pytest.raises(ValueError, match="needs a gradient"):
            rig.backend.Learner(network, storage)


def test_a_learner_keeps_what_it_borrows_alive():
    rig = Rig("cpu")
    borrowed = rig.encoding, rig.network(), rig.storage()[0]
    learner, references = rig.backend.Learner(*borrowed[1:]), list(map(weakref.ref, borrowed))
    del borrowed, rig.encoding
    assert all(reference() for reference in references)
    del learner
    assert not any(reference() for reference in references)


def test_parts_that_do_not_fit_are_refused():
    rig = Rig("cpu")
    actor, critic = rig.towers
    for message, changes in [
        ("second tower", {"towers": [critic, actor]}),
        ("second tower", {"towers": [actor, actor]}),
        ("needs a head", {"towers": [critic | {"value": None}]}),
        ("one output", {"towers": [critic | {"value": actor["policy"]}]}),
        ("log_std needs", {"towers": [critic | {"log_std": actor["log_std"]}]}),
        ("a parameter has", {"towers": [actor | {"hidden": []}]}),
        ("named sine", {"activation": "sine"}),
        ("action_scale has 2", {"action_scale": torch.ones(2)}),
        ("only continuous", {"towers": [actor | {"log_std": None}], "action_scale": torch.ones(3)}),
    ]:
        with pytest.raises(ValueError, match=message):
            rig.network(**changes)

    normalized = rig.new_encoding(moments=torch.zeros(11).double(), scale=torch.ones(5).double())
    for message, network, (storage, _) in [
        ("different encodings", rig.network(), rig.storage(encoding=normalized)),
        ("does not fit", rig.network(), rig.storage(action_size=2)),
        ("does not fit", rig.network(towers=[actor | {"log_std": None}]), rig.storage()),
        ("no policy", rig.network(towers=[critic]), rig.storage()),
    ]:
        with pytest.raises(ValueError, match=message):
            storage.act(network, 0)


def test_scales_follow_from_moments_once_they_have_a_count(any_back_end):
    backend = Rig(any_back_end).backend
    moments = torch.tensor([0, 5, 0.25], dtype=torch.float64, device=any_back_end)
    of_observations, of_rewards = moments[:1] + 7, moments[:1].float() + 7
    for count, expected in [(0, 7), (3, 2)]:
        moments[0] = count
        backend.rescale_observations(moments, of_observations)
        backend.rescale_rewards(moments, of_rewards)
        assert [of_observations.item(), of_rewards.item()] == pytest.approx([expected] * 2)


def test_a_usable_device_passes_its_check(any_back_end):
    assert Rig(any_back_end).backend.check_device(0) is None


@pytest.mark.skipif(not native.is_built("cuda"), reason="needs the CUDA module")
def test_a_missing_card_gets_a_reason():
    assert native.cuda().check_device(999) in (
        "there is no CUDA card 999",
        "no NVIDIA driver is installed",
    )
