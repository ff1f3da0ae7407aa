"""`pyacrl eval`."""

import contextlib
from collections.abc import Sequence

from pyacrl.cli.arguments import add_playing, checkpoint_parser, open_checkpoint


def main(arguments: Sequence[str]) -> None:
    parser = checkpoint_parser("eval", "Score a saved agent.")
    add_playing(parser, episodes=100)
    parser.add_argument("--max-steps", type=int, help="of one episode")
    options = parser.parse_args(arguments)
    saved = open_checkpoint(options)
    from pyacrl.runs.statistics import describe_mean

    with contextlib.closing(saved.player(options.env)) as agent:
        play = {"seed": options.seed}
        if options.max_steps is not None:
            play["max_steps"] = options.max_steps
        result = agent.evaluate(options.episodes, deterministic=not options.stochastic, **play)
    env = options.env or saved.tree["env"]["id"] or saved.tree["env"]["name"]
    kind = "Sampled" if options.stochastic else "Greedy"
    print(f"{agent.name.upper()} after {agent.num_timesteps:,} steps, on {env}")
    print(f"{kind} return over {options.episodes} episodes: {describe_mean(result.returns)}")
    print(f"Episode length: {describe_mean(result.lengths)}")
