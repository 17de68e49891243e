"""Real processes, broken on purpose."""

import os
import re
import shutil
import signal
import stat
import urllib.error
import urllib.request
from pathlib import Path

import msgpack
import psutil
import pytest
import zmq

from pyrite.client.connection import stream
from pyrite.daemon.supervisor.dispatcher import MAX_REQUESTS
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, Event
from pyrite.shared.protocol import wire
from pyrite.shared.requests import Generate, Raw
from support import tiny
from support.running import answer, greedy, running_first, service, steady_case, tight, wait_for

ENDLESS = Generate(Raw([9, 8, 7]), feed=[50] * 2000, reuse=False)


def many_experts(folder):
    """More than its smallest budget can hold."""
    return tiny.build(steady_case(), folder, num_local_experts=160, intermediate_size=448)


@pytest.fixture(scope="module")
def small_pool(tmp_path_factory):
    folder = many_experts(tmp_path_factory.mktemp("model"))
    with service(folder, tight(folder)) as running:
        running.expected = answer(running.ask(greedy(range(10, 30))))
        yield running


def still_right(running):
    return answer(running.ask(greedy(range(10, 30), reuse=False))) == running.expected


def under_way(running):
    events = stream(ENDLESS, running.home)
    next(event for event in events if isinstance(event, Delta))
    return events


def health(url):
    try:
        return urllib.request.urlopen(f"{url}/health", timeout=60).status
    except urllib.error.HTTPError as error:
        return error.code


def is_clean(running):
    status = running.status()
    return not status.requests and status.pool.pinned == 0


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_worker_is_replaced_on_the_same_pool(small_pool, blow):
    events, before, url = under_way(small_pool), small_pool.status(), small_pool.url
    os.kill(before.workers[0].pid, blow)
    with pytest.raises(PyriteError, match="worker stopped"):
        list(events)
    assert health(url) == 503
    assert is_clean(small_pool) and small_pool.status().pool.resident > 0
    assert still_right(small_pool)  # it waits for the new worker
    after = small_pool.status()
    assert after.daemon_pid == before.daemon_pid and after.workers[0].pid != before.workers[0].pid
    assert health(url) == 200


def test_a_dead_gateway_is_restarted_and_chats_go_on(small_pool):
    before = small_pool.status()
    os.kill(before.gateway_pid, signal.SIGKILL)
    assert still_right(small_pool)
    wait_for(lambda: small_pool.status().gateway_pid not in (None, before.gateway_pid))
    assert health(before.url) == 200


def test_a_client_that_vanishes_stops_its_work(small_pool):
    before = small_pool.status().workers[0].decode_tokens
    under_way(small_pool).close()
    wait_for(lambda: is_clean(small_pool))
    assert small_pool.status().workers[0].decode_tokens - before < len(ENDLESS.feed) - 1


def with_schema(packed):
    return wire.encode(Generate(Raw([1]), json_schema={"a": 1})).replace(b"\x81\xa1a\x01", packed)


def test_garbage_and_deaf_clients_harm_only_themselves(small_pool):
    with wire.open_socket(zmq.DEALER) as rude:
        rude.connect(small_pool.home.address("clients"))
        frames = {
            b"\xc1 not msgpack": "malformed",
            b"\x91" * 100_000: "malformed",
            msgpack.packb((wire.VERSION, {"type": "Generate", "prompt": 5})): "malformed",
            msgpack.packb((99, {})): "protocol 99",
            with_schema(b"\x81\xa1a" * 1015 + b"\x80"): "nested|cannot be sent|malformed",
            with_schema(b"\x81\xa1a" * 300 + b"\x80"): "nested",
            with_schema(msgpack.packb({"a": msgpack.Timestamp(0)})): "cannot be sent",
        }
        for frame, cause in frames.items():
            rude.send(frame)
            assert re.search(cause, wire.decode(rude.recv(), Event).message)
        rude.send(wire.encode(ENDLESS))  # and never reads
        assert still_right(small_pool)
    wait_for(lambda: is_clean(small_pool))


def test_a_full_queue_refuses_at_once(small_pool):
    with wire.open_socket(zmq.DEALER) as crowd:
        crowd.connect(small_pool.home.address("clients"))
        for _ in range(MAX_REQUESTS):
            crowd.send(wire.encode(ENDLESS))
        wait_for(lambda: len(small_pool.status().requests) == MAX_REQUESTS)
        with pytest.raises(PyriteError, match="queue is full"):
            small_pool.ask(greedy([1, 2]))
    wait_for(lambda: is_clean(small_pool))


def test_a_file_that_is_unplugged_replaced_or_truncated_is_named(tmp_path):
    folder = many_experts(tmp_path / "model")
    file, away = folder / "model.safetensors", tmp_path / "away"
    with service(folder, tight(folder)) as running:
        running.expected = answer(running.ask(greedy(range(10, 30))))

        def fails():
            with pytest.raises(PyriteError, match=r"model\.safetensors") as caught:
                still_right(running)
            wait_for(lambda: is_clean(running))
            return caught.value.code == "storage" and health(running.url) == 503

        file.rename(away)
        assert fails()
        shutil.copy2(away, file)
        assert fails()
        away.replace(file)
        assert still_right(running) and health(running.url) == 200
        os.truncate(file, file.stat().st_size // 2)
        assert fails()


def test_a_killed_daemon_leaves_nothing_and_the_next_start_works(tiny_model, tmp_path):
    with service(tiny_model("granite_bf16"), root=tmp_path) as running:
        events, children = under_way(running), psutil.Process(running.process.pid).children()
        running.process.kill()
        with pytest.raises(PyriteError, match="went away"):
            list(events)
        assert len(children) == 2
        wait_for(lambda: all(map(is_gone, children)), 10)
    assert not list(Path("/dev/shm").glob("*pyrite*"))
    with service(tiny_model("granite_bf16"), root=tmp_path) as running:
        assert answer(running.ask(greedy([1, 2, 3])))


def test_sigterm_ends_requests_and_saves_what_warms_the_next_start(tmp_path):
    folder, prompt = many_experts(tmp_path / "model"), [7 + i % 200 for i in range(600)]
    with service(folder, tight(folder), root=tmp_path) as running:
        assert running.status().pool.resident == 0
        expected, events = answer(running.ask(greedy(prompt))), under_way(running)
        running.process.terminate()
        with pytest.raises(PyriteError, match="is stopping"):
            list(events)
        assert running.process.wait() == 0
    saved = list((tmp_path / "prefixes").iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in saved} == {0o600}

    with service(folder, tight(folder), root=tmp_path) as running:
        wait_for(lambda: running.status().pool.resident > 0)
        events = running.ask(greedy(prompt))
        assert events[-1].cached_tokens == 599 and answer(events) == expected

    for path in (*(tmp_path / "prefixes").iterdir(), *(tmp_path / "hot").iterdir()):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0x55
        path.write_bytes(data)
    with service(folder, tight(folder), root=tmp_path) as running:
        events = running.ask(greedy(prompt))
        assert events[-1].cached_tokens == 0 and answer(events) == expected


@pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")
def test_serving_goes_on_when_nothing_can_be_written(tiny_model, tmp_path):
    with service(tiny_model(steady_case()), root=tmp_path) as running:
        first, second = ([n + i % 100 for i in range(300)] for n in (10, 20))
        running.ask(greedy(first))
        wait_for(lambda: len(list((tmp_path / "prefixes").glob("[0-9a-f]*.kv"))) == 2)
        saved = {path: path.read_bytes() for path in (tmp_path / "prefixes").iterdir()}
        status = running.status()
        for pid in (status.daemon_pid, status.workers[0].pid):  # each write now fails
            psutil.Process(pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
        expected = answer(running.ask(greedy(second)))
        again = running.ask(greedy(second))
        assert answer(again) == expected and again[-1].cached_tokens == 299
        running.process.terminate()
        assert running.process.wait() == 0
    assert {path: path.read_bytes() for path in (tmp_path / "prefixes").iterdir()} == saved


def test_memory_is_given_back_under_pressure_and_taken_again(tmp_path):
    """The daemon reads the spare memory from a file here, since a test must not take it all."""
    folder, spare = many_experts(tmp_path / "model"), tmp_path / "spare"
    spare.write_text("1000000000")
    code = (
        "from pathlib import Path\n"
        "from pyrite.daemon import main as service\n"
        f"service.spare_memory = lambda budget: int(Path({str(spare)!r}).read_text() or 0)\n"
        "service.TICK_SECONDS = service.IDLE_TICK_SECONDS = 0.2\n"
    )
    with service(folder, env=running_first(code, tmp_path)) as running:
        running.expected = answer(running.ask(greedy(range(10, 30))))
        full = wait_for(lambda: not (pool := running.status().pool).warming and pool.slots)
        spare.write_text("-1000000000")
        wait_for(lambda: running.status().pool.slots < full / 2)
        assert running.status().budget.yielded > 0 and still_right(running)
        spare.write_text("1000000000")
        wait_for(lambda: running.status().pool.slots == full)
        assert still_right(running)
