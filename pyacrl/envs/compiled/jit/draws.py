"""The methods of `np_random`. They call NumPy's own C functions, so the numbers are the same."""

import ctypes
import importlib
import math
from typing import Any

import numpy as np

from pyacrl.envs.compiled.jit.elementwise import common_shape, element, shape_of
from pyacrl.envs.compiled.jit.fields import GENERATOR
from pyacrl.envs.compiled.jit.library import as_array, numeric
from pyacrl.envs.compiled.jit.toolkit import (
    Function,
    generic,
    is_absent,
    is_array,
    is_number,
    jitable,
    llvm,
    reject,
    types,
)

# NumPy documents this module as the place to load them from.
_NUMPY = ctypes.CDLL(importlib.import_module("numpy.random._generator").__file__)
_REAL, _WHOLE = types.float64, types.int64
_INVALID = "a parameter of the distribution is out of range"
_MOST_BY_FLOYD = 10_000  # above this, NumPy may choose without replacement in another way


def _external(name: str, returns: Any, *takes: Any) -> Any:
    address = ctypes.cast(getattr(_NUMPY, f"random_{name}"), ctypes.c_void_p).value
    llvm.add_symbol(f"pyacrl_{name}", address)
    return types.ExternalFunction(f"pyacrl_{name}", returns(GENERATOR, *takes))


_standard_uniform = _external("standard_uniform", _REAL)
_standard_normal = _external("standard_normal", _REAL)
_interval = _external("interval", _WHOLE, _WHOLE)
_bounded = _external("bounded_uint64", _WHOLE, _WHOLE, _WHOLE, _WHOLE, _WHOLE)
_binomial = _external("binomial", _WHOLE, _REAL, _WHOLE, types.voidptr)
_uniform = _external("uniform", _REAL, _REAL, _REAL)


@generic
def _shape(a: Any, b: Any, size: Any) -> Function:
    if is_absent(size):
        return lambda a, b, size: common_shape(shape_of(a), shape_of(b))
    if is_number(size):
        return lambda a, b, size: _shape(a, b, (np.int64(size),))

    def checked(a: Any, b: Any, size: Any) -> Any:
        if common_shape(_shape(a, b, None), size) != size:
            raise ValueError("the parameters cannot be broadcast to the size")
        return size

    return checked


def _sampler(one: Function, scalar: type) -> Any:
    """From a draw with two parameters, one that takes arrays of them and a size."""
    one = jitable(one)

    def many(rng: Any, a: Any, b: Any, size: Any) -> Any:
        first, second = numeric(a), numeric(b)
        out: Any = np.empty(_shape(first, second, size), scalar)
        for index in np.ndindex(out.shape):
            out[index] = one(rng, element(first, index), element(second, index))
        return out

    def sample(rng: Any, a: Any, b: Any, size: Any) -> Function:
        if rng != GENERATOR:
            reject("random numbers must come from self.np_random")
        is_one = is_number(a) and is_number(b) and is_absent(size)
        return (lambda rng, a, b, size: one(rng, a, b)) if is_one else many

    return generic(sample)


def _distribution(name: str, is_valid: Function, arity: int, returns: Any = _REAL) -> Any:
    function, is_valid = _external(name, returns, *[_REAL] * arity), jitable(is_valid)
    calls = (lambda rng, a, b: function(rng, a)), (lambda rng, a, b: function(rng, a, b))
    call = jitable(calls[arity - 1])

    def one(rng: Any, a: Any, b: Any) -> Any:
        if not is_valid(a, b):
            raise ValueError(_INVALID)
        return call(rng, a, b)

    return _sampler(one, np.float64 if returns is _REAL else np.int64)


def _one_uniform(rng: Any, low: Any, high: Any) -> Any:
    width = np.float64(high) - np.float64(low)
    if not 0 <= width < math.inf:
        raise ValueError(_INVALID)
    return _uniform(rng, low, width)


def _one_integer(rng: Any, low: Any, high: Any) -> Any:
    if np.int64(low) >= np.int64(high):
        raise ValueError("low >= high")
    return _bounded(rng, np.int64(low), np.int64(high) - np.int64(low) - 1, 0, 0)


def _one_binomial(rng: Any, n: Any, p: Any) -> Any:
    if not (n >= 0 and 0 <= p <= 1):
        raise ValueError(_INVALID)
    scratch = np.zeros(32)  # more than NumPy's binomial_t
    return _binomial(rng, p, n, scratch.ctypes) + 0 * scratch.size  # keeps it alive meanwhile


_uniforms = _sampler(_one_uniform, np.float64)
_wholes = _sampler(_one_integer, np.int64)
_binomials = _sampler(_one_binomial, np.int64)
_randoms = _sampler(lambda rng, a, b: _standard_uniform(rng), np.float64)
_standard_normals = _sampler(lambda rng, a, b: _standard_normal(rng), np.float64)
_normals = _distribution("normal", lambda a, b: not b < 0, 2)
_lognormals = _distribution("lognormal", lambda a, b: not b < 0, 2)
_laplaces = _distribution("laplace", lambda a, b: not b < 0, 2)
_gammas = _distribution("gamma", lambda a, b: not (a < 0 or b < 0), 2)
_betas = _distribution("beta", lambda a, b: not (a <= 0 or b <= 0), 2)
_exponentials = _distribution("exponential", lambda a, b: not a < 0, 1)
_poissons = _distribution("poisson", lambda a, b: 0 <= a < 9e18, 1, _WHOLE)
_geometrics = _distribution("geometric", lambda a, b: 0 < a <= 1, 1, _WHOLE)


@generic
def _integers(
    rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = None, endpoint: Any = False
) -> Function:
    if not is_absent(dtype) and getattr(dtype, "dtype", None) != _WHOLE:
        reject("integers() draws otherwise for each dtype: leave it out, and use astype")
    if is_absent(high):
        return lambda rng, low, high=None, size=None, dtype=None, endpoint=False: _wholes(
            rng, 0, numeric(low) + endpoint, size
        )
    return lambda rng, low, high=None, size=None, dtype=None, endpoint=False: _wholes(
        rng, low, numeric(high) + endpoint, size
    )


@generic
def _shuffle(rng: Any, x: Any) -> Function:
    if not (isinstance(x, types.List) or (is_array(x) and x.ndim == 1)):
        reject("only one dimension can be shuffled: index with permutation(len(x))")

    def shuffle(rng: Any, x: Any) -> None:
        for i in range(len(x) - 1, 0, -1):
            j = _interval(rng, i)
            x[i], x[j] = x[j], x[i]

    return shuffle


@generic
def _permutation(rng: Any, x: Any) -> Function:
    def of_range(rng: Any, x: Any) -> Any:
        order = np.arange(np.int64(x))
        _shuffle(rng, order)
        return order

    return of_range if is_number(x) else lambda rng, x: as_array(x)[_permutation(rng, len(x))]


@jitable
def _distinct(rng: Any, count: int, size: Any) -> Any:
    """Floyd's algorithm, and then a shuffle."""
    out = np.empty(size, np.int64)
    flat = out.ravel()
    if flat.size > count:
        raise ValueError("cannot take a larger sample than the population without replacement")
    if count > _MOST_BY_FLOYD and flat.size > count // 50:
        raise ValueError("compiled code cannot choose so many: use permutation(n)[:size]")
    for i in range(flat.size):
        last = count - flat.size + i
        flat[i] = _bounded(rng, 0, last, 0, 0)
        for earlier in range(i):
            if flat[earlier] == flat[i]:
                flat[i] = last
    for i in range(flat.size - 1, 0, -1):
        j = _bounded(rng, 0, i, 0, 0)
        flat[i], flat[j] = flat[j], flat[i]
    return out


@generic
def _indices(rng: Any, count: Any, size: Any, replace: Any, p: Any) -> Function:
    def weighted(rng: Any, count: Any, size: Any, replace: Any, p: Any) -> Any:
        sums = np.cumsum(as_array(p, np.float64))
        if not replace:
            raise ValueError("compiled code cannot choose with both p and replace=False")
        if len(sums) != count or not abs(sums[-1] - 1) < 4e-4 or as_array(p).min() < 0:
            raise ValueError("p must hold a probability for each choice, and they must sum to 1")
        return np.searchsorted(sums / sums[-1], _randoms(rng, 0, 0, size), side="right")

    if not is_absent(p):
        return weighted
    if is_absent(size):
        return lambda rng, count, size, replace, p: _wholes(rng, 0, count, None)
    return lambda rng, count, size, replace, p: (
        _wholes(rng, 0, count, size) if replace else _distinct(rng, count, size)
    )


@generic
def _choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Function:
    if is_number(a):
        return lambda rng, a, size=None, replace=True, p=None: _indices(rng, a, size, replace, p)
    if is_array(a) and a.ndim > 1:  # NumPy gives a copy of the row
        return lambda rng, a, size=None, replace=True, p=None: a[
            _indices(rng, len(a), size, replace, p)
        ].copy()
    return lambda rng, a, size=None, replace=True, p=None: as_array(a)[
        _indices(rng, len(a), size, replace, p)
    ]


def _dirichlet(rng: Any, alpha: Any) -> Any:
    shares = as_array(alpha, np.float64)
    if not (shares.ndim == 1 and shares.max() >= 0.1):  # NumPy then draws in another way
        raise ValueError("compiled code needs one alpha of 0.1 or more")
    drawn, total = _gammas(rng, shares, 1.0, None), 0.0
    for each in drawn:
        total += each
    return drawn * (1.0 / total)


_PLAIN: dict[str, Function] = {
    "random": lambda rng, size=None: _randoms(rng, 0, 0, size),
    "standard_normal": lambda rng, size=None: _standard_normals(rng, 0, 0, size),
    "uniform": lambda rng, low=0.0, high=1.0, size=None: _uniforms(rng, low, high, size),
    "normal": lambda rng, loc=0.0, scale=1.0, size=None: _normals(rng, loc, scale, size),
    "lognormal": lambda rng, mean=0.0, sigma=1.0, size=None: _lognormals(rng, mean, sigma, size),
    "laplace": lambda rng, loc=0.0, scale=1.0, size=None: _laplaces(rng, loc, scale, size),
    "gamma": lambda rng, shape, scale=1.0, size=None: _gammas(rng, shape, scale, size),
    "beta": lambda rng, a, b, size=None: _betas(rng, a, b, size),
    "exponential": lambda rng, scale=1.0, size=None: _exponentials(rng, scale, 0, size),
    "poisson": lambda rng, lam=1.0, size=None: _poissons(rng, lam, 0, size),
    "geometric": lambda rng, p, size=None: _geometrics(rng, p, 0, size),
    "dirichlet": _dirichlet,
    "binomial": lambda rng, n, p, size=None: _binomials(rng, n, p, size),
}
DRAWS: dict[str, Any] = {
    **{name: jitable(draw) for name, draw in _PLAIN.items()},
    "integers": _integers,
    "choice": _choice,
    "shuffle": _shuffle,
    "permutation": _permutation,
}
