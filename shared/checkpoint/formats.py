"""The weight formats that Pyrite computes from, and a matrix held in one of them.

A matrix is `[rows, cols]`, which is `[outputs, inputs]`. Its bytes are arrays named by role. Each
subclass of `Format` is the one statement of a format's rules, and the rest of Pyrite asks it.
In any format, a matrix may also have a `bias` for each row, which is added to the product.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from pyrite.shared.checkpoint.tensors import Tensor

FLOATS = ("BF16", "F16", "F32")
Tensors = dict[str, Tensor]  # by role
Config = dict[str, Any]


class Part(NamedTuple):
    """What one of a matrix's arrays must be."""

    dtypes: tuple[str, ...]  # keys of `DTYPES`, with the usual one first
    shape: tuple[int, ...] | None  # None for one axis whose length depends on the weights


class Format(Struct, frozen=True, kw_only=True):
    bits: int = 0  # of one weight, where the format offers a choice
    group: int = 1  # the columns that share a scale, or that are packed together
    tile_rows: int = 1  # the rows that share a scale
    decoded: ClassVar[bool] = True  # MLX may have to write the weights out before it multiplies
    has_floats: ClassVar[bool] = False  # the type of its weights or scales is the model's own

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @classmethod
    def recognise(cls, path: str, tensors: Tensors, config: Config) -> "Found | None":
        """None leaves the tensors to later formats, and an error refuses them. See `describe`."""
        raise NotImplementedError

    def parts(self, rows: int, cols: int) -> dict[str, Part]:
        """The arrays that a matrix has, by role."""
        raise NotImplementedError

    def allows(self, cols: int) -> bool:
        """Whether the format exists with these settings, for rows of this length."""
        return cols % self.group == 0


Found = tuple[Format, int, int]  # with the matrix's rows and columns


class Dense(Format, frozen=True):
    """Each weight is a float."""

    decoded, has_floats = False, True

    @classmethod
    def recognise(cls, path: str, tensors: Tensors, config: Config) -> Found | None:
        weight = tensors["weight"]
        return (DENSE, *_folded(weight)) if weight.dtype in FLOATS else None

    def parts(self, rows: int, cols: int) -> dict[str, Part]:
        return {"weight": Part(FLOATS, (rows, cols))}


class Lossless(Format, frozen=True):
    """BF16 in about 11.3 bits.

    weight   The sign in bit 7, then the mantissa.
    codes    For each 64 weights, three little-endian 64-bit planes that hold bits 0, 1 and 2 of
             each weight's code.
    bases    The exponent is the row's base plus the code, unless the code is 7.
    starts   A row's escapes begin at `starts[row] - starts[0]`.
    escapes  The exponents of the weights whose code is 7, in order.
    """

    has_floats = True

    @classmethod
    def recognise(cls, path: str, tensors: Tensors, config: Config) -> Found | None:
        return (LOSSLESS, *_folded(tensors["weight"])) if "codes" in tensors else None

    def parts(self, rows: int, cols: int) -> dict[str, Part]:
        return {
            "weight": Part(("U8",), (rows, cols)),
            "codes": Part(("U8",), (rows, cols * 3 // 8)),
            "bases": Part(("U8",), (rows,)),
            "starts": Part(("U32",), (rows,)),
            "escapes": Part(("U8",), None),
        }


class Affine(Format, frozen=True):
    """MLX's format: a little-endian stream of `bits`-bit integers q, and w = q * scale + bias."""

    decoded, has_floats = False, True

    @classmethod
    def recognise(cls, path: str, tensors: Tensors, config: Config) -> Found | None:
        if "biases" not in tensors:
            return None
        override = config["quantization"].get(path)
        group = (override if isinstance(override, dict) else config["quantization"])["group_size"]
        bits, rows, cols = _grouped(tensors, group)
        return cls(bits=bits, group=group), rows, cols

    def parts(self, rows: int, cols: int) -> dict[str, Part]:
        words, groups = (rows, cols * self.bits // 32), Part(FLOATS, (rows, cols // self.group))
        return {"weight": Part(("U32",), words), "scales": groups, "biases": groups}

    def allows(self, cols: int) -> bool:
        in_mlx = self.bits in (2, 3, 4, 5, 6, 8) and self.group in (32, 64, 128)
        return in_mlx and super().allows(cols)


class Fp8(Format, frozen=True):
    """E4M3 weights, with an E8M0 or a float scale for each tile of `tile_rows` by `group`."""

    @classmethod
    def recognise(cls, path: str, tensors: Tensors, config: Config) -> Found | None:
        bits, rows, cols = _grouped(tensors, MXFP8.group)
        weight = tensors["weight"]
        if weight.dtype == "F8_E4M3":
            return MXFP8 if _folded(weight) == (rows, cols) else cls.tiled(config), *_folded(weight)
        return (MXFP8, rows, cols) if bits == 8 else None  # MLX packs its weights into integers

    @classmethod
    def tiled(cls, config: Config) -> "Fp8":
        tile = (config.get("quantization_config") or {}).get("weight_block_size")
        rows, cols = tile or (128, 128)
        return cls(group=cols, tile_rows=rows)

    def parts(self, rows: int, cols: int) -> dict[str, Part]:
        tiles = -(-rows // self.tile_rows), -(-cols // self.group)
        return {"weight": Part(("F8_E4M3",), (rows, cols)), "scales": Part(("U8", *FLOATS), tiles)}

    def allows(self, cols: int) -> bool:
        return self.group > 0 and self.tile_rows > 0  # since tiles at the edges may be partial


class Mxfp4(Format, frozen=True):
    """Two E2M1 weights in a byte, with the low nibble first, and an E8M0 scale for each 32."""

    decoded = False

    @classmethod
    def recognise(cls, path: str, tensors: Tensors, config: Config) -> Found | None:
        bits, rows, cols = _grouped(tensors, MXFP4.group)
        return (MXFP4, rows, cols) if bits == 4 else None

    def parts(self, rows: int, cols: int) -> dict[str, Part]:
        scales = Part(("U8",), (rows, cols // self.group))
        return {"weight": Part(("U8",), (rows, cols // 2)), "scales": scales}


FORMATS = (Dense, Lossless, Affine, Fp8, Mxfp4)  # the first that recognises a matrix has it
DENSE, LOSSLESS, MXFP4, MXFP8 = Dense(), Lossless(group=64), Mxfp4(group=32), Fp8(group=32)


def parts_of(format: Format, rows: int, cols: int, biased: bool) -> dict[str, Part]:
    return format.parts(rows, cols) | ({"bias": Part(FLOATS, (rows,))} if biased else {})


def _folded(tensor: Tensor) -> tuple[int, int]:
    """Its rows and columns. Leading axes, such as experts or heads, fold into the rows."""
    return math.prod(tensor.shape[:-1]), tensor.shape[-1]


def _grouped(tensors: Tensors, group: int) -> tuple[int, int, int]:
    """The bits of a weight, the rows and the columns, if each `group` weights have a scale."""
    rows, groups = _folded(tensors["scales"])
    return tensors["weight"].nbytes * 8 // (rows * groups * group), rows, groups * group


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
