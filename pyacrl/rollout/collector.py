"""Fills a buffer with one rollout."""

from pyacrl.rollout.actors import Actor, FusedActor
from pyacrl.rollout.buffer import RolloutBuffer
from pyacrl.rollout.sources import NativeSource, Source


def collect(actor: Actor, source: Source, buffer: RolloutBuffer) -> None:
    actor.prepare()
    if isinstance(actor, FusedActor) and isinstance(source, NativeSource):
        buffer.core.collect(
            actor.network, source.envs.core, source.observations, source.final_observations
        )
        return
    for t in range(buffer.n_steps):
        source.observe(t)
        actor.act(t)
        final = source.step(t)
        if final is not None:  # a time limit is no ending, so the critic prices what was cut off
            actor.values(final, buffer.final_values[t], needed=buffer.truncated[t])
            buffer.core.invalidate_nonfinite(final, buffer.final_values[t])
    actor.value_last(source.observations)
    buffer.core.invalidate_nonfinite(source.observations, buffer.last_values)
