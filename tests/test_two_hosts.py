"""A job on two hosts: private network namespaces, joined by a cable and to nothing else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import flat_weights, relative_error

import pyacrl

SETTINGS = {"num_envs": 8, "n_steps": 32, "batch_size": 64, "n_epochs": 2, "normalize": True}
SETTINGS |= {"recurrent": "gru", "sequence_length": 8, "seed": 0, "threads": 1, "device": "cpu"}

SCRIPT = f"""
import torch, pyacrl
agent = pyacrl.PPO("Pendulum-v1", **{SETTINGS}).learn(512)
agent.save("agent")
agent = pyacrl.load("agent").learn(512)  # the second host has no such file
weights = torch.cat([each.detach().flatten() for each in agent.policy.parameters()])
torch.save((agent.engine, agent.ranks.size, agent.num_timesteps, weights), "result")
"""
CABLE = "ip link add first type veth peer name second"
HOSTS = f"""
set -e
{CABLE}
host() {{
  ip link set lo up
  ip address add 192.0.2.$(($2 + 1))/24 dev $1
  ip link set $1 up
  cd $1
  GLOO_SOCKET_IFNAME=$1 exec "$PYTHON" -m torch.distributed.run --nnodes 2 --node-rank $2 \\
    --master-addr 192.0.2.1 --local-addr 192.0.2.$(($2 + 1)) ../train.py
}}
export -f host
mkfifo apart plugged
unshare --net bash -ec 'echo > apart; read < plugged; host second 1' &
read < apart
ip link set second netns $!
echo > plugged
(host first 0)
wait $!
"""
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "bash", "-c"]


def test_two_hosts_train_one_agent_with_no_shared_folder(tmp_path):
    has_tools = shutil.which("unshare") and shutil.which("ip")
    if not has_tools or subprocess.run([*ISOLATED, CABLE], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    (tmp_path / "train.py").write_text(SCRIPT)
    for host in ("first", "second"):
        (tmp_path / host).mkdir()
    source = {"PYTHON": sys.executable, "PYTHONPATH": str(Path(pyacrl.__file__).parents[1])}
    options = {"cwd": tmp_path, "env": os.environ | source, "capture_output": True, "text": True}
    done = subprocess.run([*ISOLATED, HOSTS], timeout=100, **options)
    assert done.returncode == 0, done.stderr

    first, second = (torch.load(tmp_path / host / "result") for host in ("first", "second"))
    assert first[:3] == second[:3] == ("fused", 2, 1024) and torch.equal(first[3], second[3])
    assert not (tmp_path / "second" / "agent").exists()
    half_way = flat_weights(pyacrl.load(tmp_path / "first" / "agent").policy)
    assert 0 < relative_error(first[3], half_way) < 0.1
