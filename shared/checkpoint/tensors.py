"""Tensors on disk: where they lie, and the one way to read their bytes."""

import errno
import fcntl
import math
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import PAGE, round_up

DTYPES: dict[str, np.dtype] = {
    name: np.dtype(kind)
    for name, kind in {
        "BF16": ml_dtypes.bfloat16, "F16": "f2", "F32": "f4", "F64": "f8", "BOOL": "?",
        "U8": "u1", "U16": "u2", "U32": "u4", "U64": "u8",
        "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8",
        "F8_E4M3": "u1", "F8_E8M0": "u1",
    }.items()
}  # fmt: skip


def bypass_mac_cache(fd: int) -> None:
    """macOS has no O_DIRECT, and sets the like on an open file. Elsewhere this does nothing."""
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_NOCACHE, 1)


class File:
    """A model file as it was when its header was read.

    Each read opens it anew and checks it afterwards. That costs microseconds, and means that a
    replaced file is never mistaken for the old one, while a disk that comes back just works.
    """

    def __init__(self, path: Path, stat: os.stat_result) -> None:
        self.path = path
        self.stamp = _stamp(stat)
        self.direct = True  # until the file system refuses

    def read_into(self, into: memoryview, offset: int, direct: bool = False) -> None:
        """Fill `into`, or its start where the file ends. A direct read must be aligned."""
        try:
            with self._open(direct and self.direct) as fd:
                done, wanted = 0, min(len(into), self.stamp[1] - offset)
                while done < wanted and (count := os.preadv(fd, [into[done:]], offset + done)):
                    done += count
                intact = done >= wanted and _stamp(os.fstat(fd)) == self.stamp
                if direct and not self.direct and sys.platform == "linux":
                    os.posix_fadvise(fd, offset, len(into), os.POSIX_FADV_DONTNEED)
        except OSError as error:
            if error.errno == errno.EINVAL and direct:
                self.direct = False
                return self.read_into(into, offset)
            raise PyriteError(self.unreadable(error.strerror), "storage") from error
        if not intact:
            raise PyriteError(self._changed, "storage")

    def fault(self) -> str | None:
        """Why a read would fail now, if that can be told without one."""
        try:
            return None if _stamp(self.path.stat()) == self.stamp else self._changed
        except OSError as error:
            return self.unreadable(error.strerror)

    def unreadable(self, reason: str | None) -> str:
        return f"Cannot read {self.path}: {reason}. Check the file and its disk."

    @property
    def _changed(self) -> str:
        return (
            f"{self.path} was truncated or replaced while in use. "
            "Restore it, then run `pyrite-client stop` and start again."
        )

    @contextmanager
    def _open(self, direct: bool) -> Iterator[int]:
        fd = os.open(self.path, os.O_RDONLY | (getattr(os, "O_DIRECT", 0) if direct else 0))
        try:
            bypass_mac_cache(fd)
            if sys.platform == "linux" and not direct:
                # Read-ahead would fill the page cache, which counts against the budget.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            yield fd
        finally:
            os.close(fd)


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class Tensor(NamedTuple):
    name: str
    file: File
    offset: int
    dtype: str  # a key of DTYPES
    shape: tuple[int, ...]
    checksum: int | None = None  # XXH3-64, which packs have for whole tensors

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def cut(self, span: slice) -> "Tensor":
        """A part of the first axis."""
        start, stop, _ = span.indices(self.shape[0])
        if stop - start == self.shape[0]:
            return self
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return Tensor(self.name, self.file, offset, self.dtype, (stop - start, *self.shape[1:]))

    def read(self) -> np.ndarray:
        data = np.empty(self.nbytes, np.uint8)
        self.file.read_into(data.data, self.offset)
        self.check(data.data)
        return data.view(DTYPES[self.dtype]).reshape(self.shape)

    def check(self, data: memoryview) -> None:
        if self.checksum is not None:
            self._compare(xxhash.xxh3_64_intdigest(data))

    def check_on_disk(self) -> None:
        """Check a tensor that will be read in parts, which have no checksums of their own."""
        if self.checksum is None:
            return
        digest, buffer = xxhash.xxh3_64(), memoryview(mmap.mmap(-1, 1 << 22))
        end = self.offset + self.nbytes
        for start in range(self.offset - self.offset % PAGE, end, len(buffer)):
            self.file.read_into(buffer[: round_up(end - start, PAGE)], start, direct=True)
            digest.update(buffer[max(self.offset - start, 0) : end - start])
        self._compare(digest.intdigest())

    def _compare(self, checksum: int) -> None:
        if checksum != self.checksum:
            raise PyriteError(
                f"{self.name} in {self.file.path} is damaged: its checksum does not match. "
                "Copy the file again, or pack the model anew.",
                "storage",
            )
