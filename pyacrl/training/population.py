"""Many agents that train at once, each as it would alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, overload

import torch

from pyacrl import checks, machine
from pyacrl.files import PathLike
from pyacrl.records import stopping
from pyacrl.records.folder import CONFIG
from pyacrl.training import torch_modes
from pyacrl.training.agent import Agent
from pyacrl.training.metrics import Metrics
from pyacrl.training.run import RunOptions
from pyacrl.training.side_by_side import SideBySide
from pyacrl.training.trainer import Trainer

Member = Agent[Any]
MemberCallback = Callable[[Member, Metrics], object]
MemberCallbacks = MemberCallback | Sequence[MemberCallback] | None
Training = Callable[[Member, list[Callable[[Metrics], object]]], object]

_RUN_OPTIONS = [each.name for each in dataclasses.fields(RunOptions) if each.name != "progress"]


class Population(Sequence[Member]):
    """Several agents that train at once, each ending exactly as it would have alone.

    It is a sequence of the agents. Those that train wholly in native code take a core each. The
    others train in turn on the calling thread, since they share Python's lock and its global
    random generators.

    Args:
        agents: They may differ in seed, settings, algorithm or env, but no two may share envs or
            trainable weights.
        at_once: The most agents that train at a time. By default, one for each core.
    """

    def __init__(self, agents: Iterable[Member], *, at_once: int | None = None) -> None:
        self._agents = tuple(agents)
        self._at_once = None if at_once is None else checks.integer("at_once", at_once)
        if not self._agents:
            raise ValueError("a population needs at least one agent")
        for agent in self._agents:
            if not isinstance(agent, Agent):
                raise TypeError(f"a population holds agents, not {agent!r}")
            if agent.ranks.size > 1:
                raise ValueError("under torchrun, a population's agents need distributed=False")
        self._require_apart()
        self._names = _folder_names(self._agents)  # now, since `configure` may set them apart

    @overload
    def __getitem__(self, index: int) -> Member: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Member]: ...
    def __getitem__(self, index: int | slice) -> Member | Sequence[Member]:
        return self._agents[index]

    def __len__(self) -> int:
        return len(self._agents)

    def learn(
        self,
        steps: int | None = None,
        callback: MemberCallbacks = None,
        *,
        out: PathLike | None = None,
        **options: Any,
    ) -> Self:
        """Trains every agent. One that fails holds up no other, and its error is raised at the end.

        Args:
            steps: More env steps for each agent. By default, each goes to its own `total_steps`.
            callback: A function of the agent and its metrics, or a list of them. It runs on the
                calling thread while that agent waits. False stops that agent alone.
            out: A folder for the agents' run folders. They are named `seed-N` if only the seeds
                differ, and otherwise `agent-I`.
            **options: The other keywords of `Agent.learn`, apart from `progress`.

        Returns:
            The population itself.
        """
        checks.known_names("keyword", options, _RUN_OPTIONS)
        folders = {} if out is None else self._folders_in(Path(out))
        with stopping.listening() if folders else contextlib.nullcontext(stopping.Stop()) as stop:

            def training(agent: Member, callbacks: list[Any]) -> None:
                if not stop.asked:
                    agent.learn(steps, callbacks, out=folders.get(agent), progress=False, **options)

            # Scoring on another env takes over Python's global generators meanwhile.
            at_once = self._at_once if options.get("eval_env") is None else 1
            self._train(training, callback, at_once)
        return self

    def train(self, training: Training, callback: MemberCallbacks = None) -> Self:
        """Trains every agent by a function of yours, in place of a plain call of its `learn`.

        Args:
            training: It is called as `training(agent, callbacks)` for each agent, and must pass
                that list of callbacks on to `agent.learn`.
            callback: As for `learn`.

        Returns:
            The population itself.
        """
        self._train(training, callback, self._at_once)
        return self

    def close(self) -> None:
        """Closes every agent."""
        with contextlib.ExitStack() as closing:
            for agent in self:
                closing.callback(agent.close)

    def _train(self, training: Training, callback: MemberCallbacks, at_once: int | None) -> None:
        """An agent that fails holds up no other. The first one's error is raised at the end."""
        given = callback if isinstance(callback, list | tuple) else [callback]
        callbacks: list[Any] = [each for each in given if each is not None]
        if not all(map(callable, callbacks)):
            raise TypeError(f"callback must be a function of agent and metrics, not {callback!r}")
        self._require_apart()
        errors: dict[int, Exception] = {}
        crew = SideBySide(machine.thread_count(None), at_once)

        def ask(function: MemberCallback, agent: Member, metrics: Metrics) -> object:
            return crew.on_caller(functools.partial(function, agent, metrics))

        def train_one(index: int, *own: Callable[[Metrics], object]) -> None:
            watchers = [functools.partial(ask, each, self[index]) for each in callbacks]
            try:
                training(self[index], [*watchers, *own])
            except Exception as error:
                errors[index] = error

        native = [i for i, agent in enumerate(self) if _is_all_native(agent)]
        native = native if min(len(native), crew.width) > 1 else []
        with contextlib.ExitStack() as undo:
            # These are the whole process's, so threads that each set and restored them would race.
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(torch_modes.acting(torch.device("cpu"), "float32"))
            crew.run([functools.partial(train_one, i, lambda _: crew.goes_on()) for i in native])
        for index in sorted({*range(len(self))} - {*native}):
            train_one(index)
        if errors:
            raise self._first_of(errors)

    def _folders_in(self, out: Path) -> dict[Member, Path]:
        runs = {path.parent.name for path in (*out.glob(f"*/{CONFIG}"), *out.glob(CONFIG))}
        if others := sorted(runs - {*self._names}):  # as when seeds are drawn anew at each start
            raise FileExistsError(
                f"{out} holds the run {others[0]}, which is none of this population's "
                f"({', '.join(self._names[:3])}, ...): choose another folder, or the same seeds"
            )
        return {agent: out / name for agent, name in zip(self, self._names, strict=True)}

    def _require_apart(self) -> None:
        owners: dict[tuple[str, int], int] = {}
        for index, agent in enumerate(self):
            for part in _parts(agent):
                if (owner := owners.setdefault(part, index)) != index:
                    raise ValueError(
                        f"agents {owner} and {index} share their {part[0]}, so neither would "
                        "train as it does alone: give each its own"
                    )

    def _first_of(self, errors: dict[int, Exception]) -> Exception:
        first, *others = sorted(errors)
        error = errors[first]
        if len(self) > 1:
            error.add_note(f"in agent {first} of the population (seed {self[first].config.seed})")
        if others:
            error.add_note(f"(also failed: {', '.join(f'agent {i}' for i in others)})")
        return error


def _is_all_native(agent: Member) -> bool:
    """CUDA graphs are captured under process-wide modes, so agents on a card take turns too."""
    trainer = agent.trainer
    is_plain = type(trainer) is Trainer and agent.descends_actor and agent.device.type == "cpu"
    return is_plain and agent.engine == "fused" and trainer.collector.is_native


def _parts(agent: Member) -> Iterator[tuple[str, int]]:
    """What training changes. Frozen weights may well be shared."""
    yield from (("envs", each) for each in agent.trainer.batch.identity)
    yield from (("weights", id(each)) for each in agent.policy.parameters() if each.requires_grad)


def _folder_names(agents: Sequence[Member]) -> list[str]:
    def job(agent: Member) -> object:
        return type(agent), agent.trainer.batch.name, dataclasses.replace(agent.config, seed=0)

    by_seed = [f"seed-{agent.config.seed}" for agent in agents]
    if len({*by_seed}) == len(agents) and all(job(each) == job(agents[0]) for each in agents):
        return by_seed
    return [f"agent-{index}" for index in range(len(agents))]
