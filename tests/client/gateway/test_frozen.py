"""The daemon notices a gateway that is frozen, says so, and replaces it."""

import os
import signal
import socket

import httpx2
import pytest

from pyrite.daemon.supervisor.gateway import FROZEN_SECONDS, Pulse
from support import running
from support.running import wait_for

# Loaded by every process of the service. The handler runs in the event loop's thread.
SPIN_ON_SIGNAL = """
import signal

def spin(*_):
    while True:
        pass

signal.signal(signal.SIGUSR2, spin)
"""


@pytest.fixture(scope="module")
def service(tiny_model, tmp_path_factory):
    env = running.running_first(SPIN_ON_SIGNAL, tmp_path_factory.mktemp("site"))
    with running.service(tiny_model("granite_bf16"), env=env) as service:
        yield service


@pytest.mark.parametrize("freeze", [signal.SIGSTOP, signal.SIGUSR2])
def test_a_frozen_gateway_is_reported_and_replaced(service, freeze):
    health = f"{service.url}/health"
    assert httpx2.get(health, timeout=60).status_code == 200
    frozen = service.status().gateway_pid
    os.kill(frozen, freeze)
    assert "gateway does not respond" in wait_for(lambda: service.status().fault)
    wait_for(lambda: service.status().gateway_pid not in (None, frozen))
    assert httpx2.get(health, timeout=60).status_code == 200
    assert service.status().fault is None


def test_a_nights_sleep_is_not_taken_for_silence():
    with socket.socket() as listener:
        pulse = Pulse(listener)
    with pulse.socket, pulse.theirs:
        pulse._ticked -= 8 * 3600
        pulse.tick()
        assert 0 < pulse.silence < FROZEN_SECONDS
        pulse.theirs.send(b"?")
        pulse.listen()
        assert pulse.silence == 0
