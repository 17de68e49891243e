"""Bound the memory of MLX's attention, which outside its fused kernel builds every score."""

from typing import Any

import mlx.core as mx

from pyrite.worker.backends.model_code import ModelCode, replaced

MAX_SCORES = 8 << 20
_FUSED_WIDTHS = (64, 80, 128)


def attention(q: mx.array, k: mx.array, v: mx.array, *, mask: Any = None, **options: Any) -> Any:
    whole = mx.fast.scaled_dot_product_attention
    q = q.astype(k.dtype)  # or a float32 query would make a float32 copy of the cache
    (_, heads, length, width), span = q.shape, k.shape[2]
    step = max(1, MAX_SCORES // (heads * span))
    fused = mx.metal.is_available() and width == v.shape[-1] and width in _FUSED_WIDTHS
    if fused or length <= step:
        return whole(q, k, v, mask=mask, **options)
    blocks: list[mx.array] = []
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        seen = span - length + rows.stop if isinstance(mask, str) else span
        part = mask[..., rows, :] if isinstance(mask, mx.array) else mask
        # The dependency makes MLX finish one block, and free its scores, before the next.
        (queries,) = mx.depends([q[:, :, rows]], blocks[-1:])
        blocks.append(whole(queries, k[:, :, :seen], v[:, :, :seen], mask=part, **options))
    return mx.concatenate(blocks, axis=2)


# The MLX back end's models get MLX's own functions, with this one exception.
MLX_CODE = ModelCode(
    "mlx", replaced(mx, fast=replaced(mx.fast, scaled_dot_product_attention=attention))
)
