"""Checks a matrix against its format once, so that the kernels need not."""

import functools
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyrite.shared.checkpoint.formats import Format, Matrix
from pyrite.shared.errors import PyriteError
from pyrite.worker.backends.cpu.kernels.readers import ROLES, Encoding
from pyrite.worker.backends.cpu.kernels.tiles import STEP

MAX_COLS = 131072  # a strip of rows is decoded on the stack
_FLOATS = ("bfloat16", "float16", "float32")
_addresses = struct.Struct(f"{len(ROLES)}P").pack


@dataclass(frozen=True, eq=False)
class Layout:
    """What matrices of one shape and format share."""

    encoding: Encoding
    rows: int
    cols: int


class Weights(NamedTuple):
    """A matrix, ready for the kernels."""

    matrix: Matrix
    layout: Layout
    addresses: bytes  # of the array objects, by role
    arrays: list[Any]  # which this keeps alive


def bind(matrix: Matrix, exact: bool = False) -> Weights:
    """With `exact`, no product with this matrix rounds its activations to 16 bits."""
    arrays = list(map(matrix.arrays.get, ROLES))
    described = [
        (role, array.dtype, 0 if role == "escapes" else array.size, array.flags.c_contiguous)
        for role, array in matrix.arrays.items()
    ]
    layout = _layout(matrix.format, matrix.rows, matrix.cols, frozenset(described), exact)
    return Weights(matrix, layout, _addresses(*map(id, arrays)), arrays)


@functools.lru_cache(1024)  # a matrix of keys has a new shape at each length
def _layout(format: Format, rows: int, cols: int, described: frozenset[Any], exact: bool) -> Layout:
    name = f"a {rows} by {cols} matrix in the format {tuple(format)}"
    expected = _expected(format, rows, cols)
    if expected is None or cols > MAX_COLS:
        raise PyriteError(f"The CPU back end cannot compute with {name}. Use another checkpoint.")
    assert all(contiguous for *_, contiguous in described), "a Matrix's arrays are contiguous"
    found = {role: (dtype.name, size) for role, dtype, size, _ in described}
    if "bias" in found:
        expected["bias"] = _of(rows, _FLOATS)
    for role, choices in expected.items():
        if found.get(role) not in choices:
            raise PyriteError(f"The array '{role}' does not fit {name}. Download the model again.")
    kinds = tuple(found[role][0] if role in expected else "" for role in ROLES)
    return Layout(Encoding(format, kinds, cols % STEP != 0, exact), rows, cols)


def _of(count: int, kinds: tuple[str, ...]) -> list[tuple[str, int]]:
    return [(kind, count) for kind in kinds]


def _expected(format: Format, rows: int, cols: int) -> dict[str, list[tuple[str, int]]] | None:
    """By role, each kind and number of elements that would do. None if there is no such format."""
    size = rows * cols

    def codes(bits: int) -> list[tuple[str, int]]:
        return [("uint8", size * bits // 8)] + [("uint32", size * bits // 32)] * (cols % 32 == 0)

    match format:
        case ("dense", *_):
            return {"weight": _of(size, _FLOATS)}
        case ("affine", 2 | 3 | 4 | 5 | 6 | 8, 32 | 64 | 128, 1) if cols % format.group == 0:
            groups = _of(size // format.group, _FLOATS)
            return {"weight": codes(format.bits), "scales": groups, "biases": groups}
        case ("mxfp4", *_) if cols % 32 == 0:
            return {"weight": codes(4), "scales": [("uint8", size // 32)]}
        case ("fp8", _, group, tile_rows) if group > 0 and group % 32 == 0 and tile_rows > 0:
            tiles = -(-rows // tile_rows) * -(-cols // group)
            return {"weight": codes(8), "scales": _of(tiles, ("uint8", *_FLOATS))}
        case ("lossless", *_) if cols % 64 == 0:
            by_row = {"bases": [("uint8", rows)], "starts": [("uint32", rows)]}
            return {"weight": codes(8), "codes": codes(3), "escapes": [("uint8", 0)], **by_row}
    return None
