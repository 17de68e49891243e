"""Reads and encodes an entry in pieces small enough for any model to pack in little memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from pyrite.shared.checkpoint.blocks import SECTOR
from pyrite.shared.checkpoint.formats import Format, Matrix
from pyrite.shared.checkpoint.stored import Stored
from pyrite.shared.checkpoint.tensors import DTYPES, Tensor
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import MiB, round_up
from pyrite.tools.pack.affine import quantize
from pyrite.tools.pack.contents import Entry
from pyrite.tools.pack.shard import Slice, Slices
from pyrite.worker.backends.cpu import kernels

PIECE_WEIGHTS = 2 * MiB
Task = Callable[[], Slices]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if not name.startswith("F8")}


def names(entry: Entry) -> set[str]:
    """Every name that the entry might be written under."""
    roles = entry.target.parts(0, 0) if entry.target else ()
    return {*entry.tensors, *(f"{entry.path}.{role}" for role in roles)}


def tasks(entry: Entry) -> list[Task]:
    """What computes each piece, in order. Tasks can run on any thread, and at once."""
    if not (entry.source and entry.target):
        size = 2 * PIECE_WEIGHTS
        return [
            partial(_copy, name, tensor, slice(start, start + size))
            for name, tensor in entry.tensors.items()
            for start in range(0, max(tensor.nbytes, 1), size)
        ]
    source = entry.source
    step = round_up(-(-PIECE_WEIGHTS // source.cols), source.format.tile_rows)
    return [
        partial(_encode, entry.path, source, entry.target, start, min(start + step, source.rows))
        for start in range(0, source.rows, step)
    ]


def joined(pieces: Iterable[Slices], path: str) -> Iterator[Slices]:
    """Make each lossless piece count its escapes on from the last one's."""
    escapes = 0
    for piece in pieces:
        piece[f"{path}.starts"].data[:] += escapes
        escapes += piece[f"{path}.escapes"].data.size
        yield piece


def _copy(name: str, tensor: Tensor, span: slice) -> Slices:
    raw = tensor._replace(dtype="U8", shape=(tensor.nbytes,))
    return {name: Slice(tensor.dtype, tensor.shape, _read(raw.cut(span)))}


def _encode(path: str, source: Stored, target: Format, start: int, stop: int) -> Slices:
    part = source.cut(start, stop)
    arrays = {role: _read(tensor) for role, tensor in part.tensors.items() if role != "bias"}
    if target.kind == "lossless":
        encoded = kernels.encode_lossless(arrays["weight"]).arrays
    else:
        weights = kernels.dequantize(Matrix(part.format, part.rows, part.cols, arrays))
        if not np.isfinite(weights.max() - weights.min()):
            raise PyriteError(
                f"{path} holds weights that are not finite, so it cannot be quantized. "
                "Download the model again."
            )
        # As in MLX, scales have the model's own type, which its activations then keep.
        dtype = arrays["weight"].dtype if part.format.kind == "dense" else DTYPES["BF16"]
        encoded = quantize(weights, target.bits, dtype).arrays
    return {
        f"{path}.{role}": Slice(_DTYPE_NAMES[encoded[role].dtype], shape, encoded[role])
        for role, (_, shape) in target.parts(source.rows, source.cols).items()
    }


def _read(tensor: Tensor) -> np.ndarray:
    """Read past the page cache."""
    lead = tensor.offset % SECTOR
    length = round_up(lead + tensor.nbytes, SECTOR)
    memory = np.empty(length + SECTOR, np.uint8)
    buffer = memory[-memory.ctypes.data % SECTOR :][:length]
    tensor.file.read_into(buffer.data, tensor.offset - lead, direct=True)
    data = buffer[lead : lead + tensor.nbytes].view(DTYPES[tensor.dtype]).reshape(tensor.shape)
    return np.require(data, requirements="A")
