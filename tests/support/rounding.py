"""Compares results that differ only in the shapes of the products that gave them.

The CPU kernels promise the same bits. Metal picks a kernel, and so an order of sums, by shape.
"""

import numpy as np

FLOAT32 = 1e-4  # on logits whose standard deviation is about 1
SIXTEEN_BIT = 0.2


def assert_same_logits(found, expected, backend, tolerance):
    if backend == "cpu":
        np.testing.assert_array_equal(found, expected)
    else:
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def tolerance_of(case):
    return SIXTEEN_BIT if case.endswith("16") else FLOAT32
