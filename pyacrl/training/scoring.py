"""Scores a policy on the way, as a callback."""

import contextlib
from collections.abc import Callable

from pyacrl.envs.opening import EnvLike, open_batch
from pyacrl.training.copies import own_global_streams
from pyacrl.training.evaluation import Evaluation, require_same_spaces
from pyacrl.training.loop import Loop
from pyacrl.training.metrics import Metrics, Progress
from pyacrl.training.ranks import Ranks
from pyacrl.training.trainer import Trainer

_NEEDS_ENV = "so scoring it on the way would disturb training: give eval_env an env of its own"


class Scorer:
    """Rank 0 plays, always the same episodes, and every rank's callbacks see the result."""

    def __init__(
        self,
        evaluate: Callable[[int, EnvLike | None], Evaluation],
        env: EnvLike | None,
        episodes: int,
        progress: Progress,
        ranks: Ranks,
    ) -> None:
        self._evaluate, self._env, self._episodes = evaluate, env, episodes
        self._progress, self._ranks = progress, ranks
        self.has_scored = False
        name = getattr(env, "__qualname__", type(env).__name__)
        name = "the training env" if env is None else env if isinstance(env, str) else name
        self.test = f"{episodes} episodes of {name}"  # scores compare only where this is the same

    def require_env(self, trainer: Trainer, is_on_the_way: bool) -> None:
        """Better now than after hours of training."""
        own = trainer.batch
        if self._env is None:
            if is_on_the_way and own.make_copy is None:
                raise ValueError(f"{own.name} cannot be copied, {_NEEDS_ENV}")
            return
        with contextlib.ExitStack() as undo:
            undo.enter_context(own_global_streams(0, trainer.learner.network.device))
            undo.enter_context(own.guarding_files())
            batch = open_batch(
                self._env, "auto", 1, 0, 1, critic_only=trainer.learner.network.critic_only
            )
            if not batch.identity & own.identity:
                undo.callback(batch.close)
            elif is_on_the_way:
                raise ValueError(f"eval_env is the very env that is trained on, {_NEEDS_ENV}")
            require_same_spaces(batch, own)
            batch.require_wrappers_for(own.statistics())

    def watch(self, loop: Loop, period: int) -> Callable[[Metrics], None]:
        """A callback that scores after every `period` steps, and at the goal."""

        def plan(steps: int) -> None:
            loop.next_rest = (steps // period + 1) * period

        def score_if_due(metrics: Metrics) -> None:
            if metrics.steps >= loop.next_rest or metrics.steps >= loop.goal:
                plan(metrics.steps)
                own = None if self._ranks.rank else self.play()
                self.note(self._ranks.collect("sharing a score", own)[0])

        plan(self._progress.steps)
        return score_if_due

    def play(self) -> Evaluation:
        return self._evaluate(self._episodes, self._env)

    def note(self, result: Evaluation | None) -> None:
        progress, self.has_scored = self._progress, True
        assert result is not None
        progress.score = {"steps": progress.steps, "mean": result.mean, "test": self.test}
        if progress.metrics is not None:
            progress.metrics.evaluation = result
