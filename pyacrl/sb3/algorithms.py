"""Subclasses of SB3's PPO and A2C that collect and train through the fused engine."""

import math
import weakref
from typing import Any, ClassVar, Self

import stable_baselines3 as sb3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import explained_variance

from pyacrl.sb3.dispatch import Dispatcher
from pyacrl.sb3.learner import Learner
from pyacrl.sb3.placement import Placed
from pyacrl.sb3.rollout import Rollout
from pyacrl.sb3.stock import inspect_class, is_stock
from pyacrl.sb3.update import update
from pyacrl.training.fusion import FusedUpdate

# Kept outside the models, since all that a model holds goes into its zip.
_DISPATCHERS: weakref.WeakKeyDictionary[Any, Dispatcher] = weakref.WeakKeyDictionary()


class _Fused(OnPolicyAlgorithm):
    _stock: ClassVar[type[OnPolicyAlgorithm]]

    @property
    def fallbacks(self) -> dict[str, str]:
        """Which of "env", "rollout" and "update" did not run natively when last used, and why."""
        return dict(self._dispatcher.fallbacks)

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        """Takes the arguments of SB3's own `learn`."""
        dispatcher = self._dispatcher
        inspect_class.cache_clear()
        # A user's own train() or dump_logs() may look at the envs between two rollouts.
        dispatcher.spans_rollouts = type(self).__module__.startswith("pyacrl.") and is_stock(
            self, [type(self)]
        )
        try:
            return super().learn(*args, **kwargs)
        finally:
            dispatcher.spans_rollouts = False
            dispatcher.return_state()

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        return self._collect(env, callback, rollout_buffer, n_rollout_steps)

    def _collect(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, *use_masking: bool
    ) -> bool:
        dispatcher, stock = self._dispatcher, super().collect_rollouts
        network = None
        if n_rollout_steps != rollout_buffer.buffer_size:
            dispatcher.note(self, "rollout", "n_steps is not the size of the rollout buffer")
        elif self._stands_in_for(stock, "collect_rollouts", "rollout"):
            network = dispatcher.network(self, rollout_buffer)
        reads_masks = any(use_masking)
        is_misused = reads_masks and not env.has_attr("action_masks")  # stock code will say so
        if (
            network is None
            or self._last_obs is None
            or is_misused
            or network.storage.is_masked != bool(use_masking)
        ):
            dispatcher.return_state()
            return stock(env, callback, rollout_buffer, n_rollout_steps, *use_masking)
        try:
            return Rollout(self, dispatcher, env, callback, rollout_buffer).collect(
                network, reads_masks
            )
        finally:
            if not dispatcher.spans_rollouts:
                dispatcher.return_state()

    def train(self) -> None:
        stock = super().train
        is_known = self._stands_in_for(stock, "train", "update")
        if not is_known or (learner := self._dispatcher.learner(self)) is None:
            if not is_known:
                self._dispatcher.return_state()
            return stock()
        self._update_learning_rate(self.policy.optimizer)
        self._train(learner)
        if not self.policy.training:
            self.policy.set_training_mode(True)
        buffer, record = self.rollout_buffer, self.logger.record
        fit = explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        record("train/explained_variance", fit)
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.detach().exp().mean().item())

    def _train(self, learner: Learner) -> None:
        raise NotImplementedError

    @property
    def _dispatcher(self) -> Dispatcher:
        return _DISPATCHERS.get(self) or _DISPATCHERS.setdefault(self, Dispatcher())

    def _stands_in_for(self, inherited: Any, name: str, part: str) -> bool:
        """False if the method that ours replaces is a mix-in's or has been patched."""
        is_known = getattr(inherited, "__func__", None) is getattr(self._stock, name)
        if is_known and name not in inspect_class(self._stock)[1]:
            return True
        self._dispatcher.note(self, part, f"{name}() is replaced")
        return False


class FusedPPO(_Fused):
    def _train(self, learner: Learner) -> None:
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
        outcome = update(self, learner, settings, clip_range)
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

    def _train(self, learner: Learner) -> None:
        storage = learner.storage
        settings = FusedUpdate(
            epochs=1,
            batch_size=storage.n_steps * storage.num_envs,
            normalize_advantage=bool(self.normalize_advantage),
            ent_coef=self.ent_coef,
            vf_coef=self.vf_coef,
        )
        terms = update(self, learner, settings, math.inf).overall
        self._n_updates += 1
        self.logger.record("train/entropy_loss", -terms.entropy)
        self.logger.record("train/policy_loss", terms.policy_loss)
        self.logger.record("train/value_loss", terms.value_loss)
