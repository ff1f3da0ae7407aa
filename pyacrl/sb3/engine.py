"""Chooses, for one SB3 model, which of its work is done natively, and says why when it is not."""

import logging
from typing import Any

import torch
from stable_baselines3.common import vec_env

from pyacrl import machine
from pyacrl.rollout.actors import FusedActor
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.sb3 import binding
from pyacrl.sb3.stand_in import StandIn
from pyacrl.sb3.stock import is_stock
from pyacrl.sb3.vec_env import VecEnv
from pyacrl.training.fusion import Unfusable

logger = logging.getLogger("pyacrl")

# SB3's own wrappers that see nothing of an env but what its step returns.
_BLIND = (vec_env.VecNormalize, vec_env.VecMonitor, vec_env.VecFrameStack, vec_env.VecCheckNan)


class Engine:
    """Users may change a model at any time, so each choice is checked before it is used."""

    storage: RolloutBuffer

    def __init__(self) -> None:
        self.fallbacks: dict[str, str] = {}
        self.twin: StandIn | None = None
        self.keeps_loan = False  # from one rollout to the next
        self._said: set[str] = set()
        self._actor: FusedActor | str = ""  # a binding, or why there is none
        self._learner: binding.Learner | str = ""
        self._layout: tuple[Any, ...] = ()
        self._watch: binding.PolicyWatch | None = None
        self._learner_marks: list[Any] = []

    def actor(self, model: Any, buffer: Any) -> FusedActor | None:
        actor = self._bound_actor(model, buffer)
        self.note(model, "rollout", actor)
        if isinstance(actor, str):
            return None
        actor.prepare()
        return actor

    def obstacle(self, model: Any) -> str | None:
        """Why the model's rollouts cannot be native, if they cannot."""
        actor = self._bound_actor(model, model.rollout_buffer)
        return actor if isinstance(actor, str) else None

    def is_current(self, model: Any) -> bool:
        """The policy is as it was when last bound, but for the values of its weights."""
        return self._watch is not None and self._watch.is_unchanged(model.policy)

    def learner(self, model: Any) -> binding.Learner | None:
        learner: binding.Learner | str
        if isinstance(actor := self._bound_actor(model, model.rollout_buffer), str):
            learner = actor
        else:
            if binding.learner_marks(model.policy) != self._learner_marks:
                try:
                    self._learner = binding.Learner(model.policy, self.storage)
                except Unfusable as obstacle:
                    self._learner = str(obstacle)
                self._learner_marks = binding.learner_marks(model.policy)
            learner = self._learner
        self.note(model, "update", learner)
        return None if isinstance(learner, str) else learner

    def native_envs(self, model: Any, env: Any) -> tuple[VecEnv | None, Any]:
        """The native batch that can take the next steps of `env`, and the wrapper just around it.

        If that is a stand-in, it has the envs' state until `give_back`.
        """
        wrapper = None
        while is_stock(env, _BLIND):
            wrapper, env = env, env.venv
        if is_stock(env, [VecEnv]):
            self.note(model, "env", None)
            return env, wrapper
        try:
            if self.twin is None or self.twin.original is not env:
                self.give_back()
                self.twin = StandIn(env, thread_count())
            if not self.twin.is_lent:
                self.twin.take_state()
        except Unfusable as obstacle:
            self.note_python_env(model, env, str(obstacle))
            return None, None
        self.note(model, "env", None)
        return self.twin.envs, wrapper

    def note_python_env(self, model: Any, env: Any, reason: str) -> None:
        self.note(model, "env", None if isinstance(env.unwrapped, VecEnv) else reason)

    def give_back(self) -> None:
        if self.twin is not None:
            self.twin.return_state()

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

    def _bound_actor(self, model: Any, buffer: Any) -> FusedActor | str:
        try:
            binding.require_plain_buffer(buffer)
        except Unfusable as obstacle:
            return str(obstacle)
        layout = (buffer.buffer_size, buffer.n_envs), thread_count()
        if layout != self._layout or not self.is_current(model):
            self._layout, self._learner_marks = layout, []
            self._watch = binding.PolicyWatch(model.policy)
            try:
                binding.require_plain_policy(model.policy)
                self.storage = binding.make_storage(model, *layout)
                self._actor = binding.bind_actor(model.policy, self.storage)
            except Unfusable as obstacle:
                self._actor = str(obstacle)
        return self._actor


def thread_count() -> int:
    """SB3's users limit a run with torch.set_num_threads."""
    return min(torch.get_num_threads(), machine.thread_count(None))
