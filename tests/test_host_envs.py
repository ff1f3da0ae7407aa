"""C++ envs written against pyacrl/host/env.h, built and installed into a folder of their own."""

import copy
import functools
import pickle
import runpy
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import sb3_runs
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from installing import pip_install
from sameness import assert_same, weights
from stable_baselines3.common.env_util import make_vec_env

import pyacrl
import pyacrl.sb3
from pyacrl import cli
from pyacrl.envs import NativeVectorEnv, native_envs
from pyacrl.envs.native import registration

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "inventory_cpp"
Inventory = runpy.run_path(str(ROOT / "examples/envs/inventory.py"))["Inventory"]
CHANGED = {"demand": np.random.default_rng(0).uniform(0, 3, (60, 3)), "holding_cost": 0.3}
SMALL = {"n_steps": 32, "seed": 0, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def site(tmp_path_factory):
    """The example as it stands, with the template and the tests' envs, to share one install."""
    folder = tmp_path_factory.mktemp("host")
    project, site = shutil.copytree(EXAMPLE, folder / "my project"), folder / "site"
    assert cli.main(["new-env", "Corridor", "--host", "--out", str(project / "corridor")]) == 0
    lines, entries = ["add_subdirectory(corridor)"], '"Corridor-v0" = "pyacrl_env_corridor_v0"\n'
    for name in ("Draws", "Dot"):
        header = ROOT / "tests" / "host_envs.h"
        lines.append(f'pyacrl_add_host_env(env_{name} HEADER "{header}" STRUCT {name})')
        entries += f'"{name}-v0" = "env_{name}"\n'
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write("\n".join(lines))
    settings = project / "pyproject.toml"
    settings.write_text(settings.read_text().replace('"Inventory-v0"', entries + '"Inventory-v0"'))
    pip_install(project, site, "", False)
    registered = set(gymnasium.registry)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        native_envs.cache_clear()
        registration._register("Inventory-v0")
        yield site
    native_envs.cache_clear()
    for env_id in gymnasium.registry.keys() - registered:
        del gymnasium.registry[env_id]


@pytest.mark.parametrize("keywords", [{}, CHANGED])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_example_plays_the_episodes_of_its_python_version(mode, keywords):
    envs = pyacrl.make_vec("Inventory-v0", 5, autoreset_mode=mode, **keywords)
    oracle = SyncVectorEnv([functools.partial(Inventory, **keywords)] * 5, autoreset_mode=mode)
    assert envs.observation_space == oracle.observation_space
    assert envs.action_space == oracle.action_space
    assert_same(envs.reset(seed=2**70), oracle.reset(seed=2**70))
    random, masked = np.random.default_rng(1), 0
    for _ in range(170):
        assert_same(masks := envs.action_masks(), np.array(oracle.call("action_masks")))
        actions = (random.random(masks.shape) * masks).reshape(5, 3, 5).argmax(2)
        assert_same(envs.step(actions), oracle.step(actions))
        masked += (~masks).sum()
    assert masked


def test_gymnasium_makes_it_by_id():
    env, oracle = gymnasium.make("pyacrl/Inventory-v0", **CHANGED), Inventory(**CHANGED)
    action = np.array([1, 0, 2])
    np.testing.assert_equal(env.reset(seed=3), oracle.reset(seed=3))
    np.testing.assert_equal(env.step(action), oracle.step(action))
    assert_same(env.get_wrapper_attr("action_masks")(), oracle.action_masks())
    assert gymnasium.make_vec("pyacrl/Inventory-v0", 2).get_attr("holding_cost") == (0.1, 0.1)
    assert pyacrl.PPO("pyacrl/Inventory-v0", **SMALL).trainer.collector.is_native


def test_it_trains_by_id_as_its_python_version_does(engine):
    agents = [
        pyacrl.PPO(env, num_envs=4, engine=engine, **SMALL).learn(384)
        for env in ("Inventory-v0", Inventory)
    ]
    assert agents[0].trainer.collector.is_native and agents[0]._job.envs == "native"
    torch.testing.assert_close(*map(weights, agents))
    np.testing.assert_allclose(*(agent.evaluate(3).returns for agent in agents), rtol=1e-6)


@pytest.mark.parametrize("keywords", [None, CHANGED | {"max_episode_steps": 20}])
def test_a_checkpoint_makes_the_envs_again_and_resumes_bit_for_bit(keywords, tmp_path):
    env = pyacrl.make_vec("Inventory-v0", 4, **keywords) if keywords else "Inventory-v0"
    agent = pyacrl.PPO(env, num_envs=4, **SMALL).learn(128)
    agent.save(path := tmp_path / "agent.safetensors")
    assert torch.equal(weights(pyacrl.load(path).learn(256)), weights(agent.learn(256)))


def test_the_template_is_listed_and_learns_from_the_command_line(run):
    assert "Dict(position, coin)" in run("envs")[1]
    options = "--total-steps 20000 --num-envs 16 --n-steps 64 --batch-size 256 --learning-rate 3e-3"
    code, output, _ = run(f"train Corridor-v0 --seed 0 {options}")
    assert code == 0 and "fused engine" in output
    assert float(output.split("episodes: ")[1].split()[0]) > 0.8  # straight there scores 0.85


def test_the_docs_show_the_template(site):
    shown = (ROOT / "docs" / "own-cpp-env.md").read_text().split("```cpp\n")[1].split("```")[0]
    assert shown in (site.parent / "my project" / "corridor" / "env.h").read_text()


def test_the_draws_are_numpy_s():
    envs = pyacrl.make_vec("Draws-v0", 40, max_episode_steps=-1, weights=[2, 5])
    envs.reset(seed=7)
    streams = [np.random.default_rng(7 + i) for i in range(40)]
    for _ in range(50):
        observations, rewards, *_, info = envs.step(np.tile([0.5, 9], (40, 1)))
        wanted = [
            [
                *(r.normal(1, 2), r.integers(-3, 4), r.poisson(3), r.poisson(500)),
                *(r.exponential(2), r.uniform(2, 3), r.integers(0, 2**40), 2),
            ]
            for r in streams
        ]
        pairs = np.tile([1, 2], (40, 1))
        assert_same(observations, {"drawn": np.array(wanted, np.float32), "pair": pairs})
        assert_same(info["normal"], np.array(wanted)[:, 0])
        assert (rewards == 6).all()


def test_an_image_and_a_bare_discrete_are_observed():
    envs, wanted = pyacrl.make_vec("Dot-v0", 2), np.zeros((2, 10, 12, 3), np.uint8)
    envs.reset()
    wanted[[0, 1], 0, [3, 11], 1] = 200
    assert_same(envs.step([3, 11])[0], wanted)
    assert_same(envs.reset()[0], 0 * wanted)
    assert pyacrl.A2C("Dot-v0", **SMALL).learn(1).metrics.episode_return == 10
    agent = pyacrl.A2C(pyacrl.make_vec("Dot-v0", is_blind=True), **SMALL).learn(1)
    assert np.array_equal(agent.buffer.observations[:, 0], 290 + np.arange(32) % 10)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (1, RuntimeError, "the warehouse is on fire"),
        (2, ValueError, "poisson.. needs a mean from 0"),
        (3, IndexError, "index 2 is outside axis 0 of a table"),
        (4, ValueError, "pair was not assigned"),
        (5, ValueError, "pair takes 2 numbers, not 1"),
        (6, IndexError, "has no entry pear"),
        (7, ValueError, "pair is outside 0 to 2"),
    ],
)
def test_a_mistake_in_cpp_is_a_python_error(fault, kind, words):
    envs = pyacrl.make_vec("Draws-v0", 3)
    agent = pyacrl.A2C(envs, **SMALL).learn(1)
    envs.set_attr("fault", fault)
    with pytest.raises(kind, match=rf"{words}.*\nin env \d of Draws-v0"):
        agent.learn(1)


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"weight": 1}, TypeError, "did you mean 'weights'"),
        ({"weights": 1}, ValueError, "weights must be an array with ndim 1"),
        ({"weights": [1, np.nan]}, ValueError, "weights must be finite"),
        ({"fault": [1]}, ValueError, "fault must be a number"),
        ({"fault": 0.5}, ValueError, "fault must be a whole number"),
        ({"fault": "1"}, TypeError, "fault must hold real numbers"),
        ({"device": "cuda"}, ValueError, "steps on the host"),
    ],
)
def test_bad_settings_are_refused(settings, kind, words):
    with pytest.raises(kind, match=words):
        pyacrl.make_vec("Draws-v0", **settings)


def test_what_it_cannot_be_is_refused():
    with pytest.raises(ValueError, match="changes what Corridor-v0 describes"):
        pyacrl.make_vec("Corridor-v0").set_attr("length", 20)
    with pytest.raises(ValueError, match="share one slip_chance"):
        pyacrl.make_vec("Corridor-v0", 2).set_attr("slip_chance", [0, 1])
    with pytest.raises(TypeError, match="no NativeVectorEnv"):
        NativeVectorEnv("Dot-v0")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_as_its_original_and_leaves_it_alone(clone):
    batch, one = (
        pyacrl.make_vec("Inventory-v0", 2, **CHANGED),
        gymnasium.make("pyacrl/Inventory-v0"),
    )
    batch.set_attr("holding_cost", 0.7)
    for env in (batch, one.unwrapped):
        env.reset(seed=3)
        action = np.full(env.action_space.shape, 4)
        env.step(action)
        other = clone(env)
        ahead = [(other.step(action), other.action_masks()) for _ in range(40)]
        for found in ahead:
            assert_same(found, (env.step(action), env.action_masks()))


def test_sb3_gets_the_run_of_the_python_env():
    tapes = []
    for envs in (pyacrl.sb3.VecEnv("Inventory-v0", 2, 0), make_vec_env(Inventory, 2, 0)):
        model, tape = sb3_runs.build(pyacrl.sb3, "MaskablePPO", envs, n_steps=36)
        tapes.append(tape)
        model.learn(144)
    sb3_runs.assert_same_runs(*tapes)
    assert tapes[0].model.fallbacks == {}
