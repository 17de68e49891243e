import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def off_the_gpu():
    """The stand-in follows MLX's CPU kernels. Metal's may break ties another way."""
    with mx.stream(mx.cpu):
        yield
