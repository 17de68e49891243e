"""The worker's side of a sandbox, with a socket in place of each process."""

import os
import socket
from multiprocessing.connection import Connection
from types import SimpleNamespace

import pytest
from greenlet import greenlet

from pyrite.worker.sandbox import process
from pyrite.worker.sandbox.preparer import Preparer


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(process.psutil.Process, "kill", lambda process: None)
    ours, channel = socket.socketpair()
    server = process.ForkServer(ours)
    box = server.fork(1 << 40, 10)
    _, (descriptor,), _, _ = socket.recv_fds(channel, 99, 1)
    with channel, Connection(descriptor) as child:
        yield channel, box, child
    server.close()
    box.close()


def test_a_socket_stays_open_until_the_server_has_received_it(forked):
    channel, box, child = forked
    child.close()
    assert not box.ready
    channel.send(b".")
    assert box.ready or box.ready  # the first look takes the receipt


@pytest.mark.parametrize("slow", [False, True])
def test_a_long_layer_does_not_count_as_the_time_of_a_child_that_died(forked, monkeypatch, slow):
    channel, box, child = forked
    now = box.asked
    monkeypatch.setattr(process, "time", SimpleNamespace(monotonic=lambda: now))
    channel.send(b".")
    child.send_bytes(process._HELLO.pack(os.getpid(), 0))
    task = greenlet(box.call)
    task.switch(b"question")
    now += 9 * slow
    assert not box.ready
    child.close()
    now += 30
    with pytest.raises(process.Overrun) as caught:
        task.switch()
    assert caught.value.slow == slow


def test_a_vocabulary_that_cannot_be_indexed_does_not_end_the_server():
    Preparer(SimpleNamespace(load_grammars=lambda: 1 / 0), 100).load_grammars()
