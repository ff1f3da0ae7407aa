"""A collector and a learner, in turn."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyacrl import native
from pyacrl.arrays import Array, library_of, to_tensor
from pyacrl.config import Config, EpisodicConfig
from pyacrl.envs.batch import EnvBatch
from pyacrl.rollout.collector import Collector
from pyacrl.rollout.episodes import EpisodeCollector
from pyacrl.training import logbook, steering
from pyacrl.training.learner import Learner
from pyacrl.training.loop import Loop
from pyacrl.training.metrics import Iteration
from pyacrl.training.ranks import Group, Ranks
from pyacrl.training.turn import Turn

# The report's sums over a rollout. Its other entries come from steps that ranks take together.
_ROLLOUT_SUMS = (
    *("episodes", "episode_return", "episode_length", "samples"),
    *("returns", "squared_returns", "advantages", "squared_advantages"),
)
_NO_TURN = contextlib.nullcontext()


class Trainer:
    def __init__(
        self, config: Config, batch: EnvBatch, learner: Learner, seed: int, ranks: Ranks
    ) -> None:
        self.batch, self.learner, self._config, self._ranks = batch, learner, config, ranks
        self.turn = Turn()  # whoever holds it sees the weights, and any native envs, at rest
        parts = batch, learner.network, learner.buffer, seed, self.turn
        self.collector = (
            EpisodeCollector(*parts, longest_episode=config.longest_episode)
            if isinstance(config, EpisodicConfig)
            else Collector(*parts)
        )
        self.is_abandoned = False  # it was stuck in an env, and may change nothing if it wakes
        # What the user has changed on this rank since the ranks last met.
        self.new_settings: dict[str, Any] = {}
        self.has_new_statistics = False
        self._fields = native.cpu().REPORT
        self._of_ranks: list[dict[str, Any]] | None = None  # each rank's collector, to be saved
        if isinstance(ranks, Group):
            learner.buffer.normalizer.gather = _gathering(ranks, learner.buffer.check)
            learner.copy_first_rank()

    @property
    def current(self) -> "Trainer":
        """The one that the calling thread works for."""
        return self

    def run(self, loop: Loop) -> None:
        ranks, progress, learner, collector = (
            self._ranks,
            loop.progress,
            self.learner,
            self.collector,
        )
        loop.is_speaker = ranks.rank == 0
        with ranks.together("learn"), contextlib.ExitStack() as undo:
            self.share_settings()
            ranks.require_same({"the step count": progress.steps, "the last step": loop.goal})
            # Rank 0 may save in a callback, and cannot then ask the others for their envs.
            is_watched = ranks.collect("comparing callbacks", bool(loop.callbacks))[0]
            undo.callback(collector.pause)
            with self.turn:
                learner.copy_first_rank()
                collector.resume()
            goes_on = True
            while goes_on and progress.steps < loop.goal:
                self._of_ranks = None
                self.iterate(progress.steps, loop.count)
                if is_watched:
                    self._note_ranks()
                goes_on = self._announce(loop)
            self._note_ranks()

    def iterate(self, steps_done: int, count: Callable[[Iteration], None]) -> None:
        """One rollout and one update. Other threads get their turn while hosted envs step."""
        batch, collector, learner = self.batch, self.collector, self.learner
        if learner.is_behind:  # one of A3C's workers
            learner.refresh()
        is_one_call = collector.is_native and collector.has_fixed_size and learner.is_one_call
        steps, measured = learner.buffer.n_steps * batch.num_envs, dict[str, float]()
        try:
            with self.turn if collector.is_native else _NO_TURN:
                collector.begin()
                if not is_one_call:
                    learner.take_snapshot()
                    steps = collector.collect(learner.graphs)
                with self.turn:
                    if self.is_abandoned:
                        return
                    set_rate = learner.steer(steps_done)
                    if is_one_call:
                        learner.iterate(batch.core, batch.observations, batch.finals)
                    else:
                        measured = learner.learn()
                    report, infos, logged = self._report(set_rate is None)
                    rate = report["learning_rate"] if set_rate is None else set_rate
                    # A player who is absent takes no step.
                    steps = (
                        int(report["samples"]) if batch.players > 1 else steps * self._ranks.size
                    )
                    count(Iteration(steps, rate, set_rate is None, report, measured, infos, logged))
        except Exception as error:
            error.add_note(f"while training on {batch.name}")
            raise

    def share_settings(self) -> None:
        """What any rank has configured holds for all."""
        if self._ranks.size > 1 and (changes := steering.agreed(self._ranks, self.new_settings)):
            self.learner.algorithm.configure(**changes)
        self.new_settings, self.has_new_statistics = {}, False

    def state_dict(self) -> dict[str, Any]:
        learner, own = self.learner, self.collector.state_dict()
        return {
            "policy": learner.network.state_dict(),
            "frozen": [
                k for k, v in learner.network.policy.named_parameters() if not v.requires_grad
            ],
            "optimizer": learner.state_dict(),
            "statistics": learner.buffer.normalizer.state_dict(),
            "frozen_statistics": dict(learner.buffer.normalizer.frozen),
            "wrappers": self.batch.statistics(),
            "random": {"keys": own["keys"]},
            "episodes": own["episodes"] if self._ranks.size == 1 else None,
            "ranks": self._of_ranks,
        }

    def load_state_dict(self, state: dict[str, Any], is_same_run: bool, is_same_task: bool) -> None:
        """Noise goes on in the same run, and episodes too on the same envs and as many ranks."""
        learner, ranks, steps = self.learner, self._ranks, state["progress"]["steps"]
        learner.network.load_state_dict(state["policy"])
        for name in state.get("frozen", ()) if state["network"] != "own" else ():
            learner.network.policy.get_parameter(name).requires_grad_(False)
        learner.refresh()
        learner.load_state_dict(state["optimizer"])
        learner.buffer.normalizer.load_state_dict(state["statistics"])
        learner.buffer.normalizer.frozen.update(state.get("frozen_statistics", {}))
        keys = {name: key ^ ranks.rank for name, key in state["random"]["keys"].items()}
        own = {"keys": keys, "episodes": state["episodes"] if ranks.size == 1 else None}
        if len(state.get("ranks") or ()) == ranks.size:
            own = dict(state["ranks"][ranks.rank])
        if not (is_same_run and is_same_task and self.batch.core is not None):
            own["episodes"] = None
        if is_same_run:
            self.collector.load_state_dict(own)
        if own["episodes"] is None and steps:  # the run's own seed would replay its first episodes
            self._reseed(np.random.default_rng([self._config.seed or 0, steps]))
        self._load_statistics(state["wrappers"])
        self._note_ranks()

    def close(self) -> None:
        self.batch.close()

    def _report(self, with_rate: bool) -> tuple[dict[str, float], logbook.Sums, logbook.Sums]:
        """On a GPU, this is where the host waits."""
        names, numbers = self._fields, self.learner.buffer.report
        if with_rate:  # in the same copy
            rate = self.learner.optimizer.current_rate
            names, numbers = (
                (*names, "learning_rate"),
                library_of(rate).concatenate([numbers, rate]),
            )
        report = dict(zip(names, numbers.tolist(), strict=True))
        if report["fault"] != math.inf:
            self.learner.buffer.check()
        self.collector.end()
        infos, logged = self.collector.ended_infos(), self.learner.logbook.take_all()
        if isinstance(ranks := self._ranks, Group):
            own = bool(infos or logged), *(report[name] for name in _ROLLOUT_SUMS)
            has_more, *sums = map(sum, zip(*ranks.meet("adding up episodes", *own), strict=True))
            report |= zip(_ROLLOUT_SUMS, sums, strict=True)
            if has_more:
                table = ranks.collect("adding up infos", (infos, logged))
                infos, logged = (logbook.added(*each) for each in zip(*table, strict=True))
        return report, infos, logged

    def _reseed(self, random: np.random.Generator) -> None:
        self.collector.reseed(int(random.integers(2**30)) + self._ranks.rank * self.batch.num_envs)

    def _load_statistics(self, statistics: dict[str, Any]) -> None:
        self.batch.load_statistics(statistics)

    def _announce(self, loop: Loop) -> bool:
        """False if a callback on any rank asks to stop."""
        learner, optimizer = self.learner, self.learner.optimizer
        if calls_back := loop.calls_back():
            with self.turn:
                self.collector.pause()
        goes_on = loop.announce(calls_back)
        if calls_back and goes_on:
            with self.turn:
                learner.refresh()
                self.collector.resume()
        if not isinstance(self._ranks, Group):
            return goes_on
        is_new = learner.optimizer is not optimizer or self.has_new_statistics
        table = self._ranks.meet("ending an iteration", goes_on, is_new or bool(self.new_settings))
        if any(is_new for _, is_new in table):  # a callback changed the agent
            self.share_settings()
            learner.copy_first_rank()
        return all(verdict for verdict, _ in table)

    def _note_ranks(self) -> None:
        """Lets rank 0 save every rank's envs, until they move again, without asking the others."""
        if self._ranks.size > 1:
            self._of_ranks = self._ranks.collect("noting envs", self.collector.state_dict())


def _gathering(ranks: Group, check: Callable[[], None]) -> Callable[[Array], Array]:
    def gather(moments: Array) -> Array:
        check()  # before another rank takes anything in
        with ranks.exchange("merging moments"):
            return ranks.gather(to_tensor(moments))

    return gather
