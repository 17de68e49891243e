"""Times the CPU kernels: `python -m pyrite.tools.bench.kernels [FORMAT or attention]...`"""

import functools
import itertools
import mmap
import sys
import time
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from pyrite.shared.checkpoint.formats import DENSE, LOSSLESS, MXFP4, Affine, Format, Fp8, Matrix
from pyrite.shared.checkpoint.tensors import DTYPES
from pyrite.worker.backends.cpu import kernels
from pyrite.worker.backends.cpu.jit.target import TARGET, thread_count

BF16 = ml_dtypes.bfloat16
POOL_BYTES = 384 << 20  # far more than any cache, so that weights come from RAM
FORMATS = {
    "bf16": DENSE,
    "lossless": LOSSLESS,
    "8-bit": Affine(bits=8, group=64),
    "4-bit": Affine(bits=4, group=64),
    "mxfp4": MXFP4,
    "fp8": Fp8(group=128, tile_rows=128),
}
DECODE = [(1, 1024, 1024), (1, 1408, 2048), (4, 1408, 2048)]  # tokens, rows, cols
BULK = [(48, 1408, 2048), (64, 4096, 1024), (256, 1024, 2048)]
HEADS = [(16, 8, 64, 64), (32, 4, 128, 128), (16, 2, 256, 256), (16, 1, 576, 512)]
rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def random_matrix(format: Format, rows: int, cols: int) -> Matrix:
    if format == LOSSLESS:
        return kernels.encode_lossless(normal(rows, cols).astype(BF16))
    arrays = {}
    for role, (dtypes, shape) in format.parts(rows, cols).items():
        assert shape
        # As E8M0 scales, these integers keep products clear of subnormals, which are slow.
        values = normal(*shape) if dtypes[0] == "BF16" else rng.integers(100, 127, shape)
        arrays[role] = values.astype(DTYPES[dtypes[0]])
    return Matrix(format, rows, cols, arrays)


@functools.cache
def pool() -> np.ndarray:
    memory = mmap.mmap(-1, POOL_BYTES, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def copies(arrays: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """As many copies as the pool holds."""
    used = 0
    while used + sum(array.nbytes + 64 for array in arrays.values()) < POOL_BYTES:
        copy = {}
        for role, array in arrays.items():
            copy[role] = pool()[used : used + array.nbytes].view(array.dtype).reshape(array.shape)
            copy[role][...] = array
            used += -(-array.nbytes // 64) * 64
        yield copy


def seconds(calls: list[Callable[[], object]]) -> float:
    """The median time of a call, going round them for a quarter of a second."""
    calls[-1]()
    times: list[float] = []
    turns, end = itertools.cycle(calls), time.perf_counter() + 0.25
    while (start := time.perf_counter()) < end or len(times) < 3:
        next(turns)()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def product(format: Format, tokens: int, rows: int, cols: int, bulk: bool) -> str:
    matrix, x = random_matrix(format, rows, cols), normal(tokens, cols)
    bound = [kernels.bind(matrix._replace(arrays=arrays)) for arrays in copies(matrix.arrays)]
    taken = seconds([functools.partial(kernels.matmul, x, [w], [tokens], bulk) for w in bound])
    size = sum(array.nbytes for array in matrix.arrays.values())
    return f"{2e-9 * tokens * rows * cols / taken:.0f}" if bulk else f"{1e-9 * size / taken:.1f}"


def attention(heads: int, kv_heads: int, key_size: int, value_size: int, length: int) -> str:
    span, latent = 4096, kv_heads == 1
    cache = {"keys": normal(kv_heads, span, key_size).astype(BF16)}
    cache |= {} if latent else {"values": normal(kv_heads, span, value_size).astype(BF16)}
    q = normal(heads, length, key_size)
    pairs = [(c["keys"], c.get("values", c["keys"])[..., :value_size]) for c in copies(cache)]
    taken = seconds(
        [functools.partial(kernels.attention, q, *pair, key_size**-0.5) for pair in pairs]
    )
    if length == 1:
        return f"{1e-9 * sum(array.nbytes for array in cache.values()) / taken:.1f}"
    return f"{2e-9 * heads * length * (span - length / 2) * (key_size + value_size) / taken:.0f}"


def show(name: str, cells: list[str]) -> None:
    print(f"{name:16}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def main(chosen: list[str]) -> None:
    print(f"{TARGET.cpu}, {thread_count()} threads. Tokens x rows x columns.")
    show("", ["decode GB/s"] * len(DECODE) + ["bulk GFLOP/s"] * len(BULK))
    show("", ["x".join(map(str, shape)) for shape in DECODE + BULK])
    for name, format in FORMATS.items():
        if name in chosen:
            show(name, [product(format, *shape, shape in BULK) for shape in DECODE + BULK])
    if "attention" in chosen:
        print("Attention over 4,096 positions. Heads / KV heads / key size / value size.")
        show("", ["decode GB/s", "1,024: GFLOP/s"])
        for shape in HEADS:
            show("/".join(map(str, shape)), [attention(*shape, length) for length in (1, 1024)])


if __name__ == "__main__":
    main(sys.argv[1:] or [*FORMATS, "attention"])
