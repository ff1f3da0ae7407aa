"""Fills SB3's rollout buffer as `collect_rollouts` does, with the fused engine acting."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import obs_as_tensor

from pyacrl.arrays import Array
from pyacrl.envs.hosted.infos import Info
from pyacrl.sb3.buffer import fill_advantages, store
from pyacrl.sb3.callbacks import idle_steps, is_foreseeable, skip_steps
from pyacrl.sb3.dispatch import Dispatcher
from pyacrl.sb3.monitors import record_rollout
from pyacrl.sb3.vec_env import VecEnv

_FEWEST_STEPS = 3  # steps; lending an env costs about as much as two of its steps in Python


class Rollout:
    """Steps that no callback looks at run on native envs, and a rollout of them in one call."""

    def __init__(
        self, model: Any, dispatcher: Dispatcher, env: Any, callback: Any, buffer: Any
    ) -> None:
        self._model, self._dispatcher, self._env = model, dispatcher, env
        self._callback, self._buffer = callback, buffer
        self._network: Any = None
        self._locals: Info = {
            "self": model,
            "env": env,
            "callback": callback,
            "rollout_buffer": buffer,
            "n_rollout_steps": buffer.buffer_size,
        }
        space = model.action_space
        self._bounds = (space.low, space.high) if isinstance(space, spaces.Box) else None

    def collect(self, network: Any) -> bool:
        """False if a callback stopped training."""
        model, dispatcher, callback, buffer = (
            self._model,
            self._dispatcher,
            self._callback,
            self._buffer,
        )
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
        values = self._values(model._last_obs)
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

    def _take_all_steps(self, network: Any, envs: VecEnv) -> None:
        model, buffer, storage = self._model, self._buffer, self._dispatcher.storage
        observations = storage.as_row("observations", model._last_obs).copy()
        native = envs.vector_env
        native.observe()  # raises unless the envs are open and have been reset
        before = native.get_state()
        try:
            storage.core.collect(network, native.core, observations, np.zeros_like(observations))
            storage.finish()
            storage.check()
        except BaseException:  # such as Ctrl-C: the envs must stay where the model last saw them
            native.set_state(before)
            raise

        dones, cut_off = (
            storage.terminated | storage.truncated,
            storage.truncated > storage.terminated,
        )
        for name in ("observations", "actions", "rewards", "values", "log_probs"):
            target = getattr(buffer, name)
            target[:] = getattr(storage, name).reshape(target.shape)
        buffer.rewards[cut_off] += model.gamma * storage.final_values[cut_off]
        buffer.episode_starts[0], buffer.episode_starts[1:] = model._last_episode_starts, dones[:-1]
        buffer.pos, buffer.full = buffer.buffer_size, True
        if envs.monitors:
            model._update_info_buffer(record_rollout(envs.monitors, storage.rewards, dones))
        model.num_timesteps += dones.size
        model._last_obs, model._last_episode_starts = observations, dones[-1]

    def _step(self, env: Any, is_watched: bool) -> bool:
        model, buffer = self._model, self._buffer
        actions, values, log_probs = self._act(buffer.pos, model._last_obs)
        clipped = actions
        if self._bounds is not None:
            clipped = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        observations, rewards, dones, infos = env.step(clipped)
        model.num_timesteps += env.num_envs

        if is_watched:  # the callback may edit any of these in place, so they are stored after it
            self._locals.update(
                n_steps=buffer.pos,
                obs_tensor=torch.from_numpy(np.asarray(model._last_obs)),
                actions=actions,
                values=torch.from_numpy(values),
                log_probs=torch.from_numpy(log_probs),
                clipped_actions=clipped,
                new_obs=observations,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            self._callback.update_locals(self._locals)
            if not self._callback.on_step():
                return False
            self._rebind()
            # What SB3's own loop leaves for the next call to see.
            self._locals.update(idx=len(dones) - 1, done=dones[-1])
            if self._bounds is None:
                self._locals["actions"] = actions.reshape(-1, 1)

        model._update_info_buffer(infos, dones)
        for i in np.asarray(dones).nonzero()[0].tolist():
            final = infos[i].get("terminal_observation")
            if final is not None and infos[i].get("TimeLimit.truncated", False):
                final = np.asarray(final)[None]
                value = self._values(final)[0]
                rewards[i] += model.gamma * value[0]
                if is_watched:
                    self._locals["terminal_obs"] = torch.tensor(final)
                    self._locals["terminal_value"] = torch.from_numpy(value)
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

    def _adopt(self, network: Any) -> None:
        self._network = network
        if network is None:  # torch acts for the rest of this rollout
            self._model.policy.set_training_mode(False)
            return
        storage = self._dispatcher.storage
        storage.discard()
        # Noise starts from torch's global stream, so the seeds that govern SB3 govern it too.
        storage.key[0] = int(torch.empty((), dtype=torch.int64).random_())
        storage.rewards[:] = storage.truncated[:] = 0  # audited at each step, but kept by SB3

    def _act(self, t: int, observations: Array) -> tuple[Array, Array, Array]:
        """Actions, [N, 1] values and log-probabilities."""
        if self._network is None:
            with torch.no_grad():
                outputs = self._model.policy(obs_as_tensor(observations, self._model.device))
            return tuple(output.cpu().numpy() for output in outputs)
        storage = self._dispatcher.storage
        storage.core.write(t, storage.as_row("observations", observations))
        storage.core.act(self._network, t)
        storage.core.audit(t, False)  # no env is sent the answer to a NaN
        storage.check()
        return (
            storage.actions[t].copy(),
            storage.values[t, :, None].copy(),
            storage.log_probs[t].copy(),
        )

    def _values(self, observations: Array) -> Array:
        if self._network is None:
            with torch.no_grad():
                tensor = obs_as_tensor(observations, self._model.device)
                return self._model.policy.predict_values(tensor).cpu().numpy()
        values = np.empty((len(observations), 1), np.float32)
        dtype = self._dispatcher.storage.observation_layout.dtype
        self._network.forward(np.ascontiguousarray(observations, dtype), None, values, None)
        return values
