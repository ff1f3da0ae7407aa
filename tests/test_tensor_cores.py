"""The GPU's two matrix products on emulated warps, against float64 NumPy."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parent
ERRORS = {False: 2e-6, True: 1e-3}  # by whether one TF32 product is enough


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    library, csrc = tmp_path_factory.mktemp("warps") / "warps.so", TESTS.parent / "csrc"
    options = "-std=c++20 -shared -fPIC -pthread -w -DPYACRL_GRID"
    compiler = [os.environ.get("CXX", "c++"), *options.split(), f"-I{csrc}", f"-I{csrc}/include"]
    subprocess.run([*compiler, TESTS / "emulated_warps.cpp", "-o", library], check=True)
    return ctypes.CDLL(library)


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def as_tile(rows):
    return np.pad(rows, [(0, 0), (0, 8)], constant_values=np.nan)


def assert_close(found, expected, tf32):
    assert np.linalg.norm(found - expected) < ERRORS[tf32] * np.linalg.norm(expected)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    ("samples", "outputs", "depth"), [(128, 96, 8), (96, 64, 24), (32, 32, 64), (96, 48, 32)]
)
def test_the_forward_product(kernels, tf32, samples, outputs, depth):
    weights, bias, x = draw((outputs, depth), outputs, (depth, samples))
    y = np.zeros((outputs, samples), np.float32)
    arrays = weights, np.empty_like(weights), bias, as_tile(x), y
    kernels.forward(tf32, outputs % 32 > 0, samples, outputs, depth, *(a.ctypes for a in arrays))
    assert_close(y, weights.astype(float) @ x + bias[:, None], tf32)


@pytest.mark.parametrize(("tf32", "first"), [(False, True), (False, False), (True, False)])
@pytest.mark.parametrize(
    ("samples", "outputs", "inputs"), [(32, 64, 96), (64, 64, 24), (96, 16, 32), (128, 32, 8)]
)
def test_the_gradient_product(kernels, tf32, first, samples, outputs, inputs):
    shapes = (outputs, samples), (inputs, samples), (outputs, inputs), outputs
    delta, x, weight_sums, bias_sums = draw(*shapes)
    expected_weights = delta.astype(float) @ x.T + (0 if first else weight_sums)
    expected_bias = delta.sum(1, float) + (0 if first else bias_sums)
    arrays = as_tile(delta), as_tile(x), weight_sums, bias_sums
    is_narrow = inputs % 32 > 0 or outputs == 16
    kernels.gradient(tf32, is_narrow, samples, outputs, inputs, first, *(a.ctypes for a in arrays))
    assert_close(weight_sums, expected_weights, tf32)
    assert_close(bias_sums, expected_bias, False)
