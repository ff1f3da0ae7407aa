"""Where native arrays live: NumPy arrays on the host, torch tensors on a CUDA device."""

import abc
import functools
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from pyacrl import machine, native

if TYPE_CHECKING:
    import torch

Array = Any  # a NumPy array or a torch tensor
Shape = tuple[int, ...]

BOOL, INT64, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any, name: str = "the array") -> np.ndarray[Any, Any]:
    """A numeric NumPy array, sharing memory where it can."""
    if type(value) is not np.ndarray and is_tensor(value):
        is_odd_float = value.itemsize < 4 and value.is_floating_point()
        value = (value.float() if is_odd_float else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype.name} values")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def to_tensor(array: Array) -> "torch.Tensor":
    """The same memory, where it lies, whatever torch's default device is."""
    import torch

    return array if is_tensor(array) else torch.from_numpy(array)


def library_of(array: Array) -> Any:
    """NumPy or torch, for code that serves both."""
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def require_fit(live: Mapping[str, Array], saved: Mapping[str, Array]) -> None:
    for name in {**live, **saved}:
        has, had = (
            f"shape {tuple(np.shape(each[name]))}" if name in each else "no place"
            for each in (live, saved)
        )
        if has != had:
            raise ValueError(f"{name} has {had} in the checkpoint, but {has} in this agent")


def copy_arrays(live: Mapping[str, Array], saved: Mapping[str, Array]) -> None:
    """Fills `live` in place, since kernels and graphs hold on to its arrays."""
    require_fit(live, saved)
    for name, array in live.items():
        values = to_numpy(saved[name])
        array[...] = array.new_tensor(values) if is_tensor(array) else values


def _inexact(name: str, dtype: np.dtype[Any]) -> ValueError:
    wanted = "only 0 and 1" if dtype == BOOL else f"whole numbers that fit {dtype.name}"
    return ValueError(f"{name} must hold {wanted}")


class Place(abc.ABC):
    """A memory that kernels work in."""

    name: str
    is_gpu: bool

    @property
    def backend(self) -> native.Backend:
        return native.cpu()

    @abc.abstractmethod
    def empty(self, shape: Shape | int, dtype: np.dtype[Any]) -> Array: ...

    @abc.abstractmethod
    def zeros(self, shape: Shape | int, dtype: np.dtype[Any]) -> Array: ...

    @abc.abstractmethod
    def memory(self) -> int: ...

    @abc.abstractmethod
    def cast(self, value: Any, dtype: np.dtype[Any], name: str) -> Array:
        """`value` as a contiguous array here, copied only if it is not one. Integers stay exact."""

    def is_capturing(self) -> bool:
        return False

    def convert(self, value: Any, dtype: np.dtype[Any], shape: Shape, name: str) -> Array:
        """`cast`, and a check of the shape. A last axis of length 1 may be present or absent."""
        is_ready = type(value) is np.ndarray and value.dtype is dtype and value.flags.carray
        array = value if is_ready and not self.is_gpu else self.cast(value, dtype, name)
        found = array.shape
        if found != shape and (*found, 1) != shape and found != (*shape, 1):
            raise ValueError(f"{name} must have shape {shape}, not {tuple(found)}")
        return array

    def require_memory(self, size: int, what: str) -> None:
        # Small requests skip the look-up, which reads files or asks the driver.
        if size > 2**26 and size > (available := self.memory()):
            raise MemoryError(
                f"{what} needs {size / 2**30:,.1f} GiB, "
                f"and {self.name} has {available / 2**30:,.1f} GiB"
            )


class Host(Place):
    name, is_gpu = "cpu", False

    def empty(self, shape: Shape | int, dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: Shape | int, dtype: np.dtype[Any]) -> Array:
        return np.zeros(shape, dtype)

    def memory(self) -> int:
        return machine.host_memory()

    def cast(self, value: Any, dtype: np.dtype[Any], name: str) -> Array:
        array = value if type(value) is np.ndarray else to_numpy(value, name)
        if array.dtype == dtype:
            flags = array.flags
            return array if flags.c_contiguous and flags.aligned else array.copy()
        with np.errstate(all="ignore"):  # an overflow becomes an infinity, which kernels refuse
            converted = to_numpy(array, name).astype(dtype, order="C")
        is_safe = dtype.kind == "f" or np.can_cast(array.dtype, dtype)
        if not is_safe and not np.array_equal(converted, array):
            raise _inexact(name, dtype)
        return converted


class Gpu(Place):
    is_gpu = True

    def __init__(self, device: "torch.device") -> None:
        import torch

        self._torch = torch
        self.device = device
        self.name = str(device)

    @functools.cached_property
    def backend(self) -> native.Backend:
        if self.device.type == "cuda" and (reason := native.cuda().check_device(self.device.index)):
            raise RuntimeError(f"pyacrl's kernels cannot run on {self.name}: {reason}")
        return native.cuda()

    def empty(self, shape: Shape | int, dtype: np.dtype[Any]) -> Array:
        return self._torch.empty(shape, dtype=torch_dtype(dtype), device=self.device)

    def zeros(self, shape: Shape | int, dtype: np.dtype[Any]) -> Array:
        return self.empty(shape, dtype).zero_()

    def memory(self) -> int:
        return int(self._torch.cuda.get_device_properties(self.device).total_memory)

    def is_capturing(self) -> bool:
        return self._torch.cuda.is_current_stream_capturing()

    def cast(self, value: Any, dtype: np.dtype[Any], name: str) -> Array:
        is_lossless = is_tensor(value) and (
            value.dtype == torch_dtype(dtype)
            or (not value.is_complex() and dtype.kind in "fb")
            or (dtype == INT64 and not value.is_floating_point() and not value.is_complex())
        )
        if not is_lossless:  # checked on the host
            return self._torch.tensor(HOST.cast(value, dtype, name), device=self.device)
        return value.detach().to(self.device, torch_dtype(dtype)).contiguous()


HOST = Host()


@functools.cache
def torch_dtype(dtype: DTypeLike) -> "torch.dtype":
    import torch

    return torch.from_numpy(np.empty(0, dtype)).dtype


def parse_device(device: "str | torch.device") -> "torch.device":
    """A torch device that exists, with its index filled in."""
    import torch

    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {device!r}; try 'cpu', 'cuda' or 'cuda:1'") from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type == "cuda":
        if not torch.cuda.is_available():
            cause = "no GPU was found" if torch.version.cuda else "this torch is a CPU-only build"
            raise RuntimeError(f"device {str(device)!r} is not available: {cause}")
        if (parsed.index or 0) >= (count := torch.cuda.device_count()):
            raise RuntimeError(f"device {str(device)!r} is not available: there are {count} GPUs")
        if parsed.index is None and not torch.cuda.current_device():  # under torchrun, a card each
            parsed = torch.device("cuda", int(os.environ.get("LOCAL_RANK") or 0) % count)
    elif parsed.type != getattr(torch.accelerator.current_accelerator(True), "type", None):
        raise RuntimeError(f"device {str(device)!r} is not available on this machine")
    return torch.empty(0, device=parsed).device


def place_of(device: "str | torch.device") -> Place:
    if device == "cpu":  # without importing torch
        return HOST
    parsed = parse_device(device)
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"native arrays live on 'cpu' or 'cuda', not on {str(device)!r}")
    return HOST if parsed.type == "cpu" else Gpu(parsed)
