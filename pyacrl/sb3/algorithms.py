"""Subclasses of SB3's PPO and A2C that collect and train through our network and learner."""

import math
import weakref
from typing import Any, ClassVar, Self

import stable_baselines3 as sb3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import explained_variance

from pyacrl.sb3.copies import quick_copies
from pyacrl.sb3.dispatch import Dispatcher
from pyacrl.sb3.learner import PolicyLearner
from pyacrl.sb3.placement import Placed
from pyacrl.sb3.rollout import Rollout
from pyacrl.sb3.stock import inspect_class, is_stock
from pyacrl.training.fusion import FusedUpdate

# Kept outside the models, since all that a model holds goes into its zip.
_DISPATCHERS: weakref.WeakKeyDictionary[Any, Dispatcher] = weakref.WeakKeyDictionary()


class _Fused(OnPolicyAlgorithm):
    _stock: ClassVar[type[OnPolicyAlgorithm]]

    @property
    def fallbacks(self) -> dict[str, str]:
        """Which of "env", "rollout" and "update" did not run natively when last used, and why."""
        return dict(self._dispatcher.fallbacks)

    @property
    def engines(self) -> dict[str, str]:
        """What last ran "rollout" and "update": "fused", "torch" in our loop, or "sb3" itself."""
        return dict(self._dispatcher.engines)

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        """Takes the arguments of SB3's own `learn`."""
        dispatcher = self._dispatcher
        inspect_class.cache_clear()
        # A user's own train() or dump_logs() may look at the envs between two rollouts.
        dispatcher.spans_rollouts = type(self).__module__.startswith("pyacrl.") and is_stock(
            self, [type(self)]
        )
        try:
            with quick_copies(getattr(self.env, "unwrapped", None)):
                return super().learn(*args, **kwargs)
        finally:
            dispatcher.spans_rollouts = False
            dispatcher.return_state()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> Any:
        return self._predict_fused(observation, state, episode_start, deterministic)

    def _predict_fused(
        self, observation: Any, state: Any, start: Any, is_greedy: bool, **masks: Any
    ) -> Any:
        stock = super().predict
        if is_greedy and self._is_stock(stock, "predict"):
            actions = self._dispatcher.predictor(self, observation, masks.get("action_masks"))
            if actions is not None:
                return actions, state
        return stock(observation, state, start, is_greedy, **masks)

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        return self._collect(env, callback, rollout_buffer, n_rollout_steps)

    def _collect(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, *use_masking: bool
    ) -> bool:
        dispatcher, stock = self._dispatcher, super().collect_rollouts
        learner, reads_masks = None, any(use_masking)
        if n_rollout_steps != rollout_buffer.buffer_size:
            dispatcher.note(self, "rollout", "n_steps is not the size of the rollout buffer", "sb3")
        else:
            learner = self._learner_for(stock, "collect_rollouts", rollout_buffer, "rollout")
        if (  # stock code says what is wrong with the last three
            learner is None
            or self._last_obs is None
            or (reads_masks and not env.has_attr("action_masks"))
            or learner.buffer.is_masked != bool(use_masking)
        ):
            dispatcher.return_state()
            return stock(env, callback, rollout_buffer, n_rollout_steps, *use_masking)
        try:
            rollout = Rollout(self, dispatcher, env, callback, rollout_buffer)
            return rollout.collect(learner.network, reads_masks)
        finally:
            if not dispatcher.spans_rollouts:
                dispatcher.return_state()

    def train(self) -> None:
        stock, buffer = super().train, self.rollout_buffer
        if (learner := self._learner_for(stock, "train", buffer, "update")) is None:
            self._dispatcher.return_state()
            return stock()
        if not (learner.is_fused and self.policy.training):
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._train(learner)
        record = self.logger.record
        fit = explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        record("train/explained_variance", fit)
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.detach().exp().mean().item())

    def _train(self, learner: PolicyLearner) -> None:
        raise NotImplementedError

    @property
    def _dispatcher(self) -> Dispatcher:
        return _DISPATCHERS.get(self) or _DISPATCHERS.setdefault(self, Dispatcher())

    def _is_stock(self, inherited: Any, name: str) -> bool:
        """False if the method that ours replaces is a mix-in's or has been patched."""
        is_known = getattr(inherited, "__func__", None) is getattr(self._stock, name)
        return is_known and name not in inspect_class(self._stock)[1]

    def _learner_for(
        self, inherited: Any, name: str, buffer: Any, part: str
    ) -> PolicyLearner | None:
        if self._is_stock(inherited, name):
            return self._dispatcher.learner(self, buffer, part)
        self._dispatcher.note(self, part, f"{name}() is replaced", "sb3")
        return None


class FusedPPO(_Fused):
    def _train(self, learner: PolicyLearner) -> None:
        model: Any = self
        progress, record = self._current_progress_remaining, self.logger.record
        clip_range = model.clip_range(progress)
        clip_range_vf = math.inf if model.clip_range_vf is None else model.clip_range_vf(progress)
        settings = FusedUpdate(
            epochs=model.n_epochs,
            batch_size=model.batch_size or self.n_steps * self.n_envs,
            kl_limit=math.inf if model.target_kl is None else 1.5 * model.target_kl,
            use_ratio=True,
            normalize_advantage=bool(model.normalize_advantage),
            clip_range_vf=clip_range_vf,
            ent_coef=self.ent_coef,
            vf_coef=self.vf_coef,
        )
        outcome = learner.train(self.rollout_buffer, settings, self.max_grad_norm, clip_range)
        self._n_updates += outcome.epochs
        overall, last = outcome.overall, outcome.last_minibatch
        if outcome.was_stopped and self.verbose >= 1:
            print(f"Early stopping in epoch {outcome.epochs - 1}: the KL is {last.approx_kl:.2f}")
        loss = last.policy_loss - self.ent_coef * last.entropy + self.vf_coef * last.value_loss
        record("train/entropy_loss", -overall.entropy)
        record("train/policy_gradient_loss", overall.policy_loss)
        record("train/value_loss", overall.value_loss)
        record("train/approx_kl", outcome.last_epoch.approx_kl)
        record("train/clip_fraction", overall.clip_fraction)
        record("train/loss", loss)
        record("train/clip_range", clip_range)
        if model.clip_range_vf is not None:
            record("train/clip_range_vf", clip_range_vf)


class PPO(FusedPPO, sb3.PPO, Placed):
    """`stable_baselines3.PPO`, with the same arguments, logs and saved files."""

    _stock = sb3.PPO


class A2C(_Fused, sb3.A2C, Placed):
    """`stable_baselines3.A2C`, with the same arguments, logs and saved files."""

    _stock = sb3.A2C

    def _train(self, learner: PolicyLearner) -> None:
        buffer = self.rollout_buffer
        settings = FusedUpdate(
            epochs=1,
            batch_size=buffer.buffer_size * buffer.n_envs,
            normalize_advantage=bool(self.normalize_advantage),
            ent_coef=self.ent_coef,
            vf_coef=self.vf_coef,
        )
        terms = learner.train(buffer, settings, self.max_grad_norm, math.inf).overall
        self._n_updates += 1
        self.logger.record("train/entropy_loss", -terms.entropy)
        self.logger.record("train/policy_loss", terms.policy_loss)
        self.logger.record("train/value_loss", terms.value_loss)
