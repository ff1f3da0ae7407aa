"""Our worker processes, each of which steps some of the envs through shared memory."""
