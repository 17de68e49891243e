"""Calls as models really write them, with tags that are missing, misplaced or only quoted."""

import pytest

from pyrite.worker.text.parsing import call_formats
from support.answers import THINK, parse

PARIS = ("weather", {"city": "Paris", "days": 2})
CLOCK = ("weather_clock", {})
CITY, DAYS = "<parameter=city>\nParis\n</parameter>\n", "<parameter=days>\n2\n</parameter>\n"
FUNCTION = f"<function=weather>\n{CITY}{DAYS}</function>\n"
OTHER = "<function=weather_clock>\n</function>\n"
ARGUMENTS = '{"city": "Paris", "days": 2}'
OBJECT, OTHER_OBJECT = (
    f'{{"name": "weather", "arguments": {ARGUMENTS}}}',
    '{"name": "weather_clock"}',
)
INVOKE = '<｜DSML｜invoke name="weather">{}</｜DSML｜invoke>'
DSML = '<｜DSML｜parameter name="{}"{}>{}</｜DSML｜parameter>'
TAGGED = ["QWEN_XML", "GLM_4_5", "GLM_4_7", "DSML", "MINIMAX"]
EVERY = [*TAGGED, "HERMES", "GRANITE", "MISTRAL_LIST", "MISTRAL", "DEEPSEEK_V3", "DEEPSEEK_V3_1"]


def write(form, *calls):
    return getattr(call_formats, form).write(list(calls))


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("QWEN_XML", FUNCTION + OTHER),
        ("QWEN_XML", f"<tool_call>\n{FUNCTION}{OTHER}</tool_call>"),
        ("QWEN_XML", f"{FUNCTION}</tool_call>\n<tool_call>\n{OTHER}</tool_call>"),
        ("QWEN_XML", f"<tool_call>\n{FUNCTION}<tool_call>\n{OTHER}"),
        ("QWEN_XML", f"<tool_call><function=weather>{CITY}{DAYS}</tool_call>{OTHER}"),
        ("QWEN_XML", f"<function=weather>{CITY}{DAYS}{OTHER}"),
        ("QWEN_XML", f"<function=functions.weather>{DAYS}{CITY}</function>{OTHER}"),
        ("QWEN_XML", FUNCTION.replace("\n", "") + OTHER),
        ("QWEN_XML", FUNCTION.replace("\n", "").replace("</parameter>", "") + OTHER),
        ("QWEN_XML", FUNCTION.replace("=city", "= city ") + OTHER),
        ("QWEN_XML", f"<function=weather>\n{ARGUMENTS}\n</function>{OTHER}"),
        ("QWEN_XML", f"<tool_call>\n{OBJECT}\n</tool_call>{OTHER}"),
        ("GLM_4_7", write("GLM_4_5", PARIS, CLOCK)),
        ("GLM_4_5", write("GLM_4_7", PARIS, CLOCK)),
        ("GLM_4_7", write("GLM_4_7", PARIS, CLOCK).replace("</tool_call>", "", 1)),
        ("GLM_4_7", f"<tool_call>{OBJECT}</tool_call><tool_call> weather_clock </tool_call>"),
        ("HERMES", f"<tool_call>{OBJECT}\n{OTHER_OBJECT}</tool_call>"),
        ("HERMES", f"<tool_call>[{OBJECT}, {OTHER_OBJECT}]</tool_call>"),
        ("HERMES", f"<tool_call>{OBJECT}\n<tool_call>{OTHER_OBJECT}"),
        ("HERMES", f"<tool_call>{OBJECT}}}\n</tool_call><tool_call>{OTHER_OBJECT}"),
        ("GRANITE", f"<|tool_call|> [\n  {OBJECT},\n  {OTHER_OBJECT},\n]"),
        ("MISTRAL_LIST", f"[TOOL_CALLS]  [ {OBJECT} , {OTHER_OBJECT} ]"),
        ("MISTRAL", f"[TOOL_CALLS]weather{ARGUMENTS}[TOOL_CALLS]weather_clock{{}}"),
        ("MISTRAL", f"[TOOL_CALLS] [{OBJECT}, {OTHER_OBJECT}]"),
        ("DSML", write("DSML", PARIS, CLOCK).replace("\n", "\n\n    ")),
        ("GLM_4_5", write("GLM_4_5", PARIS).replace("\n", "\\n") + write("GLM_4_5", CLOCK)),
        ("GLM_4_5", write("GLM_4_5", PARIS, CLOCK).replace("days</arg_key>", "days")),
        ("DSML", INVOKE.format(ARGUMENTS) + '<｜DSML｜invoke name="weather_clock"/>'),
        ("DSML", INVOKE.format(ARGUMENTS) + write("DSML", CLOCK)),
    ],
)
def test_two_calls(form, text):
    assert parse(text, form) == ("", "", [PARIS, CLOCK])
    assert parse(text, form, only_one=True) == ("", "", [PARIS])
    said, _, calls = parse(f"Before.\n{text}\nAfter.", form)
    assert (said.split(), calls) == (["Before.", "After."], [PARIS, CLOCK])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("HERMES", f'<tool_call>{{"name": "weather", "parameters": {ARGUMENTS}, "id": "1"}}'),
        ("HERMES", write("HERMES", ("weather", ARGUMENTS))),
        ("HERMES", write("HERMES", ("weather", {"arguments": PARIS[1]}))),
        ("DSML", write("DSML", ("weather", {"input": ARGUMENTS}))),
        ("DSML", write("DSML", ("weather", {"city": "Paris", "days": "2"}))),
        ("DSML", INVOKE.format(DSML.format("city", "", "Paris") + DSML.format("days", "", 2))),
        ("GLM_4_7", write("GLM_4_7", PARIS).removesuffix("</tool_call>")),
        ("QWEN_XML", f"<function=weather>\n{CITY}{DAYS}"),
    ],
)
def test_one_call(form, text):
    assert parse(text, form) == ("", "", [PARIS])


@pytest.mark.parametrize("form", TAGGED)
@pytest.mark.parametrize("missing", [{0}, {1}, {0, 1}, {1, 2}, {3}, set(range(40))], ids=str)
def test_a_parameter_that_is_left_open(form, missing):
    end = getattr(call_formats, form).parameter.split("$value")[1].lstrip("\n")
    *starts, last = write(form, *[PARIS] * 20).split(end)
    text = "".join(each + ("" if place in missing else end) for place, each in enumerate(starts))
    assert parse(f"{text}{last}\nDone.", form) == ("\nDone.", "", [PARIS] * 20)


@pytest.mark.parametrize("form", TAGGED)
def test_a_parameter_that_the_tool_lacks_is_not_folded_into_an_open_one(form):
    end = getattr(call_formats, form).parameter.split("$value")[1].strip()
    call = ("weather", {"city": "Paris", "country": "France", "days": 2, "zone": "CET"})
    text = write(form, call).replace(f"\n{end}", end)
    for count in (1, 4):
        assert parse(text.replace(end, "", count), form) == ("", "", [call])


@pytest.mark.parametrize("form", ["QWEN_XML", "GLM_4_7"])
def test_the_end_of_the_reasoning_ends_a_call(form):
    text = write(form, PARIS).replace("</function>", "").replace("</tool_call>", "")
    assert parse(f"<think>{text}</think>Wait.", form, think=THINK) == ("Wait.", "", [PARIS])


@pytest.mark.parametrize("form", TAGGED)
def test_a_value_may_quote_a_whole_call(form):
    for quoted in (write(form, PARIS, CLOCK), write(form, ("unknown", {"a": 1}))):
        for city in (quoted, f'doc = """\n{quoted}\n"""\n'):
            calls = [("weather", {"city": city, "days": 1}), ("weather", {"days": 1, "city": city})]
            assert parse(write(form, *calls), form) == ("", "", calls)


@pytest.mark.parametrize(
    "city",
    [
        "",
        "    indented\n\n",
        '"in quotes"',
        "<html>\n <b>&amp; 格</b>\n</html>",
        "Write <parameter=days> before the number.",
        "Write <function=weather> and </function> around it.",
        "a\n</function>\n</tool_call>\nb",
        "a\n</parameter>\nb",
        "Write <parameter=unknown>\nfirst.",
        "a\n<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>\nb",
        "a\n<parameter=days>\n7\n</parameter>\nb",
        "a\n</parameter>\n<parameter=unknown>\n7\n</parameter>\nb",
        "a\n<parameter=city>\nb\n</parameter>\nc",
        '["<tool_call>\\n", "<function=weather>\\n", "<parameter=unit>\\n", "</function>\\n"]',
        "<think>a</think> <tool_response>",
    ],
)
def test_a_value_may_mention_tags(city):
    calls = [("weather", {"city": city, "days": 1}), ("weather", {"days": 1, "city": city})]
    assert parse(write("QWEN_XML", *calls), "QWEN_XML") == ("", "", calls)


@pytest.mark.parametrize("form", EVERY)
def test_parameters_that_the_tool_lacks_are_passed_on(form):
    calls = [("weather", {"a": 1, "city": "Paris", "b": "x", "c": [{}]}), CLOCK]
    assert parse(write(form, *calls), form) == ("", "", calls)


@pytest.mark.parametrize("form", EVERY)
def test_a_tool_that_was_not_offered_is_text_and_spoils_no_other_call(form):
    unknown = ("weath", {"city": write(form, CLOCK)})
    assert parse(write(form, unknown), form) == (write(form, unknown), "", [])
    said, _, calls = parse(write(form, unknown, PARIS, unknown, CLOCK), form)
    assert (said.count("weather_clock"), calls) == (2, [PARIS, CLOCK])


@pytest.mark.parametrize("form", EVERY)
def test_a_call_that_is_cut_off_is_never_made_in_part(form):
    call = ("weather", {"city": f"a </function> {write(form, CLOCK)} b", "days": 2})
    whole = write(form, call)
    for length in range(len(whole)):
        said, _, calls = parse(whole[:length], form, cut_off=True, cuts=[20])
        assert calls == [call] or (said, calls) == (whole[:length], [])


@pytest.mark.parametrize(
    ("form", "broken"),
    [
        ("QWEN_XML", "<tool_call>\n<function=weather\n</function>\n</tool_call>"),
        ("QWEN_XML", "<tool_call>\n</tool_call>"),
        ("QWEN_XML", "<function=weather>\n<parameter=city>\nPar"),
        ("GLM_4_7", "<tool_call>weather<arg_key>city</arg_key></tool_call>"),
        ("GLM_4_7", "<tool_call></tool_call>"),
        ("GLM_4_7", write("GLM_4_7", PARIS).replace("<arg_value>2", "2")),
        ("QWEN_XML", FUNCTION.replace("=days>", "=days").strip()),
        ("HERMES", f"<tool_call>{OBJECT[:-1]}</tool_call>"),
        ("HERMES", '<tool_call>{"name": "weather", "arguments": {}}, "days": 2}}</tool_call>'),
        ("HERMES", "<tool_call>[1, null]</tool_call>"),
        ("MISTRAL", '[TOOL_CALLS]weather[ARGS]{"city": }'),
    ],
)
def test_a_broken_call_is_text_and_the_next_is_made(form, broken):
    assert parse(f"{broken}\n{write(form, PARIS)}", form) == (broken, "", [PARIS])


def test_text_on_both_sides_of_a_call_keeps_its_gap():
    assert parse(f"One.\n{write('GLM_4_7', CLOCK)}Two.", "GLM_4_7")[0] == "One.\nTwo."


def test_a_turn_that_ends_before_a_required_argument_makes_no_call():
    assert parse(f"<function=weather>\n{CITY}", "QWEN_XML") == (
        f"<function=weather>\n{CITY}",
        "",
        [],
    )
