"""Envs whose dynamics run in the extension."""
