"""One module per library. Each function sets a workload up and returns the Job to be timed."""
