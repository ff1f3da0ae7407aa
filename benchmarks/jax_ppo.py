"""PPO on CartPole-v1 in JAX and optax alone: the mark to beat on a GPU.

One compiled program does a rollout and all its epochs. As is usual in JAX trainers, the time limit
counts as an ending, which spares the critic a pass over final observations.
`python -m benchmarks.jax_ppo` shows it learning.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

Net = list[tuple[Array, Array]]

PRECISIONS = {"float32": lax.Precision.HIGHEST, "tf32": lax.Precision.DEFAULT}
MAX_EPISODE_STEPS = 500
START_RANGE = 0.05


@dataclass(frozen=True)
class Config:
    num_envs: int = 4096
    n_steps: int = 32
    n_epochs: int = 4
    batch_size: int = 32768
    hidden: tuple[int, ...] = (64, 64)
    precision: str = "float32"
    learning_rate: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5


class State(NamedTuple):
    nets: tuple[Net, Net]  # actor, critic
    optimizer: Any
    obs: Array
    age: Array  # steps into each env's episode
    key: Array


def cartpole(obs: Array, age: Array, action: Array, start: Array) -> tuple[Array, Array, Array]:
    """One step of one env, which goes to `start` if the episode ends. The reward is always 1."""
    gravity, total_mass, pole_mass, half_length, force, dt = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    _, speed, angle, spin = obs
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (force * (2 * action - 1) + pole_mass * half_length * spin**2 * sin) / total_mass
    inertia = half_length * (4 / 3 - pole_mass * cos**2 / total_mass)
    spin_rate = (gravity * sin - cos * push) / inertia
    acceleration = push - pole_mass * half_length * spin_rate * cos / total_mass
    obs = obs + dt * jnp.stack([speed, acceleration, spin, spin_rate])
    fell = (jnp.abs(obs[0]) > 2.4) | (jnp.abs(obs[2]) > math.radians(12))
    done = fell | (age + 1 >= MAX_EPISODE_STEPS)
    return jnp.where(done, start, obs), jnp.where(done, 0, age + 1), done


def forward(config: Config, net: Net, x: Array) -> Array:
    for index, (weight, bias) in enumerate(net):
        x = jnp.dot(jnp.tanh(x) if index else x, weight, precision=PRECISIONS[config.precision])
        x = x + bias
    return x


def log_prob(logits: Array, action: Array) -> Array:
    # A select, because the gradient of a gather is a slow scatter.
    log_probs = jax.nn.log_softmax(logits)
    return jnp.where(action == 1, log_probs[:, 1], log_probs[:, 0])


def gae(
    rewards: Array,
    values: Array,
    last_values: Array,
    dones: Array,
    gamma: float,
    gae_lambda: float,
    unroll: int = 1,
) -> tuple[Array, Array]:
    def step(carry: tuple[Array, Array], row: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        (advantage, next_value), (reward, value, done) = carry, row
        future = jnp.where(done, 0.0, next_value + gae_lambda * advantage)
        advantage = reward + gamma * future - value
        return (advantage, value), advantage

    carry = jnp.zeros_like(last_values), last_values
    _, advantages = lax.scan(step, carry, (rewards, values, dones), reverse=True, unroll=unroll)
    return advantages, advantages + values


def collect(config: Config, state: State, key: Array) -> tuple[State, Array, Array]:
    """A rollout as one row a sample, so that a minibatch is a single gather; and its endings."""
    actor, critic = state.nets
    shape = (config.n_steps, config.num_envs)

    def step(carry: tuple[Array, Array], draws: tuple[Array, Array]) -> tuple[Any, Any]:
        (obs, age), (noise, start) = carry, draws
        logits = forward(config, actor, obs)
        action = (noise < jax.nn.sigmoid(logits[:, 1] - logits[:, 0])).astype(jnp.float32)
        next_obs, age, done = jax.vmap(cartpole)(obs, age, action, start)
        return (next_obs, age), (obs, action, log_prob(logits, action), done)

    # Random draws and the critic stay out of the sequential loop, where every kernel launch counts.
    noise_key, start_key = jax.random.split(key)
    noise = jax.random.uniform(noise_key, shape)
    starts = jax.random.uniform(start_key, (*shape, 4), minval=-START_RANGE, maxval=START_RANGE)
    (last_obs, age), (obs, actions, log_probs, dones) = lax.scan(
        step, (state.obs, state.age), (noise, starts), unroll=4
    )
    values = forward(config, critic, jnp.concatenate([obs, last_obs[None]]))[..., 0]
    advantages, returns = gae(
        jnp.ones(shape), values[:-1], values[-1], dones, config.gamma, config.gae_lambda, unroll=8
    )
    columns = jnp.stack([actions, log_probs, advantages, returns], axis=-1)
    samples = jnp.concatenate([obs, columns], axis=-1).reshape(-1, 8)
    return state._replace(obs=last_obs, age=age), samples, dones.sum()


def clipped_loss(config: Config, logits: Array, values: Array, columns: Array) -> Array:
    actions, old_log_probs, advantages, returns = columns.T
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = jnp.exp(log_prob(logits, actions) - old_log_probs)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * advantages, clipped * advantages).mean()
    return config.vf_coef * jnp.square(values - returns).mean() - surrogate


def loss(config: Config, nets: tuple[Net, Net], batch: Array) -> Array:
    logits, values = (forward(config, net, batch[:, :4]) for net in nets)
    return clipped_loss(config, logits, values[:, 0], batch[:, 4:])


def optimizer(config: Config) -> optax.GradientTransformation:
    # Flattened, so that a step is a few kernels and not a few for each weight.
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(config.learning_rate, eps=1e-5)))


def iterate(config: Config, state: State) -> tuple[State, Array]:
    """Collect one rollout and train on it. Also returns the number of episodes that ended."""
    key, collect_key, shuffle_key = jax.random.split(state.key, 3)
    state, samples, episodes = collect(config, state._replace(key=key), collect_key)

    def minibatch(carry: tuple[Any, Any], rows: Array) -> tuple[Any, None]:
        nets, moments = carry
        batch = samples.at[rows].get(mode="promise_in_bounds")
        updates, moments = optimizer(config).update(jax.grad(loss, 1)(config, nets, batch), moments)
        return (optax.apply_updates(nets, updates), moments), None

    def epoch(carry: tuple[Any, Any], key: Array) -> tuple[Any, None]:
        # One sort of random keys; `jax.random.permutation` takes up to three to break rare ties.
        order = jnp.argsort(jax.random.bits(key, (len(samples),)))
        return lax.scan(minibatch, carry, order.reshape(-1, config.batch_size))[0], None

    keys = jax.random.split(shuffle_key, config.n_epochs)
    (nets, moments), _ = lax.scan(epoch, (state.nets, state.optimizer), keys)
    return state._replace(nets=nets, optimizer=moments), episodes


def layer(rng: np.random.Generator, inputs: int, outputs: int, gain: Any) -> tuple[Array, Array]:
    """Drawn with NumPy, which leaves the device less to compile."""
    orthogonal = np.linalg.qr(rng.standard_normal((max(inputs, outputs),) * 2))[0]
    weight = (gain * orthogonal[:inputs, :outputs]).astype(np.float32)
    return jax.device_put(weight), jax.device_put(np.zeros(outputs, np.float32))


def first_observations(rng: np.random.Generator, config: Config) -> tuple[Array, Array]:
    """And their ages."""
    obs = rng.uniform(-START_RANGE, START_RANGE, (config.num_envs, 4)).astype(np.float32)
    return jax.device_put((obs, np.zeros(config.num_envs, np.int32)))


def initial_state(config: Config, seed: int) -> State:
    rng = np.random.default_rng(seed)

    def net(outputs: int, gain: float) -> Net:
        body = [layer(rng, a, b, math.sqrt(2)) for a, b in pairwise((4, *config.hidden))]
        return [*body, layer(rng, config.hidden[-1], outputs, gain)]

    nets = net(2, 0.01), net(1, 1.0)
    obs, age = first_observations(rng, config)
    return State(nets, jax.jit(optimizer(config).init)(nets), obs, age, jax.random.key(seed))


class PPO:
    """Compiles when it is made, which several threads may do at once."""

    initial_state, iterate = staticmethod(initial_state), staticmethod(iterate)

    def __init__(self, config: Config, seed: int = 0) -> None:
        self._steps = config.num_envs * config.n_steps
        if self._steps % config.batch_size:
            raise ValueError(f"batch_size {config.batch_size} does not divide {self._steps} steps")
        self.state = self.initial_state(config, seed)
        program = jax.jit(partial(self.iterate, config), donate_argnums=0)
        self._iterate = program.lower(self.state).compile()

    def train(self, rollouts: int) -> float:
        """Wait for that many iterations, and return the steps taken per episode ended."""
        episodes = []
        for _ in range(rollouts):
            self.state, ended = self._iterate(self.state)
            episodes.append(ended)
        jax.block_until_ready(self.state)
        return rollouts * self._steps / max(1, int(sum(jax.device_get(episodes))))


if __name__ == "__main__":
    agent = PPO(Config(num_envs=64, n_steps=128, batch_size=512))
    for stage in range(1, 6):
        print(f"{32 * stage} rollouts: {agent.train(32):.0f} steps an episode")
