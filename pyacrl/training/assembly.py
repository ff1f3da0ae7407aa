"""From an agent's settings, env and module to its trainer."""

import contextlib
import dataclasses
import logging
import secrets
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pyacrl import machine
from pyacrl.arrays import HOST, place_of
from pyacrl.checkpoint import container, spaces
from pyacrl.config import CONFIGS, Config, NPGConfig
from pyacrl.envs.batch import EnvBatch
from pyacrl.envs.native.batch import NativeBatch, copy_of
from pyacrl.envs.opening import EnvLike, is_native, open_batch, ready
from pyacrl.networks import fused, statistics
from pyacrl.networks.default import NETWORK_SETTINGS, default_policy
from pyacrl.networks.network import Network
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.spaces import Space
from pyacrl.training import fusion, placement
from pyacrl.training.graphs import Say
from pyacrl.training.learner import Algorithm, Learner
from pyacrl.training.ranks import Ranks
from pyacrl.training.trainer import Trainer

_EACH_RANKS = ("seed", "device", "threads", "verbose")  # settings on which ranks may differ
_LEAST_SAMPLE = 32  # bytes in a buffer


class Seeds(NamedTuple):
    """Unrelated streams, so that seed 1's env 0 is not seed 0's env 1."""

    weights: int
    noise: int
    envs: int
    evaluation: int
    predict: int

    @classmethod
    def of(cls, seed: int | None) -> "Seeds":
        return cls(*(np.random.SeedSequence(seed).generate_state(5) >> 2).tolist())


class Assembly(NamedTuple):
    trainer: Trainer
    device_reason: str
    job: placement.Job
    config: Config  # with the number of envs that there turned out to be


def resolve(
    name: str, env: EnvLike, policy: nn.Module | None, settings: dict[str, Any], ranks: Ranks
) -> Any:
    """The checked settings, with the job's number of envs and its seed."""
    is_recurrent = settings.get("recurrent") or getattr(policy, "recurrent_state_size", 0)
    if is_recurrent and not CONFIGS[name].takes_recurrence:
        raise ValueError(f"{name.upper()} cannot train a recurrent policy; PPO and A2C can")
    config = CONFIGS[name].from_settings(settings)
    if policy is not None:
        if not isinstance(policy, nn.Module):
            raise TypeError(f"policy must be a torch.nn.Module, not {policy!r}")
        if ignored := [name for name in NETWORK_SETTINGS if name in settings]:
            raise ValueError(f"{ignored[0]} shapes the default network, so not with policy=")
    if (envs := ready(env)) is not None:
        config = _with_count(config, envs.num_envs, ranks, "num_envs" in settings)
    shared = {name: value for name, value in vars(config).items() if name not in _EACH_RANKS}
    ranks.require_same({"the algorithm": name} | shared)
    seed = secrets.randbits(63) if config.seed is None else config.seed
    return dataclasses.replace(config, seed=ranks.collect("sharing the seed", seed)[0])


@torch.inference_mode(False)  # or the weights could never be trained
def assemble(
    algorithm: Algorithm,
    kind: type[Trainer],
    config: Config,
    env: EnvLike,
    policy: nn.Module | None,
    encoder: nn.Module | None,
    ranks: Ranks,
    say: Say,
    undo: contextlib.ExitStack,
) -> Assembly:
    """`undo` closes any envs that were made."""
    seeds, count = Seeds.of(config.seed), ranks.share("num_envs", config.num_envs)
    seed = seeds.envs + ranks.rank * count  # the job's env i has one seed, however it is shared
    if not is_native(env, config.vectorization_mode, config.env_kwargs):  # they take long to make
        what = f"a rollout of {config.n_steps:,} steps x {count:,} envs"
        HOST.require_memory(_LEAST_SAMPLE * config.n_steps * count, what)
    steps = config.total_steps // ranks.size if kind is Trainer else 0  # A3C shares out the cores
    shape = (
        count,
        seed,
        config.threads,
        config.env_kwargs,
        steps,
        getattr(config, "critic_only", ()),
    )
    batch = open_batch(env, config.vectorization_mode, *shape)
    undo.callback(batch.close)
    if batch.players > 1 and not config.takes_players:
        raise ValueError(f"{batch.name} has several players, whom only PPO and A2C can train")
    if (made := batch.num_envs // batch.players) != count:  # by a function, at a size of its own
        config = _with_count(config, made, ranks, is_given=config.num_envs > ranks.size)
    batch.probe(seed)
    is_default = policy is None and encoder is None
    if policy is None:
        policy = new_policy(config, batch.observation_space, batch.action_space, encoder)

    job = _job(algorithm, config, batch, policy, is_default)
    on_card = _job(algorithm, config, batch, policy, is_default, ranks)
    device, reason = placement.choose_device(job, policy, batch.device, on_card)
    say(f"device {device}: {reason}", logging.INFO)
    storage = placement.storage_device(device)
    if device.type == "cuda" and storage == "cpu":
        say(
            f"envs and rollouts stay on the host: {placement.missing_kernels(device)}",
            logging.WARNING,
        )
    if isinstance(batch, NativeBatch) and batch.is_owned and storage != "cpu":
        batch = copy_of(batch.envs, count, None, device=storage)
    buffer = RolloutBuffer(
        *(config.n_steps, batch.num_envs, batch.observation_layout, batch.action_layout),
        gamma=config.gamma,
        gae_lambda=getattr(config, "gae_lambda", 1.0),
        normalize_observations=config.normalizes_observations,
        normalize_rewards=config.normalizes_rewards,
        action_masks=batch.gives_masks and config.action_masks,
        state_size=getattr(policy, "recurrent_state_size", 0),
        sequence_length=getattr(config, "sequence_length", 1),
        scores=batch.scores is not None,
        seed=seeds.noise ^ ranks.rank,
        device=storage,
        threads=config.threads,
    )
    batch.prepare(buffer.place, buffer.is_masked or (None if config.action_masks else False))
    if buffer.is_masked:
        say(f"using the action masks of {batch.name}", logging.INFO)
    ranks.require_same(
        {
            "the kind of device": device.type,
            "the kind of storage": storage.partition(":")[0],
            "the observation shape": batch.observation_layout.shape,
        }
    )
    _take_statistics(policy, batch, buffer)
    encoding = buffer.normalizer.encoding
    network = Network(policy.to(device), encoding, batch.action_layout, device, config)
    _require_savable(network, batch)
    learner = Learner(algorithm, config, network, buffer, batch.has_gaps, ranks, say)
    require_minibatches(config, learner, ranks)
    machine.reuse_freed_memory()
    return Assembly(kind(config, batch, learner, seed, ranks), reason, job, config)


def new_policy(
    config: Config, observed: Space, acted: Space, encoder: nn.Module | None
) -> nn.Module:
    """The default network, on the CPU."""
    with contextlib.ExitStack() as on_cpu:
        if torch.get_default_device().type != "cpu":
            on_cpu.enter_context(torch.device("cpu"))
        return default_policy(config, observed, acted, Seeds.of(config.seed).weights, encoder)


def require_minibatches(config: Config, learner: Learner, ranks: Ranks) -> None:
    """That the ranks can share one, and that its update fits in memory."""
    config = _in_rows(config, learner.buffer.num_envs * ranks.size)
    if config.is_adaptive and config.steps_per_update() == 1:
        raise ValueError(
            "an adaptive rate follows the KL of an update's later minibatches, and this update has "
            "only one: raise n_epochs or lower batch_size"
        )
    if config.samples_per_step() < config.n_steps * config.num_envs:
        ranks.share("batch_size", config.samples_per_step())
    if learner.unfused_because or isinstance(config, NPGConfig):
        _require_room_for_autograd(config, learner.network, learner.buffer, ranks.size)
    elif learner.network.state_size and not learner.buffer.place.is_gpu:
        _require_room_for_sequences(config, learner.network, learner.buffer)


def _in_rows(config: Config, rows: int) -> Config:
    """For reckoning sizes, where each player of an env is a row."""
    return config if rows == config.num_envs else dataclasses.replace(config, num_envs=rows)


def _with_count(config: Config, count: int, ranks: Ranks, is_given: bool) -> Config:
    if is_given and config.num_envs != count * ranks.size:
        each = f" on each of {ranks.size} ranks" if ranks.size > 1 else ""
        raise ValueError(f"num_envs is {config.num_envs}, but the env has {count}{each}")
    return dataclasses.replace(config, num_envs=count * ranks.size)


def _job(
    algorithm: Algorithm,
    config: Config,
    batch: EnvBatch,
    policy: nn.Module,
    is_default: bool,
    on_cards: Ranks | None = None,
) -> placement.Job:
    """Users' own code is not counted on to be captured in a graph."""
    runs: placement.Runs = "eager"
    with contextlib.suppress(fused.Unfusable):
        fusion.require_stock_update(algorithm)
        runs = "captured" if is_default and config.cuda_graphs else "eager"
        parts = fused.parts_of(policy)
        if on_cards:
            fusion.require_tried_on_card(config, parts.kinds())
            fusion.require_tried_on_card(config, {"distributed"} if on_cards.size > 1 else set())
        runs = runs if config.engine == "torch" or getattr(config, "compile", False) else "fused"
    envs: placement.Envs = "python"
    if batch.core is not None:
        envs = "movable" if isinstance(batch, NativeBatch) and batch.is_owned else "native"
    is_recurrent = getattr(policy, "recurrent_state_size", 0)
    steps = min(getattr(config, "sequence_length", 1), config.n_steps) if is_recurrent else 1
    threads = machine.thread_count(config.threads)
    config = _in_rows(config, config.num_envs * batch.players)
    return placement.Job(config, placement.work_of(policy), envs, runs, threads, steps)


def _take_statistics(policy: nn.Module, batch: EnvBatch, buffer: RolloutBuffer) -> None:
    """A trained module goes on seeing observations as it did."""
    known, normalizer = statistics.recall(policy), buffer.normalizer
    if known.get("shape") != batch.observation_layout.shape:
        return
    had = "observation_moments" in known["statistics"]
    if had != (normalizer.observation_moments is not None):
        raise ValueError(
            f"this policy was trained with normalize={had}, and would misread other observations: "
            f"pass normalize={had}, or normalize_observations={had}"
        )
    normalizer.take(known["statistics"])
    normalizer.frozen.update(known.get("frozen", {}))
    batch.load_statistics(known["wrappers"])


def _require_savable(network: Network, batch: EnvBatch) -> None:
    """Better now than after hours of training."""
    spaces.describe(batch.observation_space)
    extras = {k: v for k, v in network.state_dict().items() if not torch.is_tensor(v)}
    try:
        container.encode(extras) if extras else None
    except (TypeError, ValueError, KeyError) as error:
        raise TypeError(
            f"the policy's {', '.join(extras)} must be tensors or plain data to be saved: {error}"
        ) from None


def _require_room_for_autograd(
    config: Config, network: Network, buffer: RolloutBuffer, ranks: int
) -> None:
    """It keeps each layer's outputs, and about as much again; a Fisher product, three times."""
    is_natural = isinstance(config, NPGConfig)
    samples = (
        config.n_steps * config.num_envs if is_natural else config.samples_per_step()
    ) // ranks
    units = buffer.observation_layout.width
    for module in network.policy.modules():
        units += getattr(module, "out_features", 0) + 8 * getattr(module, "hidden_size", 0)
        units += getattr(module, "activations", 0)
    if network.device.type in ("cpu", "cuda"):
        size = buffer.nbytes + 4 * units * samples * (3 if is_natural else 2)
        what = f"an update on {samples:,} samples at once"
        place_of(network.device).require_memory(size, what)


def _require_room_for_sequences(config: Any, network: Network, buffer: RolloutBuffer) -> None:
    """Each thread keeps every step's gates and states, for up to 16 sequences at a time."""
    length = min(config.sequence_length, config.n_steps)
    rows = machine.thread_count(config.threads) * min(16 * length, config.samples_per_step())
    units = sum(8 * getattr(module, "hidden_size", 0) for module in network.policy.modules())
    size = buffer.nbytes + 4 * rows * (units + buffer.observation_layout.width)
    HOST.require_memory(size, f"an update on sequences of {length:,} steps")
