"""Matrices in each weight format, each with the exact weights that it stands for."""

from functools import partial

import ml_dtypes
import mlx.core as mx
import numpy as np

from pyrite.shared.checkpoint.formats import DENSE, MXFP4, Affine, Fp8, Matrix
from pyrite.worker.backends.cpu.kernels import encode_lossless

E8M0 = ml_dtypes.float8_e8m0fnu
BF16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dense(rows, cols, dtype=BF16, seed=1):
    weight = normal(rows, cols, seed=seed).astype(dtype)
    return Matrix(DENSE, rows, cols, {"weight": weight}), weight.astype(np.float64)


def lossless(rows, cols):
    matrix, exact = dense(rows, cols)
    return encode_lossless(matrix.arrays["weight"]), exact


def affine(rows, cols, bits, group, dtype=BF16):
    format = Affine(bits=bits, group=group)
    codes, *factors = mx.quantize(mx.array(normal(rows, cols)), group, bits)
    scales, biases = (np.array(each).astype(dtype) for each in factors)
    exact = mx.dequantize(
        codes, *(mx.array(a.astype(np.float32)) for a in (scales, biases)), group, bits
    )
    arrays = {"weight": np.array(codes), "scales": scales, "biases": biases}
    return Matrix(format, rows, cols, arrays), np.array(exact, np.float64)


def mxfp4(rows, cols):
    codes, scales = mx.quantize(mx.array(normal(rows, cols)), mode="mxfp4")
    exact = mx.dequantize(codes, scales, mode="mxfp4").astype(mx.float32)
    arrays = {"weight": np.array(codes).view(np.uint8), "scales": np.array(scales)}
    return Matrix(MXFP4, rows, cols, arrays), np.array(exact, np.float64)


def fp8(rows, cols, tile_rows, group, dtype):
    rng = np.random.default_rng(0)
    codes = rng.choice(np.setdiff1d(range(256), [0x7F, 0xFF]), (rows, cols)).astype(np.uint8)
    scales = rng.uniform(0.001, 0.1, (-(-rows // tile_rows), -(-cols // group))).astype(dtype)
    spread = scales.astype(np.float64).repeat(tile_rows, 0).repeat(group, 1)[:rows, :cols]
    arrays = {"weight": codes, "scales": scales.view(np.uint8) if scales.itemsize == 1 else scales}
    exact = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * spread
    return Matrix(Fp8(group=group, tile_rows=tile_rows), rows, cols, arrays), exact


ROWS, COLS = 192, 320  # a tile of FP8 and a half, by two and a half
# Functions of the rows and columns. The tests of checkpoints and of both back ends run them all.
CASES = {
    "dense": dense,
    "lossless": lossless,
    **{f"affine-{bits}": partial(affine, bits=bits, group=64) for bits in (2, 3, 4, 5, 6, 8)},
    "mxfp4": mxfp4,
    "mxfp8": partial(fp8, tile_rows=1, group=32, dtype=E8M0),
    "fp8-e8m0": partial(fp8, tile_rows=128, group=128, dtype=E8M0),
    "fp8-f32": partial(fp8, tile_rows=128, group=128, dtype=np.float32),
}
