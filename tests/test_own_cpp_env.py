"""`pyacrl new-env` projects, built and installed into a folder of their own."""

import shutil
import tomllib

import numpy as np
import pytest
import torch
from installing import pip_install

import pyacrl
from pyacrl import cli, native
from pyacrl.arrays import to_numpy
from pyacrl.envs import native_envs
from pyacrl.envs.native.plugins import cmake_dir

# Plain doubles, an `if`, a draw in `step` and a Discrete observation.
SCALAR_ENV = """
#include "pyacrl/env.h"
using namespace pyacrl;
struct Walk {
  static constexpr int kStateSize = 1, kObservationSize = 1, kActionSize = 1, kActionChoices = 2;
  static constexpr double kStepNanoseconds = 5;
  static EnvDescription describe() {
    return {.id = "Walk-v0", .max_episode_steps = 0, .observation_classes = 4};
  }
  PYACRL_HD void reset(double* state, Pcg64&, const Numbers&) const { state[0] = 0; }
  PYACRL_HD Outcome<double> step(double* state, const double* action, Pcg64& random) const {
    if (random.unit() < 0.5) state[0] += action[0];
    if (state[0] == 3) return {1, true};
    return {0, false};
  }
  PYACRL_HD void observe(const double* state, double* observation) const { *observation = *state; }
};
// Its second step shows an infinity.
struct Runaway {
  static constexpr int kStateSize = 1, kObservationSize = 1, kActionSize = 1, kActionChoices = 2;
  static constexpr double kStepNanoseconds = 5;
  static EnvDescription describe() {
    return {.id = "Runaway-v0", .max_episode_steps = 0, .observation_low = {0},
            .observation_high = {INFINITY}};
  }
  PYACRL_HD void reset(double* state, Pcg64&, const Numbers&) const { state[0] = 1; }
  PYACRL_HD Outcome<double> step(double* state, const double*) const {
    state[0] *= 1e20;
    return {0, false};
  }
  PYACRL_HD void observe(const double* state, double* observation) const { *observation = *state; }
};
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Builds the template as it stands, with the scalar env beside it to share one install."""
    project, site = tmp_path_factory.mktemp("my project"), tmp_path_factory.mktemp("site")
    assert cli.main(["new-env", "Docking", "--out", str(project)]) == 0
    (project / "walk.h").write_text(SCALAR_ENV)
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write("pyacrl_add_env(walk HEADER walk.h STRUCT Walk)\n")
        lists.write("pyacrl_add_env(runaway HEADER walk.h STRUCT Runaway)\n")
    settings = project / "pyproject.toml"
    entries = '"Walk-v0" = "walk"\n"Runaway-v0" = "runaway"\n"Docking-v0" ='
    settings.write_text(settings.read_text().replace('"Docking-v0" =', entries))
    pip_install(project, site, "", torch.cuda.is_available() and native.is_built("cuda"))
    return site


@pytest.fixture
def site(built, tmp_path, monkeypatch):
    site = shutil.copytree(built, tmp_path / "site")
    monkeypatch.syspath_prepend(site)
    native_envs.cache_clear()
    yield site
    native_envs.cache_clear()


def test_the_template_trains_from_the_command_line(site, run):
    options = "--total-steps 60000 --num-envs 16 --n-steps 64 --batch-size 256 --learning-rate 3e-3"
    code, output, _ = run(f"train Docking-v0 --seed 0 {options}")
    assert code == 0 and "fused engine" in output
    assert float(output.split("episodes: ")[1].split()[0]) > 0  # it arrives; idling scores -5


def test_the_template_computes_what_it_says(site, device):
    envs = pyacrl.make_vec("Docking-v0", 13, force=0.3, device=device)
    envs.reset(seed=4, options={"low": 0})
    actions = np.arange(13) % 3
    observations = envs.step(actions)[0]
    speed = 0.3 * (actions - 1)
    start = [np.random.default_rng(4 + i).random() for i in range(13)]
    np.testing.assert_allclose(to_numpy(observations).T, [start + 0.2 * speed, speed], atol=1e-7)


def test_a_scalar_env_draws_numpys_numbers(site, device):
    envs = pyacrl.make_vec("Walk-v0", 70, device=device)
    streams = [np.random.default_rng(i) for i in range(70)]
    wanted = to_numpy(envs.reset(seed=0)[0])
    for _ in range(15):
        wanted = [
            0 if at == 3 else at + (r.random() < 0.5) for at, r in zip(wanted, streams, strict=True)
        ]
        observations, rewards, *_ = envs.step(np.ones(70, int))
        assert np.array_equal(to_numpy(observations), wanted)
        assert np.array_equal(to_numpy(rewards), np.equal(wanted, 3))
    assert pyacrl.A2C(envs, seed=0, engine="fused").learn(1).metrics.updates == 1


@pytest.mark.parametrize(("limit", "field"), [(2, "final_value"), (-1, "last_value")])
def test_an_infinite_observation_is_not_bootstrapped_from(site, engine, device, limit, field):
    envs = pyacrl.make_vec("Runaway-v0", 3, max_episode_steps=limit, device=device)
    with pytest.raises(ValueError, match=f"{field} of env 0 at step 1 .* the observation"):
        pyacrl.A2C(envs, n_steps=2, engine=engine).learn(1)


def test_other_headers_are_refused_and_spoil_nothing_else(site, capsys):
    library = site / "walk" / "baseline.so"
    code = library.read_bytes()
    digest = code.index(b" with lib") - 12
    library.write_bytes(code[:digest] + b"0" * 12 + code[digest + 12 :])
    with pytest.raises(ImportError, match="another version of pyacrl's headers"):
        pyacrl.make_vec("Walk-v0")
    assert cli.main(["envs"]) == 0
    listing = capsys.readouterr()
    assert "Docking-v0" in listing.out and "Walk-v0 cannot be loaded" in listing.err


def test_the_project_asks_no_index_for_pyacrl(tmp_path):
    assert cli.main(["new-env", "Maze-v2", "--out", str(tmp_path)]) == 0
    settings = tomllib.loads((tmp_path / "pyproject.toml").read_text())
    assert "pyacrl" not in str([settings["build-system"], settings["project"]["dependencies"]])
    assert (cmake_dir().parent / "include" / "pyacrl" / "env.h").is_file()


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "../up", 'a"b', "9lives", "Taken"])
def test_bad_names_and_used_folders_are_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Taken").mkdir()
    (tmp_path / "Taken" / "env.h").write_text("mine")
    assert cli.main(["new-env", name]) == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["Taken", "env.h"]
    assert (tmp_path / "Taken" / "env.h").read_text() == "mine"
