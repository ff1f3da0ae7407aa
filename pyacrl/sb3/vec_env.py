"""A batch of native or compiled envs behind Stable-Baselines3's VecEnv interface."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from pyacrl import checks, machine
from pyacrl.arrays import Array
from pyacrl.envs import NativeVectorEnv
from pyacrl.envs.compiled.vector import CompiledVectorEnv
from pyacrl.envs.hosted.infos import split_info
from pyacrl.envs.making import make_native
from pyacrl.envs.native import attributes
from pyacrl.envs.native.catalog import env_type
from pyacrl.envs.native.stock import native_settings
from pyacrl.envs.opening import compile_envs, make_one
from pyacrl.envs.tables.table import Table
from pyacrl.sb3.monitors import AnyMonitor, new_monitor, record_step
from pyacrl.sb3.workers import WorkerVecEnv

Maker = Callable[[], gymnasium.Env[Any, Any]]

_TRUNCATED = "TimeLimit.truncated"
_OF_MONITOR = (
    *("episode_returns", "episode_lengths", "episode_times", "total_steps", "rewards"),
    *("get_episode_rewards", "get_episode_lengths", "get_episode_times", "get_total_steps"),
)
_FREE = ("observation_space", "action_space", "metadata", "reset", "step", "render", "close")


class VecEnv(vec_env.VecEnv):
    """In place of SB3's `make_vec_env(env_id, n_envs, seed, ...)`, with the same episodes.

    As there, each env has a Monitor; `monitor=False` leaves them out, for use under VecMonitor.
    It also takes a function that makes an env, or a list of them as SubprocVecEnv does. Those step
    in workers, and so does an id under `vectorization_mode="async"`; "jit" compiles it.
    Other keywords go to `pyacrl.make_vec`, and `num_envs` is another name for `n_envs`.
    """

    _is_built = False
    vector_env: NativeVectorEnv | CompiledVectorEnv

    def __new__(cls, env_id: Any = None, *args: Any, **settings: Any) -> Any:
        mode = settings.get("vectorization_mode", "auto")
        checks.choice("vectorization_mode", mode, ["auto", "async", "jit"])
        is_python = callable(env_id) or isinstance(env_id, list | tuple)
        if mode == "async" or (mode == "auto" and is_python):
            return _in_workers(env_id, *args, **settings)
        return super().__new__(cls)

    def __init__(
        self,
        env_id: str | Table | Maker | Sequence[Maker],
        n_envs: int = 1,
        seed: int | None = None,
        *,
        monitor: bool = True,
        monitor_dir: str | os.PathLike[str] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        vectorization_mode: str = "auto",
        **settings: Any,
    ) -> None:
        _require_monitor(monitor, monitor_dir)
        settings = {"num_envs": n_envs, **settings, **(env_kwargs or {})}
        settings["autoreset_mode"] = AutoresetMode.SAME_STEP
        source: Any = env_id
        if vectorization_mode == "jit":
            self.vector_env = envs = compile_envs(source, settings.pop("num_envs"), **settings)
        else:
            self.vector_env = envs = _native(source, settings)  # type: ignore[assignment]
        if envs.place.is_gpu:
            raise ValueError("SB3 exchanges NumPy arrays with its envs, so device must be 'cpu'")
        self.monitors: list[AnyMonitor] = []
        for env in range(envs.num_envs if monitor else 0):
            path = None if monitor_dir is None else os.path.join(monitor_dir, str(env))
            self.monitors.append(new_monitor(envs.env_id, path))
        self._actions: Array = None
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        if "render_fps" in envs.metadata:
            self.metadata["render_fps"] = envs.metadata["render_fps"]
        self.seed(seed)  # None draws from NumPy's global stream, as in make_vec_env
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name not in _FREE:
            if isinstance(self.vector_env, CompiledVectorEnv):
                if name not in vars(self) and self.has_attr(name):
                    raise AttributeError(
                        f"{name} belongs to each env: call set_attr({name!r}, value)"
                    )
            elif name == "render_mode":
                self.vector_env.render_mode = value
            elif attributes.has_meaning(self.vector_env, name):
                raise attributes.refusal(self.vector_env, name)
        super().__setattr__(name, value)

    def reset(self) -> Array:
        envs, count = self.vector_env, self.num_envs
        if all(options == self._options[0] for options in self._options):
            observations, info = envs.reset(seed=self._seeds, options=self._options[0])
            self.reset_infos = split_info(info, count)
        else:
            if not envs.get_state()["running"]:  # a partial reset needs the others to have begun
                envs.reset()
            for env, options in enumerate(self._options):
                only = {**options, "reset_mask": np.arange(count) == env}
                observations, info = envs.reset(seed=self._seeds, options=only)
                self.reset_infos[env] = split_info(info, count)[env]
        for monitor in self.monitors:
            monitor.reset()
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Array) -> None:
        self.__dict__["_actions"] = actions  # spares each step the checks of __setattr__

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.vector_env.step(self._actions)
        dones = terminated | truncated
        infos, ended = split_info(info, self.num_envs), dones.nonzero()[0].tolist()
        for each in infos:
            each[_TRUNCATED] = False
        for env in ended:
            fresh = self.reset_infos[env] = infos[env]
            del fresh[_TRUNCATED]
            infos[env] = fresh.pop("final_info")
            infos[env][_TRUNCATED] = not terminated[env]
            infos[env]["terminal_observation"] = fresh.pop("final_obs")
        if self.monitors:
            record_step(self.monitors, rewards, ended, infos)
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.vector_env.close()
        for monitor in self.monitors:
            monitor.close()

    def get_images(self) -> Sequence[Array]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"images need render_mode='rgb_array', not {self.render_mode!r}", stacklevel=2
            )
            return [None] * self.num_envs
        return list(self.vector_env.render())

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        values: Sequence[Any]
        if attr_name in _OF_MONITOR and self.monitors:
            values = [getattr(monitor, attr_name) for monitor in self.monitors]
        else:
            values = self.vector_env.call("get_wrapper_attr", attr_name)
        return [values[env] for env in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Refuses a name of the env's own whose value it would not see."""
        is_new = indices is None or not self.has_attr(attr_name)
        values = [None] * self.num_envs if is_new else self.get_attr(attr_name)
        for env in self._get_indices(indices):
            values[env] = value
        self.vector_env.set_attr(attr_name, values)
        vars(self)["render_mode"] = self.vector_env.render_mode

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if method_name == "get_wrapper_attr":
            return self.get_attr(args[0], indices)
        if method_name == "has_wrapper_attr":
            return [self.has_attr(args[0]) for _ in self._get_indices(indices)]
        if method_name == "set_wrapper_attr":
            self.set_attr(args[0], args[1], indices)
            return [True for _ in self._get_indices(indices)]
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        is_wrapped = (bool(self.monitors) and issubclass(Monitor, wrapper_class)) or (
            self.vector_env.max_episode_steps > 0 and issubclass(TimeLimit, wrapper_class)
        )
        return [is_wrapped for _ in self._get_indices(indices)]


def _require_monitor(monitor: bool, monitor_dir: object) -> None:
    if not checks.flag("monitor", monitor) and monitor_dir is not None:
        raise ValueError("monitor_dir needs monitor=True")


def _native(env_id: str | Table, settings: dict[str, Any]) -> NativeVectorEnv | CompiledVectorEnv:
    if env_type(env_id).has_counterpart:  # only those can be drawn
        settings.setdefault("render_mode", "rgb_array")
    registered = native_settings(env_id) if isinstance(env_id, str) else {}
    if registered is None:
        raise ValueError(
            f"the spec or the code of {env_id} was changed in a way that no native env can "
            "follow: use Stable-Baselines3's make_vec_env, or vectorization_mode='async'"
        )
    return make_native(env_id, **registered | settings)


def _in_workers(
    env_id: Any,
    n_envs: int | None = None,
    seed: int | None = None,
    *,
    monitor: bool = True,
    monitor_dir: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vectorization_mode: str = "async",
    threads: int | None = None,
    **keywords: Any,
) -> WorkerVecEnv:
    _require_monitor(monitor, monitor_dir)
    n_envs, keywords = keywords.pop("num_envs", n_envs), keywords | dict(env_kwargs or {})

    def make(index: int) -> gymnasium.Env[Any, Any]:
        env = make_one(env_id, **keywords)
        path = None if monitor_dir is None else os.path.join(monitor_dir, str(index))
        return Monitor(env, path) if monitor else env

    if is_listed := isinstance(env_id, list | tuple):
        if keywords or monitor_dir is not None or n_envs not in (None, len(env_id)):
            raise TypeError("a list of functions says what the envs are: pass only seed or threads")
        n_envs = len(env_id)
    count = checks.integer("n_envs", 1 if n_envs is None else n_envs)
    makers = [*env_id] if is_listed else [functools.partial(make, i) for i in range(count)]
    envs = WorkerVecEnv(makers, min(machine.thread_count(threads), count))
    if seed is not None or not is_listed:
        envs.seed(seed)
    return envs
