"""A population's agents end as they would alone, whatever befalls the others."""

import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from sameness import weights

import pyacrl
from pyacrl import A2C, PPO, REINFORCE, TRPO, Population, machine

SMALL = {"num_envs": 4, "n_steps": 32, "hidden": (16,), "device": "cpu"}


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 3)


def small(seed, env="CartPole-v1", **settings):
    return PPO(env, **SMALL | {"seed": seed, "n_epochs": 2} | settings)


def state(agent):
    """Everything in a checkpoint but the speed."""

    def plain(node):
        if isinstance(node, dict):
            return {key: plain(each) for key, each in node.items() if key != "steps_per_second"}
        return np.asarray(node).tobytes() if hasattr(node, "shape") else node

    return plain(agent.state_dict())


class GlobalNoise(gymnasium.ObservationWrapper):
    """Seeds NumPy's global stream and draws from it, as many users' envs do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        return observation + np.random.normal(0, 0.1, 4).astype(np.float32)


def mixed():
    random = np.random.default_rng(0)
    drawn = [
        small(seed, learning_rate=10 ** random.uniform(-4, -2), normalize=seed % 2 == 0)
        for seed in range(5)
    ]
    return [
        *drawn,
        small(5, "Pendulum-v1", num_envs=256, n_steps=8, batch_size=1024, hidden=(64, 64)),
        A2C("Acrobot-v1", seed=6, threads=1, **SMALL),
        REINFORCE("CartPole-v1", seed=7, **SMALL),
        TRPO("CartPole-v1", seed=8, **SMALL | {"n_steps": 256}),
        small(9, engine="torch"),
        *(small(seed, lambda: GlobalNoise(gymnasium.make("CartPole-v1"))) for seed in (10, 11)),
    ]


def test_each_agent_ends_bit_for_bit_as_it_would_alone():
    alone = [state(agent.learn(2048)) for agent in mixed()]
    threads = torch.get_num_threads()
    assert [*map(state, Population(mixed()).learn(2048))] == alone
    assert torch.get_num_threads() == threads


@pytest.mark.cuda
def test_agents_on_a_card_end_as_they_would_alone():
    def agents():
        return [small(seed, device=device) for seed in (0, 1) for device in ("cuda", "cpu")]

    alone = [state(agent.learn(2048)) for agent in agents()]
    assert [*map(state, Population(agents()).learn(2048))] == alone


@pytest.mark.parametrize(("at_once", "width"), [(None, 3), (2, 2), (1, 1)])
def test_native_agents_train_at_the_same_time_and_the_others_on_the_calling_thread(at_once, width):
    population = Population([*map(small, range(6)), small(6, engine="torch")], at_once=at_once)
    meeting, threads = threading.Barrier(width, timeout=20), {}

    def training(agent, callbacks):
        threads[agent.config.seed] = threading.current_thread()
        if agent.engine == "fused":
            meeting.wait()
        agent.learn(128, callbacks)

    population.train(training)
    assert threads.pop(6) is threading.current_thread()
    assert len({*threads.values()}) == width


def test_a_callback_runs_on_the_calling_thread_while_its_agent_rests_and_stops_that_one_alone():
    seen = {seed: [] for seed in range(4)}

    def watch(agent, metrics):
        assert threading.current_thread() is threading.main_thread()
        seen[agent.config.seed].append((metrics.steps, agent.evaluate(2).mean))
        return not (agent.config.seed == 1 and metrics.steps == 256)

    population = Population(map(small, seen)).learn(512, [watch])
    assert [agent.num_timesteps for agent in population] == [512, 256, 512, 512]
    for seed, history in seen.items():
        agent = small(seed)
        assert history == [(steps, agent.learn(128).evaluate(2).mean) for steps, _ in history]


def test_an_error_is_raised_after_the_others_have_finished():
    population = Population(map(small, range(10, 15)))
    with torch.no_grad():
        population[3].policy.actor[0].weight.fill_(torch.nan)

    def watch(agent, _):
        if agent is population[1]:
            raise KeyError("mine")

    with pytest.raises(KeyError, match=r"(?s)agent 1 .*\(seed 11\).*also failed: agent 3"):
        population.learn(512, watch)
    assert [agent.num_timesteps for agent in population] == [512, 128, 512, 0, 512]


@pytest.mark.parametrize("where", ["in a callback", "while waiting"])
def test_after_ctrl_c_no_agent_is_learning_and_learning_goes_on_to_the_same_end(where):
    def agents():
        return [small(seed, total_steps=32_000) for seed in range(5)]

    def interrupt(agent, metrics):
        if agent.config.seed == 1 and metrics.steps == 256:
            os.kill(os.getpid(), signal.SIGINT)

    def training(agent, callbacks):
        agent.learn(None, [lambda metrics: interrupt(agent, metrics), *callbacks])

    population = Population(agents())
    with pytest.raises(KeyboardInterrupt):
        population.learn(None, interrupt) if where == "in a callback" else population.train(
            training
        )
    assert not any(agent._learning.locked() for agent in population)
    assert min(agent.num_timesteps for agent in population) < 32_000
    assert [*map(state, population.learn())] == [state(agent.learn()) for agent in agents()]


def test_a_signal_saves_each_run_and_the_script_run_again_ends_as_if_unbroken(tmp_path):
    def interrupt(agent, metrics):
        if agent.config.seed == 1 and metrics.steps == 256:
            os.kill(os.getpid(), signal.SIGINT)

    def script(out, callback=None):
        options = {"out": tmp_path / out, "resume": True, "eval_every": 4096, "eval_episodes": 3}
        return Population(map(small, range(5))).learn(8192, callback, **options)

    with pytest.raises(KeyboardInterrupt):
        script("broken", interrupt)
    assert pyacrl.load(tmp_path / "broken/seed-1").num_timesteps == 256
    for seed, agent in enumerate(script("broken")):
        alone = small(seed).learn(8192)
        assert torch.equal(weights(pyacrl.load(tmp_path / f"broken/seed-{seed}")), weights(alone))
        assert agent.metrics.evaluation.mean == alone.evaluate(3).mean


def test_folders_are_numbered_unless_only_seeds_differ_and_hold_no_other_runs(tmp_path):
    population = Population([small(0), small(1, gamma=0.5)]).learn(128, out=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["agent-0", "agent-1"]
    assert population.learn(128, out=tmp_path)[1].num_timesteps == 256
    with pytest.raises(FileExistsError, match="holds the run agent-0"):
        Population([small(0), small(1)]).learn(128, out=tmp_path, resume=True)
    with pytest.raises(TypeError, match="did you mean 'eval_every'"):
        population.learn(eval_evry=5)


def test_scoring_on_an_env_that_draws_globally_gives_each_its_own_score():
    def noisy():
        return GlobalNoise(gymnasium.make("CartPole-v1"))

    options = {"eval_env": noisy, "eval_episodes": 20}
    together = Population(map(small, range(4))).learn(128, **options)
    alone = [small(seed).learn(128, **options).metrics.evaluation.mean for seed in range(4)]
    assert [agent.metrics.evaluation.mean for agent in together] == alone


@pytest.mark.parametrize("mode", ["auto", "sync"])
def test_the_command_s_seeds_are_a_population_on_native_envs_and_else_have_processes(
    run, monkeypatch, mode
):
    def train(population, *arguments):
        sizes.append(len(population))
        return real(population, *arguments)

    sizes, real = [], Population.train
    monkeypatch.setattr(Population, "train", train)
    options = f"--total-steps 1024 --eval-episodes 2 --vectorization-mode {mode}"
    code, output, _ = run(f"train CartPole-v1 --seeds 2 {options} --out a")
    assert code == 0 and sizes == ([2] if mode == "auto" else [])
    alone = PPO.from_preset("CartPole-v1", total_steps=1024, seed=1, vectorization_mode=mode)
    assert f"Seed 1: greedy return {alone.learn().evaluate(2).mean:.5g}" in output


def test_agents_that_share_what_training_changes_are_refused():
    agent, envs = small(0), pyacrl.make_vec("CartPole-v1", 4)
    with pytest.raises(ValueError, match="agents 0 and 2 share their envs"):
        Population([agent, small(1), agent])
    with pytest.raises(ValueError, match="share their envs"):
        Population([small(0, envs), small(1, envs)])
    with pytest.raises(ValueError, match="share their weights"):
        Population([agent, PPO("CartPole-v1", policy=agent.policy)])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="at least one agent"):
        Population([])
    with pytest.raises(TypeError, match="holds agents, not 'CartPole-v1'"):
        Population(["CartPole-v1"])
    with pytest.raises(TypeError, match="function of agent and metrics"):
        Population([small(0)]).learn(128, "print")
    with pytest.raises(ValueError, match="steps must be at least 0"):
        Population([small(0), small(1)]).learn(-1)
