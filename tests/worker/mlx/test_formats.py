"""MLX's products with each format, against NumPy."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from pyrite.shared.checkpoint.formats import Format, Matrix
from pyrite.worker.backends.cpu.kernels import encode_lossless
from pyrite.worker.backends.mlx.products import dequantize, multiply

BF16 = ml_dtypes.bfloat16
ROWS, COLS = 192, 320  # a tile and a half, by two and a half


def on_mlx(matrix):
    return matrix._replace(arrays={role: mx.array(a) for role, a in matrix.arrays.items()})


def to_numpy(array):
    return np.array(array.astype(mx.float32))


def spread(scales, rows, cols):
    scales = 2.0 ** (scales - 127.0) if scales.dtype == np.uint8 else scales.astype(float)
    return scales.repeat(rows, 0).repeat(cols, 1)[:ROWS, :COLS]


def pack_bits(values, bits):
    stream = values[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    return np.packbits(stream.reshape(ROWS, -1), axis=1, bitorder="little")


def dense(random):
    weight = random.normal(size=(ROWS, COLS)).astype(BF16)
    return Format("dense"), {"weight": weight}, weight


def lossless(random):
    weight = dense(random)[2]
    return Format("lossless"), encode_lossless(weight).arrays, weight


def affine(random, bits):
    q = random.integers(2**bits, size=(ROWS, COLS), dtype=np.uint8)
    scales = (random.uniform(1, 2, (ROWS, COLS // 64)) / 2**bits).astype(BF16)
    biases = -random.uniform(0.5, 1, scales.shape).astype(BF16)
    arrays = {"weight": pack_bits(q, bits).view(np.uint32), "scales": scales, "biases": biases}
    return Format("affine", bits, 64), arrays, q * spread(scales, 1, 64) + spread(biases, 1, 64)


def mxfp4(random):
    q = random.integers(16, size=(ROWS, COLS), dtype=np.uint8)
    scales = random.integers(124, 128, (ROWS, COLS // 32), np.uint8)
    weight = q.view(ml_dtypes.float4_e2m1fn).astype(float) * spread(scales, 1, 32)
    return Format("mxfp4", group=32), {"weight": pack_bits(q, 4), "scales": scales}, weight


def fp8(random, tile, dtype):
    q = random.integers(256, size=(ROWS, COLS), dtype=np.uint8)
    q[q & 127 == 127] = 0  # NaN
    scales = random.uniform(118, 122, (-(-ROWS // tile[0]), -(-COLS // tile[1]))).astype(dtype)
    weight = q.view(ml_dtypes.float8_e4m3fn).astype(float) * spread(scales, *tile)
    return Format("fp8", group=tile[1], tile_rows=tile[0]), {"weight": q, "scales": scales}, weight


CASES = [
    (dense,),
    (lossless,),
    *[(affine, bits) for bits in (2, 3, 4, 5, 6, 8)],
    (mxfp4,),
    (fp8, (1, 32), np.uint8),
    (fp8, (128, 128), np.uint8),
    (fp8, (16, 16), np.uint8),
    (fp8, (128, 128), np.float32),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].__name__}{list(case[1:])}")
def case(request):
    make, *arguments = request.param
    format, arrays, weight = make(np.random.default_rng(0), *arguments)
    return on_mlx(Matrix(format, ROWS, COLS, arrays)), weight.astype(float)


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
    decoded = format.kind == "fp8" and (scales.dtype != mx.uint8 or format.group < 32)
    bytes_per_weight = 5 if decoded or format.kind == "lossless" else 0.2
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
    matrix = on_mlx(Matrix(Format("fp8", group=128, tile_rows=128), 2, 128, arrays))
    expected = q.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(to_numpy(dequantize(matrix)), expected)
