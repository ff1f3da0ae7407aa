"""`configure`, the schedules and the normaliser that users fit."""

import copy
import functools
import math
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from oracle import NoiseEnv, ReferenceLearner, flat_weights, relative_error
from sameness import weights
from test_device_placement import kernel_calls  # noqa: F401
from test_engines import learn_and_recall_batches
from test_native_network import CLIP, ENVS, RATE, STEPS, Rig
from test_numbers import logging_agent

import pyacrl
from pyacrl.config import CONFIGS
from pyacrl.training import fusion, steering

SMALL = {"num_envs": 4, "n_steps": 16, "hidden": (8,), "seed": 0, "threads": 1}
ADAPTIVE = {"learning_rate_schedule": "adaptive", "target_kl": 0.01}


def rates(agent, iterations):
    seen = []
    agent.learn(iterations * 64, lambda metrics: seen.append(metrics.learning_rate))
    return seen


@pytest.mark.parametrize(
    ("kind", "decoupled"),
    [(torch.optim.Adam, False), (torch.optim.AdamW, True), (torch.optim.RMSprop, False)],
)
def test_weight_decay_is_torchs(any_back_end, kind, decoupled):
    rig, is_adam = Rig(any_back_end), kind is not torch.optim.RMSprop
    network, (storage, _) = rig.network(), rig.storage()
    learner = rig.backend.Learner(network, storage)
    twins = [each["value"].double().requires_grad_() for each in rig.parameters]
    reference = kind(twins, RATE, eps=1e-3, weight_decay=0.3)
    optimizer = rig.backend.OptimizerSettings(
        **{"adam": is_adam, "beta1": 0.9 * is_adam, "beta2": 0.999 if is_adam else 0.99},
        **{"eps": 1e-3, "max_grad_norm": 0.1, "weight_decay": 0.3, "decoupled": decoupled},
        steps=rig.zeros(1, dtype=torch.float64),
        schedule=torch.tensor([RATE, CLIP], dtype=torch.float64, device=any_back_end),
    )
    settings = fusion.FusedUpdate(1, STEPS * ENVS)._asdict()
    for _ in range(4):
        learner.update(optimizer, rig.backend.UpdateSettings(**settings), None)
        for twin, parameter in zip(twins, rig.parameters, strict=True):
            twin.grad = parameter["gradient"].double()
        assert torch.nn.utils.clip_grad_norm_(twins, 0.1) > 0.1
        reference.step()
    for twin, parameter in zip(twins, rig.parameters, strict=True):
        torch.testing.assert_close(parameter["value"].double(), twin, rtol=0, atol=2e-5)


def adaptive_update(reference, batches, rate, low, high):
    """The rule of rsl_rl: the rate moves before each step. Also gives each move's way."""
    target, moves = reference.config.target_kl, []
    for i, batch in enumerate(batches):
        total, terms = reference.loss(batch, 0.2)
        if i and not target / 2 <= terms["approx_kl"] <= 2 * target:
            moves.append(terms["approx_kl"] < target)
            rate = min(rate * 1.5, high) if moves[-1] else max(rate / 1.5, low)
        reference.optimizer.param_groups[0]["lr"] = rate
        reference.optimizer.zero_grad()
        total.backward()
        torch.nn.utils.clip_grad_norm_(reference.policy.parameters(), 0.5)
        reference.optimizer.step()
    return rate, moves


def test_the_adaptive_rate_follows_its_rule_in_float64(engine, any_back_end):
    bounds = {"min_learning_rate": 4e-3, "max_learning_rate": 0.02, "learning_rate": 5e-3}
    settings = SMALL | ADAPTIVE | bounds | {"target_kl": 5e-4, "batch_size": 32, "n_epochs": 4}
    agent = pyacrl.PPO("Pendulum-v1", engine=engine, device=any_back_end, **settings)
    reference, rate, seen = ReferenceLearner(agent), 5e-3, set()
    start = flat_weights(agent.policy)
    for _ in range(2):
        rate, moves = adaptive_update(reference, learn_and_recall_batches(agent), rate, 4e-3, 0.02)
        seen.update(moves)
        assert agent.metrics.learning_rate == pytest.approx(rate, rel=1e-12)
        assert agent.metrics.updates == 8  # target_kl stops nothing
    assert seen == {False, True}
    moved = flat_weights(agent.policy) - start, flat_weights(reference.policy) - start
    assert relative_error(*moved) < 2e-3


def test_an_adaptive_rate_keeps_to_its_bounds_and_waits_for_the_warm_up():
    settings = SMALL | ADAPTIVE | {"batch_size": 16}
    assert rates(pyacrl.PPO("CartPole-v1", **settings | {"target_kl": 100.0}), 1) == [1e-2]
    assert rates(pyacrl.PPO("CartPole-v1", **settings | {"target_kl": 1e-30}), 1)[0] < 1e-4
    agent = pyacrl.PPO("CartPole-v1", warmup_steps=192, **settings | {"target_kl": 100.0})
    ramp = [1e-5 + (3e-4 - 1e-5) * share for share in (1 / 3, 2 / 3)]
    assert rates(agent, 3) == pytest.approx([*ramp, 1e-2])
    assert agent.configure(max_learning_rate=1e-3).scheduled("learning_rate") == 1e-3
    assert agent.configure(learning_rate=3e-4).scheduled("learning_rate") == 3e-4


def test_an_adaptive_run_goes_on_from_a_checkpoint_bit_for_bit(engine, tmp_path):
    agent = pyacrl.PPO("Pendulum-v1", engine=engine, n_epochs=2, **SMALL | ADAPTIVE).learn(128)
    agent.save(tmp_path / "a")
    assert agent.metrics.learning_rate != 3e-4
    assert weights(pyacrl.load(tmp_path / "a").learn(128)).equal(weights(agent.learn(128)))


@pytest.mark.parametrize("name", ["A2C", "A3C", "PPO", "TRPO"])
def test_the_rate_warms_up_then_falls_to_its_floor_and_stays(name):
    settings = {"learning_rate": 0.01, "min_learning_rate": 0.002, "warmup_steps": 256}
    settings |= {"learning_rate_schedule": "linear", "total_steps": 512}
    settings |= {"num_workers": 1} if name == "A3C" else {}
    agent = getattr(pyacrl, name)("CartPole-v1", **SMALL, **settings)
    shares = [min((i + 1) / 4, 1) * max(1 - i / 8, 0) for i in range(10)]
    assert rates(agent, 10) == pytest.approx([0.002 + 0.008 * share for share in shares])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("name", ["REINFORCE", "VPG", "A2C", "A3C", "PPO"])
def test_an_entropy_schedule_equals_setting_the_weight_by_hand(name, env, engine):
    settings = SMALL | {"engine": engine, "ent_coef": 0.5, "total_steps": 200}
    settings |= {"learning_rate": 0.01, "max_grad_norm": None, "normalize_rewards": True}
    settings |= {"A3C": {"num_workers": 1}, "PPO": {"n_epochs": 1}}.get(name, {})
    by_hand, constant = (getattr(pyacrl, name)(env, **settings) for _ in range(2))
    falling = getattr(pyacrl, name)(env, ent_coef_schedule="cosine", min_ent_coef=0.1, **settings)
    for _ in range(3):
        share = math.cos(math.pi / 2 * min(by_hand.num_timesteps / 200, 1)) ** 2
        by_hand.configure(ent_coef=0.1 + 0.4 * share)
        wanted, found, other = (weights(x.learn(1)) for x in (by_hand, falling, constant))
    assert relative_error(found, wanted) < 1e-6 < relative_error(other, wanted) / 3


CHANGES = {
    "learning_rate": 0.02,
    "learning_rate_schedule": "cosine",
    "warmup_steps": 9000,
    "gamma": 0.5,
    "gae_lambda": 0.3,
    "optimizer_eps": 0.1,
    "max_grad_norm": 1e-3,
    "n_epochs": 3,
    "batch_size": 8,
    "ent_coef": 0.3,
    "vf_coef": 0.01,
    "clip_range": 1e-4,
    "clip_range_vf": 1e-4,
    "target_kl": 1e-9,
    "weight": "total_return",
    "cg_max_steps": 1,
    "cg_damping": 5.0,
    "n_critic_updates": 1,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_each_change_gives_the_run_of_an_agent_that_was_made_so(name, engine):
    settings = SMALL | {"engine": engine, "total_steps": 3000}
    settings |= {"a3c": {"num_workers": 1}, "ppo": {"n_epochs": 2, "clip_range": 1e-3}}.get(
        name, {}
    )
    settings |= {"n_critic_updates": 2} if name in ("npg", "trpo") else {}
    kind = getattr(pyacrl, name.upper())
    plain = kind("CartPole-v1", **settings).learn(1).learn(1)
    changes = {k: v for k, v in CHANGES.items() if k in vars(plain.config)}
    changes["normalize_advantage"] = not plain.config.normalize_advantage
    if name == "vpg":  # for which it needs another weight
        del changes["gae_lambda"]
    for key, value in changes.items():
        made = kind("CartPole-v1", **settings | {key: value}).learn(1).learn(1)
        changed = kind("CartPole-v1", **settings).learn(0).configure(**{key: value})
        assert weights(changed.learn(1).learn(1)).equal(weights(made)), key
        assert not weights(made).equal(weights(plain)), key


def test_a_change_in_a_callback_equals_loading_with_it_and_a_checkpoint_keeps_it(engine, tmp_path):
    def steer(metrics):
        if metrics.steps == 128:
            agent.save(tmp_path / "before")
            agent.configure(**changes).save(tmp_path / "after")

    changes = {"learning_rate": 0.01, "n_epochs": 1, "ent_coef": 0.1, "total_steps": 384}
    settings = {"learning_rate_schedule": "linear", "total_steps": 256, "n_epochs": 2}
    agent, seen = pyacrl.PPO("Pendulum-v1", engine=engine, **SMALL, **settings), []
    agent.learn(callback=[steer, lambda metrics: seen.append(metrics.learning_rate)])
    assert seen == pytest.approx([3e-4, 2.25e-4, 0.01, 0.0075, 0.005, 0.0025])
    for other in (pyacrl.load(tmp_path / "before", **changes), pyacrl.load(tmp_path / "after")):
        assert other.config == agent.config and weights(other.learn()).equal(weights(agent))


def test_the_workers_of_a3c_take_up_a_change_and_a_new_budget(engine):
    def lower_until_seen(metrics):
        agent.configure(learning_rate=0.0)
        return metrics.learning_rate != 0

    agent = pyacrl.A3C("CartPole-v1", num_workers=2, engine=engine, total_steps=64, **SMALL)
    assert agent.learn(callback=lambda _: agent.configure(total_steps=640)).num_timesteps == 640
    before = weights(agent.learn(10**7, lower_until_seen))
    assert agent.num_timesteps < 10**7 and weights(agent.learn(640)).equal(before)


@pytest.mark.parametrize(
    ("changes", "error", "said"),
    [
        ({"n_steps": 8}, ValueError, r"n_steps cannot change from 16.*pyacrl.load"),
        ({"hidden": (4,)}, ValueError, "hidden cannot change.*new agent"),
        ({"normalize_rewards": True}, ValueError, "normalize_rewards cannot change"),
        ({"lerning_rate": 0.1}, TypeError, "did you mean 'learning_rate'"),
        ({"gamma": 2}, ValueError, "gamma must be between"),
        ({"min_learning_rate": 0.5}, ValueError, "min_learning_rate is 0.5, which is above"),
        ({"max_learning_rate": 1e-9}, ValueError, "max_learning_rate is 1e-09, which is below"),
        (ADAPTIVE | {"n_epochs": 1}, ValueError, "has only one"),
        ({"learning_rate_schedule": "adaptive"}, ValueError, "needs a target_kl"),
    ],
)
def test_a_refused_change_is_named_and_changes_nothing(changes, error, said):
    agent = pyacrl.PPO("CartPole-v1", **SMALL)
    before = agent.config
    with pytest.raises(error, match=said):
        agent.configure(**{"vf_coef": 0.1} | changes)
    assert agent.config is before and agent.configure(n_steps=16).config == before


@pytest.mark.cuda
def test_an_adaptive_rate_adds_no_wait_for_the_card(engine, recwarn):
    settings = SMALL | ADAPTIVE | {"engine": engine, "device": "cuda"}
    agent = pyacrl.PPO("Pendulum-v1", **settings).learn(192)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        recwarn.clear()
        warnings.simplefilter("always")
        agent.learn(5 * 64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in recwarn) == 5 + 1


def test_a_rate_below_the_floor_takes_the_floor_along(run, tmp_path):
    agent = pyacrl.A2C("CartPole-v1", learning_rate=0.02, min_learning_rate=0.001)
    agent.save(tmp_path / "a")
    assert run("train --fork a --out b --learning-rate 2e-5 --total-steps 5")[0] == 0
    for each in (
        agent.configure(learning_rate=2e-5),
        pyacrl.load("b"),
        pyacrl.load(tmp_path / "a", learning_rate=2e-5),
    ):
        assert each.config.min_learning_rate == pytest.approx(1e-6)


def test_only_ppo_adapts_and_no_change_runs_a_schedule_past_zero():
    with pytest.raises(ValueError, match="only PPO"):
        pyacrl.TRPO("CartPole-v1", **ADAPTIVE)
    agent = pyacrl.A2C("CartPole-v1", total_steps=128, **SMALL)
    with pytest.raises(ValueError, match="reaches zero"):
        agent.learn(640, lambda _: agent.configure(learning_rate_schedule="linear"))


def test_every_changeable_name_is_a_setting():
    assert {name for kind in CONFIGS.values() for name in vars(kind())} >= steering.CHANGEABLE


def test_steering_and_logging_never_read_the_device_in_an_update(engine, kernel_calls):  # noqa: F811
    settings = SMALL | ADAPTIVE | {"ent_coef": 0.1, "ent_coef_schedule": "linear", "n_epochs": 2}
    settings |= {"device": "meta", "cuda_graphs": False}  # whose tensors hold nothing to read
    make = pyacrl.PPO if engine == "fused" else functools.partial(logging_agent, pyacrl.PPO)
    agent = make("CartPole-v1", **settings).configure(learning_rate=0.1, vf_coef=0.1)
    trainer = agent.trainer
    trainer.collector.begin()
    trainer.collector.collect(trainer.learner.graphs)
    assert trainer.learner.steer(0) is None
    trainer.learner.learn()
    assert {"fused": "update", "torch": "plan_step"}[engine] in {name for name, _ in kernel_calls}


def test_a_graph_is_dropped_for_every_change_that_it_may_hold(engine):
    def outlasts(agent, **changes):
        captured = agent.trainer.learner.graphs.captured
        captured["update"] = None
        agent.configure(**changes)
        return "update" in captured

    agent = pyacrl.PPO("CartPole-v1", engine=engine)
    assert outlasts(agent, learning_rate=0.1, clip_range=0.1)
    for name in ("ent_coef", "vf_coef", "max_grad_norm", "optimizer_eps", "n_epochs", "batch_size"):
        assert not outlasts(agent, **{name: CHANGES[name]})
    assert not outlasts(logging_agent(pyacrl.PPO), learning_rate=0.1)  # its loss may read anything


@pytest.mark.cuda
def test_changes_reach_a_captured_update(engine):
    from test_cuda import SMALL, graphs, with_and_without_graphs

    def steer(agent):
        iteration = agent.num_timesteps // (agent.config.n_steps * agent.config.num_envs)
        agent.configure(learning_rate=1e-3 / iteration)
        if iteration == 4:
            agent.configure(n_epochs=3, vf_coef=0.1, max_grad_norm=0.1, ent_coef=0.2)

    settings = SMALL | ADAPTIVE | {"engine": engine, "ent_coef": 0.1, "ent_coef_schedule": "linear"}
    settings |= {"total_steps": 8000, "warmup_steps": 2400}
    agent = with_and_without_graphs(
        lambda **more: pyacrl.PPO("Pendulum-v1", **settings, **more), 8000, steer
    )
    assert set(graphs(agent).captured) == {"rollout", "update"}


@pytest.mark.parametrize(("observations", "rewards"), [(True, False), (False, True)])
def test_observations_and_rewards_are_normalised_apart(observations, rewards, run):
    for settings in (
        {"normalize_observations": observations, "normalize_rewards": rewards},
        {"normalize": True, f"normalize_{'rewards' if observations else 'observations'}": False},
    ):
        agent = pyacrl.A2C("Pendulum-v1", **SMALL, **settings).learn(64)
        raw = agent.buffer.observations[0]
        assert np.array_equal(agent.normalizer(raw), raw) != observations
        assert (agent.buffer.reward_scale == 1) != rewards
    flag = "--no-normalize-rewards" if observations else "--normalize-observations False"
    assert not run(f"train {flag} --normalize Pendulum-v1 --total-steps 1 --n-steps 8 --out a")[0]
    assert pyacrl.load("a").normalizer.arrays.keys() == agent.normalizer.arrays.keys()


def test_a_fitted_normaliser_is_frozen_copied_saved_and_goes_with_the_policy(device, tmp_path):
    space = Dict(a=Box(5, 9, (2,)), b=Box(-1, 1, (1,)))
    random, settings = np.random.default_rng(0), SMALL | {"normalize": True, "device": device}
    data = {"a": random.normal(7, 3, (50, 2)).astype("f4"), "b": np.full((50, 1), 0.5, "f4")}
    wanted = np.c_[(data["a"] - data["a"].mean(0)) / data["a"].std(0), np.zeros(50)]

    def make():
        return NoiseEnv(space, Discrete(2))

    def sees_as_fitted(agent):
        return np.allclose(torch.as_tensor(agent.normalizer(data)).cpu(), wanted, atol=1e-5)

    agent, copied = pyacrl.PPO(make, **settings), pyacrl.A2C(make, **settings)
    agent.normalizer.fit(data).freeze()
    assert agent.normalizer.observation_scale[2] == pytest.approx(1)
    del settings["hidden"]
    heir = pyacrl.A2C(make, policy=copy.deepcopy(agent.policy), **settings)
    agent.save(tmp_path / "a")
    for each in (agent, heir, pyacrl.load(tmp_path / "a", make)):
        assert sees_as_fitted(each.learn(64)) and each.buffer.reward_scale != 1
    copied.normalizer.copy_from(agent.normalizer)
    assert sees_as_fitted(copied) and copied.buffer.reward_scale == agent.buffer.reward_scale
    assert not sees_as_fitted(copied.learn(64))
    scale = agent.buffer.reward_scale
    agent.normalizer.freeze(rewards=True)
    assert agent.learn(64).buffer.reward_scale == scale
    agent.normalizer.unfreeze()
    assert not sees_as_fitted(agent.learn(64)) and agent.buffer.reward_scale != scale


def test_a_normaliser_refuses_what_it_cannot_take():
    plain, own = (pyacrl.A2C("Pendulum-v1", normalize=x).normalizer for x in (False, True))
    for call, said in [
        (lambda: plain.fit(np.ones((2, 3))), "normalize_observations=True"),
        (lambda: plain.copy_from(own), "normalize_observations=True"),
        (lambda: plain.freeze(rewards=True), "normalize_rewards=True"),
        (lambda: own.copy_from(plain), "lacks the statistics"),
        (lambda: own.copy_from(pyacrl.A2C("CartPole-v1", normalize=True).normalizer), r"\(4,\)"),
        (lambda: own.fit(np.ones((2, 4))), "must have shape"),
        (lambda: own.fit(np.ones((0, 3))), "no observations"),
        (lambda: own.fit([[0, 0, 0], [0, math.nan, 0]]), "observation 1 is not finite"),
    ]:
        with pytest.raises(ValueError, match=said):
            call()
    assert not own.is_fitted


def off_centre():
    space = Box(-np.inf, np.inf, (4,))
    env = gymnasium.make("CartPole-v1", max_episode_steps=100)
    return gymnasium.wrappers.TransformObservation(env, lambda x: 5 * x + 2, space)


@pytest.mark.parametrize("is_fitted", [True, False])
def test_a_cloned_policy_survives_its_first_update_only_with_a_fitted_normaliser(is_fitted):
    states = np.random.default_rng(0).normal(0, [0.5, 0.5, 0.05, 0.5], (1000, 4))
    observations, actions = 5 * states + 2, torch.tensor(states @ [0, 0, 4, 1] > 0).long()
    agent = pyacrl.PPO(off_centre, normalize=True, n_steps=256, n_epochs=4, seed=0)
    if is_fitted:
        agent.normalizer.fit(observations).freeze()
    features = torch.as_tensor(agent.normalizer(observations))
    optimizer = torch.optim.Adam(agent.policy.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(agent.policy(features)[0], actions).backward()
        optimizer.step()
    assert agent.evaluate(3).mean == 100
    agreement = np.mean(agent.learn(256).predict(observations) == actions.numpy())
    assert agreement > 0.95 and agent.evaluate(3).mean == 100 if is_fitted else agreement < 0.9


def steer_one_rank(rank, device, engine):
    def steer(metrics):
        rates.append(metrics.learning_rate)
        if metrics.steps == 128 and rank == 1:
            agent.configure(n_epochs=1, vf_coef=0.1)
        if metrics.steps == 128 and rank == 0:
            agent.normalizer.freeze()

    settings = SMALL | ADAPTIVE | {"batch_size": 16, "normalize": True, "device": device}
    settings |= {"engine": engine, "learning_rate": 0.01, "target_kl": 1e-3}
    agent, rates = pyacrl.PPO("Pendulum-v1", **settings), []
    if rank == 0:
        agent.configure(n_epochs=2, total_steps=256)
    agent.learn(callback=steer)
    count = float(agent.normalizer.observation_moments[0])
    return weights(agent).tolist(), rates, agent.config.vf_coef, agent.metrics.updates, count


def disagree(rank):
    pyacrl.A2C("CartPole-v1", **SMALL).configure(learning_rate=0.1 + rank / 10).learn(64)
