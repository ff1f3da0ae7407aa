"""What SB3's default `device="auto"` means here: the CPU, for a model that is faster there."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from pyacrl.sb3.dispatch import Dispatcher, logger, thread_count
from pyacrl.sb3.policies import plain_policies
from pyacrl.sb3.stock import stock_base
from pyacrl.training.fusion import Unfusable

_CORE_FLOPS, _CARD_FLOPS = 1e11, 1e13
_ROWS_PER_THREAD = 128  # of a minibatch, below which another thread gains little
# Seconds that stock code takes on a card however small the network is.
_VECTOR_STEP, _MINIBATCH, _ENV_STEP = 1.5e-3, 3e-3, 1e-5


class Placed(OnPolicyAlgorithm):
    """Comes after SB3's algorithm among the bases, so that the constructor stays SB3's own."""

    def __init__(self, policy: Any, env: Any, *args: Any, **settings: Any) -> None:
        if not _is_open(settings.get("device", "auto")):
            super().__init__(policy, env, *args, **settings)
            return
        # SB3 would name its device now, before there is a policy to choose one for.
        verbose = settings.pop("verbose", 0)
        if env is not None:
            env = self._wrap_env(maybe_make_env(env, verbose), verbose)
        super().__init__(policy, env, *args, **settings)
        self.verbose, self._chooses_device = verbose, True

    @classmethod
    def load(
        cls, path: Any, env: Any = None, device: Any = "auto", *args: Any, **more: Any
    ) -> Self:
        """Takes the arguments of SB3's own `load`."""
        if _is_open(device):  # read onto a card, the optimiser's step counts would stay there
            device, more["_chooses_device"] = "cpu", True
        return super().load(path, env, device, *args, **more)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        device = self.device if device == "auto" else device
        super().set_parameters(load_path_or_dict, exact_match, device)

    def _setup_model(self) -> None:
        self._choose_device(super()._setup_model)
        super()._setup_model()

    def _choose_device(self, set_up: Callable[[], None]) -> None:
        if vars(self).pop("_chooses_device", False):  # popped, as all attributes go into the zip
            reason = self._reason_for_card(set_up)
            self.device = torch.device("cuda" if reason else "cpu")
            logger.info(
                f"pyacrl: the model runs on {self.device}: {reason or 'it is native there'}"
            )
            if self.verbose >= 1:
                print(f"Using {self.device} device")

    def _reason_for_card(self, set_up: Callable[[], None]) -> str | None:
        if self.policy_class not in stock_base(self.policy_class, plain_policies()):
            return f"the policy is a {self.policy_class.__name__}"
        with torch.random.fork_rng(devices=[]):  # a trial, which must not change the real weights
            self.device = torch.device("cpu")
            set_up()
        try:
            learner = Dispatcher().bind(self, self.rollout_buffer)
        except Unfusable as obstacle:
            return str(obstacle)
        if learner.network.core is None:
            return learner.unfused_because
        samples, epochs = self.n_steps * self.n_envs, getattr(self, "n_epochs", 1)
        batch = min(getattr(self, "batch_size", None) or samples, samples)
        work = 2 * sum(p.numel() for p in self.policy.parameters()) * samples * (1 + 3 * epochs)
        on_cpu = work / _CORE_FLOPS / min(thread_count(), math.ceil(batch / _ROWS_PER_THREAD))
        on_card = work / _CARD_FLOPS + _MINIBATCH * epochs * math.ceil(samples / batch)
        on_card += _VECTOR_STEP * self.n_steps + _ENV_STEP * samples
        return "the network and its batches are large" if on_card < on_cpu else None


def _is_open(device: Any) -> bool:
    return device == "auto" and torch.cuda.is_available()
