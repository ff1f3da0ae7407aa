"""Variants of the example envs."""

from typing import Any

import gymnasium
from gymnasium import spaces
from inventory import PRODUCTS, Inventory

from examples import pixel_catch


class PricedInventory(Inventory):
    """Each week also sets prices, so an action mixes choices and numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.action_space = spaces.Dict(
            order=self.action_space, price=spaces.Box(-1, 1, (PRODUCTS,))
        )

    def action_masks(self) -> Any:
        return {"order": super().action_masks()}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = super().step(action["order"])
        return observation, reward + 0.1 * float(action["price"][0]), terminated, truncated, info


class MaskedTaxi(gymnasium.Wrapper):
    """With its mask where sb3-contrib looks for one."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Taxi-v4"))

    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s)


class Catch(pixel_catch.Catch):
    """Stable-Baselines3 takes no Discrete space that starts elsewhere than at 0."""

    action_space = spaces.Discrete(3)

    def step(self, action: int) -> Any:
        return super().step(action - 1)


def wrapped_pendulum() -> Any:
    return gymnasium.Wrapper(gymnasium.make("Pendulum-v1"))
