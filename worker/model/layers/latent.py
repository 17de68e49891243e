"""DeepSeek's latent attention and its variants in other families, in little memory.

mlx-lm's DeepSeek-V2 caches every head's keys and values, nine times the latent that they come
from, and its other models build all heads' scores at once. This caches the latent alone.
"""

from typing import Any

import mlx.core as mx

from pyrite.shared.plan import BLOCK_QUERIES
from pyrite.worker.backends.base import Array
from pyrite.worker.model.layers.sparse import after, choose_keys
from pyrite.worker.model.linear import HeadLinear

# Up to this many queries, moving them into the latent space is cheaper than expanding each key.
ABSORBED_QUERIES = 128


class LatentAttention:
    def __init__(self, original: Any, keys: HeadLinear, values: HeadLinear, flipped: bool) -> None:
        """`keys` and `values` map the latent to each head's, or with `flipped`, `keys` maps back.

        The projections, norms and RoPE stay those of `original`.
        """
        self._parts, self._keys, self._values, self._flipped = original, keys, values, flipped
        self._rope = getattr(original, "rope", lambda x, offset: x)  # Kimi-Linear has none
        self._out = original.o_proj if hasattr(original, "o_proj") else original.dense

    def __call__(self, x: Array, mask: Any, cache: Any, gain: Array = None) -> Array:
        """`gain` multiplies the queries. The mask is always causal, so it is not read."""
        parts, length = self._parts, x.shape[1]
        cache, index_cache = cache.caches if hasattr(parts, "indexer") else (cache, None)
        if hasattr(parts, "q_proj"):
            q = parts.q_proj(x)
        else:
            q = parts.q_b_proj(q_latent := parts.q_a_layernorm(parts.q_a_proj(x)))
        q = q.reshape(1, length, len(self._keys), -1).transpose(0, 2, 1, 3)
        q = _times(_times(q, gain), getattr(parts, "mla_scale_q_lora", None))
        q_plain, q_rotary = q[..., : parts.qk_nope_head_dim], q[..., parts.qk_nope_head_dim :]
        q_rotary = self._rope(q_rotary, cache.offset)
        cached = self._append(x, cache)

        if index_cache and (chosen := self._choose(x, q_latent, index_cache)) is not None:
            y = self._sparse(q_plain, q_rotary, cached, chosen)
        else:
            y = self._dense(q_plain, q_rotary, cached)
        y = y.transpose(0, 2, 1, 3)
        if hasattr(parts, "g_proj"):  # Ling 3 has a gate for each head
            y = y * mx.sigmoid(parts.g_proj(x))[..., None]
        return self._out(y.reshape(1, length, -1))

    def _append(self, x: Array, cache: Any) -> Array:
        """Cache these tokens' latents, each followed by its rotary key, and return all so far."""
        parts = self._parts
        new = parts.kv_a_proj_with_mqa(x)[:, None]
        latent = parts.kv_a_layernorm(new[..., : parts.kv_lora_rank])
        latent = _times(latent, getattr(parts, "mla_scale_kv_lora", None))
        k_rotary = self._rope(new[..., parts.kv_lora_rank :], cache.offset)
        new = mx.concatenate([latent, k_rotary], axis=-1).astype(new.dtype)
        return cache.update_and_fetch(new)[0]

    def _choose(self, x: Array, q_latent: Array, cache: Any) -> Array:
        indexer, offset = self._parts.indexer, cache.offset
        new = indexer.rope(indexer.k_norm(indexer.wk(x))[:, None], offset)
        (keys,) = cache.update_and_fetch(new)
        q = indexer.wq_b(q_latent).reshape(1, x.shape[1], indexer.n_heads, -1)
        weights = indexer.weights_proj(x)
        return choose_keys(q, weights, keys[0, 0], indexer.rope, offset, indexer.index_topk)

    def _dense(self, q_plain: Array, q_rotary: Array, cached: Array) -> Array:
        if q_plain.shape[2] > ABSORBED_QUERIES:
            return self._expanded(q_plain, q_rotary, cached)
        q = self._absorb(q_plain, q_rotary)
        return self._values(self._attend(q, cached, cached[..., : self._parts.kv_lora_rank]))

    def _sparse(self, q_plain: Array, q_rotary: Array, cached: Array, chosen: Array) -> Array:
        """The last queries see only their `chosen` keys. Any before them still see all."""
        (_, heads, length, _), rank = q_plain.shape, self._parts.kv_lora_rank
        results: list[Array] = []
        if first := length - len(chosen):
            early = cached[:, :, : -len(chosen)]
            results.append(self._dense(q_plain[:, :, :first], q_rotary[:, :, :first], early))
        for start in range(0, len(chosen), BLOCK_QUERIES):
            rows = slice(first + start, first + start + BLOCK_QUERIES)
            keys = cached[0, 0][after(results, chosen[start : start + BLOCK_QUERIES])][None]
            q = self._absorb(after(results, q_plain[:, :, rows]), q_rotary[:, :, rows])
            # Each query has keys of its own, so it goes in as a group of heads that share them.
            q = q.swapaxes(1, 2).reshape(1, -1, 1, q.shape[-1])
            y = self._attend(q, keys, keys[..., :rank]).reshape(1, -1, heads, rank)
            results.append(self._values(y.swapaxes(1, 2)))
        return mx.concatenate(results, axis=2)

    def _absorb(self, q_plain: Array, q_rotary: Array) -> Array:
        return mx.concatenate([self._keys(q_plain, self._flipped), q_rotary], axis=-1)

    def _expanded(self, q_plain: Array, q_rotary: Array, cached: Array) -> Array:
        rank = self._parts.kv_lora_rank
        heads: list[Array] = []
        latent = mx.contiguous(cached[..., :rank]).astype(q_plain.dtype)
        k_rotary = cached[..., rank:].astype(q_plain.dtype)
        for number in range(len(self._keys)):
            head, latent = slice(number, number + 1), after(heads, latent)
            q = mx.concatenate([q_plain[:, head], q_rotary[:, head]], axis=-1)
            k = mx.concatenate([self._keys(latent, not self._flipped, head), k_rotary], axis=-1)
            v = self._values(latent, True, head)
            heads.append(self._attend(q, _like(k, cached), _like(v, cached)))
        return mx.concatenate(heads, axis=1)

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        mask = "causal" if q.shape[2] > 1 else None
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=self._parts.scale, mask=mask)


class GainedAttention(LatentAttention):
    """Mistral 4's, whose layers pass the gain of each position before the mask."""

    def __call__(self, x: Array, gain: Array, mask: Any, cache: Any) -> Array:  # type: ignore[override]
        return super().__call__(x, mask, cache, gain)


def _times(array: Array, factor: Any) -> Array:
    return array if factor is None else array * factor


def _like(array: Array, cached: Array) -> Array:
    """In the cache's precision, which the fast kernels want. `astype` on the CPU never narrows."""
    return array.narrowed(cached.dtype) if hasattr(array, "narrowed") else array
