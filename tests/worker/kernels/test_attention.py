import ml_dtypes
import numpy as np
import pytest

from pyrite.worker.backends.cpu import kernels

BF16 = ml_dtypes.bfloat16
SHAPES = {  # heads, KV heads, key size, value size, and the cache's type
    "grouped": (16, 8, 64, 64, BF16),
    "latent": (8, 1, 576, 512, BF16),
    "odd": (3, 1, 7, 5, BF16),
    "float32": (4, 2, 24, 40, np.float32),
}


def inputs(name, length, span):
    heads, kv_heads, key_size, value_size, dtype = SHAPES[name]
    rng = np.random.default_rng(span)
    q = rng.standard_normal((length, heads, key_size), np.float32).transpose(1, 0, 2)
    keys, values = (
        np.full((kv_heads, span + 70, size), np.nan, dtype)[:, :span]
        for size in (key_size, value_size)
    )
    keys[...], values[...] = rng.standard_normal(keys.shape), rng.standard_normal(values.shape)
    return q, keys, keys[..., :value_size] if name == "latent" else values, key_size**-0.5


def reference(q, keys, values, scale, causal=True, window=0, sinks=None, mask=True):
    keys, values = (a.astype(np.float64).repeat(len(q) // len(a), 0) for a in (keys, values))
    length, span = q.shape[1], keys.shape[1]
    behind = np.arange(span - length, span)[:, None] - np.arange(span)
    seen = mask & ((behind >= 0) | (not causal)) & (behind < (window or span))
    weights = np.exp(q @ keys.swapaxes(1, 2) * scale) * seen
    extra = 1e-300 if sinks is None else np.exp(sinks)[:, None, None]
    return weights / (weights.sum(-1, keepdims=True) + extra) @ values


def check(name, length, span, **options):
    given = inputs(name, length, span)
    tolerance = 2e-5 if length == 1 or name == "float32" else 2e-2
    found, exact = kernels.attention(*given, **options), reference(*given, **options)
    np.testing.assert_allclose(found, exact, atol=tolerance)


@pytest.mark.parametrize(("length", "span"), [(1, 1), (1, 701), (2, 2), (75, 75), (33, 270)])
@pytest.mark.parametrize("name", SHAPES)
def test_causal(name, length, span):
    check(name, length, span)


@pytest.mark.parametrize("length", [1, 150])
@pytest.mark.parametrize("name", ["odd", "float32"])
def test_options(name, length):
    sinks = np.linspace(-2, 6, SHAPES[name][0], dtype=np.float32)
    mask = np.random.default_rng(0).random((length, 400)) < 0.3
    mask[:, :130] = mask[1:2] = False
    check(name, length, 400, causal=False)
    check(name, length, 400, window=1)
    check(name, length, 400, window=140, sinks=sinks)
    check(name, length, 400, window=999)
    check(name, length, 400, mask=mask)


@pytest.mark.parametrize("window", [0, 70])
def test_a_query_does_not_depend_on_its_chunk(window):
    q, keys, values, scale = inputs("grouped", 300, 300)
    whole = kernels.attention(q, keys, values, scale, window=window)
    for start, stop in [(0, 5), (5, 131), (131, 300)]:
        part = kernels.attention(
            q[:, start:stop], keys[:, :stop], values[:, :stop], scale, window=window
        )
        assert np.array_equal(part, whole[:, start:stop])


@pytest.mark.parametrize("length", [1, 9])
def test_huge_scores_pick_the_best_key(length):
    q, keys, values, _ = inputs("float32", length, 200)
    best = (q @ keys.repeat(2, 0).swapaxes(1, 2)).argmax(-1)
    expected = np.take_along_axis(values.repeat(2, 0), best[..., None], 1)
    np.testing.assert_allclose(
        kernels.attention(q, keys, values, 1e6, causal=False), expected, atol=1e-6
    )
