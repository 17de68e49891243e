"""Random arguments for MLX's functions, and a comparison of the NumPy stand-in with real MLX."""

import contextlib

import mlx.core as mx
import numpy as np

from pyrite.worker.backends.cpu.host import Host

FLOATS = ("float32",)
INTEGERS = ("int32", "uint32", "int64")
NUMBERS = (*FLOATS, *FLOATS, *INTEGERS)
EVERY = (*NUMBERS, "bool")


class Draw:
    """One seeded example. `x` is its first array, which `axis` and the like refer to."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape = tuple(self.integer(1, 4) for _ in range(self.integer(1, 4)))
        self.ndim = len(self.shape)
        self.axis = self.any_axis()
        self.length = self.shape[self.axis]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.choice(False, True)

    def any_axis(self):
        return self.integer(-self.ndim, self.ndim - 1)

    def axes(self):
        several = self.rng.permutation(self.ndim)[: self.integer(1, self.ndim)].tolist()
        return self.choice(None, self.axis, several, tuple(several))

    def array(self, dtypes=FLOATS, shape=None, low=-3):
        """Row-major, column-major, or with gaps. Integers repeat, so that there are ties."""
        dtype, shape = self.choice(*dtypes), self.shape if shape is None else shape
        values = self.rng.uniform(max(low, 0) if dtype == "uint32" else low, 4, shape)
        values = np.asarray(values > 0 if dtype == "bool" else values, dtype)
        return self.choice(values, values.copy("F"), np.stack([values, values], -1)[..., 0])

    def operand(self, dtypes=FLOATS, low=-3):
        """Something that broadcasts against `shape`."""
        return self.choice(self.array(dtypes, low=low), self.array(dtypes, self.shape[-1:], low), 2)

    def indices(self, shape):
        return self.rng.integers(0, self.length, shape).astype(self.choice(*INTEGERS))

    def call(self, *args, **named):
        """Pass the first few of `named` by position, and the others by keyword."""
        items, count = list(named.items()), self.integer(0, len(named))
        return (*args, *(value for _, value in items[:count])), dict(items[count:])


def converted(value, convert):
    if isinstance(value, np.ndarray):
        return convert(value)
    if isinstance(value, dict):
        return {key: converted(each, convert) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(converted(each, convert) for each in value)
    return value


def real(array):
    return mx.array(array.copy())


def arrays_in(value):
    found = []
    converted(value, found.append)
    return found


def assert_same(found, expected):
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif not isinstance(expected, mx.array):
        assert found == expected
    else:
        assert isinstance(found, Host) and found.shape == expected.shape
        if mx.issubdtype(expected.dtype, mx.floating):
            assert found.dtype == np.float32
            expected = expected.astype(mx.float32)
        else:
            assert found.dtype.kind in ("b" if expected.dtype == mx.bool_ else "iu")
        np.testing.assert_allclose(np.asarray(found), np.array(expected), rtol=1e-4, atol=1e-5)


def compare(ours, theirs, args, kwargs):
    """The results agree, and neither the call nor a write to its result changes an argument."""
    expected = theirs(*converted(args, real), **converted(kwargs, real))
    args, kwargs = converted((args, kwargs), lambda array: array.view(Host))
    inputs = arrays_in((args, kwargs))
    before = [np.array(array) for array in inputs]
    found = ours(*args, **kwargs)
    assert_same(found, expected)
    for array in arrays_in(found):
        with contextlib.suppress(ValueError):  # a view refuses
            array[...] = ~array if array.dtype == bool else array + 1
    assert all(map(np.array_equal, inputs, before))
