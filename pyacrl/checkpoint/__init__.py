"""Saving an agent, and loading it to use or to go on training."""
