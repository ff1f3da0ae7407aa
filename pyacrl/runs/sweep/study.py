"""A sweep's trials in Optuna's storage, which any number of processes and machines may share.

Optuna's state FAIL is kept for a trial that was cut off, which counts for nothing and is tried
again. One that raises an error is PRUNED, so that the sampler learns to keep away from it.
"""

import secrets
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pyacrl import extras
from pyacrl.runs.sweep.plan import Plan
from pyacrl.runs.sweep.ranges import parse_ranges, with_floors

optuna = extras.require("optuna", "sweep")
State = optuna.trial.TrialState
Outcome = list[float] | Exception | Literal["pruned", "cut off"]  # a list has each seed's score

_TRIALS_BEFORE_PRUNING, _STAGES_BEFORE_PRUNING = 5, 3
_RETRIES = 5  # of opening a database


class Result(NamedTuple):
    number: int
    state: str  # complete, pruned or failed
    score: float | None
    seconds: float  # that the sweep had run for when it ended
    settings: dict[str, Any]
    error: str


class Study:
    def __init__(self, plan: Plan, storage: str) -> None:
        """Joins the study if it is there, which must then ask the same question."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._plan, self._ranges = plan, parse_ranges(plan.ranges, plan.job.settings)
        median = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _STAGES_BEFORE_PRUNING)
        pruner = median if plan.pruning else optuna.pruners.NopPruner()
        which = {"storage": _open(storage), "study_name": plan.study, "pruner": pruner}
        try:
            self._study, is_new = optuna.create_study(**which, direction="maximize"), True
        except optuna.exceptions.DuplicatedStudyError:
            self._study, is_new = optuna.load_study(**which), False
        asked = plan.question()
        if not self._trials() and "question" not in self._study.user_attrs:
            self._study.set_user_attr("question", asked)
        if is_new:  # the first trial is of the starting settings
            own = vars(plan.job.settings)
            self._study.enqueue_trial({k: each.nearest(own[k]) for k, each in self._ranges.items()})
        if (known := self._study.user_attrs.get("question", {})) != asked:
            name = next(k for k in asked | known if asked.get(k) != known.get(k))
            raise ValueError(
                f"the study {plan.study!r} has {name} {known.get(name)}, not {asked.get(name)}: "
                "give the same options, or another --study"
            )

    def recover(self) -> None:
        """Queues again the trials that a kill of this folder's processes left running."""
        for trial in self._trials(State.RUNNING):
            if trial.user_attrs.get("owner") == self._plan.owner:
                self._put_back(trial)

    def ask(self) -> tuple[Any, dict[str, Any]] | None:
        """A trial and its settings, or None if the budget of trials is taken."""
        if self._counted() >= (budget := self._plan.trials or np.inf):
            return None
        trial = self._study.ask()
        trial.set_user_attr("owner", self._plan.owner)
        if self._counted(trial.number) > budget:  # another process took the last one meanwhile
            self._study.tell(trial, state=State.FAIL)
            return None
        # By number, so that no two processes draw alike and a resumed sweep repeats no draw.
        seeds = np.random.SeedSequence([self._plan.trial_seeds.start, trial.number])
        self._study.sampler = optuna.samplers.TPESampler(seed=int(seeds.generate_state(1)[0]))
        drawn = {name: each.draw(trial, name) for name, each in self._ranges.items()}
        settings = with_floors(self._plan.job.settings, drawn)
        trial.set_user_attr("settings", settings)
        return trial, settings

    def tell(self, trial: Any, started: float, outcome: Outcome) -> None:
        trial.set_user_attr("period", [started, time.time()])
        if isinstance(outcome, list):
            trial.set_user_attr("scores", outcome)
            self._study.tell(trial, float(np.mean(outcome)))
        elif outcome == "cut off":
            self._put_back(trial)
        else:
            if isinstance(outcome, Exception):
                trial.set_user_attr("error", f"{type(outcome).__name__}: {outcome}")
            self._study.tell(trial, state=State.PRUNED)

    def results(self) -> list[Result]:
        """In the order in which they ended."""
        ended = self._trials(State.COMPLETE, State.PRUNED)  # first, since others go on meanwhile
        clock, results = self._clock(), []
        for trial in ended:
            notes, is_complete = trial.user_attrs, trial.state == State.COMPLETE
            state = "complete" if is_complete else "failed" if "error" in notes else "pruned"
            score, error = trial.value if is_complete else None, notes.get("error", "")
            results.append(
                Result(trial.number, state, score, clock[trial.number], notes["settings"], error)
            )
        return sorted(results, key=lambda result: result.seconds)

    def seconds_spent(self) -> float:
        return max(self._clock().values(), default=0.0)

    def running(self) -> int:
        return len(self._trials(State.RUNNING))

    def _clock(self) -> dict[int, float]:
        """For each trial's end, the time until then in which any trial was under way."""
        periods = {
            t.number: t.user_attrs["period"] for t in self._trials() if "period" in t.user_attrs
        }
        clock, origin, latest = {}, 0.0, 0.0
        for number, (start, end) in sorted(periods.items(), key=lambda item: item[1]):
            origin += max(start - latest, 0)
            clock[number], latest = end - origin, max(latest, end)
        return clock

    def _counted(self, last: float = np.inf) -> int:
        trials = self._trials(State.RUNNING, State.COMPLETE, State.PRUNED)
        return sum(trial.number <= last for trial in trials)

    def _put_back(self, trial: Any) -> None:
        self._study.enqueue_trial(trial.params)
        self._study.tell(trial.number, state=State.FAIL)

    def _trials(self, *states: Any) -> list[Any]:
        return list(self._study.get_trials(deepcopy=False, states=states or None))


def _open(storage: str) -> Any:
    """A database's URL, or the path of a journal file."""
    if "://" not in storage:
        _require_journal(Path(storage))
        return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    import sqlalchemy  # Optuna's own dependency

    is_sqlite = storage.startswith("sqlite")
    engine = {"connect_args": {"timeout": 60}} if is_sqlite else {}
    try:
        for _ in range(_RETRIES):
            try:
                database = optuna.storages.RDBStorage(storage, engine)
                break
            except (sqlalchemy.exc.SQLAlchemyError, AssertionError, RuntimeError):
                # Another may be making the tables. After equal waits, the two would meet again.
                time.sleep(secrets.randbelow(800) / 1000)
        else:
            database = optuna.storages.RDBStorage(storage, engine)
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise OSError(f"--storage cannot be opened: {getattr(error, 'orig', error)}") from None
    if is_sqlite:  # it locks no rows, so two processes could take the same queued trial
        sqlalchemy.event.listen(database.engine, "begin", _lock_at_once)
    return database


def _lock_at_once(connection: Any) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def _require_journal(path: Path) -> None:
    """Optuna would append to any file."""
    if path.exists():
        with path.open("rb") as file:
            if not b'{"op_code"'.startswith(file.read(10)):
                raise ValueError(
                    f"{path} is not an Optuna journal; a database is named by its URL, "
                    f"such as sqlite:///{path}"
                )
