"""An agent resends its history, so nothing in an earlier turn may be refused."""

import copy
import json
import random
import typing

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from pyrite.client.gateway.app import PROTOCOLS
from pyrite.client.gateway.decoding import convert
from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol import wire
from pyrite.shared.requests import Generate, ToolCall, Turn

CHAT, COMPLETIONS, RESPONSES, MESSAGES, INFILL = PROTOCOLS
FIELD = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}
NEXT = {"role": "user", "content": "Go on."}
ODD = [None, True, 7, 1.5, "", "word", [], {}, [None, 1, "a", []], {"type": 3, "text": {"a": 1}}]


def translate(path, fields):
    request = convert(copy.deepcopy(fields), PROTOCOLS[path][0]).request()
    return wire.decode(wire.encode(request), Generate)  # as the daemon checks it


def chat(path, *history, **fields):
    return translate(path, {FIELD[path]: list(history), **fields}).prompt


def example(kind, rng, depth=0):
    """A value of one of the official libraries' types."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind) if depth < 6 else {}
        return {name: example(hint, rng, depth + 1) for name, hint in hints.items()}
    if origin is typing.Literal:
        return rng.choice(arguments)
    if origin is typing.Union:
        return example(rng.choice(arguments), rng, depth)
    if len(arguments) == 1:
        return [example(arguments[0], rng, depth + 1) for _ in range(2)]
    return {str: "word", int: 1, float: 0.5, bool: True, type(None): None}.get(kind, {"key": 1})


def spoil(value, rng):
    """`value`, with some of what it holds replaced by things of other shapes."""
    if rng.random() < 0.12:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {name: spoil(item, rng) for name, item in value.items() if rng.random() < 0.95}
    return [spoil(item, rng) for item in value] if isinstance(value, list) else value


def official(path, rng):
    if path == MESSAGES:
        for kind in typing.get_args(BetaContentBlockParam):
            role = rng.choice(["user", "assistant", "system"])
            yield {"role": role, "content": [example(kind, rng)]}
    else:
        kinds = ChatCompletionMessageParam if path == CHAT else ResponseInputItemParam
        yield from (example(kind, rng) for kind in typing.get_args(kinds))


@pytest.mark.parametrize("path", FIELD)
def test_every_official_type_is_taken_in_an_earlier_turn_in_any_shape(path):
    rng = random.Random(1)
    for round in range(25):
        history = list(official(path, rng))
        rng.shuffle(history)
        history = [spoil(item, rng) for item in history] if round > 4 else history
        assert chat(path, *history, NEXT).turns[-1] == Turn("user", "Go on.")


@pytest.mark.parametrize("path", FIELD)
def test_a_spoiled_request_is_translated_or_refused_in_one_line(path):
    rng, taken = random.Random(2), 0
    function = {"name": "f", "description": "", "parameters": {}, "input_schema": {}}
    items = list(official(path, rng))
    for _ in range(400):
        fields = {
            FIELD[path]: rng.sample(items, 2),
            "tools": [{"type": "function", "function": function, **function}],
            "logit_bias": {"1": 2},
        }
        try:
            taken += bool(translate(path, {k: spoil(v, rng) for k, v in fields.items()}))
        except PyriteError as error:
            assert error.code == "invalid" and "\n" not in str(error)
    assert taken > 20


@pytest.mark.parametrize("path", FIELD)
def test_an_image_is_refused_only_while_it_is_new(path):
    shown = {"role": "user", "content": [IMAGES[path]]}
    for after in ([], [{"role": "system", "content": "Be brief."}]):
        with pytest.raises(PyriteError, match="image"):
            chat(path, shown, *after)
    for after in ([NEXT], [{"role": "assistant", "content": "No."}, NEXT]):
        note = chat(path, shown, *after).turns[0].content
        assert "image" in note and "only text" in note and "AAAA" not in note


@pytest.mark.parametrize("path", FIELD)
def test_an_unknown_role_becomes_a_users_line_unless_it_is_last(path):
    critic = {"role": "critic", "content": "Too long."}
    assert chat(path, critic, NEXT).turns[0] == Turn(
        "user", "[A message from 'critic':]\nToo long."
    )
    with pytest.raises(PyriteError, match="role"):
        chat(path, NEXT, critic)


def test_chats_older_and_newer_spellings_of_a_call():
    legacy = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a":1}'}}
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "+x"}}
    assert chat(
        CHAT,
        legacy,
        {"role": "function", "name": "f", "content": {"sum": 2}},
        {"role": "assistant", "refusal": "No.", "tool_calls": [custom]},
    ).turns == [
        Turn("assistant", tool_calls=[ToolCall("", "f", '{"a":1}')]),
        Turn("tool", '{"sum":2}'),
        Turn("assistant", "No.", tool_calls=[ToolCall("c", "patch", '{"input":"+x"}')]),
    ]


def test_a_vendors_call_and_its_result_become_text():
    assert chat(
        RESPONSES,
        {"type": "agent_message", "author": "scout", "content": [{"text": "Look."}]},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}},
        {"type": "function_call_output", "call_id": "c", "output": "a.py"},
    ).turns == [
        Turn("user", "[A message from 'scout':]\nLook."),
        Turn("assistant", '[local_shell_call: {"action":{"command":["ls"]}}]'),
        Turn("user", "[A tool's result:]\na.py"),
    ]


def test_anthropics_blocks_keep_the_text_that_they_hold():
    text = [{"type": "text", "text": "Gold."}]
    blocks = [
        {"type": "compaction", "content": "So far."},
        {"type": "search_result", "title": "Ores", "source": "wiki", "content": text},
        {"type": "document", "source": {"type": "content", "content": text}},
    ]
    [turn] = chat(MESSAGES, {"role": "user", "content": blocks}).turns
    assert turn.content == "So far.\nOres\nwiki\nGold.\nGold."


def test_responses_items_change_the_tools():
    def function(name, description=""):
        return {"type": "function", "name": name, "description": description}

    def names(*items):
        tools = chat(RESPONSES, *items, NEXT, tools=[function("a"), function("a")]).tools
        return [tool.name + tool.description for tool in tools]

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    space = {"type": "namespace", "name": "n", "tools": [function(7), function("c")]}
    more = {"type": "additional_tools", "tools": [function("b"), function("a", "!"), function("?")]}
    found = {"type": "tool_search_output", "tools": [space, {"type": "web_search"}, function("b")]}
    assert names(more, found) == ["a!", "b", "n__c"]
    assert names(found, update(remove=[space], add=[{"definition": function("d")}])) == [*"abd"]
    assert names(found, update(replace=[{"reference": function("b")}])) == ["b"]


def test_messages_change_the_tools():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    def names(*history):
        tools = [{"name": "a", "input_schema": {}}]
        return [tool.name for tool in chat(MESSAGES, NEXT, *history, tools=tools).tools]

    define = change(
        "addition", type="tool_definition", definition={"name": "b", "input_schema": {}}
    )
    off, on = (change(kind, type="tool_reference", name="a") for kind in ("removal", "addition"))
    assert [names(define, define), names(define, off), names(off, on)] == [["a", "b"], ["b"], ["a"]]
    inline = {"role": "system", "tools": [{"type": "function", "function": {"name": "c"}}]}
    assert [tool.name for tool in chat(CHAT, inline, NEXT).tools] == ["c"]


@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_whole_float_is_an_integer(path):
    fields = {"messages": [NEXT], "input": "a", "input_prefix": "a", "input_suffix": "b"}
    fields |= dict.fromkeys(["top_k", "seed", "max_tokens", "max_output_tokens", "n_indent"], 40)
    fields |= {"top_logprobs": 2, "logit_bias": [[7, 1]], "thinking": {"budget_tokens": 9}}
    fields |= {"prompt": [1, 2], "logprobs": 3} if path == COMPLETIONS else {}
    floats = json.loads(json.dumps(fields), parse_int=float)
    assert wire.encode(translate(path, floats)) == wire.encode(translate(path, fields))
    assert translate(path, fields | {"top_k": 1e30, "n_predict": 1e30}).sampling.top_k > 10**9
    with pytest.raises(PyriteError, match="top_k"):
        translate(path, fields | {"top_k": 40.5})


@pytest.mark.parametrize("path", FIELD)
def test_template_variables_are_passed_on_as_they_came(path):
    variables = {"enable_thinking": True, "style": {"tone": None, "scale": 2.0}, "thinking": None}
    prompt = chat(path, NEXT, chat_template_kwargs=variables)
    assert (repr(prompt.variables), prompt.reasoning) == (repr(variables), "medium")
