"""Makes memory that Python has freed go back to the operating system."""

import ctypes
import gc

_libc = ctypes.CDLL(None)
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def prepare() -> None:
    """Call once, when everything has been imported."""
    if hasattr(_libc, "malloc_trim"):
        # Left alone, glibc raises this threshold to the largest block freed so far, and from then
        # on keeps such blocks. It also gives each thread a heap that is never trimmed in full.
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        _libc.mallopt(_M_ARENA_MAX, 1)
    gc.collect()
    gc.freeze()  # so that a collection looks only at what requests have made, and is quick


def trim() -> None:
    gc.collect()  # the traceback of a refusal can hold a whole request in a cycle
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
    elif hasattr(_libc, "malloc_zone_pressure_relief"):  # macOS caches freed blocks of any size
        _libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
