"""Each function of the NumPy stand-in against real MLX, on seeded random arguments."""

import importlib

import mlx.core as mx
import numpy as np
import pytest

from pyrite.worker.backends.cpu import stand_in
from pyrite.worker.backends.cpu.host import Host, to_host
from pyrite.worker.backends.cpu.operations import VERSIONS
from pyrite.worker.backends.cpu.stand_in import CPU_CODE, core
from support.against_mlx import EVERY, FLOATS, NUMBERS, Draw, assert_same, compare, converted, real

EXAMPLES = 60


def along_axis(d):
    """Distinct indices for each row, as a router's are."""
    order = d.rng.random(d.shape).argsort(d.axis).astype(np.uint32)
    return order.take(range(d.integer(1, d.length)), d.axis)


def put_along_axis(d):
    indices = along_axis(d)
    return d.call(d.array(), indices=indices, values=d.array(shape=indices.shape), axis=d.axis)


def take_along_axis(d):
    if d.axis == -1 and d.flag():
        return d.call(d.array(EVERY), indices=along_axis(d))
    return d.call(d.array(EVERY), indices=along_axis(d), axis=d.axis)


def conv1d(d):
    channels, width = d.integer(2, 5), d.integer(1, 4)
    groups = d.choice(channels, channels, 1)
    x = d.array(shape=(d.integer(1, 2), width + d.integer(0, 5), channels))
    weight = d.array(shape=(channels, width, channels // groups))
    return d.call(x, weight, stride=d.choice(1, 1, 2), padding=0, dilation=1, groups=groups)


def rope(d):
    dims = d.choice(4, 8, 40)
    x = d.array(shape=(2, 3, d.integer(1, 4), dims + d.choice(0, 6)))
    offset = d.choice(0, 7, np.array(3, np.int32), np.array([1, 5], np.int32))
    periods = {"base": None, "freqs": d.array(shape=(dims // 2,), low=1)}
    options = dict(traditional=d.flag(), scale=d.choice(1.0, 0.5), offset=offset)
    return (x, dims), options | d.choice({"base": 1e4}, periods)


def attention(d):
    batch, length = d.choice(1, 1, 1, 2), d.integer(1, 5)
    span = length + d.integer(0, 70)
    q = d.array(shape=(batch, 4, length, 16))
    k, v = (d.array(shape=(batch, 2, span, 16)) for _ in "kv")
    seen = d.array(["bool"], (length, span)) | (np.arange(span) == 0)
    mask = d.choice(None, "causal", seen, seen[None, None], d.array(shape=(length, span)))
    return (q, k, v), dict(scale=0.1, mask=mask, sinks=d.choice(None, d.array(shape=(4,))))


def gated_delta(d):
    batch, length = d.choice(1, 1, 2), d.integer(1, 11)
    q, k = (d.array(shape=(batch, length, 2, 16)) / 16 for _ in "qk")
    v, beta = d.array(shape=(batch, length, 4, 8)), d.array(shape=(batch, length, 4), low=0) / 4
    g = d.array(shape=d.choice(beta.shape, (*beta.shape, 16)), low=0) / 4
    return d.call(q, k, v, g, beta, state=d.array(shape=(batch, 4, 8, 16)), mask=None)


def unary(dtypes=NUMBERS, low=-3):
    return lambda d: d.call(d.array(dtypes, low=low))


def binary(d):
    return d.call(d.array(NUMBERS), d.operand(("float32", "int32")))


def reduction(d):
    return d.call(d.array(EVERY), axis=d.axes(), keepdims=d.flag())


def joining(d):
    return d.call([d.array(("float32", "int32")) for _ in range(d.integer(1, 3))], axis=d.axis)


ARGUMENTS = {
    **dict.fromkeys(["abs", "cos", "exp", "sigmoid", "sin", "square", "tanh"], unary()),
    **dict.fromkeys(["log", "log1p", "rsqrt", "sqrt"], unary(low=1)),
    **dict.fromkeys(["contiguous", "stop_gradient", "zeros_like"], unary(EVERY)),
    **dict.fromkeys(["logaddexp", "maximum", "minimum"], binary),
    **dict.fromkeys(["max", "mean", "min", "sum"], reduction),
    **dict.fromkeys(["concatenate", "stack"], joining),
    "argmax": lambda d: d.call(d.array(NUMBERS), axis=d.choice(None, d.axis), keepdims=d.flag()),
    "argpartition": lambda d: d.call(d.array(), kth=d.integer(0, d.length - 1), axis=d.axis),
    "argsort": lambda d: d.call(d.array(NUMBERS, (3, 40)), axis=d.choice(None, 0, -1)),
    "broadcast_to": lambda d: d.call(d.array(EVERY), shape=(2, *d.shape)),
    "clip": lambda d: d.call(d.array(), a_min=d.choice(None, -4.0), a_max=d.operand()),
    "conv1d": conv1d,
    "cumsum": lambda d: (
        (d.array(EVERY), d.choice(None, d.axis)),
        d.choice({}, {"reverse": True}, {"inclusive": False}),
    ),
    "depends": lambda d: d.call(d.choice(d.array(), [d.array(), d.array()]), [d.array()]),
    "expand_dims": lambda d: d.call(d.array(EVERY), axis=d.choice(d.axis, (0, -1), [0, 2])),
    "flatten": lambda d: d.call(d.array(EVERY), start_axis=d.axis, end_axis=-1),
    "matmul": lambda d: d.call(d.array(), d.array(shape=(d.shape[-1], 3))),
    "moveaxis": lambda d: d.call(d.array(EVERY), source=d.axis, destination=d.any_axis()),
    "put_along_axis": put_along_axis,
    "repeat": lambda d: d.call(d.array(EVERY), repeats=2, axis=d.choice(None, d.axis)),
    "softmax": lambda d: ((d.array(), d.axes()), d.choice({}, {"precise": True})),
    "split": lambda d: d.call(
        d.array(EVERY), indices_or_sections=d.choice(d.length, [1], [1, 2]), axis=d.axis
    ),
    "squeeze": lambda d: d.call(d.array(shape=(1, *d.shape, 1)), axis=d.choice(None, 0, [0, -1])),
    "swapaxes": lambda d: d.call(d.array(EVERY), axis1=d.axis, axis2=d.any_axis()),
    "take": lambda d: d.call(
        d.array(EVERY), indices=d.choice(0, -1, d.indices((2, 3))), axis=d.choice(None, d.axis)
    ),
    "take_along_axis": take_along_axis,
    "topk": lambda d: d.call(d.array(NUMBERS), k=d.integer(1, d.length), axis=d.axis),
    "transpose": lambda d: d.call(d.array(EVERY), axes=d.rng.permutation(d.ndim).tolist()),
    "tril": lambda d: d.call(d.array(EVERY, (3, 4)), k=d.integer(-2, 2)),
    "unflatten": lambda d: d.call(d.array(EVERY), axis=d.axis, shape=d.choice((1, -1), [-1, 1])),
    "where": lambda d: d.call(d.array(["bool"]), d.operand(NUMBERS), d.choice(d.array(), 0.5)),
    "rms_norm": lambda d: d.call(
        d.array(), weight=d.choice(None, d.array(shape=d.shape[-1:])), eps=1e-5
    ),
    "rope": rope,
    "scaled_dot_product_attention": attention,
    "swiglu": lambda d: d.call(d.array(), x=d.array(shape=d.choice(d.shape, d.shape[-1:]))),
    "gated_delta_ops": gated_delta,
}
# MLX leaves the order within these results open, so they have a test of their own, as has `zeros`.
UNORDERED = ("argpartition", "topk")
FUNCTIONS = [(module, name) for module, names in VERSIONS.items() for name in names]


def both(module, name):
    ours = core.fast if module == "mlx.core.fast" else CPU_CODE.load(module)
    return getattr(ours, name), getattr(importlib.import_module(module), name)


@pytest.fixture
def slow_calls(monkeypatch):
    calls, through_mlx = [], stand_in.through_mlx
    monkeypatch.setattr(stand_in, "through_mlx", lambda *a: calls.append(a) or through_mlx(*a))
    return calls


@pytest.mark.parametrize(
    ("module", "name"), [each for each in FUNCTIONS if each[1] not in (*UNORDERED, "zeros")]
)
def test_a_function_agrees_with_mlx(module, name, slow_calls):
    for seed in range(EXAMPLES):
        compare(*both(module, name), *ARGUMENTS[name](Draw(seed)))
    assert len(slow_calls) < 0.8 * EXAMPLES  # or MLX was mostly compared with itself


@pytest.mark.parametrize("name", UNORDERED)
def test_a_selection_has_the_items_that_mlx_selects(name, slow_calls):
    for seed in range(EXAMPLES):
        d = Draw(seed)
        args, kwargs = ARGUMENTS[name](d)
        found = getattr(core, name)(*to_host(args), **kwargs)
        expected = np.array(getattr(mx, name)(*converted(args, real), **kwargs))
        if name == "argpartition":
            chosen = range([*args, *kwargs.values()][1] + 1)
            found, expected = found.take(chosen, d.axis), expected.take(chosen, d.axis)
        assert_same(np.sort(found, d.axis), real(np.sort(expected, d.axis)))
    assert not slow_calls


@pytest.mark.parametrize("dtype", sorted(set(EVERY)))
def test_the_dtype_of_a_host_array_makes_host_arrays(dtype):
    ours, theirs = np.dtype(dtype), real(np.zeros(1, dtype)).dtype
    assert_same(core.zeros((2, 3), ours), mx.zeros((2, 3), theirs))
    assert_same(core.zeros(shape=4, dtype=ours), mx.zeros(4, theirs))
    assert_same(core.ones(4, dtype=ours), mx.ones(4, theirs))
    assert_same(core.array([0, 1], ours), mx.array([0, 1], theirs))
    assert core.finfo(np.dtype(*FLOATS)).min == mx.finfo(mx.float32).min


@pytest.mark.parametrize(
    "call",
    [
        lambda mx, x: mx.sum(x, -1, stream=mx.cpu),
        lambda mx, x: mx.zeros_like(x, mx.int32),
        lambda mx, x: mx.cumsum(x, dtype=mx.float32),
        lambda mx, x: mx.pad(x, 1),
        lambda mx, x: mx.linalg.norm(x, axis=-1),
        lambda mx, x: mx.maximum(mx.ones(x.shape), x),
        lambda mx, x: mx.concatenate([mx.ones(x.shape), x]),
        lambda mx, x: mx.compile(lambda y, gain=2: mx.exp(y) * gain, shapeless=True)(x),
        lambda mx, x: mx.array(x),
    ],
)
def test_other_functions_arguments_and_mixtures_agree_with_mlx(call):
    for seed in range(5):
        compare(lambda x: call(core, x), lambda x: call(mx, x), [Draw(seed).array()], {})


def test_without_host_arrays_it_is_mlx_and_both_kinds_count_as_arrays():
    lazy = core.exp(core.zeros((2, 2), mx.bfloat16))
    assert type(lazy) is mx.array and lazy.dtype == mx.bfloat16
    assert isinstance(lazy, core.array) and isinstance(np.ones(1).view(Host), core.array)
    assert not isinstance(np.ones(1), core.array)
