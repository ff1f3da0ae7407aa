"""A container's quotas, on made-up cgroup trees."""

import os

import pytest

from pyacrl import machine

GIB = 2**30
V2 = ["30 20 0:26 / @/cgroup rw - cgroup2 cgroup2 rw"]


def v1(root):
    return [
        f"31 20 0:27 {root} @/cgroup/cpuset rw shared:9 - cgroup cgroup rw,cpuset",
        f"32 20 0:28 {root} @/cgroup/cpu,cpuacct rw shared:10 - cgroup cgroup rw,cpu,cpuacct",
        f"33 20 0:29 {root} @/cgroup/memory rw - cgroup cgroup rw,memory",
    ]


def v1_cpu(folder, quota):
    folder = f"cpu,cpuacct/{folder}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """64 cores and 64 GiB, under the cgroups that the test describes."""

    def describe(mounts, memberships, files):
        texts = {"mountinfo": "\n".join(mounts).replace("@", str(tmp_path)), "cgroup": memberships}
        texts = {f"proc/{name}": text for name, text in texts.items() if text}
        for name, text in (texts | {f"cgroup/{k}": v for k, v in files.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        machine.quotas.cache_clear()

    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    yield describe
    machine.quotas.cache_clear()


@pytest.mark.parametrize(
    ("mounts", "memberships", "files", "threads", "memory"),
    [
        ([], "", {}, 64, 64),
        (V2, "0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 64),
        (V2, "0::/", {"cpu.max": "200000 100000", "memory.max": 2 * GIB}, 2, 2),
        (V2, "0::/", {"cpu.max": "10000 100000"}, 1, 64),
        (V2, "0::/", {"cpu.max": "9900000 100000", "memory.max": 99 * GIB}, 64, 64),
        (
            V2,
            "0::/pod/job:1/task",
            {"pod/cpu.max": "250000 100000", "pod/job:1/cpu.max": "800000 100000"}
            | {"pod/job:1/memory.max": 4 * GIB, "pod/job:1/task/memory.max": "max"}
            | {"other/cpu.max": "100000 100000"},
            3,
            4,
        ),
        (
            v1("/docker/a"),  # the container sees its own cgroup at the top
            "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a",
            v1_cpu(".", 100000) | {"memory/memory.stat": f"a 1\nhierarchical_memory_limit {GIB}"},
            2,
            1,
        ),
        (
            v1("/") + V2,
            "4:cpu,cpuacct:/a/b\n3:memory:/c/d\n0::/",
            v1_cpu(".", -1)
            | v1_cpu("a", 200000)
            | v1_cpu("a/b", -1)
            | {"memory/c/memory.limit_in_bytes": 8 * GIB}
            | {"memory/c/d/memory.limit_in_bytes": 9223372036854771712},
            4,
            8,
        ),
    ],
)
def test_the_lowest_limit_above_the_process_counts(
    host, mounts, memberships, files, threads, memory
):
    host(mounts, memberships, files)
    assert (machine.thread_count(None), machine.host_memory()) == (threads, memory * GIB)
    assert machine.thread_count(5) == 5
