"""A program's envs behind Gymnasium's vector interface."""

import copy
import functools
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from pyacrl import checks, machine, native
from pyacrl.arrays import BOOL, FLOAT64, HOST, Array, to_numpy
from pyacrl.envs.compiled import views
from pyacrl.envs.compiled.actions import action_bounds, joined
from pyacrl.envs.compiled.program import Program, State
from pyacrl.envs.native.driven import AUTORESET_MODES, DrivenVectorEnv, parse_mode, parse_time_limit
from pyacrl.envs.native.infos import final_info
from pyacrl.envs.native.seeding import seed_from, seed_words
from pyacrl.envs.tally import RowTally
from pyacrl.spaces import action_layout, observation_layout

_STEPS_A_LOOK = 256  # a look at the constants may cost as much as several small steps
_PROGRAM = "program."  # before the names of its own state
_SETTINGS = ("autoreset_mode", "max_episode_steps", "threads")
_KEPT = ("_seeds", "edits", "spec")  # by a copy, beside the state
_TIME_LIMIT = ("max_episode_steps", "_max_episode_steps")  # the second is TimeLimit's name for it


class CompiledVectorEnv(DrivenVectorEnv):
    """An env that has raised an error starts a new episode at its next step."""

    place = HOST

    def __init__(
        self,
        program: Program,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.program, self.env_id = program, program.name
        self.num_envs = count = checks.integer("num_envs", program.count)
        self.autoreset_mode = parse_mode(autoreset_mode)
        self.metadata = program.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode, self.has_action_masks = program.render_mode, program.has_masks
        self.single_observation_space = program.observation_space
        self.single_action_space = program.action_space
        observed = observation_layout(program.observation_space)
        self._acted = acted = action_layout(program.action_space)
        if program.has_masks and not acted.choices:
            raise ValueError(f"{self.env_id} has action masks, which need discrete actions")
        self._mode = AUTORESET_MODES.index(self.autoreset_mode)
        self._action_shape = (count, *acted.shape)
        start = getattr(program.action_space, "start", 0)
        self._action_start = np.asarray(start, np.int64) if np.any(start) else None
        self._read_observations = views.observation_reader(program.observation_space)
        self._is_running, self.move_count = False, 0
        self._seeds = [-1] * count
        # What was last set under each name. A new setting is a new tuple.
        self.edits: dict[str, tuple[Any, ...]] = {}

        size = 2 * count * observed.size * observed.dtype.itemsize
        HOST.require_memory(size, f"a batch of {count:,} envs")
        # Where the envs stand, as a buffer stores that. Stepping writes to these.
        self.rows = np.zeros((count, *observed.shape), observed.dtype)
        self.mask_rows = np.ones((count, acted.choices), BOOL) if program.has_masks else None
        self.info_rows = np.full((count, len(program.info_paths)), math.nan)
        self.final_info_rows = self.info_rows.copy()  # where each env's last episode ended
        self.tally = RowTally([*map("/".join, program.info_paths)], count)
        self._final_rows = (
            self.rows.copy() if self.autoreset_mode is AutoresetMode.SAME_STEP else None
        )
        self._elapsed, self._ended = np.zeros(count, np.int32), np.zeros(count, BOOL)
        self._fault = np.array([math.inf])
        self._limit = parse_time_limit(max_episode_steps, program.max_episode_steps)
        self._threads = machine.thread_count(threads)
        self._make_core()
        self._seed(secrets.randbits(126), None)

    @property
    def max_episode_steps(self) -> int:
        return self._limit

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int | None) -> None:
        self._limit = parse_time_limit(limit, self.program.max_episode_steps)
        self._make_core()

    @property
    def threads(self) -> int:
        return self._threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._threads = machine.thread_count(threads)
        self._make_core()

    def sibling(self, num_envs: int, **changes: Any) -> "CompiledVectorEnv":
        """A new batch of the same env, with what was set on this one and the same time limit."""
        settings: dict[str, Any] = {"max_episode_steps": self._limit, "threads": self._threads}
        program = self.program.sibling(checks.integer("num_envs", num_envs))
        other = CompiledVectorEnv(program, **(settings | changes))
        other.edits = dict(self.edits)
        return other

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        mask = self._parse_mask(options.pop("reset_mask")) if "reset_mask" in options else None
        if options:
            raise ValueError(
                f"the compiled {self.env_id} takes no reset option {next(iter(options))!r}"
            )
        self.restart(seed, mask)
        if self.render_mode == "human":
            self.render()
        return self._read_observations(self.rows), self._info(self.info_rows, mask)

    def restart(self, seed: Any, mask: Array | None = None) -> None:
        """A reset that leaves its results in the rows."""
        self.program.require_current()
        if seed is not None:
            self._seed(seed, mask)
        self.move_count += 1
        self._is_running = True
        self.core.reset(mask, self.rows)

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        if not self._is_running:
            self._require_running("step")
        if not self.move_count % _STEPS_A_LOOK:
            self.program.require_current()
        if self._acted.parts:
            actions = joined(actions, self._acted, self.num_envs)
        actions = HOST.convert(actions, self._acted.dtype, self._action_shape, "actions")
        if self._action_start is not None:
            actions = actions.reshape(self._action_shape) - self._action_start
        count, final = self.num_envs, self._final_rows
        rewards = np.empty(count, FLOAT64)
        terminated, truncated = np.empty(count, BOOL), np.empty(count, BOOL)
        self.move_count += 1
        outcome = rewards, terminated, truncated
        if not self.core.step(self._mode, False, actions, self.rows, final, *outcome):
            self.move_count -= 1  # no env has moved
            self.check()
        if self.render_mode == "human":
            self.render()
        info = self._info(self.info_rows, None)
        if final is not None and np.count_nonzero(ended := terminated | truncated):
            details = self._info(self.final_info_rows, ended)
            info |= final_info(HOST, final, ended, details, self._separate)
        return self._read_observations(self.rows), rewards, terminated, truncated, info

    def action_masks(self) -> Array | None:
        """Bools, [num_envs, choices], for the present state, or None if this env has no masks."""
        if self.mask_rows is None:
            return None
        self._require_running("action_masks")
        return self.mask_rows.copy()

    def render_one(self, index: int) -> Any:
        self._require_running("render")
        return self.program.render(index)

    def get_state(self) -> State:
        own = {_PROGRAM + name: array for name, array in self.program.get_state().items()}
        return super().get_state() | own

    def set_state(self, state: Mapping[str, Array]) -> None:
        own = {name: array for name, array in state.items() if name.startswith(_PROGRAM)}
        before = super().get_state()
        super().set_state({name: array for name, array in state.items() if name not in own})
        try:
            self.program.set_state({k.removeprefix(_PROGRAM): to_numpy(v) for k, v in own.items()})
        except Exception:
            super().set_state(before)
            raise

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        kept = {name: value for name, value in vars(self).items() if name in _KEPT}
        return {"program": self.program, "settings": settings, "state": self.get_state()} | kept

    def __setstate__(self, kept: dict[str, Any]) -> None:
        CompiledVectorEnv.__init__(self, kept.pop("program"), **kept.pop("settings"))
        self.set_state(kept.pop("state"))
        vars(self).update(kept)

    def __copy__(self) -> "CompiledVectorEnv":
        """Two batches on one program would move each other's envs."""
        return copy.deepcopy(self)

    def close_extras(self, **_: Any) -> None:
        self.program.close()

    def _seed(self, seed: Any, mask: Array | None) -> None:
        words, chosen = seed_words(seed, self.num_envs)
        for index in np.flatnonzero(chosen if mask is None else chosen & mask).tolist():
            self._seeds[index] = seed_from(words[index])
            self.program.seed(index, self._seeds[index])

    def _info(self, rows: Array, reporting: Array | None) -> dict[str, Any]:
        paths = self.program.info_paths
        return views.read_infos(paths, self.program.info_dtypes, rows, reporting) if paths else {}

    def _separate(self, rows: Array) -> Iterator[Any]:
        return iterate(self.observation_space, self._read_observations(rows))

    def _arrays(self) -> dict[str, Array]:
        arrays = {"observations": self.rows, "infos": self.info_rows}
        masks = {} if self.mask_rows is None else {"masks": self.mask_rows}
        return arrays | masks | {"elapsed": self._elapsed, "ended": self._ended}

    def _read(self, name: str) -> Sequence[Any]:
        if name == "render":
            return [functools.partial(self.render_one, i) for i in range(self.num_envs)]
        if name == "action_masks" and (masks := self.action_masks()) is not None:
            return [lambda mask=mask: mask for mask in masks]
        if name == "np_random_seed":
            return self._seeds
        if name in ("observation_space", "action_space", "metadata", "render_mode"):
            return [getattr(self.program, name)] * self.num_envs
        return [self._limit] * self.num_envs if name in _TIME_LIMIT else self.program.get_attr(name)

    def _write(self, name: str, values: Sequence[Any]) -> None:
        if name not in _TIME_LIMIT:
            self.program.set_attr(name, list(values))
            self.edits[name] = (*values,)
        elif any(value != values[0] for value in values):
            raise ValueError(f"the envs of a batch share one {name}: give a single value")
        else:
            self.max_episode_steps = values[0]

    def _make_core(self) -> None:
        program, space = self.program, self.single_action_space
        low, high = action_bounds(space)
        arrays = {
            "state_addresses": np.array(program.state_addresses, np.uint64).view(np.int64),
            "action_low": low,
            "action_high": high,
            "final_infos": self.final_info_rows,
            "tally": self.tally.rows,
            "fault": self._fault,
        }
        self.core = native.cpu().ProgramEnvs(
            reset=program.reset_address,
            step=program.step_address,
            constants=program.constants_address,
            count=self.num_envs,
            time_limit=max(self._limit, 0),
            threads=self._threads,
            observation_size=self.rows[0].size,
            observation_dtype=self.rows.dtype.name,
            action_choices=self._acted.choices,
            action_size=self._acted.size,
            float_actions=self._acted.continuous > 0,
            rounds_actions=isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f",
            info_size=len(program.info_paths),
            arrays=arrays | self._arrays(),
            raise_error=functools.partial(_raise, program),  # which also keeps its memory alive
        )


def _raise(program: Program, index: int, code: int) -> NoReturn:
    error = program.error(index, code)
    error.add_note(f"in env {index} of {program.name}")
    raise error
