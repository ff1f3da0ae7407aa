"""A PettingZoo game as one Gymnasium env, so that it steps wherever such an env can.

Its observation is a table with a row for each player, and so is its action.
"""

import re
import weakref
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from pyacrl.arrays import FLOAT32, FLOAT64, HOST, Array
from pyacrl.envs import masks
from pyacrl.envs.tally import Numbers, numbers_in
from pyacrl.spaces import ActionDecoder, Space, action_layout, observation_layout

STATE = "state"  # the key under which a critic sees `state()`

# A row's columns. Then come the player's observation as it is stored, and its action mask.
REWARD, TERMINATED, TRUNCATED, ACTS_NEXT, HAS_MASK, OBSERVATION = range(6)

_IN_PLAY = weakref.WeakValueDictionary[int, "Game"]()


class Table(spaces.Box):
    """It tells whoever holds a batch of games what one player sees and does."""

    def __init__(self, players: int, observed: Space, acted: Space) -> None:
        layout = observation_layout(observed)
        self.observed, self.acted, self.first_mask = observed, acted, OBSERVATION + layout.size
        dtype = FLOAT32 if np.can_cast(layout.dtype, FLOAT32) else FLOAT64
        shape = players, self.first_mask + action_layout(acted).choices
        super().__init__(-np.inf, np.inf, shape, dtype.type)


def is_game(env: object) -> bool:
    """Known by a property of its class, so that nothing of PettingZoo is imported."""
    return hasattr(type(env), "max_num_agents")


def seat(env: Any, with_state: bool) -> "Game":
    """A game that exists once gives the same `Game` again, and so is not taken for a copy."""
    if hasattr(env, "agent_iter"):
        raise TypeError(
            "this PettingZoo env is turn-based, and players must act at once: make its "
            "parallel_env(), or wrap it in pettingzoo.utils.aec_to_parallel if it allows that"
        )
    game = _IN_PLAY.get(key := id(getattr(env, "unwrapped", env)))
    if game is None:
        game = _IN_PLAY[key] = Game(env, with_state)
    elif game.inner is not env or game.with_state != with_state:
        raise ValueError("this game is in use already: pass a function that makes a new one")
    return game


class Game(gymnasium.Env[Array, Array]):
    """It is truncated once no player is left. Its last info has the means of theirs."""

    observation_space: Table

    def __init__(self, env: Any, with_state: bool) -> None:
        self.inner, self.with_state = env, with_state
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(getattr(env, "unwrapped", env), "render_mode", None)
        self.name: str = self.metadata.get("name") or type(getattr(env, "unwrapped", env)).__name__
        self.spec = EnvSpec(re.sub(r"\W", "_", self.name))  # by which batches name it
        self._max_episode_steps = getattr(self._holder("max_cycles"), "max_cycles", 0)
        self._rows = {name: row for row, name in enumerate(env.possible_agents)}
        observed, acted = (self._shared_space(role) for role in ("observation", "action"))
        self._is_dict = isinstance(observed, spaces.Dict)
        self._adds_state = with_state and not (self._is_dict and STATE in observed.spaces)
        if self._adds_state:
            if getattr(env, "state_space", None) is None:
                raise ValueError(f"critic_only names {STATE!r}, but {self.name} has no state_space")
            own = observed.spaces if self._is_dict else {"observation": observed}
            observed = spaces.Dict([*own.items(), (STATE, env.state_space)])
        self._observed, self._acted = observation_layout(observed), action_layout(acted)
        self.observation_space = table = Table(len(self._rows), observed, acted)
        self.action_space = spaces.Box(-np.inf, np.inf, (len(self._rows), self._acted.size))
        self._decode = ActionDecoder(acted)
        self._empty = np.zeros(table.shape, table.dtype)
        self._empty[:, OBSERVATION : table.first_mask] = self._observed.start
        self._empty[:, table.first_mask :] = 1
        self._acting: list[Any] = []
        self._last_infos: list[Numbers] = []

    @property
    def inner_layers(self) -> list[Any]:
        """PettingZoo's wrappers, and then its env."""
        found = [self.inner]
        while (inner := vars(found[-1]).get("env", vars(found[-1]).get("aec_env"))) is not None:
            found.append(inner)
        return found

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        observations, infos = self.inner.reset(seed=seed, options=options)
        self._acting, self._last_infos = [*self.inner.agents], []
        if not self._acting:
            raise ValueError(f"{self.name} has no players after a reset")
        return self._show(self._empty.copy(), observations, infos, []), {}

    def step(self, actions: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        each, table, cut_short = self._decode.each(actions), self._empty.copy(), []
        outcome = self.inner.step({name: each[self._rows[name]] for name in self._acting})
        observations, rewards, terminated, truncated, infos = outcome
        remaining = [x for x in self.inner.agents if not (terminated.get(x) or truncated.get(x))]
        for name in self._acting:
            row = table[self._rows[name]]
            if name not in rewards:
                raise ValueError(f"{self.name} gave no reward to {name!r}, who has acted")
            row[REWARD] = HOST.convert(rewards[name], table.dtype, (), "the reward").item()
            if name in remaining:
                continue
            is_cut = truncated.get(name) and not terminated.get(name)
            row[TRUNCATED if is_cut else TERMINATED] = 1
            cut_short += [name] if is_cut else []
            self._last_infos.append(numbers_in(infos.get(name, {})))
        self._acting = remaining
        table = self._show(table, observations, infos, cut_short)
        return table, 0.0, False, not remaining, {} if remaining else _means(self._last_infos)

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return name != "action_masks" and hasattr(self._holder(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self._holder(name), name, value)
        return True

    def _holder(self, name: str) -> Any:
        """PettingZoo's wrappers pass reads on, and keep writes to themselves."""
        if name.endswith("_wrapper_attr") or name == "_max_episode_steps":
            return self
        layers = self.inner_layers
        return next((x for x in layers if name in vars(x) or hasattr(type(x), name)), layers[-1])

    def _shared_space(self, role: str) -> Any:
        (first, space), *others = ((x, getattr(self.inner, f"{role}_space")(x)) for x in self._rows)
        for name, other in others:
            if other != space:
                pad = "pad_observations_v0" if role == "observation" else "pad_action_space_v0"
                raise ValueError(
                    f"players share one policy, but {first!r} has the {role} space {space} and "
                    f"{name!r} has {other}: wrap the env in SuperSuit's {pad}"
                )
        return space

    def _show(self, table: Array, observations: Any, infos: Any, cut_short: list[Any]) -> Array:
        """Writes what those who act next see, and what those who were cut short saw last."""
        first_mask = self.observation_space.first_mask
        state = {STATE: self.inner.state()} if self._adds_state else None
        for name in (*self._acting, *cut_short):
            if name not in self._rows or name not in observations:
                lack = "no observation" if name in self._rows else "no place in possible_agents"
                raise ValueError(f"{name!r} plays in {self.name}, but has {lack}")
            row, seen = table[self._rows[name]], observations[name]
            mask = seen.get(masks.KEY) if isinstance(seen, Mapping) else None
            mask = infos.get(name, {}).get(masks.KEY) if mask is None else mask
            if state:
                seen = {**(seen if self._is_dict else {"observation": seen}), **state}
            row[OBSERVATION:first_mask] = self._observed.stored(seen, ()).ravel()
            row[ACTS_NEXT] = name not in cut_short
            if mask is not None and row[ACTS_NEXT]:
                row[HAS_MASK], row[first_mask:] = 1, masks.as_bools(mask, self._acted, ())
        return table


def _means(infos: list[Numbers]) -> Numbers:
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: float(np.mean([x[name] for x in infos if name in x])) for name in names}
