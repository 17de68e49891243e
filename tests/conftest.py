from functools import cache

import pytest

from pyrite.shared.checkpoint.hub import fetch_model
from support import running, tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a case's name to its checkpoint, which tests must not change."""
    return cache(lambda name: tiny.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_service(tiny_model):
    """Shared by all tests, which must leave it running."""
    with running.service(tiny_model("granite_bf16")) as service:
        yield service


@pytest.fixture(scope="session")
def granite():
    return fetch_model(running.GRANITE)


@pytest.fixture(scope="session")
def granite_service(granite):
    """Real Granite, all in RAM. Shared by all tests, which must leave it running."""
    with running.service(running.GRANITE, "--memory=4GB") as service:
        yield service
