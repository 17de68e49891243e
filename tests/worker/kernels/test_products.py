import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from pyrite.shared.checkpoint.formats import Affine
from pyrite.shared.errors import PyriteError
from pyrite.worker.backends.cpu import kernels
from support import weight_formats
from support.weight_formats import BF16, COLS, ROWS, affine, dense, fp8, lossless, mxfp4, normal

# Shapes and types at the kernels' edges.
EDGES = {
    "bf16": lambda: dense(133, 1088),
    "bf16-ragged": lambda: dense(13, 75),
    "bf16-one-row": lambda: dense(1, 24),
    "f16": lambda: dense(37, 96, np.float16),
    "f32-ragged": lambda: dense(37, 50, np.float32),
    "lossless-odd": lambda: lossless(70, 320),
    "3-bit": lambda: affine(21, 96, 3, 32, np.float32),
    "4-bit": lambda: affine(70, 192, 4, 64),
    "8-bit": lambda: affine(21, 384, 8, 128, np.float16),
    "4-bit-fixed": lambda: affine(70, 384, 4, 64),
    "mxfp4-odd": lambda: mxfp4(21, 160),
    "fp8-rows": lambda: fp8(5, 96, 1, 32, BF16),
    "fp8-ragged": lambda: fp8(140, 200, 128, 128, np.float32),
}
CASES = EDGES | {name: partial(make, ROWS, COLS) for name, make in weight_formats.CASES.items()}


def before_guard_page(array):
    """A read-only copy that ends where reading on would crash."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def guarded(matrix):
    return matrix._replace(arrays={role: before_guard_page(a) for role, a in matrix.arrays.items()})


def product(x, matrix, bulk):
    return kernels.matmul(x, [kernels.bind(matrix)], [len(x)], bulk)


def assert_close(found, exact, tolerance):
    assert found.dtype == np.float32 and found.shape == exact.shape
    assert np.abs(found - exact).max() <= tolerance * np.abs(exact).max()


@pytest.mark.parametrize("name", CASES)
def test_dequantize(name):
    matrix, exact = CASES[name]()
    assert_close(kernels.dequantize(guarded(matrix)), exact, 2e-7)


@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_matmul_is_right_and_each_row_is_independent(name, bulk):
    matrix, exact = CASES[name]()
    counts = [1, 2, 0, 3, 7, 17, 64, 97]
    x = before_guard_page(normal(sum(counts), matrix.cols))
    weights = kernels.bind(guarded(matrix))
    found = kernels.matmul(x, [weights] * len(counts), counts, bulk)
    rounded = bulk and name not in ("f16", "f32-ragged", "3-bit")
    assert_close(found, x @ exact.T, 6e-3 if rounded else 3e-5 if "fixed" in name else 3e-6)
    assert np.array_equal(product(x, matrix, bulk), found)
    assert np.array_equal(product(x[40:41], matrix, bulk), found[40:41])
    start = min(3 * matrix.format.tile_rows, matrix.rows - 1) // matrix.format.tile_rows
    start *= matrix.format.tile_rows
    assert np.array_equal(product(x, matrix.cut(start, matrix.rows), bulk), found[:, start:])


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_fixed_point_follows_the_size_of_the_activations(group, dtype):
    matrix, exact = affine(9, 256, 4, group, dtype)
    x = normal(6, 256) * np.float32([[1e-20], [1e20], [0], [1], [1], [1]])
    x[3, 5], x[4, 200], x[5, 7] = -1e4, np.nan, np.inf
    found = np.concatenate([product(token[None], guarded(matrix), False) for token in x])
    for token in range(4):
        assert_close(found[token], x[token] @ exact.T, 5e-5)
    assert not np.isfinite(found[4:]).any()


@pytest.mark.parametrize("bulk", [False, True])
def test_lossless_equals_dense_in_a_mixed_call(bulk):
    plain = [dense(40, 256, seed=seed)[0] for seed in range(4)]
    mixed = [kernels.encode_lossless(m.arrays["weight"]) for m in plain[:3]] + plain[3:]
    mixed[1], counts, x = plain[1], [2, 1, 19, 5], normal(27, 256)
    a, b = (kernels.matmul(x, list(map(kernels.bind, ms)), counts, bulk) for ms in (plain, mixed))
    assert np.array_equal(a, b)


@pytest.mark.parametrize("bulk", [False, True])
def test_bias_and_strided_activations(bulk):
    matrix, exact = dense(13, 50, np.float32)
    matrix.arrays["bias"] = bias = normal(13).astype(BF16)
    x = normal(100, 5).T[:, ::2]
    assert_close(product(x, guarded(matrix), bulk), x @ exact.T + bias.astype(np.float64), 3e-6)


def test_fixed_point_with_a_bias_beside_another_format():
    (first, exact), (second, other) = affine(13, 128, 4, 64), dense(13, 128)
    first.arrays["bias"] = bias = normal(13)
    x = normal(5, 128)
    found = kernels.matmul(x, [kernels.bind(first), kernels.bind(second)], [3, 2], False)
    assert_close(found, np.concatenate([x[:3] @ exact.T + bias, x[3:] @ other.T]), 3e-5)


def test_more_tokens_than_one_block():
    matrix, exact = dense(9, 4096)
    x = normal(300, 4096)
    assert_close(product(x, matrix, True), x @ exact.T, 6e-3)


@pytest.mark.parametrize("name", ["bf16-ragged", "lossless-odd", "4-bit"])
def test_untransposed(name):
    matrix, exact = CASES[name]()
    x = before_guard_page(normal(4, matrix.rows))
    found = kernels.matmul_untransposed(x, [kernels.bind(guarded(matrix))] * 2, [1, 3])
    assert_close(found, x @ exact, 3e-6)


def test_python_threads_may_call_at_once():
    matrix, x = dense(512, 1024)[0], normal(2, 1024)
    expected = product(x, matrix, False)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda _: product(x, matrix, False), range(500))
        assert all(np.array_equal(result, expected) for result in results)


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_every_bfloat16_round_trips(order):
    bits = np.arange(65536, dtype=np.uint16)
    bits = np.random.default_rng(0).permutation(bits) if order == "shuffled" else bits
    matrix = kernels.encode_lossless(bits.reshape(64, 1024).view(BF16))
    found = kernels.dequantize(guarded(matrix)).view(np.uint32)
    assert np.array_equal(found.ravel(), bits.astype(np.uint32) << 16)
    assert np.array_equal(kernels.dequantize(matrix.cut(9, 30)).view(np.uint32), found[9:30])


def test_lossless_follows_its_description_with_the_best_bases():
    weight = (normal(9, 512) * 10.0 ** np.arange(-4, 5)[:, None]).astype(BF16)
    arrays, exponents = kernels.encode_lossless(weight).arrays, weight.view(np.uint16) >> 7 & 255
    planes = np.unpackbits(arrays["codes"], axis=1, bitorder="little").reshape(9, -1, 3, 64)
    codes = (planes[:, :, 0] | planes[:, :, 1] << 1 | planes[:, :, 2] << 2).reshape(9, -1)
    assert np.array_equal((codes + arrays["bases"][:, None])[codes < 7], exponents[codes < 7])
    assert np.array_equal(arrays["escapes"], exponents[codes == 7])
    best = [np.convolve(np.bincount(row), np.ones(7)).max() for row in exponents]
    assert list((codes < 7).sum(1)) == best


def test_what_does_not_fit_is_refused():
    matrix = affine(4, 64, 4, 32)[0]
    with pytest.raises(PyriteError, match="'weight' does not fit"):
        kernels.bind(matrix._replace(rows=5))
    with pytest.raises(PyriteError, match="cannot compute"):
        kernels.bind(matrix._replace(format=Affine(bits=7, group=32)))
    with pytest.raises(PyriteError, match="cannot compute"):
        kernels.bind(fp8(16, 32, 16, 16, BF16)[0])
    with pytest.raises(PyriteError, match="'scales' does not fit"):
        kernels.bind(matrix._replace(arrays=matrix.arrays | {"scales": np.ones((4, 2), "u1")}))
    with pytest.raises(ValueError, match="is not runs"):
        product(normal(2, 32), matrix, False)
