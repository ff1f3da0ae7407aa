"""Whatever a user sets, patches or passes takes effect, or is refused."""

import copy
import enum
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from oracle import NoiseEnv, ReferenceLearner, flat_weights, relative_error
from scripted import CountingEnv, counting_envs
from test_engines import learn_and_recall_batches
from torch import nn

import pyacrl
from pyacrl import A2C, PPO, losses
from pyacrl.checkpoint import container
from pyacrl.networks.distributions import Categorical

SMALL = {"n_steps": 8, "hidden": (8,), "seed": 0, "threads": 1}


@pytest.mark.parametrize("name", ["PPO", "TRPO", "VPG"])
def test_the_callers_autocast_changes_nothing(name, device):
    def train():
        agent = getattr(pyacrl, name)("Pendulum-v1", engine="torch", device=device, **SMALL)
        return flat_weights(agent.learn(24).policy).tolist(), agent.value(np.ones(3)).tolist()

    with torch.autocast(device, torch.bfloat16):
        inside = train()
    assert inside == train()


def precision_flags():
    backends = torch.backends
    new = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    old = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    return *old, backends.cuda.matmul.allow_tf32, *(each.fp32_precision for each in new)


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("callers", ["highest", "medium"])
def test_both_sets_of_precision_flags_agree_and_come_back(callers, precision, device):
    seen, agent = [], A2C("CartPole-v1", precision=precision, device=device, **SMALL)
    agent.policy.register_forward_hook(lambda *_: seen.append(precision_flags()))
    torch.set_float32_matmul_precision(callers)
    try:
        before = precision_flags()
        agent.learn(1).predict(np.ones(4))
        assert precision_flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    is_tf32 = device == "cuda" and precision == "tf32"
    assert {flags[0] != "highest" for flags in seen} == {is_tf32}
    assert device == "cpu" or {flags[1] for flags in seen} == {is_tf32}


class Setpoint(gymnasium.Env):
    observation_space = Box(0, 1, (1,))

    def __init__(self, low, high, best):
        self.action_space, self.best, self.span = Box(low, high, (1,)), best, high - low

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -abs(action[0] - self.best) / self.span, True, False, {}


@pytest.mark.parametrize(
    ("low", "high", "best"), [(16, 30, 22), (100, 500, 420), (-1e-4, 1e-4, 5e-5), (-9e6, 0, -7e6)]
)
def test_any_range_of_actions_is_learnt(low, high, best):
    agent = PPO(lambda: Setpoint(low, high, best), seed=0, threads=1).learn(20_000)
    assert agent.engine == "fused"
    assert abs(agent.predict([1.0])[0] - best) < (high - low) / 14


RANGES = Box(np.float32([16, -1, -1e-3, 5, 7]), np.float32([30, 1, 1e-3, np.inf, 7]))


def test_a_stretched_policy_has_the_gradient_of_its_module(engine, any_back_end):
    settings = SMALL | {"engine": engine, "device": any_back_end, "ent_coef": 0.1, "n_epochs": 1}
    agent = PPO(lambda: NoiseEnv(Box(0, 1, (3,)), RANGES), num_envs=5, **settings)
    assert agent.policy.action_offset.tolist() == [23, 0, 0, 5, 7]
    assert agent.policy.action_scale.tolist() == pytest.approx([7, 1, 1e-3, 1, 1])
    reference = ReferenceLearner(agent)
    reference.update(learn_and_recall_batches(agent), 0, 0.2)
    assert relative_error(agent.optimizer.gradient, reference.gradient) < 1e-4
    samples = agent.predict(np.ones((4000, 3)), deterministic=False)
    assert np.median(abs(samples[:, 0] - 23)) == pytest.approx(7 * 0.674, 0.1)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_a_checkpoint_keeps_its_range_or_its_lack_of_one(recurrent, tmp_path):
    def wide():
        return Setpoint(16, 30, 22)

    agent = A2C(wide, recurrent=recurrent, **SMALL).learn(8)
    agent.save(tmp_path / "new")
    narrow = pyacrl.load(tmp_path / "new", lambda: Setpoint(-1, 1, 0))
    assert narrow.policy.state_dict().keys() == agent.policy.state_dict().keys()
    tree = container.read(tmp_path / "new")  # as it was saved before there were ranges
    tree["policy"] = {k: v for k, v in tree["policy"].items() if "action_" not in k}
    (tmp_path / "old").write_bytes(container.encode(tree))
    pyacrl.load(tmp_path / "old", wide).save(tmp_path / "again")
    for name, expected in (("new", 23), ("old", 16), ("again", 16)):
        assert pyacrl.load(tmp_path / name, wide).predict([1.0]) == pytest.approx(expected, 0.01)


def test_an_id_is_the_env_that_gymnasium_would_make(monkeypatch, tmp_path):
    monkeypatch.setattr(gymnasium.spec("MountainCar-v0"), "max_episode_steps", 7)
    agent = A2C("MountainCar-v0", **SMALL).learn(16)
    assert agent.metrics.episode_length == agent.evaluate(1).lengths == 7
    agent.save(tmp_path / "agent")
    spec = gymnasium.envs.registration.EnvSpec(
        "MountainCar-v0", CountingEnv, disable_env_checker=True
    )
    monkeypatch.setitem(gymnasium.registry, "MountainCar-v0", spec)
    assert A2C("MountainCar-v0", **SMALL).evaluate(1).mean == 6
    assert pyacrl.load(tmp_path / "agent").evaluate(1).mean == -7


def halved(original):
    def replacement(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if isinstance(result, torch.Tensor):
            return result / 2
        return result._replace(total=result.value) if hasattr(result, "total") else result[::1]

    return replacement


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (PPO, "loss"),
        (pyacrl.PPO.__mro__[1], "standardize"),
        (losses, "value_loss"),
        (losses, "_mean"),
        (Categorical, "log_prob"),
        (pyacrl.MlpPolicy, "forward"),
        (nn.Linear, "forward"),
        (nn.functional, "linear"),
        (torch, "tanh"),
    ],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patch_is_honoured(owner, name, when, monkeypatch):
    def make(engine):
        return PPO("CartPole-v1", engine=engine, n_epochs=2, device="cpu", **SMALL)

    early = [make("auto"), make("torch")]
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    auto, by_torch = early if when == "after" else (make("auto"), make("torch"))
    assert name.strip("_") in auto.learn(8).engine_reason
    assert relative_error(flat_weights(auto.policy), flat_weights(by_torch.learn(8).policy)) < 1e-5
    monkeypatch.undo()
    assert auto.engine == "fused"


def test_a_patched_loss_is_not_lost_by_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(PPO, "loss", halved(PPO.loss))
    PPO("CartPole-v1", **SMALL).save(tmp_path / "agent")
    assert pyacrl.load(tmp_path / "agent").engine == "torch"
    monkeypatch.undo()
    with pytest.raises(TypeError, match=r"loss\(\) replaced"):
        pyacrl.load(tmp_path / "agent")
    assert PPO.load(tmp_path / "agent").engine == "fused"


@pytest.mark.parametrize(
    "name",
    ["learning_rate", "learning_rte", "lr", "ent_coef", "seed", "env", "envs", "device", "buffer"],
)
def test_an_assignment_that_would_be_ignored_raises(name):
    agent = PPO("CartPole-v1", **SMALL)
    with pytest.raises(AttributeError, match=name):
        setattr(agent, name, 1e-5)
    with pytest.raises(AttributeError):
        agent.optimizer.lr = 1e-5


def test_names_of_the_users_own_can_be_assigned():
    class Annealed(A2C):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss._replace(total=self.ent_coef * loss.total)

    agent = Annealed("CartPole-v1", **SMALL)
    agent.history, agent.ent_coef, before = [], 0.0, flat_weights(agent.policy)
    assert torch.equal(flat_weights(agent.learn(8).policy), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.actor.register_forward_hook(lambda _, __, out: -out),
        lambda policy: policy.actor[0].register_forward_pre_hook(lambda _, x: -x[0]),
        lambda policy: policy.actor[0].weight.register_hook(torch.neg),
        lambda policy: setattr(policy.actor[1], "forward", torch.sin),
        lambda policy: setattr(policy.critic[0], "weight", policy.actor[0].weight),
    ],
)
def test_a_changed_default_network_is_asked_for(change, tmp_path):
    agent = A2C("CartPole-v1", **SMALL)
    change(agent.policy)
    agent.learn(8).save(tmp_path / "agent")
    with pytest.raises(TypeError, match="policy="):
        pyacrl.load(tmp_path / "agent")
    change(policy := A2C("CartPole-v1", **SMALL).policy)
    loaded = pyacrl.load(tmp_path / "agent", policy=policy)
    assert torch.equal(flat_weights(loaded.learn(8).policy), flat_weights(agent.learn(8).policy))


def test_frozen_layers_stay_frozen(tmp_path):
    agent = A2C("CartPole-v1", **SMALL)
    agent.policy.actor[0].requires_grad_(False)
    agent.learn(8).save(tmp_path / "agent")
    loaded = pyacrl.load(tmp_path / "agent")
    assert torch.equal(flat_weights(loaded.learn(8).policy), flat_weights(agent.learn(8).policy))


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, observations):
        return self.inner(observations)


@pytest.mark.parametrize(
    "passed", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), Around]
)
def test_a_trained_policy_brings_its_statistics(passed):
    old = A2C("Pendulum-v1", normalize=True, **SMALL).learn(400)
    new = PPO("Pendulum-v1", policy=passed(old.policy), normalize=True)
    assert new.value(np.ones(3)) == pytest.approx(old.value(np.ones(3)), 1e-4)
    with pytest.raises(ValueError, match="pass normalize=True"):
        PPO("Pendulum-v1", policy=passed(old.policy))
    plain = A2C("Pendulum-v1", **SMALL).learn(8)
    with pytest.raises(ValueError, match="pass normalize=False"):
        PPO("Pendulum-v1", policy=passed(plain.policy), normalize=True)


def test_and_those_of_its_wrappers():
    def make():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))

    old = A2C(make, **SMALL).learn(400)
    assert PPO(make, policy=old.policy, seed=0).evaluate(1).mean == old.evaluate(1).mean


def test_a_rate_given_at_load_is_where_its_schedule_starts(tmp_path):
    settings = SMALL | {"learning_rate_schedule": "linear", "total_steps": 160}
    A2C("CartPole-v1", **settings).learn().save(tmp_path / "agent")
    agent, rates = pyacrl.load(tmp_path / "agent", learning_rate=1e-4, total_steps=192), []
    agent.learn(16, lambda metrics: rates.append(metrics.learning_rate)).save(tmp_path / "agent")
    pyacrl.load(tmp_path / "agent").learn(None, lambda metrics: rates.append(metrics.learning_rate))
    assert rates == pytest.approx([1e-4, 0.75e-4, 0.5e-4, 0.25e-4])


def test_a_schedule_in_pieces_on_other_envs_is_as_in_one_call(tmp_path):
    settings = SMALL | {"learning_rate_schedule": "linear", "total_steps": 96}
    A2C("CartPole-v1", **settings).learn(16).save(tmp_path / "agent")
    whole, pieces = (pyacrl.load(tmp_path / "agent", num_envs=3) for _ in range(2))
    while pieces.num_timesteps < 96:
        pieces.learn(24)
    assert torch.equal(flat_weights(pieces.policy), flat_weights(whole.learn().policy))
    with pytest.raises(ValueError, match="raise total_steps"):
        pieces.learn(1)


@pytest.mark.parametrize(
    ("verdict", "stops"),
    [
        *((each, True) for each in (False, np.False_, np.array([False]), torch.tensor(False))),
        *((each, False) for each in (0.0, 0, np.float32(0), [], "", np.zeros(2), np.True_)),
    ],
)
def test_only_false_stops_a_run(verdict, stops):
    assert A2C("CartPole-v1", **SMALL).learn(24, lambda _: verdict).num_timesteps == 24 - 16 * stops


@pytest.mark.parametrize("when", ["between calls", "in a callback", "before a save"])
def test_training_goes_on_from_a_state_that_was_written(when, engine, device, tmp_path):
    agent = A2C("CartPole-v1", num_envs=2, engine=engine, device=device, **SMALL).learn(48)

    def write(_=None):
        agent.envs.state[1] = 0.125

    if when == "in a callback":
        agent.learn(32, write)
    else:
        write()
        if when == "before a save":
            agent.save(tmp_path / "agent")
            agent = pyacrl.load(tmp_path / "agent")
        agent.learn(1)
    assert agent.buffer.observations[0, 1].tolist() == [0.125] * 4


def test_a_users_env_is_left_as_it_was_and_an_edit_is_no_move():
    envs = counting_envs(2, length=50)
    agent, names = A2C(envs, **SMALL), set(vars(envs))

    def edit(metrics):
        envs.set_attr("terminates", metrics.steps % 32 == 0)
        envs.envs[0].actions.clear()

    assert agent.learn(160, edit).metrics.episode_length == 50
    assert set(vars(envs)) == names and not {"step", "reset"} & names


@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore::DeprecationWarning")
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_moved_envpool_is_noticed(is_moved):
    pool = pytest.importorskip("envpool").make_gymnasium("Pendulum-v1", max_episode_steps=12)
    agent = A2C(pool, **SMALL).learn(8)
    if is_moved:
        pool.step(np.zeros((1, 1), np.float32))
    assert agent.learn(8).buffer.truncated.any() != is_moved
    assert agent.learn(8).metrics.episode_length == 12


class Sensor(enum.Enum):
    HEAT = 1


class Level(enum.IntEnum):
    LOW = 3


@pytest.mark.parametrize("key", [Sensor.HEAT, Level.LOW, ("arm", 0), np.int64(4), b"raw", 0.5])
def test_any_lasting_key_can_be_saved(key, tmp_path):
    def make():
        return NoiseEnv(Dict({key: Box(0, 1, (2,))}), Discrete(2))

    agent = A2C(make, **SMALL).learn(8)
    agent.save(tmp_path / "agent")
    observation = {key: np.ones(2)}
    assert pyacrl.load(tmp_path / "agent", make).value(observation) == agent.value(observation)


class Remembers(Around):
    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_what_could_not_be_saved_is_refused_at_the_start(tmp_path):
    with pytest.raises(TypeError, match="no lasting name"):
        A2C(lambda: NoiseEnv(Dict({object(): Discrete(2)}), Discrete(2)), **SMALL)
    first, second = (Remembers(A2C("CartPole-v1").policy) for _ in range(2))
    first.note, second.note = {"stage": 2}, None
    A2C("CartPole-v1", policy=first).save(tmp_path / "agent")
    assert pyacrl.load(tmp_path / "agent", policy=second).policy.note == {"stage": 2}
    first.note = object()
    with pytest.raises(TypeError, match="_extra_state must be tensors or plain data"):
        A2C("CartPole-v1", policy=first)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("name", ["PPO", "TRPO"])
def test_torchs_default_device_changes_nothing(name, engine, tmp_path):
    def act():
        settings = {"n_steps": 32, "batch_size": 16, "normalize": True, "seed": 0}
        agent = getattr(pyacrl, name)("Pendulum-v1", engine=engine, device="cpu", **settings)
        agent.learn(64).save(tmp_path / "agent")
        agent = pyacrl.load(tmp_path / "agent", device="cpu").learn(32)
        return [*agent.predict(np.ones(3), deterministic=False), *agent.evaluate(1).returns]

    with torch.device("meta"):
        moved = act()
    assert moved == act()
