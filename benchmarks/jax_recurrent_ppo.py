"""Recurrent PPO on CartPole-v1 in JAX and optax: memories, then ReLU layers, shared by both heads.

It is jax_ppo.py with minibatches of sequences. Only the recurrent product is inside the scan over
time, and a minGRU's is nothing but elementwise. `python -m benchmarks.jax_recurrent_ppo` shows it
learning.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from benchmarks import jax_ppo
from benchmarks.jax_ppo import START_RANGE

GATES = {"lstm": 4, "gru": 3, "mingru": 2}


@dataclass(frozen=True)
class Config(jax_ppo.Config):
    recurrent: str = "gru"
    recurrent_size: int = 64
    recurrent_layers: int = 1


class State(NamedTuple):
    net: Any
    optimizer: Any
    obs: Array
    age: Array
    memory: Array  # [layers, envs, state size]
    key: Array


def linear(config: Config, layer: tuple[Array, Array], x: Array) -> Array:
    return jnp.dot(x, layer[0], precision=jax_ppo.PRECISIONS[config.precision]) + layer[1]


def cell(config: Config, recurrent: Any, state: Array, gates: Array) -> Array:
    if config.recurrent == "mingru":
        renew, candidate = jnp.split(gates, 2, -1)
        return state + jax.nn.sigmoid(renew) * (candidate - state)
    product = linear(config, recurrent, state[:, : config.recurrent_size])
    if config.recurrent == "gru":
        (a, b, c), (d, e, f) = jnp.split(gates, 3, -1), jnp.split(product, 3, -1)
        candidate = jnp.tanh(c + jax.nn.sigmoid(a + d) * f)
        return candidate + jax.nn.sigmoid(b + e) * (state - candidate)
    enter, forget, candidate, show = jnp.split(gates + product, 4, -1)
    kept = jax.nn.sigmoid(forget) * state[:, config.recurrent_size :]
    kept += jax.nn.sigmoid(enter) * jnp.tanh(candidate)
    return jnp.concatenate([jax.nn.sigmoid(show) * jnp.tanh(kept), kept], -1)


def forward(
    config: Config, net: Any, x: Array, memory: Array, starts: Array
) -> tuple[Array, Array]:
    """From [steps, envs, ...] to two logits and a value for each, and the memory afterwards."""
    after = []
    for (inputs, recurrent), state in zip(net["memories"], memory, strict=True):

        def step(state: Array, row: Any, recurrent: Any = recurrent) -> tuple[Array, Array]:
            state = cell(config, recurrent, jnp.where(row[1][:, None], 0, state), row[0])
            return state, state[:, : config.recurrent_size]

        state, x = lax.scan(step, state, (linear(config, inputs, x), starts))
        after.append(state)
    for layer in net["hidden"]:
        x = jax.nn.relu(linear(config, layer, x))
    return linear(config, net["head"], x), jnp.stack(after)


def collect(config: Config, state: State, key: Array) -> tuple[State, Array, Array]:
    """A rollout as [steps, envs, columns], and its endings."""

    def act(obs: Array, age: Array, memory: Array) -> tuple[Array, Array]:
        outputs, memory = forward(config, state.net, obs[None], memory, (age == 0)[None])
        return outputs[0], memory

    def step(carry: Any, draws: tuple[Array, Array]) -> tuple[Any, Any]:
        (obs, age, memory), (noise, start) = carry, draws
        outputs, memory = act(obs, age, memory)
        action = (noise < jax.nn.sigmoid(outputs[:, 1] - outputs[:, 0])).astype(jnp.float32)
        next_obs, next_age, done = jax.vmap(jax_ppo.cartpole)(obs, age, action, start)
        log_prob = jax_ppo.log_prob(outputs[:, :2], action)
        return (next_obs, next_age, memory), (obs, age == 0, action, log_prob, outputs[:, 2], done)

    shape, (noise_key, start_key) = (config.n_steps, config.num_envs), jax.random.split(key)
    noise = jax.random.uniform(noise_key, shape)
    resets = jax.random.uniform(start_key, (*shape, 4), minval=-START_RANGE, maxval=START_RANGE)
    last, (obs, starts, actions, log_probs, values, dones) = lax.scan(
        step, (state.obs, state.age, state.memory), (noise, resets)
    )
    advantages, returns = jax_ppo.gae(
        jnp.ones(shape), values, act(*last)[0][:, 2], dones, config.gamma, config.gae_lambda
    )
    columns = jnp.stack([starts, actions, log_probs, advantages, returns], -1)
    state = state._replace(obs=last[0], age=last[1], memory=last[2])
    return state, jnp.concatenate([obs, columns], -1), dones.sum()


def loss(config: Config, net: Any, batch: Array, memory: Array) -> Array:
    outputs = forward(config, net, batch[..., :4], memory, batch[..., 4] > 0)[0].reshape(-1, 3)
    return jax_ppo.clipped_loss(config, outputs[:, :2], outputs[:, 2], batch.reshape(-1, 9)[:, 5:])


def iterate(config: Config, state: State) -> tuple[State, Array]:
    """Each env's rollout is one sequence."""
    key, collect_key, shuffle_key = jax.random.split(state.key, 3)
    before = state.memory
    state, samples, episodes = collect(config, state._replace(key=key), collect_key)

    def minibatch(carry: tuple[Any, Any], envs: Array) -> tuple[Any, None]:
        net, moments = carry
        gradient = jax.grad(loss, 1)(config, net, samples[:, envs], before[:, envs])
        updates, moments = jax_ppo.optimizer(config).update(gradient, moments)
        return (optax.apply_updates(net, updates), moments), None

    def epoch(carry: tuple[Any, Any], key: Array) -> tuple[Any, None]:
        order = jnp.argsort(jax.random.bits(key, (config.num_envs,)))
        order = order.reshape(-1, config.batch_size // config.n_steps)
        return lax.scan(minibatch, carry, order)[0], None

    keys = jax.random.split(shuffle_key, config.n_epochs)
    (net, moments), _ = lax.scan(epoch, (state.net, state.optimizer), keys)
    return state._replace(net=net, optimizer=moments), episodes


def initial_state(config: Config, seed: int) -> State:
    rng, size = np.random.default_rng(seed), config.recurrent_size
    gates, widths = GATES[config.recurrent] * size, (size, *config.hidden)

    def memory(inputs: int) -> tuple[Any, Any]:
        recurrent = None if config.recurrent == "mingru" else jax_ppo.layer(rng, size, gates, 1)
        return jax_ppo.layer(rng, inputs, gates, 1), recurrent

    net = {
        "memories": [memory(size if i else 4) for i in range(config.recurrent_layers)],
        "hidden": [jax_ppo.layer(rng, a, b, math.sqrt(2)) for a, b in pairwise(widths)],
        "head": jax_ppo.layer(rng, widths[-1], 3, np.array([0.01, 0.01, 1])),
    }
    shape = config.recurrent_layers, config.num_envs, size * (1 + (config.recurrent == "lstm"))
    moments = jax.jit(jax_ppo.optimizer(config).init)(net)
    obs, age = jax_ppo.first_observations(rng, config)
    return State(net, moments, obs, age, jnp.zeros(shape), jax.random.key(seed))


class PPO(jax_ppo.PPO):
    initial_state, iterate = staticmethod(initial_state), staticmethod(iterate)


if __name__ == "__main__":
    for kind in GATES:
        agent = PPO(Config(num_envs=64, n_steps=32, batch_size=512, hidden=(64,), recurrent=kind))
        print(kind, *(f"{agent.train(40):.0f}" for _ in range(5)), "steps an episode")
