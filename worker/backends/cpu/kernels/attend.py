"""Scaled dot-product attention over a KV cache that is read in place."""

import functools

import ml_dtypes
import numpy as np

from pyrite.shared.errors import PyriteError
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET, thread_count
from pyrite.worker.backends.cpu.jit.values import BF16, F32, ceil_div
from pyrite.worker.backends.cpu.kernels import attend_many, attend_one
from pyrite.worker.backends.cpu.kernels.attend_one import CHUNK, Heads
from pyrite.worker.backends.cpu.kernels.elementwise import with_dense_rows
from pyrite.worker.backends.cpu.kernels.tiles import tile_shape

MAX_HEAD_SIZE = 2048  # a task keeps its queries and a block of keys on the stack
_KINDS = {np.dtype(ml_dtypes.bfloat16): BF16, np.dtype(np.float32): F32}


def attention(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scale: float,
    *,
    causal: bool = True,
    window: int = 0,
    sinks: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    bulk: bool = False,
) -> np.ndarray:
    """q [H, L, Dk], keys [Hkv, S, Dk] and values [Hkv, S, Dv] give [H, L, Dv].

    The queries are the last L of the S positions. `window` hides what is that many positions or
    more before a query, `sinks` [H] are extra logits, and `mask` [L, S] is false where hidden.
    A query that sees nothing gives zeros. With `bulk`, a lone query is computed as in a chunk.
    """
    (count, length, key_size), (kv_count, span, value_size) = q.shape, values.shape
    dtype = keys.dtype if keys.dtype in _KINDS else np.dtype(np.float32)
    q = with_dense_rows(q)
    keys, values = with_dense_rows(keys, dtype), with_dense_rows(values, dtype)
    sinks = _no_sinks(count) if sinks is None else np.ascontiguousarray(sinks, np.float32)
    if keys.shape != (kv_count, span, key_size) or count % kv_count or sinks.shape != (count,):
        raise ValueError(
            f"Attention cannot join {q.shape}, {keys.shape}, {values.shape}, {sinks.shape}"
        )
    if key_size > MAX_HEAD_SIZE or value_size > MAX_HEAD_SIZE:
        raise PyriteError(
            f"The CPU back end takes attention heads of up to {MAX_HEAD_SIZE}. Use another model."
        )
    if mask is not None:
        mask = with_dense_rows(np.broadcast_to(mask, (length, span)), np.dtype(bool))
    heads = Heads(_KINDS[dtype], key_size, value_size, mask is not None)
    given = (q, keys, values, sinks if mask is None else mask, sinks, scale)
    out, group = np.empty((length, count, value_size), np.float32), count // kv_count
    seen = min(window or span, span)
    if length == 1 and not bulk:
        together = 4 if group % 4 == 0 and TARGET.wide else 2 if group % 2 == 0 else 1
        partial = np.empty((count, ceil_div(seen, CHUNK), value_size + 2), np.float32)
        attend_one.attend(heads, together)(*given, span - seen, partial, out)
    else:
        # Large tasks copy each block of keys less often, as long as there are enough to share.
        width = tile_shape()[1]
        tiles = kv_count * ceil_div(length * group, width * LANES)
        task_tiles = max(1, min(tiles // (4 * thread_count()), attend_many.TASK_PANELS // width))
        attend_many.attend(heads)(*given, seen - 1, 0 if causal else length, task_tiles, out)
    return out.transpose(1, 0, 2)


@functools.cache
def _no_sinks(count: int) -> np.ndarray:
    return np.full(count, -np.inf, np.float32)
