"""Stable-Baselines3 and sb3-contrib, with no logging, and pyacrl's drop-ins for their parts."""

from functools import partial
from importlib import import_module
from typing import Any

import gymnasium
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from benchmarks.contenders import inputs
from benchmarks.timing import Job, Learner, repeat
from benchmarks.worker import undo
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload

ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}
FORKED = partial(SubprocVecEnv, start_method="fork")  # which starts soonest, and steps no slower


def _envs(workload: Workload, kind: str) -> Any:
    env, count = workload.env_id, workload.num_envs
    if kind in ("native", "jit"):
        options = {"vectorization_mode": kind} if kind == "jit" else {}
        source = inputs.maker(env) if ":" in env else env
        return import_module("pyacrl.sb3").VecEnv(source, count, **options)
    batch = FORKED if "forked" in kind else DummyVecEnv
    if "atari" in kind:  # its wrapper skips the frames, so the emulator must not
        games = make_atari_env(
            f"ale_py:{env}", count, env_kwargs={"frameskip": 1}, vec_env_cls=batch
        )
        return VecFrameStack(games, 4)
    if "monitored" in kind:  # as scripts make them
        return make_vec_env(inputs.maker(env) if ":" in env else env, count, vec_env_cls=batch)
    return batch([inputs.maker(env)] * count)


def make_model(
    workload: Workload,
    seed: int = 0,
    algorithm: str = "PPO",
    envs: str = "dummy",
    swaps: str = "",
    normalize: bool = False,
    **settings: Any,
) -> Any:
    """`swaps` is "trainer" or "buffer", for that of pyacrl.sb3 in place of the stock one."""
    library = stable_baselines3 if hasattr(stable_baselines3, algorithm) else sb3_contrib
    if swaps == "trainer":
        library = import_module("pyacrl.sb3")
    elif swaps == "buffer":
        settings["rollout_buffer_class"] = import_module("pyacrl.sb3").RolloutBuffer
    batch = _envs(workload, envs)
    shape = batch.observation_space.shape
    policy = "MultiInput" if shape is None else "Cnn" if len(shape) == 3 else "Mlp"
    network = {"net_arch": list(workload.hidden), "activation_fn": ACTIVATIONS[workload.activation]}
    network |= settings.pop("network", {})
    if workload.recurrent:  # its nearest to one shared memory: the critic's gradient stops short
        policy += "Lstm"
        network |= {"lstm_hidden_size": workload.recurrent_size}
        network |= {"shared_lstm": True, "enable_critic_lstm": False}
    model = getattr(library, algorithm)(
        f"{policy}Policy",
        VecNormalize(batch) if normalize else batch,
        policy_kwargs=network,
        seed=seed,
        device="cpu",
        **workload.settings,
        **settings,
    )
    model.set_logger(Logger(None, []))  # the default one makes a directory in each `learn`
    return model


def learner(workload: Workload, seed: int = 0) -> Learner:
    model = make_model(workload, seed)
    return (
        lambda rollouts: model.learn(rollouts * workload.steps, reset_num_timesteps=False),
        lambda observations: model.predict(observations, deterministic=True)[0],
    )


def training(workload: Workload, callback: str = "", **options: Any) -> Job:
    torch.distributions.Distribution.set_default_validate_args(False)  # a well-known saving
    model, callbacks = make_model(workload, **options), None
    undo.callback(model.env.close)
    if callback == "own":
        callbacks = lambda variables, _: "infos" in variables  # noqa: E731
    elif callback == "stock":
        scored = make_vec_env(workload.env_id)
        callbacks = [
            EvalCallback(scored, n_eval_episodes=1, eval_freq=workload.n_steps, verbose=0),
            CheckpointCallback(workload.n_steps, str(inputs.folder())),
        ]
    return lambda units: model.learn(units * workload.steps, callbacks, reset_num_timesteps=False)


def call(workload: Workload, name: str, count: int = 0) -> Job:
    """`count` is of observations, or of episodes, which are played side by side as ours are."""
    torch.distributions.Distribution.set_default_validate_args(False)
    model, path = make_model(workload), inputs.folder() / "model.zip"
    model.save(path)
    observations = inputs.observations(model.observation_space, count)
    if name == "evaluate":
        return repeat(partial(evaluate_policy, model, make_vec_env(workload.env_id, count), count))
    calls = {
        "make": partial(make_model, workload),
        "predict": partial(model.predict, observations, deterministic=True),
        "save": partial(model.save, path),
        "load": lambda: model.load(path, _envs(workload, "dummy")),  # ours makes its envs too
    }
    return repeat(calls[name])


def step(workload: Workload, kind: str) -> Job:
    envs = _envs(workload, kind)
    envs.reset()
    return inputs.stepping(envs, inputs.random_actions(envs.action_space, workload.num_envs))


def gae(workload: Workload) -> Job:
    rewards, values, last_values, terminated = inputs.rollout(workload)
    space = gymnasium.spaces.Discrete(2)
    buffer = RolloutBuffer(
        workload.n_steps,
        space,
        space,
        device="cpu",
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        n_envs=workload.num_envs,
    )
    buffer.rewards[:] = rewards
    buffer.values[:] = values
    buffer.episode_starts[1:] = terminated[:-1]
    last = torch.from_numpy(last_values)
    return repeat(lambda: buffer.compute_returns_and_advantage(last, terminated[-1]))
