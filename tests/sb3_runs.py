"""Stock SB3 as the oracle: it is made to take our actions, and all else must then agree."""

import copy

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import KVWriter, Logger

import pyacrl.sb3
from pyacrl.envs import native_envs

WITH_COUNTERPART = [env_id for env_id, kind in native_envs().items() if kind.has_counterpart]
FIELDS = (
    *("observations", "actions", "rewards", "episode_starts"),
    *("values", "log_probs", "advantages", "returns", "action_masks"),
)
SMALL = {"PPO": {"n_steps": 24, "batch_size": 12, "n_epochs": 2}, "A2C": {"n_steps": 24}}
SMALL["MaskablePPO"] = SMALL["PPO"]


def close(ours, theirs, what=""):
    if isinstance(theirs, dict):
        return [close(ours[key], part, what) for key, part in theirs.items()]
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-4, err_msg=str(what))


class Tape(KVWriter):
    """Keeps a model's logs and rollouts. Unlike a callback, it leaves the path taken as it is."""

    def __init__(self, model):
        self.model, self.logs, self.rollouts = model, [], []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.logs.append((step, dict(key_values), dict(key_excluded)))
        if "time/iterations" in key_values:
            buffer = self.model.rollout_buffer
            fields = {name: getattr(buffer, name, np.zeros(0)) for name in FIELDS}
            if isinstance(fields["observations"], dict):
                fields |= fields.pop("observations")
            self.rollouts.append(copy.deepcopy(fields))


def build(library, algorithm, env, **settings):
    settings = {"seed": 3, "device": "cpu"} | SMALL[algorithm] | copy.deepcopy(settings)
    is_dict = isinstance(getattr(getattr(env, "observation_space", None), "spaces", None), dict)
    library = sb3_contrib if (library, algorithm) == (sb3, "MaskablePPO") else library
    policy = settings.pop("policy", "MultiInputPolicy" if is_dict else "MlpPolicy")
    model = getattr(library, algorithm)(policy, env, **settings)
    return model, Tape(model)


def dictate_actions(model, rollouts):
    script = (row for rollout in rollouts for row in rollout["actions"])
    shape = (model.n_envs, -1) if model.action_space.shape else -1
    is_real = type(model.policy.action_dist).__name__.startswith(("Diag", "Bernoulli"))
    dtype = torch.float32 if is_real else torch.int64
    model.policy.action_dist.sample = lambda: torch.tensor(next(script), dtype=dtype).reshape(shape)


def run_both(algorithm, make_env, drive=None, **settings):
    """Returns our model and the stock one after `drive`, having checked that they agree."""
    drive = drive or (lambda model: model.learn(3 * model.n_steps * model.n_envs, log_interval=1))
    ours, our_tape = build(pyacrl.sb3, algorithm, make_env(), **settings)
    drive(ours)
    unfinished = [] if ours.rollout_buffer.full else [{"actions": ours.rollout_buffer.actions}]
    stock, stock_tape = build(sb3, algorithm, make_env(), **settings)
    dictate_actions(stock, our_tape.rollouts + unfinished)
    drive(stock)
    assert_same_runs(our_tape, stock_tape)
    return ours, stock


def assert_same_runs(our_tape, stock_tape):
    ours, stock = our_tape.model, stock_tape.model
    assert (ours.num_timesteps, ours._n_updates) == (stock.num_timesteps, stock._n_updates)
    for mine, theirs in zip(our_tape.rollouts, stock_tape.rollouts, strict=True):
        for name in theirs:
            assert (mine[name].shape, mine[name].dtype) == (theirs[name].shape, theirs[name].dtype)
            close(mine[name], theirs[name], name)
    for tape in (our_tape, stock_tape):
        tape.model.logger.dump()
    for mine, theirs in zip(our_tape.logs, stock_tape.logs, strict=True):
        assert (mine[0], mine[2]) == (theirs[0], theirs[2])
        for key in theirs[1].keys() - {"time/fps", "time/time_elapsed"}:
            close(mine[1][key], theirs[1][key], key)
    episodes = ([(e["r"], e["l"]) for e in model.ep_info_buffer] for model in (ours, stock))
    close(*episodes)
    close(ours._last_obs, stock._last_obs)
    assert_same_weights(ours, stock)


def assert_same_weights(ours, stock):
    mine, theirs = ours.get_parameters(), stock.get_parameters()
    torch.testing.assert_close(mine["policy"], theirs["policy"], rtol=1e-4, atol=2e-5)
    mine, theirs = mine["policy.optimizer"], theirs["policy.optimizer"]
    assert mine["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(mine["state"], theirs["state"], rtol=1e-2, atol=1e-5)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Tiny networks only lose by more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
