import numpy as np
import pytest

from pyrite.worker.backends.cpu.host import to_host


@pytest.mark.parametrize("shape", [(70,), (0, 70), (1, 70), (1, 37, 70)])
@pytest.mark.parametrize("outputs", [1, 9])
def test_a_product_with_a_transposed_matrix_is_numpys(shape, outputs):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=shape), rng.normal(size=(outputs, 70))
    y = to_host(x) @ to_host(weight).T
    assert y.shape == (*shape[:-1], outputs)
    np.testing.assert_allclose(y, x @ weight.T, atol=1e-4)
