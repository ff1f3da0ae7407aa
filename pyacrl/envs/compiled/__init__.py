"""Envs behind the plain C interface of `pyacrl/env_abi.h`, which step on the host's threads."""
