import asyncio
import subprocess
import sys
from contextlib import ExitStack, aclosing, closing

import psutil
import pytest

from pyrite.client import Client, PyriteError, Turn
from pyrite.client.connection import astream, stream
from pyrite.client.terminal.report import reading
from pyrite.shared.events import Delta
from pyrite.shared.requests import Generate, Raw, Sampling
from pyrite.worker.engine.admission import MAX_ACTIVE
from support.running import greedy, wait_for

GREEDY = {"temperature": 0, "max_tokens": 8}
OUT_OF_DESCRIPTORS = """
import os, resource, time
from contextlib import suppress
from pyrite.client import Client, PyriteError

Client().status()
time.sleep(0.2)  # ZeroMQ closes a socket's descriptors in another thread
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
files = []
with suppress(OSError):
    while True:
        files.append(os.dup(1))
for _ in range(3):  # it fails at a later step with each one that is freed
    try:
        Client().status()
    except PyriteError as error:
        print(error.code, error)
    os.close(files.pop())
for fd in files:
    os.close(fd)
print(Client().status().state)
"""


@pytest.fixture
def client(tiny_service):
    return Client(tiny_service.home.root)


def test_every_form_of_a_conversation_gives_one_answer(client):
    turns = [{"role": "user", "content": "hi"}]
    reply = client.chat("hi", **GREEDY)
    assert reply.text and reply.usage.completion_tokens == 8
    assert client.chat(turns, **GREEDY).text == reply.text
    assert "".join(client.stream([Turn("user", "hi")], **GREEDY)) == reply.text
    assert "".join(getattr(e, "text", "") for e in client.events("hi", **GREEDY)) == reply.text
    assert client.complete(client.tokenize(turns), **GREEDY).text == reply.text


def test_options_reach_the_model(client):
    client.infill("a", "b", max_tokens=0)  # a cold prompt and a cached one differ by rounding
    seeded = [client.infill("a", "b", seed=s, temperature=1, max_tokens=16).text for s in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert len(client.complete("a", logprobs=2, **GREEDY).logprobs) == 8


def test_a_whole_float_is_an_integer(client):
    assert (
        client.chat("hi", temperature=0.0, top_k=40.0, max_tokens=2.0).usage.completion_tokens == 2
    )


def test_mistakes_are_named(client):
    with pytest.raises(TypeError, match="'temprature' is not an option"):
        client.chat("hi", temprature=0)
    for turn in ({"role": "user", "text": "hi"}, {"role": "robot"}, "hi"):
        with pytest.raises(PyriteError, match="Write each turn as"):
            client.chat([turn])
    with pytest.raises(PyriteError, match="top_p"):
        client.chat("hi", top_p=2)
    with pytest.raises(PyriteError) as raised:
        client.complete([7] * (client.status().context + 1))
    assert raised.value.code == "context_length"


def test_closing_a_stream_cancels_it(client):
    pieces = client.stream("hi", temperature=0)
    next(pieces)
    assert client.status().requests
    pieces.close()
    assert wait_for(lambda: not client.status().requests, 10)


def test_a_queued_request_is_told_that_it_waits(client):
    with ExitStack() as stack:
        for _ in range(MAX_ACTIVE + 1):
            last = stack.enter_context(closing(stream(greedy([7], None), client.home)))
            next(last)
        assert reading(next(last)).startswith("Waiting behind other requests")
    assert wait_for(lambda: not client.status().requests, 10)


def test_asyncio_gives_the_same_answers_and_keeps_no_descriptor(client):
    request = Generate(Raw("hi"), max_tokens=8, sampling=Sampling(temperature=0))

    async def one():
        async with aclosing(astream(request, client.home)) as events:
            return "".join([event.text async for event in events if isinstance(event, Delta)])

    async def many():
        return await asyncio.gather(*(one() for _ in range(8)))

    expected = client.complete("hi", **GREEDY).text
    before = psutil.Process().num_fds()
    assert asyncio.run(many()) == [expected] * 8
    assert wait_for(lambda: psutil.Process().num_fds() <= before, 10)


def test_running_out_of_descriptors_is_explained_and_passes(tiny_service):
    command = [sys.executable, "-c", OUT_OF_DESCRIPTORS]
    done = subprocess.run(command, env=tiny_service.env, capture_output=True, text=True, timeout=60)
    *refusals, state = done.stdout.splitlines()
    assert (state, len(refusals), done.stderr) == ("ready", 3, "")
    assert all(line.startswith("busy") and "ulimit -n" in line for line in refusals)
