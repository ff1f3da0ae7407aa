"""A subclass of sb3-contrib's MaskablePPO that collects and trains through the fused engine."""

from typing import Any

try:
    import sb3_contrib
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "pyacrl.sb3.MaskablePPO needs sb3-contrib: pip install sb3-contrib", name=error.name
    ) from None

from pyacrl.sb3.algorithms import FusedPPO
from pyacrl.sb3.placement import Placed


class MaskablePPO(FusedPPO, sb3_contrib.MaskablePPO, Placed):
    """`sb3_contrib.MaskablePPO`, with the same arguments, logs and saved files."""

    _stock = sb3_contrib.MaskablePPO

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> Any:
        return self._predict_fused(
            observation, state, episode_start, deterministic, action_masks=action_masks
        )

    def collect_rollouts(
        self,
        env: Any,
        callback: Any,
        rollout_buffer: Any,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        return self._collect(env, callback, rollout_buffer, n_rollout_steps, use_masking)

    def _setup_model(self) -> None:
        self._choose_device(super()._setup_model)  # sb3-contrib's would never reach Placed's
        super()._setup_model()
