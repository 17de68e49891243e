"""A matrix on disk, with its tensors checked against its format."""

import math
from itertools import accumulate
from operator import index, mul
from typing import Any, NamedTuple

from pyrite.shared.checkpoint import formats
from pyrite.shared.checkpoint.tensors import Tensor
from pyrite.shared.errors import PyriteError


class Stored(NamedTuple):
    format: formats.Format
    rows: int
    cols: int
    tensors: dict[str, Tensor]  # by role, with the types and shapes of the format's `parts`

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def cut(self, start: int, stop: int) -> "Stored":
        spans = formats.row_spans(self.format, self.rows, start, stop, self._escapes_before)
        tensors = {role: tensor.cut(spans(role)) for role, tensor in self.tensors.items()}
        return Stored(self.format, stop - start, self.cols, tensors)

    def read(self) -> formats.Matrix:
        """A private copy, for the few weights that do not go through the pool."""
        arrays = {role: tensor.read() for role, tensor in self.tensors.items()}
        return formats.Matrix(self.format, self.rows, self.cols, arrays)

    def _escapes_before(self, row: int) -> int:
        first, this = (self.tensors["starts"].cut(slice(r, r + 1)).read()[0] for r in (0, row))
        return int(this) - int(first)


def describe(path: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> Stored:
    """The matrix that `tensors` hold. Leading axes, such as experts or heads, fold into rows."""
    try:
        answers = (each.recognise(path, tensors, config) for each in formats.FORMATS)
        format, rows, cols = next(filter(None, answers))
        if not (rows and format.allows(cols)):
            raise ValueError(format)
        parts = formats.parts_of(format, rows, cols, "bias" in tensors)
        return Stored(format, rows, cols, {r: _as(part, tensors[r]) for r, part in parts.items()})
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError) as error:
        found = ", ".join(f"{role} {t.dtype}{list(t.shape)}" for role, t in tensors.items())
        raise PyriteError(
            f"{path} is in no format that Pyrite knows ({found}). Use the model's BF16, FP8 or "
            "MXFP4 release, or an MLX conversion."
        ) from error


def _as(part: formats.Part, tensor: Tensor) -> Tensor:
    """The tensor with the part's type and shape. Kernels trust both, so a lie must stop here."""
    dtype, shape = tensor.dtype, part.shape or (math.prod(tensor.shape),)
    if dtype in part.dtypes and shape == tensor.shape:
        return tensor
    if dtype not in part.dtypes:
        dtype = part.dtypes[0]  # publishers pack the same bits into different integers
        if dtype in formats.FLOATS or tensor.dtype in formats.FLOATS:
            raise TypeError(tensor.name)
    viewed = tensor._replace(dtype=dtype, shape=tuple(map(index, shape)))
    if viewed.nbytes != tensor.nbytes or shape[0] not in accumulate(tensor.shape, mul):
        raise ValueError(tensor.name)
    return viewed
