"""The gated delta rule of linear attention."""

import numpy as np

from pyrite.worker.backends.cpu.jit.flow import loop
from pyrite.worker.backends.cpu.jit.memory import Array
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.threads import parallel, threaded
from pyrite.worker.backends.cpu.jit.values import Value, ceil_div, fma, minimum, where
from pyrite.worker.backends.cpu.jit.vectors import fold
from pyrite.worker.backends.cpu.kernels.elementwise import with_dense_rows

TASK_ROWS = 32  # of a head's state, which stay in the L1 cache from one token to the next


def gated_delta(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, beta: np.ndarray, state: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gives y [T, Hv, Dv] and the next state.

    q and k are [T, Hk, Dk], v is [T, Hv, Dv], beta is [T, Hv], and state is [Hv, Dv, Dk].
    The decay g is [T, Hv], or as in Kimi's delta attention, [T, Hv, Dk].
    """
    given = [with_dense_rows(array) for array in (q, k, v, g, beta, state)]
    (length, key_heads, key_size), (_, heads, size) = q.shape, v.shape
    shapes = [
        q.shape,
        q.shape,
        (length, heads, size),
        (length, heads, key_size) if g.ndim == 3 else (length, heads),
        (length, heads),
        (heads, size, key_size),
    ]
    if [array.shape for array in given] != shapes or heads % key_heads:
        raise ValueError(f"The delta rule cannot join {[array.shape for array in given]}")
    y = np.empty(v.shape, np.float32)
    after = np.empty(state.shape, np.float32) if length else given[5].copy()
    _gated_delta(key_size, g.ndim == 3)(*given, y, after)
    return y, after


@threaded
def _gated_delta(
    key_size: int,
    by_feature: bool,
    /,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    before: Array,
    y: Array,
    after: Array,
) -> None:
    heads, rows, cols = v.shape[1], v.shape[2], range(0, key_size, LANES)
    blocks, group = ceil_div(rows, TASK_ROWS), heads // q.shape[1]
    for task in parallel(heads * blocks):
        head, start = task // blocks, task % blocks * TASK_ROWS
        for t in loop(0, v.shape[0]):
            query, key = (
                [a.at(t, head // group).load(c, count=key_size - c) for c in cols] for a in (q, k)
            )
            decay = [
                g.at(t, head).load(col, count=key_size - col) if by_feature else g.at(t)[head]
                for col in cols
            ]
            rate, value, output = beta.at(t)[head], v.at(t, head), y.at(t, head)
            for row in loop(start, minimum(start + TASK_ROWS, rows)):
                source, target = before.at(head, row), after.at(head, row)
                source.address = where(t > 0, target.address, source.address)
                state = [source.load(col, count=key_size - col) for col in cols]
                state = [part * factor for part, factor in zip(state, decay, strict=True)]
                delta = (value[row] - _dot(state, key)) * rate
                state = [fma(part, delta, old) for part, old in zip(key, state, strict=True)]
                for col, part in zip(cols, state, strict=True):
                    target.store(col, part, key_size - col)
                output[row] = _dot(state, query)


def _dot(a: list[Value], b: list[Value]) -> Value:
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = fma(x, y, total)
    return fold(total)
