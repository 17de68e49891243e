"""Map a segment of shared memory."""

import ctypes
import mmap
import os

import numpy as np

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10  # on Linux and macOS

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def trim_heap() -> None:
    """Return freed memory to the system, which only glibc's allocator waits to be asked for."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def map_segment(fd: int, writable: bool) -> np.ndarray:
    """The whole segment as bytes, mapped until the last view of it is gone.

    The address is a multiple of the huge page, or Linux would use small ones. `mmap.mmap` cannot
    choose an address, so the segment is laid over a slightly larger reservation that it owns.
    """
    size = os.fstat(fd).st_size
    area = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    memory = area[-area.ctypes.data % HUGE_PAGE :][:size]
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if libc.mmap(memory.ctypes.data, size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory.flags.writeable = writable
    return memory
