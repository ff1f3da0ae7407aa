"""Tunes a job's settings with Optuna."""
