"""The gradient trainers' update in float64, from torch's own distributions and optimisers."""

import copy

import gymnasium
import numpy as np
import torch
from torch.distributions import Categorical, Independent, Normal


def discrete_leaves(space, action):
    """Each discrete space within an action's, with its part of that action if there is one."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        keys = space.keys() if isinstance(space, gymnasium.spaces.Dict) else range(len(space))
        return [x for key in keys for x in discrete_leaves(space[key], action and action[key])]
    return [] if isinstance(space, gymnasium.spaces.Box) else [(space, action)]


def choices_of(space):
    """Of each component of a discrete action."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        return [count for leaf, _ in discrete_leaves(space, None) for count in choices_of(leaf)]
    if isinstance(space, gymnasium.spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return np.ravel(getattr(space, "nvec", getattr(space, "n", []))).tolist()


class NoiseEnv(gymnasium.Env):
    """Random observations and rewards in any spaces, with both kinds of ending."""

    def __init__(self, observation_space, action_space, masked=False):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.masked, self.masks = masked, None

    def _info(self):
        if not self.masked:
            return {}
        self.masks = [self.np_random.random(n) < 0.5 for n in choices_of(self.action_space)]
        for mask in self.masks:
            mask[self.np_random.integers(len(mask))] = True
        return {"action_mask": np.concatenate(self.masks).astype(np.int8)}

    def _observe(self):
        space = self.observation_space
        if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Box):
            return space.sample()
        if isinstance(space, gymnasium.spaces.Discrete):
            return space.start + self.np_random.integers(space.n)
        return np.asarray(self.np_random.uniform(space.low, space.high)).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self._observe(), self._info()

    def step(self, action):
        assert self.action_space.contains(
            action if isinstance(action, dict | tuple) else np.asarray(action)
        )
        if self.masked:
            chosen = np.hstack(
                [
                    np.ravel(own - getattr(leaf, "start", 0))
                    for leaf, own in discrete_leaves(self.action_space, action)
                ]
            )
            assert all(mask[i] for mask, i in zip(self.masks, chosen, strict=True))
        terminated, truncated = self.np_random.random(2) < 0.1
        outcome = self._observe(), self.np_random.normal(), bool(terminated), bool(truncated)
        return *outcome, self._info()


def flat_weights(policy):
    return torch.cat([parameter.detach().cpu().reshape(-1) for parameter in policy.parameters()])


def relative_error(found, expected):
    found, expected = (torch.as_tensor(x).detach().cpu().double() for x in (found, expected))
    return float((found - expected).norm() / expected.norm())


class Choices:
    """Independent categorical distributions, each over the actions that its mask allows."""

    def __init__(self, logits, sizes, masks):
        logits = logits if masks is None else logits.masked_fill(~masks, -1e9)
        self.parts = [Categorical(logits=part) for part in logits.split(sizes, -1)]
        self.batch_shape, self.event_shape = logits.shape[:-1], (len(sizes),)

    def log_prob(self, actions):
        actions = actions.reshape(*self.batch_shape, -1)
        return sum(part.log_prob(actions[..., k]) for k, part in enumerate(self.parts))

    def entropy(self):
        return sum(part.entropy() for part in self.parts)


class Both:
    def __init__(self, choices, normal):
        self.choices, self.normal, self.count = choices, normal, len(choices.parts)
        self.batch_shape, self.event_shape = normal.batch_shape, (-1,)

    def log_prob(self, actions):
        of_choices = self.choices.log_prob(actions[..., : self.count].long())
        return of_choices + self.normal.log_prob(actions[..., self.count :])

    def entropy(self):
        return self.choices.entropy() + self.normal.entropy()


def distribution_and_values(policy, features, sizes=(), masks=None):
    *outputs, values = policy(features)
    if getattr(policy, "critic", True) is None:
        outputs, values = [*outputs, values], None
    if len(outputs) == 3:
        normal = Independent(Normal(outputs[1], outputs[2].exp()), 1)
        return Both(Choices(outputs[0], sizes, masks), normal), values
    if len(sizes) > 1 or masks is not None:
        return Choices(outputs[0], sizes, masks), values
    if len(outputs) == 1:
        return Categorical(logits=outputs[0]), values
    return Independent(Normal(outputs[0], outputs[1].exp()), 1), values


class ReferenceLearner:
    def __init__(self, agent):
        self.config = config = agent.config
        self.is_ppo = agent.name == "ppo"
        self.sizes = choices_of(agent.envs.single_action_space)
        self.policy = copy.deepcopy(agent.policy).cpu().double()
        kind = torch.optim.Adam if config.optimizer == "adam" else torch.optim.RMSprop
        self.optimizer = kind(
            self.policy.parameters(), config.learning_rate, eps=config.optimizer_eps
        )

    def replay(self, state, starts, kept):
        """A recurrent policy on these sequences, as a function of their observations."""

        def run(features):
            outputs = self.policy(features, state.double(), starts)[:-1]
            return [
                x if kept is None or (len(outputs) > 2 and x is outputs[-2]) else x[kept]
                for x in outputs
            ]

        return run

    def loss(self, batch, clip_range):
        config, batch = self.config, batch.to("cpu")
        features, actions, old_log_probs, old_values, advantages, returns = (
            tensor.double() if tensor.is_floating_point() else tensor for tensor in batch[:6]
        )
        policy = self.policy if batch.sequences is None else self.replay(*batch.sequences)
        distribution, values = distribution_and_values(
            policy, features, self.sizes, batch.action_masks
        )
        shape = distribution.batch_shape + distribution.event_shape
        log_probs = distribution.log_prob(actions.reshape(shape))
        if config.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratios = (log_probs - old_log_probs).exp()
        gains = log_probs * advantages
        if self.is_ppo:
            gains = torch.min(
                ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages
            )
            if limit := config.clip_range_vf:
                values = old_values + (values - old_values).clamp(-limit, limit)
        terms = {
            "policy_loss": -gains.mean(),
            "entropy": distribution.entropy().mean(),
            "approx_kl": (ratios - 1 - ratios.log()).mean(),
            "clip_fraction": ((ratios - 1).abs() > clip_range).double().mean(),
        }
        total = terms["policy_loss"] - config.ent_coef * terms["entropy"]
        if values is not None:
            terms["value_loss"] = ((returns - values) ** 2).mean()
            total = total + config.vf_coef * terms["value_loss"]
        return total, {name: term.item() for name, term in terms.items()}

    def update(self, batches, learning_rate, clip_range):
        """Returns the mean of each metric. `gradient` is left as the last minibatch's."""
        self.optimizer.param_groups[0]["lr"] = learning_rate
        seen, norms = [], []
        for batch in batches:
            total, terms = self.loss(batch, clip_range)
            seen.append(terms)
            if terms["approx_kl"] > 1.5 * (getattr(self.config, "target_kl", None) or np.inf):
                break
            self.optimizer.zero_grad()
            total.backward()
            self.gradient = torch.cat([p.grad.reshape(-1) for p in self.policy.parameters()])
            limit = self.config.max_grad_norm or np.inf
            norms.append(float(torch.nn.utils.clip_grad_norm_(self.policy.parameters(), limit)))
            self.optimizer.step()
        means = {name: np.mean([terms[name] for terms in seen]) for name in seen[0]}
        return means | {"grad_norm": np.mean(norms), "updates": len(norms)}
