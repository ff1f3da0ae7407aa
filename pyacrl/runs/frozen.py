"""A trained policy by itself: to serve, or to play against."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from pyacrl import checks, machine
from pyacrl.arrays import HOST, Array, parse_device
from pyacrl.checkpoint import container, spaces
from pyacrl.checkpoint.container import Tree
from pyacrl.checkpoint.location import BEST, checkpoint_at
from pyacrl.config import CONFIGS
from pyacrl.envs.native.vector import NativeVectorEnv
from pyacrl.files import PathLike
from pyacrl.networks import fused
from pyacrl.networks.network import Network
from pyacrl.rollout.normalizer import Normalizer
from pyacrl.spaces import action_layout, observation_layout
from pyacrl.training import assembly, saving, torch_modes
from pyacrl.training.agent import Agent
from pyacrl.training.inference import Player, Random, Recollection
from pyacrl.training.wrapped import WrapperStatistics

# What acting needs of a checkpoint.
_KEPT = (
    *("algorithm", "settings", "env", "observation_space", "action_space", "is_masked", "policy"),
    *("statistics", "wrappers", "normalizing_wrapper"),
)


def load_policy(
    source: PathLike | Agent[Any],
    *,
    best: bool = False,
    policy: nn.Module | None = None,
    encoder: nn.Module | None = None,
    apply_wrapper: bool | None = None,
    seed: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> "FrozenPolicy":
    """Loads a trained policy by itself, to act with. It needs no env, and cannot be trained.

    Args:
        source: A checkpoint, a run folder, or an agent, whose present weights are copied.
        best: Take a run folder's best checkpoint, and not its latest.
        policy: A module of the saved shape, if the agent had one of your own. It is copied.
        encoder: The same, for an encoder of your own.
        apply_wrapper: Whether to normalise observations as a wrapper of the env did in training.
            By default it does, and raises if other wrappers may have changed them afterwards.
        seed: Fixes the actions that `deterministic=False` samples.
        device: Where a network that torch runs is put.
        threads: The most CPU threads for one large batch. By default, every core.

    Returns:
        The policy, which can be copied, pickled and called from many threads.
    """
    if best and (isinstance(source, Agent) or Path(source).is_file()):
        raise ValueError("best=True picks from a run folder")
    if isinstance(source, Agent):
        if policy is not None or encoder is not None:
            raise ValueError("an agent has its module already: policy= and encoder= are for files")
        with source.trainer.turn:
            tree = container.decode(container.encode(source.state_dict()), "the agent")
            module = None if tree["network"] == "default" else copy.deepcopy(source.policy)
    else:
        saved = saving.Checkpoint(checkpoint_at(source, BEST) if best else source)
        saved.require_code(policy, encoder)
        tree, module = saved.tree, copy.deepcopy(policy)
        if policy is None and encoder is not None:
            observed, acted = (
                spaces.rebuild(tree[f"{x}_space"]) for x in ("observation", "action")
            )
            module = assembly.new_policy(saved.config, observed, acted, copy.deepcopy(encoder))
    kept = {name: tree.get(name) for name in _KEPT} | {"steps": tree["progress"]["steps"]}
    return FrozenPolicy(_Model(kept, module, apply_wrapper, device, threads), seed)


class FrozenPolicy:
    """A trained policy whose weights cannot change. `pyacrl.load_policy` makes one.

    Any number of threads may call it. Copies share its weights, and a pickle holds them.

    Attributes:
        observation_space (gymnasium.Space): That of one training env.
        action_space (gymnasium.Space): That of one training env.
        num_timesteps (int): The env steps that it was trained on.
        wrapper (Callable | None): If a wrapper normalised the env's observations, a function that
            does the same.
    """

    def __init__(self, model: "_Model", seed: int | None, random: Random = None) -> None:
        self._model, self._thread = model, threading.local()
        self._seed = seed if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)
        self._random, self._process = random or np.random.default_rng(seed), os.getpid()
        self.observation_space, self.action_space = model.observation_space, model.action_space
        self.num_timesteps: int = model.tree["steps"]
        self.wrapper: Callable[[Any], Any] | None = model.wrapper  # the env's, as a function

    @property
    def engine(self) -> str:
        """What runs the network: "fused", which is native code, or "torch"."""
        return "fused" if self._model.is_fused else "torch"

    @property
    def normalizer(self) -> Normalizer:
        """A copy of its statistics, such as to give to `agent.normalizer.copy_from`."""
        return self._model.new_normalizer()

    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_masks: Any = None,
        episode_start: Any = False,
    ) -> Array:
        """Chooses the action for one observation or a batch, as `Agent.predict` does.

        A recurrent policy has a separate memory for each thread and for each copy.
        """
        memory = getattr(self._thread, "memory", None)
        actions, self._thread.memory = self._act(
            observation, deterministic, action_masks, episode_start, memory
        )
        return actions

    def predict_with_state(
        self,
        observation: Any,
        state: Array | None,
        deterministic: bool = True,
        *,
        action_masks: Any = None,
        episode_start: Any = False,
    ) -> tuple[Array, Array | None]:
        """Does what `predict` does, but leaves a recurrent policy's memory for you to keep.

        Pass None as `state` at the start of an episode, and then the state of the call before.

        Returns:
            The action and the new state. The state is None if the policy has no memory.
        """
        memory, size = None, self._model.state_size
        if state is not None and size:
            rows = HOST.cast(state, np.dtype("float32"), "state")
            if rows.ndim != 2 or rows.shape[1] != size:
                raise ValueError(f"state must have shape (batch, {size}), not {rows.shape}")
            memory = Recollection(rows, False)
        actions, memory = self._act(observation, deterministic, action_masks, episode_start, memory)
        return actions, memory and memory.state

    def value(self, observation: Any, *, episode_start: Any = False) -> Array:
        """Gives the critic's estimate for one observation or a batch, as `Agent.value` does."""
        model = self._model
        if not model.config.has_critic:
            raise TypeError(f"{model.tree['algorithm'].upper()} has no critic")
        arguments = model.seen(observation), episode_start, model.reward_scale
        return model.play(Player.value, arguments, getattr(self._thread, "memory", None))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without a seed, each copy samples in its own way."""
        random = None if self._seed is None else copy.deepcopy(self._random)
        memory = getattr(self._thread, "memory", None)
        return type(self), (self._model, self._seed, random), memory

    def __setstate__(self, memory: Recollection) -> None:
        self._thread.memory = memory

    def __repr__(self) -> str:
        what = f"{self._model.tree['algorithm'].upper()} on {self._model.name}"
        return f"FrozenPolicy({what}, after {self.num_timesteps:,} steps)"

    def _act(
        self,
        observation: Any,
        is_greedy: bool,
        masks: Any,
        starts: Any,
        memory: Recollection | None,
    ) -> tuple[Array, Recollection | None]:
        if not is_greedy and self._seed is None and self._process != os.getpid():  # it was forked
            self._random, self._process = np.random.default_rng(), os.getpid()
        arguments = (
            self._model.seen(observation),
            masks,
            starts,
            None if is_greedy else self._random,
        )
        return self._model.play(Player.predict, arguments, memory)


class _Model:
    """The part that never changes, and that stands in for the env."""

    def __init__(
        self,
        tree: Tree,
        module: nn.Module | None,
        apply_wrapper: bool | None,
        device: str,
        threads: int | None,
    ) -> None:
        self.tree, self._arguments = tree, (module, apply_wrapper, device, threads)
        settings = {
            k: v for k, v in tree["settings"].items() if k != "compile"
        }  # it is for training
        self.config, self.name = CONFIGS[tree["algorithm"]](**settings), tree["env"]["name"]
        self.observation_space = spaces.rebuild(tree["observation_space"])
        self.action_space = spaces.rebuild(tree["action_space"])
        self.observation_layout = observation_layout(self.observation_space)
        self._device, self._threads = parse_device(device), machine.thread_count(threads)
        self._encoding = (normalizer := self.new_normalizer()).encoding
        self.reward_scale = (
            1.0 if normalizer.reward_scale is None else float(normalizer.reward_scale[0])
        )
        self.wrapper, self._applies_wrapper = _wrapper(tree, apply_wrapper)
        self._masks = _mask_table(tree) if self.observation_layout.choices else None
        with torch.inference_mode(False):
            if module is None:
                module = assembly.new_policy(
                    self.config, self.observation_space, self.action_space, None
                )
            self._module = module.to(self._device)
            (network := self._new_network()).load_state_dict(tree["policy"])
        self._module.requires_grad_(False).eval()
        self.state_size = network.state_size
        self._idle, self._lock = [self._new_player()], threading.Lock()
        self.is_fused = self._idle[0][1]

    def new_normalizer(self) -> Normalizer:
        config = self.config
        kinds = config.normalizes_observations, config.normalizes_rewards
        normalizer = Normalizer(self.observation_layout, HOST, self._threads, *kinds)
        normalizer.load_state_dict(self.tree["statistics"])
        return normalizer

    def seen(self, observation: Any) -> Any:
        return self.wrapper(observation) if self.wrapper and self._applies_wrapper else observation

    def masks_at(self, observations: Array) -> Array | None:
        return None if self._masks is None else self._masks[observations]

    def play(
        self, method: Callable[..., Array], arguments: tuple[Any, ...], memory: Recollection | None
    ) -> tuple[Array, Recollection | None]:
        """Each call under way has native working memory of its own. A module takes them in turn."""
        try:
            player, is_fused = self._idle.pop()
        except IndexError:
            player, is_fused = self._new_player()
        try:
            if self.state_size:
                player.recollection = memory
            if is_fused:
                result = method(player, *arguments)
            else:
                with self._lock, torch_modes.acting(self._device, self.config.precision):
                    result = method(player, *arguments)
            return result, player.recollection if self.state_size else None
        finally:
            self._idle.append((player, is_fused))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (container.encode(self.tree), *self._arguments)

    def _new_network(self) -> Network:
        shape = self._encoding, action_layout(self.action_space), self._device, self.config
        return Network(self._module, *shape)

    def _new_player(self) -> tuple[Player, bool]:
        """Also whether it is fused."""
        network, core = self._new_network(), None
        with contextlib.suppress(fused.Unfusable):
            core = network.fuse({each: fused.slot(each) for each in self._module.parameters()})
        network.bind(core)
        network.prepare()
        return Player(network, self, self.tree["is_masked"]), core is not None


def _unpickled(data: bytes, *arguments: Any) -> _Model:
    return _Model(container.decode(data, "the pickled policy"), *arguments)


def _wrapper(tree: Tree, is_wanted: bool | None) -> tuple[WrapperStatistics | None, bool]:
    """Also whether to apply it."""
    if "obs_rms" not in tree["wrappers"]:
        if is_wanted:
            raise ValueError("apply_wrapper=True, but the env had no wrapper that normalises")
        return None, False
    wrapper = WrapperStatistics(tree["wrappers"]["obs_rms"], tree["normalizing_wrapper"])
    if is_wanted is None and wrapper.obstacle:
        raise ValueError(
            f"a wrapper normalised this policy's observations, but {wrapper.obstacle}. Pass "
            "apply_wrapper=True if normalising is all that they need. Or pass False, and give "
            "predict() what the wrappers would, with the help of the policy's wrapper(observation)"
        )
    return wrapper, is_wanted is None or checks.flag("apply_wrapper", is_wanted)


def _mask_table(tree: Tree) -> Array | None:
    """A table's masks follow from its states, which are its observations."""
    if not tree["is_masked"] or (task := saving.task_in(tree)) is None or "program" in task:
        return None
    with contextlib.closing(NativeVectorEnv(**task, threads=1)) as envs:
        return None if envs.table is None else np.array(envs.table.action_masks)
