"""Storage for one rollout, with its advantages and minibatches."""

import copy
import math
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from pyacrl import checks, machine, native
from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, INT64, Array, Shape, is_tensor, place_of
from pyacrl.returns import gae, require_no_truncation
from pyacrl.rollout.batch import Batch
from pyacrl.rollout.normalizer import Normalizer
from pyacrl.spaces import Layout, action_layout, observation_layout

if TYPE_CHECKING:
    import torch

_SCALARS = ("rewards", "values", "log_probs", "final_values", "advantages", "returns")
_FLAGS = ("terminated", "truncated", "valid")
_OPTIONAL = ("action_masks", "episode_starts", "sequence_states", "scores", "game_ends")
_STEP_FIELDS = ("observations", "actions", *_SCALARS, *_FLAGS, *_OPTIONAL)


class RolloutBuffer:
    """Storage for `n_steps` steps of `num_envs` envs, for a training loop of your own.

    Call `add` for each step, then `compute_advantages`, then `minibatches` once for each epoch, and
    then `clear`. The memory is allocated once.

    Every field is an attribute of shape `[n_steps, num_envs, ...]`: `observations`, `actions`,
    `rewards`, `terminated`, `truncated`, `values`, `log_probs`, `final_values`, `valid`,
    `advantages` and `returns`. Each is the storage itself, as a NumPy array on the CPU or a tensor
    on a GPU. Observations and rewards are stored raw. Discrete actions count from 0.

    Args:
        n_steps: Steps of each env in a rollout.
        num_envs: Envs that step together.
        observation_space: One env's: a Box, Discrete or MultiBinary. Flatten any other first.
        action_space: One env's: a float Box, Discrete, MultiDiscrete or MultiBinary.
        gamma: The discount.
        gae_lambda: The lambda of the generalised advantage estimates.
        normalize_observations: Standardise observations by running statistics, in `encode` and in
            minibatches.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
        action_masks: Store a mask with each step.
        state_size: For pyacrl's own trainers: the size of a recurrent policy's state.
        sequence_length: For pyacrl's own trainers: the steps between two stored states.
        scores: For pyacrl's own trainers: also store the rewards from before any wrapper.
        seed: Fixes the order of the minibatches.
        device: Where the storage is: `"cpu"` or a CUDA device.
        threads: The most CPU threads to use. By default, every core.
    """

    observations: Array
    actions: Array
    rewards: Array
    values: Array
    log_probs: Array
    final_values: Array
    advantages: Array
    returns: Array
    terminated: Array
    truncated: Array
    valid: Array
    last_values: Array
    action_masks: Array  # these five are None unless they were asked for
    episode_starts: Array
    sequence_states: Array
    scores: Array  # the env's own rewards and endings, by which episodes are then counted
    game_ends: Array
    recurrent_state: Array  # with a state_size: each env's now, and whether its episode has begun
    is_mid_episode: Array
    key: Array  # of this rollout's action noise and shuffles
    carries: Array  # each env's return, length and discounted return so far
    report: Array  # the kernels' totals for this rollout

    def __init__(
        self,
        n_steps: int,
        num_envs: int,
        observation_space: spaces.Space[Any] | Layout,
        action_space: spaces.Space[Any] | Layout,
        *,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        action_masks: bool = False,
        state_size: int = 0,
        sequence_length: int = 32,
        scores: bool = False,
        seed: int | None = None,
        device: "str | torch.device" = "cpu",
        threads: int | None = None,
    ) -> None:
        self.n_steps = checks.integer("n_steps", n_steps)
        self.num_envs = checks.integer("num_envs", num_envs)
        self.gamma = checks.number("gamma", gamma, high=1)
        self.gae_lambda = checks.number("gae_lambda", gae_lambda, high=1)
        self.observation_layout, self.action_layout = _layouts(observation_space, action_space)
        observed = self.observation_layout
        self.is_masked = checks.flag("action_masks", action_masks)
        if self.is_masked and not self.action_layout.choices:
            raise ValueError("action masks need discrete actions; set action_masks=False")
        self._has_scores = checks.flag("scores", scores)
        self.state_size = checks.integer("state_size", state_size, 0)
        self.sequence_length = min(checks.integer("sequence_length", sequence_length), self.n_steps)
        self.place, self._threads = place_of(device), machine.thread_count(threads)
        self.position = 0
        self.has_gaps = False  # some step is not valid
        self.first_step = 0  # for messages, where this buffer holds a part of a longer rollout
        self._epochs = self._rollouts = 0
        self._is_finished = False
        self._rows: Array | None = None
        self._mask_table: dict[str, Array] = {}

        arrays = self._allocate(self.n_steps)
        self.normalizer = Normalizer(
            *(observed, self.place, self._threads),
            observations=checks.flag("normalize_observations", normalize_observations),
            rewards=checks.flag("normalize_rewards", normalize_rewards),
        )
        self._bind(arrays)
        seed = secrets.randbits(63) if seed is None else checks.integer("seed", seed, 0, 2**63 - 1)
        self.key[0] = seed
        self.core.begin()

    def resize(self, n_steps: int) -> None:
        """Swaps the steps for `n_steps` blank ones, in a new `core`. All running state stays."""
        running = {name: x for name, x in self._arrays.items() if name not in _STEP_FIELDS}
        self._bind(self._allocate(n_steps) | running)

    def sibling(self, n_steps: int, seed: int, threads: int | None = None) -> "RolloutBuffer":
        """A buffer for other steps of the same task. The two share their normaliser."""
        other = copy.copy(self)
        vars(other).update(_threads=threads or self._threads, _mask_table={}, _arrays={})
        other.resize(n_steps)
        other.key[0] = seed
        other.discard()
        return other

    def look_up_masks(self, table: Array, env_states: Array) -> None:
        """Makes a new `core`, which takes each mask from `table` by its env's state as it acts."""
        table = self.place.cast(table, BOOL, "action masks")
        self._mask_table = {"mask_table": table, "env_states": env_states}
        self._bind(self._arrays)

    def experience(self) -> dict[str, Array]:
        """The fields that collecting fills."""
        names = [name for name in _STEP_FIELDS if name not in ("advantages", "returns")]
        return {name: self._arrays[name] for name in names if name in self._arrays}

    def _bind(self, arrays: dict[str, Array]) -> None:
        acted, self._arrays, self.n_steps = self.action_layout, arrays, len(arrays["valid"])
        vars(self).update(dict.fromkeys(_OPTIONAL) | arrays)
        self.valid[...] = True
        choices = self.place.cast(acted.components, np.dtype(np.int32), "the action's choices")
        self.core = self.place.backend.Storage(
            self.normalizer.encoding.core,
            steps=self.n_steps,
            envs=self.num_envs,
            action_choices=acted.choices,
            action_size=acted.size,
            mixed_in=acted.continuous if acted.choices else 0,
            sequence_length=self.sequence_length,
            threads=self._threads,
            arrays=arrays | {"component_choices": choices} | self._mask_table,
        )

    def _allocate(self, n_steps: int) -> dict[str, Array]:
        observed, acted = self.observation_layout, self.action_layout
        grid = (n_steps, self.num_envs)
        plan: dict[str, tuple[Shape, np.dtype[Any]]] = {
            "observations": ((*grid, *observed.shape), observed.dtype),
            "actions": ((*grid, *acted.shape), acted.dtype),
            **dict.fromkeys(_SCALARS, (grid, FLOAT32)),
            **dict.fromkeys(_FLAGS, (grid, BOOL)),
            "last_values": ((self.num_envs,), FLOAT32),
            "carries": ((self.num_envs, 3), FLOAT64),
            "key": ((1,), INT64),
            "report": ((len(native.cpu().REPORT),), FLOAT64),
        }
        if self.is_masked:
            plan["action_masks"] = (*grid, acted.choices), BOOL
        if self._has_scores:
            plan["scores"], plan["game_ends"] = (grid, FLOAT32), (grid, BOOL)
        if self.state_size:
            states = (self.num_envs, self.state_size)
            plan["recurrent_state"], plan["is_mid_episode"] = (states, FLOAT32), (states[:1], BOOL)
            plan["episode_starts"] = grid, BOOL
            plan["sequence_states"] = (math.ceil(n_steps / self.sequence_length), *states), FLOAT32
        self.nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in plan.values())
        self.place.require_memory(self.nbytes, f"a rollout of {grid[0]:,} steps x {grid[1]:,} envs")
        checks.integer("n_steps x num_envs", math.prod(grid))
        return {name: self.place.zeros(shape, dtype) for name, (shape, dtype) in plan.items()}

    @property
    def full(self) -> bool:
        """Whether the buffer holds all of its `n_steps` steps."""
        return self.position == self.n_steps

    @property
    def observation_mean(self) -> Array:
        """The running mean of the observations, with `normalize_observations=True`."""
        return self._observation_moments()[0]

    @property
    def observation_variance(self) -> Array:
        """The running variance of the observations, with `normalize_observations=True`."""
        return self._observation_moments()[1]

    @property
    def reward_scale(self) -> float:
        """What rewards are multiplied by before advantages are computed."""
        scale = self.normalizer.reward_scale
        return 1.0 if scale is None else float(scale[0])

    def add(
        self,
        observations: Array,
        actions: Array,
        rewards: Array,
        terminated: Array,
        truncated: Array,
        values: Array,
        log_probs: Array,
        final_values: Array | None = None,
        valid: Array | None = None,
        action_masks: Array | None = None,
    ) -> None:
        """Stores one step of every env. Each argument has a row for each env.

        Args:
            observations: What the envs showed before the step.
            actions: What the policy did.
            rewards: What the step paid.
            terminated: Whether the step ended the episode for good.
            truncated: Whether the episode was cut short after it, as by a time limit.
            values: The critic's estimates for `observations`.
            log_probs: The log-probabilities of `actions`.
            final_values: Needed if an episode was truncated: the critic's estimate for the
                observation at which it stopped.
            valid: False for a step that must not be learnt from, such as the one that only resets
                an env under next-step autoreset. If it falls inside an episode, the returns of the
                earlier steps stop there, and its value stands in for the rest of the episode.
            action_masks: `[num_envs, choices]`, if the buffer was made with `action_masks=True`.

        Raises:
            ValueError: A number is not finite, or an action is out of range or masked. Nothing is
                stored then. On a GPU, this error comes from `compute_advantages`.
        """
        if self.full:
            raise RuntimeError(f"the buffer already holds {self.n_steps} steps: call clear() first")
        given = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "terminated": terminated,
            "truncated": truncated,
            "values": values,
            "log_probs": log_probs,
            "final_values": final_values,
            "valid": valid,
        }
        optional = ("final_values", "valid")
        row = [None if x is None and k in optional else self.as_row(k, x) for k, x in given.items()]
        if (action_masks is not None) != self.is_masked:
            raise ValueError("give action_masks if, and only if, the buffer was made with them")
        if self.is_masked:
            self.action_masks[self.position] = self.as_row("action_masks", action_masks)
        if final_values is None:
            if not self.place.is_gpu:
                require_no_truncation(row[3], row[4])
            self.final_values[self.position] = math.nan  # so that a GPU flags its use
        if valid is None:
            self.valid[self.position] = True
        self.core.write(self.position, *row)
        if not self.place.is_gpu:
            self.core.audit(self.position, False)
            self.check()
        self.has_gaps |= valid is not None
        self.position += 1

    def as_row(self, field: str, value: Any) -> Array:
        """`value` with the dtype, shape and device of one step of `field`."""
        if field == "action_masks":
            return self.place.convert(value, BOOL, tuple(self.action_masks.shape[1:]), field)
        layout = {"observations": self.observation_layout, "actions": self.action_layout}.get(field)
        dtype = layout.dtype if layout else BOOL if field in _FLAGS else FLOAT32
        shape = (self.num_envs, *(layout.shape if layout else ()))
        return self.place.convert(value, dtype, shape, field)

    def compute_advantages(self, last_values: Array) -> None:
        """Fills `advantages` and `returns` by GAE, once the buffer is full.

        Args:
            last_values: The critic's estimate for each env's observation after the last step.
        """
        if not self.full or self._is_finished:
            held = "advantages already" if self.full else f"{self.position} of {self.n_steps} steps"
            raise RuntimeError(f"cannot compute advantages: the buffer holds {held}")
        self.last_values[:] = self.as_row("last_values", last_values).reshape(-1)
        self.finish()
        if not self.place.is_capturing():
            try:
                self.check()
            except ValueError:
                self._is_finished = False
                raise
        if self.has_gaps:
            self._stop_at_gaps()

    def _stop_at_gaps(self) -> None:
        """A step that ends its episode and pays its own value has no advantage to pass back."""
        scale = self.normalizer.reward_scale
        rewards = self.rewards if scale is None else self.rewards * scale
        gae(
            rewards * self.valid + self.values * ~self.valid,
            *(self.values, self.last_values, self.terminated | ~self.valid, self.truncated),
            *(self.final_values, self.gamma, self.gae_lambda),
            out=(self.advantages, self.returns),
            threads=self._threads,
        )

    def finish(self) -> None:
        """`compute_advantages` for a rollout written in place, leaving faults to `check`."""
        self.normalizer.update_rewards(
            lambda moments: self.core.count_episodes(self.gamma, moments)
        )
        self.core.compute_advantages(self.gamma, self.gae_lambda, self.normalizer.reward_scale)
        self.mark_finished()

    def mark_finished(self) -> None:
        self.position, self._is_finished, self._rows = self.n_steps, True, None

    def rewind(self) -> None:
        """Makes the next epoch this rollout's first again."""
        self._epochs = 0

    def valid_rows(self) -> Array | None:
        """The flat indices of the samples to learn from, or None for all of them."""
        if self.has_gaps and self._rows is None:
            found = self.valid.reshape(-1).nonzero()
            self._rows = found.reshape(-1) if is_tensor(found) else found[0]
        return self._rows

    def next_epoch(self) -> int:
        if not self._is_finished:
            raise RuntimeError("call compute_advantages() before minibatches()")
        self._epochs += 1
        return self._epochs - 1

    def minibatches(
        self, batch_size: int | None = None, *, encode: bool = False
    ) -> Iterator[Batch]:
        """Goes through the rollout once: every valid sample, in a fresh order.

        Args:
            batch_size: Samples in a minibatch. The last one may be short. By default there is one
                minibatch of everything, which is in stored order.
            encode: Give observations as `encode` does. Normalised ones always come that way.

        Returns:
            The minibatches of one epoch. Read them before you call `clear`.
        """
        rows = self.valid_rows()
        count = self.n_steps * self.num_envs if rows is None else len(rows)
        size = max(count, 1) if batch_size is None else checks.integer("batch_size", batch_size)
        epoch = self.next_epoch()
        epoch = epoch if size < count else -1
        encode = encode or self.normalizer.observation_scale is not None
        rollout = self._rollouts

        def batches() -> Iterator[Batch]:
            for begin in range(0, count, size):
                if self._rollouts != rollout:
                    raise RuntimeError("the buffer was cleared before these minibatches were read")
                yield self.gather(rows, epoch, begin, min(size, count - begin), encode)

        return batches()

    def encode(self, observations: Array) -> Array:
        """Gives a batch of observations as a network should see them, as in minibatches.

        The result is float32. Discrete observations are one-hot encoded, and others are normalised
        if the buffer normalises. Use it for the network's input when acting.
        """
        return self.normalizer.encoding(observations)

    def clear(self) -> None:
        """Empties the buffer, and adds a finished rollout's observations to the statistics.

        So the statistics hold still from a rollout's first step to its last minibatch, and the
        policy being updated sees the very inputs that it acted on.
        """
        if self._is_finished:
            self.normalizer.update_observations(self.core.add_observations)
        self.discard()

    def discard(self) -> None:
        """`clear`, leaving the observation statistics as they are."""
        self.core.begin()
        if self.has_gaps:
            self.valid[...] = True
        self._rollouts += 1
        self.position = self._epochs = 0
        self.has_gaps = self._is_finished = False
        self._rows = None

    def check(self) -> None:
        """Raises for the first bad number that a kernel has flagged. On a GPU this waits for it."""
        code = float(self.report[0])
        if code == math.inf:
            return
        self.report[0] = math.inf
        sample, field = native.decode_fault(code)
        if field == "gradient":
            raise ValueError("the gradient is not finite, so that step was not taken")
        step, env = divmod(sample + self.first_step * self.num_envs, self.num_envs)
        layout = {"observation": self.observation_layout, "action": self.action_layout}.get(field)
        problem = "out of range" if layout and not layout.continuous else "not finite in float32"
        if field == "action" and self.is_masked:
            problem = "out of range, or not allowed by its mask"
        if field == "final_value":
            problem = "missing or not finite, though its episode was truncated"
        if field in ("final_value", "last_value"):
            problem += ": check the observation that this step led to"
        raise ValueError(f"the {field} of env {env} at step {step} of the rollout is {problem}")

    def gather(self, rows: Array | None, epoch: int, begin: int, size: int, encode: bool) -> Batch:
        observed, acted, empty = self.observation_layout, self.action_layout, self.place.empty
        shape, dtype = (
            (observed.feature_shape, FLOAT32) if encode else (observed.shape, observed.dtype)
        )
        batch = Batch(
            empty((size, *shape), dtype),
            empty((size, *acted.shape), acted.dtype),
            *(empty(size, FLOAT32) for _ in range(4)),
        )
        if self.is_masked:
            batch = batch._replace(action_masks=empty((size, acted.choices), BOOL))
        self.core.gather(rows, epoch, begin, size, encode, *batch[:-1])
        return batch

    def _observation_moments(self) -> Array:
        if (moments := self.normalizer.observation_moments) is None:
            raise AttributeError("this buffer does not normalise observations")
        return moments[1:].reshape(2, *self.observation_layout.shape)


def _layouts(observed: Any, acted: Any) -> tuple[Layout, Layout]:
    """A space is taken only if its elements are stored as they are. A layout says how they are."""
    if not isinstance(observed, Layout) and (observed := observation_layout(observed)).parts:
        raise TypeError("a buffer's observations must be one array: flatten their space first")
    if isinstance(acted, spaces.Dict | spaces.Tuple):
        raise TypeError("a buffer's actions must be one array: flatten their space first")
    if isinstance(acted, spaces.Box) and np.dtype(acted.dtype).kind != "f":
        raise TypeError(f"a buffer's Box of actions must have a float dtype, not {acted.dtype}")
    return observed, acted if isinstance(acted, Layout) else action_layout(acted)
