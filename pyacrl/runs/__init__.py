"""Run folders: what `pyacrl train` writes, and reading it back."""
