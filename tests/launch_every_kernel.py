"""Launches each CUDA kernel on ragged sizes, for compute-sanitizer to watch."""

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers

import pyacrl
from pyacrl.envs import native_envs

for i, env_id in enumerate(native_envs()):
    envs = pyacrl.make_vec(env_id, 131, max_episode_steps=2, device="cuda")
    envs.reset(seed=0)
    for _ in range(3):
        envs.step(envs.action_space.sample())
    pyacrl.PPO(
        envs,
        n_steps=3,
        batch_size=300,
        n_epochs=1,
        hidden=[(64, 64), (33,), ()][i % 3],
        shared=i % 4 == 1,
        activation=("tanh", "relu")[i % 2],
        precision=("float32", "tf32")[i // 2 % 2],
        normalize=True,
        cuda_graphs=False,
        engine="torch" if i == 4 else "fused",
    ).learn(1)

# Enough tiles that blocks take more than one.
pyacrl.PPO(
    "Pendulum-v1",
    num_envs=9001,
    n_steps=2,
    batch_size=10**6,
    n_epochs=1,
    cuda_graphs=False,
    device="cuda",
    engine="fused",
).learn(1)

for cell, activation in [("lstm", "elu"), ("gru", "silu"), ("mingru", "gelu")]:
    pyacrl.PPO(
        pyacrl.make_vec("Pendulum-v1", 37, max_episode_steps=2, device="cuda"),
        n_steps=5,
        sequence_length=3,
        batch_size=150,
        n_epochs=1,
        recurrent=cell,
        recurrent_size=20,
        recurrent_layers=2,
        hidden=(33,),
        activation=activation,
        layer_norm=cell != "gru",
        shared=cell == "lstm",
        precision="tf32" if cell == "gru" else "float32",
        cuda_graphs=False,
        engine="fused",
    ).learn(1)


def stretched_and_clipped():
    env = wrappers.RescaleAction(
        gymnasium.make("Pendulum-v1", max_episode_steps=2), *np.float32([16, 30])
    )
    return wrappers.ClipReward(env, -1, 1)


settings = {"num_envs": 3, "n_steps": 5, "n_epochs": 1, "cuda_graphs": False, "device": "cuda"}
pyacrl.PPO(stretched_and_clipped, **settings).learn(1)

for shape in [(1, 1), (37, 131), (1001, 3)]:
    numbers = torch.randn(shape, device="cuda")
    pyacrl.gae(numbers, numbers, numbers[0].clone(), numbers > 1, numbers < -1, numbers)
torch.cuda.synchronize()
print("launched every kernel")
