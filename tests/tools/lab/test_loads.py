"""The costly requests of the soak, on real Granite, under a real cap."""

import pytest

from pyrite.client.connection import get_status, stream
from pyrite.shared.errors import PyriteError
from pyrite.tools.lab import cap, loads
from pyrite.tools.lab.soak import capped_service
from support.running import GRANITE, answer, greedy


@pytest.fixture(scope="module")
def capped(granite):
    try:
        cap.check_possible()
    except PyriteError as error:
        pytest.skip(str(error))
    with capped_service(GRANITE, 1_500_000_000) as session:
        session.expected = answer(stream(greedy(range(100, 400), 2), session.home))  # warms it
        yield session


def processes(status):
    return status.daemon_pid, status.gateway_pid, status.workers[0].pid


@pytest.mark.parametrize("name", loads.LOADS)
def test_a_costly_request_harms_nobody_else(capped, name):
    before = processes(get_status(capped.home))
    outcomes = loads.apply(loads.LOADS[name], capped.home)
    assert all(map(loads.is_harmless, outcomes)), outcomes
    if name in ("enums", "logprobs"):
        assert set(outcomes) == {"answered"}
    assert answer(stream(greedy(range(100, 400), 2), capped.home)) == capped.expected
    assert processes(get_status(capped.home)) == before
