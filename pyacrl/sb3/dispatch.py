"""Chooses, for one SB3 model, which of its work is done natively, and says why when it is not."""

import logging
from typing import Any

import torch
from stable_baselines3.common import vec_env

from pyacrl import machine
from pyacrl.networks.watch import ModuleWatch
from pyacrl.sb3.learner import Learner, learner_marks
from pyacrl.sb3.network import PolicyNetwork, require_plain_buffer
from pyacrl.sb3.stand_in import StandIn
from pyacrl.sb3.stock import is_stock
from pyacrl.sb3.vec_env import VecEnv
from pyacrl.training.fusion import Unfusable

logger = logging.getLogger("pyacrl")

# SB3's own wrappers that see nothing of an env but what its step returns.
_BLIND = (vec_env.VecNormalize, vec_env.VecMonitor, vec_env.VecFrameStack, vec_env.VecCheckNan)


class Dispatcher:
    """Users may change a model at any time, so each choice is checked before it is used."""

    def __init__(self) -> None:
        self.fallbacks: dict[str, str] = {}
        self.stand_in: StandIn | None = None
        self.spans_rollouts = False  # the stand-in keeps the envs' state from one to the next
        self._said: set[str] = set()
        self._network: PolicyNetwork | str = ""  # or why there is none
        self._learner: Learner | str = ""
        self._layout: tuple[Any, ...] = ()
        self._watch: ModuleWatch | None = None
        self._marks: tuple[Any, ...] = ()
        self._learner_marks: list[Any] = []

    def network(self, model: Any, buffer: Any) -> PolicyNetwork | None:
        """The native network, ready to act, or None."""
        network = self._bound_network(model, buffer)
        self.note(model, "rollout", network)
        if isinstance(network, str):
            return None
        network.refresh()
        return network

    def obstacle(self, model: Any) -> str | None:
        """Why the model's rollouts cannot be native, if they cannot."""
        network = self._bound_network(model, model.rollout_buffer)
        return network if isinstance(network, str) else None

    def is_current(self, model: Any) -> bool:
        """The policy is as it was when last bound, but for the values of its weights."""
        return bool(
            self._marks == _marks(model.policy) and self._watch and not self._watch.has_changed()
        )

    def learner(self, model: Any) -> Learner | None:
        learner: Learner | str
        if isinstance(network := self._bound_network(model, model.rollout_buffer), str):
            learner = network
        else:
            if learner_marks(model.policy) != self._learner_marks:
                try:
                    self._learner = Learner(network)
                except Unfusable as obstacle:
                    self._learner = str(obstacle)
                self._learner_marks = learner_marks(model.policy)
            learner = self._learner
        self.note(model, "update", learner)
        return None if isinstance(learner, str) else learner

    def native_envs(self, model: Any, env: Any) -> tuple[VecEnv | None, Any]:
        """The native batch that can take the next steps of `env`, and the wrapper just around it.

        If that is a stand-in, it has the envs' state until `return_state`.
        """
        wrapper = None
        while is_stock(env, _BLIND):
            wrapper, env = env, env.venv
        if is_stock(env, [VecEnv]):
            self.note(model, "env", None)
            return env, wrapper
        try:
            if self.stand_in is None or self.stand_in.original is not env:
                self.return_state()
                self.stand_in = StandIn(env, thread_count())
            if not self.stand_in.has_state:
                self.stand_in.take_state()
        except Unfusable as obstacle:
            self.note_python_env(model, env, str(obstacle))
            return None, None
        self.note(model, "env", None)
        return self.stand_in.envs, wrapper

    def note_python_env(self, model: Any, env: Any, reason: str) -> None:
        self.note(model, "env", None if isinstance(env.unwrapped, VecEnv) else reason)

    def return_state(self) -> None:
        if self.stand_in is not None:
            self.stand_in.return_state()

    def note(self, model: Any, part: str, choice: object) -> None:
        """Records how a part runs: a string is the reason why it is not native."""
        if not isinstance(choice, str):
            self.fallbacks.pop(part, None)
            return
        self.fallbacks[part] = choice
        if choice in self._said:
            return
        self._said.add(choice)
        if part == "env":  # an env of the user's own is nothing to warn of
            message = f"pyacrl: the env is stepped in Python: {choice}"
            logger.info(message)
            if model.verbose >= 1:
                print(message)
        else:
            work = "collects and trains" if part == "rollout" else "trains"
            logger.warning(f"pyacrl: Stable-Baselines3's own code {work}: {choice}")

    def _bound_network(self, model: Any, buffer: Any) -> PolicyNetwork | str:
        try:
            require_plain_buffer(buffer)
        except Unfusable as obstacle:
            return str(obstacle)
        settings = thread_count(), is_stock(model.env, [VecEnv])
        layout = buffer.buffer_size, buffer.n_envs, type(buffer), *settings
        if layout != self._layout or not self.is_current(model):
            self._layout, self._learner_marks = layout, []
            self._watch, self._marks = ModuleWatch(model.policy), _marks(model.policy)
            try:
                self._network = PolicyNetwork(model, buffer, *settings)
            except Unfusable as obstacle:
                self._network = str(obstacle)
        return self._network


def _marks(policy: Any) -> tuple[Any, ...]:
    return policy, vars(policy).get("action_dist"), torch.is_autocast_enabled("cpu")


def thread_count() -> int:
    """SB3's users limit a run with torch.set_num_threads."""
    return min(torch.get_num_threads(), machine.thread_count(None))
