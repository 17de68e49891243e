"""What the sparse attention of DeepSeek-V3.2 and V4 share: an indexer's choice of keys."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from pyrite.shared.plan import BLOCK_QUERIES, BLOCK_SCORES
from pyrite.worker.backends.base import Array


def choose_keys(
    q: Array,
    weights: Array,
    keys: Array,
    rope: Callable[[Array, int], Array],
    offset: int,
    top_k: int,
    ratio: int = 1,
) -> Array:
    """The best `top_k` keys for each of the last queries: those that can see more than so many.

    `q` is [1, length, heads, width] and begins at `offset`. A key stands for `ratio` tokens.
    Returns None if no query has to choose.
    """
    _, length, heads, _ = q.shape
    first = max((top_k + 1) * ratio - 1 - offset, 0)
    if first >= length:
        return None
    q, keys = q.swapaxes(1, 2), keys.astype(mx.float32)
    step = max(1, min(BLOCK_SCORES // (heads * len(keys)), BLOCK_QUERIES))
    chosen: list[Array] = []
    for start in range(first, length, step):
        rows = slice(start, start + step)
        block = rope(after(chosen, q[:, :, rows]), offset + start)[0]
        visible = visible_keys(offset + start, block.shape[1], ratio)
        chosen.append(_best(block, weights[0, rows], keys[: int(visible.max())], visible, top_k))
    return mx.concatenate(chosen)


def _best(q: Array, weights: Array, keys: Array, visible: np.ndarray, top_k: int) -> Array:
    scores = q.swapaxes(0, 1).reshape(-1, q.shape[-1]).astype(mx.float32) @ keys.T
    scores = mx.maximum(scores, 0).reshape(*weights.shape, -1)
    scores = (weights[:, None] @ scores)[:, 0]  # the reference's scales change no order
    costs = mx.where(mx.array(np.arange(len(keys)) < visible), -scores, mx.inf)
    return mx.contiguous(mx.argpartition(costs, top_k - 1, axis=-1)[:, :top_k])


def visible_keys(position: int, length: int, ratio: int) -> np.ndarray:
    """A column with the number of keys that are complete at each query."""
    return np.arange(position + 1, position + length + 1)[:, None] // ratio


def after(earlier: list[Array], x: Array) -> Array:
    """Makes MLX finish one block, and free its temporaries, before it starts the next."""
    return mx.depends([x], earlier[-1:])[0] if earlier else x
