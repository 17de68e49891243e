"""Quantizes to MLX's affine format, with each group's scale and bias found by search.

Levels spread from a group's minimum to its maximum are wasted on the tails. So several narrower
ranges are tried, each refitted by least squares and judged by its error as it would be stored,
after rounding.
"""

import contextlib
import os
from typing import Any

import ml_dtypes
import numba
import numpy as np
import platformdirs

from pyrite.shared.checkpoint.formats import Affine, Matrix
from pyrite.tools.pack.contents import GROUP

F32 = np.float32
Precision = tuple[int, F32, F32]  # mantissa bits dropped; the least normal and subnormal values

# How far inside a group's extremes to put the lowest and the highest level, in steps.
_INSETS = (-0.1, 0.35, 0.8)
# The search runs on this many groups at once, one in each SIMD lane, and they fit the L1 cache.
_LANES = 128
# One record, because LLVM vectorizes only where it can see that arrays do not overlap.
# With q a weight's level and r the remainder, the last five are sums over the group.
_FIELDS = "low high scale bias inverse best_scale best_bias best_error q qq r rq rr"
_TILE = np.dtype([("w", F32, (GROUP, _LANES)), *((name, F32, _LANES) for name in _FIELDS.split())])


def _can_cache() -> bool:
    """Have Numba keep compiled code in the user's cache folder, or else nowhere.

    Its default, and its fallback, is beside this file. pip would leave that folder behind in
    site-packages, where it hides a later editable install.
    """
    folder = platformdirs.user_cache_path("pyrite") / "numba"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    numba.config.CACHE_DIR = str(folder)
    numba.config.CACHE_LOCATOR_CLASSES = "UserProvidedCacheLocator"
    return os.access(folder, os.W_OK | os.X_OK)


_kernel = numba.njit(
    nogil=True, cache=_can_cache(), error_model="numpy", fastmath={"contract", "nsz", "nnan"}
)


def quantize(weights: np.ndarray, bits: int, dtype: np.dtype) -> Matrix:
    """Finite float32 `weights`, with scales and biases of `dtype`."""
    rows, cols = weights.shape
    groups = np.ascontiguousarray(weights).reshape(-1, GROUP)
    words = np.empty((len(groups), GROUP * bits // 32), np.uint32)
    scales, biases = np.empty((2, len(groups)), F32)
    info = ml_dtypes.finfo(dtype)
    precision = 23 - info.nmant, F32(info.smallest_normal), F32(info.smallest_subnormal)
    _quantize(groups, bits, precision, np.zeros(1, _TILE)[0], words, scales, biases)
    arrays = {"weight": words, "scales": scales.astype(dtype), "biases": biases.astype(dtype)}
    by_row = {role: array.reshape(rows, -1) for role, array in arrays.items()}
    return Matrix(Affine(bits=bits, group=GROUP), rows, cols, by_row)


@_kernel
def _quantize(
    groups: np.ndarray,
    bits: int,
    precision: Precision,
    tile: Any,
    words: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
) -> None:
    packed = np.empty((words.shape[1] + 1, _LANES), np.uint32)
    for first in range(0, len(groups), _LANES):
        count = min(_LANES, len(groups) - first)
        for n in range(count):
            group = groups[first + n]
            for i in range(GROUP):
                tile.w[i, n] = group[i]
        _search(tile, F32(2**bits - 1), precision)
        _pack(tile, bits, packed)
        for n in range(count):
            scales[first + n], biases[first + n] = tile.best_scale[n], tile.best_bias[n]
            words[first + n] = packed[:-1, n]


@_kernel
def _search(t: Any, top: F32, precision: Precision) -> None:
    for n in range(_LANES):
        t.low[n] = t.high[n] = t.w[0, n]
    for i in range(GROUP):
        for n in range(_LANES):
            t.low[n], t.high[n] = min(t.low[n], t.w[i, n]), max(t.high[n], t.w[i, n])
    for n in range(_LANES):
        t.best_scale[n], t.best_bias[n], t.best_error[n] = 0, t.low[n], np.inf
        t.scale[n], t.bias[n] = (t.high[n] - t.low[n]) / top, t.low[n]
    _try(t, top, precision)
    for below in _INSETS:
        for above in _INSETS:
            for n in range(_LANES):
                step = (t.high[n] - t.low[n]) / top
                t.scale[n] = step * (top - F32(below + above)) / top
                t.bias[n] = t.low[n] + step * F32(below)
            _try(t, top, precision)
            _try(t, top, precision)
    for n in range(_LANES):
        t.scale[n], t.bias[n] = t.best_scale[n], t.best_bias[n]
    for _ in range(3):
        _try(t, top, precision)


@_kernel
def _try(t: Any, top: F32, precision: Precision) -> None:
    """Round each scale and bias, keep them if they are the best so far, then refit them."""
    for n in range(_LANES):
        t.scale[n], t.bias[n] = _round(t.scale[n], precision), _round(t.bias[n], precision)
        t.inverse[n] = _inverse(t.scale[n])
        t.q[n] = t.qq[n] = t.r[n] = t.rq[n] = t.rr[n] = 0
    for eighth in range(GROUP // 8):
        for n in range(_LANES):
            for i in range(8):  # unrolled, so the sums stay in registers
                exact = (t.w[8 * eighth + i, n] - t.bias[n]) * t.inverse[n]
                q = _level(exact, top)
                r = exact - q
                t.q[n] += q
                t.qq[n] += q * q
                t.r[n] += r
                t.rq[n] += r * q
                t.rr[n] += r * r
    size = F32(GROUP)
    for n in range(_LANES):
        scale, bias = t.scale[n], t.bias[n]
        error = np.sqrt(t.rr[n]) * scale
        if (error < t.best_error[n]) & (t.inverse[n] > 0):
            t.best_scale[n], t.best_bias[n], t.best_error[n] = scale, bias, error
        slope = (size * t.rq[n] - t.r[n] * t.q[n]) / max(size * t.qq[n] - t.q[n] * t.q[n], F32(1))
        t.scale[n] = _round(scale + scale * slope, precision)
        t.bias[n] = bias + (scale * t.r[n] - (t.scale[n] - scale) * t.q[n]) / size


@_kernel
def _pack(t: Any, bits: int, packed: np.ndarray) -> None:
    """Write each group's levels as a little-endian bit stream."""
    packed[:] = 0
    top = F32(2**bits - 1)
    for n in range(_LANES):
        t.inverse[n] = _inverse(t.best_scale[n])
    for i in range(GROUP):
        word, shift = divmod(i * bits, 32)
        this, following = packed[word], packed[word + 1]
        for n in range(_LANES):
            q = np.int64(np.int32(_level((t.w[i, n] - t.best_bias[n]) * t.inverse[n], top)))
            this[n] |= np.uint32(q << shift)
            following[n] |= np.uint32(q << shift >> 32)


@_kernel
def _level(exact: F32, top: F32) -> F32:
    return min(max(np.rint(exact), F32(0)), top)


@_kernel
def _inverse(scale: F32) -> F32:
    return F32(1) / scale if scale > F32(1e-37) else F32(0)


@_kernel
def _round(value: F32, precision: Precision) -> F32:
    """To the type of the scales. Subnormals go up, as a scale much too small would clip."""
    dropped, least_normal, least = precision
    bits = F32(value).view(np.uint32)
    rounded = np.uint32((bits + (1 << dropped >> 1)) >> dropped << dropped).view(F32)
    return rounded if abs(value) >= least_normal else np.ceil(value / least) * least
