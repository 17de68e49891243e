"""A NumPy array that answers to the methods of an MLX array."""

import math
import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.worker.backends.cpu import kernels

_NOT_FLOAT = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
_NUMPY_TYPES = {getattr(mx, name): np.dtype(getattr(np, name)) for name in _NOT_FLOAT}
_MLX_TYPES = {dtype: kind for kind, dtype in _NUMPY_TYPES.items()}
F32, _F64 = np.dtype(np.float32), np.dtype(np.float64)


def _axes(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def _reduction(reduce: Callable[..., Any]) -> Any:
    """MLX takes `keepdims` second, where NumPy takes a dtype or an output."""

    def method(x: Any, axis: Any = None, keepdims: bool = False, *ddof: int, **options: Any) -> Any:
        if ddof:
            (options["ddof"],) = ddof
        return to_host(reduce(x, _axes(axis), keepdims=keepdims, **options))

    return method


class Host(np.ndarray):
    """Every float is float32, but for a KV cache's. `stand_in` adds the rest of MLX's methods.

    Three things are as in NumPy. Integers may be wider than MLX's, an operator that makes floats
    from integers gives float64, and assigning to an array's items shows in earlier slices of it.
    """

    all, any = _reduction(np.ndarray.all), _reduction(np.ndarray.any)
    max, argmax = _reduction(np.maximum.reduce), _reduction(np.ndarray.argmax)
    min, argmin = _reduction(np.minimum.reduce), _reduction(np.ndarray.argmin)
    sum, prod = _reduction(np.add.reduce), _reduction(np.multiply.reduce)
    std, var = _reduction(np.ndarray.std), _reduction(np.ndarray.var)
    mean = _reduction(np.ndarray.mean)

    def astype(self, dtype: Any) -> Any:  # type: ignore[override]
        """A copy, but for a read-only array: routers cast their weights again for every token."""
        return np.ndarray.astype(self, numpy_type(dtype), copy=self.flags.writeable)

    real = property(lambda self: self[...])  # NumPy's is the very same array

    def cumsum(self, axis: int | None = None, **options: Any) -> Any:  # type: ignore[override]
        if options:
            return to_host(mx.cumsum(to_mlx(self), axis, **options))
        return np.ndarray.cumsum(self, axis)

    def squeeze(self, axis: Any = None) -> Any:
        return np.ndarray.squeeze(self[...], _axes(axis))

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Any:  # type: ignore[override]
        before, after = self.shape[:start_axis], self.shape[end_axis:][1:]
        joined = self.shape[len(before) : self.ndim - len(after)]
        return self.reshape(*before, math.prod(joined), *after)

    def view(self, dtype: Any) -> Any:  # type: ignore[override]
        return np.ndarray.view(self, numpy_type(dtype) if isinstance(dtype, mx.Dtype) else dtype)

    def narrowed(self, dtype: np.dtype) -> "Host":
        return np.ndarray.astype(self, dtype, copy=False)  # type: ignore[return-value]

    @property
    def at(self) -> "_At":
        return _At(self)

    def __matmul__(self, other: Any) -> Any:
        """Routers write `x @ weight.T`, which BLAS would round by the number of rows in `x`."""
        other = to_host(other)
        transposed = other.ndim == 2 and other.dtype == F32 and other.flags.f_contiguous
        if not (transposed and self.size and other.size):
            return np.matmul(self, other)
        inputs, outputs = other.shape
        weights = kernels.bind(Matrix(DENSE, outputs, inputs, {"weight": other.T}))
        rows = self.reshape(-1, self.shape[-1])
        y = kernels.matmul(rows, [weights], [len(rows)], bulk=False)
        return y.reshape(*self.shape[:-1], -1).view(Host)

    def __setitem__(self, index: Any, value: Any) -> None:
        """MLX would give a view its own copy first, which a NumPy array cannot be given."""
        # This view and the call each hold one reference. Any more, and others can see the base.
        if isinstance(self.base, Host) and sys.getrefcount(self.base) > 2:
            raise ValueError("This array shares memory with another. Assign to mx.array() of it.")
        np.ndarray.__setitem__(self, index, value)


# In MLX, `x += y` leaves the views of `x` as they were. So it must make a new array here.
for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Host, f"__i{_name}__", getattr(Host, f"__{_name}__"))


class Band(Host):
    """A causal mask that attention need not read. What is derived from one has no `window`."""

    window = 0
    bulk = False


class _At:
    """`x.at[index].add(y)` and its like, which apply once for each time that an index occurs."""

    def __init__(self, array: Host, index: tuple[Any, ...] = ()) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._array, index if isinstance(index, tuple) else (index,))

    def _apply(self, operation: np.ufunc, operand: Any) -> Host:
        result = np.array(self._array, order="C")
        if {Host, mx.array, list} & set(map(type, self._index)):
            operation.at(result, to_host(self._index), operand)
        else:  # no index can repeat, and this is much faster
            result[self._index] = operation(result[self._index], operand)
        return result.view(Host)

    add, subtract = partialmethod(_apply, np.add), partialmethod(_apply, np.subtract)
    multiply, divide = partialmethod(_apply, np.multiply), partialmethod(_apply, np.divide)
    maximum, minimum = partialmethod(_apply, np.maximum), partialmethod(_apply, np.minimum)


def numpy_type(dtype: Any) -> np.dtype:
    if isinstance(dtype, mx.Dtype):
        return _NUMPY_TYPES.get(dtype, F32)
    return np.dtype(dtype) if np.dtype(dtype).kind in "biu" else F32


def to_host(value: Any) -> Any:
    """Convert the arrays in a value, or in a list or tuple."""
    if type(value) is Host and value.dtype is not _F64:
        return value
    if type(value) is np.ndarray and value.dtype is F32:  # as every kernel gives
        return value.view(Host)
    if isinstance(value, mx.array):
        value = np.array(value if value.dtype in _NUMPY_TYPES else value.astype(mx.float32))
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, numpy_type(value.dtype)).view(Host)
    if isinstance(value, list | tuple):
        return type(value)(map(to_host, value))
    return value


def to_mlx(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return mx.array(np.asarray(value, numpy_type(value.dtype), order="C"))
    if isinstance(value, np.dtype):
        return _MLX_TYPES.get(value, mx.float32)
    if isinstance(value, list | tuple):
        return type(value)(map(to_mlx, value))
    return value
