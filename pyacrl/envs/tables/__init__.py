"""Finite MDPs, as arrays."""
