"""Let MLX code run at once on NumPy arrays.

MLX's CPU build takes about 0.1 ms to evaluate anything, and a layer would need that half a dozen
times between our kernels. So each function of `mlx.core` is wrapped: given a `Host` array it
runs its version from `eager_ops`, or failing that, converts, runs MLX and converts back. Given
none, it is MLX's own. That way mlx-lm's model code runs unchanged on both back ends.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.worker.backends.cpu.eager_ops import OPERATIONS
from pyrite.worker.backends.cpu.host import Host, numpy_type, to_host, to_mlx

Function = Callable[..., Any]
_NATIVE = type(mx.add)
_COMPILED = type(mx.compile(lambda: None))
_ASTYPE = mx.array.astype
_MODELS = ("mlx_lm.models.", "pyrite.worker.model.layers.")
_PACKAGES = ("mlx.core", "mlx.nn", *_MODELS)
# These take whole trees or functions, or already accept NumPy arrays.
_UNTOUCHED = {"asarray", "async_eval", "compile", "eval", "from_dlpack"}
_wrappers: dict[int, Function] = {}  # by the identity of what each wraps, and of itself


def install() -> None:
    """Wrap the functions in the modules that are loaded now. May be called again."""
    modules = {name: m for name, m in sys.modules.items() if name.startswith(_PACKAGES)}
    for name, versions in OPERATIONS.items():
        for function, version in versions.items() if name in modules else ():
            _wrap(getattr(modules[name], function), version)
    for module in modules.values():
        for name, value in list(vars(module).items()):
            if name not in _UNTOUCHED and (wrapped := _wrapped(value)):
                setattr(module, name, wrapped)
            elif isinstance(value, type) and value.__module__ == module.__name__:
                _wrap_closure(vars(value).get("__call__"))
    for name, module in modules.items():
        if name.startswith(_MODELS) and "mx" in vars(module):
            vars(module)["mx"] = _Core()
    mx.array.astype = lambda self, dtype, **options: _ASTYPE(self, to_mlx(dtype), **options)


class _ArrayType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, mx.array | Host)

    def __call__(cls, value: Any, dtype: Any = None) -> Any:
        if not _on_host((value, dtype)):
            return mx.array(value, dtype)
        return to_host(np.array(value, None if dtype is None else numpy_type(dtype)))


class _Array(metaclass=_ArrayType):
    """`mx.array`, which also recognises `Host` arrays and takes their dtypes."""


class _Core:
    """`mlx.core` as model code sees it: with two classes replaced that others must keep."""

    array = _Array

    def finfo(self, dtype: Any) -> Any:
        return mx.finfo(to_mlx(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)


def _wrapped(value: Any) -> Function | None:
    if type(value) is _COMPILED and hasattr(value, "__code__"):
        return _wrap(value, _uncompiled(value))
    return _wrap(value, None) if id(value) in _wrappers or type(value) is _NATIVE else None


def _wrap_closure(function: Any) -> None:
    """MLX's activation modules keep their function in one."""
    for cell in getattr(function, "__closure__", None) or ():
        if wrapped := _wrapped(cell.cell_contents):
            cell.cell_contents = wrapped


def _wrap(native: Function, version: Function | None) -> Function:
    def either(*args: Any, **kwargs: Any) -> Any:
        if not (args and type(args[0]) is Host) and not _on_host((*args, *kwargs.values())):
            return native(*args, **kwargs)
        if version:
            kwargs = {key: _from_mlx(value) for key, value in kwargs.items()}
            result = version(*map(_from_mlx, args), **kwargs)
            if result is not NotImplemented:
                return to_host(result)
        return through_mlx(native, args, kwargs)

    if id(native) not in _wrappers:
        _wrappers[id(native)] = _wrappers[id(either)] = either
    return _wrappers[id(native)]


def through_mlx(native: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The slow path. A profile that shows it names an operation that `eager_ops` should have."""
    return to_host(native(*to_mlx(args), **{key: to_mlx(value) for key, value in kwargs.items()}))


def _on_host(values: Any) -> bool:
    return any(
        _on_host(value) if isinstance(value, list | tuple) else isinstance(value, Host | np.dtype)
        for value in values
    )


def _from_mlx(value: Any) -> Any:
    return to_host(value) if type(value) in (mx.array, list) else value


def _uncompiled(function: Any) -> Function:
    """MLX keeps no reference to the original that Python can reach, only its attributes."""
    plain = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    plain.__kwdefaults__ = function.__kwdefaults__
    return plain
