"""What only shows in a whole process: imports, signals, fork, threads and exit."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from oracle import flat_weights

from pyacrl import PPO, RolloutBuffer, gae, native

LARGE_GAE = """
import numpy as np, pyacrl
ones = np.ones((128, 4096), np.float32)
def advantages():
    return pyacrl.gae(ones, ones, ones[0], ones < 0, threads=2)[0]
"""


def python(*parts, **environment):
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_envs_gae_and_storage_do_not_import_torch():
    script = """
        import sys
        envs = pyacrl.make_vec("CartPole-v1", 2)
        envs.reset(seed=0), envs.step([0, 1]), advantages()
        pyacrl.RolloutBuffer(2, 2, envs.single_observation_space, envs.single_action_space)
        print("torch" in sys.modules)
    """
    assert python(LARGE_GAE, script) == ["False"]


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(AssertionError, match="PYACRL_ISA is 'sse9'; this machine offers"):
        python(LARGE_GAE, "advantages()", PYACRL_ISA="sse9")


def test_ctrl_c_stops_native_calls_and_the_agent_goes_on():
    script = """
        import os, signal, threading, time, pyacrl
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt(agent, has_begun):
            def press():
                while not has_begun():
                    time.sleep(0.001)
                os.kill(os.getpid(), signal.SIGINT)
            try:
                threading.Thread(target=press).start()
                agent.learn(10**12)
            except KeyboardInterrupt:
                assert all(weights.isfinite().all() for weights in agent.policy.parameters())

        settings = dict(seed=0, threads=2, engine="fused", device="cpu")
        agent = pyacrl.PPO("CartPole-v1", n_steps=10**7, hidden=(256, 256), **settings)
        interrupt(agent, lambda: agent.buffer.log_probs[0, 0] != 0)
        assert agent.buffer.log_probs[-1, 0] == 0, "the rollout ran to its end"

        agent = pyacrl.PPO("CartPole-v1", n_steps=64, n_epochs=2**30, **settings)
        bias = agent.policy.critic[-1].bias.detach().numpy()
        for _ in range(2):
            before = bias.item()
            interrupt(agent, lambda: bias.item() != before)

        agent = pyacrl.PPO("CartPole-v1", **settings)
        interrupt(agent, lambda: agent.num_timesteps)
        before = agent.num_timesteps
        print(agent.learn(1).num_timesteps - before)
    """
    assert python(script) == ["2048"]


def test_fork_while_the_pool_is_at_work():
    script = """
        import os, threading
        expected, stop = advantages(), threading.Event()
        def keep_busy():
            while not stop.is_set():
                advantages()
        busy = threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                os._exit(0 if np.array_equal(advantages(), expected) else 1)
            print(os.waitpid(child, 0)[1])
        stop.set(), busy.join()
    """
    assert python(LARGE_GAE, script) == ["0"] * 5


def test_exit_while_daemon_threads_are_in_native_code():
    script = """
        import threading
        working = threading.Semaphore(0)
        def work():
            while True:
                advantages()
                working.release()
        advantages()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        print(all([working.acquire() for _ in range(10)]))
    """
    assert python(LARGE_GAE, script) == ["True"]


def test_python_threads_share_the_pool_and_get_the_results_of_one():
    settings = {"num_envs": 64, "n_steps": 16, "batch_size": 512, "n_epochs": 2, "device": "cpu"}
    rewards = np.random.default_rng(0).normal(size=(64, 4096))

    def work(agent):
        advantages = gae(rewards, rewards, rewards[0], rewards > 2, threads=2)[0]
        return advantages, flat_weights(agent.learn(4096).policy).numpy()

    alone, *others = (PPO("CartPole-v1", seed=0, threads=2, **settings) for _ in range(4))
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(work, others)), [work(alone)] * 3)
    torch.set_num_threads(threads)


def floats(size):
    return np.zeros(size, np.float32)


BATCH = floats(4), np.zeros(2, np.int64), *floats((4, 2))
MISALIGNED = np.zeros(17, np.uint8)[1:].view(np.float32)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("write", (3, floats(4))),
        ("write", (-1, floats(4))),
        ("write", (0, floats(3))),
        ("write", (0, np.zeros(4))),
        ("write", (0, floats(8)[::2])),
        ("write", (0, MISALIGNED)),
        ("write", (0, floats(4).astype(">f4"))),
        ("write", (0, np.zeros(4, object))),
        ("write", (0, [0.0] * 4)),
        ("write", (0, torch.zeros(1).expand(4))),
        ("write", (0, torch.zeros(4, dtype=torch.bfloat16))),
        ("write", (0, torch.zeros(4, device="meta"))),
        ("write", (0, torch.zeros(4).to_sparse())),
        ("write", (0, *[None] * 10)),
        ("audit", (2**40, False)),
        ("sample", (0, floats(5), None)),
        ("encode", (floats(4), floats(3))),
        ("count_episodes", (0.9, np.zeros(2))),
        ("compute_advantages", (0.9, 0.9, np.ones(1))),
        ("add_observations", (np.zeros(3),)),
        ("gather", (None, 0, 5, 2, False, *BATCH)),
        ("gather", (None, 0, -1, 2, False, *BATCH)),
        ("gather", (None, 0, 2**63 - 1, 2, False, *BATCH)),
        ("gather", (np.zeros(0, np.int64), 0, 0, 2, False, *BATCH)),
    ],
)
def test_the_extension_checks_its_own_arguments(method, arguments):
    buffer = RolloutBuffer(3, 2, Box(0, 1, (2,)), Discrete(3))
    call = getattr(buffer.normalizer.encoding.core if method == "encode" else buffer.core, method)
    with pytest.raises((ValueError, TypeError, RuntimeError, BufferError)):
        call(*arguments)


@pytest.mark.parametrize(("steps", "envs", "threads"), [(3, 2, 1), (-2, -2, 1), (2, 2, 0)])
def test_the_gae_kernel_checks_its_sizes(steps, envs, threads):
    inputs = floats(4), floats(4), floats(2), np.zeros(4, bool), None, None
    with pytest.raises(ValueError):
        native.cpu().gae32(steps, envs, 1, 1, threads, *inputs, floats(4), floats(4), 0, False)
