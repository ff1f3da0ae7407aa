"""The agent that users call. This file trains it; the others in the folder do the rest."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch

from pyacrl.envs.opening import EnvLike
from pyacrl.files import PathLike
from pyacrl.training import assembly, steering, torch_modes
from pyacrl.training.agent.acting import ActingMethods
from pyacrl.training.agent.algorithm import AlgorithmMethods
from pyacrl.training.agent.base import ConfigType
from pyacrl.training.agent.checkpoints import CheckpointMethods
from pyacrl.training.loop import Callbacks, Loop
from pyacrl.training.run import Run, RunOptions


class Agent(ActingMethods[ConfigType], CheckpointMethods[ConfigType], AlgorithmMethods[ConfigType]):
    """The base class of every algorithm: envs, a network, and the means to train and use it.

    Make one of its subclasses, such as `pyacrl.PPO`. To write an algorithm of your own, subclass
    the nearest of those and override `loss` or `update`.
    """

    def learn(
        self,
        steps: int | None = None,
        callback: Callbacks = None,
        *,
        out: PathLike | None = None,
        resume: bool = False,
        eval_every: int | None = None,
        eval_env: EnvLike | None = None,
        eval_episodes: int | None = None,
        log_every: int | None = None,
        tensorboard: bool = False,
        progress: bool | None = None,
    ) -> Self:
        """Trains the agent. A later call goes on where this one ended.

        Args:
            steps: How many more env steps to take, over all envs, rounded up to whole rollouts.
                By default, training goes on up to the `total_steps` setting.
            callback: A function, or a list of them, that gets the `Metrics` of every iteration.
                One that returns False stops the run.
            out: A folder in which to keep the run's settings, metrics and checkpoints.
            resume: If `out` already holds a run, go on with it. `steps` then includes the steps
                that the run has already taken.
            eval_every: Env steps between two scores. With `out`, the agent that scores highest is
                kept as the best checkpoint.
            eval_env: The env to score on. By default, copies of the training env.
            eval_episodes: Episodes in each score, 100 by default. This or `eval_env` without
                `eval_every` asks for one score, after training.
            log_every: Env steps between rows of `metrics.csv`. By default a run gets 100 to 1,000.
            tensorboard: Write the metrics for TensorBoard too.
            progress: Show a progress bar. By default there is one if `out` is given.

        Returns:
            The agent itself, so that calls can be chained.
        """
        if self._learning.locked():
            raise RuntimeError("this agent is already learning")
        named = resume, eval_every, eval_env, eval_episodes, log_every, tensorboard, progress
        if out is None and all(each is None or each is False for each in named):
            self._origin.steps_ahead = 0
            self._train(self._new_loop(steps, callback))
            return self
        run = Run(self, RunOptions(out, *named), self._progress, self._origin)
        left = run.find_place(steps, self._resume)
        run.go(self._new_loop(left, callback), self._train)
        return self

    def log(self, name: str, value: Any) -> None:
        """Reports a number of your own, from a `loss` or a callback.

        Args:
            name: Its mean over the iteration appears as `metrics.logged[name]`.
            value: A number. An array or a tensor counts as its mean.
        """
        add: Callable[[str, Any], None] = self.trainer.current.learner.logbook.add
        (torch.compiler.disable(add) if torch.compiler.is_compiling() else add)(name, value)

    def configure(self, **changes: Any) -> Self:
        """Changes settings from the next update on. Call it between `learn` calls or in a callback.

        Args:
            **changes: The new settings, such as `learning_rate=1e-5`. If a setting has a
                schedule, that starts again from the new value.

        Returns:
            The agent itself.

        Raises:
            ValueError: A setting cannot change in mid-run, as `num_envs` cannot. Nothing has
                been changed then.
        """
        with self.trainer.turn:
            old, progress = self._config, self._progress
            new = steering.changed(old, changes)
            if new.samples_per_step() != old.samples_per_step() or new.is_adaptive:
                assembly.require_minibatches(new, self.trainer.learner, self.ranks)
            if self._loop is not None:
                self._loop.follow(new)
            for name in steering.differences(old, new):
                progress.given.setdefault(name, getattr(old, name))
            progress.restart(steering.restarted(old, changes, not self._origin.steps_ahead))
            self._config = new
            self.trainer.new_settings |= {k: getattr(new, k) for k in changes.keys() - {"verbose"}}
            self.trainer.learner.refresh()
        return self

    def _new_loop(self, steps: int | None, callback: Callbacks) -> Loop:
        if self.trainer.batch.is_closed:
            raise RuntimeError("the agent's envs are closed")
        return Loop(self.config, self._progress, steps, callback, self.trainer.learner.logbook)

    def _train(self, loop: Loop) -> None:
        if not self._learning.acquire(blocking=False):
            raise RuntimeError("this agent is already learning")
        try:
            with contextlib.ExitStack() as undo:
                with self.trainer.turn:
                    self.trainer.learner.refresh()
                    torch_modes.learn(
                        undo, self.device, self.config.precision, self._torch_threads()
                    )
                    self._loop = loop
                loop.start_clock()
                self.trainer.run(loop)
        finally:
            self._loop = None
            self._learning.release()
            self._remember_statistics()
