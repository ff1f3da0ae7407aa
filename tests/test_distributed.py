"""Two ranks against one process. Functions that take a `rank` run on both."""

import contextlib
import copy
import datetime
import itertools
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from oracle import NoiseEnv, ReferenceLearner, flat_weights, relative_error
from ranks import LOOPBACK, Pair, free_port
from scripted import counting_envs
from test_learn_out import keep_on_rank
from test_numbers import numbers_of_rank
from test_steering import disagree, steer_one_rank
from torch import nn

import pyacrl
from pyacrl import cli, native
from pyacrl.records.logs import read_curve
from pyacrl.rollout.batch import Batch
from pyacrl.training import ranks

SMALL = {"num_envs": 4, "n_steps": 16, "hidden": (8,), "threads": 1}


@pytest.fixture(scope="module")
def running_pairs():
    pairs = []
    yield pairs
    for pair in pairs:
        pair.close()


@pytest.fixture
def pair(running_pairs, tmp_path):
    if not running_pairs or not all(each.is_alive() for each in running_pairs[-1].processes):
        running_pairs.append(Pair(tmp_path / "meeting"))
    return running_pairs[-1]


def state_of(agent):
    arrays = [*agent.buffer.normalizer.arrays.values()]
    optimizer = agent.optimizer
    arrays += optimizer.first_moment, optimizer.second_moment, optimizer.steps
    arrays += [*agent.policy.state_dict().values(), torch.tensor(agent.num_timesteps)]
    return torch.cat([torch.as_tensor(x).cpu().double().reshape(-1) for x in arrays])


def rollout_of(agent):
    arrays = agent.buffer._arrays
    names = arrays.keys() - {"key", "carries", "report", "recurrent_state", "is_mid_episode"}
    return {name: torch.as_tensor(arrays[name]).cpu().numpy().copy() for name in names}


def make_env(name, rank):
    if name == "next-step":
        return SyncVectorEnv([lambda: NoiseEnv(Box(1, 4, (3,)), Discrete(3), masked=True)] * 2)
    if name == "lopsided":  # every other step of rank 1 is a filler
        return counting_envs(2, AutoresetMode.NEXT_STEP, length=(50, 1)[rank])
    return name


def record_training(rank, algorithm, env, settings, iterations=4):
    """Each iteration's own minibatches, rollout, metrics and state."""
    log = []

    class Recorder(getattr(pyacrl, algorithm)):
        def loss(self, batch):
            if self.trainer.learner.joint.weight:
                batches.append(copy.deepcopy(batch.to("cpu")))
            else:
                batches.append(None)
            return super().loss(batch)

    def note(metrics):
        found = {"batches": batches[:], "rollout": rollout_of(agent), "state": state_of(agent)}
        found |= {
            "weights": flat_weights(agent.policy),
            "arrays": copy.deepcopy(agent.buffer.normalizer.arrays | {"key": agent.buffer.key}),
        }
        log.append(types.SimpleNamespace(metrics=metrics, **found))
        batches.clear()

    batches, agent = [], Recorder(make_env(env, rank), **SMALL | {"seed": 0} | settings)
    first = copy.deepcopy(agent.policy).cpu()
    agent.learn(iterations * agent.config.num_envs * agent.config.n_steps, note)
    start = {"config": agent.config, "name": agent.name, "policy": first}
    envs = types.SimpleNamespace(single_action_space=agent.envs.single_action_space)
    return types.SimpleNamespace(envs=envs, **start), log


def joined(*batches):
    fields = zip(*(batch[:-1] for batch in batches if batch is not None), strict=True)
    return Batch(*(None if parts[0] is None else torch.cat(parts) for parts in fields))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("PPO", "CartPole-v1", {"batch_size": 24, "n_epochs": 2, "ent_coef": 0.01}),
        ("PPO", "Pendulum-v1", {"batch_size": 999, "n_epochs": 3, "normalize": True}),
        ("PPO", "Pendulum-v1", {"batch_size": 16, "target_kl": 0.01, "learning_rate": 0.01}),
        ("A2C", "CartPole-v1", {}),
        ("A2C", "next-step", {"normalize_advantage": True}),
        ("PPO", "next-step", {"batch_size": 10, "n_epochs": 2, "normalize": True}),
        ("PPO", "lopsided", {"batch_size": 16, "n_epochs": 2}),
        ("A2C", "lopsided", {"n_steps": 1, "normalize_advantage": True}),
    ],
)
def test_an_update_equals_one_process_on_the_joined_minibatches(
    pair, algorithm, env, settings, device
):
    (start, ours), (_, theirs) = pair(
        record_training, algorithm, env, settings | {"device": device}
    )
    reference, config = ReferenceLearner(start), start.config
    for own, other in zip(ours, theirs, strict=True):
        assert torch.equal(own.state, other.state)
        np.testing.assert_equal(own.metrics[:-1], other.metrics[:-1])
        batches = list(itertools.starmap(joined, zip(own.batches, other.batches, strict=True)))
        if "target_kl" not in settings:
            valid = own.rollout["valid"].sum() + other.rollout["valid"].sum()
            assert sum(len(x.values) for x in batches) == valid * getattr(config, "n_epochs", 1)
        before = flat_weights(reference.policy)
        expected = reference.update(batches, config.learning_rate, 0.2)
        assert relative_error(own.weights - before, flat_weights(reference.policy) - before) < 2e-3
        for name, value in expected.items():
            assert getattr(own.metrics, name) == pytest.approx(value, rel=2e-3, abs=1e-5), name
    if "target_kl" in settings:
        assert any(0 < each.metrics.updates < 40 for each in ours)
    if env == "lopsided":
        assert any(None in each.batches for each in theirs)


def train_on_both_engines(rank, algorithm, env, settings):
    """The last of the three has a hook on one rank alone, so the other must leave its engine."""
    found = []
    for engine in ("torch", "fused", "auto"):
        settings = SMALL | {"seed": 0} | settings | {"engine": engine}
        agent = getattr(pyacrl, algorithm)(make_env(env, rank), **settings)
        if engine == "auto" and rank == 1:
            next(agent.policy.parameters()).register_hook(lambda gradient: gradient)
        start = flat_weights(agent.policy)
        agent.learn(3 * agent.config.num_envs * agent.config.n_steps)
        found.append((flat_weights(agent.policy) - start, agent.metrics, state_of(agent)))
    return found


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("PPO", "Pendulum-v1", {"batch_size": 24, "n_epochs": 2, "normalize": True}),
        ("PPO", "Pendulum-v1", {"batch_size": 16, "target_kl": 0.01, "learning_rate": 0.01}),
        ("PPO", "next-step", {"batch_size": 10, "n_epochs": 2, "layer_norm": True}),
        ("PPO", "lopsided", {"batch_size": 16, "n_epochs": 2}),
        ("A2C", "lopsided", {"n_steps": 1, "normalize_advantage": True}),
        ("PPO", "next-step", {"batch_size": 20, "recurrent": "lstm", "sequence_length": 6}),
        ("A2C", "lopsided", {"n_steps": 1, "recurrent": "mingru", "recurrent_layers": 2}),
    ],
)
@pytest.mark.parametrize("back_end", ["own", "emulated_grid"])
def test_a_fused_update_equals_that_of_autograd(pair, algorithm, env, settings, back_end, device):
    if back_end != "own" and (device == "cuda" or not native.is_built(back_end)):
        pytest.skip("the emulated grid is not built, or is not for a card")
    settings = {"device": device, "optimizer_eps": 1e-3} | settings
    ours, theirs = pair(on_back_end, back_end, train_on_both_engines, algorithm, env, settings)
    for (moved, metrics, state), (_, _, other_state) in zip(ours, theirs, strict=True):
        assert torch.equal(state, other_state)
        assert relative_error(moved, ours[0][0]) < 2e-3
        for name in ("policy_loss", "value_loss", "entropy", "approx_kl", "grad_norm", "updates"):
            expected = pytest.approx(getattr(ours[0][1], name), rel=2e-3, abs=1e-5)
            assert getattr(metrics, name) == expected, name


def on_back_end(rank, name, function, *arguments):
    with mock.patch.dict(os.environ, {} if name == "own" else {"PYACRL_ISA": name}):
        native.instruction_set.cache_clear(), native.cpu.cache_clear()
        try:
            return function(rank, *arguments)
        finally:
            native.instruction_set.cache_clear(), native.cpu.cache_clear()


@pytest.mark.parametrize(
    ("env", "n_steps"), [("CartPole-v1", 40), ("next-step", 16), ("lopsided", 1)]
)
def test_normalisers_and_metrics_are_those_of_the_joined_rollouts(pair, env, n_steps, device):
    settings = {"normalize": True, "n_steps": n_steps, "device": device}
    (_, ours), (_, theirs) = pair(record_training, "A2C", env, settings)
    seen, discounted, ended = [], [], []
    running = np.zeros((3, 4))  # each env's discounted return, return and length
    for own, other in zip(ours, theirs, strict=True):
        whole = {
            k: np.concatenate([v, other.rollout[k]], int(k != "last_values"))
            for k, v in own.rollout.items()
        }
        whole = types.SimpleNamespace(**whole)
        seen += list(whole.observations[whole.valid].astype(float))
        for t, i in zip(*whole.valid.nonzero(), strict=True):
            reward = float(whole.rewards[t, i])
            running[:, i] = running[:, i] * (0.99, 1, 1) + (reward, reward, 1)
            discounted.append(running[0, i])
            if whole.terminated[t, i] or whole.truncated[t, i]:
                ended.append(running[1:, i].copy())
                running[:, i] = 0

        arrays = {name: torch.as_tensor(x).cpu().numpy() for name, x in own.arrays.items()}
        moments = [len(seen), *np.mean(seen, 0), *np.var(seen, 0)]
        assert arrays["observation_moments"] == pytest.approx(moments)
        assert arrays["observation_scale"] == pytest.approx((np.var(seen, 0) + 1e-8) ** -0.5)
        moments = [len(discounted), np.mean(discounted), np.var(discounted)]
        assert arrays["return_moments"] == pytest.approx(moments)
        scale = 1 / max(np.std(discounted), 0.01 * abs(np.mean(discounted)))
        advantages, returns = pyacrl.gae(
            *(whole.rewards * np.float32(scale), whole.values, whole.last_values),
            *(whole.terminated, whole.truncated, whole.final_values, 0.99, 1.0),
        )
        valid = whole.valid
        assert whole.advantages[valid] == pytest.approx(advantages[valid], rel=1e-4, abs=1e-4)

        metrics = own.metrics
        assert metrics.episodes == len(ended)
        assert [metrics.episode_return, metrics.episode_length] == pytest.approx(np.mean(ended, 0))
        if n_steps > 1:
            explained = 1 - advantages[valid].var() / returns[valid].var()
            assert metrics.explained_variance == pytest.approx(explained, abs=1e-4)
    assert metrics.steps == 4 * 4 * n_steps


def test_the_ranks_play_one_process_s_envs_with_noise_of_their_own(pair):
    (_, ours), (_, theirs) = pair(record_training, "PPO", "Pendulum-v1", {}, 1)
    alone = pyacrl.PPO("Pendulum-v1", **SMALL, seed=0).learn(1)
    own, other = ours[0].rollout, theirs[0].rollout
    starts = np.concatenate([own["observations"][0], other["observations"][0]])
    assert np.array_equal(starts, alone.buffer.observations[0])
    assert abs(own["actions"] - other["actions"]).mean() > 0.5  # the same noise would leave 0.01


class Branching(nn.Module):
    """Has running means, and a weight that only rank 1's samples reach."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.norm, self.body = rank, nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, observations):
        outputs = self.body(self.norm(observations))
        return outputs[:, :2], outputs[:, 2] + (self.shift if self.rank else 0)


def train_unseeded(rank, kind):
    settings = {"num_envs": 4, "n_steps": 10, "batch_size": 16, "n_epochs": 2, "threads": 1}
    if kind == "own":
        settings |= {"policy": Branching(rank), "seed": rank}
    elif kind == "lstm":
        settings |= {"recurrent": "lstm", "recurrent_size": 4, "sequence_length": 4}
    agent = pyacrl.PPO("CartPole-v1", **settings)
    first = flat_weights(agent.policy)

    def widen(metrics):
        if kind == "swapped" and metrics.steps == 40:
            agent.policy.actor[-1] = nn.Linear(64, 2)

    agent.learn(120, widen)
    return agent.config.seed, first, flat_weights(agent.policy), state_of(agent)


@pytest.mark.parametrize("kind", ["own", "lstm", "swapped"])
def test_any_network_stays_identical(pair, kind):
    ours, theirs = pair(train_unseeded, kind)
    assert ours[0] == theirs[0] and all(map(torch.equal, ours[1:], theirs[1:]))
    assert ours[1][0] != ours[2][0] or kind == "lstm"


def learn_cartpole(rank):
    settings = {"num_envs": 16, "n_steps": 64, "batch_size": 512, "n_epochs": 4, "threads": 1}
    agent = pyacrl.PPO("CartPole-v1", **settings, learning_rate=3e-3, verbose=rank == 0)
    agent.learn(16_000)
    return agent.metrics.episode_return, agent.engine


def test_two_ranks_learn_on_the_fused_engine(pair):
    """A random policy gets 22."""
    ours, theirs = pair(learn_cartpole)
    assert ours == theirs and ours[0] > 40 and ours[1] == "fused"


def stop_on_one_rank(rank, how, culprit):
    class Interrupted(pyacrl.PPO):
        def loss(self, batch):
            if is_due() and how == "loss":
                raise KeyError("no such loss")
            if is_due() and how == "ctrl-c":
                has_struck.append(signal.raise_signal(signal.SIGINT))
            while is_due() and how == "stuck":  # until the second Ctrl-C
                signal.raise_signal(signal.SIGINT)
            loss = super().loss(batch)
            return loss._replace(total=loss.total * (np.nan if is_due() and how == "nan" else 1))

    def is_due():
        return rank == culprit and agent.num_timesteps == 64 and not has_struck

    def callback(metrics):
        if is_due() and how == "reward":
            envs.envs[1].faults[len(envs.envs[1].actions) + 5] = {"reward": np.nan}
        if is_due() and how == "save":
            agent.save(os.devnull + "/agent")
        if is_due() and how == "lone agent":
            pyacrl.PPO("CartPole-v1", **SMALL)
        states.append(state_of(agent))
        return not (is_due() and how == "callback")

    envs, has_struck, states, error = counting_envs(2), [], [], None
    agent = Interrupted(envs, **SMALL, n_epochs=1, normalize=True)
    try:
        agent.learn(640, callback)
    except BaseException as caught:
        error = f"{type(caught).__name__}: {caught}"
    has_struck.append(True)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return error, states, state_of(agent), state_of(agent.learn(64))


@pytest.mark.parametrize(
    ("how", "culprit", "message", "echo"),
    [
        ("callback", 1, None, None),
        ("ctrl-c", 1, "KeyboardInterrupt", "KeyboardInterrupt: rank 1 was interrupted"),
        ("stuck", 0, "KeyboardInterrupt", "KeyboardInterrupt: rank 0 was interrupted"),
        ("loss", 0, "KeyError", "RuntimeError: rank 0 failed: KeyError: 'no such loss'"),
        ("nan", 1, "the gradient is not finite", "the gradient is not finite"),
        ("reward", 1, "ValueError: the reward of env 1", "rank 1 failed: ValueError: the reward"),
        ("save", 0, "Error", "RuntimeError: rank 0 failed"),
        ("lone agent", 0, "needs distributed=False", "the ranks are out of step"),
    ],
)
def test_a_stop_on_one_rank_is_a_stop_on_all_and_training_goes_on(
    pair, how, culprit, message, echo
):
    results = pair(stop_on_one_rank, how, culprit)
    (error, _, stopped, later), (heard, states, *others) = results[culprit], results[1 - culprit]
    assert (error, heard) == (None, None) if message is None else message in error and echo in heard
    assert torch.equal(stopped, others[0]) and torch.equal(later, others[1])
    assert (stopped[-1], later[-1]) == (64, 128) and later.isfinite().all()
    if how == "reward":
        assert torch.equal(stopped, states[0])


def make_and_learn(rank, algorithm, settings, of_rank_1, steps=(64, 64)):
    settings = SMALL | settings | (of_rank_1 if rank else {})
    if "width" in settings:
        del settings["hidden"]
        spaces = Box(0, 1, (4,)), Discrete(2)
        settings["policy"] = pyacrl.MlpPolicy(*spaces, hidden=(settings.pop("width"),))
    return state_of(getattr(pyacrl, algorithm)("CartPole-v1", **settings).learn(steps[rank]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((name, {}, {}), f"{name} cannot train on 2 ranks") for name in ("VPG", "A3C", "TRPO")),
        (("A2C", {"num_envs": 3}, {}), "num_envs is the whole job's, and 3 cannot be shared"),
        (("PPO", {"batch_size": 33}, {}), "batch_size is the whole job's"),
        (("PPO", {}, {"gamma": 0.5}), "gamma is 0.99 on rank 0, but 0.5 on rank 1"),
        (("PPO", {}, {"gamma": 2}), "gamma"),
        (("PPO", {"width": 4}, {"width": 5}), "out of step: rank 0 is copying a network"),
        (("PPO", {}, {}, (64, 128)), "the last step is 64 on rank 0, but 128 on rank 1"),
    ],
)
def test_what_cannot_be_shared_is_refused_on_every_rank(pair, arguments, message):
    for error in pair.outcomes(make_and_learn, *arguments):
        assert isinstance(error, ValueError | RuntimeError) and message in str(error)


def accumulate(rank):
    class Accumulating(pyacrl.A2C):
        def update(self):
            for batch in list(self.minibatches(16)):
                self.optimizer.step(self.loss(batch))

    Accumulating(make_env("lopsided", rank), **SMALL).learn(1)


def test_minibatches_of_unknown_weight_are_refused(pair):
    assert all("must step after each minibatch" in str(x) for x in pair.outcomes(accumulate))


def test_ranks_can_train_agents_of_their_own(pair):
    settings = {"distributed": False, "seed": 0}
    ours, theirs = pair(make_and_learn, "TRPO", settings, {"seed": 1}, (64, 128))
    assert torch.equal(ours, make_and_learn(0, "TRPO", {"seed": 0}, {}))
    assert theirs[-1] == 128


def save_and_resume(rank, folder, device):
    def make():
        envs = pyacrl.make_vec("Pendulum-v1", 2, g=5.0, max_episode_steps=20, device=device)
        return pyacrl.PPO(envs, **SMALL, n_epochs=2, normalize=True, seed=3, device=device)

    agent = make()
    agent.learn(128, lambda _: agent.save(folder / "midway"))
    agent.save(folder / f"by-{rank}")
    pyacrl.load(folder / "by-0").save(folder / "again")
    resumed = pyacrl.load(folder / "again").learn(128)
    return state_of(agent), state_of(resumed), state_of(make().learn(256))


def resume(rank, paths):
    agent = pyacrl.load(paths[rank])
    return state_of(agent), rollout_of(agent.learn(1)), state_of(agent)


def test_rank_0_saves_and_a_resumed_job_equals_an_unbroken_one(pair, tmp_path, device):
    (saved, *ours), (_, *theirs) = pair(save_and_resume, tmp_path, device)
    assert torch.equal(*ours) and torch.equal(*theirs)
    assert (tmp_path / "by-0").exists() and not (tmp_path / "by-1").exists()

    alone = pyacrl.load(tmp_path / "by-0")
    assert torch.equal(state_of(alone), saved) and alone.envs.num_envs == 4
    alone.learn(1).save(tmp_path / "alone")
    for name, state in ("midway", saved), ("alone", state_of(alone)):
        ours, theirs = pair(resume, [tmp_path / name] * 2)
        assert torch.equal(ours[0], state) and torch.equal(ours[2], theirs[2])
        starts = np.concatenate([ours[1]["observations"][0], theirs[1]["observations"][0]])
        assert len(np.unique(starts, axis=0)) == 4
        assert abs(ours[1]["actions"] - theirs[1]["actions"]).mean() > 0.5

    for error in pair.outcomes(resume, [tmp_path / "by-0", tmp_path / "alone"]):
        assert "pass distributed=False" in str(error)
    assert all("missing" in str(x) for x in pair.outcomes(resume, [tmp_path / "missing"] * 2))


def test_a_group_of_one_on_the_device_s_own_back_end_equals_no_group(device, monkeypatch):
    """All that one card can show of NCCL."""

    def train():
        settings = SMALL | {"batch_size": 32, "n_epochs": 2, "normalize": True, "seed": 0}
        return pyacrl.PPO("Pendulum-v1", **settings, engine="torch", device=device).learn(128)

    alone = train()
    launch = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in (LOOPBACK | launch).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(ranks, "job_size", lambda: 2)
    try:
        grouped = train()
        assert isinstance(grouped.ranks, ranks.Group)
        assert device == "cpu" or "cuda:nccl" in torch.distributed.get_backend_config()
    finally:
        ranks._leave()
    assert state_of(grouped) == pytest.approx(state_of(alone), rel=1e-4, abs=1e-5)


def run_command(rank, arguments, is_signalled=False):
    learn = pyacrl.A2C.learn

    def learn_until_signalled(agent, **options):
        def send(metrics):
            if metrics.steps == 128:
                signal.raise_signal(signal.SIGTERM)

        return learn(agent, callback=send, **options)

    with mock.patch.object(pyacrl.A2C, "learn", learn_until_signalled if is_signalled else learn):
        return cli.main(["train", *map(str, arguments)])


def test_a_run_stopped_on_rank_1_is_resumed_bit_for_bit(pair, tmp_path):
    options = ["CartPole-v1", "--algo", "a2c", "--no-preset", "--seed", 0, "--total-steps", 320]
    options += ["--num-envs", 4, "--n-steps", 16, "--eval-episodes", 2, "--threads", 1, "--out"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert pair(run_command, [*options, whole]) == [0, 0]
    assert pair(run_command, [*options, broken], True) == [128 + signal.SIGTERM, 0]
    assert pyacrl.load(broken).num_timesteps == 128 and not (broken / "score.json").exists()
    assert pair(run_command, ["--resume", broken]) == [0, 0]
    assert torch.equal(state_of(pyacrl.load(broken)), state_of(pyacrl.load(whole)))
    assert read_curve(broken, "value_loss") == read_curve(whole, "value_loss")
    assert [steps for steps, _ in read_curve(whole, "entropy")] == [64, 128, 192, 256, 320]


def test_what_one_rank_steers_holds_for_all(pair, device):
    ours, theirs = pair(steer_one_rank, device, "fused")
    assert ours[1] == pair(steer_one_rank, device, "torch")[1][1]
    assert ours == theirs and len(set(ours[1])) > 1 and ours[2:] == (0.1, 4, 128)
    assert all("learning_rate was configured as" in str(x) for x in pair.outcomes(disagree))


def test_infos_and_logged_numbers_are_those_of_all_ranks(pair):
    (info, logged), theirs = pair(numbers_of_rank)
    assert (info, logged) == theirs and (info["k"], info["late"], logged["rank"]) == (11.5, 0, 0.5)


def test_the_library_keeps_one_folder_and_every_rank_sees_the_scores(pair, tmp_path):
    ours, theirs = pair(keep_on_rank, tmp_path / "a")
    assert ours == theirs == read_curve(tmp_path / "a", "eval/return") and len(ours) == 2


def test_seeds_are_refused_under_torchrun(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert cli.main(["train", "CartPole-v1", "--seeds", "2"]) == 2
    assert "without torchrun" in capsys.readouterr().err


def test_torchrun_keeps_one_run_folder_and_saves_at_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += ["-m", "pyacrl", "train", "CartPole-v1", "--device", "cpu", "--log-every", "1"]
    command += ["--total-steps", "1000000000", "--num-envs", "4", "--n-steps", "16"]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(pyacrl.__file__).parents[1])}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **options) as job:
        try:
            while job.poll() is None and not any(tmp_path.glob("runs/*/best.safetensors")):
                time.sleep(0.05)
        finally:
            job.send_signal(signal.SIGINT)
        printed = job.communicate()[0]
    assert printed.count("fused engine, 2 ranks") == printed.count("stopped and saved") == 1, (
        printed
    )
    (folder,) = (tmp_path / "runs").iterdir()
    assert pyacrl.load(folder).num_timesteps == read_curve(folder, "entropy")[-1][0]


def die(rank):
    def callback(metrics):
        if rank == 1 and metrics.steps > 100:
            os.kill(os.getpid(), signal.SIGKILL)

    pyacrl.A2C("CartPole-v1", **SMALL).learn(10**9, callback)


def test_a_dead_rank_is_an_error_on_the_other(pair):
    error, nothing = pair.outcomes(die)
    pair.close()
    assert nothing is None and "rank 0 lost touch with another rank" in str(error)


def wait_alone_in_a_group_without_a_host_back_end(rank, meeting_file):
    torch.distributed.destroy_process_group()
    patience = datetime.timedelta(seconds=4)
    torch.distributed.init_process_group("cuda:gloo", meeting_file.as_uri(), patience, 2, rank)
    group = ranks.join()
    return group.meet("waiting") if rank == 0 else None


def test_the_users_timeout_also_holds_for_a_group_that_is_only_for_cards(tmp_path):
    with contextlib.closing(Pair(tmp_path / "first")) as pair:
        pair(abs)  # both are up, so the short timeout is enough to meet
        waited, _ = pair.outcomes(wait_alone_in_a_group_without_a_host_back_end, tmp_path / "next")
    assert "lost touch" in str(waited) and "4000ms" in str(waited)


def save_in_a_callback(rank, folder):
    def make():
        return pyacrl.PPO("Pendulum-v1", seed=0, normalize=True, n_epochs=1, **SMALL)

    agent = make()
    agent.learn(256, [lambda m: agent.save(folder / "a") if m.steps == 128 else None] * (rank == 0))
    return state_of(agent), state_of(pyacrl.load(folder / "a").learn(128))


def test_a_save_in_mid_run_resumes_bit_for_bit(pair, tmp_path):
    assert all(torch.equal(*states) for states in pair(save_in_a_callback, tmp_path))
