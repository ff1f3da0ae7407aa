"""Fills a buffer with rollouts of n_steps."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyacrl.arrays import BOOL, FLOAT32, Array, copy_arrays, to_numpy
from pyacrl.envs.batch import EnvBatch, EnvsMoved
from pyacrl.networks.network import Memory, Network
from pyacrl.rollout.buffer import RolloutBuffer

Work = Callable[[], None]
Runner = Callable[[Work], None]  # does a part of the work, or replays a graph of it


class Collector:
    """Owns what goes from one rollout into the next: episodes under way, memory and noise."""

    has_fixed_size = True

    def __init__(
        self,
        batch: EnvBatch,
        network: Network,
        buffer: RolloutBuffer,
        seed: int,
        turn: contextlib.AbstractContextManager[Any],
    ) -> None:
        """It holds `turn` while it uses the network between the steps of hosted envs."""
        self.batch, self.network, self.buffer, self._turn = batch, network, buffer, turn
        self._target = self._make_target()
        self._seed: int | None = seed  # for the first reset only
        self._is_in_step = False  # the envs are where the last rollout left them
        place, count = buffer.place, batch.num_envs
        self._is_near = batch.place.name == place.name
        self._rows = [batch.place.zeros(count, dtype) for dtype in (FLOAT32, BOOL, BOOL)]
        self.is_native = batch.core is not None and self._is_near  # no step needs the host
        if self.is_native and batch.mask_table is not None:
            self._target.look_up_masks(*batch.mask_table)
        self._carried = {"carries": buffer.carries}
        if network.state_size:
            self._state = place.zeros((count, network.state_size), FLOAT32)
            self._is_mid_episode = place.zeros(count, BOOL)
            self._carried |= {
                "recurrent_state": self._state,
                "is_mid_episode": self._is_mid_episode,
            }

    def resume(self) -> None:
        """Call when control comes from the user's code, which may have used the envs."""
        self._notice_moves()
        self.batch.resume()

    def pause(self) -> None:
        if not self.batch.is_paused:
            self.batch.pause()

    def begin(self) -> None:
        """Until `end`, a failure leaves the envs to be reset."""
        if not self._is_in_step:
            self.batch.reset(self._seed)
            self._seed = None
            for array in self._carried.values():
                array[...] = 0
        self._is_in_step = False

    def end(self) -> None:
        self.batch.end_rollout()
        self._is_in_step = True

    def collect(self, run: Runner) -> int:
        """Returns the env steps taken. A GPU only has the work queued."""
        self._target.discard()
        try:
            run(self._fill)
        except EnvsMoved:
            self.begin()
            run(self._fill)
        return self._target.n_steps * self.batch.num_envs

    def restart(self) -> None:
        """The next rollout will begin with new episodes."""
        self._is_in_step = False

    def reseed(self, seed: int, key: int | None = None) -> None:
        """The envs will start anew from `seed`, and the noise from any `key`."""
        self._seed, self._is_in_step = seed, False
        if key is not None:
            self._target.key[0] = key

    def state_dict(self) -> dict[str, Any]:
        """`episodes` is None where the envs' state is out of reach, or they have not started."""
        self._notice_moves()
        episodes = None
        if self.is_native and self._seed is None:
            rollout = _copies({"observations": self.batch.observations} | self._carried)
            envs = self.batch.state_dict()
            episodes = {"is_in_step": self._is_in_step, "envs": envs, "rollout": rollout}
        return {"keys": _copies(self._keys()), "episodes": episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        copy_arrays(self._keys(), state["keys"])
        if (episodes := state["episodes"]) is not None:
            self.batch.load_state_dict(episodes["envs"])
            live = {"observations": self.batch.observations} | self._carried
            copy_arrays(live, episodes["rollout"])
            self._seed, self._is_in_step = None, episodes["is_in_step"]
            self.batch.pause()

    def _make_target(self) -> RolloutBuffer:
        """The buffer that steps are written to."""
        return self.buffer

    def _keys(self) -> dict[str, Array]:
        return {"rollout": self.buffer.key}

    def _notice_moves(self) -> None:
        if self.batch.is_paused and self._is_in_step and self.batch.was_moved():
            self._is_in_step = False

    def _fill(self) -> None:
        batch, network, buffer = self.batch, self.network, self._target
        with self._turn:
            network.prepare()
        if self.is_native and network.core is not None:
            buffer.core.collect(network.core, batch.core, batch.observations, batch.finals)
            return
        if not self.is_native:  # or the audit would find old faults in rows not yet stepped
            buffer.rewards[...], buffer.truncated[...] = 0, False
        for t in range(buffer.n_steps):
            buffer.core.write(t, self._near("observations", batch.observations))
            if buffer.is_masked and not self.is_native:
                buffer.action_masks[t] = self._near("action_masks", batch.masks)
            with self._turn:
                self._act(t)
            finals = self._step(t)
            if finals is not None:  # a time limit is no ending: the critic prices what was cut off
                self._value(finals, buffer.final_values[t], buffer.truncated[t])
            if network.state_size:
                ended = buffer.terminated[t] | buffer.truncated[t]
                self._is_mid_episode[...] = buffer.valid[t] & ~ended
        self._value(batch.observations, buffer.last_values, None)

    def _act(self, t: int) -> None:
        """Fills row t of actions, log_probs and values from that row's observations."""
        network, buffer = self.network, self._target
        if network.core is not None:
            return buffer.core.act(network.core, t)  # type: ignore[no-any-return]
        if (memory := self._memory()) is not None:
            buffer.episode_starts[t] = memory[1]
            if t % buffer.sequence_length == 0:
                buffer.sequence_states[t // buffer.sequence_length] = self._state
        actions, log_stds, values, state = network.act(buffer.observations[t], memory)
        spreads = None if log_stds is None else network.placed(log_stds.expand_as(actions))
        buffer.core.sample(t, network.placed(actions), spreads)
        buffer.values[t] = network.placed(values)
        if state is not None:
            self._state[...] = network.placed(state)
            self._is_mid_episode[...] = True  # so that a final observation is valued with it

    def _step(self, t: int) -> Array | None:
        batch, buffer = self.batch, self._target
        if not (self.is_native or (self._is_near and buffer.place.is_gpu)):
            buffer.core.audit(t, False)  # no env is sent the answer to a NaN
            buffer.check()
        actions = buffer.actions[t]
        if self._is_near:
            finals = batch.step(
                actions, buffer.rewards[t], buffer.terminated[t], buffer.truncated[t]
            )
            if finals is None and buffer.place.is_gpu:
                buffer.final_values[t].fill_(math.nan)  # so that a truncation is flagged
        else:
            actions = batch.place.cast(actions, buffer.action_layout.dtype, "actions")
            finals = batch.step(actions, *self._rows)
            rows = map(buffer.as_row, ("rewards", "terminated", "truncated"), self._rows)
            buffer.core.write(t, None, None, *rows)
        if batch.scores is not None:
            buffer.scores[t] = buffer.as_row("scores", batch.scores)
            buffer.game_ends[t] = buffer.as_row("terminated", batch.game_ends)
        if batch.fillers is not None:
            buffer.valid[t] = buffer.as_row("valid", ~batch.fillers)
            buffer.has_gaps = True
        return finals

    def _value(self, observations: Array, out: Array, needed: Array | None) -> None:
        observations = self._near("observations", observations)
        with self._turn:
            self.network.values(observations, out, needed, self._memory())
        self._target.core.invalidate_nonfinite(observations, out)

    def _memory(self) -> Memory | None:
        return (self._state, ~self._is_mid_episode) if self.network.state_size else None

    def _near(self, field: str, row: Array) -> Array:
        return row if self._is_near else self._target.as_row(field, row)


def _copies(arrays: dict[str, Array]) -> dict[str, np.ndarray[Any, Any]]:
    return {name: to_numpy(array).copy() for name, array in arrays.items()}
