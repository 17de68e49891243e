"""The weight formats that Pyrite computes from, and a matrix held in one of them.

A matrix is `[rows, cols]`, which is `[outputs, inputs]`. Its bytes are arrays named by role:

dense     weight [rows, cols] of BF16, F16 or F32.
affine    MLX's format. weight [rows, cols * bits / 32] of uint32, a little-endian bit stream;
          scales and biases [rows, cols / group] of BF16, F16 or F32. w = q * scale + bias.
mxfp4     weight [rows, cols / 2] of uint8, two E2M1 values with the low nibble first;
          scales [rows, cols / 32] of uint8 (E8M0).
fp8       weight [rows, cols] of uint8 (E4M3); scales, one for each tile of `tile_rows` by `group`
          weights, of uint8 (E8M0) or a float type. Tiles at the edges may be partial.
lossless  BF16 in about 11.3 bits, with cols a multiple of 64.
          weight [rows, cols] of uint8: the sign in bit 7, then the mantissa.
          codes [rows, cols * 3 / 8] of uint8: for each 64 weights, three little-endian 64-bit
          planes that hold bits 0, 1 and 2 of each weight's code.
          bases [rows] of uint8: the exponent is the row's base plus the code, unless the code is 7.
          escapes [n] of uint8: the exponents of the weights whose code is 7, in order.
          starts [rows] of uint32: a row's escapes begin at `starts[row] - starts[0]`.

Any format may also have `bias` [rows], which is added to the product.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Kind = Literal["dense", "affine", "mxfp4", "fp8", "lossless"]


class Format(NamedTuple):
    kind: Kind
    bits: int = 0  # of one weight, where the format is affine
    group: int = 0  # the columns that share a scale
    tile_rows: int = 1  # the rows that share a scale

    def shapes(self, rows: int, cols: int, escapes: int = 0) -> dict[str, tuple[int, ...]]:
        """Of each array that a matrix must have, by role."""
        scales = -(-rows // self.tile_rows), -(-cols // (self.group or 1))
        match self.kind:
            case "dense":
                return {"weight": (rows, cols)}
            case "affine":
                return {
                    "weight": (rows, cols * self.bits // 32),
                    "scales": scales,
                    "biases": scales,
                }
            case "mxfp4":
                return {"weight": (rows, cols // 2), "scales": scales}
            case "fp8":
                return {"weight": (rows, cols), "scales": scales}
            case "lossless":
                planes = {"weight": (rows, cols), "codes": (rows, cols // 64 * 24)}
                return planes | {"bases": (rows,), "starts": (rows,), "escapes": (escapes,)}


DENSE, LOSSLESS = Format("dense"), Format("lossless")
MXFP4, MXFP8 = Format("mxfp4", group=32), Format("fp8", group=32)


class Matrix(NamedTuple):
    """Weights in memory: NumPy arrays, or MLX arrays on the MLX back end.

    NumPy holds BF16 as `ml_dtypes.bfloat16`. Each array is C-contiguous, but may be read-only
    and aligned to no more than its element.
    """

    format: Format
    rows: int
    cols: int
    arrays: dict[str, Any]

    def cut(self, start: int, stop: int) -> "Matrix":
        """Rows `start` to `stop`, without a copy."""
        spans = row_spans(self.format, self.rows, start, stop, self._escapes_before)
        arrays = {role: array[spans(role)] for role, array in self.arrays.items()}
        return Matrix(self.format, stop - start, self.cols, arrays)

    def _escapes_before(self, row: int) -> int:
        return int(self.arrays["starts"][row]) - int(self.arrays["starts"][0])


def row_spans(
    format: Format, rows: int, start: int, stop: int, escapes_before: Callable[[int], int]
) -> Callable[[str], slice]:
    """For each role, the part of its first axis that holds rows `start` to `stop`."""
    assert start % format.tile_rows == 0, "a cut must not split a tile of scales"

    def span(role: str) -> slice:
        if role == "scales":
            return slice(start // format.tile_rows, -(-stop // format.tile_rows))
        if role == "escapes":
            return slice(escapes_before(start), escapes_before(stop) if stop < rows else None)
        return slice(start, stop)

    return span
