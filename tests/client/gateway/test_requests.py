"""What each protocol's request becomes, and what is refused."""

import itertools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from pyrite.client.gateway.app import PROTOCOLS
from pyrite.client.gateway.decoding import convert, parse_object
from pyrite.client.gateway.memory.estimates import MAX_DEPTH, MAX_VALUES, WINDOW, scan_json
from pyrite.client.gateway.protocols.body import NEUTRAL, refuse_unsupported
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Infill, Raw, Sampling, Tool, ToolCall, Turn

CHAT, COMPLETIONS, RESPONSES, MESSAGES, INFILL = PROTOCOLS
HELLO = [{"role": "user", "content": "Hello"}]
SMALLEST = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO},
    INFILL: {"input_prefix": "a", "input_suffix": "b"},
}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
USE = {"type": "tool_use", "id": None, "name": "read", "input": {"path": "a"}}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('ab"\\[]{},', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "name", '"[']), inner)
    ),
    max_leaves=8,
)


def parse(data):
    data = memoryview(bytearray(data))
    scan_json(data, most=1 << 30)
    return parse_object(data)


def translate(path, **fields):
    fields = SMALLEST[path] | fields
    refuse_unsupported(fields)
    return convert(fields, PROTOCOLS[path][0]).request()


def test_three_protocols_give_one_conversation():
    arguments = '{"path":"a.py"}'
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": arguments}}
    chat = translate(
        CHAT,
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            *HELLO,
            {"role": "assistant", "content": "OK", "reasoning_content": "Hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "x = 1"},
            {"role": "user", "content": "And?"},
        ],
        tools=[{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "read"}},
        parallel_tool_calls=False,
        reasoning_effort="high",
        max_completion_tokens=9,
    )
    responses = translate(
        RESPONSES,
        instructions="Be brief.",
        input=[
            *HELLO,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "OK"}]},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": "x = 1"},
            {"role": "user", "content": [{"type": "input_text", "text": "And?"}]},
        ],
        tools=[{"type": "function", "name": "read", "parameters": SCHEMA}, {"type": "web_search"}],
        tool_choice={"type": "function", "name": "read"},
        parallel_tool_calls=False,
        reasoning={"effort": "xhigh"},
        max_output_tokens=9,
    )
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "text", "text": "OK"},
        {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a.py"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "x = 1"}
    messages = translate(
        MESSAGES,
        system=[{"text": "x-anthropic-billing-header: cch=1f;"}, {"text": "Be brief."}],
        messages=[
            *HELLO,
            {"role": "assistant", "content": answer},
            {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        ],
        tools=[{"name": "read", "input_schema": SCHEMA}, {"type": "web_search", "name": "web"}],
        tool_choice={"type": "tool", "name": "read", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 30_000},
        max_tokens=9,
    )
    assert chat == responses == messages
    assert chat.prompt.tools == [Tool("read", "", SCHEMA)]
    assert (chat.prompt.tool_choice, chat.prompt.tool_name) == ("required", "read")
    assert chat.prompt.turns == [
        Turn("system", "Be brief."),
        Turn("user", "Hello"),
        Turn("assistant", "OK", "Hm", [ToolCall("c1", "read", arguments)]),
        Turn("tool", "x = 1", tool_call_id="c1"),
        Turn("user", "And?"),
    ]


@pytest.mark.parametrize("path", PROTOCOLS)
def test_harmless_fields_change_nothing(path):
    harmless = {"model": "../../etc", "user": "u", "store": True, "novel": {"a": 1}, "n": 1}
    nulls = dict.fromkeys(["stop", "temperature", "tools", "stream", "audio", "max_tokens"])
    assert translate(path, **harmless, **nulls) == translate(path)


def test_local_servers_spellings():
    request = translate(
        CHAT, max_tokens=-1, top_k=-1, seed=-1, repeat_penalty=1.1, logit_bias={"7": -100}, stop="x"
    )
    assert request.sampling == Sampling(top_k=0, repetition_penalty=1.1, logit_bias=[(7, -100)])
    assert (request.max_tokens, request.stop) == (None, ["x"])
    assert translate(CHAT, n_predict=0).max_tokens == translate(INFILL, n_predict=0).max_tokens == 0
    assert translate(INFILL, prompt="c").prompt == Infill("ac", "b")
    off = {"enable_thinking": False}
    assert translate(CHAT, chat_template_kwargs=off).prompt.reasoning == "none"


def test_a_history_may_have_null_ids_and_arguments_as_an_object():
    call = {"id": None, "function": {"name": "read", "arguments": {"path": "a"}}}
    chat = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": None, "content": "x"},
    ]
    result = {"type": "tool_result", "tool_use_id": None, "content": "x"}
    messages = [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}]
    wanted = [
        Turn("assistant", tool_calls=[ToolCall("", "read", '{"path":"a"}')]),
        Turn("tool", "x"),
    ]
    assert translate(CHAT, messages=chat).prompt.turns == wanted
    assert translate(MESSAGES, messages=messages).prompt.turns == wanted


def test_a_null_is_absent_at_any_depth_but_in_schemas_and_arguments():
    schema = {"properties": {"path": {"const": None}}}
    chat = convert(
        {
            "messages": [{"role": "assistant", "content": [USE | {"input": {"path": None}}]}],
            "tools": [{"type": None, "name": "read", "input_schema": schema}],
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": None},
        },
        PROTOCOLS[MESSAGES][0],
    ).chat()
    assert chat.tools == [Tool("read", "", schema)]
    assert chat.turns[0].tool_calls[0].arguments == '{"path":null}'
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": None}}
    assert translate(CHAT, response_format=wanted).json_schema == schema


def test_completion_prompts():
    assert translate(COMPLETIONS, prompt=["a"]).prompt == Raw("a")
    assert translate(COMPLETIONS, prompt=[1, 2]).prompt == Raw([1, 2])
    assert translate(COMPLETIONS, prompt=[[1, 2]]).prompt == Raw([1, 2])
    assert translate(COMPLETIONS, suffix="b").prompt == Infill("Hello", "b")
    assert translate(COMPLETIONS, logprobs=0).logprobs == 0


def test_an_image_from_a_tool_becomes_a_note_to_the_model():
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}]}
    [turn] = translate(MESSAGES, messages=[{"role": "user", "content": [result]}]).prompt.turns
    assert "'image'" in turn.content and "only text" in turn.content


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"n": 2}, "`n`"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"tools": [{"type": "function", "name": "f"}]}, "no `function`"),
        (CHAT, {"response_format": {"type": "grammar"}}, "grammar"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "list of prompts"),
        (COMPLETIONS, {"suffix": "b", "echo": True}, "echo"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"tools": [{"type": "function", "function": {}}]}, "no `input_schema`"),
        (MESSAGES, {"messages": [{"role": "assistant", "content": [USE]}]}, "tool_result"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (INFILL, {"grammar": "root ::= x"}, "grammar"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, fields, cause):
    with pytest.raises(PyriteError, match=re.escape(cause)):
        translate(path, **fields)


def test_the_manual_lists_every_refused_field():
    manual = (Path(__file__).parents[3] / "docs" / "http.md").read_text()
    assert [name for name in NEUTRAL if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("path", PROTOCOLS)
@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(data=st.data())
def test_any_json_is_translated_or_refused_in_one_line(path, data):
    names = st.sampled_from(PROTOCOLS[path][0].__struct_fields__)
    try:
        assert translate(path, **{data.draw(names): data.draw(JSON)}).prompt
    except PyriteError as error:
        assert "\n" not in str(error)


def depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(value, dict | list) else 0


@settings(derandomize=True, deadline=None, database=None)
@given(JSON)
def test_nesting_is_counted_exactly_whatever_the_strings_hold(value):
    value = {"a": value}
    while depth(value) < MAX_DEPTH:
        value = {"a": value}
    assert parse(json.dumps(value).encode()) == value
    with pytest.raises(PyriteError, match="nested"):
        parse(json.dumps({"a": value}).encode())


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"a":"\xff"}', b'{"a":NaN}', b'"' + b'\\"' * 10**6], ids=range(5)
)
def test_what_is_not_an_object_is_refused(data):
    with pytest.raises(PyriteError, match="not a JSON object"):
        parse(data)


def test_too_many_values_are_refused_before_they_are_built():
    with pytest.raises(HTTPException, match="values"):
        parse(b'{"a":[' + b"{}," * MAX_VALUES + b"0]}")


def test_half_an_emoji_becomes_the_replacement_character():
    for parts in itertools.product(["\ud83d", "\ude00", "\\", "ud83d!", "a"], repeat=4):
        text = "".join(parts)
        wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse(json.dumps({"text": text}).encode()) == {"text": wanted}


def test_the_edge_of_a_window_may_fall_anywhere():
    text = '\ud83d\ude00\ud83d\\"\ude00[\ud83d\ud83d\ude00\\'
    wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    body = json.dumps({"text": text, "brackets": "[" * 99}).encode()
    for shift in range(70):
        assert parse(b" " * (WINDOW - shift) + body)["text"] == wanted
