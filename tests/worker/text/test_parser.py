"""The answers here are written out, not made by the formats under test."""

import random

import pytest

from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.parser import Parser, Shape
from support.answers import THINK, TOOLS, parse
from support.text_models import join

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
    "MINIMAX": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city"> 75 é\n'
    '</parameter>\n<parameter name="days">2</parameter>\n</invoke>\n'
    '<invoke name="weather_clock">\n</invoke>\n</minimax:tool_call>',
}
ANSWERS["DSML_V3_2"] = ANSWERS["DSML"].replace("tool_calls", "function_calls")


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
        assert parse(getattr(call_formats, form).write(calls), form) == ("", "", calls)


@pytest.mark.parametrize("form", ANSWERS)
def test_a_damaged_call_is_kept_as_text(form):
    rng = random.Random(1)
    for _ in range(40):
        text = getattr(call_formats, form).write(CALLS[:1])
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


def test_a_broken_call_does_not_hold_back_the_rest_of_the_answer():
    text = "<tool_call>{name: weather} is how one is written."
    assert join(Parser(Shape(call_formats.HERMES, TOOLS)).feed(text)).text == text


def test_granite_may_spell_its_marker_without_bars():
    assert parse(f"<tool_call>[{FIRST}, {SECOND}]", "GRANITE") == ("", "", CALLS)


def test_an_unclosed_block_and_a_made_up_result():
    assert parse(f"<tool_call>{SECOND}\n")[2] == CALLS[1:]
    invented = f"<tool_call>{SECOND}</tool_call>\n<tool_response>noon</tool_response>"
    assert parse(invented) == ("", "", CALLS[1:])


def test_reasoning_that_the_prompt_opened():
    assert parse("a\n\nb\n</think>\n  c", think=THINK, thinking=True) == ("  c", "a\n\nb", [])
    assert parse("cut off </thi", think=THINK, thinking=True) == ("", "cut off </thi", [])


@pytest.mark.parametrize("form", ANSWERS)
class TestCallsInReasoning:
    def parse(self, text, form, **options):
        return parse(text.replace("$", ANSWERS[form]), form, think=THINK, **options)

    @pytest.mark.parametrize("end", ["", "\n", " \n</think>\n\n", "\n<tool_response>noon"])
    def test_reasoning_that_ends_with_calls_makes_them(self, form, end):
        assert self.parse(f"<think>\nHm.\n${end}", form) == ("", "Hm.", CALLS)
        assert self.parse(f"${end}", form, thinking=True) == ("", "", CALLS)
        assert self.parse(f"Hm.${end}", form, thinking=True, only_one=True)[2] == CALLS[:1]

    def test_the_answer_goes_on_and_a_repeated_call_is_made_once(self, form):
        assert self.parse("<think>Hm.$</think>Wait.", form) == ("Wait.", "Hm.", CALLS)
        assert self.parse("<think>Hm.$</think>$", form) == ("", "Hm.", CALLS)

    def test_a_draft_stays_reasoning(self, form):
        draft = f"Maybe {ANSWERS[form]}? No."
        assert self.parse(f"<think>{draft}</think>Hello.", form) == ("Hello.", draft, [])
        assert self.parse(f"<think>{draft}</think>$", form) == ("", draft, CALLS)
        assert self.parse(f"<think>{draft}", form, cut_off=True) == ("", draft, [])

    def test_calls_on_their_own_lines_are_made_unless_the_answer_makes_others(self, form):
        thought = "<think>Hm.\n$\nNow I wait.</think>"
        assert self.parse(f"{thought}One moment.", form)[::2] == ("One moment.", CALLS)
        assert (
            self.parse(thought + getattr(call_formats, form).write(CALLS[1:]), form)[2] == CALLS[1:]
        )
        assert self.parse("<think>Like so:\n```xml\n$\n```</think>Hello.", form)[2] == []

    @pytest.mark.parametrize("end", ["", "</think>\n"])
    def test_with_no_answer_the_calls_were_meant(self, form, end):
        assert self.parse(f"<think>Hm. $\nNow I wait.{end}", form)[::2] == ("", CALLS)

    def test_a_forced_call_is_the_one_after_the_reasoning(self, form):
        forced = [("weather", {"city": "Rome", "days": 1})]
        text = f"<think>$</think>{getattr(call_formats, form).write(forced)}"
        assert self.parse(text, form, must_call=True) == ("", ANSWERS[form], forced)

    def test_an_unfinished_call_does_not_swallow_the_end_of_the_reasoning(self, form):
        start = ANSWERS[form].partition("75")[0]
        assert self.parse(f"<think>{start}</think>$", form) == ("", start, CALLS)


def test_a_think_tag_that_the_model_repeats_or_never_opened_is_dropped():
    assert parse("<think>a</think>b", think=THINK, thinking=True) == ("b", "a", [])
    assert parse("</think>\n\nb", think=THINK) == ("b", "", [])
