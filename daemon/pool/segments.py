"""Segments of shared memory. None has a name, so a crash leaves nothing behind."""

import _posixshmem  # type: ignore[import-not-found]
import ctypes
import os
import secrets
import sys

from pyrite.shared.mapping import HUGE_PAGE, libc, map_segment

_MADV_COLLAPSE = 25  # Linux 6.1


class Segment:
    def __init__(self, size: int) -> None:
        # /dev/shm is tiny in containers, and a memfd does not count against it.
        self.fd = os.memfd_create("pyrite") if sys.platform == "linux" else open_posix_memory()
        os.ftruncate(self.fd, size)
        self.memory = map_segment(self.fd, writable=True)
        address = ctypes.c_void_p(self.memory.ctypes.data)
        if sys.platform == "linux":
            # Huge pages let a read reach the disk in far fewer pieces, and spare the TLB. Unlike
            # the usual hint, this works whatever the system's default for shared memory is.
            self.memory[::HUGE_PAGE] = 0
            libc.madvise(address, ctypes.c_size_t(size), _MADV_COLLAPSE)
        # Unlocked, macOS would compress the pool and Linux could swap it. A refusal is harmless.
        libc.mlock(address, ctypes.c_size_t(size))

    def close(self) -> None:
        if sys.platform == "linux":
            os.ftruncate(self.fd, 0)  # frees the pages now, not when every worker has unmapped them
        os.close(self.fd)
        del self.memory


def open_posix_memory() -> int:
    name = f"/pyrite-{secrets.token_hex(8)}"  # macOS allows 31 bytes
    fd: int = _posixshmem.shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode=0o600)
    _posixshmem.shm_unlink(name)
    return fd
