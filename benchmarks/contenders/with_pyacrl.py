"""pyacrl."""

from contextlib import closing
from functools import partial
from typing import Any

import pyacrl
from benchmarks.contenders import inputs
from benchmarks.timing import Done, Job, Learner, repeat
from benchmarks.worker import undo
from benchmarks.workloads import GAE_LAMBDA, GAMMA, Workload


def make_agent(workload: Workload, seed: int = 0, algorithm: str = "PPO", **options: Any) -> Any:
    return getattr(pyacrl, algorithm)(
        workload.env_id,
        num_envs=workload.num_envs,
        hidden=workload.hidden,
        seed=seed,
        **workload.settings,
        **workload.memory,
        **({"shared": True, "sequence_length": workload.n_steps} if workload.recurrent else {}),
        **{"device": "cpu", "engine": "fused", "activation": workload.activation} | options,
    )


def learner(workload: Workload, seed: int = 0, algorithm: str = "PPO", **options: Any) -> Learner:
    agent = make_agent(workload, seed, algorithm, **options)

    def job(rollouts: int) -> None:
        expected = agent.num_timesteps + rollouts * workload.steps
        agent.learn(rollouts * workload.steps)
        assert agent.num_timesteps == expected

    return job, agent.predict


def ppo(workload: Workload, **options: Any) -> Job:
    return learner(workload, **options)[0]


def _counting(agents: list[Any], learn: Job, unit: int) -> Job:
    """Counts the steps that were really taken: a rollout's number of them may vary."""
    for agent in agents:
        undo.callback(agent.close)

    def job(units: int) -> Done:
        before = sum(agent.num_timesteps for agent in agents)
        learn(units * unit // len(agents))
        return Done((sum(agent.num_timesteps for agent in agents) - before) / unit)

    return job


def training(
    workload: Workload, rollouts: int = 1, learning: dict[str, Any] | None = None, **options: Any
) -> Job:
    """`rollouts` make a unit of work, and `learning` holds keywords for `learn`."""
    agent = make_agent(workload, **{"engine": "auto"} | options)
    return _counting([agent], partial(agent.learn, **learning or {}), rollouts * workload.steps)


def population(workload: Workload, rollouts: int = 1, saves: bool = False, **options: Any) -> Job:
    agents = [make_agent(workload, seed, **options) for seed in range(workload.agents)]
    learn = partial(pyacrl.Population(agents).learn, out=inputs.folder() if saves else None)
    return _counting(agents, learn, rollouts * workload.steps)


def general_preset(env: str, unit: int, total_steps: int) -> Job:
    agent = pyacrl.PPO.from_preset(inputs.maker(env), total_steps=total_steps, seed=0, device="cpu")
    return _counting([agent], agent.learn, unit)


def whole_run(env: str, algorithm: str, saves: bool, **settings: Any) -> Job:
    """From a new agent to the end of its budget."""
    kind = getattr(pyacrl, algorithm)
    make = partial(kind if settings else kind.from_preset, env, seed=0, device="cpu", **settings)

    def run() -> None:
        with closing(make()) as agent:
            agent.learn(out=inputs.folder() if saves else None)

    return repeat(run)


def call(workload: Workload, name: str, count: int = 0, is_served: bool = False) -> Job:
    """`count` is of observations or of episodes."""
    agent, path = make_agent(workload), inputs.folder() / "agent"
    agent.save(path)
    player = pyacrl.load_policy(path) if is_served else agent
    observations = inputs.observations(agent.envs.single_observation_space, count)
    calls = {
        "make": partial(make_agent, workload),
        "predict": partial(player.predict, observations, deterministic=True),
        "evaluate": partial(agent.evaluate, count),
        "save": partial(agent.save, path),
        "load": partial(pyacrl.load, path),
    }
    return repeat(calls[name])


def step(workload: Workload, **options: Any) -> Job:
    envs = pyacrl.make_vec(workload.env_id, num_envs=workload.num_envs, device="cpu", **options)
    return inputs.random_stepping(envs)


def compiled_step(workload: Workload) -> Job:
    envs = pyacrl.make_vec(workload.env_id, workload.num_envs, vectorization_mode="jit", threads=1)
    return inputs.random_stepping(envs)


def seeding(workload: Workload) -> Job:
    return repeat(lambda: pyacrl.make_vec(workload.env_id, workload.num_envs).reset(seed=0))


def gae(workload: Workload, **options: Any) -> Job:
    # No `out=`: the peers allocate their results too.
    arrays = inputs.rollout(workload)
    return repeat(partial(pyacrl.gae, *arrays, gamma=GAMMA, gae_lambda=GAE_LAMBDA, **options))
