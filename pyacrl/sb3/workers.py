"""Python envs on all cores behind Stable-Baselines3's VecEnv interface."""

import contextlib
import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from pyacrl.envs.hosted.streams import global_streams, seed_global_streams
from pyacrl.envs.hosted.workers.member import Failure, name_span
from pyacrl.envs.hosted.workers.processes import Processes, encode, send
from pyacrl.sb3.copies import quick_copies


class WorkerVecEnv(vec_env.VecEnv):
    """Each worker steps its share of the envs in a DummyVecEnv, so that all is as SB3 has it."""

    def __init__(self, makers: Sequence[Callable[[], Any]], workers: int) -> None:
        count, self._workers = len(makers), Processes()
        bounds = [count * i // workers for i in range(workers + 1)]
        self._spans = [*itertools.starmap(range, itertools.pairwise(bounds))]
        self._is_waiting = True
        seed = zlib.crc32(global_streams())  # follows a user's seeds, and draws nothing
        for span in self._spans:
            share = makers[span.start : span.stop]
            self._workers.start(name_span(span), functools.partial(_serve, share, span, seed))
        try:
            found = self._answers()
            if any(each != found[0] for each in found):
                raise ValueError("the envs do not all have the same spaces")
        except BaseException:
            self._workers.stop()
            raise
        super().__init__(count, *found[0])
        self.metadata = self.get_attr("metadata", 0)[0]

    def reset(self) -> Any:
        parts = ((self._share(self._seeds, x), self._share(self._options, x)) for x in self._spans)
        self._send([(_reset, *each) for each in parts])
        observations, reset_infos = zip(*self._answers(), strict=True)
        self.reset_infos = [*itertools.chain(*reset_infos)]
        self._reset_seeds()
        self._reset_options()
        return _joined(observations)

    def step_async(self, actions: Any) -> None:
        self._send([(_step, self._share(actions, span)) for span in self._spans], pickle.dumps)

    def step_wait(self) -> VecEnvStepReturn:
        *arrays, infos, reset_infos = zip(*self._answers(), strict=True)
        self.reset_infos = [*itertools.chain(*reset_infos)]
        observations, rewards, dones = map(_joined, arrays)
        return observations, rewards, dones, [*itertools.chain(*infos)]

    def close(self) -> None:
        try:
            if self._workers.stop.still_active() and not self._is_waiting:
                self._send([(vec_env.DummyVecEnv.close,)] * len(self._spans))
                self._answers()
        finally:
            self._workers.stop()

    def get_images(self) -> Sequence[Any]:
        self._send([(vec_env.DummyVecEnv.get_images,)] * len(self._spans))
        return [*itertools.chain(*self._answers())]

    def has_attr(self, attr_name: str) -> bool:
        """Without fetching it: a method would bring its whole env along."""
        return all(self.env_method("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask("get_attr", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask("set_attr", indices, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._ask("env_method", indices, method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return self._ask("env_is_wrapped", indices, wrapper_class)

    def _ask(self, method: str, indices: VecEnvIndices, /, *args: Any, **kwargs: Any) -> list[Any]:
        wanted = [range(self.num_envs)[i] for i in self._get_indices(indices)]
        shares = [[i - span.start for i in sorted(wanted) if i in span] for span in self._spans]
        requests = [(_call, method, args, kwargs | {"indices": each}) for each in shares]
        is_name = [*map(type, args)] == [str] and not kwargs
        self._send(requests, pickle.dumps if is_name else encode)
        answers = itertools.chain(*(each or () for each in self._answers()))
        return [*map(dict(zip(sorted(wanted), answers, strict=False)).get, wanted)]

    def _send(self, requests: list[Any], dumps: Callable[[Any], bytes] = encode) -> None:
        """Plain pickle is several times quicker, where no code of the user's can be inside."""
        messages = [*map(dumps, requests)]
        if not self._workers.stop.still_active():
            raise RuntimeError("the envs are closed, or a worker has died: make them again")
        if self._is_waiting:  # as after Ctrl-C; those answers would be taken for these
            self._workers.stop()
            raise RuntimeError("the envs were interrupted in a step: make them again")
        self._is_waiting = True
        for pipe, message in zip(self._workers.pipes, messages, strict=True):
            with contextlib.suppress(ConnectionError):  # `gather` tells how it died
                pipe.send_bytes(message)

    def _answers(self) -> list[Any]:
        try:
            answers = self._workers.gather(lambda _: None)
        except RuntimeError:
            self._workers.stop()
            raise
        self._is_waiting = False
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.error(as_it_was=True)
        return answers

    @staticmethod
    def _share(values: Any, span: range) -> Any:
        return values[span.start : span.stop]


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _joined([each[key] for each in parts]) for key in parts[0]}
    is_tuple = isinstance(parts[0], tuple)
    return tuple(map(_joined, zip(*parts, strict=True))) if is_tuple else np.concatenate(parts)


def _reset(envs: Any, seeds: list[int | None], options: list[Any]) -> Any:
    envs._seeds, envs._options = seeds, options
    return envs.reset(), envs.reset_infos


def _step(envs: Any, actions: Any) -> Any:
    return *envs.step(actions), envs.reset_infos


def _call(envs: Any, method: str, args: Any, kwargs: Any) -> Any:
    return getattr(envs, method)(*args, **kwargs)


def _encode_answer(answer: Any) -> bytes:
    try:
        return pickle.dumps(answer)
    except (pickle.PicklingError, AttributeError, TypeError):  # it holds a lambda or a local class
        return encode(answer)


def _serve(makers: Sequence[Callable[[], Any]], span: range, seed: int, pipe: Any) -> None:
    seed_global_streams(seed + span.start)  # or each fork would draw the same numbers
    try:
        envs = vec_env.DummyVecEnv([*makers])
        send(pipe, (envs.observation_space, envs.action_space))
    except Exception as error:
        send(pipe, Failure.of(error, name_span(span)))
        pipe.recv_bytes()  # its end would be taken for a death
        return
    with quick_copies(envs):
        while (request := pickle.loads(pipe.recv_bytes())) is not None:
            try:
                pipe.send_bytes(_encode_answer(request[0](envs, *request[1:])))
            except Exception as error:
                send(pipe, Failure.of(error, name_span(span)))
