"""Checks a matrix against its format, so that the kernels need not."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyrite.shared.checkpoint.formats import Format, Matrix, parts_of
from pyrite.shared.checkpoint.tensors import DTYPES
from pyrite.shared.errors import PyriteError
from pyrite.worker.backends.cpu.kernels.readers import Encoding, Reader
from pyrite.worker.backends.cpu.kernels.tiles import STEP

MAX_COLS = 131072  # a strip of rows is decoded on the stack


@dataclass(frozen=True, eq=False)
class Layout:
    """What matrices of one shape and format share."""

    encoding: Encoding
    rows: int
    cols: int
    sizes: dict[str, int | None]  # the elements of each array, or None where any number will do


class Weights(NamedTuple):
    """A matrix, ready for the kernels."""

    matrix: Matrix
    layout: Layout
    addresses: bytes  # of the array objects, by role
    arrays: list[Any]  # which this keeps alive


def bind(matrix: Matrix, exact: bool = False) -> Weights:
    """With `exact`, no product with this matrix rounds its activations to 16 bits."""
    format, rows, cols, by_role = matrix
    dtypes = frozenset([(role, array.dtype) for role, array in by_role.items()])
    layout, arrays = _layout(format, rows, cols, dtypes, exact), []
    for role, size in layout.sizes.items():
        arrays.append(array := by_role[role])
        assert array.flags.c_contiguous, "a Matrix's arrays are contiguous"
        if size is not None and array.size != size:
            raise _misfit(role, format, rows, cols)
    return Weights(matrix, layout, struct.pack(f"{len(arrays)}P", *map(id, arrays)), arrays)


@functools.lru_cache(1024)  # a matrix of keys has a new shape at each length
def _layout(format: Format, rows: int, cols: int, dtypes: frozenset[Any], exact: bool) -> Layout:
    # A reader takes one scale for a whole step of columns.
    split_step = format.group > 1 and format.group % Reader.step != 0
    if not format.allows(cols) or split_step or cols > MAX_COLS:
        raise PyriteError(
            f"The CPU back end cannot compute with a {rows} by {cols} matrix in the format "
            f"{format}. Use another checkpoint."
        )
    found = dict(dtypes)
    parts = parts_of(format, rows, cols, "bias" in found)
    for role, part in parts.items():
        if role not in found or found[role] not in [DTYPES[name] for name in part.dtypes]:
            raise _misfit(role, format, rows, cols)
    kinds = tuple((role, found[role].name) for role in parts)
    sizes = {role: math.prod(shape) if shape else None for role, (_, shape) in parts.items()}
    return Layout(Encoding(format, kinds, cols % STEP != 0, exact), rows, cols, sizes)


def _misfit(role: str, format: Format, rows: int, cols: int) -> PyriteError:
    return PyriteError(
        f"The array '{role}' does not fit a {rows} by {cols} matrix in the format {format}. "
        "Download the model again."
    )
