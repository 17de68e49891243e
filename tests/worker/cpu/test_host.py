"""Each method and operator of `Host` against those of real MLX arrays."""

import copy
import operator

import mlx.core as mx
import numpy as np
import pytest

from pyrite.worker.backends.cpu.host import Host, to_host
from pyrite.worker.backends.cpu.stand_in import core
from support.against_mlx import EVERY, FLOATS, INTEGERS, NUMBERS, Draw, assert_same, compare, real

EXAMPLES = 40
DTYPES = (mx.float32, mx.int32, mx.int64, mx.bool_)


def plain(dtypes=NUMBERS, low=-3):
    return lambda d: d.call(d.array(dtypes, low=low))


def reduction(dtypes):
    return lambda d: d.call(d.array(dtypes), axis=d.axes(), keepdims=d.flag())


def scan(d):
    return (d.array(), d.choice(None, d.axis)), d.choice({}, {"reverse": True})


def spread(d):
    return d.call(d.array(shape=(3, 4)), axis=d.choice(None, 0), keepdims=d.flag(), ddof=1)


def search(d):
    return d.call(d.array(NUMBERS), axis=d.choice(None, d.axis), keepdims=d.flag())


METHODS = {
    **dict.fromkeys(["abs", "conj", "cos", "exp", "sin", "square", "tolist"], plain()),
    **dict.fromkeys(["log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt"], plain(low=1)),
    **dict.fromkeys(["all", "any", "max", "mean", "min", "sum"], reduction(EVERY)),
    **dict.fromkeys(["logsumexp", "prod"], reduction(FLOATS)),
    **dict.fromkeys(["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"], scan),
    **dict.fromkeys(["std", "var"], spread),
    **dict.fromkeys(["argmax", "argmin"], search),
    "astype": lambda d: d.call(d.array(EVERY), dtype=d.choice(*DTYPES)),
    "diag": lambda d: d.call(d.array(EVERY, (3,)), k=d.integer(-1, 1)),
    "diagonal": lambda d: d.call(d.array(EVERY, (3, 4, 2)), offset=1, axis1=0, axis2=1),
    "flatten": lambda d: d.call(d.array(EVERY, (2, d.length - 1, 3)), start_axis=0, end_axis=1),
    "item": lambda d: d.call(d.array(EVERY, (1,))),
    "moveaxis": lambda d: d.call(d.array(EVERY), source=d.axis, destination=d.any_axis()),
    "reshape": lambda d: d.call(d.array(EVERY), *d.choice((-1, d.length), [(d.length, -1)])),
    "round": lambda d: d.call(d.array(), decimals=d.integer(0, 2)),
    "split": lambda d: d.call(d.array(EVERY), indices_or_sections=[1], axis=d.axis),
    "squeeze": lambda d: d.call(d.array(shape=(1, *d.shape)), axis=d.choice(None, 0, (0,))),
    "swapaxes": lambda d: d.call(d.array(EVERY), d.axis, d.any_axis()),
    "transpose": lambda d: d.call(
        d.array(EVERY), *d.choice((), d.rng.permutation(d.ndim).tolist())
    ),
    "view": lambda d: d.call(d.array(), dtype=d.choice(mx.uint32, mx.float32)),
}
PROPERTIES = ("T", "imag", "itemsize", "mT", "nbytes", "ndim", "real", "shape", "size")
OPERATORS = {
    **dict.fromkeys(["add", "mul", "pow", "floordiv", "mod"], NUMBERS),
    **dict.fromkeys(["sub", "truediv"], FLOATS),
    **dict.fromkeys(["and", "or", "xor", "lshift", "rshift"], INTEGERS),
}


def test_no_method_of_mlx_arrays_is_left_out_here():
    public = {name for name in dir(mx.array) if not name.startswith("_")}
    assert public == {*METHODS, *PROPERTIES, "at", "dtype"}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_agrees_with_mlx(name):
    for seed in range(EXAMPLES):
        compare(getattr(Host, name), getattr(mx.array, name), *METHODS[name](Draw(seed)))


@pytest.mark.parametrize("name", PROPERTIES)
def test_a_property_agrees_with_mlx(name):
    read = operator.attrgetter(name)
    for seed in range(5):
        compare(read, read, [Draw(seed).array(shape=(2, 3, 4))], {})


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_agrees_with_mlx_and_in_place_spares_views(name):
    for seed in range(EXAMPLES):
        d = Draw(seed)
        dtypes = [d.choice(*OPERATORS[name])]
        operands = d.array(dtypes, low=1), d.operand(dtypes, low=1)
        for apply in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"):
            compare(apply, apply, operands, {})


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum", "minimum"])
def test_at_agrees_with_mlx_also_where_an_index_repeats(name):
    def update(x, index, operand):
        return getattr(x.at[index], name)(operand)

    for seed in range(EXAMPLES):
        d = Draw(seed)
        x = d.array(shape=(d.length, 3))
        index = d.choice(0, (..., slice(2)), d.indices(5), (d.indices(5), slice(1, None)))
        compare(update, update, (x, index, d.choice(1.5, d.array(shape=x[index].shape, low=1))), {})


@pytest.mark.parametrize("derive", [lambda x: x.astype(mx.float32), copy.deepcopy, core.array])
def test_a_cast_or_copy_is_independent_of_its_source(derive):
    x = to_host(np.zeros(3))
    y = derive(x)
    y[0], x[1] = 9, 5
    assert (x.tolist(), y.tolist()) == ([0, 5, 0], [9, 0, 0])


def test_assignment_agrees_with_mlx_or_is_refused_where_another_array_would_change():
    x, expected = (to_host(np.zeros(6)) + 1).reshape(2, 3), mx.ones((2, 3))
    for array in (x, expected):
        array[0, 1:] = 9
        array[1] *= 2
    with pytest.raises(ValueError, match="shares memory"):
        x[0][0] = 7
    assert_same(x, expected)


def test_a_cast_to_16_bits_keeps_float32_and_a_read_only_array_is_not_copied():
    x = to_host(np.full(3, 1 + 2**-20))
    x.flags.writeable = False
    assert_same(x.astype(mx.bfloat16), real(x))
    assert np.shares_memory(x.astype(mx.float32), x)


@pytest.mark.parametrize("shape", [(70,), (0, 70), (1, 70), (1, 37, 70)])
@pytest.mark.parametrize("outputs", [1, 9])
def test_a_product_with_a_transposed_matrix_is_numpys(shape, outputs):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=shape), rng.normal(size=(outputs, 70))
    y = to_host(x) @ to_host(weight).T
    assert y.shape == (*shape[:-1], outputs)
    np.testing.assert_allclose(y, x @ weight.T, atol=1e-4)
