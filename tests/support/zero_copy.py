"""Zero-copy for MLX's CPU build, which would copy a NumPy array where Metal shares it."""

import ctypes
import mmap
import weakref
from contextlib import nullcontext

import mlx.core as mx
import numpy as np

from pyrite.shared.mapping import libc
from pyrite.shared.sizes import PAGE

MAY_MOVE_TO_FIXED, MAP_FIXED = 3, 0x10


def in_this_process():
    """A context in which the MLX back end shares the pool. Metal needs no help."""
    from unittest.mock import patch

    if mx.metal.is_available():
        return nullcontext()
    return patch("pyrite.worker.backends.mlx.device.adopt", adopt)


def adopt(memory):
    """An MLX array with the pages of a shared mapping laid over its own, in `memory`'s shape."""
    size = memory.nbytes
    if memory.ctypes.data % PAGE or size % PAGE:
        raise ValueError("Metal shares only whole pages.")
    mx.eval(backing := mx.zeros(size + 2 * PAGE, mx.uint8))
    start = np.array(backing, copy=False).ctypes.data
    address = start + -start % PAGE
    mremap = ctypes.CDLL(None).mremap
    mremap.restype = ctypes.c_void_p
    mremap.argtypes = ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p
    assert mremap(memory.ctypes.data, 0, size, MAY_MOVE_TO_FIXED, address) == address
    mx.eval(shared := backing[address - start : address - start + size].reshape(memory.shape))
    weakref.finalize(shared, _restore, address, size, backing)
    return shared


def _restore(address, size, backing):
    """MLX will use its memory again, so that must stop being the pool's first."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    libc.mmap(address, size, access, flags | MAP_FIXED, -1, 0)
