"""A NumPy array that answers to the methods of an MLX array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.worker.backends.cpu import kernels

_NOT_FLOAT = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
_NUMPY_TYPES = {getattr(mx, name): np.dtype(getattr(np, name)) for name in _NOT_FLOAT}
_MLX_TYPES = {dtype: kind for kind, dtype in _NUMPY_TYPES.items()}
F32 = np.dtype(np.float32)


class Host(np.ndarray):
    """Every float is float32, but for a KV cache's."""

    def astype(self, dtype: Any) -> "Host":  # type: ignore[override]
        return np.ndarray.astype(self, numpy_type(dtype), copy=False)  # type: ignore[return-value]

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Any:  # type: ignore[override]
        return self.reshape(*self.shape[:start_axis], -1, *self.shape[end_axis:][1:])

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

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(mx.array, name):
            raise AttributeError(name)
        return partial(getattr(mx, name), self)

    def __deepcopy__(self, memo: Any) -> "Host":
        return self  # models replace their arrays, and do not change them

    # In MLX these make a new array. In place they would also change every view of this one.
    __iadd__ = np.ndarray.__add__  # type: ignore[assignment]
    __isub__ = np.ndarray.__sub__  # type: ignore[assignment]
    __imul__ = np.ndarray.__mul__  # type: ignore[assignment]
    __itruediv__ = np.ndarray.__truediv__  # type: ignore[assignment]


class Band(Host):
    """A causal mask that attention need not read. What is derived from one has no `window`."""

    window = 0
    bulk = False


class _At:
    def __init__(self, array: Host, index: Any = None) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._array, index)

    def multiply(self, factor: Any) -> Host:
        result = self._array.copy()
        result[self._index] *= factor
        return result

    def add(self, term: Any) -> Host:
        result = self._array.copy()
        np.add.at(result, self._index, term)
        return result


def numpy_type(dtype: Any) -> np.dtype:
    if isinstance(dtype, mx.Dtype):
        return _NUMPY_TYPES.get(dtype, F32)
    return np.dtype(dtype) if np.dtype(dtype).kind in "biu" else F32


def to_host(value: Any) -> Any:
    """Convert the arrays in a value, or in a list or tuple."""
    if type(value) is Host:
        return value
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
