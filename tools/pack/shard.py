"""Writes one safetensors file as a stream, with aligned tensors and their checksums."""

import json
import math
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pyrite.shared.checkpoint.tensors import DTYPES, bypass_mac_cache
from pyrite.shared.sizes import PAGE, MiB, round_up

TENSOR_ALIGNMENT = 64
_FLUSH_BYTES = 64 * MiB
_ENTRY_BYTES = 300  # more than a header entry without its name, and one for its padding


class Slice(NamedTuple):
    """The next bytes of a tensor."""

    dtype: str
    shape: tuple[int, ...] | None  # of the whole tensor; None for a vector that is still growing
    data: np.ndarray


Slices = dict[str, Slice]  # by tensor name; only the last may be growing


class ShardWriter:
    """The header comes last, in room kept for it, since compressed sizes are not known ahead."""

    def __init__(self, fd: int, label: str, names: Iterable[str]) -> None:
        self.checksums: dict[str, int] = {}
        self._fd, self._label = fd, label
        self._header: dict[str, dict[str, Any]] = {}
        room = sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names)
        self._start = round_up(room + _ENTRY_BYTES, PAGE)
        self._end = self._unflushed = 0
        bypass_mac_cache(fd)

    def align(self, step: int) -> None:
        """Fill the hole with a tensor, as safetensors allows no gaps."""
        if size := -self._end % step:
            self._write(np.zeros(size, np.uint8), self._end)
            self._reserve(f"padding.{self._label}.{len(self._header)}", "U8", (size,))

    def add(self, pieces: Iterable[Slices], limit: float = math.inf) -> bool:
        """Write some tensors piece by piece. Leave no trace if they come to `limit` bytes."""
        known, end = len(self._header), self._end
        digests: dict[str, xxhash.xxh3_64] = {}
        cursors: dict[str, int] = {}
        total = 0
        for piece in pieces:
            for name, (dtype, shape, data) in piece.items():
                if name not in cursors:
                    self.align(TENSOR_ALIGNMENT)
                    cursors[name], digests[name] = self._end, xxhash.xxh3_64()
                    self._reserve(name, dtype, (0,) if shape is None else shape)
                raw = data.reshape(-1).view(np.uint8)
                self._write(raw, cursors[name])
                digests[name].update(raw.data)
                cursors[name] += raw.size
                total += raw.size
                if shape is None:
                    self._header[name]["shape"][0] += data.size
                    self._header[name]["data_offsets"][1] = self._end = cursors[name]
        if total >= limit:
            while len(self._header) > known:
                self._header.popitem()
            self._end = end
            return False
        self.checksums |= {name: digest.intdigest() for name, digest in digests.items()}
        return True

    def finish(self) -> None:
        header = json.dumps(self._header, separators=(",", ":")).encode()
        room = self._start - 8
        assert len(header) <= room
        whole = room.to_bytes(8, "little") + header.ljust(room)
        self._write(np.frombuffer(whole, np.uint8), -self._start)
        os.ftruncate(self._fd, self._start + self._end)
        self._flush()

    def _reserve(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        span = [self._end, self._end + math.prod(shape) * DTYPES[dtype].itemsize]
        self._header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
        self._end = span[1]

    def _write(self, raw: np.ndarray, at: int) -> None:
        done = 0
        while done < raw.size:
            done += os.pwrite(self._fd, raw[done:].data, self._start + at + done)
        self._unflushed += done
        if self._unflushed >= _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        """Keep what was written from pushing other programs' files out of the page cache."""
        os.fsync(self._fd)
        if sys.platform == "linux":
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)
        self._unflushed = 0
