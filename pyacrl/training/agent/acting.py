"""Using an agent's policy without training it."""

import contextlib
from typing import Any

from pyacrl.arrays import Array
from pyacrl.envs.opening import EnvLike
from pyacrl.training import (
    torch_modes,
)
from pyacrl.training.agent.base import AgentBase, ConfigType
from pyacrl.training.evaluation import Evaluation

_AS_IT_IS = contextlib.nullcontext()


class ActingMethods(AgentBase[ConfigType]):
    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_masks: Any = None,
        episode_start: Any = False,
    ) -> Array:
        """Chooses the action for one observation, or for a batch of them.

        Args:
            observation: As the env gives it. The agent applies its own normalisation.
            deterministic: True takes the likeliest action. False samples one, as in training.
            action_masks: Which actions are allowed, for an env that has masks.
            episode_start: One flag, or one for each observation. A recurrent policy remembers
                earlier calls, and forgets them where this is True.

        Returns:
            The action or the batch of actions, within the action space and ready for `env.step`.
                It is a tensor if the observation was one.
        """
        random = None if deterministic else self._predict_random
        with self.trainer.turn, self._prepared():
            return self._player.predict(observation, action_masks, episode_start, random)

    def value(self, observation: Any, *, episode_start: Any = False) -> Array:
        """Gives the critic's estimate of the discounted return from one observation or a batch.

        Args:
            observation: As for `predict`. A recurrent critic takes it to follow those that
                `predict` has seen, and does not remember it.
            episode_start: As for `predict`.

        Returns:
            The estimate or the batch of estimates, in units of the env's own reward.

        Raises:
            TypeError: The algorithm is REINFORCE, which has no critic.
        """
        if not self.config.has_critic:
            raise TypeError(f"{self.name.upper()} has no critic; VPG is the same with one")
        with self.trainer.turn, self._prepared():
            return self._player.value(observation, episode_start, self.buffer.reward_scale)

    def evaluate(
        self,
        episodes: int = 100,
        env: EnvLike | None = None,
        *,
        deterministic: bool = True,
        seed: int | None = None,
        max_steps: int | None = None,
    ) -> Evaluation:
        """Scores the policy by playing whole episodes. It learns nothing from them.

        Args:
            episodes: How many to play.
            env: The env to play on. By default, fresh copies of the training env.
            deterministic: True takes the likeliest actions. False samples them, as in training.
            seed: Episode i starts from `seed + i`. By default it follows from the agent's seed,
                so that every call plays the same episodes.
            max_steps: An episode that runs longer is an error. By default it is the largest of
                100,000, the env's time limit and ten times the mean episode in training.

        Returns:
            Each episode's return and length, with their `mean` and `std`.
        """
        seed = self._evaluation_seed if seed is None else seed
        with self.trainer.turn, self._prepared(), contextlib.ExitStack() as undo:
            torch_modes.use_threads(undo, self._torch_threads())
            is_learning = self._learning.locked()
            return self._evaluator(episodes, env, deterministic, seed, max_steps, is_learning)

    def _prepared(self) -> contextlib.AbstractContextManager[Any]:
        """For using the network, which may have been changed."""
        network = self.trainer.learner.network
        if network.has_changed():
            self.trainer.learner.refresh()
        network.prepare()
        is_fused = network.core is not None
        return _AS_IT_IS if is_fused else torch_modes.acting(network.device, self.config.precision)
