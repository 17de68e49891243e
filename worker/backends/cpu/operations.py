"""MLX's operations on `Host` arrays. Each returns NotImplemented to leave a case to MLX."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pyrite.worker.backends.cpu import kernels
from pyrite.worker.backends.cpu.host import F32, Band, Host, numpy_type


def sigmoid(x: Host) -> Any:
    return 1 / (1 + np.exp(np.minimum(-np.asarray(x, F32), 88)))


def softmax(x: Host, axis: int | None = None, *, precise: bool = False) -> Any:
    if axis is None:
        return NotImplemented
    return kernels.softmax(x.swapaxes(axis, -1)).swapaxes(axis, -1)


def topk(x: Host, k: int, axis: int = -1) -> Any:
    return np.sort(x, axis).take(range(-k, 0), axis)


def take_along_axis(x: Host, indices: Host, axis: int | None = -1) -> Any:
    if axis == -1 and x.size == x.shape[-1]:  # one token, for which NumPy's own is slow
        return x.take(indices)
    return np.take_along_axis(x, indices, axis)


def put_along_axis(x: Host, indices: Host, values: Host, axis: int | None = None) -> Any:
    result = np.array(x, order="C")
    np.put_along_axis(result, indices, values, axis)
    return result


def unflatten(x: Host, axis: int, shape: tuple[int, ...]) -> Any:
    return x.reshape(*x.shape[:axis], *shape, *x.shape[axis:][1:])


def depends(inputs: Any, dependencies: Any) -> Any:
    """Nothing here is lazy, so the order is already kept."""
    return inputs[...] if isinstance(inputs, Host) else [each[...] for each in inputs]


def conv1d(
    x: Host, weight: Host, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1
) -> Any:
    channels, width, _ = weight.shape
    if (stride, padding, dilation, groups) != (1, 0, 1, channels) or x.shape[-1] != channels:
        return NotImplemented
    length, taps = x.shape[1] - width + 1, np.ascontiguousarray(weight[..., 0].T)
    return sum(x[:, tap : tap + length] * taps[tap] for tap in range(width))


def swiglu(gate: Host, x: Host) -> Any:
    if gate.shape != x.shape:
        return NotImplemented
    width = x.shape[-1]
    return kernels.swiglu(gate.reshape(-1, width), x.reshape(-1, width)).reshape(x.shape)


@cache
def _inverse_freqs(dims: int, base: float) -> np.ndarray:
    return (base ** (-np.arange(0, dims, 2) / dims)).astype(F32)


def rope(
    x: Host,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: Any,
    freqs: Host | None = None,
) -> Any:
    if np.ndim(offset):
        return NotImplemented
    inverse = _inverse_freqs(dims, base) if freqs is None else 1 / freqs
    return kernels.rope(x, dims, traditional, inverse, int(offset), scale)


def attention(
    q: Host, k: Host, v: Host, *, scale: float, mask: Any = None, sinks: Host | None = None
) -> Any:
    explicit = isinstance(mask, np.ndarray)
    if len(q) != 1 or k.dtype != v.dtype or (explicit and (mask.ndim, mask.dtype) != (2, bool)):
        return NotImplemented
    options: dict[str, Any] = {"causal": False, "mask": mask}
    if isinstance(mask, str):  # only prefill names it, even for one token (`KVCache.make_mask`)
        options = {"bulk": True}
    elif isinstance(mask, Band) and mask.window:
        options = {"bulk": mask.bulk, "window": mask.window}
    return kernels.attention(q[0], k[0], v[0], scale, sinks=sinks, **options)[None]


def gated_delta(
    q: Host, k: Host, v: Host, g: Host, beta: Host, state: Host, mask: Host | None = None
) -> Any:
    if len(q) != 1 or mask is not None:
        return NotImplemented
    y, new_state = kernels.gated_delta(q[0], k[0], v[0], g[0], beta[0], state[0])
    return y[None], new_state[None]


_AS_IN_NUMPY = """
    abs broadcast_to clip concatenate cos exp expand_dims log log1p logaddexp matmul maximum minimum
    moveaxis repeat sin split sqrt square stack swapaxes take tanh transpose tril where zeros_like
"""
_AS_METHODS = ("argmax", "cumsum", "flatten", "max", "mean", "min", "squeeze", "sum")

# By module, the functions that have a version here. MLX runs all the others.
VERSIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "mlx.core": {name: getattr(np, name) for name in _AS_IN_NUMPY.split()}
    | {name: getattr(Host, name) for name in _AS_METHODS}
    | {
        "argpartition": lambda x, kth, axis=-1: x.argpartition(kth, axis),
        "argsort": lambda x, axis=-1: x.argsort(axis, kind="stable"),
        "contiguous": lambda x: x.copy(),
        "conv1d": conv1d,
        "depends": depends,
        "put_along_axis": put_along_axis,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "sigmoid": sigmoid,
        "softmax": softmax,
        "stop_gradient": lambda x: x[...],
        "take_along_axis": take_along_axis,
        "topk": topk,
        "unflatten": unflatten,
        "zeros": lambda shape, dtype: np.zeros(shape, numpy_type(dtype)),
    },
    "mlx.core.fast": {
        "rms_norm": lambda x, weight, eps: kernels.rms_norm(x, weight, eps),
        "rope": rope,
        "scaled_dot_product_attention": attention,
    },
    "mlx_lm.models.activations": {"swiglu": swiglu},
    "mlx_lm.models.gated_delta": {"gated_delta_ops": gated_delta},
}
