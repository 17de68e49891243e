"""Replies to events that a small model will not produce on demand, read by the official parsers."""

import json

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from pyrite.client.gateway.app import PROTOCOLS
from pyrite.client.gateway.decoding import convert
from pyrite.client.gateway.encoding import pieces
from pyrite.client.gateway.errors import error_body
from pyrite.client.gateway.memory.spool import Spool
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Candidate, Delta, Done, TokenLogprobs
from pyrite.shared.requests import ToolCall

CHAT, COMPLETIONS, RESPONSES, MESSAGES, INFILL = PROTOCOLS
HELLO = [{"role": "user", "content": "Hello"}]
DONE = Done("stop", 30, 20, 7, 0.5, 0.25)
PIECES = st.text('a \n"é😀\u2028', max_size=3) | st.just("é😀\n" * 999)
DELTAS = st.lists(st.tuples(PIECES, PIECES, st.integers(0, 2)), max_size=5).map(
    lambda steps: [
        Delta(text, reasoning, [ToolCall(f"c{i}{j}", "f", f'{{"n":{j}}}') for j in range(calls)])
        for i, (text, reasoning, calls) in enumerate(steps)
    ]
)
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
response_event = TypeAdapter(ResponseStreamEvent).validate_python


def parsed(value):
    return json.loads(b"".join(pieces(value)))


def new_reply(path, body):
    kind, reply_kind = PROTOCOLS[path]
    return reply_kind(convert(body, kind), "model")


def answer(path, body, deltas, error=None):
    """The reply, and its events with a keep-alive wherever one can fall."""
    reply = new_reply(path, body)
    events = [*reply.start(DONE.prompt_tokens), reply.keep_alive()]
    for delta in deltas:
        events += [*reply.add(delta), reply.keep_alive()]
    events += [reply.fail(error_body(path, error))] if error else reply.finish(DONE)
    return reply, list(map(parsed, events))


def unstreamed(path, body, deltas):
    reply = new_reply(path, body)
    for delta in deltas:
        reply.keep(delta)
    return parsed(reply.whole(DONE))


def framed(reply, event):
    return b"".join(reply.frame(event))


def replay(library, reply, events):
    stream = b"".join(framed(reply, event) for event in events) + reply.trailer
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=stream)
    )
    http = httpx2.Client(transport=transport)
    return library(base_url="http://127.0.0.1", api_key="-", http_client=http)


def joined(deltas):
    return (
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        [(call.id, call.arguments) for delta in deltas for call in delta.tool_calls],
    )


@seeded
@given(DELTAS)
def test_chat(deltas):
    body = {"messages": HELLO, "stream_options": {"include_usage": True}}
    reply, events = answer(CHAT, body, deltas)
    assert all(map(ChatCompletionChunk.model_validate, events))
    assert all(len(framed(reply, event).decode().splitlines()) == 2 for event in events)
    client = replay(openai.OpenAI, reply, events)
    with client.chat.completions.stream(model="m", messages=HELLO) as stream:
        streamed = stream.get_final_completion()
    for result in (streamed, ChatCompletion.model_validate(unstreamed(CHAT, body, deltas))):
        message = result.choices[0].message
        calls = [(call.id, call.function.arguments) for call in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", "")
        assert (message.content or "", reasoning, calls) == joined(deltas)
        assert result.usage.prompt_tokens_details.cached_tokens == 20


@seeded
@given(DELTAS)
def test_messages(deltas):
    reply, events = answer(MESSAGES, {"messages": HELLO}, deltas)
    client = replay(anthropic.Anthropic, reply, events)
    with client.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
        streamed = stream.get_final_message()
    whole = anthropic.types.Message.model_validate(parsed(reply.whole(DONE)))
    assert streamed.model_dump(exclude_none=True) == whole.model_dump(exclude_none=True)
    assert "".join(b.text for b in whole.content if b.type == "text") == joined(deltas)[0]
    assert "".join(b.thinking for b in whole.content if b.type == "thinking") == joined(deltas)[1]
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (10, 20)


@seeded
@given(DELTAS)
def test_responses(deltas):
    reply, events = answer(RESPONSES, {"input": "Hello"}, deltas)
    assert [response_event(event).sequence_number for event in events] == [*range(len(events))]
    client = replay(openai.OpenAI, reply, events)
    with client.responses.stream(model="m", input="Hello") as stream:
        assert stream.get_final_response().output_text == joined(deltas)[0]

    def streamed(kind, field):
        return [event[field] for event in events if event["type"] == f"response.{kind}"]

    whole = Response.model_validate(unstreamed(RESPONSES, {"input": "Hello"}, deltas))
    calls = [(i.call_id, i.arguments) for i in whole.output if i.type == "function_call"]
    text, reasoning = (
        streamed("output_text.delta", "delta"),
        streamed("reasoning_text.delta", "delta"),
    )
    assert ("".join(text), "".join(reasoning), calls) == joined(deltas)
    assert streamed("output_item.done", "item") == parsed(reply.whole(DONE))["output"]


def test_namespaced_and_custom_tools_come_back_as_they_were_offered():
    inner = [{"type": "function", "name": "spawn"}]
    tools = [
        {"type": "namespace", "name": "agents", "description": "", "tools": inner},
        {"type": "custom", "name": "patch"},
    ]
    calls = [ToolCall("a", "agents__spawn", "{}"), ToolCall("b", "patch", '{"input":"+x\\n"}')]
    reply, events = answer(RESPONSES, {"input": "Hi", "tools": tools}, [Delta(tool_calls=calls)])
    output = response_event(events[-1]).response.output
    assert (output[0].namespace, output[0].name) == ("agents", "spawn")
    assert (output[1].type, output[1].input) == ("custom_tool_call", "+x\n")
    again = convert({"input": reply.whole(DONE)["output"], "tools": tools}, PROTOCOLS[RESPONSES][0])
    assert again.request().prompt.turns[0].tool_calls == calls


def test_an_error_in_mid_stream_raises_in_each_library():
    error = PyriteError("The worker died.", "unavailable")
    body, deltas = {"messages": HELLO, "input": "Hello"}, [Delta("a")]
    chat = replay(openai.OpenAI, *answer(CHAT, body, deltas, error)).chat.completions
    with pytest.raises(openai.APIError, match="worker died"):
        list(chat.create(model="m", messages=HELLO, stream=True))
    responses = replay(openai.OpenAI, *answer(RESPONSES, body, deltas, error)).responses
    with pytest.raises(openai.APIError, match="worker died"):
        list(responses.create(model="m", input="Hello", stream=True))
    messages = replay(anthropic.Anthropic, *answer(MESSAGES, body, deltas, error)).messages
    with pytest.raises(anthropic.APIError, match="worker died"):
        list(messages.create(model="m", messages=HELLO, max_tokens=9, stream=True))


def test_logprobs_of_split_characters():
    parts = [b"a", b"\xc3", b"\xa9", b"b"]
    deltas = [Delta(logprobs=[TokenLogprobs(Candidate(0, part, -1.5), [])]) for part in parts]
    whole = unstreamed(COMPLETIONS, {"prompt": "x", "logprobs": 0}, deltas)
    logprobs = whole["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert logprobs["text_offset"] == [0, 1, 1, 2]
    assert logprobs["token_logprobs"] == [-1.5] * 4


def test_infill_gives_the_fields_that_are_asked_for():
    fields = ["content", "timings/prompt_n", "nothing"]
    body = {"input_prefix": "", "input_suffix": "", "n_indent": 4, "response_fields": fields}
    deltas = [Delta("a\n"), Delta(), Delta("b")]
    assert convert(body, PROTOCOLS[INFILL][0]).request().prompt.indent == 4
    assert "".join(event["content"] for event in answer(INFILL, body, deltas)[1]) == "a\nb"
    assert unstreamed(INFILL, body, deltas) == {"content": "a\nb", "timings/prompt_n": 10}


def test_a_spool_gives_back_what_it_was_given():
    top = [Candidate(0, b"\xc3", -0.1 * rank) for rank in range(20)]
    scored = Delta("a", logprobs=[TokenLogprobs(Candidate(0, b"a", None), top)])
    deltas = [Delta(), Delta("", "Hm", [ToolCall("c", "f", "{}")]), *[scored] * 500]
    spool, taken = Spool(), []
    for place, delta in enumerate(deltas):
        spool.put(delta)
        taken += [spool.take()] if place % 3 == 0 else []
    assert spool.nbytes < 500 * 350
    assert [*taken, *iter(spool.take, None)] == deltas and spool.nbytes == 0
    spool.put(Delta("é" * 10_000))
    assert "".join(delta.text for delta in spool) == "é" * 10_000
