"""Saving an agent, and making one that goes on from a checkpoint."""

import dataclasses
import logging
from typing import Any, Self

from torch import nn

from pyacrl.checkpoint import container
from pyacrl.envs.hosted.workers import choice
from pyacrl.envs.opening import EnvLike
from pyacrl.files import PathLike, write_atomically
from pyacrl.networks import statistics, watch
from pyacrl.training import (
    assembly,
    fusion,
    saving,
    steering,
)
from pyacrl.training.agent.base import AgentBase, ConfigType
from pyacrl.versions import versions


class CheckpointMethods(AgentBase[ConfigType]):
    def save(self, path: PathLike) -> None:
        """Writes a checkpoint: one file, from which `pyacrl.load` can go on training.

        If writing fails, any earlier file at that path is left whole. Under `torchrun`, rank 0
        writes the file and waits for no other rank.

        Args:
            path: The file. No suffix is added, and missing folders are made.
        """
        if self.ranks.rank == 0:
            with self.trainer.turn:
                data = container.encode(self.state_dict())
            write_atomically(path, data)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        policy: nn.Module | None = None,
        **changes: Any,
    ) -> Self:
        """Loads a checkpoint into this class. Use it for a subclass of your own.

        The arguments are those of `pyacrl.load`, which picks the class itself.

        Raises:
            TypeError: The checkpoint is another algorithm's.
        """
        saved = saving.Checkpoint(path, changes.setdefault("distributed", True))
        return cls.from_checkpoint(saved, env, policy=policy, **changes)

    @classmethod
    def from_checkpoint(
        cls,
        saved: saving.Checkpoint,
        env: EnvLike | None = None,
        *,
        policy: nn.Module | None = None,
        **changes: Any,
    ) -> Self:
        """Does what `load` does, with a file that has already been read."""
        if cls.name != saved.algorithm:
            raise TypeError(f"{saved.path} holds {saved.algorithm.upper()}, not {cls.__name__}")
        arguments = saved.arguments(env, policy, changes)
        if policy is not None:  # its weights are about to be replaced
            statistics.remember(policy, {})
        with choice.resting():  # many a loaded agent only acts
            agent = cls(arguments.pop("env"), **arguments)
        try:
            agent._go_on_from(saved, changes)
        except BaseException as error:
            error.add_note(f"while loading {saved.path}")
            agent.close()
            raise
        return agent

    def state_dict(self) -> dict[str, Any]:
        """Gives all that a checkpoint holds, as a tree of arrays and plain data.

        That is the settings, weights, optimiser, statistics, step count and random streams, and
        the state of native envs. For the weights alone, call `agent.policy.state_dict()`.
        """
        with self.trainer.turn:
            self.trainer.learner.refresh()  # so that the optimiser is that of these parameters
            state = {
                "versions": versions(),
                "algorithm": self.name,
                "subclass": self._subclass(),
                "replaced": fusion.replaced(self),
                "settings": dataclasses.asdict(self.config),
                **saving.describe_env(self.trainer.batch, self.env_source),
                "is_masked": self.buffer.is_masked,
                "network": self._kind_of_network(),
                **self.trainer.state_dict(),
                "normalizing_wrapper": self._wrapper,
                "progress": self._progress.state_dict(),
            }
        state["random"]["predict"] = self._predict_random.bit_generator.state
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes up the weights, optimiser, statistics and progress of a `state_dict`.

        The agent keeps its own settings and envs, whose spaces must be the saved ones.
        """
        batch, config, saved = self.trainer.batch, self.config, state["settings"]
        saving.require_fit(state, batch, self.buffer.is_masked or not config.action_masks)
        if "obs_rms" in batch.statistics() and "obs_rms" not in state["wrappers"]:
            words = "the checkpoint holds no statistics for this env's NormalizeObservation wrapper"
            self.say(f"{words}, so the policy may get unfamiliar observations", logging.WARNING)
        is_same_run = config.seed == saved["seed"]
        is_same_task = config.num_envs == saved["num_envs"] and batch.task() == saving.task_in(
            state
        )
        self.trainer.load_state_dict(state, is_same_run, is_same_task)
        if state["progress"]["steps"] < self.num_timesteps:  # its folder would lose the later ones
            self._origin.checksum = None
        self._progress.load_state_dict(state["progress"])
        if is_same_run:
            self._predict_random.bit_generator.state = state["random"]["predict"]
        self._remember_statistics()

    def own_code(self) -> list[str]:
        """Names the classes of your own in the agent, which its settings do not describe."""
        own = {"own": self.policy, "own encoder": getattr(self.policy, "encoder", None)}
        module = own.get(self._kind_of_network())
        return [x for x in (self._subclass(), module is not None and type(module).__name__) if x]

    def _subclass(self) -> str | None:
        return None if self.__module__.startswith("pyacrl.") else type(self).__name__

    def _kind_of_network(self) -> str:
        if self._default_network != watch.signature(self.policy):
            return "own"
        return "own encoder" if self._has_own_encoder else "default"

    def _resume(self, saved: saving.Checkpoint) -> None:
        """Takes up a run's checkpoint, as `load` would with the settings in which this differs."""
        if saved.algorithm != self.name:
            raise TypeError(
                f"{saved.path} holds {saved.algorithm.upper()}, not {self.name.upper()}"
            )
        before, seed = self._config, (saved.config if self._is_seed_drawn else self._config).seed
        try:
            own = dataclasses.replace(before, seed=seed)
            self._config = steering.resumed(
                own, saved.config, saved.tree["progress"].get("given", {})
            )
            seeds = assembly.Seeds.of(seed)
            self.trainer.collector.reseed(
                seeds.envs + self.ranks.rank * self.trainer.batch.num_envs
            )
            changes = steering.differences(saved.config, self._config)
            self._go_on_from(saved, {name: getattr(self._config, name) for name in changes})
        except BaseException as error:
            self._config = before
            error.add_note(f"while resuming from {saved.path}")
            raise
        self._evaluation_seed = seeds.evaluation

    def _go_on_from(self, saved: saving.Checkpoint, changes: dict[str, Any]) -> None:
        self.load_state_dict(saved.tree)
        self._origin.note(saved.path, saved.checksum)
        self._progress.restart(steering.restarted(saved.config, changes, False))
        for name in steering.differences(saved.config, self.config):
            self._progress.given.pop(name, None)
