"""Fills a buffer with rollouts of n_steps."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pyacrl.arrays import Array, copy_arrays, to_numpy
from pyacrl.envs.batch import EnvBatch, EnvsMoved
from pyacrl.envs.tally import Totals
from pyacrl.networks.network import Memory, Network
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.lookahead import Lookahead
from pyacrl.rollout.relay import Relay

Work = Callable[[], None]


class Runner(Protocol):
    """Does a part of the work, or replays a graph of it."""

    def run(self, part: str, work: Work, is_fused: bool, has_fixed_shape: bool) -> None: ...
    def repeat(self, part: str, work: Work) -> None: ...


class Collector:
    """Owns what goes from one rollout into the next: episodes under way, memory and noise."""

    has_fixed_size = True
    _horizon = math.inf  # episodes count if they begin within this many steps of a reset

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
        self._infos: Totals = {}
        place = buffer.place
        is_near = batch.place.name == place.name
        self._relay = None if is_near else Relay(batch.place, self._target)
        self.is_native = batch.core is not None and is_near  # no step needs the host
        if self._relay and not batch.place.is_gpu:
            batch.land_in(self._relay.landing)
        self._lookahead = Lookahead(batch, network, self._target) if self._relay else None
        self._inputs = None  # of the acting graph, where a rollout cannot be one graph
        if place.is_gpu and not self.is_native:
            self._inputs = place.zeros(
                tuple(buffer.observations.shape[1:]), buffer.observation_layout.dtype
            )
        if self.is_native and batch.mask_table is not None:
            self._target.look_up_masks(*batch.mask_table)
        self._carried = {"carries": buffer.carries}
        if network.state_size:
            self._state, self._is_mid_episode = buffer.recurrent_state, buffer.is_mid_episode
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
            self._clear_tally()
            for array in self._carried.values():
                array[...] = 0
        self._is_in_step = False

    def end(self) -> None:
        self.batch.end_rollout()
        self._infos, self._is_in_step = self.batch.tally.take(), True

    def collect(self, graphs: Runner) -> int:
        """Returns the env steps taken. A GPU only has the work queued."""
        self._target.discard()
        fill, is_fused = functools.partial(self._fill, graphs), self.network.core is not None
        try:
            graphs.run("rollout", fill, is_fused, self.is_native)
        except EnvsMoved:
            self.begin()
            fill()
        return self._target.n_steps * self.batch.num_envs

    def ended_infos(self) -> Totals:
        """For each number in the last `info` of this rollout's episodes, its sum and its count."""
        return self._infos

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
        if self.batch.core is not None and self._seed is None:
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
            self._clear_tally()
            self.batch.pause()

    def _make_target(self) -> RolloutBuffer:
        """The buffer that steps are written to."""
        return self.buffer

    def _keys(self) -> dict[str, Array]:
        return {"rollout": self.buffer.key}

    def _clear_tally(self) -> None:
        self.batch.tally.clear()
        self.batch.tally.limit(self._horizon)

    def _notice_moves(self) -> None:
        if self.batch.is_paused and self._is_in_step and self.batch.was_moved():
            self._is_in_step = False

    def _fill(self, graphs: Runner) -> None:
        batch, network, buffer, relay = self.batch, self.network, self._target, self._relay
        with self._turn:
            network.prepare()
        if self.is_native and network.core is not None:
            buffer.core.collect(network.core, batch.core, batch.observations, batch.finals)
            return
        if not self.is_native:  # or the audit would find old faults in rows not yet stepped
            buffer.rewards[...], buffer.truncated[...] = 0, False
        if relay:
            relay.begin()
        rows = relay or buffer  # where outcomes go
        ahead = self._lookahead if self._lookahead and self._lookahead.is_exact() else None
        for t in range(buffer.n_steps):
            if ahead:
                finals = ahead.step(t, functools.partial(self._choose, graphs), self._step, rows)
            else:
                finals = self._step(t, self._choose(graphs, t), rows)
            if finals is not None:  # a time limit is no ending: the critic prices what was cut off
                self._value(finals, buffer.final_values[t], None if relay else buffer.truncated[t])
            if network.state_size:
                goes_on = rows.valid[t] & ~(rows.terminated[t] | rows.truncated[t])
                self._is_mid_episode[...] = buffer.as_row("valid", goes_on)
        if relay:
            relay.end()
        self._value(batch.observations, buffer.last_values, None)

    def _choose(self, graphs: Runner, t: int) -> Array:
        """Fills row t up to its actions, and gives those where the envs can read them."""
        buffer, relay = self._target, self._relay
        self._observe(t)
        with self._turn:
            self._act(t, graphs)
        if relay or not (self.is_native or buffer.place.is_gpu):
            buffer.core.audit(t, False)  # no env is sent the answer to a NaN
            if not relay:
                buffer.check()
        return relay.fetch_actions(t) if relay else buffer.actions[t]

    def _observe(self, t: int) -> None:
        batch, buffer = self.batch, self._target
        reads_masks = buffer.is_masked and not self.is_native
        if self._relay:
            self._relay.send("observations", t, batch.observations)
            if reads_masks:
                self._relay.send("action_masks", t, batch.masks)
        else:
            buffer.core.write(t, batch.observations)
            if reads_masks:
                buffer.action_masks[t] = batch.masks

    def _act(self, t: int, graphs: Runner) -> None:
        """Fills row t of actions, log_probs and values from that row's observations."""
        network, buffer = self.network, self._target
        if network.core is not None:
            return buffer.core.act(network.core, t)  # type: ignore[no-any-return]
        if network.state_size:
            buffer.episode_starts[t] = ~self._is_mid_episode
            if t % buffer.sequence_length == 0:
                buffer.sequence_states[t // buffer.sequence_length] = self._state
        if self._inputs is None:
            self._forward(buffer.observations[t])
        else:
            self._inputs.copy_(buffer.observations[t])
            forward = functools.partial(self._forward, self._inputs)
            if t < 2:  # to rehearse and to capture; the module stays as it is within a rollout
                graphs.run("acting step", forward, False, True)
            else:
                graphs.repeat("acting step", forward)
        actions, spreads, values = self._outputs
        buffer.core.sample(t, actions, spreads)
        buffer.values[t] = values

    def _forward(self, observations: Array) -> None:
        """A replay of this fills the very tensors that its capture left in `_outputs`."""
        placed = self.network.placed
        actions, log_stds, values, state = self.network.act(observations, self._memory())
        shape = len(actions), self.network.actions.continuous
        spreads = None if log_stds is None else placed(log_stds.expand(shape))
        self._outputs = placed(actions), spreads, placed(values)
        if state is not None:
            self._state[...] = placed(state)
            self._is_mid_episode[...] = True  # so that a final observation is valued with it

    def _step(self, t: int, actions: Array, rows: Relay | RolloutBuffer) -> Array | None:
        batch, buffer = self.batch, self._target
        finals = batch.step(actions, rows.rewards[t], rows.terminated[t], rows.truncated[t])
        if finals is None and buffer.place.is_gpu and not self._relay:
            buffer.final_values[t].fill_(math.nan)  # so that a truncation is flagged
        if batch.scores is not None:
            rows.scores[t], rows.game_ends[t] = batch.scores, batch.game_ends
        if batch.fillers is not None:
            rows.valid[t], buffer.has_gaps = ~batch.fillers, True
        return finals

    def _value(self, observations: Array, out: Array, needed: Array | None) -> None:
        if self._relay:
            observations = self._target.as_row("observations", observations)
        with self._turn:
            self.network.values(observations, out, needed, self._memory())
        self._target.core.invalidate_nonfinite(observations, out)

    def _memory(self) -> Memory | None:
        return (self._state, ~self._is_mid_episode) if self.network.state_size else None


def _copies(arrays: dict[str, Array]) -> dict[str, np.ndarray[Any, Any]]:
    return {name: to_numpy(array).copy() for name, array in arrays.items()}
