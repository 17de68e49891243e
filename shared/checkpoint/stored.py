"""A matrix on disk, and how to tell its format from its tensors."""

import math
from typing import Any, NamedTuple

from pyrite.shared.checkpoint.formats import (
    DENSE,
    LOSSLESS,
    MXFP4,
    MXFP8,
    Format,
    Matrix,
    row_spans,
)
from pyrite.shared.checkpoint.tensors import Tensor
from pyrite.shared.errors import PyriteError

FLOATS = ("BF16", "F16", "F32")
_BITS, _GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)  # that MLX's affine format allows


class Stored(NamedTuple):
    format: Format
    rows: int
    cols: int
    tensors: dict[str, Tensor]  # by role, shaped as `matrix.py` describes

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def cut(self, start: int, stop: int) -> "Stored":
        spans = row_spans(self.format, self.rows, start, stop, self._escapes_before)
        tensors = {role: tensor.cut(spans(role)) for role, tensor in self.tensors.items()}
        return Stored(self.format, stop - start, self.cols, tensors)

    def read(self) -> Matrix:
        """A private copy, for the few weights that do not go through the pool."""
        arrays = {role: tensor.read() for role, tensor in self.tensors.items()}
        return Matrix(self.format, self.rows, self.cols, arrays)

    def _escapes_before(self, row: int) -> int:
        first, this = (self.tensors["starts"].cut(slice(r, r + 1)).read()[0] for r in (0, row))
        return int(this) - int(first)


def describe(path: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> Stored:
    """The matrix that `tensors` hold. Leading axes, such as experts or heads, fold into rows."""
    try:
        stored = _describe(path, tensors, config)
        if "bias" in tensors:
            stored.tensors["bias"] = tensors["bias"]._replace(shape=(stored.rows,))
        _check(stored, tensors)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        found = ", ".join(f"{role} {t.dtype}{list(t.shape)}" for role, t in tensors.items())
        raise PyriteError(
            f"{path} is in no format that Pyrite knows ({found}). Use the model's BF16, FP8 or "
            "MXFP4 release, or an MLX conversion."
        ) from error
    return stored


def _describe(path: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> Stored:
    weight = tensors["weight"]
    if weight.dtype in FLOATS:
        rows = math.prod(weight.shape[:-1])
        return Stored(DENSE, rows, weight.shape[-1], {"weight": weight.viewed(weight.dtype, rows)})
    if "codes" in tensors:
        return Stored(LOSSLESS, weight.shape[0], weight.shape[1], dict(tensors))

    scales = tensors["scales"]
    scale_rows, groups = math.prod(scales.shape[:-1]), scales.shape[-1]
    parts = {"scales": scales.viewed(scales.dtype if scales.dtype in FLOATS else "U8", scale_rows)}
    if weight.dtype == "F8_E4M3":
        rows, cols = math.prod(weight.shape[:-1]), weight.shape[-1]
        format = MXFP8 if (scale_rows, groups * 32) == (rows, cols) else tiled_fp8(config)
        return Stored(format, rows, cols, parts | {"weight": weight.viewed("U8", rows)})

    rows, row_bits = scale_rows, weight.nbytes // scale_rows * 8
    if "biases" in tensors:
        override = config["quantization"].get(path)
        group = (override if isinstance(override, dict) else config["quantization"])["group_size"]
        format = Format("affine", row_bits // (groups * group), group)
        parts["biases"] = tensors["biases"].viewed(scales.dtype, rows)
        return Stored(format, rows, groups * group, parts | {"weight": weight.viewed("U32", rows)})
    format = {4: MXFP4, 8: MXFP8}[row_bits // (groups * 32)]
    return Stored(format, rows, groups * 32, parts | {"weight": weight.viewed("U8", rows)})


def tiled_fp8(config: dict[str, Any]) -> Format:
    rows, cols = (config.get("quantization_config") or {}).get("weight_block_size") or (128, 128)
    return Format("fp8", group=cols, tile_rows=rows)


def _check(stored: Stored, source: dict[str, Tensor]) -> None:
    """Kernels trust shapes, so a header that lies must stop here."""
    format, rows, cols, tensors = stored
    if format.kind == "affine" and (format.bits not in _BITS or format.group not in _GROUPS):
        raise ValueError(format)
    escapes = tensors["escapes"].nbytes if "escapes" in tensors else 0
    for role, shape in format.shapes(rows, cols, escapes).items():
        if tensors[role].shape != shape:
            raise ValueError(role)
    if any(tensor.nbytes != source[role].nbytes for role, tensor in tensors.items()):
        raise ValueError("sizes")
