"""PPO in one file, to read and to change: your network and your loop on pyacrl's parts.

    python examples/cleanrl_style_ppo.py --env-id CartPole-v1 --total-timesteps 200000

`make_vec` steps the envs, `RolloutBuffer` stores and checks, and `gae` computes advantages.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import pyacrl


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    seed: int = 1
    total_timesteps: int = 500_000
    num_envs: int = 4
    num_steps: int = 128
    """steps of each env in one rollout"""
    num_minibatches: int = 4
    update_epochs: int = 4
    learning_rate: float = 2.5e-4
    """at the start; it falls to zero in a straight line"""
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_coef: float = 0.2
    ent_coef: float = 0.01
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5
    log_every: int = 20
    """rollouts between two lines of output; 0 for none"""


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(
        self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
    ) -> None:
        super().__init__()
        inputs, outputs = spaces.flatdim(observation_space), spaces.flatdim(action_space)
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        is_discrete = isinstance(action_space, spaces.Discrete)
        self.log_std = None if is_discrete else nn.Parameter(torch.zeros(outputs))

    def policy(self, features: Tensor) -> Distribution:
        outputs = self.actor(features)
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        return Independent(Normal(outputs, self.log_std.exp(), False), 1, False)

    def value(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(-1)


def train(args: Args) -> tuple[Agent, list[float]]:
    """Returns the agent and the returns of its last 100 episodes."""
    torch.manual_seed(args.seed)
    envs = pyacrl.make_vec(args.env_id, args.num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    observation_space, action_space = envs.single_observation_space, envs.single_action_space
    agent = Agent(observation_space, action_space)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    buffer = pyacrl.RolloutBuffer(args.num_steps, args.num_envs, observation_space, action_space)

    def features(observations: np.ndarray) -> Tensor:
        return torch.from_numpy(buffer.encode(observations))  # float32, and one-hot if Discrete

    batch_size = args.num_envs * args.num_steps
    iterations = -(-args.total_timesteps // batch_size)
    running_returns, recent_returns = np.zeros(args.num_envs), deque[float](maxlen=100)
    observations, _ = envs.reset(seed=args.seed)
    start = time.perf_counter()

    for iteration in range(iterations):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - iteration / iterations)

        # Collect. Row t holds what the agent saw and did at step t, and what came of it.
        buffer.clear()
        with torch.no_grad():
            for _ in range(args.num_steps):
                inputs = features(observations)
                policy, values = agent.policy(inputs), agent.value(inputs)
                actions = policy.sample()
                sent = actions.numpy()
                if isinstance(action_space, spaces.Box):  # the buffer keeps the unclipped sample
                    sent = sent.clip(action_space.low, action_space.high)
                following, rewards, terminated, truncated, info = envs.step(sent)

                final_values = None
                if truncated.any():  # a time limit is no ending: the critic prices what it cut off
                    final_values = torch.zeros(args.num_envs)
                    finals = np.stack(info["final_obs"][truncated])
                    final_values[torch.from_numpy(truncated)] = agent.value(features(finals))
                buffer.add(
                    *(observations, actions, rewards, terminated, truncated),
                    *(values, policy.log_prob(actions), final_values),
                )
                observations = following

                running_returns += rewards
                ended = terminated | truncated
                recent_returns.extend(running_returns[ended].tolist())
                running_returns[ended] = 0

            last_values = agent.value(features(observations))

        advantages, returns = pyacrl.gae(
            *(buffer.rewards, buffer.values, last_values),
            *(buffer.terminated, buffer.truncated, buffer.final_values),
            gamma=args.gamma,
            gae_lambda=args.gae_lambda,
        )

        # Update.
        columns = buffer.observations, buffer.actions, buffer.log_probs, advantages, returns
        seen, *rest = (column.reshape(batch_size, *column.shape[2:]) for column in columns)
        samples = features(seen), *map(torch.from_numpy, rest)
        for _ in range(args.update_epochs):
            for rows in torch.randperm(batch_size).chunk(args.num_minibatches):
                inputs, actions, old_log_probs, gains, targets = (each[rows] for each in samples)
                policy = agent.policy(inputs)
                ratios = (policy.log_prob(actions) - old_log_probs).exp()
                if len(gains) > 1:
                    gains = (gains - gains.mean()) / (gains.std() + 1e-8)
                clipped = ratios.clamp(1 - args.clip_coef, 1 + args.clip_coef)
                policy_loss = -torch.minimum(ratios * gains, clipped * gains).mean()
                value_loss = 0.5 * (agent.value(inputs) - targets).square().mean()
                entropy = policy.entropy().mean()

                optimizer.zero_grad()
                (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
                optimizer.step()

        if args.log_every and (iteration + 1) % args.log_every == 0 and recent_returns:
            steps = (iteration + 1) * batch_size
            rate = steps / (time.perf_counter() - start)
            print(f"steps {steps:>9,}  return {np.mean(recent_returns):8.1f}  {rate:,.0f} steps/s")

    envs.close()
    return agent, list(recent_returns)


if __name__ == "__main__":
    train(tyro.cli(Args))
