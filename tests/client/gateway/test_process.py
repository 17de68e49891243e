"""Gateways of our own in front of the real daemon: the guards, the limits, and waiting."""

import itertools
import json
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import httpx2
import msgspec
import pytest

from pyrite.client.gateway.app import PROTOCOLS, build_app
from pyrite.client.gateway.intake import MAX_BYTES
from pyrite.daemon.supervisor.dispatcher import MAX_REQUESTS
from pyrite.shared.service.settings import Settings
from support.running import wait_for

KEY, SECRET = "the-key-9f3a", "a-private-prompt"
SETTINGS = Settings(
    api_key=KEY, allowed_hosts=("Box.test",), allowed_origins=("https://app.test/",)
)
JSON = {"content-type": "application/json"}
# One body that every protocol accepts, since each ignores the others' fields.
BODY = {
    "messages": [{"role": "user", "content": SECRET}],
    "input": SECRET,
    "input_prefix": SECRET,
    "input_suffix": "",
    "max_tokens": 2,
}
# The model writes a special token, which is not shown, until the context is full.
SILENT = {"max_tokens": -1, "logit_bias": {"0": 100}, "temperature": 0}
ROUTES = [
    (method, route.path.replace("{name:path}", "a/b"))
    for route in build_app(None, SETTINGS, None).routes
    for method in sorted(route.methods)
]
IMPATIENT = (
    "from resource import RLIMIT_NOFILE as FILES, getrlimit, setrlimit\n"
    "from pyrite.client.gateway import relay\n"
    "from pyrite.client.gateway.memory import accounts\n"
    "setrlimit(FILES, (1024, getrlimit(FILES)[1]))\n"  # the daemon raises it for its children
    "accounts.FREE_BYTES = 60 << 20\n"  # the daemon lends nothing to a gateway that is not its own
    "relay.KEEP_ALIVE_SECONDS = 0.1\n"
    "import runpy; runpy.run_module('pyrite.client.gateway', run_name='__main__')"
)


def body_for(path, **fields):
    return BODY | fields | ({"prompt": SECRET} if path == "/v1/completions" else {})


@contextmanager
def gateway(env):
    """Started as the daemon starts it, but with keep-alives that a test can wait for."""
    pulse, theirs = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as listener, pulse, theirs:
        socket.send_fds(pulse, [b"?"], [listener.fileno()])
        command = [sys.executable, "-c", IMPATIENT, str(theirs.fileno()), "stranger", "0"]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], **pipes) as process,
            httpx2.Client(base_url=url, headers={"x-api-key": KEY}, timeout=60) as http,
        ):
            process.stdin.write(msgspec.json.encode(SETTINGS) + b"\n")
            process.stdin.flush()
            try:
                yield http, process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def http(tiny_service):
    with gateway(tiny_service.env) as (http, process):
        http.post("/infill", json=BODY).raise_for_status()
        yield http
        process.stdin.close()
        assert process.wait(10) == 0
        assert process.stderr.read() == b""
    assert not any(text in tiny_service.home.log.read_text() for text in (KEY, SECRET))


@pytest.fixture
def in_flight(tiny_service):
    """Waits for a number of requests in the daemon. All must be gone when the test ends."""

    def wait(count):
        return wait_for(lambda: len(tiny_service.status().requests) == count, 10)

    yield wait
    wait(0)


def events(response):
    for line in response.iter_lines():
        assert line == "" or line.startswith(("data: ", "event: "))
        if line.startswith("data: {"):
            yield json.loads(line[6:])


def raw_post(http, body, length=None):
    data = json.dumps(body).encode()
    connection = socket.create_connection((http.base_url.host, http.base_url.port), 20)
    connection.sendall(
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length or len(data)}\r\n\r\n".encode()
        + data
    )
    return connection


@pytest.mark.parametrize(("method", "path"), [*ROUTES, ("GET", "/unknown")])
def test_every_route_checks_host_origin_and_key(http, method, path):
    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = body_for(path) if method == "POST" else None
        return http.request(method, path, headers=headers, json=body).status_code

    served = 404 if path == "/unknown" else 200
    assert status(host="box.test:80", origin="https://app.test") == served
    assert status(host="[::1]:80", x_api_key="", authorization=f"Bearer {KEY}") == served
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80", ""):
        assert status(host=host) == 403
    for origin in ("https://other.test", "https://app.test.other.test", "null", "http://localhost"):
        assert status(origin=origin) == 403
    for key in ("", KEY[:-1], b"\xe9"):
        assert status(x_api_key=key) == 401


def test_an_allowed_origin_gets_cors_and_no_other_does(http):
    preflight = {"access-control-request-method": "POST", "x-api-key": ""}
    allowed = http.options("/v1/messages", headers=preflight | {"origin": "https://app.test"})
    assert allowed.headers["access-control-allow-origin"] == "https://app.test"
    other = http.options("/v1/messages", headers=preflight | {"origin": "https://other.test"})
    assert other.status_code == 403 and "access-control-allow-origin" not in other.headers


def test_bodies(http):
    def post(content, headers=JSON):
        return http.post("/v1/messages", content=content, headers=headers)

    clean = json.dumps(BODY, indent=1).encode()
    assert post(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")).status_code == 200
    assert post(clean, {"content-type": "text/plain"}).status_code == 415
    assert post(clean[:-1]).json()["error"]["type"] == "invalid_request_error"
    assert "nested" in post(b"[" * 100_000).text
    assert post(b" " * (1 << 20) for _ in range((MAX_BYTES >> 20) + 1)).status_code == 413
    with raw_post(http, {}, length=MAX_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"  # before the body has come
    raw_post(http, BODY, length=9999).close()  # leaves in mid-body, which must log nothing


@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_silent_stream_gets_keep_alives(http, in_flight, path):
    body = body_for(path, stream=True, **SILENT)
    with http.stream("POST", path, json=body) as response:
        *_, event = itertools.islice(events(response), 4)
    nothing = {
        "/v1/chat/completions": '"delta": {}, "finish_reason": null',
        "/v1/completions": '"text": "", "finish_reason": null',
        "/v1/responses": '"type": "response.in_progress"',
        "/v1/messages": '"type": "ping"',
        "/infill": '"content": "", "stop": false',
    }
    assert nothing[path] in json.dumps(event)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(http, in_flight, stream):
    def cancelled():
        series = 'outcome="cancelled",route="/v1/chat/completions"} '
        return float(http.get("/metrics").text.partition(series)[2].partition("\n")[0] or 0)

    before = cancelled()
    with raw_post(http, BODY | SILENT | {"stream": stream}):
        in_flight(1)
    in_flight(0)
    assert cancelled() == before + 1


def test_a_full_queue_is_429_and_its_last_request_is_kept_alive(http, in_flight):
    with ExitStack() as stack:
        for _ in range(MAX_REQUESTS - 1):
            stack.enter_context(raw_post(http, BODY | SILENT))
        in_flight(MAX_REQUESTS - 1)
        body = BODY | SILENT | {"stream": True}
        last = events(stack.enter_context(http.stream("POST", "/v1/messages", json=body)))
        assert [next(last)["type"], next(last)["type"]] == ["message_start", "ping"]
        refusal = http.post("/v1/messages", json=BODY)
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (429, "rate_limit_error")
    assert "retry-after" in refusal.headers


def test_sigterm_ends_open_responses(tiny_service, in_flight):
    with (
        gateway(tiny_service.env) as (http, process),
        raw_post(http, BODY | SILENT) as unstreamed,
        http.stream("POST", "/v1/messages", json=BODY | SILENT | {"stream": True}) as response,
    ):
        in_flight(2)
        process.terminate()
        assert list(events(response))[-1]["error"]["message"].startswith("The service is stopping.")
        assert unstreamed.recv(12) == b"HTTP/1.1 503"
        assert (process.wait(10), process.stderr.read()) == (0, b"")


def test_health_without_a_daemon(tiny_service, tmp_path):
    with gateway(tiny_service.env | {"PYRITE_HOME": str(tmp_path)}) as (http, _):
        health = http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "unavailable")
        assert http.post("/infill", json=BODY).status_code == 503
