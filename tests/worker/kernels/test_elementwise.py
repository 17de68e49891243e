import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.gated_delta import gated_delta_ops
from numpy.testing import assert_allclose

from pyrite.worker.backends.cpu import kernels


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_store_rounds_to_even_and_touches_nothing_else(dtype):
    x = normal(50, 3, 21).transpose(1, 0, 2)
    x[0, 0, :6] = [1 + 2**-8, 1 + 3 * 2**-8, np.inf, np.nan, 1e-39, 3.4e38]
    found, expected = np.ones((2, 3, 60, 24), dtype)
    kernels.store(found[:, 4:54, :21], x)
    expected[:, 4:54, :21] = x
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(5,), (3, 2, 75), (70, 1024)])
def test_rms_norm_and_softmax(shape):
    x, weight = normal(*shape) * 9, normal(shape[-1], seed=1)
    exact = x.astype(np.float64)
    normed = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.5)
    assert_allclose(kernels.rms_norm(x, None, 0.5), normed, rtol=1e-6)
    assert_allclose(kernels.rms_norm(x, weight, 0.5), normed * weight, rtol=1e-6)
    x[..., 1] = exact[..., 1] = -np.inf
    expected = np.exp(exact) / np.exp(exact).sum(-1, keepdims=True)
    assert_allclose(kernels.softmax(x), expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize(("dims", "size"), [(64, 64), (38, 57)])
def test_rope(dims, size, traditional):
    x = normal(1, 90, 4, size).transpose(0, 2, 1, 3)
    freqs = (10000.0 ** -(np.arange(0, dims, 2) / dims)).astype(np.float32)
    expected = mx.fast.rope(
        mx.array(x), dims, traditional=traditional, base=1e4, scale=0.5, offset=7
    )
    assert_allclose(kernels.rope(x, dims, traditional, freqs, 7, 0.5), expected, atol=1e-4)


def test_rope_at_a_distant_position():
    freqs, x = np.float32([1, 0.3]), np.float32([[1, 1, 0, 0]])
    angles = (np.float32(150_001) * freqs).astype(np.float64)
    assert_allclose(
        kernels.rope(x, 4, False, freqs, 150_001, 1)[0],
        np.r_[np.cos(angles), np.sin(angles)],
        atol=1e-7,
    )


@pytest.mark.parametrize(
    "columns", [(slice(0, 300), slice(300, 600)), (slice(0, 600, 2), slice(1, 600, 2))]
)
def test_swiglu(columns):
    both = normal(70, 600) * 5
    both[0, :4] = [-500, 1, 500, 1]
    gate, up = (both[:, part] for part in columns)
    expected = gate / (1 + np.exp(-gate.astype(np.float64))) * up
    assert_allclose(kernels.swiglu(gate, up), expected, rtol=1e-5, atol=1e-30)


def test_gated_delta():
    q, k = (normal(7, 2, 24, seed=seed) / 5 for seed in (0, 1))
    g, beta = np.random.default_rng(0).random((2, 7, 4), np.float32)
    given = (q, k, normal(7, 4, 37), g, beta, normal(4, 37, 24))
    results = kernels.gated_delta(*given)
    expected = gated_delta_ops(*(mx.array(array)[None] for array in given))
    for found, reference in zip(results, expected, strict=True):
        assert_allclose(found, reference[0], atol=1e-5)
