"""A batch of native envs behind Gymnasium's vector interface."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import logger
from gymnasium.vector import AutoresetMode

from pyacrl import checks, machine
from pyacrl.arrays import BOOL, FLOAT32, FLOAT64, HOST, INT64, Array, place_of, to_numpy
from pyacrl.envs.native import attributes, infos, rendering
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.driven import AUTORESET_MODES, DrivenVectorEnv, parse_mode, parse_time_limit
from pyacrl.envs.native.kinds import EnvType
from pyacrl.envs.native.seeding import seed_words
from pyacrl.envs.tables.table import NumpyArray, Table
from pyacrl.envs.tally import RowTally

if TYPE_CHECKING:
    import torch

_SETTINGS = ("autoreset_mode", "max_episode_steps", "device", "threads", "render_mode")
_ARRAYS = ("_variables", "_streams", "_elapsed", "_ended")
_REBUILT = ("type", "table", "core", "tally", "place", "_infos", "_renderer", "_fault", "own_names")
_FREE = (
    "metadata",
    "spec",
    "closed",
    "close",
    "render",
    "move_count",
)  # to be assigned as they are


class NativeVectorEnv(DrivenVectorEnv):
    """A `gymnasium.vector.VectorEnv` that steps in native code. `pyacrl.make_vec` makes one.

    On a CUDA device it takes and returns tensors.
    """

    own_names: frozenset[str] = frozenset()  # whose assignment is checked, once it is built

    def __init__(
        self,
        env_id: str | Table | Mapping[str, Any],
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
        kind = env_type(env_id)
        self.env_id = kind.id
        self.num_envs = count = checks.integer("num_envs", num_envs)
        checks.known_names("keyword", keywords, [*kind.keywords, *_SETTINGS])
        self.type = kind = kind.with_keywords(keywords)
        self.keywords = {name: kind.keywords[name] for name in keywords}
        self.table = table = kind.table
        self._source = table if table and not isinstance(env_id, str) else kind.id
        self.autoreset_mode = parse_mode(autoreset_mode)
        self.max_episode_steps = parse_time_limit(max_episode_steps, kind.max_episode_steps)
        self.threads = machine.thread_count(threads)
        self.place = place = place_of(device)
        self.metadata = {"autoreset_mode": self.autoreset_mode} | rendering.render_metadata(kind)

        self.single_observation_space = observed = kind.observation_space()
        self.single_action_space = controlled = kind.action_space()
        self.has_action_masks = table is not None and table.action_masks is not None
        self._observation_shape = (count, *(observed.shape or ()))
        self._observation_dtype = np.dtype(observed.dtype)
        self._action_shape = (count, *(controlled.shape or ()))
        self._action_dtype = np.dtype(controlled.dtype)
        self._reward_dtype = FLOAT32 if place.is_gpu else FLOAT64
        self._mode = AUTORESET_MODES.index(self.autoreset_mode)
        self._is_same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._infos = None if table is None else infos.TableInfos(table, place)
        self._is_running = False
        self.move_count = 0

        size = 8 * math.prod(self._observation_shape) + count * (8 * kind.state_size + 104)
        place.require_memory(size, f"a batch of {count:,} envs")
        self._variables = place.zeros((kind.state_size, count), FLOAT64)
        self._streams = place.zeros((count, 4), INT64)
        self._elapsed = place.zeros(count, np.dtype(np.int32))
        self._ended = place.zeros(count, BOOL)
        self._fault = place.cast([math.inf], FLOAT64, "fault")
        self.tally = RowTally(() if table is None else ["prob"], count, place)
        self.core = self._make_core(kind, self.max_episode_steps, self.threads)
        self.seeds: NumpyArray  # the last that each env was given, as words
        self.tags: dict[str, list[Any]] = {}  # the user's own attributes of each env
        self._seed(*seed_words(secrets.randbits(126), count))
        self.render_mode = render_mode
        self._set_render_mode(render_mode)
        self.own_names = _PUBLIC_NAMES.union(name for name in vars(self) if name[0] != "_")

    def __setattr__(self, name: str, value: Any) -> None:
        if not self.own_names or name in _FREE or name in ("state", "_is_running"):
            super().__setattr__(name, value)
        elif name == "render_mode":
            self._set_render_mode(value)
        elif name == "threads":
            self._rebuild(self.type, self.max_episode_steps, machine.thread_count(value))
        elif name in ("max_episode_steps", "_max_episode_steps"):
            limit = parse_time_limit(value, self.type.max_episode_steps)
            self._rebuild(self.type, limit, self.threads)
        elif attributes.has_meaning(self, name):
            raise attributes.refusal(self, name)
        else:
            super().__setattr__(name, value)

    @property
    def state(self) -> Array:
        """The float64 state, [num_envs, state size]. It is a view: writing to it moves the envs."""
        return self._variables.T

    @state.setter
    def state(self, values: Any) -> None:
        shape = tuple(self.state.shape)
        given = values if isinstance(values, list | tuple) else to_numpy(values, "state")
        states = HOST.convert(given, FLOAT64, shape, "state")
        if not np.isfinite(states).all():
            raise ValueError("state must be finite")
        self.state[:] = self.place.cast(states.reshape(shape), FLOAT64, "state")

    @property
    def streams(self) -> Array:
        """Each env's PCG64 state and increment, as [num_envs, 4] words. It is a view too."""
        return self._streams

    def sibling(self, num_envs: int, **changes: Any) -> "NativeVectorEnv":
        """A new batch of the same env with the same keywords and time limit."""
        settings: dict[str, Any] = {
            "max_episode_steps": self.max_episode_steps,
            "device": self.place.name,
            "threads": self.threads,
        }
        return NativeVectorEnv(self._source, num_envs, **(settings | self.keywords | changes))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        options = dict(options or {})
        mask = self._parse_mask(options.pop("reset_mask")) if "reset_mask" in options else None
        option_values = self.type.option_values(options)
        if seed is not None:
            words, chosen = seed_words(seed, self.num_envs)
            self._seed(words, chosen if mask is None else chosen & to_numpy(mask))
        observations = self._restart(option_values, mask)
        self.move_count += 1
        self._is_running = True
        if self._renderer is not None:
            self._draw_moved(self._renderer, mask)
        return observations, self._infos.info(self._variables, mask) if self._infos else {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if not self._is_running:
            self._require_running("step")
        place, count, table_infos = self.place, self.num_envs, self._infos
        actions = place.convert(actions, self._action_dtype, self._action_shape, "actions")
        observations = place.empty(self._observation_shape, self._observation_dtype)
        final = final_state = None
        if self._is_same_step:
            final = place.empty(self._observation_shape, self._observation_dtype)
            final_state = place.zeros(self._variables.shape, FLOAT64) if table_infos else None
        rewards = place.empty(count, self._reward_dtype)
        terminated, truncated = place.empty(count, BOOL), place.empty(count, BOOL)
        is_sound = self.core.step(
            self._mode,
            False,
            actions,
            observations,
            final,
            rewards,
            terminated,
            truncated,
            final_state,
        )
        if not is_sound or (place.is_gpu and not place.is_capturing()):
            self.check()
        self.__dict__["move_count"] += 1  # __setattr__ would add a tenth to a small step
        if self._renderer is not None:
            self._renderer.last_actions = to_numpy(actions).copy()
            self._draw_moved(self._renderer, None)
        info = table_infos.info(self._variables) if table_infos else {}
        if final is not None:
            ended = terminated | truncated
            details = table_infos.info(final_state, ended) if table_infos else {}
            info |= infos.final_info(place, final, ended, details)
        return observations, rewards, terminated, truncated, info

    def observe(self) -> Array:
        """Gives the observations of the present state, without a step."""
        self._require_running("observe")
        return self._restart(self.type.option_values({}), self.place.zeros(self.num_envs, BOOL))

    def action_masks(self) -> Array | None:
        """Bools, [num_envs, actions], for the present state, or None if this env has no masks."""
        masks = self._infos.masks(self._variables) if self._infos else None
        return None if masks is None else masks != 0

    def render_one(self, index: int) -> Any:
        if self._renderer is None:
            logger.warn("to render, make the env with a render_mode such as 'rgb_array'")
            return None
        self._require_running("render")
        if (frames := self._renderer.frames) is not None:
            taken, frames[index] = frames[index], []
            return taken
        return self._renderer.draw(index, to_numpy(self.state[index]), int(self._elapsed[index]))

    def set_keywords(self, **keywords: Any) -> None:
        """Changes the dynamics under the running episodes."""
        if self.table is not None:
            raise ValueError("the keywords of a table are fixed")
        checks.known_names("keyword", keywords, self.type.keywords)
        self._rebuild(self.type.with_keywords(keywords), self.max_episode_steps, self.threads)
        vars(self)["keywords"] = self.keywords | keywords

    def settings(self) -> dict[str, Any]:
        """Gives the arguments with which `make_vec` makes the same batch, as data for JSON."""
        source = self._source
        return {
            "env_id": source if isinstance(source, str) else source.settings(),
            "num_envs": self.num_envs,
            "autoreset_mode": self.autoreset_mode.value,
            "max_episode_steps": self.max_episode_steps,
            "device": self.place.name,
            "threads": self.threads,
            "render_mode": self.render_mode,
        } | {name: _as_data(value) for name, value in self.keywords.items()}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return kept | {"place": self.place.name}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        settings = {name: kept[name] for name in _SETTINGS if name != "device"} | kept["keywords"]
        NativeVectorEnv.__init__(
            self, kept["_source"], kept["num_envs"], device=kept.pop("place"), **settings
        )
        for name in _ARRAYS:
            getattr(self, name)[:] = kept.pop(name)
        vars(self).update(kept)

    def close_extras(self, **_: Any) -> None:
        """As with Gymnasium's own envs, a closed batch can still be used."""
        if self._renderer is not None:
            self._renderer.close()

    def _seed(self, words: Array, chosen: Array) -> None:
        vars(self)["seeds"] = (
            words if chosen.all() else np.where(chosen[:, None], words, self.seeds)
        )
        self.core.seed(self.place.cast(words, INT64, "seed"), self.place.cast(chosen, BOOL, "seed"))

    def _restart(self, option_values: list[float], mask: Array | None) -> Array:
        observations = self.place.empty(self._observation_shape, self._observation_dtype)
        self.core.reset(option_values, mask, observations)
        return observations

    def _arrays(self) -> dict[str, Array]:
        return {name.lstrip("_"): getattr(self, name) for name in _ARRAYS}

    def _rebuild(self, kind: EnvType, limit: int, threads: int) -> None:
        if self.place.is_gpu:  # a CUDA graph would keep the old ones
            raise ValueError("the keywords, max_episode_steps and threads are fixed on a GPU")
        core = self._make_core(kind, limit, threads)
        vars(self).update(core=core, type=kind, max_episode_steps=limit, threads=threads)

    def _set_render_mode(self, mode: str | None) -> None:
        renderer, modes = None, self.metadata["render_modes"]
        if mode is not None:
            if not modes:  # on a TypeError, SB3 tries again without it
                raise TypeError(f"{self.env_id} cannot be drawn, so it takes no render_mode")
            lists = [f"{each}_list" for each in modes if each in ("rgb_array", "ansi")]
            checks.choice(f"{self.env_id} render_mode", mode, [*modes, *lists])
            renderer = rendering.Renderer(self.type, mode, self.num_envs)
            modes += [] if mode in modes else [mode]
        vars(self).update(render_mode=mode, _renderer=renderer)

    def _draw_moved(self, renderer: rendering.Renderer, mask: Array | None) -> None:
        if self.render_mode == "human" or renderer.frames is not None:
            for i in range(self.num_envs) if mask is None else to_numpy(mask).nonzero()[0]:
                renderer.collect(int(i), to_numpy(self.state[i]), int(self._elapsed[i]))

    def _make_core(self, kind: EnvType, limit: int, threads: int) -> Any:
        native_type, keywords = kind.dynamics(self.place)
        return self.place.backend.Envs(
            native_type,
            keywords=keywords,
            count=self.num_envs,
            time_limit=max(limit, 0),
            threads=threads,
            fault=self._fault,
            tally=self.tally.rows,
            **self._arrays(),
        )

    def _read(self, name: str) -> Sequence[Any]:
        return attributes.read(self, name)

    def _write(self, name: str, values: Sequence[Any]) -> None:
        attributes.write(self, name, values)


_PUBLIC_NAMES = frozenset(name for name in dir(NativeVectorEnv) if name[0] != "_")


def _as_data(keyword: Any) -> Any:
    array = np.asarray(keyword)
    if array.dtype.kind in "SU" and array.ndim == 2:  # a map, letter by letter
        return ["".join(row) for row in array.astype(str)]
    return array.astype(str).tolist() if array.dtype.kind == "S" else array.tolist()
