"""How sure a mean is."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def margin(samples: ArrayLike) -> Any:
    """Half the width of Student's 95% interval for the mean over axis 0, of two or more."""
    values = np.asarray(samples, np.float64)
    return _t_quantile(len(values) - 1) * values.std(0, ddof=1) / np.sqrt(len(values))


def describe_mean(samples: ArrayLike) -> str:
    values = np.asarray(samples, np.float64)
    mean, spread = values.mean(), np.ptp(values)
    if len(values) == 1:
        return f"{mean:.5g}"
    if spread == 0:
        return f"{mean:.5g} (all the same)"
    half = margin(values)
    places = max(1 - int(np.floor(np.log10(half))), 1)  # two digits of the margin
    low, high, least, most, std = (
        f"{x:.{places}f}"
        for x in (mean - half, mean + half, values.min(), values.max(), values.std(ddof=1))
    )
    return (
        f"{mean:.{places}f} (95% confidence interval {low} to {high}; "
        f"std {std}, min {least}, max {most})"
    )


def _t_quantile(freedom: int) -> float:
    # With t = sqrt(freedom) tan(a), the density of the angle a is cos(a) ** (freedom - 1).
    edges = np.linspace(0, min(np.pi / 2, 10 / np.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))
