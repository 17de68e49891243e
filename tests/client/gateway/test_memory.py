"""The daemon's own gateway under loads that could take it over its share of the budget."""

import json
import os
import re
import signal
import socket
import sys
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import pytest

from pyrite.client.gateway.encoding import gathered, pieces
from pyrite.client.gateway.http_connection import MAX_CONNECTIONS
from pyrite.client.gateway.intake import MAX_BYTES
from pyrite.client.gateway.protocols.chat import ChatBody, ChatReply
from pyrite.shared.events import Candidate, Delta, Done, TokenLogprobs
from pyrite.shared.sizes import MiB
from support import running
from support.running import wait_for

CHAT = "/v1/chat/completions"
SCORED = {"logprobs": True, "top_logprobs": 20, "logit_bias": dict.fromkeys("012345", -100)}


def chat(*contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return json.dumps({"messages": messages, "max_tokens": 1, **fields}).encode()


def after_image(size):
    return chat([{"type": "image_url", "image_url": {"url": "A" * size}}], "Go on. 😀")


def post(service, body, path=CHAT):
    headers = {"content-type": "application/json"}
    return httpx2.post(service.url + path, content=body, headers=headers, timeout=120)


def head(length):
    return (
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {length}\r\n\r\n"
    ).encode()


@pytest.fixture(scope="module")
def service(tiny_model):
    with running.service(tiny_model("granite_bf16")) as service:
        assert post(service, chat("Hello")).status_code == 200
        service.gateway = psutil.Process(service.status().gateway_pid)
        service.idle = service.gateway.memory_info().rss
        yield service


@pytest.fixture
def bounded(service):
    """The test must keep the gateway within the least limit, and all must be given back."""
    folder = Path(f"/proc/{service.gateway.pid}")
    leased = service.status().budget.leased
    if sys.platform == "linux":
        (folder / "clear_refs").write_text("5")  # forgets the peak
    yield service
    # The worker's own lease may have grown by a step or two.
    wait_for(lambda: service.status().budget.leased <= leased + 16 * MiB, 30)
    assert service.gateway.is_running() and "Traceback" not in service.home.log.read_text()
    if sys.platform == "linux":  # macOS counts pages that it is free to take back
        peak = int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) << 10
        assert peak < service.idle + 60 * MiB
        wait_for(lambda: service.gateway.memory_info().rss < service.idle + 5 * MiB, 30)


@contextmanager
def connections(service, count, data):
    """Clients that send `data`, as far as it is taken, and then do nothing."""

    def send(connection):
        with suppress(OSError):
            connection.sendall(data)

    def cut(connection):
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    url = httpx2.URL(service.url)
    with ExitStack() as stack:
        opened = [socket.create_connection((url.host, url.port), 60) for _ in range(count)]
        for connection in opened:
            stack.callback(cut, connection)
            threading.Thread(target=send, args=[connection], daemon=True).start()
        yield opened


@pytest.mark.parametrize(
    "body",
    [
        lambda: chat("a" * 16_000_000 + "😀"),
        lambda: chat("a" * 8_000_000 + "😀"),
        lambda: chat("a" * 16_000_000),
        lambda: chat(*[[{"text": "😀"}, {"text": "a" * 3_900_000}]] * 4),
    ],
)
def test_text_too_long_for_any_context_is_an_overflow(bounded, body):
    assert post(bounded, body()).json()["error"]["code"] == "context_length_exceeded"


def test_very_many_values_are_refused(bounded):
    assert post(bounded, chat("Hello", unknown=[{}] * 400_000)).status_code == 413
    assert post(bounded, chat("Hello", unknown=[{"a": 1.5}] * 60_000)).status_code == 200


def test_the_largest_body_of_old_images_is_served_from_a_lease(bounded):
    before, body = bounded.status().budget.leased, after_image(MAX_BYTES - 999)
    with connections(bounded, 1, head(len(body)) + body[:-1]):
        wait_for(lambda: bounded.status().budget.leased >= before + 12 * MiB, 30)
        wait_for(lambda: bounded.gateway.memory_info().rss > bounded.idle + 12 * MiB, 30)
    assert post(bounded, body).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_take_turns_and_small_ones_pass(bounded, chunked):
    body = after_image(16_000_000)

    def send(_):
        parts = (body[at : at + MiB] for at in range(0, len(body), MiB))
        return post(bounded, parts if chunked else body).status_code

    with ThreadPoolExecutor(8) as threads:
        statuses = threads.map(send, range(8))
        assert [post(bounded, after_image(size)).status_code for size in (9, 200_000)] == [200] * 2
        statuses = Counter(statuses)
    assert statuses[200] and set(statuses) <= {200, 408, 429}


@pytest.mark.parametrize(
    ("count", "declared", "sent"),
    [(40, MAX_BYTES, 1), (2, MAX_BYTES, 15 * MiB), (40, 400_000, 300_000)],
)
def test_stalled_bodies_lock_nobody_out(bounded, count, declared, sent):
    with connections(bounded, count, head(declared) + b" " * sent):
        for size in (9, 300_000, 15 * MiB):
            assert post(bounded, after_image(size)).status_code == 200


def test_idle_connections_make_way_for_new_ones(bounded):
    if psutil.Process().num_fds() + 2 * MAX_CONNECTIONS > os.sysconf("SC_OPEN_MAX"):
        pytest.skip("this process may open too few files")
    with connections(bounded, MAX_CONNECTIONS + 99, b"GET / HTTP/1.1\r\nCookie: " + b"a" * 15_000):
        assert post(bounded, chat("Hello")).status_code == 200
        assert bounded.gateway.num_fds() < MAX_CONNECTIONS + 50


@pytest.mark.parametrize(
    "headers", [b"a:\r\n" * 3000 + b"\r\n", b"a: " + b"b" * 20_000], ids=range(2)
)
def test_a_head_has_limits(bounded, headers):
    with connections(bounded, 1, b"GET / HTTP/1.1\r\nHost: localhost\r\n" + headers) as [
        connection
    ]:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_long_answer_waits_for_its_reader_and_is_the_same_unstreamed(bounded):
    asked = SCORED | {"max_tokens": 400, "temperature": 0, "cache_prompt": False}
    body = json.loads(chat("Hello", **asked, stream=True))
    with httpx2.stream("POST", bounded.url + CHAT, json=body, timeout=120) as response:
        wait_for(lambda: not bounded.status().requests)
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if "top_logprobs" in line]
    streamed = [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]]
    whole = post(bounded, chat("Hello", **asked)).json()["choices"][0]["logprobs"]["content"]
    assert len(whole) == 400 and whole == streamed


def test_a_reply_counts_what_it_holds_and_is_sent_in_pieces():
    token = Candidate(7, b" token", -1.2345678)
    delta = Delta(" token", logprobs=[TokenLogprobs(token, [token] * 20)])
    reply = ChatReply(ChatBody(messages=[], logprobs=True), "model")
    tracemalloc.start()
    for _ in range(4000):
        reply.keep(delta)
    sent = sum(map(len, gathered(pieces(reply.whole(Done("length", 1, 0, 4000, 0, 0))))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - (128 << 10) < reply.nbytes < 4000 * 400 < sent // 3


def test_a_killed_gateways_lease_is_freed(service):
    before = service.status().budget.leased
    with connections(service, 1, head(MAX_BYTES) + b" " * (MAX_BYTES - 1)):
        wait_for(lambda: service.status().budget.leased >= before + 12 * MiB, 30)
        os.kill(service.gateway.pid, signal.SIGKILL)
        wait_for(lambda: service.status().budget.leased <= before, 30)
    assert post(service, after_image(8 * MiB)).status_code == 200
    service.gateway = psutil.Process(service.status().gateway_pid)
