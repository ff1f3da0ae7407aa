"""Chooses, for one SB3 model, which of its work is done natively, and says why when it is not."""

import logging
from typing import Any

import torch
from stable_baselines3.common import vec_env

from pyacrl import machine
from pyacrl.sb3.learner import PolicyLearner
from pyacrl.sb3.network import PolicyNetwork
from pyacrl.sb3.policies import require_plain_buffer, require_plain_weights
from pyacrl.sb3.prediction import Predictor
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
        self.engines: dict[str, str] = {}
        self.predictor = Predictor()
        self.stand_in: StandIn | None = None
        self.spans_rollouts = False  # the stand-in keeps the envs' state from one to the next
        self._said: set[tuple[str, str]] = set()
        self._learner: PolicyLearner | None = None
        self._layout: tuple[Any, ...] = ()

    def bind(self, model: Any, buffer: Any) -> PolicyLearner:
        """For the model as it is now. Raises Unfusable if only SB3's own code can run that."""
        require_plain_buffer(buffer)
        sizes = buffer.buffer_size, buffer.n_envs, thread_count(), is_stock(model.env, [VecEnv])
        layout = model.policy, type(buffer), sizes
        if self._learner is None or layout != self._layout or self._learner.network.has_changed():
            self._learner, self._layout = None, layout
            require_plain_weights(model.policy)
            try:
                self._learner = PolicyLearner(PolicyNetwork(model, *sizes))
            except (TypeError, ValueError) as error:
                raise Unfusable(str(error)) from None
        return self._learner

    def learner(self, model: Any, buffer: Any, part: str) -> PolicyLearner | None:
        """`bind`, noting how it will run that part."""
        old = self._learner if part == "update" else None
        if old and old.optimizer.has_lost_state(model.policy.optimizer):
            self._learner = None
        try:
            learner = self.bind(model, buffer)
        except Unfusable as obstacle:
            self.note(model, part, str(obstacle), "sb3")
            return None
        if part == "update":
            self.note(model, part, learner.take_optimizer())
        else:
            self.note(model, part, None if learner.network.core else learner.unfused_because)
        return learner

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

    def note(self, model: Any, part: str, reason: str | None, engine: str = "torch") -> None:
        """Records that a part runs natively, or else why not and on which engine."""
        if part != "env":
            self.engines[part] = "fused" if reason is None else engine
        if reason is None:
            self.fallbacks.pop(part, None)
            return
        self.fallbacks[part] = reason
        if (engine, reason) in self._said:
            return
        self._said.add((engine, reason))
        if engine == "sb3":
            work = "collects and trains" if part == "rollout" else "trains"
            logger.warning(f"pyacrl: Stable-Baselines3's own code {work}: {reason}")
        else:  # an env or a network of the user's own is nothing to warn of
            how = "the env is stepped in Python" if part == "env" else "torch runs the network"
            logger.info(message := f"pyacrl: {how}: {reason}")
            if model.verbose >= 1:
                print(message)


def thread_count() -> int:
    """SB3's users limit a run with torch.set_num_threads."""
    return min(torch.get_num_threads(), machine.thread_count(None))
