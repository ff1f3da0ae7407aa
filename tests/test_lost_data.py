"""Files and run folders lose nothing to a mistake, a kill or a full disk."""

import contextlib
import errno
import json
import os
import pickle
import resource
import shutil
import stat
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from test_runs import TRAIN, after_row, assert_same_run

import pyacrl
from pyacrl.files import write_atomically


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(mode, tmp_path, monkeypatch):
    def open_and_look(*arguments):
        file = real_open(*arguments)
        seen.append(stat.S_IMODE(os.fstat(file).st_mode))
        return file

    (path := tmp_path / "a").touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    seen, real_open = [], os.open
    monkeypatch.setattr(os, "open", open_and_look)
    write_atomically(link, b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, b"new")
    assert len(seen) == 1 and not seen[0] & ~mode and link.is_symlink()


def test_a_new_file_gets_the_usual_mode(tmp_path):
    write_atomically(tmp_path / "ours", b"")
    (tmp_path / "usual").write_bytes(b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "a").touch()
    os.chown(path, 12, 34)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_no_regular_file_is_not_replaced(make, tmp_path):
    make(path := tmp_path / "a")
    before = path.stat()
    with pytest.raises(OSError, match=r"(?i)not a regular file|is a directory"):
        pyacrl.A2C("CartPole-v1", seed=0).save(path)
    assert path.stat().st_mode == before.st_mode and os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("left", ["metrics.csv", "score.json", "best.safetensors"])
def test_a_run_whose_checkpoint_is_gone_is_not_resumed(run, left):
    run(f"{TRAIN} --out a")
    for path in contents("a"):
        if path.name not in ("config.toml", left):
            path.unlink()
    before = contents("a")
    code, _, errors = run("train --resume a")
    assert code == 2 and "latest.safetensors" in errors and contents("a") == before


def test_nor_is_a_set_of_seeds_that_lacks_one(run):
    run(f"{TRAIN} --out many/seed-5 --seed 5")
    config = Path("many/seed-5/config.toml").read_text()
    Path("many/config.toml").write_text(config.replace("seeds = 1", "seeds = 2"))
    Path("many/seed-5/latest.safetensors").rename("moved")
    before = contents("many")
    code, _, errors = run("train --resume many")
    assert code == 2 and "seed-5" in errors and contents("many") == before


def test_a_run_that_was_killed_in_its_first_seconds_is_resumed(run, monkeypatch):
    after_row(monkeypatch, 640, lambda: shutil.copytree("whole", "killed"))
    run(f"{TRAIN} --out whole")
    shutil.copy("whole/metrics.csv", "killed")
    assert run("train --resume killed")[0] == 0
    assert_same_run("killed", "whole")


@pytest.mark.parametrize("content", [b"", b"\xff\x00 no such thing", b"{}"])
def test_a_corrupt_side_file_blocks_nothing(run, content):
    run(f"{TRAIN} --out a")
    for name in ("best.safetensors", "versions.json", "score.json"):
        Path("a", name).write_bytes(content)
    assert run("train --resume a --total-steps 1920")[0] == 0
    assert pyacrl.load("a/best.safetensors").num_timesteps > 1600
    assert json.loads(Path("a/score.json").read_text())["steps"] == 1920
    assert json.loads(Path("a/versions.json").read_text())[-1]["from_step"] == 1600


@pytest.mark.parametrize("room", [0, 300, 2000])  # too little for the log, config or checkpoint
def test_a_start_on_a_full_disk_can_be_repeated(run, room):
    with room_for(room):
        for options in ("--out a", ""):
            code, _, errors = run(f"{TRAIN} {options}")
            assert code == 2 and os.strerror(errno.EFBIG) in errors
    assert run(f"{TRAIN} --out a")[0] == 0 and not os.listdir("runs")


@pytest.mark.parametrize("room", [300, 2000])
def test_so_can_a_start_of_several_seeds(run, room):
    with room_for(room):
        code, _, errors = run(f"{TRAIN} --seeds 2 --out a")
    assert code == 2 and os.strerror(errno.EFBIG) in errors and not os.listdir("a")


def test_so_can_a_new_env(run):
    with room_for(100):
        assert run("new-env Maze")[0] == 2
    assert run("new-env Maze")[0] == 0


def test_envs_pickled_by_the_first_release_go_on():
    saved = pickle.loads((Path(__file__).parent / "checkpoints/envs-0.1.0.pickle").read_bytes())
    oracle = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    oracle.reset(seed=0)
    expected = oracle.step(np.ones(2, int))[0]
    np.testing.assert_allclose(saved["batch"].step(np.ones(2, int))[0], expected, atol=1e-7)
    np.testing.assert_allclose(saved["single"].step(1)[0], expected[0], atol=1e-7)
