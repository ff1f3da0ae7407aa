"""Envs that Python steps: in this process, in workers, in thread pools or as tensors."""
