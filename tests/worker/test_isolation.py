"""What one request can cost the others: real sandboxes, in a real service."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import zmq

from pyrite.client.connection import stream
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, Done, Event, Failure, Progress
from pyrite.shared.protocol import upload, wire
from pyrite.shared.requests import Chat, Generate, Raw, Sampling, Tokenize, Tool, Turn
from support import tiny
from support.running import answer, greedy, on_cpu, service, tight, wait_for

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")

# It loops, or doubles a string, when the user says so.
TEMPLATE = (
    "{% set said = messages[-1].content %}{% set ns = namespace(text='x') %}"
    "{% if said == 'loop' %}{% for i in range(99999) %}{% for j in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}"
    "{% if said == 'grow' %}{% for i in range(40) %}{% set ns.text = ns.text + ns.text %}"
    "{% endfor %}{% endif %}"
) + tiny.CHAT_TEMPLATE
LIST = {"type": "array", "items": {"type": "boolean"}, "minItems": 30, "maxItems": 30}


def with_template(folder, template):
    tiny.build("granite", folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = with_template(tmp_path_factory.mktemp("model"), TEMPLATE)
    with service(folder, tight(folder)) as running:
        running.worker = psutil.Process(running.status().workers[0].pid)
        yield running


def say(text, **options):
    return Generate(Chat([Turn("user", text)]), sampling=Sampling(temperature=0), **options)


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Delta))


def sandboxes(running):
    """A fork server's descendants, but for the grammar engine's server, which has no limit."""
    (server,) = running.worker.children()
    return [each for each in server.children(recursive=True) if is_limited(each)]


def is_limited(process):
    try:
        return process.rlimit(psutil.RLIMIT_DATA)[0] != psutil.RLIM_INFINITY
    except psutil.NoSuchProcess:
        return False


def is_unharmed(running):
    wait_for(lambda: not (running.status().requests or sandboxes(running)))
    return running.status().workers[0].pid == running.worker.pid


def test_a_template_that_loops_stalls_only_its_own_request(running):
    with ThreadPoolExecutor(1) as pool:
        looping = pool.submit(running.ask, say("loop", max_tokens=2))
        wait_for(lambda: running.status().requests)
        for _ in range(5):
            assert running.ask(say("hello", max_tokens=2))[-1].completion_tokens
        assert not looping.done()
        with pytest.raises(PyriteError, match="takes over 10 s to read"):
            looping.result()
    assert is_unharmed(running)


def test_a_template_that_eats_memory_fails_only_its_own_request(running):
    with pytest.raises(PyriteError, match="of memory to read"):
        running.ask(say("grow"))
    assert is_unharmed(running)


def test_a_client_that_leaves_before_it_is_accepted_stops_its_work(running):
    with wire.open_socket(zmq.DEALER) as client:
        client.connect(running.home.address("clients"))
        client.send(wire.encode(say("loop")))
        assert wire.decode(client.recv(), Event | upload.Waiting) == upload.Waiting()
    wait_for(lambda: not running.status().requests, 5)
    assert is_unharmed(running)


def test_a_grammar_that_dies_in_mid_answer_is_rebuilt(running):
    request = say("hello", json_schema=LIST, reuse=False)
    expected = text_of(running.ask(request))
    events, killed = [], 0
    for event in stream(request, running.home):
        events.append(event)
        if isinstance(event, Delta) and not killed:
            for sandbox in sandboxes(running):
                sandbox.kill()
                killed += 1
    assert killed and text_of(events) == expected and len(json.loads(expected)) == 30
    assert is_unharmed(running)


def test_more_grammars_than_fit_take_turns(running):
    request = say("hello", json_schema=LIST, reuse=False)
    with ThreadPoolExecutor(8) as pool:
        texts = set(map(text_of, pool.map(running.ask, [request] * 8)))
    assert texts == {text_of(running.ask(request))} and is_unharmed(running)


def test_large_requests_ask_for_room_and_take_turns(running):
    requests = [Tokenize(Raw([7 + n] * 100_000)) for n in range(12)]
    with ThreadPoolExecutor(12) as pool:
        counted = [events[0].tokens for events in pool.map(running.ask, requests)]
    assert counted == [request.prompt.prompt for request in requests]
    with pytest.raises(PyriteError, match="over 4 MiB") as caught:
        running.ask(Tokenize(Raw("x" * upload.MAX_REQUEST_BYTES)))
    assert caught.value.code == "context_length" and is_unharmed(running)


def test_room_for_an_upload_is_bounded_and_passes_on(running):
    most = upload.Upload(upload.MAX_REQUEST_BYTES, [])
    with wire.open_socket(zmq.DEALER) as first, wire.open_socket(zmq.DEALER) as second:
        for client in first, second:
            client.connect(running.home.address("clients"))
        first.send(wire.encode(most))
        assert wire.decode(first.recv(), upload.Proceed)
        second.send(wire.encode(most))
        assert wire.decode(second.recv(), upload.Waiting)
        assert running.ask(Tokenize(Raw([7] * 50_000)))[0].tokens  # a smaller one passes
        first.close()
        while wire.decode(second.recv(), upload.Waiting | upload.Proceed) != upload.Proceed():
            pass
    assert is_unharmed(running)


def test_a_schema_of_any_depth_can_be_routed_among_workers():
    schema = {}
    for _ in range(100_000):
        schema = {"items": schema}
    assert upload.prompt_marks(Chat([Turn("user", "hi")], [Tool("deep", parameters=schema)])) == []


def test_smaller_uploads_leave_the_oldest_its_room(running):
    with ExitStack() as stack:
        answers = []
        for nbytes in 1 << 20, upload.MAX_REQUEST_BYTES, 1 << 20, 1 << 16:
            client = stack.enter_context(wire.open_socket(zmq.DEALER))
            client.connect(running.home.address("clients"))
            client.send(wire.encode(upload.Upload(nbytes, [])))
            answers.append(type(wire.decode(client.recv(), upload.Waiting | upload.Proceed)))
    assert answers == [upload.Proceed, upload.Waiting, upload.Waiting, upload.Proceed]
    assert is_unharmed(running)


def test_a_client_that_does_not_read_loses_only_its_own_answers(running):
    scored = Generate(Raw([9, 8, 7]), feed=[50] * 2000, logprobs=20, reuse=False)
    with wire.open_socket(zmq.DEALER) as deaf:
        deaf.setsockopt(zmq.RCVHWM, 1)
        deaf.connect(running.home.address("clients"))
        for _ in range(10):
            deaf.send(wire.encode(scored))
        wait_for(lambda: running.status().requests)
        assert is_unharmed(running)
        while not isinstance(event := wire.decode(deaf.recv(), Event | upload.Waiting), Failure):
            assert not isinstance(event, Done)
        assert "not read in time" in event.message


def test_a_prompt_that_is_sent_again_goes_on_inside_its_chunk(granite_service):
    request = greedy(range(2000, 2400), 3)
    events = stream(request, granite_service.home)
    reached = next(e.done for e in events if isinstance(e, Progress) and e.done > 100)
    events.close()
    wait_for(lambda: not granite_service.status().requests)
    again = granite_service.ask(request)
    assert next(e.done for e in again if isinstance(e, Progress) and not e.waiting) >= reached
    if on_cpu():  # in 16 bits, Metal's rounding could change a token
        cold = granite_service.ask(greedy(range(2000, 2400), 3, reuse=False))
        assert answer(again) == answer(cold)


def test_a_worker_whose_fork_server_has_died_is_replaced(tiny_model):
    with service(tiny_model("granite")) as running:
        (server,) = psutil.Process(running.status().workers[0].pid).children()
        os.kill(server.pid, signal.SIGKILL)
        assert wait_for(lambda: answer(running.ask(greedy([1, 2, 3]))))


def test_a_continued_answer_that_is_already_whole_just_ends(running):
    chat = Chat([Turn("user", "hello"), Turn("assistant", "{}")], continue_last=True)
    events = running.ask(Generate(chat, 20, json_schema={"type": "object"}))
    assert events[-1].finish_reason == "stop" and not text_of(events).strip()
