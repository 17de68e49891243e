"""The `mlx.core` of the CPU back end's models, which computes at once on NumPy arrays.

MLX's CPU build takes about 0.1 ms to evaluate anything, and a layer would need that half a dozen
times between our kernels. So a function that is given a `Host` array runs its version from
`operations`, or failing that, converts, runs MLX and converts back. Given none, it runs MLX, so
a model is still built from lazy arrays that take no memory.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.worker.backends.cpu import operations
from pyrite.worker.backends.cpu.host import Host, numpy_type, to_host, to_mlx
from pyrite.worker.backends.model_code import ModelCode, replaced

Function = Callable[..., Any]
# These take whole trees, or already accept NumPy arrays.
_UNWRAPPED = {"asarray", "async_eval", "eval", "from_dlpack"}
_MAY_BE_MLX = {mx.array, list}


def _dispatch(native: Function, version: Function | None) -> Function:
    def either(*args: Any, **kwargs: Any) -> Any:
        if not (args and type(args[0]) is Host) and not _on_host((*args, *kwargs.values())):
            return native(*args, **kwargs)
        if version:
            if not _MAY_BE_MLX.isdisjoint(map(type, (*args, *kwargs.values()))):
                args = tuple(map(_from_mlx, args))
                kwargs = {key: _from_mlx(value) for key, value in kwargs.items()}
            try:
                result = version(*args, **kwargs)
            except TypeError:  # an argument that only MLX takes, such as `stream`
                result = NotImplemented
            if result is not NotImplemented:
                return to_host(result)
        return through_mlx(native, args, kwargs)

    return either


def through_mlx(native: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The slow path. A profile that shows it names a function that `operations` should have."""
    return to_host(native(*to_mlx(args), **{key: to_mlx(value) for key, value in kwargs.items()}))


def _on_host(values: Any) -> bool:
    return any(
        _on_host(value) if isinstance(value, list | tuple) else isinstance(value, Host | np.dtype)
        for value in values
    )


def _from_mlx(value: Any) -> Any:
    return to_host(value) if type(value) in _MAY_BE_MLX else value


class _ArrayType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, mx.array | Host)

    def __call__(cls, value: Any, dtype: Any = None) -> Any:
        if not _on_host((value, dtype)):
            return mx.array(value, dtype)
        return to_host(np.array(value, None if dtype is None else numpy_type(dtype)))


class _Array(metaclass=_ArrayType):
    """`mx.array`, which also recognises `Host` arrays and takes their dtypes."""


def _wrapped(module: ModuleType, **attributes: Any) -> ModuleType:
    """A copy of `mlx.core` or a module in it, whose functions take `Host` arrays."""
    versions = operations.VERSIONS.get(module.__name__, {})
    wrapped: dict[str, Any] = {}
    for name, value in vars(module).items():
        if isinstance(value, ModuleType) and value.__name__.startswith("mlx.core."):
            wrapped[name] = _wrapped(value)
        elif type(value) is type(mx.add) and name not in _UNWRAPPED:
            wrapped[name] = _dispatch(value, versions.get(name))
    return replaced(module, **wrapped | attributes)


def _adapt(name: str, module: Any) -> None:
    for function, version in operations.VERSIONS.get(name, {}).items():
        setattr(module, function, _dispatch(getattr(module, function), version))
    if name == "mlx_lm.models.ministral3":
        # Mistral 4 computes these from positions alone, and so with MLX. It then casts them to
        # the dtype of a `Host` array, which MLX's arrays do not understand.
        scales = module._get_llama_4_attn_scale
        module._get_llama_4_attn_scale = lambda *args: to_host(scales(*args))


core = _wrapped(
    mx,
    array=_Array,
    compile=lambda fun, *args, **kwargs: _dispatch(mx.compile(fun, *args, **kwargs), fun),
    finfo=lambda dtype: mx.finfo(to_mlx(dtype)),
    metal=replaced(mx.metal, is_available=lambda: False),  # its kernels cannot read `Host` arrays
)
CPU_CODE = ModelCode("cpu", core, ["mlx.nn"], _adapt)

# Each method of MLX's arrays that NumPy's lack, or have with another meaning, is the function
# of the same name.
for _name in set(dir(mx.array)) - set(dir(Host)) | {"conj", "cumprod", "round"}:
    if not _name.startswith("_"):
        setattr(Host, _name, getattr(core, _name))
