"""A file of checksummed records, each a tree of arrays. It is read and written a record at a
time, so that a large cache needs no second copy in memory.

The file is a msgpack stream: the version, a pair of XXH3-64 and bytes for each record, then nil.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np
import xxhash

from pyrite.shared.files import private_file
from pyrite.worker.backends.base import Array

VERSION = 1
_ARRAY = 1  # a msgpack extension type


def write_records(path: Path, records: Iterable[Any], dump: Callable[[Array], np.ndarray]) -> None:
    def pack_array(array: Array) -> msgpack.ExtType:
        values = dump(array)
        parts = values.dtype.name, values.shape, values.tobytes()
        return msgpack.ExtType(_ARRAY, msgpack.packb(parts))

    with private_file(path) as file:
        file.write(msgpack.packb(VERSION))
        for record in records:
            data = msgpack.packb(record, default=pack_array)
            file.write(msgpack.packb((xxhash.xxh3_64_intdigest(data), data)))
        file.write(msgpack.packb(None))
        file.flush()
        os.fsync(file.fileno())
        _uncache(file)


def read_records(path: Path, load: Callable[[np.ndarray], Array]) -> Iterator[Any]:
    """Raises ValueError on reaching any damage."""

    def unpack_array(code: int, data: bytes) -> Array:
        dtype, shape, values = msgpack.unpackb(data)
        return load(np.frombuffer(values, dtype).reshape(shape).copy())

    with path.open("rb") as file:
        stream = msgpack.Unpacker(file, max_buffer_size=max(os.fstat(file.fileno()).st_size, 1))
        try:
            if stream.unpack() != VERSION:
                raise ValueError("another version")
            while (record := stream.unpack()) is not None:
                checksum, data = record
                if checksum != xxhash.xxh3_64_intdigest(data):
                    raise ValueError("a wrong checksum")
                yield msgpack.unpackb(data, ext_hook=unpack_array)
        except (msgpack.UnpackException, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        finally:
            _uncache(file)


def _uncache(file: IO[bytes]) -> None:
    """The page cache counts against the budget."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
