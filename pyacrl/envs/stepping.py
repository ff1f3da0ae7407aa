"""Steps any vector env with a policy's actions, and gives the outcome as a buffer stores it."""

import copy
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from pyacrl.arrays import BOOL, FLOAT32, HOST, Array, Host, is_tensor, to_numpy, torch_dtype
from pyacrl.envs import NativeVectorEnv, masks
from pyacrl.envs.hosted import workers as processes
from pyacrl.envs.opening import LocalEnvs, Vector, autoreset_mode, env_name, is_pool
from pyacrl.spaces import action_layout, observation_layout, observation_parts, to_env_actions

_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = (float, int, np.float32)


class _CopiesFinal(gymnasium.Wrapper[Any, Any, Any, Any]):
    """In same-step mode, Gymnasium keeps a final observation that the reset may then overwrite."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        kept = copy.deepcopy(observation) if truncated else observation
        return kept, reward, terminated, truncated, info


class Stepper:
    """`reset` and `step` leave their results in attributes, which last until the next call.

    `is_masked` says whether to read masks. With None, the envs must give none.
    """

    observations: Array = None
    masks: Array | None = None
    rewards: Array
    terminated: Array
    truncated: Array
    final: Array | None = None  # where truncated episodes stopped; None if there surely are none
    fillers: Array | None = None  # envs whose step only reset them; None if there are none
    device: Any = None  # of an env that deals in tensors

    def __init__(
        self, envs: Vector, is_masked: bool | None, place: Host = HOST, reward_dtype: Any = FLOAT32
    ) -> None:
        self.envs, self._place, self._is_masked = envs, place, is_masked
        self._reward_dtype, self._batch = reward_dtype, (envs.num_envs,)
        self._observed = observation_layout(envs.single_observation_space)
        self._acted = action_layout(envs.single_action_space)
        self._action_space: Any = envs.single_action_space
        self.mode = autoreset_mode(envs)
        self._ended: Array | None = None
        self._mask_method: masks.MaskMethod | None = None
        self._bounds: list[Array] = []
        self._copiers: list[_CopiesFinal] = []
        self.stays_on_device = False  # the host never looks at what such an env returns
        base: Any = envs.unwrapped
        settings = base.config if is_pool(envs) else vars(base) if hasattr(base, "ale") else {}
        if settings.get("batch_size", 0) not in (0, envs.num_envs):
            raise ValueError(f"{env_name(envs)} must step all its envs at once: omit batch_size")
        if settings.get("max_num_players", 1) > 1:
            raise ValueError(f"{env_name(envs)} has several players, and an agent plays one")

    def reset(self, seed: int | None) -> bool:
        """Returns whether the envs give masks."""
        try:
            return self._reset(seed)
        except BaseException as error:
            self._fail(error)

    def step(self, actions: Array) -> None:
        try:
            self._step(actions)
        except BaseException as error:
            self._fail(error)

    def _reset(self, seed: int | None) -> bool:
        # EnvPool is seeded when it is made.
        result = self.envs.reset() if is_pool(self.envs) else self.envs.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError("reset() must return (observations, info)")
        observations, info = result
        first = observation_parts(self.envs.single_observation_space)[0].find(observations)
        self.device = first.device if is_tensor(first) else None
        is_on_gpu = self._place.is_gpu and str(self.device) == self._place.name
        self.stays_on_device = is_on_gpu and self.mode is AutoresetMode.SAME_STEP
        self.observations, self._ended = self._stored(observations), None
        self._mask_method = masks.vector_method(self.envs)
        if isinstance(base := self.envs.unwrapped, SyncVectorEnv):
            is_same_step = self.mode is AutoresetMode.SAME_STEP
            self._copiers = [_CopiesFinal(env) for env in base.envs if is_same_step]
        self._read_masks(info)
        return self._mask_method is not None or masks.KEY in info

    def _step(self, actions: Array) -> None:
        observations, rewards, terminated, truncated, info = self._send(self._for_env(actions))
        place, batch = self._place if self.stays_on_device else HOST, self._batch
        self.rewards = place.convert(rewards, self._reward_dtype, batch, "rewards").reshape(-1)
        self.terminated = place.convert(terminated, BOOL, batch, "terminated").reshape(-1)
        self.truncated = place.convert(truncated, BOOL, batch, "truncated").reshape(-1)
        self.observations = self._stored(observations)
        if self.stays_on_device:
            self.final = self._stored(info["final_obs"]) if "final_obs" in info else None
            return self._read_masks(info)

        ended = self.terminated | self.truncated
        any_ended = np.count_nonzero(ended) > 0
        self.final = self._final(info) if any_ended and self.truncated.any() else None
        if self.mode is AutoresetMode.NEXT_STEP:
            self.fillers, self._ended = self._ended, ended if any_ended else None
        elif self.mode is AutoresetMode.DISABLED and any_ended:
            observations, fresh = self.envs.reset(options={"reset_mask": ended.copy()})
            self.observations = self._stored(observations)
            if self._is_masked and not self._mask_method:
                rows = zip(ended, self._masks_in(fresh), self._masks_in(info, ended), strict=True)
                info = {masks.KEY: np.array([new if end else old for end, new, old in rows])}
        self._read_masks(info)

    def _send(self, actions: Array) -> Any:
        if not self._copiers:
            return self.envs.step(actions)
        base: Any = self.envs.unwrapped
        own, base.envs = base.envs, self._copiers
        try:
            return self.envs.step(actions)
        finally:
            base.envs = own

    def _stored(self, observations: Any) -> Array:
        return self._observed.stored(observations, self._batch, self._place)

    def _final(self, info: dict[str, Any]) -> Array:
        if self.mode is not AutoresetMode.SAME_STEP:  # a copy, since the env may reuse its array
            return self.observations.clone() if self._place.is_gpu else self.observations.copy()
        if "final_obs" not in info:
            raise ValueError("an episode was truncated, but info has no 'final_obs'")
        given = info["final_obs"]
        if not (isinstance(given, list) or getattr(given, "dtype", None) == np.object_):
            return self._stored(given)
        final = to_numpy(self.observations).copy()
        for env in np.flatnonzero(self.truncated):
            final[env] = self._observed.stored(given[env], ())
        return self._place.cast(final, self._observed.dtype, "final_obs")

    def _for_env(self, actions: Array) -> Array:
        space = self._action_space
        if self.device is None:
            return to_env_actions(to_numpy(actions), space)
        import torch

        if not self._bounds:
            is_box = isinstance(space, spaces.Box)
            bounds = (space.low, space.high) if is_box else (getattr(space, "start", 0),)
            dtype = torch_dtype(self._acted.dtype)
            self._bounds = [torch.tensor(each, dtype=dtype, device=self.device) for each in bounds]
        actions = torch.as_tensor(actions, dtype=self._bounds[0].dtype, device=self.device)
        actions = actions.reshape(*self._batch, *space.shape)
        if self._acted.choices:
            return (actions + self._bounds[0]).to(torch_dtype(space.dtype))
        nearest = actions if space.dtype.kind == "f" else actions.round()
        return nearest.clamp(*self._bounds).to(torch_dtype(space.dtype))

    def _masks_in(self, info: dict[str, Any], excused: Array | None = None) -> Array:
        """`excused` envs have ended, so they need give none."""
        if masks.KEY not in info and excused is not None and excused.all():
            return np.ones((*self._batch, self._acted.choices), bool)
        if masks.KEY not in info:
            raise ValueError(_NO_MASK)
        place = self._place if self.stays_on_device else HOST
        return masks.as_bools(info[masks.KEY], self._acted, self._batch, place)

    def _read_masks(self, info: dict[str, Any]) -> None:
        if not self._is_masked:
            if self._is_masked is None and (self._mask_method or masks.KEY in info):
                raise ValueError(_UNEXPECTED_MASK)
            return
        given = {masks.KEY: self._mask_method()} if self._mask_method else info
        self.masks = self._masks_in(given, self._ended)
        if not self.stays_on_device:
            if self._ended is not None:  # their next action is ignored
                self.masks = self.masks | self._ended[:, None]
            if (stuck := masks.allow_nothing(self.masks, self._acted)).any():
                raise ValueError(f"the action mask of env {stuck.argmax()} allows no action")

    def _fail(self, error: BaseException) -> NoReturn:
        base, better = self.envs.unwrapped, None
        if isinstance(base, AsyncVectorEnv) and not base.closed:
            better = processes.stop_workers(base, error)
        (better or error).add_note(f"while stepping {self._culprit()}")
        if better:
            raise better from error
        raise error

    def _culprit(self) -> str:
        return env_name(self.envs)


_NO_MASK = (
    "the agent uses action masks, and the env gave none: "
    f"it needs info[{masks.KEY!r}] at each reset and step, or a method action_masks()"
)
_UNEXPECTED_MASK = (
    "the env gave an action mask, but none at the training env's first reset: "
    "give one at each reset and step, or set action_masks=False"
)


class LocalStepper(Stepper):
    """Steps each env itself: a vector env's own work costs half as much as a MuJoCo step."""

    def __init__(self, envs: LocalEnvs, *arguments: Any) -> None:
        super().__init__(envs, *arguments)
        layout, count = self._observed, envs.num_envs
        self._members = [(i, env, masks.single_method(env)) for i, env in enumerate(envs.envs)]
        self.observations, self._finals = np.zeros((2, count, *layout.shape), layout.dtype)
        self.rewards = np.zeros(count, self._reward_dtype)
        self.terminated, self.truncated = np.zeros((2, count), bool)
        self.masks = np.zeros((count, self._acted.choices), bool) if self._is_masked else None
        self._plain = None if layout.parts else (layout.shape, layout.dtype)
        self._index = 0

    def _reset(self, seed: int | None) -> bool:
        gives_masks = False
        for i, env, method in self._members:
            self._index = i
            observation, info = env.reset(seed=None if seed is None else seed + i)
            self._observe(i, observation)
            gives_masks |= method is not None or masks.KEY in info
            self._mask(i, method, info)
        return gives_masks

    def _step(self, actions: Array) -> None:
        actions = actions if type(actions) is np.ndarray else to_numpy(actions)
        actions = to_env_actions(actions, self._action_space)
        self.final = None
        for i, env, method in self._members:
            self._index = i
            observation, reward, terminated, truncated, info = env.step(actions[i])
            if not (isinstance(reward, _NUMBERS) and abs(float(reward)) < _LARGEST):
                reward = HOST.convert(reward, self._reward_dtype, (), "the reward").item()
            self.rewards[i] = reward
            self.terminated[i], self.truncated[i] = bool(terminated), bool(truncated)
            if truncated:
                self._finals[i], self.final = self._observed.stored(observation, ()), self._finals
            if terminated or truncated:
                observation, info = env.reset()
            self._observe(i, observation)
            if self._is_masked or masks.KEY in info:
                self._mask(i, method, info)

    def _observe(self, i: int, observation: Any) -> None:
        is_array = type(observation) is np.ndarray
        if not (is_array and (observation.shape, observation.dtype) == self._plain):
            observation = self._observed.stored(observation, ())
        self.observations[i] = observation

    def _mask(self, i: int, method: masks.MaskMethod | None, info: dict[str, Any]) -> None:
        if self.masks is None:
            if self._is_masked is None and (method or masks.KEY in info):
                raise ValueError(_UNEXPECTED_MASK)
            return
        if (mask := method() if method else info.get(masks.KEY)) is None:
            raise ValueError(_NO_MASK)
        self.masks[i] = mask = masks.as_bools(mask, self._acted, ())
        if masks.allow_nothing(mask, self._acted):
            raise ValueError(f"the action mask of env {i} allows no action")

    def _culprit(self) -> str:
        return f"env {self._index} of {env_name(self.envs)}"


def stepper_for(
    envs: Vector, is_masked: bool | None, place: Host = HOST, reward_dtype: Any = FLOAT32
) -> Stepper:
    if type(envs) is LocalEnvs:
        return LocalStepper(envs, is_masked, HOST, reward_dtype)
    return Stepper(envs, is_masked, place, reward_dtype)


def probe(envs: Vector, seed: int) -> tuple[bool, str]:
    """Whether the envs give action masks, and their device. Only a reset shows that of most."""
    if type(envs) is NativeVectorEnv:
        return envs.has_action_masks, envs.place.name
    stepper = stepper_for(envs, False)
    return stepper.reset(seed), str(stepper.device or "cpu")
