"""Compiles an ordinary `gymnasium.Env` with Numba. `program.JitProgram` is the way in."""
