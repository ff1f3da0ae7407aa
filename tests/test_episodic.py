"""REINFORCE and VPG: whole episodes, and mean gradients against an MDP's exact one."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from oracle import flat_weights
from torch import nn

import pyacrl
from pyacrl.arrays import to_numpy

# [state, action, next state]; state 3 is the end. Episodes last from one step to about a hundred.
MOVES = np.array(
    [
        [[0, 0, 0, 1], [0, 0.5, 0.5, 0]],
        [[0, 0.95, 0.05, 0], [0.1, 0.8, 0, 0.1]],
        [[0, 0.6, 0, 0.4], [0, 0, 0.9, 0.1]],
    ]
)
REWARDS = np.array([[1.0, -0.5], [0.3, -0.1], [-0.4, 0.2]])
LOGITS = np.array([[0.3, 0.0], [0.5, -0.2], [-0.3, 0.4]])


class Mdp(VectorEnv):
    single_observation_space, single_action_space = Discrete(4), Discrete(2)

    def __init__(self, num_envs, mode="SameStep", limit=np.inf):
        self.num_envs, self.limit, self.steps = num_envs, limit, 0
        self.autoreset_mode = AutoresetMode(mode)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states, self.ages = np.zeros((2, self.num_envs), int)
        self.resting = np.zeros(self.num_envs, bool)
        return self.states, {}

    def step(self, actions):
        self.steps += self.num_envs
        playing, states = ~self.resting, self.states % 3
        draws = self.np_random.random((self.num_envs, 1))
        final = playing * (MOVES[states, actions].cumsum(1) > draws).argmax(1)
        self.ages += playing
        terminated, truncated = final == 3, self.ages >= self.limit
        ended = terminated | truncated
        self.ages[ended] = 0
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self.states, self.resting = final, ended
        else:
            self.states = final * ~ended
        rewards = playing * REWARDS[states, actions]
        return self.states, rewards, terminated, truncated, {"final_obs": final}


def exact(gamma=1.0, horizon=600):
    """The gradient of the expected return by the logits, and each state's value."""
    logits = torch.tensor(LOGITS, requires_grad=True)
    values, moves = torch.zeros(3).double(), torch.tensor(MOVES[..., :3])
    for _ in range(horizon):
        values = (logits.softmax(1) * (torch.tensor(REWARDS) + gamma * moves @ values)).sum(1)
    return torch.autograd.grad(values[0], logits)[0].numpy(), values.detach()


def tabular_agent(algorithm, envs, values=None, **settings):
    settings = {"gamma": 1.0, "n_steps": 8, "seed": 0, "device": "cpu"} | settings
    agent = algorithm(envs, hidden=(), learning_rate=0, **settings)
    with torch.no_grad():
        agent.policy.actor[0].weight[:, :3] = torch.tensor(LOGITS.T)
        if values is not None:
            agent.policy.critic[0].weight[0, :3] = values
    return agent


def assert_unbiased(agent, expected, iterations, precision):
    """The episodes' summed gradients match their number times the exact one, within the noise."""
    sums, counts = [], [0]
    for _ in range(iterations):
        counts.append(agent.learn(1).metrics.episodes)
        table = to_numpy(agent.optimizer.gradient)[:8].reshape(2, 4).T[:3]
        sums.append(-table * agent.config.n_steps * agent.config.num_envs)
    counts = np.diff(counts)
    errors = (np.array(sums) - counts[:, None, None] * expected) / counts.mean()
    noise = errors.std(0) / np.sqrt(iterations)
    assert (abs(errors.mean(0)) < 4.5 * noise).all()
    assert noise.max() < precision * abs(expected).max()  # or the line above would prove nothing
    return errors.std(0)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize(
    ("algorithm", "weight"),
    [("REINFORCE", "total_return"), ("REINFORCE", "reward_to_go")]
    + [("VPG", weight) for weight in ("baseline", "td_error", "n_step", "gae")],
)
def test_each_estimator_has_the_exact_gradient_as_its_mean(algorithm, weight, mode):
    gradient, values = exact()
    critic = values if algorithm == "VPG" else None
    agent = tabular_agent(getattr(pyacrl, algorithm), Mdp(512, mode), critic, weight=weight)
    assert_unbiased(agent, gradient, iterations=20, precision=0.05)


def test_a_wrong_baseline_leaves_the_mean_gradient_unchanged(engine, device):
    wrong = torch.tensor([-1.0, 3.0, 0.5])
    agent = tabular_agent(pyacrl.VPG, Mdp(512), wrong, engine=engine, device=device)
    assert_unbiased(agent, exact()[0], iterations=20, precision=0.05)


def test_one_episode_a_step_is_unbiased_too():
    """Here dividing by the number of steps, or dropping a tail, would be far off."""
    gradient, values = exact()
    agent = tabular_agent(pyacrl.VPG, Mdp(1), values, n_steps=1, weight="td_error")
    assert_unbiased(agent, gradient, iterations=800, precision=0.1)
    assert agent.metrics.episodes == 800


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_total_return_follows_the_discounted_and_time_limited_objective(mode):
    agent = tabular_agent(
        pyacrl.REINFORCE, Mdp(1024, mode, limit=4), gamma=0.7, weight="total_return"
    )
    assert_unbiased(agent, exact(0.7, horizon=4)[0], iterations=30, precision=0.01)


def test_vpg_prices_what_a_time_limit_cut_off():
    gradient, values = exact()
    policy = torch.tensor(LOGITS).softmax(1).numpy()
    flow = np.einsum("sa,san->sn", policy, MOVES[..., :3])
    visits_in_three_steps = (np.eye(3) + flow + flow @ flow)[0]
    share = visits_in_three_steps / np.linalg.inv(np.eye(3) - flow)[0]
    agent = tabular_agent(pyacrl.VPG, Mdp(1024, limit=3), values)
    assert_unbiased(agent, gradient * share[:, None], iterations=20, precision=0.03)


@pytest.mark.parametrize(("n_steps", "num_envs"), [(1, 5), (50, 1), (100, 7)])
def test_the_episodes_are_those_begun_in_n_steps_and_every_step_is_counted(n_steps, num_envs):
    agent = tabular_agent(pyacrl.REINFORCE, Mdp(num_envs), n_steps=n_steps)
    for _ in range(5):
        before, buffer = agent.num_timesteps, agent.learn(1).buffer
        lengths = buffer.valid.sum(0)
        for env, length in enumerate(lengths):
            assert buffer.valid[:length, env].all() and buffer.observations[0, env] == 0
            assert buffer.terminated[n_steps - 1 : length, env].tolist() == [False] * (
                length - n_steps
            ) + [True]
        assert agent.num_timesteps == agent.envs.steps
        assert (agent.num_timesteps - before) / num_envs <= lengths.max() + n_steps // 16


@pytest.mark.parametrize("algorithm", ["REINFORCE", "VPG"])
def test_native_episodes_of_any_length_fit(algorithm, any_back_end, engine):
    agent = getattr(pyacrl, algorithm)(
        "Pendulum-v1",
        num_envs=3,
        n_steps=70,
        hidden=(8,),
        normalize=True,
        seed=0,
        device=any_back_end,
        engine=engine,
    ).learn(1200)
    assert agent.metrics[:2] == (1200, 6) and agent.metrics.episode_length == 200
    assert float(agent.buffer.normalizer.arrays["observation_moments"][0]) == 1200


def test_an_endless_episode_is_an_error():
    envs = pyacrl.make_vec("Pendulum-v1", 2, max_episode_steps=-1)
    agent = pyacrl.REINFORCE(envs, longest_episode=300, seed=0)
    with pytest.raises(RuntimeError, match="give the env a time limit"):
        agent.learn(1)


def test_a_nan_reward_is_named_before_anything_changes(engine):
    class Faulty(Mdp):
        def step(self, actions):
            outcome = super().step(actions)
            outcome[1][2] += np.nan if self.steps == 6 * self.num_envs else 0
            return outcome

    agent = pyacrl.VPG(Faulty(4), n_steps=32, normalize=True, seed=0, engine=engine)
    before = flat_weights(agent.policy)
    with pytest.raises(ValueError, match="reward of env 2 at step 5"):
        agent.learn(1)
    assert torch.equal(flat_weights(agent.policy), before) and agent.buffer.reward_scale == 1
    assert not torch.equal(flat_weights(agent.learn(1).policy), before)


def test_reinforce_has_no_critic():
    agent = pyacrl.REINFORCE("CartPole-v1", n_steps=16, seed=0).learn(1)
    assert agent.engine == "fused" and agent.policy.critic is None
    assert np.isnan([agent.metrics.value_loss, agent.metrics.explained_variance]).all()
    with pytest.raises(TypeError, match="REINFORCE has no critic"):
        agent.value(np.zeros(4))
    with pytest.raises(TypeError, match="unknown setting 'vf_coef'"):
        pyacrl.REINFORCE("CartPole-v1", vf_coef=1)


@pytest.mark.parametrize("shared", [False, True])
def test_reinforce_leaves_a_given_critic_alone(shared, engine):
    policy = pyacrl.MlpPolicy(Box(-1, 1, (4,)), Discrete(2), shared=shared)
    actor, critic = flat_weights(policy.actor), flat_weights(policy.critic)
    pyacrl.REINFORCE("CartPole-v1", policy=policy, n_steps=16, seed=0, engine=engine).learn(1)
    assert torch.equal(flat_weights(policy.critic), critic)
    assert not torch.equal(flat_weights(policy.actor), actor)


def test_reinforce_takes_a_module_that_returns_logits_alone():
    agent = pyacrl.REINFORCE(
        lambda: gymnasium.make("CartPole-v1"), policy=nn.Linear(4, 2), n_steps=16, seed=0
    )
    assert agent.learn(1).metrics.updates == 1


def test_a_setting_of_another_weight_is_refused():
    with pytest.raises(ValueError, match="gae_lambda has no effect without weight='gae'"):
        pyacrl.VPG("CartPole-v1", gae_lambda=0.5)
