"""A `learn` call that scores on the way, shows its progress, or keeps a folder."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyacrl import checks, extras
from pyacrl.checkpoint.location import LATEST
from pyacrl.envs.opening import EnvLike
from pyacrl.files import PathLike
from pyacrl.records import display, stopping
from pyacrl.records.folder import CONFIG, require_resumable, require_unused, seed_runs
from pyacrl.training.keeping import Keeper, Origin
from pyacrl.training.loop import Loop, step_count
from pyacrl.training.metrics import Metrics, Progress
from pyacrl.training.saving import Checkpoint
from pyacrl.training.scoring import Scorer

_EPISODES = 100
_LOOK_PERIOD = 0.1  # seconds between two updates of the bar and the files


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The keywords of `learn`."""

    out: PathLike | None = None
    resume: bool = False
    eval_every: int | None = None
    eval_env: EnvLike | None = None
    eval_episodes: int | None = None
    log_every: int | None = None
    tensorboard: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name, least in (("eval_every", 1), ("eval_episodes", 0), ("log_every", 1)):
            if (value := getattr(self, name)) is not None:
                value = int(value) if isinstance(value, float) and value.is_integer() else value
                object.__setattr__(self, name, checks.integer(name, value, least, 2**63))
        for name in ("resume", "tensorboard"):
            object.__setattr__(self, name, checks.flag(name, getattr(self, name)))
        for name in ("resume", "log_every", "tensorboard"):
            if getattr(self, name) and self.out is None:
                raise ValueError(f"{name} needs a run folder: pass out=")
        if self.eval_episodes == 0 and (self.eval_every or self.eval_env is not None):
            raise ValueError("eval_every and eval_env have no effect with eval_episodes=0")
        if self.tensorboard:
            extras.require("tensorboard", "tensorboard")

    @property
    def episodes(self) -> int:
        if self.eval_episodes is not None:
            return self.eval_episodes
        return _EPISODES if self.eval_every or self.eval_env is not None else 0

    @property
    def is_shown(self) -> bool:
        is_main = threading.current_thread() is threading.main_thread()  # bars do not mix
        shown = self.out is not None and is_main if self.progress is None else self.progress
        return checks.flag("progress", shown)


class Run:
    """`agent` is an `Agent`, which lends it the parts that it keeps to itself."""

    def __init__(self, agent: Any, options: RunOptions, progress: Progress, origin: Origin) -> None:
        self._agent, self._options, self._ranks = agent, options, agent.ranks
        self._progress, self._origin, self._is_new = progress, origin, False
        self._folder: Path | None = None  # rank 0's
        self._scorer: Scorer | None = None
        self._keeper: Keeper | None = None
        if options.episodes:
            parts = agent.evaluate, options.eval_env, options.episodes, progress, agent.ranks
            self._scorer = Scorer(*parts)

    def find_place(self, steps: int | None, load: Callable[[Checkpoint], None]) -> int | None:
        """Has the agent `load` any run that it is to go on with. Returns the steps left to take."""
        options, origin, progress, ranks = self._options, self._origin, self._progress, self._ranks
        steps = None if steps is None else step_count(steps)
        reached = progress.steps
        if options.out is not None:
            with ranks.together("find a run's folder"):
                self._agent.trainer.share_settings()  # so that they all resume alike
                own = None if ranks.rank else _state_of(Path(options.out), origin, options.resume)
                found: Any = ranks.collect("sharing a run's folder", own)[0]
            self._folder, self._is_new, must_load = found
            if self._is_new:
                progress.given, progress.score = {}, None
            elif options.resume:
                reached -= origin.steps_ahead
            if must_load:
                load(Checkpoint(found[0], ranks.size > 1))
        origin.steps_ahead = 0
        if steps is None:
            return None
        config, left = self._agent.config, reached + steps - progress.steps
        rollout = config.n_steps * config.num_envs
        origin.steps_ahead = max(-left, 0) // rollout * rollout
        return max(left, 0)

    def go(self, loop: Loop, train: Callable[[Loop], None]) -> None:
        """Up to the goal or a stop. However it ends, a folder gets the agent."""
        agent, options, scorer, ranks = self._agent, self._options, self._scorer, self._ranks
        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(stopping.listening()) if self._folder else stopping.Stop()
            with ranks.together("start a run"):
                ranks.require_same({"eval_every": options.eval_every})
                if scorer and ranks.rank == 0:
                    scorer.require_env(agent.trainer, options.eval_every is not None)
                if self._folder and ranks.rank == 0:
                    self._keeper = Keeper(
                        agent, self._origin, self._folder.absolute(), self._as_config()
                    )
                    stack.enter_context(self._keeper.opened(self._is_new, self._start()))
            with contextlib.ExitStack() as shown:
                show: Callable[[Metrics], None] = lambda _: None  # noqa: E731
                if options.is_shown and ranks.rank == 0:
                    show = shown.enter_context(display.showing(agent.num_timesteps, loop.goal))
                self._add_callbacks(loop, show, stop)
                self._train(loop, train, stop)
                if agent.metrics is not None:
                    show(agent.metrics)
            if not stop.asked and ranks.rank == 0:
                self._finish(stop)

    def _add_callbacks(
        self, loop: Loop, show: Callable[[Metrics], None], stop: stopping.Stop
    ) -> None:
        """The user's see the score, and the folder gets what they log."""
        scorer, keeper, period = self._scorer, self._keeper, self._options.eval_every
        next_look = 0.0

        def is_due(metrics: Metrics) -> bool:  # an iteration can take as little as 30 microseconds
            has_news = keeper is not None and keeper.has_news(metrics)
            return has_news or bool(stop.asked) or time.monotonic() >= next_look

        def watch(metrics: Metrics) -> bool:
            nonlocal next_look
            if keeper and keeper.has_news(metrics):
                keeper.keep(metrics)
            if (now := time.monotonic()) >= next_look or metrics.evaluation is not None:
                next_look = now + _LOOK_PERIOD
                show(metrics)
                if keeper:
                    keeper.flush()
            return not stop.asked

        if not loop.callbacks:
            loop.is_due = is_due
        if keeper:
            keeper.begin(loop.goal, scorer.test if scorer and period else None)
        if scorer and period:
            best = [keeper.keep_if_best] if keeper else []
            loop.callbacks[:0] = [scorer.watch(loop, period), *best]
        loop.callbacks.append(watch)

    def _train(self, loop: Loop, train: Callable[[Loop], None], stop: stopping.Stop) -> None:
        try:
            with stop.interruptible():
                train(loop)
                heard = max(self._ranks.collect("comparing signals", stop.asked))
                stop.asked = stop.asked or heard
        except RuntimeError:
            if not stop.asked:  # a scheduler's signal also ends the envs' processes
                raise
        finally:
            if self._keeper:
                self._keeper.save()

    def _finish(self, stop: stopping.Stop) -> None:
        scorer, keeper, metrics = self._scorer, self._keeper, self._agent.metrics
        if keeper and metrics:
            keeper.finish(metrics)
        if scorer is None:
            return
        result = metrics.evaluation if metrics and scorer.has_scored else None
        if result is None:
            with stop.interruptible():
                result = scorer.play()
            if result is None:
                return
            if self._options.eval_every:
                scorer.note(result)
                if keeper and metrics:
                    keeper.finish(metrics, has_new_score=True)
            elif metrics:
                metrics.evaluation = result
        if keeper:
            keeper.write_score(result)

    def _as_config(self) -> dict[str, Any]:
        """As `pyacrl train --config` reads them. An env that is code has no id, so its is empty."""
        options, env = self._options, self._agent.env_source
        return {
            "env": env if isinstance(env, str) else "",
            "algo": self._agent.name,
            "preset": False,  # every setting is listed
            "eval_episodes": options.episodes,
            "eval_every": options.eval_every,
            "eval_env": options.eval_env if isinstance(options.eval_env, str | None) else "",
            "seeds": 1,
            "log_every": options.log_every,
            "tensorboard": options.tensorboard,
        }

    def _start(self) -> dict[str, Any]:
        agent = self._agent
        used = {"device": str(agent.device), "engine": agent.engine}
        return used | {"env": agent.trainer.batch.name, "code": agent.own_code()}


def _state_of(folder: Path, origin: Origin, resumes: bool) -> tuple[Path, bool, bool]:
    """The folder, whether its run is new, and whether the agent must first load that."""
    is_own = origin.is_latest_of(folder)
    if not ((folder / CONFIG).exists() and (is_own or resumes)):
        require_unused(folder, "pass resume=True")
        return folder, True, False
    require_resumable(folder)
    if seed_runs(folder):
        raise FileExistsError(f"{folder} holds several seeds: name the folder of one")
    return folder, False, not is_own and (folder / LATEST).exists()
