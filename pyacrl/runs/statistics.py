"""How sure a mean is, and an interquartile mean."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 10_000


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
    places = _places(half)
    low, high, least, most, std = (
        f"{x:.{places}f}"
        for x in (mean - half, mean + half, values.min(), values.max(), values.std(ddof=1))
    )
    return (
        f"{mean:.{places}f} (95% confidence interval {low} to {high}; "
        f"std {std}, min {least}, max {most})"
    )


def interquartile_mean(samples: ArrayLike) -> Any:
    """Over the last axis, less the lowest and the highest quarter, each rounded down."""
    values = np.sort(np.asarray(samples, np.float64))
    count = values.shape[-1]
    return values[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(samples: ArrayLike) -> tuple[float, float]:
    """The middle 95% of the interquartile means of resamples. The same samples give the same."""
    values = np.sort(np.asarray(samples, np.float64))
    resamples = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
    low, high = np.quantile(interquartile_mean(resamples), (0.025, 0.975))
    return float(low), float(high)


def describe_interquartile_mean(samples: ArrayLike) -> str:
    values = np.asarray(samples, np.float64)
    if np.ptp(values) == 0:
        return describe_mean(values)
    low, high = bootstrap_interval(values)
    places = _places((high - low) / 2 or np.ptp(values))
    middle, low_text, high_text = (
        f"{x:.{places}f}" for x in (interquartile_mean(values), low, high)
    )
    return f"{middle} (95% bootstrap interval {low_text} to {high_text})"


def _places(half: float) -> int:
    """Enough for two digits of a margin."""
    return max(1 - int(np.floor(np.log10(half))), 1)


def _t_quantile(freedom: int) -> float:
    # With t = sqrt(freedom) tan(a), the density of the angle a is cos(a) ** (freedom - 1).
    edges = np.linspace(0, min(np.pi / 2, 10 / np.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))
