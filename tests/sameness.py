"""Exact comparisons of what envs return and of what agents have learnt."""

import numpy as np
import torch


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], [*wanted.values()]
    elif not isinstance(wanted, tuple) and getattr(wanted, "dtype", None) != np.object_:
        return np.testing.assert_array_equal(found, wanted, strict=True)
    for one, other in zip(found, wanted, strict=True):
        assert_same(one, other)


def weights(agent):
    return torch.cat([each.detach().flatten() for each in agent.policy.parameters()])
