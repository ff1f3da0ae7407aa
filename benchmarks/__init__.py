"""pyacrl's speed beside its peers: `python -m benchmarks` and `python -m benchmarks.gpu`."""
