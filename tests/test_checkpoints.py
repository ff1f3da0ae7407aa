import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import pyacrl
from pyacrl.checkpoint import container
from pyacrl.checkpoint.spaces import describe, rebuild
from pyacrl.envs.tables.table import Table

SMALL = {"num_envs": 3, "n_steps": 24, "hidden": (8,), "seed": 5, "threads": 1}
REPEATABLE = ["REINFORCE", "VPG", "A2C", "NPG", "TRPO", "PPO"]


def weights(agent):
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach().cpu()


def assert_same_run(one, other):
    assert torch.equal(weights(one), weights(other))
    assert repr(one.metrics[:-1]) == repr(other.metrics[:-1])  # all but the speed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent"


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(name, "CartPole-v1") for name in REPEATABLE]
    + [("PPO", "Pendulum-v1"), ("VPG", "FrozenLake-v1"), ("A2C", "Acrobot-v1")],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, algorithm, env, engine, device):
    settings = SMALL | {"total_steps": 700, "learning_rate_schedule": "linear", "normalize": True}
    unbroken, broken = (
        getattr(pyacrl, algorithm)(env, engine=engine, device=device, **settings) for _ in range(2)
    )
    for steps in (0, 300):
        broken.learn(steps).save(tmp_path / "run" / "agent")
        broken = pyacrl.load(tmp_path / "run" / "agent")
    assert type(broken) is type(unbroken) and broken.config == unbroken.config
    assert_same_run(broken.learn(), unbroken.learn())


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"recurrent": "lstm", "recurrent_size": 4, "sequence_length": 5}),
        ("Taxi-v4", {"recurrent": "gru", "recurrent_size": 4, "shared": True}),
        ("Taxi-v4", {}),
    ],
)
def test_memories_and_masks_go_on_in_mid_episode(path, env, settings, device):
    agent = pyacrl.A2C(env, device=device, **SMALL, **settings).learn(100)
    agent.save(path)
    assert_same_run(pyacrl.load(path).learn(100), agent.learn(100))


def test_masks_are_not_dropped_in_silence(path):
    def unmasked():
        env = gymnasium.make("FrozenLake-v1")
        env.observation_space, env.action_space = spaces.Discrete(500), spaces.Discrete(6)
        return env

    pyacrl.A2C("Taxi-v4", **SMALL).save(path)
    with pytest.raises(ValueError, match="trained with action masks"):
        pyacrl.load(path, unmasked)
    assert not pyacrl.load(path, unmasked, action_masks=False).buffer.is_masked


def test_convolutions_come_back_only_for_pixels_of_the_same_range(path):
    def make(high=255):
        view = spaces.Box(0, high, (5, 5), np.uint8)
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("CartPole-v1"), lambda _: {"view": view.high}, spaces.Dict(view=view)
        )

    agent, seen = pyacrl.A2C(make, network="cnn", **SMALL).learn(1), {"view": np.eye(5, dtype="B")}
    agent.save(path)
    assert pyacrl.load(path, make).value(seen) == agent.value(seen)
    with pytest.raises(ValueError, match="observation space"):
        pyacrl.load(path, lambda: make(9))


def random_table():
    random = np.random.default_rng(0)
    chances, rewards = random.dirichlet(np.ones(4), (4, 2)), random.normal(size=(4, 2, 4))
    return Table(chances, start=[0.25] * 4, rewards=rewards, features=random.normal(size=(4, 3)))


@pytest.mark.parametrize(
    ("env", "keywords"),
    [
        ("Pendulum-v1", {"g": 3.0}),
        ("FrozenLake-v1", {"desc": ["SF", "HG"]}),
        (random_table(), {}),
    ],
)
def test_a_native_envs_keywords_and_table_come_back(path, env, keywords, device):
    envs = pyacrl.make_vec(env, 3, max_episode_steps=17, device=device, **keywords)
    agent = pyacrl.A2C(envs, device=device, **SMALL).learn(100)
    agent.save(path)
    assert_same_run(pyacrl.load(path).learn(300), agent.learn(300))


def test_predictions_values_and_their_random_stream_come_back(path, device):
    agent = pyacrl.PPO("Pendulum-v1", normalize=True, device=device, **SMALL).learn(200)
    observations = np.random.default_rng(0).normal(size=(9, 3))
    agent.predict(observations, deterministic=False)
    agent.save(path)
    loaded = pyacrl.load(path)
    assert np.array_equal(loaded.value(observations), agent.value(observations))
    assert np.array_equal(loaded.predict(observations, False), agent.predict(observations, False))
    assert loaded.num_timesteps == 216 and repr(loaded.metrics) == repr(agent.metrics)


def test_a_checkpoint_goes_on_alike_on_another_engine_and_device(path, device):
    agent = pyacrl.A2C("Pendulum-v1", normalize=True, device=device, engine="fused", **SMALL)
    agent.learn(200).save(path)
    moved = pyacrl.load(path, engine="torch", device="cpu").learn(1)
    assert (agent.engine, moved.engine) == ("fused", "torch")
    torch.testing.assert_close(weights(moved), weights(agent.learn(1)), atol=1e-5, rtol=0)


def rewrite(path, change):
    tree = container.read(path)
    change(tree)
    path.write_bytes(container.encode(tree))


def test_a_device_that_this_machine_lacks_is_chosen_afresh(path):
    pyacrl.A2C("CartPole-v1", **SMALL).learn(1).save(path)
    rewrite(path, lambda tree: tree["settings"].update(device="cuda:99"))
    assert pyacrl.load(path).learn(1).config.device == "auto"


def test_a3c_goes_on_from_its_shared_state_with_new_episodes(path, engine):
    settings = SMALL | {"num_workers": 1, "normalize": True, "engine": engine}
    agent = pyacrl.A3C("Pendulum-v1", **settings).learn(72)
    agent.save(path)
    loaded = pyacrl.load(path)
    assert torch.equal(weights(loaded), weights(agent))
    assert torch.equal(loaded.optimizer.second_moment, agent.optimizer.second_moment)
    loaded.learn(72)
    assert (
        loaded.optimizer.steps[0] == 2
        and loaded.buffer.normalizer.arrays["observation_moments"][0] == 144
    )
    old, new = (each.trainer.workers[0].learner.buffer.observations[0] for each in (agent, loaded))
    assert not np.array_equal(old, new)


def test_a3c_saves_while_its_workers_run(path):
    agent = pyacrl.A3C("CartPole-v1", normalize=True, **SMALL)
    agent.learn(720, lambda _: agent.save(path))
    assert pyacrl.load(path).learn(72).num_timesteps == 792


@pytest.mark.parametrize("algorithm", ["PPO", "VPG", "TRPO"])
@pytest.mark.parametrize("calls", [7, 40])
def test_ctrl_c_in_mid_iteration_leaves_an_agent_that_saves_and_goes_on(path, algorithm, calls):
    agent = getattr(pyacrl, algorithm)("CartPole-v1", normalize=True, **SMALL).learn(1)
    countdown = iter(range(calls, -1, -1))
    hook = agent.policy.register_forward_hook(
        lambda *_: None if next(countdown) else signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        agent.learn()
    hook.remove()
    agent.save(path)
    assert_same_run(pyacrl.load(path).learn(200), agent.learn(200))


def test_an_env_with_no_id_is_asked_for_and_starts_new_episodes(path):
    def make():
        return gymnasium.make("Pendulum-v1")

    agent = pyacrl.A2C(make, **SMALL).learn(1)
    agent.save(path)
    with pytest.raises(TypeError, match=r"Pendulum-v1 .* pass the env"):
        pyacrl.load(path)
    with pytest.raises(ValueError, match="observation space"):
        pyacrl.load(path, "CartPole-v1")
    loaded = pyacrl.load(path, make).learn(1)
    assert not np.array_equal(loaded.buffer.observations[0], agent.buffer.observations[0])
    assert pyacrl.load(path, pyacrl.make_vec("Pendulum-v1", 5)).learn(1).num_timesteps == 72 + 120


def normalised():
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    return gymnasium.wrappers.NormalizeReward(env)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_statistics_of_each_envs_wrappers_come_back(path, mode, caplog):
    agent = pyacrl.A2C(normalised, vectorization_mode=mode, **SMALL).learn(1)
    agent.save(path)
    loaded = pyacrl.load(path, normalised)
    for name in ("obs_rms", "return_rms"):
        old, new = ([vars(x) for x in each.envs.get_attr(name)] for each in (agent, loaded))
        np.testing.assert_equal(new, old)
    assert loaded.evaluate(1).mean == agent.evaluate(1).mean and not caplog.text
    agent.close()
    loaded.close()
    pyacrl.A2C("Pendulum-v1", **SMALL).save(path)
    pyacrl.load(path, normalised)
    assert "holds no statistics" in caplog.text


def test_the_statistics_of_a_vector_wrapper_come_back(path):
    old, new = (
        gymnasium.wrappers.vector.NormalizeObservation(pyacrl.make_vec("Pendulum-v1", 3))
        for _ in range(2)
    )
    pyacrl.A2C(old, **SMALL).learn(1).save(path)
    loaded = pyacrl.load(path, new)
    np.testing.assert_equal(vars(new.obs_rms), vars(old.obs_rms))
    assert loaded.learn(1).num_timesteps == 144 and new.obs_rms.count > old.obs_rms.count + 72


def test_an_id_that_imports_a_module_must_be_passed_again(path):
    env_id = "gymnasium.envs:Pendulum-v1"
    pyacrl.A2C(env_id, **SMALL).save(path)
    with pytest.raises(TypeError, match="would import a module"):
        pyacrl.load(path)
    assert pyacrl.load(path, env_id).learn(1).num_timesteps == 72


class Tied(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh())
        self.actor = self.also = nn.Linear(width, 2)
        self.register_buffer("half_precision", torch.rand(2).bfloat16())

    def forward(self, observations):
        features = self.body(observations)
        return self.actor(features) + self.half_precision, self.also(features).sum(-1)


def test_a_module_of_ones_own_is_asked_for_and_filled(path):
    agent = pyacrl.A2C("CartPole-v1", policy=Tied(), num_envs=3, seed=0).learn(60)
    agent.save(path)
    with pytest.raises(TypeError, match="policy="):
        pyacrl.load(path)
    with pytest.raises(ValueError, match=r"body.0.weight has shape \(6, 4\)"):
        pyacrl.load(path, policy=Tied(7))
    assert_same_run(pyacrl.load(path, policy=Tied()).learn(60), agent.learn(60))


def test_a_default_network_with_a_swapped_layer_is_not_rebuilt_without_it(path):
    agent = pyacrl.A2C("CartPole-v1", **SMALL)
    agent.policy.actor[1] = nn.ELU()
    agent.save(path)
    with pytest.raises(TypeError, match="policy="):
        pyacrl.load(path)


def test_a_subclass_loads_itself_and_is_never_dropped_in_silence(path):
    class Doubled(pyacrl.A2C):
        def loss(self, batch):
            return super().loss(batch._replace(advantages=2 * batch.advantages))

    agent = Doubled("CartPole-v1", **SMALL).learn(1)
    agent.save(path)
    with pytest.raises(TypeError, match=r"Doubled.load\(\)"):
        pyacrl.load(path)
    with pytest.raises(TypeError, match="holds A2C, not PPO"):
        pyacrl.PPO.load(path)
    assert_same_run(Doubled.load(path).learn(100), agent.learn(100))


def test_settings_may_change_unless_the_arrays_depend_on_them(path):
    pyacrl.A2C("CartPole-v1", **SMALL).learn(1).save(path)
    assert pyacrl.load(path, num_envs=2, total_steps=120).learn().num_timesteps == 120
    same, other = (weights(pyacrl.load(path, seed=seed).learn(1)) for seed in (5, 6))
    assert not torch.equal(same, other)
    for change in ({"activation": "relu"}, {"normalize": True}, {"optimizer": "adam"}):
        with pytest.raises(ValueError, match="cannot change"):
            pyacrl.load(path, **change)
    with pytest.raises(TypeError, match="did you mean 'gamma'"):
        pyacrl.load(path, gama=0.5)


def test_a_missing_setting_takes_its_default_and_newer_files_are_refused(path):
    pyacrl.A2C("CartPole-v1", vf_coef=0.1, **SMALL).save(path)
    rewrite(path, lambda tree: tree["settings"].pop("vf_coef"))
    assert pyacrl.load(path).config.vf_coef == 0.5
    rewrite(path, lambda tree: tree["settings"].update(curiosity=1))
    with pytest.raises(ValueError, match=r"newer pyacrl.*'curiosity'"):
        pyacrl.load(path)
    rewrite(path, lambda tree: tree.update(format=container.FORMAT + 1))
    with pytest.raises(ValueError, match="upgrade pyacrl"):
        pyacrl.load(path)


def test_every_kind_of_space_comes_back(path):
    box = spaces.Box(np.array([-np.inf, 0.1]), np.array([2, np.inf]), dtype=np.float64)
    parts = [
        *(box, spaces.Box(0, 255, (2, 3), np.uint8), spaces.Box(-1, 1, ())),
        *(spaces.Box(0, 1, (2,), bool), spaces.Discrete(3, start=-1), spaces.MultiBinary(3)),
        spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]]),
        *(spaces.MultiBinary([2, 2]), spaces.Text(4, charset="ab"), spaces.Sequence(box)),
        *(spaces.Graph(box, None), spaces.Graph(box, box), spaces.OneOf([box, box])),
    ]
    space = spaces.Dict([("z", spaces.Tuple(parts)), ("$array", box), (3, box)])
    path.write_bytes(container.encode(describe(space)))
    found = rebuild(container.read(path))
    assert found == space and list(found) == list(space)
