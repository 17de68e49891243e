"""A model that knows nothing must still write what the grammar asks for."""

import json

import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Generate, Raw, Tool, Turn
from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.parser import Shape
from support.constrained import FORMS, PLAIN, babble, model_for
from support.text_models import CLOCK, WEATHER, Model, calls_of

TOOLS = {tool.name: tool.parameters for tool in (WEATHER, CLOCK)}
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 99}, "é": {"const": "<pad>"}},
    "required": ["x", "é"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [(name, "controls") for name in FORMS] + [("HERMES", "spelled out"), ("DSML", "spelled out")],
)
def test_a_forced_call_fits_its_schema(tmp_path, name, tokens):
    form = FORMS[name]
    model = model_for(tmp_path, form) if tokens == "controls" else Model(tmp_path, PLAIN)
    for seed in range(6):
        tools = {"weather": WEATHER.parameters} if seed < 3 else TOOLS
        think = ("<think>", "</think>") if seed % 3 else None
        shape = Shape(form, tools, True, seed < 3, think, thinking=seed % 3 == 2)
        reason, answer = babble(model, shape, seed)
        assert (reason, answer.text) == ("tool_calls", "")
        assert seed >= 3 or len(answer.tool_calls) == 1
        for tool, arguments in calls_of(answer):
            if tool == CLOCK.name:
                assert arguments == {}
                continue
            assert isinstance(arguments.pop("city"), str)
            assert arguments.pop("days") in range(1, 10)
            assert arguments.pop("unit", None) in ("c", "f", None)
            assert all(isinstance(hour, bool) for hour in arguments.pop("hours", []))
            assert not arguments


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "shape",
    [Shape(), Shape(think=("<think>", "</think>"), thinking=True), Shape(call_formats.HARMONY)],
    ids=["plain", "thinking", "harmony"],
)
def test_json_fits_its_schema(tmp_path, style, shape):
    added = ["</think>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
    model = Model(tmp_path, PLAIN, added, style)
    for seed in range(4):
        reason, answer = babble(model, shape, seed, POINT)
        point = json.loads(answer.text)
        assert reason == "stop" and point.pop("x") in range(100) and point == {"é": "<pad>"}


def test_with_a_schema_and_tools_the_model_chooses(tmp_path):
    model = Model(tmp_path, PLAIN)
    chat = Chat([Turn("user", "?")], [CLOCK])
    call = '<tool_call>\n{"name": "weather_clock", "arguments": {}}\n</tool_call>'
    assert model.say(chat, call, json_schema={"type": "integer"})[0].finish_reason == "tool_calls"
    assert model.say(chat, "42", json_schema={"type": "integer"})[1].text == "42"


def test_a_continued_answer_fits_the_schema_as_a_whole(tmp_path):
    model = Model(tmp_path, PLAIN)
    chat = Chat([Turn("user", "?"), Turn("assistant", '{"x": 1')], continue_last=True)
    assert json.loads('{"x": 1' + model.say(chat, "2", json_schema=POINT)[1].text)["x"] == 12
    with pytest.raises(PyriteError, match="does not fit"):
        model.say(chat, "", json_schema={"type": "array"})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "colour"},
        {"$ref": "#/$defs/absent"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "string", "pattern": "(open"},
        {"not": {}},
        {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]},
    ],
)
def test_a_schema_that_is_invalid_or_that_nothing_fits_is_refused(tmp_path, schema):
    with pytest.raises(PyriteError, match=r"^The JSON schema.*cannot be enforced.*schema\.$"):
        Model(tmp_path).run(Generate(Raw("x"), json_schema=schema), None)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"type": "string", "pattern": "^(?!\\.).*$", "maxLength": 5}, str),
        ({"type": "string", "pattern": "\\b12\\b", "format": "colour"}, str),
        ({"type": "string", "pattern": "(open", "required": True, "minLength": "1"}, str),
        ({"$ref": "#/$defs/absent"}, str),
        ({"type": "float", "minimum": -1.7976931348623157e308}, float),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, int),
    ],
)
def test_a_forced_call_takes_an_awkward_schema(tmp_path, value, kind):
    schema = {"type": "object", "properties": {"pattern": value}, "required": ["pattern"]}
    chat = Chat([Turn("user", "x")], [Tool("f", "", schema)], "required", "f")
    model = Model(tmp_path, PLAIN)
    wanted = {"pattern": kind(12)}
    answer = model.say(chat, call_formats.PROMPTED.write([("f", wanted)]))[1]
    assert calls_of(answer) == [("f", wanted)]
