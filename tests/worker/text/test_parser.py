"""The answers here are written out, not made by the formats under test."""

import random

import pytest

from pyrite.shared.events import Delta
from pyrite.worker.text import formats
from pyrite.worker.text.calls import BlockReader
from pyrite.worker.text.markers import Incoming
from pyrite.worker.text.parser import Parser, Shape
from support.text_models import CLOCK, WEATHER, calls_of, join

TOOLS = {tool.name: tool.parameters for tool in (WEATHER, CLOCK)}
THINK = ("<think>", "</think>")
CALLS = [("weather", {"city": " 75 é\n", "days": 2}), ("weather_clock", {})]
JSON = '{"city": " 75 é\\n", "days": 2}'
FIRST, SECOND = f'{{"arguments": {JSON}, "name": "weather"}}', '{"name": "weather_clock"}'
ANSWERS = {
    "HERMES": f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>{SECOND}</tool_call>",
    "GRANITE": f"<|tool_call|>[{FIRST},\n {SECOND}]",
    "MISTRAL_LIST": f"[TOOL_CALLS] [{FIRST}, {SECOND}]",
    "MISTRAL": f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]weather_clock[ARGS]{{}}",
    "MISTRAL_WITH_ID": f"[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]{JSON}"
    "[TOOL_CALLS]weather_clock[CALL_ID]abcdefgh2[ARGS]{}",
    "QWEN_XML": "<tool_call>\n<function=weather>\n<parameter=city>\n 75 é\n\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<function=weather_clock>\n</function>\n</tool_call>",
    "GLM_4_5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value> 75 é\n</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>weather_clock\n</tool_call>",
    "GLM_4_7": "<tool_call>weather<arg_key>city</arg_key><arg_value> 75 é\n</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
    "<tool_call>weather_clock</tool_call>",
    "DEEPSEEK_V3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    "weather_clock\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DEEPSEEK_V3_1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{JSON}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>weather_clock<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "DSML": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true"> 75 é\n</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="weather_clock">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
}


def parse(text, form="HERMES", **options):
    """Text, reasoning and calls, after checking that they are the same for any split."""
    shape = Shape(getattr(formats, form), TOOLS, **options)
    rng = random.Random(text)
    results = []
    for longest in (10**6, 1, 4, 20):
        parser, rest, parts = Parser(shape), text, []
        while rest:
            length = rng.randint(1, longest)
            parts += parser.feed(rest[:length])
            rest = rest[length:]
        whole = join(parts + parser.feed("", final=True))
        results.append((whole.text, whole.reasoning, calls_of(whole)))
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize("form", ANSWERS)
def test_each_family(form):
    text = f"<think>\nHm.\n</think>\n\nLet me look.\n\n{ANSWERS[form]}\n"
    assert parse(text, form, think=THINK) == ("Let me look.", "Hm.", CALLS)
    assert parse(ANSWERS[form], form, only_one=True) == ("", "", CALLS[:1])


@pytest.mark.parametrize("form", ANSWERS)
def test_what_is_written_is_read_back(form):
    rng = random.Random(0)
    pieces = ["\n", " ", '"', "}", "]", "é", "1", "null", "</parameter>x", "</arg_value>x", "$name"]
    for _ in range(15):
        arguments = {"city": "".join(rng.choices(pieces, k=rng.randrange(5))), "hours": [True]}
        calls = [("weather", arguments)] * rng.randint(1, 2)
        assert parse(getattr(formats, form).write(calls), form) == ("", "", calls)


@pytest.mark.parametrize("form", ANSWERS)
def test_a_damaged_call_is_kept_as_text(form):
    rng = random.Random(1)
    for _ in range(40):
        text = getattr(formats, form).write(CALLS[:1])
        start = rng.randrange(len(text))
        text = text[:start] + rng.choice(["", "<", '"', " "]) + text[start + rng.randint(1, 60) :]
        said, _, calls = parse(text, form)
        assert calls or said == text


@pytest.mark.parametrize(
    "text",
    [
        "Write <tool_call> before a call. ",
        '<tool_call>{"name": "erase_disk", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["weather"]}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "\\ud83d"}}</tool_call>',
        '<tool_call>{"a": ' + "[" * 1200,
        "A <think>tag</think> in the middle, and <tool_response>.",
        "  <thin",
    ],
    ids=lambda text: text[:50],
)
def test_lookalikes_are_text(text):
    assert parse(text, think=THINK) == (text, "", [])


@pytest.mark.parametrize("name", ANSWERS)
def test_a_long_argument_is_taken_as_it_arrives(name):
    form, city = getattr(formats, name), 'x = {"a": ["\\"]}\n' * 200
    incoming = Incoming()
    reading = BlockReader(incoming, form, TOOLS).read(only_one=False)
    with pytest.raises(StopIteration) as end:
        for character in form.write([("weather", {"city": city})]):
            incoming.text += character
            next(reading)
            assert len(incoming.text) < 50
    assert calls_of(Delta(tool_calls=end.value.value)) == [("weather", {"city": city})]


def test_a_broken_call_does_not_hold_back_the_rest_of_the_answer():
    text = "<tool_call>{name: weather} is how one is written."
    assert join(Parser(Shape(formats.HERMES, TOOLS)).feed(text)).text == text


def test_granite_may_spell_its_marker_without_bars():
    assert parse(f"<tool_call>[{FIRST}, {SECOND}]", "GRANITE") == ("", "", CALLS)


def test_an_unclosed_block_and_a_made_up_result():
    assert parse(f"<tool_call>{SECOND}\n")[2] == CALLS[1:]
    invented = f"<tool_call>{SECOND}</tool_call>\n<tool_response>noon</tool_response>"
    assert parse(invented) == ("", "", CALLS[1:])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("city", "12", "12"),
        ("city", '"a"', '"a"'),
        ("days", "12", 12),
        ("days", "many", "many"),
        ("unit", "None", None),
        ("unit", "c", "c"),
        ("hours", "[True]", [True]),
        ("unknown", "1.5", 1.5),
    ],
)
def test_the_schema_gives_unquoted_values_their_type(key, written, value):
    text = f"<function=weather>\n<parameter={key}>\n{written}\n</parameter>\n</function>"
    assert parse(text, "QWEN_XML")[2] == [("weather", {key: value})]


def test_reasoning_that_the_prompt_opened():
    assert parse("a\n\nb\n</think>\n  c", think=THINK, thinking=True) == ("  c", "a\n\nb", [])
    assert parse("cut off </thi", think=THINK, thinking=True) == ("", "cut off </thi", [])
