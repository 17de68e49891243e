"""MLX's products with each format, against NumPy."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from pyrite.shared.checkpoint.formats import Fp8, Matrix
from pyrite.worker.backends.cpu.kernels import encode_lossless
from pyrite.worker.backends.mlx.products import dequantize, multiply
from support import weight_formats
from support.weight_formats import BF16, COLS, E8M0, ROWS, fp8

# The CPU back end refuses tiles as narrow as these.
CASES = weight_formats.CASES | {"fp8-narrow": lambda *shape: fp8(*shape, 16, 16, E8M0)}


def on_mlx(matrix):
    return matrix._replace(arrays={role: mx.array(a) for role, a in matrix.arrays.items()})


def to_numpy(array):
    return np.array(array.astype(mx.float32))


@pytest.fixture(params=CASES)
def case(request):
    matrix, weight = CASES[request.param](ROWS, COLS)
    return on_mlx(matrix), weight


def assert_close(actual, expected, tolerance):
    assert np.linalg.norm(to_numpy(actual) - expected) < tolerance * np.linalg.norm(expected)


def test_dequantize(case):
    matrix, weight = case
    assert dequantize(matrix).dtype == mx.bfloat16
    assert_close(dequantize(matrix), weight, 0.005)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
def test_products_both_ways(case, dtype):
    matrix, weight = case
    random = np.random.default_rng(1)
    x, back = (mx.array(random.normal(size=(2, 3, n))).astype(dtype) for n in (COLS, ROWS))
    bias = mx.array(random.normal(size=ROWS) * 10).astype(mx.bfloat16)
    matrix.arrays["bias"] = bias
    assert multiply(x, matrix).dtype == dtype
    # MLX's CPU kernels for quantized weights add up in BF16.
    assert_close(multiply(x, matrix), to_numpy(x) @ weight.T + to_numpy(bias), 0.04)
    assert_close(multiply(back, matrix, transpose=False), to_numpy(back) @ weight, 0.04)


def test_only_decoded_formats_make_a_temporary(case):
    matrix, _ = case
    x = mx.ones((1, COLS), mx.float32)
    mx.eval(x, matrix.arrays)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(multiply(x, matrix))
    format, scales = matrix.format, matrix.arrays.get("scales")
    as_mxfp8 = format.kind == "fp8" and scales.dtype == mx.uint8 and format.group >= 32
    bytes_per_weight = 5 if format.decoded and not as_mxfp8 else 0.2
    assert mx.get_peak_memory() - before < bytes_per_weight * ROWS * COLS


@pytest.mark.parametrize("order", ["sorted", "shuffled", "constant"])
def test_lossless_gives_back_every_bit(order):
    bits = np.arange(65536, dtype=np.uint16)
    bits = {"sorted": bits, "shuffled": np.random.default_rng(0).permutation(bits)}.get(
        order, np.full_like(bits, 0x3F80)
    )
    bits = bits.reshape(-1, 256)
    matrix = encode_lossless(bits.view(BF16))
    for start, stop in (0, 256), (100, 130):
        decoded = dequantize(on_mlx(matrix.cut(start, stop)))
        assert np.array_equal(decoded.view(mx.uint16), bits[start:stop])


def test_every_fp8_value():
    q = np.arange(256, dtype=np.uint8).reshape(2, 128)
    arrays = {"weight": q, "scales": np.ones((1, 1), np.float32)}
    matrix = on_mlx(Matrix(Fp8(group=128, tile_rows=128), 2, 128, arrays))
    expected = q.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(to_numpy(dequantize(matrix)), expected)
