"""Envs behind the plain C interface, against the same env in Python."""

import ctypes
import functools
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sameness import assert_same, weights
from walker import Walker, WalkerProgram, make_walker

import pyacrl
from pyacrl import native
from pyacrl.arrays import HOST
from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.rollout.relay import Relay

SMALL = {"n_steps": 16, "seed": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    library, source = (
        tmp_path_factory.mktemp("c") / "walker.so",
        Path(__file__).with_name("walker.c"),
    )
    include = f"-I{Path(__file__).parents[1] / 'csrc' / 'include'}"
    subprocess.run(["cc", "-shared", "-fPIC", include, source, "-o", library], check=True)
    return functools.partial(WalkerProgram, ctypes.CDLL(library))


def allowed_actions(masks, random):
    scores = random.random(masks.shape) * masks
    return np.stack([scores[:, :3].argmax(1) - 1, scores[:, 3:].argmax(1)], 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_it_plays_as_a_sync_vector_env_does(program, mode):
    envs = CompiledVectorEnv(program(70), autoreset_mode=mode)
    oracle, random = (
        SyncVectorEnv([make_walker] * 70, autoreset_mode=mode),
        np.random.default_rng(0),
    )
    assert envs.observation_space == oracle.observation_space
    assert_same(envs.reset(seed=5), oracle.reset(seed=5))
    endings = np.zeros(2)
    for _ in range(30):
        assert_same(envs.action_masks(), np.array(oracle.call("action_masks")))
        actions = allowed_actions(envs.action_masks(), random)
        assert_same(result := envs.step(actions), oracle.step(actions))
        endings += np.sum(result[2:4], 1)
        if mode is AutoresetMode.DISABLED and (ended := result[2] | result[3]).any():
            with pytest.raises(gymnasium.error.ResetNeeded):
                envs.step(actions)
            assert_same(*(each.reset(options={"reset_mask": ended}) for each in (envs, oracle)))
    assert endings.all()


def test_bad_input_moves_no_env(program):
    envs = CompiledVectorEnv(program(3))
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(np.zeros((3, 2), int))
    envs.reset(seed=0)
    before = envs.get_state()
    for bad in ([2, 0], [-2, 0], [0, 2]):
        with pytest.raises(ValueError, match="action for env 2 of Walker is outside MultiDiscrete"):
            envs.step([[1, 0], [1, 0], bad])
    with pytest.raises(ValueError, match="no reset option 'low'"):
        envs.reset(options={"low": 1})
    with pytest.raises(AttributeError, match="'speed' would not change Walker"):
        envs.set_attr("speed", 1)
    with pytest.raises(KeyError):
        envs.set_state(
            {k: v + 1 if k == "elapsed" else v for k, v in before.items() if "." not in k}
        )
    assert_same(envs.get_state(), before)


@pytest.mark.parametrize(("dtype", "wanted"), [(np.float32, [-1, 1.75]), (np.int32, [-1, 2])])
def test_a_box_action_arrives_within_the_box(program, dtype, wanted):
    echo = program(1, functions=("echo", "echo"))
    echo.has_masks, echo.action_space = False, spaces.Box(-1, 3, (2,), dtype)
    echo.observation_space = spaces.Box(-9, 9, (2,), np.float64)
    envs = CompiledVectorEnv(echo, max_episode_steps=-1)
    envs.reset()
    assert_same(envs.step([[-7, 1.75]])[0], np.array([wanted], float))
    with pytest.raises(ValueError, match="not finite"):
        envs.step([[np.nan, 0]])
    for given in (envs, gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)):
        agent = pyacrl.PPO(given, batch_size=16, log_std_init=2, **SMALL).learn(16)
        seen, acted = agent.buffer.observations[1:], agent.buffer.actions[:-1].clip(-1, 3)
        assert np.array_equal(seen, acted if dtype is np.float32 else acted.round())


@pytest.mark.parametrize("algorithm", [pyacrl.A2C, pyacrl.REINFORCE])
def test_it_trains_and_evaluates_as_the_python_env_does(program, algorithm, engine):
    agents = [
        algorithm(env, num_envs=20, engine=engine, **SMALL).learn(900)
        for env in (CompiledVectorEnv(program(20)), make_walker)
    ]
    assert agents[0].trainer.collector.is_native and not agents[0].buffer.action_masks.all()
    for field in ("observations", "actions", "action_masks", "rewards", "truncated"):
        assert_same(*(getattr(agent.buffer, field) for agent in agents))
    torch.testing.assert_close(*map(weights, agents))
    assert_same(*(agent.evaluate(7).returns for agent in agents))
    with pytest.raises(ValueError, match="needs action_masks="):
        agents[0].predict(Walker.observation_space.sample())


def test_a_checkpoint_resumes_bit_for_bit_on_the_same_program_only(program, engine, tmp_path):
    agent = pyacrl.PPO(CompiledVectorEnv(program(8)), engine=engine, **SMALL).learn(128)
    agent.save(path := tmp_path / "agent.safetensors")
    resumed = pyacrl.load(path, env=CompiledVectorEnv(program(8)))
    assert torch.equal(weights(resumed.learn(256)), weights(agent.learn(256)))
    other = program(8)
    other.name, other.set_state = "Other", None
    assert pyacrl.load(path, env=CompiledVectorEnv(other)).learn(128).metrics.steps == 256
    with pytest.raises(TypeError, match="not made from an id: pass the env"):
        pyacrl.load(path)


def test_an_error_code_is_raised_before_any_weight_changes(program, engine):
    envs = CompiledVectorEnv(program(8, cliff=4))
    agent = pyacrl.PPO(envs, engine=engine, **SMALL)
    before = weights(agent)
    with pytest.raises(OverflowError, match=r"off the cliff\nin env \d of Walker"):
        agent.learn(128)
    assert torch.equal(weights(agent), before)
    envs.set_attr("cliff", -1)
    assert not torch.equal(weights(agent.learn(128)), before)


def test_a3c_s_workers_take_up_what_is_set(program):
    envs = CompiledVectorEnv(program(4))
    agent = pyacrl.A3C(envs, num_workers=2, **SMALL).learn(256)
    envs.set_attr("cliff", 4)
    assert envs.sibling(2).get_attr("cliff") == (4, 4)
    with pytest.raises(OverflowError):
        agent.learn(2560)


def test_a_few_slow_envs_use_every_thread_and_give_the_same_bits(program):
    def threads_used(envs, work):
        counts = []
        while len(counts) < 40 and max(counts, default=0) < 4:  # a busy machine may keep some away
            work()
            counts.append(len(set(envs.program.states[:, 3])))
        return max(counts)

    envs = CompiledVectorEnv(program(16, delay=200_000), threads=4)
    envs.reset(seed=0)
    for _ in range(3):  # so that the cost is measured and no longer guessed
        envs.step(np.zeros((16, 2), int))
    assert threads_used(envs, lambda: envs.step(np.zeros((16, 2), int))) == 4
    slow = pyacrl.A2C(envs, threads=4, engine="fused", **SMALL).learn(768)
    quick = pyacrl.A2C(CompiledVectorEnv(program(16), threads=1), threads=1, **SMALL).learn(768)
    assert torch.equal(weights(slow), weights(quick))
    if native.instruction_set() != "emulated_grid":
        assert threads_used(envs, lambda: slow.learn(256)) == 4


def test_a_buffer_elsewhere_is_fed_the_same_rollout(program):
    near, far = (pyacrl.A2C(CompiledVectorEnv(program(6)), **SMALL) for _ in range(2))
    vars(far.trainer.collector).update(_relay=Relay(HOST, far.buffer), is_native=False)
    far.buffer._mask_table = {}
    far.buffer._bind(far.buffer._arrays)
    for agent in (near, far):
        agent.trainer.collector.begin()
        agent.trainer.collector.collect(agent.trainer.learner.graphs)
    for field in ("observations", "actions", "action_masks", "rewards", "truncated"):
        assert_same(getattr(far.buffer, field), getattr(near.buffer, field))


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_it_feeds_a_card_and_resumes_there(program, engine, tmp_path):
    def make():
        return CompiledVectorEnv(program(6))

    settings = SMALL | {"device": "cuda", "engine": engine}
    whole, halted = (pyacrl.A2C(make(), **settings).learn(96) for _ in range(2))
    on_host = pyacrl.A2C(make(), **SMALL).learn(96)
    for field in ("observations", "actions", "action_masks", "rewards", "truncated"):
        assert_same(getattr(whole.buffer, field).cpu().numpy(), getattr(on_host.buffer, field))
    halted.save(tmp_path / "agent")
    resumed = pyacrl.load(tmp_path / "agent", make(), device="cuda")
    assert torch.equal(weights(resumed.learn(480)), weights(whole.learn(480)))
