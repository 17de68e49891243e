"""Products with each weight format, on MLX arrays that may be views of the pool."""

import math
from typing import Any

import mlx.core as mx

from pyrite.shared.checkpoint.formats import Affine, Dense, Fp8, Lossless, Matrix, Mxfp4

_MX_GROUP = 32  # the weights that share a scale in MLX's mxfp4 and mxfp8
# For each byte: how many bits are set, and in nibble n, how many of them are below bit n.
_ONES = mx.array([byte.bit_count() for byte in range(256)], mx.uint32)
_RANKS = mx.array(
    [sum((byte % 2**n).bit_count() << 4 * n for n in range(8)) for byte in range(256)], mx.uint32
)


def multiply(x: mx.array, matrix: Matrix, transpose: bool = True) -> mx.array:
    """`x @ W.T + bias`, or `x @ W` without `transpose`, of the type that MLX would give."""
    # MLX promotes the narrower operand, which would copy the weights: so x takes their type.
    if native := _native(matrix):
        dtype = native["scales"].dtype if "biases" in native else x.dtype
        y = mx.quantized_matmul(x.astype(dtype), _words(matrix), **native, transpose=transpose)
    else:
        weight = dequantize(matrix, x.dtype)
        y = x.astype(weight.dtype) @ (weight.T if transpose else weight)
    if y.dtype.size < x.dtype.size:
        y = y.astype(x.dtype)
    if transpose and "bias" in matrix.arrays:
        y = y + matrix.arrays["bias"].astype(y.dtype)
    return y


def dequantize(matrix: Matrix, dtype: mx.Dtype = mx.bfloat16) -> mx.array:
    """The weights in their own float type, or in `dtype` for mxfp4 and fp8, which have none."""
    if native := _native(matrix):
        return mx.dequantize(_words(matrix), **native, dtype=None if "biases" in native else dtype)
    match matrix.format:
        case Dense():
            return matrix.arrays["weight"]
        case Lossless():
            return _decode_lossless(matrix)
        case Fp8():
            return _decode_fp8(matrix, dtype)
    raise NotImplementedError(matrix.format)


def _words(matrix: Matrix) -> mx.array:
    return matrix.arrays["weight"].view(mx.uint32)


def _native(matrix: Matrix) -> dict[str, Any]:
    """The arguments with which MLX's quantized kernels read the matrix, if they can."""
    format, _, cols, arrays = matrix
    scales = arrays.get("scales")
    match format:
        case Affine(bits=bits, group=group):
            return {"scales": scales, "biases": arrays["biases"], "group_size": group, "bits": bits}
        case Mxfp4():
            return {"scales": scales, "mode": "mxfp4"}
        case Fp8(group=group) if math.gcd(group, cols) % _MX_GROUP == 0:
            if arrays["scales"].dtype == mx.uint8:
                return {"scales": _spread_scales(matrix, _MX_GROUP), "mode": "mxfp8"}
    return {}


def _spread_scales(matrix: Matrix, step: int) -> mx.array:
    """An fp8 matrix's scales, with one for each `step` weights of each row."""
    format, rows, cols, arrays = matrix
    scales, group, tile_rows = arrays["scales"], format.group, format.tile_rows
    if (tile_rows, group) == (1, step):
        return scales
    by_column = mx.repeat(scales, group // step, axis=1)[:, : cols // step]
    return mx.repeat(by_column, tile_rows, axis=0)[:rows]


def _decode_fp8(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    step = math.gcd(matrix.format.group, matrix.cols)
    scales = _spread_scales(matrix, step)
    if scales.dtype == mx.uint8:
        scales = (scales.astype(mx.uint32) << 23).view(mx.float32)
    weight = matrix.arrays["weight"].reshape(matrix.rows, -1, step)
    return _scaled_e4m3(weight, scales[..., None], mx.array(0, dtype)).reshape(matrix.rows, -1)


@mx.compile
def _scaled_e4m3(weight: mx.array, scales: mx.array, like: mx.array) -> mx.array:
    # By arithmetic, since `mx.from_fp8` does not fuse and would write the weights twice.
    bits = weight.astype(mx.int32)
    exponent, mantissa = bits >> 3 & 15, bits & 7
    size = mx.where(exponent == 0, 2 * mantissa, (8 + mantissa) << exponent).astype(mx.float32)
    size = mx.where((bits & 127) == 127, math.nan, size)
    return (mx.where(bits > 127, -size, size) / 1024 * scales).astype(like.dtype)


def _decode_lossless(matrix: Matrix) -> mx.array:
    """One fused pass over the weights, after a scan and gathers that are an eighth as long.

    Each byte of a plane covers 8 weights. The scan finds where their escapes begin, and a gather
    takes the 8 bytes from there as one word, in which each weight finds its own by its rank.
    """
    _, rows, cols, arrays = matrix
    codes = arrays["codes"].reshape(rows, -1, 3, 8, 1)
    low, middle, high = (codes[:, :, bit] for bit in range(3))
    escaped = low & middle & high
    before = mx.cumsum(_ONES[escaped].reshape(rows, -1), axis=1, inclusive=False)
    firsts = before + (arrays["starts"] - arrays["starts"][0])[:, None]
    escapes = mx.pad(arrays["escapes"], (0, 8))
    windows = mx.as_strided(escapes, (escapes.size - 7, 8), (1, 1))
    # MLX does not check a gather's bounds, and a wrong `starts` must not read past them.
    words = windows[mx.minimum(firsts, escapes.size - 8)].view(mx.uint64)
    bits = _assemble(
        arrays["weight"].reshape(rows, -1, 8, 8),
        arrays["bases"].reshape(rows, 1, 1, 1),
        (low, middle, high),
        words.reshape(escaped.shape),
        _RANKS[escaped],
        mx.arange(8, dtype=mx.uint8),
    )
    return bits.view(mx.bfloat16).reshape(rows, cols)


@mx.compile
def _assemble(
    weight: mx.array,
    base: mx.array,
    planes: tuple[mx.array, ...],
    word: mx.array,
    ranks: mx.array,
    place: mx.array,
) -> mx.array:
    # MLX fuses only about ten operations deep, which is why the ranks come from a table.
    low, middle, high = (plane >> place & 1 for plane in planes)
    escape = (word >> 8 * (ranks >> 4 * place & 7)).astype(mx.uint8)
    exponent = mx.where(low & middle & high, escape, base + low + (2 * middle + 4 * high))
    wide = weight.astype(mx.uint16)
    return exponent.astype(mx.uint16) << 7 | ((wide & 128) << 8 | wide & 127)
