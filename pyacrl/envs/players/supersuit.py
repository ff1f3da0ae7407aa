"""SuperSuit's vector envs, in which each player is an env. They follow an older Gymnasium."""

from typing import Any

from gymnasium.vector import AutoresetMode

from pyacrl.envs import masks
from pyacrl.envs.hosted.tensors import View

Infos = list[dict[str, Any]]


def is_supersuit(envs: object) -> bool:
    return type(envs).__module__.startswith("supersuit.")


class SuperSuitView(View):
    def __init__(self, envs: Any) -> None:
        self.inner, self.num_envs = envs, envs.num_envs
        self.single_observation_space = envs.observation_space
        self.single_action_space = envs.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.inner.reset(seed=seed)
        return observations, _masks(infos)

    def step(self, actions: Any) -> Any:
        *outcome, infos = self.inner.step(actions)
        finals = [each.get("terminal_observation") for each in infos]
        return *outcome, {"final_obs": finals, "final_info": infos, **_masks(infos)}

    def close_extras(self, **_: Any) -> None:
        self.inner.close()


def _masks(infos: Infos) -> dict[str, Any]:
    found = [each.get(masks.KEY) for each in infos]
    return {masks.KEY: found} if any(each is not None for each in found) else {}
