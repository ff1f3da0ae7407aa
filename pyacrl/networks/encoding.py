"""How stored observations become the float32 features that a network reads."""

from pyacrl.arrays import FLOAT32, Array, Place
from pyacrl.spaces import Layout

CLIP = 10.0  # standard deviations


class Encoding:
    """One-hot for a Discrete, and standardised where there are `moments` and a `scale`."""

    def __init__(
        self, layout: Layout, place: Place, threads: int, moments: Array = None, scale: Array = None
    ) -> None:
        self.layout, self.place, self.threads, self.scale = layout, place, threads, scale
        self.mean = None if moments is None else moments[1 : 1 + layout.size]
        self.core = place.backend.Encoding(
            dtype=layout.dtype.name,
            size=layout.size,
            classes=layout.choices,
            start=layout.start,
            moments=moments,
            scale=scale,
            threads=threads,
            like=place.zeros(1, FLOAT32),
        )

    def __call__(self, observations: Array) -> Array:
        """By the kernel that rollouts and the fused engine use. `encode` is its definition."""
        layout = self.layout
        stored = self.place.cast(observations, layout.dtype, "observations")
        if stored.ndim == 0 or stored.shape[1:] != layout.shape:
            wanted = ", ".join(map(str, ("batch", *layout.shape)))
            raise ValueError(f"observations must have shape ({wanted}), not {tuple(stored.shape)}")
        features = self.place.empty((len(stored), *layout.feature_shape), FLOAT32)
        self.core.encode(stored, features)
        return features

    def travels_raw(self, device_type: str) -> bool:
        """Whether observations are bytes that should reach a device before they become floats."""
        is_elsewhere = not self.place.is_gpu and device_type != "cpu"
        return is_elsewhere and self.layout.dtype.itemsize == 1 and self.scale is None


def encode(stored: Array, layout: Layout, mean: Array, scale: Array) -> Array:
    """On tensors, in operations that can be exported. `mean` and `scale` may be None."""
    import torch

    rows = stored.reshape(stored.shape[0], layout.size)
    if layout.choices:
        rows = rows == layout.start + torch.arange(layout.choices, device=rows.device)
    elif scale is not None:
        rows = ((rows.double() - mean) * scale).float().clamp(-CLIP, CLIP)
    return rows.to(torch.float32, copy=True).reshape(rows.shape[0], *layout.feature_shape)
