"""A batch of native envs behind Gymnasium's vector interface."""

import functools
import math
import secrets
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pyacrl import checks, machine, native
from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, INT64, Array, place_of, to_numpy
from pyacrl.envs import rendering
from pyacrl.envs.catalog import native_envs
from pyacrl.envs.seeding import seed_words

if TYPE_CHECKING:
    import torch

# In the order of the native enumeration.
AUTORESET_MODES = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)
_SETTINGS = ("autoreset_mode", "max_episode_steps", "device", "threads", "render_mode")


class NativeVectorEnv(VectorEnv[Array, Array, Array]):
    """Made by `pyacrl.make_vec`. On a CUDA device it takes and returns tensors."""

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        device: "str | torch.device" = "cpu",
        threads: int | None = None,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> None:
        self._renderer: rendering.Renderer | None = None
        self.env_id = checks.choice("native env", env_id, native_envs())
        self._type = native_envs()[env_id]
        self.num_envs = count = checks.integer("num_envs", num_envs)
        checks.known_names("keyword", keywords, [*self._type.keywords, *_SETTINGS])
        self.keywords = keywords
        self.autoreset_mode = _parse_mode(autoreset_mode)
        self.max_episode_steps = _parse_time_limit(max_episode_steps, self._type.max_episode_steps)
        self.threads = machine.thread_count(threads)
        self.place = place = place_of(device)
        self.metadata = {
            "autoreset_mode": self.autoreset_mode,
            "render_modes": list(rendering.MODES),
        }
        self.render_mode = render_mode
        if render_mode is not None:
            checks.choice("render_mode", render_mode, rendering.MODES)
            self._renderer = rendering.Renderer(env_id, render_mode)
            self.metadata["render_fps"] = self._renderer.fps

        self.single_observation_space = self._type.observation_space()
        self.single_action_space = self._type.action_space()
        self._observation_shape = (count, len(self._type.observation_low))
        self._action_shape = (count, *(self.single_action_space.shape or ()))
        self._action_dtype = INT64 if self._type.action_choices else FLOAT32
        self._reward_dtype = FLOAT32 if place.is_gpu else FLOAT64
        self._mode = AUTORESET_MODES.index(self.autoreset_mode)
        self._is_same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._is_running = False

        bytes_per_env = 8 * self._type.state_size + 8 * self._observation_shape[1] + 80
        place.require_memory(count * bytes_per_env, f"a batch of {count:,} envs")
        self._variables = place.zeros((self._type.state_size, count), FLOAT64)
        self._streams = place.zeros((count, 4), INT64)
        self._elapsed = place.zeros(count, np.dtype(np.int32))
        self._ended = place.zeros(count, BOOL)
        self._fault = place.cast([math.inf], FLOAT64, "fault")
        self.core = place.backend.Envs(
            env_id,
            self._type.keyword_values(keywords),
            count,
            max(self.max_episode_steps, 0),
            self.threads,
            *(self._variables, self._streams, self._elapsed, self._ended, self._fault),
        )
        self._is_seeded = False

    # Batched spaces hold arrays of bounds for every env, so they are built only if asked for.
    @functools.cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def state(self) -> Array:
        """The float64 state, [num_envs, state size]. It is a view: writing to it moves the envs."""
        return self._variables.T

    def sibling(self, num_envs: int, **changes: Any) -> "NativeVectorEnv":
        """A new batch of the same env with the same keywords and time limit."""
        settings: dict[str, Any] = {
            "max_episode_steps": self.max_episode_steps,
            "device": self.place.name,
            "threads": self.threads,
        }
        return NativeVectorEnv(self.env_id, num_envs, **(settings | self.keywords | changes))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        self._require_open()
        place, options = self.place, dict(options or {})
        mask = self._parse_mask(options.pop("reset_mask")) if "reset_mask" in options else None
        option_values = self._type.option_values(options)
        seeds = None if seed is None else seed_words(seed, self.num_envs)
        if not self._is_seeded and (seeds is None or not seeds[1].all()):
            self._seed(*seed_words(secrets.randbits(126), self.num_envs))
        if seeds is not None:
            self._seed(seeds[0], seeds[1] if mask is None else seeds[1] & to_numpy(mask))

        observations = place.empty(self._observation_shape, FLOAT32)
        self.core.reset(option_values, mask, observations)
        self._is_running = True
        if self.render_mode == "human":
            self.render()
        return observations, {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if not self._is_running:
            self._require_running("step")
        place, count = self.place, self.num_envs
        actions = place.convert(actions, self._action_dtype, self._action_shape, "actions")
        observations = place.empty(self._observation_shape, FLOAT32)
        final = place.empty(self._observation_shape, FLOAT32) if self._is_same_step else None
        rewards = place.empty(count, self._reward_dtype)
        terminated, truncated = place.empty(count, BOOL), place.empty(count, BOOL)
        is_sound = self.core.step(
            self._mode, False, actions, observations, final, rewards, terminated, truncated
        )
        if not is_sound or (place.is_gpu and not place.is_capturing()):
            self.check()
        if self._renderer is not None:
            self._renderer.last_actions = to_numpy(actions).copy()
            if self.render_mode == "human":
                self.render()
        info = {} if final is None else self._final_info(final, terminated | truncated)
        return observations, rewards, terminated, truncated, info

    def check(self) -> None:
        """Raises the error that made `step` hold still. Only a replayed CUDA graph needs to ask."""
        code = float(self._fault[0])
        if code == math.inf:
            return
        self._fault[0] = math.inf
        env, cause = native.decode_fault(code)
        if cause == "needs_reset":
            raise error.ResetNeeded(
                f"env {env} of {self.env_id} has ended and autoreset is disabled: "
                "call reset(options={'reset_mask': terminated | truncated}) first"
            )
        choices = self._type.action_choices
        problem = f"outside 0 to {choices - 1}" if choices else "not finite"
        raise ValueError(f"the action for env {env} of {self.env_id} is {problem}")

    def render(self) -> tuple[Any, ...] | None:
        if self._renderer is None:
            raise error.Error("to render, pass render_mode='rgb_array' or 'human' to make_vec")
        self._require_running("render")
        return self._renderer.draw(to_numpy(self.state), to_numpy(self._elapsed))

    def close_extras(self, **_: Any) -> None:
        self._is_running = False
        if self._renderer is not None:
            self._renderer.close()

    def __repr__(self) -> str:
        return f"NativeVectorEnv({self.env_id}, num_envs={self.num_envs})"

    def _seed(self, words: Array, chosen: Array) -> None:
        self.core.seed(self.place.cast(words, INT64, "seed"), self.place.cast(chosen, BOOL, "seed"))
        self._is_seeded = True

    def _parse_mask(self, mask: Any) -> Array:
        self._require_running("a partial reset")
        if to_numpy(mask, "reset_mask").dtype != BOOL:
            raise TypeError("reset_mask must be an array of bools")
        return self.place.convert(mask, BOOL, (self.num_envs,), "reset_mask").reshape(-1)

    def _final_info(self, final: Array, ended: Array) -> dict[str, Any]:
        if self.place.is_gpu:  # dense and always present, since asking which ended would wait
            final.masked_fill_(~ended[:, None], math.nan)
            return {"final_obs": final, "_final_obs": ended, "final_info": {}, "_final_info": ended}
        (indices,) = ended.nonzero()
        if not indices.size:
            return {}
        rows = np.empty(self.num_envs, object)
        rows[indices] = np.fromiter(final[indices], object, indices.size)
        return {
            "final_obs": rows,
            "_final_obs": ended,
            "final_info": {},
            "_final_info": ended.copy(),
        }

    def _require_open(self) -> None:
        if self.closed:
            raise error.ClosedEnvironmentError(f"this {self.env_id} batch is closed")

    def _require_running(self, action: str) -> None:
        self._require_open()
        if not self._is_running:
            raise error.ResetNeeded(f"call reset() before {action}")


def _parse_mode(mode: AutoresetMode | str) -> AutoresetMode:
    if isinstance(mode, AutoresetMode):
        return mode
    return AutoresetMode(checks.choice("autoreset_mode", mode, [m.value for m in AutoresetMode]))


def _parse_time_limit(limit: int | None, default: int) -> int:
    """-1 lifts the limit, as in `gymnasium.make`."""
    if limit is None:
        return default
    return -1 if limit == -1 else checks.integer("max_episode_steps", limit)
