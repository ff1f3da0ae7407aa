"""Envs with several players, who share one policy."""
