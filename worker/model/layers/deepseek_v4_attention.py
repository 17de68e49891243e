"""DeepSeek-V4's attention: a short window of tokens, and compressed entries for all before it.

One vector for each token or entry is both the key and the value of every head. Queries go
through in blocks, each against only the keys that it can see, so no score matrix grows with
both the chunk and the context.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache
from mlx_lm.models.rope_utils import YarnRoPE

from pyrite.shared.plan import BLOCK_QUERIES
from pyrite.worker.backends.base import Array
from pyrite.worker.model.layers.deepseek_v4_args import INDEXED_RATIO, ModelArgs
from pyrite.worker.model.layers.sparse import after, choose_keys, visible_keys

_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")
# The places in a layer's state, which does not grow with the context.
POSITION, WINDOW, TAIL, INDEX_TAIL = range(4)


class Rope(nn.Module):
    """Rotates the last features, where MLX's rotates the first: the others get no speed."""

    def __init__(self, args: ModelArgs, width: int, compressed: bool) -> None:
        super().__init__()
        scaling = (compressed and args.rope_scaling) or {}
        periods = YarnRoPE(
            args.qk_rope_head_dim,
            base=args.compress_rope_theta if compressed else args.rope_theta,
            scaling_factor=scaling.get("factor", 1),
            **{key: scaling[key] for key in _YARN if key in scaling},
        )._freqs
        still = mx.full((width - args.qk_rope_head_dim) // 2, mx.inf)
        self._periods = mx.concatenate([still, periods])

    def __call__(self, x: Array, offset: int, step: float = 1.0) -> Array:
        """Row `i` is at the position `(offset + i) * step`."""
        options = {"traditional": True, "base": None, "freqs": self._periods}
        return mx.fast.rope(x, x.shape[-1], scale=step, offset=offset, **options)


class GroupedLinear(nn.Linear):
    """Block-diagonal: each group of outputs sees its own group of inputs.

    The loader replaces it with one of Pyrite's linear layers, which computes the product.
    """

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__(inputs // groups, outputs, bias=False)
        self.group_rows = outputs // groups


class Compressor(nn.Module):
    """Pools each `ratio` tokens into one entry, with a learned softmax for each feature."""

    def __init__(self, args: ModelArgs, ratio: int, width: int) -> None:
        super().__init__()
        self.ratio, self.width, self.overlap = ratio, width, int(ratio == INDEXED_RATIO)
        features = (1 + self.overlap) * width
        self.wkv = nn.Linear(args.hidden_size, features, bias=False)
        self.wgate = nn.Linear(args.hidden_size, features, bias=False)
        self.ape = mx.zeros((ratio, features))
        self.norm = nn.RMSNorm(width, args.rms_norm_eps)
        self.rope = Rope(args, width, compressed=True)

    def __call__(self, x: Array, offset: int, tail: Array, entries: Any) -> Array:
        """Append to `entries`, and return the new tail: the rows that later groups need."""
        rows = mx.concatenate([self.wkv(x), self.wgate(x)], axis=-1)[0].astype(mx.float32)
        if tail is None:  # the first group has none before it to overlap
            nothing = np.array([0, -np.inf], np.float32).repeat(rows.shape[1] // 2)
            tail = mx.array(np.tile(nothing, (self.overlap * self.ratio, 1)))
        rows = mx.concatenate([tail, rows])
        whole = len(rows) // self.ratio
        if count := whole - self.overlap:
            pooled = self._pool(rows[: whole * self.ratio].reshape(whole, self.ratio, 2, -1))
            new = self.rope(self.norm(pooled)[None, None], offset // self.ratio, self.ratio)
            entries.update_and_fetch(new.astype(x.dtype))
        return mx.contiguous(rows[count * self.ratio :])

    def _pool(self, groups: Array) -> Array:
        values, gates = groups[:, :, 0], groups[:, :, 1] + self.ape
        if self.overlap:  # the first half of a token's features goes to the next group
            values, gates = (
                mx.concatenate([part[:-1, :, : self.width], part[1:, :, self.width :]], axis=1)
                for part in (values, gates)
            )
        return (values * mx.softmax(gates, axis=1)).sum(axis=1)


class Indexer(nn.Module):
    """Chooses the entries that a query attends to, with small keys of its own."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.heads, self.top_k = args.index_n_heads, args.index_topk
        self.compressor = Compressor(args, INDEXED_RATIO, args.index_head_dim)
        self.wq_b = nn.Linear(args.q_lora_rank, self.heads * args.index_head_dim, bias=False)
        self.weights_proj = nn.Linear(args.hidden_size, self.heads, bias=False)

    def __call__(self, x: Array, latent: Array, offset: int, state: Any, entries: Any) -> Array:
        """The choices of the last queries: those that can see more entries than they may have."""
        length = x.shape[1]
        state[INDEX_TAIL] = self.compressor(x, offset, state[INDEX_TAIL], entries)
        # Even if no query must choose: sequences share reads only while they do the same products.
        q, weights = self.wq_b(latent), self.weights_proj(x)
        if (stop := offset + length) < INDEXED_RATIO:
            return None
        q, keys = q.reshape(1, length, self.heads, -1), entries.span(0, stop)[0][0, 0]
        rope = self.compressor.rope
        return choose_keys(q, weights, keys, rope, offset, self.top_k, INDEXED_RATIO)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs, ratio: int) -> None:
        super().__init__()
        self.heads, self.window, self.ratio = args.num_attention_heads, args.sliding_window, ratio
        self.scale, self.eps = args.head_dim**-0.5, args.rms_norm_eps
        all_heads, grouped = self.heads * args.head_dim, args.o_groups * args.o_lora_rank
        self.wq_a = nn.Linear(args.hidden_size, args.q_lora_rank, bias=False)
        self.q_norm = nn.RMSNorm(args.q_lora_rank, self.eps)
        self.wq_b = nn.Linear(args.q_lora_rank, all_heads, bias=False)
        self.wkv = nn.Linear(args.hidden_size, args.head_dim, bias=False)
        self.kv_norm = nn.RMSNorm(args.head_dim, self.eps)
        self.wo_a = GroupedLinear(all_heads, grouped, args.o_groups)
        self.wo_b = nn.Linear(grouped, args.hidden_size, bias=False)
        self.attn_sink = mx.zeros(self.heads)
        self.rope = Rope(args, args.head_dim, compressed=bool(ratio))
        if ratio:
            self.compressor = Compressor(args, ratio, args.head_dim)
        if ratio == INDEXED_RATIO:
            self.indexer = Indexer(args)

    def make_cache(self) -> CacheList:
        """The state, then the entries of each compressor."""
        entries = [KVCache() for name in ("compressor", "indexer") if name in self]
        for each in entries:
            each.stride = self.ratio
        return CacheList(ArraysCache(INDEX_TAIL + 1), *entries)

    def __call__(self, x: Array, cache: CacheList) -> Array:
        state = cache[0]
        offset = state[POSITION] or 0
        state[POSITION] = stop = offset + x.shape[1]
        latent = self.q_norm(self.wq_a(x))
        recent = self.rope(self.kv_norm(self.wkv(x)), offset)[0]
        if offset:
            recent = mx.concatenate([state[WINDOW], recent])
        state[WINDOW] = mx.contiguous(recent[1 - self.window :])

        entries, chosen = recent[:0], None
        if self.ratio:
            state[TAIL] = self.compressor(x, offset, state[TAIL], cache[1])
            if stop >= self.ratio:
                entries = cache[1].span(0, stop)[0][0, 0]
        if self.ratio == INDEXED_RATIO:
            chosen = self.indexer(x, latent, offset, state, cache[2])
        # One expression, so that the queries are freed before their results are joined.
        y = mx.concatenate(self._attend(self.wq_b(latent)[0], offset, recent, entries, chosen))
        return self.wo_b(self.wo_a(y[None]))

    def _attend(
        self, q: Array, offset: int, recent: Array, entries: Array, chosen: Array
    ) -> list[Array]:
        length, earlier = len(q), len(recent) - len(q)
        first = length if chosen is None else length - len(chosen)
        starts = [*range(0, first, BLOCK_QUERIES), *range(first, length, BLOCK_QUERIES)]
        results: list[Array] = []
        for start, stop in zip(starts, [*starts[1:], length], strict=True):
            block = after(results, q[start:stop]).reshape(stop - start, self.heads, -1)
            block = mx.fast.rms_norm(block, None, self.eps).swapaxes(0, 1)
            block = self.rope(block[None], offset + start)
            near = recent[max(earlier + start + 1 - self.window, 0) : earlier + stop]
            if start < first:
                y = self._to_all(block, offset + start, near, entries)
            else:
                y = self._to_chosen(block, near, entries, chosen[start - first : stop - first])
            # The values were rotated with the keys, so turn the result back to its query.
            y = self.rope(y, offset + start, -1.0)
            results.append(y[0].swapaxes(0, 1).reshape(stop - start, -1))
        return results

    def _to_all(self, q: Array, position: int, near: Array, entries: Array) -> Array:
        length = q.shape[2]
        visible = visible_keys(position, length, self.ratio or position + length + 1)
        entries = entries[: int(visible.max())]
        mask = None
        if length > 1:
            behind = np.arange(len(near) - length, len(near))[:, None] - np.arange(len(near))
            in_window = (behind >= 0) & (behind < self.window)
            mask = mx.array(np.hstack([in_window, np.arange(len(entries)) < visible]))
        return self._softmax(q, mx.concatenate([near, entries])[None], self.attn_sink, mask)

    def _to_chosen(self, q: Array, near: Array, entries: Array, chosen: Array) -> Array:
        """Each query has keys of its own, so it goes in as a group of heads that share them."""
        length = len(chosen)
        windows = mx.array(np.arange(length)[:, None] + np.arange(self.window))
        keys = mx.concatenate([mx.take(near, windows, axis=0), entries[chosen]], axis=1)
        q = q.swapaxes(1, 2).reshape(1, length * self.heads, 1, -1)
        y = self._softmax(q, keys, mx.concatenate([self.attn_sink] * length), None)
        return y.reshape(1, length, self.heads, -1).swapaxes(1, 2)

    def _softmax(self, q: Array, keys: Array, sinks: Array, mask: Array) -> Array:
        return mx.fast.scaled_dot_product_attention(
            q, keys[None], keys[None], scale=self.scale, mask=mask, sinks=sinks.astype(q.dtype)
        )
