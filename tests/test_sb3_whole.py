"""pyacrl.sb3.PPO and A2C against Stable-Baselines3's own."""

import copy
import gc
import inspect
import subprocess
import sys
import weakref

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward
from sb3_runs import (
    assert_same_runs,
    assert_same_weights,
    build,
    close,
    one_torch_thread,  # noqa: F401
    run_both,
)
from stable_baselines3.common import vec_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

import pyacrl.sb3

DECAY = {"weight_decay": 0.5, "eps": 1e-3}


def short(env_id="Pendulum-v1", count=2, **options):
    return lambda: make_vec_env(env_id, count, 0, env_kwargs={"max_episode_steps": 17}, **options)


@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_run_is_sb3s_run_given_its_actions(algorithm, env_id):
    ours, _ = run_both(algorithm, short(env_id))
    assert ours.fallbacks == {}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("PPO", {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: left / 50}),
        ("PPO", {"clip_range_vf": lambda left: 0.01 + left / 50, "ent_coef": 0.1, "vf_coef": 0.2}),
        ("PPO", {"target_kl": 2e-4, "n_epochs": 8, "learning_rate": 1e-3}),
        ("PPO", {"normalize_advantage": False, "max_grad_norm": 1e3, "gamma": 0.8}),
        ("PPO", {"policy_kwargs": {"net_arch": {"pi": [7], "vf": [9, 5, 3]}, "log_std_init": 1}}),
        ("PPO", {"policy_kwargs": {"activation_fn": nn.ReLU, "share_features_extractor": False}}),
        ("PPO", {"policy_kwargs": {"net_arch": [], "optimizer_kwargs": {"betas": (0.5, 0.9)}}}),
        ("PPO", {"rollout_buffer_class": pyacrl.sb3.RolloutBuffer, "gae_lambda": 0.5}),
        ("A2C", {"use_rms_prop": False, "normalize_advantage": True, "ent_coef": 0.1}),
        *[("PPO", {"policy_kwargs": {"activation_fn": x}}) for x in (nn.ELU, nn.SiLU, nn.GELU)],
        *[
            ("PPO", {"policy_kwargs": {"optimizer_class": x, "optimizer_kwargs": DECAY}})
            for x in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
        ],
        ("A2C", {"n_steps": 1, "rms_prop_eps": 1e-2}),
    ],
)
def test_settings_mean_what_they_do_in_sb3(algorithm, settings):
    ours, stock = run_both(algorithm, short(), **settings)
    assert ours.fallbacks == {}
    if "target_kl" in settings:
        assert stock._n_updates < 3 * 8


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
def test_one_update_on_the_same_data(algorithm):
    settings = {"batch_size": 47} if algorithm == "PPO" else {}  # leaves a minibatch of one
    stock, _ = build(sb3, algorithm, short()(), **settings)
    stock.learn(48)
    ours, _ = build(pyacrl.sb3, algorithm, short()(), **settings)
    ours.set_parameters(copy.deepcopy(stock.get_parameters()))
    ours.rollout_buffer = copy.deepcopy(stock.rollout_buffer)
    before = stock.policy.parameters_to_vector()
    for model in (ours, stock):
        np.random.seed(0)
        model.train()
    assert ours.fallbacks == {}
    changes = [model.policy.parameters_to_vector() - before for model in (ours, stock)]
    assert np.linalg.norm(changes[0] - changes[1]) < 1e-3 * np.linalg.norm(changes[1])
    assert_same_weights(ours, stock)
    for mine, theirs in zip(ours.policy.parameters(), stock.policy.parameters(), strict=True):
        close(mine.grad, theirs.grad)


@pytest.mark.parametrize(
    "wrap",
    [
        vec_env.VecNormalize,
        lambda env: vec_env.VecFrameStack(vec_env.VecNormalize(env, clip_obs=1.0), 2),
        lambda env: vec_env.VecMonitor(vec_env.DummyVecEnv([lambda e=e: e.env for e in env.envs])),
    ],
)
def test_sb3s_vector_wrappers_run_at_every_step(wrap):
    ours, stock = run_both("PPO", lambda: wrap(short()()))
    assert ours.fallbacks == {}
    assert type(ours.get_env().unwrapped) is vec_env.DummyVecEnv
    if (theirs := stock.get_vec_normalize_env()) is not None:
        for name in ("obs_rms", "ret_rms"):
            for moment, value in vars(getattr(theirs, name)).items():
                close(getattr(getattr(ours.get_vec_normalize_env(), name), moment), value)


def test_on_our_own_vec_env():
    ours, _ = run_both("PPO", lambda: pyacrl.sb3.VecEnv("CartPole-v1", 3, max_episode_steps=17))
    assert ours.fallbacks == {}


def observing(space, function):
    def wrap(env):
        return TransformObservation(env, function, space)

    return short(wrapper_class=wrap)


@pytest.mark.parametrize(
    "make_env",
    [
        observing(spaces.Box(-9, 9, (3, 2), np.float64), lambda x: np.stack([x, -x], 1) * 1.0),
        observing(spaces.Discrete(3), lambda x: int(x.argmax())),
        observing(spaces.MultiBinary(3), lambda x: (x > 0).astype(np.int8)),
        short(
            wrapper_class=lambda env: TransformAction(
                env, lambda a: a.sum(keepdims=True)[0], spaces.Box(-0.5, 0.5, (2, 2), np.float64)
            )
        ),
    ],
)
def test_a_python_env_gets_the_fused_policy_and_update(make_env):
    ours, _ = run_both("PPO", make_env)
    assert list(ours.fallbacks) == ["env"]


def test_training_goes_on_across_calls_and_changes():
    def drive(model):
        model.learn(48)
        model.set_parameters(copy.deepcopy(model.get_parameters()))  # new optimiser state
        vector = model.policy.parameters_to_vector()
        model.policy.load_from_vector(0.9 * vector)  # new parameter memory
        model.learn(48, reset_num_timesteps=False)
        model.set_env(short()())
        model.ent_coef = 0.2
        model.learn(48)

    ours, _ = run_both("PPO", short(), drive, learning_rate=lambda left: 1e-3 * (1 + left))
    assert ours.fallbacks == {}


def test_two_optimisers_in_turn_each_keep_their_state():
    def drive(model):
        pair = model.policy.optimizer, torch.optim.Adam(model.policy.parameters(), eps=1e-3)
        for turn in (0, 1, 0):
            model.policy.optimizer = pair[turn]
            model.learn(48)

    assert run_both("PPO", short(), drive)[0].fallbacks == {}


class Buffer(RolloutBuffer):
    pass


def test_a_buffer_of_ones_own_is_sb3s_own_run(caplog):
    tapes = []
    for library in (pyacrl.sb3, sb3):
        model, tape = build(library, "PPO", short()(), rollout_buffer_class=Buffer)
        model.learn(96)
        tapes.append(tape)
    assert_same_runs(*tapes)
    assert tapes[0].model.engines == {"rollout": "sb3", "update": "sb3"}
    assert "Buffer" in tapes[0].model.fallbacks["rollout"]
    assert sum("Buffer" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"optimizer_kwargs": {"amsgrad": True, "eps": 1e-5}}, None, "amsgrad"),
        ({"optimizer_class": RMSpropTFLike}, None, "RMSpropTFLike"),
        ({}, lambda policy: policy.log_std.requires_grad_(False), "frozen"),
        ({}, lambda policy: policy.log_std.register_hook(lambda gradient: -gradient), "hook"),
        ({}, lambda policy: policy.optimizer.register_step_pre_hook(lambda *_: None), "hook"),
    ],
)
def test_rollouts_stay_fused_when_only_the_update_cannot_be(options, change, reason):
    def drive(model):
        model.learn(48)
        if change:
            change(model.policy)
        model.learn(48)

    ours, _ = run_both("PPO", short(), drive, policy_kwargs=options)
    assert ours.engines == {"rollout": "fused", "update": "torch"}
    assert reason in ours.fallbacks["update"]


def test_mixed_in_and_patched_methods_are_called(monkeypatch):
    calls = []

    class Theirs(sb3.A2C):
        def train(self):
            calls.append("mixin")

    class Both(pyacrl.sb3.A2C, Theirs):
        def _update_info_buffer(self, infos, dones=None):
            calls.append("infos")

    Both("MlpPolicy", "CartPole-v1", device="cpu").learn(5)
    monkeypatch.setattr(sb3.A2C, "train", lambda self: calls.append("patch"))
    pyacrl.sb3.A2C("MlpPolicy", "CartPole-v1", device="cpu").learn(5)
    assert calls == ["infos"] * 5 + ["mixin", "patch"]


@pytest.mark.filterwarnings("ignore:You are trying to run")
def test_the_device_is_the_one_asked_for(device):
    model = pyacrl.sb3.A2C("MlpPolicy", "CartPole-v1", device=device).learn(10)
    assert model.policy.device.type == device
    assert ("rollout" in model.fallbacks) == (device == "cuda")


def test_a_seed_repeats_a_run_and_noise_has_the_policys_spread():
    def run(seed):
        settings = {"n_steps": 512, "seed": seed, "policy_kwargs": {"log_std_init": 1.0}}
        model, tape = build(pyacrl.sb3, "A2C", short()(), **settings)
        model.learn(2048, log_interval=1)
        return np.stack([rollout["actions"].ravel() for rollout in tape.rollouts])

    actions = run(0)
    assert np.array_equal(actions, run(0)) and not np.allclose(actions, run(1))
    assert actions.std() == pytest.approx(np.e, rel=0.08)
    assert abs(np.corrcoef(actions)[0, 1]) < 0.15


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda env: TransformReward(env, lambda _: np.nan), "reward of env 0 at step 0"),
        (
            lambda env: TransformObservation(env, lambda x: x * np.nan, None),
            "observation of env 0 at step 0",
        ),
    ],
)
def test_a_nan_is_named_before_the_weights_move(wrap, message):
    model, _ = build(pyacrl.sb3, "PPO", short(wrapper_class=wrap)())
    before = model.policy.parameters_to_vector()
    with pytest.raises(ValueError, match=message):
        model.learn(48)
    assert np.array_equal(model.policy.parameters_to_vector(), before)
    model.set_env(short()())
    assert model.learn(48).num_timesteps == 48


def test_it_learns_cartpole():
    model = pyacrl.sb3.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(50_000)
    assert evaluate_policy(model, pyacrl.sb3.VecEnv("CartPole-v1", 5, seed=1), 5)[0] > 200


WITHOUT_PYACRL = """
import sys
sys.modules["pyacrl"] = None
import stable_baselines3 as sb3
for name in sys.argv[1:]:
    model = getattr(sb3, name[:3]).load(name, device="cpu")
    model.set_env(sb3.common.env_util.make_vec_env("Pendulum-v1", 2))
    model.learn(48, reset_num_timesteps=False).save(name + "-on")
    sb3.common.vec_env.VecNormalize.load("statistics.pkl", model.get_env())
"""


def test_zips_go_both_ways(tmp_path):
    makers = {"PPO": pyacrl.sb3, "A2C": pyacrl.sb3, "PPO-pieces": sb3}
    for name, library in makers.items():
        env = vec_env.VecNormalize(pyacrl.sb3.VecEnv("Pendulum-v1", 2))
        model, _ = build(library, name[:3], env, rollout_buffer_class=pyacrl.sb3.RolloutBuffer)
        model.learn(48).save(tmp_path / name)
        assert_same_weights(model, getattr(sb3, name[:3]).load(tmp_path / name, device="cpu"))
    env.save(tmp_path / "statistics.pkl")
    subprocess.run([sys.executable, "-c", WITHOUT_PYACRL, *makers], cwd=tmp_path, check=True)

    for name in makers:
        kind = getattr(pyacrl.sb3, name[:3])
        model = kind.load(tmp_path / f"{name}-on", short()(), device="cpu")
        model.learn(48, reset_num_timesteps=False)
        assert (type(model), model.num_timesteps, model.fallbacks) == (kind, 144, {})
        steps = {float(state["step"]) for state in model.policy.optimizer.state.values()}
        assert steps == {3 if name == "A2C" else 24}


def test_without_sb3_the_extra_is_named():
    code = "import sys; sys.modules['stable_baselines3'] = None; import pyacrl.sb3"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'pyacrl[sb3]'" in result.stderr


def test_tensorboard_gets_sb3s_tags(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    tags = []
    for run, library in enumerate((pyacrl.sb3, sb3), 1):
        settings = {"n_steps": 32, "n_epochs": 1, "tensorboard_log": str(tmp_path), "device": "cpu"}
        library.PPO("MlpPolicy", short()(), **settings).learn(128).logger.close()
        tags.append(
            set(events.EventAccumulator(f"{tmp_path}/PPO_{run}").Reload().Tags()["scalars"])
        )
    assert tags[0] == tags[1] >= {"train/loss", "rollout/ep_rew_mean"}


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_they_are_sb3s_classes_and_are_freed(name):
    ours, stock = getattr(pyacrl.sb3, name), getattr(sb3, name)
    assert issubclass(ours, stock) and inspect.signature(ours) == inspect.signature(stock)
    model = build(pyacrl.sb3, name, gymnasium.make("CartPole-v1"))[0].learn(24)
    assert vars(model).keys() == vars(build(sb3, name, "CartPole-v1")[0].learn(24)).keys()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
