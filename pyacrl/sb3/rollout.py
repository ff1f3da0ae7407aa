"""Fills SB3's rollout buffer as `collect_rollouts` does, with the fused engine acting."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import obs_as_tensor

from pyacrl.arrays import Array
from pyacrl.envs.compiled.views import observation_reader
from pyacrl.envs.hosted.infos import Info
from pyacrl.envs.native.batch import SAME_STEP
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.sb3.buffer import fill_advantages, put_observations, store
from pyacrl.sb3.callbacks import idle_steps, is_foreseeable, skip_steps
from pyacrl.sb3.dispatch import Dispatcher
from pyacrl.sb3.monitors import record_rollout
from pyacrl.sb3.network import PolicyNetwork
from pyacrl.sb3.vec_env import VecEnv
from pyacrl.spaces import observation_layout

_SUCCESS = ("is_success",)  # the one entry of an info that SB3 logs
_FEWEST_STEPS = 3  # steps; lending an env costs about as much as two of its steps in Python


class Rollout:
    """Steps that no callback looks at run on native envs, and a rollout of them in one call."""

    def __init__(
        self, model: Any, dispatcher: Dispatcher, env: Any, callback: Any, buffer: Any
    ) -> None:
        self._model, self._dispatcher, self._env = model, dispatcher, env
        self._callback, self._buffer = callback, buffer
        self._network: PolicyNetwork | None = None
        self._locals: Info = {
            "self": model,
            "env": env,
            "callback": callback,
            "rollout_buffer": buffer,
            "n_rollout_steps": buffer.buffer_size,
        }
        space = model.action_space
        self._bounds = (space.low, space.high) if isinstance(space, spaces.Box) else None

    def collect(self, network: PolicyNetwork, reads_masks: bool) -> bool:
        """False if a callback stopped training."""
        model, dispatcher, callback, buffer = (
            self._model,
            self._dispatcher,
            self._callback,
            self._buffer,
        )
        self._reads_masks = reads_masks
        if network.storage.is_masked:
            self._locals |= {"use_masking": reads_masks, "action_masks": None}
        self._adopt(network)
        buffer.reset()
        if is_watched := not is_foreseeable(callback):
            model.policy.set_training_mode(False)  # slow, and the fused layers have no modes
        callback.on_rollout_start()
        if is_watched:
            self._rebind()
        update_infos = getattr(model._update_info_buffer, "__func__", None)
        may_skip = update_infos is BaseAlgorithm._update_info_buffer
        took_idle_steps = False

        while not buffer.full:
            if may_skip and not is_watched and (idle := idle_steps(callback)):
                steps = min(idle, buffer.buffer_size - buffer.pos)
                self._take_idle_steps(steps, idle if dispatcher.spans_rollouts else steps)
                skip_steps(callback, steps)
                took_idle_steps = True
            else:
                dispatcher.return_state()
                if not self._step(self._env, is_watched=True):
                    return False

        if not took_idle_steps:
            dispatcher.note_python_env(model, self._env, "your code may look at it at any step")
        values = self._values(model._last_obs, buffer.n_envs)
        fill_advantages(buffer, values, model._last_episode_starts)
        self._locals |= {"n_steps": buffer.pos, "values": torch.from_numpy(values)}
        callback.update_locals(self._locals)
        callback.on_rollout_end()
        return True

    def _take_idle_steps(self, steps: int, horizon: int) -> None:
        env, dispatcher = self._env, self._dispatcher
        has_state = dispatcher.stand_in is not None and dispatcher.stand_in.has_state
        is_worthwhile = has_state or horizon >= _FEWEST_STEPS
        native, wrapper = (
            dispatcher.native_envs(self._model, env) if is_worthwhile else (None, None)
        )
        if wrapper is not None:
            inner, wrapper.venv = wrapper.venv, native
        elif native is not None:
            if (
                steps == self._buffer.buffer_size
                and self._network
                and self._network.storage.observation_layout
                == observation_layout(native.observation_space)
                and native.render_mode != "human"
            ):
                return self._take_all_steps(self._network, native)
            env = native
        try:
            for _ in range(steps):
                self._step(env, is_watched=False)
        finally:
            if wrapper is not None:
                wrapper.venv = inner

    def _take_all_steps(self, network: PolicyNetwork, envs: VecEnv) -> None:
        model, buffer, storage = self._model, self._buffer, network.storage
        observations = network.stored(model._last_obs, envs.num_envs).copy()
        native = envs.vector_env
        # A compiled env's state would take longer to read than the rollout does.
        before = native.get_state() if isinstance(native, NativeVectorEnv) else None
        try:
            successes = self._play(network, native, observations)
            storage.finish()
            storage.check()
        except BaseException:  # such as Ctrl-C: the envs must be where the model last saw them
            if before is None:
                model._last_obs = None  # so that the next `learn` resets them
            else:
                native.set_state(before)
            raise

        dones, cut_off = (
            storage.terminated | storage.truncated,
            storage.truncated > storage.terminated,
        )
        read, rows = observation_reader(model.observation_space), storage.observations
        put_observations(buffer, slice(None), read(rows.reshape(dones.size, *rows.shape[2:])))
        for name in ("actions", "rewards", "values", "log_probs"):
            target = getattr(buffer, name)
            target[:] = getattr(storage, name).reshape(target.shape)
        buffer.rewards[cut_off] += model.gamma * storage.final_values[cut_off]
        buffer.episode_starts[0], buffer.episode_starts[1:] = model._last_episode_starts, dones[:-1]
        buffer.pos, buffer.full = buffer.buffer_size, True
        if envs.monitors:
            model._update_info_buffer(record_rollout(envs.monitors, storage.rewards, dones))
        model.ep_success_buffer.extend(each for each in successes if each == each)
        model.num_timesteps += dones.size
        model._last_obs, model._last_episode_starts = read(observations), dones[-1]

    def _play(self, network: PolicyNetwork, envs: Any, observations: Array) -> list[float]:
        """Fills the storage, and moves `observations` on. Gives each episode's "is_success"."""
        storage, finals, successes = network.storage, np.zeros_like(observations), list[float]()
        if isinstance(envs, NativeVectorEnv):
            envs.observe()  # raises unless the envs are open and have been reset
            paths: Any = ()
        else:
            envs.program.require_current()
            envs.rows[...], paths = observations, envs.program.info_paths
        rows = getattr(envs, "rows", observations)
        if not (storage.is_masked or _SUCCESS in paths):
            storage.core.collect(network.core, envs.core, rows, finals)
        else:
            for t in range(storage.n_steps):
                masks = envs.action_masks() if self._reads_masks else None
                if masks is not None:
                    self._buffer.action_masks[t] = masks
                network.act(t, rows, masks)
                outcome = storage.rewards[t], storage.terminated[t], storage.truncated[t]
                envs.core.step(SAME_STEP, True, storage.actions[t], rows, finals, *outcome)
                if np.count_nonzero(outcome[2]):
                    network.core.forward(finals, None, storage.final_values[t], outcome[2])
                if _SUCCESS in paths and np.count_nonzero(ended := outcome[1] | outcome[2]):
                    successes += envs.final_info_rows[ended, paths.index(_SUCCESS)].tolist()
        observations[...] = rows
        return successes

    def _step(self, env: Any, is_watched: bool) -> bool:
        model, buffer = self._model, self._buffer
        masks = np.array(env.env_method("action_masks")) if self._reads_masks else None
        actions, values, log_probs = self._act(buffer.pos, model._last_obs, masks)
        clipped = actions
        if self._bounds is not None:
            clipped = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        observations, rewards, dones, infos = env.step(clipped)
        model.num_timesteps += env.num_envs

        if is_watched:  # the callback may edit any of these in place, so they are stored after it
            self._locals.update(
                n_steps=buffer.pos,
                obs_tensor=_each(torch.as_tensor, model._last_obs),
                actions=actions,
                values=torch.from_numpy(values),
                log_probs=torch.from_numpy(log_probs),
                clipped_actions=clipped,
                new_obs=observations,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            if masks is not None:
                self._locals["action_masks"] = masks
            self._callback.update_locals(self._locals)
            if not self._callback.on_step():
                return False
            self._rebind()
            # What SB3's own loop leaves for the next call to see.
            self._locals.update(idx=len(dones) - 1, done=dones[-1])
            if isinstance(model.action_space, spaces.Discrete):
                self._locals["actions"] = actions.reshape(-1, 1)

        model._update_info_buffer(infos, dones)
        for i in np.asarray(dones).nonzero()[0].tolist():
            final = infos[i].get("terminal_observation")
            if final is not None and infos[i].get("TimeLimit.truncated", False):
                final = _each(lambda part: np.asarray(part)[None], final)
                value = self._values(final, 1)[0]
                rewards[i] += model.gamma * value[0]
                if is_watched:
                    self._locals["terminal_obs"] = _each(torch.tensor, final)
                    self._locals["terminal_value"] = torch.from_numpy(value)
        if masks is not None:
            buffer.action_masks[buffer.pos] = masks.reshape(buffer.n_envs, -1)
        starts = model._last_episode_starts
        store(buffer, model._last_obs, actions, rewards, starts, values, log_probs)
        model._last_obs, model._last_episode_starts = observations, dones
        return True

    def _rebind(self) -> None:
        """After a callback, which may have changed the weights or added a hook."""
        model, dispatcher = self._model, self._dispatcher
        if self._network is not None and dispatcher.is_current(model):
            self._network.refresh()
        else:
            self._adopt(dispatcher.network(model, self._buffer))

    def _adopt(self, network: PolicyNetwork | None) -> None:
        self._network = network
        if network is None:  # torch acts for the rest of this rollout
            self._model.policy.set_training_mode(False)
            return
        storage = network.storage
        storage.discard()
        # Noise starts from torch's global stream, so the seeds that govern SB3 govern it too.
        storage.key[0] = int(torch.empty((), dtype=torch.int64).random_())
        storage.rewards[:] = storage.truncated[:] = 0  # audited at each step, but kept by SB3

    def _act(self, t: int, observations: Any, masks: Array | None) -> tuple[Array, Array, Array]:
        """Actions, [N, 1] values and log-probabilities."""
        if (network := self._network) is None:
            with torch.no_grad():
                tensors = obs_as_tensor(observations, self._model.device)
                more = {} if masks is None else {"action_masks": masks}
                outputs = self._model.policy(tensors, **more)
            return tuple(output.cpu().numpy() for output in outputs)
        storage = network.storage
        network.act(t, network.stored(observations, storage.num_envs), masks)
        return (
            storage.actions[t].astype(np.float32 if network.pairs else storage.actions.dtype),
            storage.values[t, :, None].copy(),
            storage.log_probs[t].copy(),
        )

    def _values(self, observations: Any, count: int) -> Array:
        if self._network is not None:
            return self._network.values(observations, count)
        with torch.no_grad():
            tensors = obs_as_tensor(observations, self._model.device)
            return self._model.policy.predict_values(tensors).cpu().numpy()


def _each(function: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(each) for key, each in observations.items()}
    return function(observations)
