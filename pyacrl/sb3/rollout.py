"""Fills SB3's rollout buffer as `collect_rollouts` does, with our network acting."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from pyacrl.arrays import Array
from pyacrl.envs.hosted.infos import Info
from pyacrl.envs.native.batch import SAME_STEP
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.sb3.buffer import each_array, fill_advantages, put_observations, store
from pyacrl.sb3.callbacks import idle_steps, is_foreseeable, skip_steps
from pyacrl.sb3.dispatch import Dispatcher
from pyacrl.sb3.monitors import record_rollout
from pyacrl.sb3.network import PolicyNetwork
from pyacrl.sb3.vec_env import VecEnv

_SUCCESS = ("is_success",)  # the one entry of an info that SB3 logs
_FEWEST_STEPS = 3  # steps; lending an env costs about as much as two of its steps in Python


class Rollout:
    """Steps that no callback looks at run on native envs, and a rollout of them in one call."""

    def __init__(
        self, model: Any, dispatcher: Dispatcher, env: Any, callback: Any, buffer: Any
    ) -> None:
        self._model, self._dispatcher, self._env = model, dispatcher, env
        self._callback, self._buffer = callback, buffer
        self._network: PolicyNetwork | None = None  # None while the policy's own methods act
        self._core: Any = None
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
        model, callback, buffer = self._model, self._callback, self._buffer
        dispatcher = self._dispatcher
        self._reads_masks = reads_masks
        if network.storage.is_masked:
            self._locals |= {"use_masking": reads_masks, "action_masks": None}
        self._adopt(network)
        buffer.reset()
        if (is_watched := not is_foreseeable(callback)) and self._core is not None:
            model.policy.set_training_mode(False)  # slow, and the fused layers have no modes
        if model.use_sde:
            model.policy.reset_noise(buffer.n_envs)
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
            network = self._network
            if network and network.core and network.is_exact and native.render_mode != "human":
                return self._take_native_steps(network, native, steps)
            env = native
        try:
            for _ in range(steps):
                self._step(env, is_watched=False)
        finally:
            if wrapper is not None:
                wrapper.venv = inner

    def _take_native_steps(self, network: PolicyNetwork, envs: VecEnv, count: int) -> None:
        model, buffer, storage = self._model, self._buffer, network.storage
        observations = network.stored(model._last_obs, envs.num_envs).copy()
        native, steps = envs.vector_env, slice(buffer.pos, buffer.pos + count)
        # A compiled env's state would take longer to read than the rollout does.
        before = native.get_state() if isinstance(native, NativeVectorEnv) else None
        try:
            successes = self._play(network, native, observations, steps)
        except BaseException:  # such as Ctrl-C: the envs must be where the model last saw them
            if before is None:
                model._last_obs = None  # so that the next `learn` resets them
            else:
                native.set_state(before)
            raise

        terminated, truncated = storage.terminated[steps], storage.truncated[steps]
        dones, cut_off = terminated | truncated, truncated > terminated
        rows = storage.observations[steps].reshape(dones.size, *observations.shape[1:])
        put_observations(buffer, steps, network.read(rows))
        for name in ("actions", "rewards", "values", "log_probs"):
            target = getattr(buffer, name)[steps]
            target[:] = getattr(storage, name)[steps].reshape(target.shape)
        buffer.rewards[steps][cut_off] += model.gamma * storage.final_values[steps][cut_off]
        starts = buffer.episode_starts[steps]
        starts[0], starts[1:] = model._last_episode_starts, dones[:-1]
        buffer.pos, buffer.full = steps.stop, steps.stop == buffer.buffer_size
        if envs.monitors:
            model._update_info_buffer(record_rollout(envs.monitors, storage.rewards[steps], dones))
        model.ep_success_buffer.extend(each for each in successes if each == each)
        model.num_timesteps += dones.size
        model._last_obs, model._last_episode_starts = network.read(observations), dones[-1]

    def _play(
        self, network: PolicyNetwork, envs: Any, observations: Array, steps: slice
    ) -> list[float]:
        """Fills the storage, and moves `observations` on. Gives each episode's "is_success"."""
        storage, finals, successes = network.storage, np.zeros_like(observations), list[float]()
        if isinstance(envs, NativeVectorEnv):
            envs.observe()  # raises unless the envs are open and have been reset
            paths: Any = ()
        else:
            envs.program.require_current()
            envs.rows[...], paths = observations, envs.program.info_paths
        rows = getattr(envs, "rows", observations)
        if steps == slice(0, storage.n_steps) and not (storage.is_masked or _SUCCESS in paths):
            storage.core.collect(network.core, envs.core, rows, finals)
            storage.finish()  # which looks for faults
            storage.check()
        else:
            for t in range(steps.start, steps.stop):
                masks = envs.action_masks() if self._reads_masks else None
                if masks is not None:
                    self._buffer.action_masks[t] = masks
                network.choose(t, rows, masks)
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
        if model.use_sde and model.sde_sample_freq > 0 and buffer.pos % model.sde_sample_freq == 0:
            model.policy.reset_noise(env.num_envs)
        actions, values, log_probs = self._act(buffer.pos, model._last_obs, masks)
        clipped = actions
        if self._bounds is not None and self._network is None and model.policy.squash_output:
            clipped = model.policy.unscale_action(actions)
        elif self._bounds is not None:
            clipped = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        observations, rewards, dones, infos = env.step(clipped)
        model.num_timesteps += env.num_envs

        if is_watched:  # the callback may edit any of these in place, so they are stored after it
            self._locals.update(
                n_steps=buffer.pos,
                obs_tensor=each_array(torch.as_tensor, model._last_obs),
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
                if self._core is None:
                    final = model.policy.obs_to_tensor(final)[0]
                else:
                    final = each_array(lambda part: np.asarray(part)[None], final)
                value = self._values(final, 1)[0]
                rewards[i] += model.gamma * value[0]
                if is_watched:
                    self._locals["terminal_obs"] = each_array(torch.as_tensor, final)
                    self._locals["terminal_value"] = torch.from_numpy(value)
        if masks is not None:
            buffer.action_masks[buffer.pos] = masks.reshape(buffer.n_envs, -1)
        starts = model._last_episode_starts
        store(buffer, model._last_obs, actions, rewards, starts, values, log_probs)
        model._last_obs, model._last_episode_starts = observations, dones
        return True

    def _rebind(self) -> None:
        """After a callback, which may have changed the weights or added a hook."""
        model, network = self._model, self._network
        if network is None:  # the policy's own methods follow any change
            return None
        if network.policy is model.policy and not network.has_changed():
            return network.prepare()
        learner = self._dispatcher.learner(model, self._buffer, "rollout")
        self._adopt(learner.network if learner else None)

    def _adopt(self, network: PolicyNetwork | None) -> None:
        self._core = network and network.core
        self._network = None if network is None or network.own_methods else network
        if self._core is None:
            self._model.policy.set_training_mode(False)
        if self._network is not None:
            self._network.prepare()
            (storage := self._network.storage).discard()
            # Noise starts from torch's global stream, so the seeds that govern SB3 govern it too.
            if not self._model.use_sde:  # whose noise is the policy's own
                storage.key[0] = int(torch.empty((), dtype=torch.int64).random_())
            storage.rewards[:] = storage.truncated[:] = 0  # audited at each step, but kept by SB3

    def _act(self, t: int, observations: Any, masks: Array | None) -> tuple[Array, Array, Array]:
        """Actions, [N, 1] values and log-probabilities."""
        if (network := self._network) is None:
            more = {"action_masks": masks} if "action_masks" in self._locals else {}
            with torch.no_grad():
                outputs = self._model.policy(self._tensors(observations), **more)
            return tuple(output.cpu().numpy() for output in outputs)
        storage = network.storage
        if self._core is not None:
            observations = network.stored(observations, storage.num_envs)
        network.choose(t, observations, masks)
        return (
            storage.actions[t].astype(np.float32 if network.has_bits else storage.actions.dtype),
            storage.values[t, :, None].copy(),
            storage.log_probs[t].copy(),
        )

    def _values(self, observations: Any, count: int) -> Array:
        if self._network is not None and self._core is not None:
            values = np.empty((count, 1), np.float32)
            self._network.values(self._network.stored(observations, count), values)
            return values
        with torch.no_grad():
            values = self._model.policy.predict_values(self._tensors(observations))
        return values.cpu().numpy().reshape(count, 1)

    def _tensors(self, observations: Any) -> Any:
        return each_array(lambda x: torch.as_tensor(x, device=self._model.device), observations)
