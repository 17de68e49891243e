"""The makers' own chat templates, with a stand-in tokenizer that has their control tokens."""

import json
import re
from functools import cache

import pytest

from pyrite.shared.requests import Chat, Tool, ToolCall, Turn
from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.prompt import jinja
from pyrite.worker.text.prompt.chat import ChatTemplate
from support.outside import outside
from support.text_models import BOS, CLOCK, EOS, WEATHER, Model, calls_of

FORMS = {
    "DEEPSEEK_V3": "deepseek-v3",
    "DEEPSEEK_V3_1": "deepseek-v3.1",
    "DSML_V3_2": "deepseek-v3.2",
    "GLM_4_5": "glm-4.5",
    "GLM_4_7": "glm-4.7-flash",
    "HARMONY": "gpt-oss-20b",
    "HERMES": "qwen3-30b-a3b qwen3-next qwen3-next-thinking",
    "MINIMAX": "minimax-m2",
    "PROMPTED": "deepseek-v2-lite gemma-4-26b-a4b kimi-k2 lfm2-8b-a1b lfm2.5 mixtral-8x7b",
    "QWEN_XML": "nemotron-3-nano qwen3-coder qwen3.5-35b-a3b qwen3.6 qwen3.8",
}
MAKERS = {maker: form for form, makers in FORMS.items() for maker in makers.split()}
TOKEN = re.compile(r"<[|｜][^<> ]+>|<\w+\|>|</?(?:think|tool_call|tool_response)>|｜DSML｜")
STRING, NULL = {"type": "string"}, {"type": "null"}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
PARAMETERS = [
    # As Pydantic writes them.
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None], "default": None, "title": "V"},
    {"enum": [True, 1.5], "default": True},
    {"anyOf": [STRING, NULL], "default": None},
    {"$ref": "#/$defs/Node", "description": "A node."},
    {"allOf": [{"$ref": "#/$defs/Node"}], "default": {}},
    {"oneOf": [NODE, STRING], "discriminator": {"propertyName": "kind"}, "default": {"a": [1]}},
    {"type": "array", "prefixItems": [STRING, NULL], "minItems": 2},
    {"type": "array", "items": {}, "uniqueItems": True, "default": []},
    {"type": "object", "additionalProperties": True},
    # As Zod does.
    {"type": ["string", "null"], "enum": ["a", None], "default": None},
    {"type": "array", "items": [STRING, NULL], "additionalItems": False},
    {"type": "array", "items": {"type": ["number", "null"]}},
    {"type": "object", "propertyNames": STRING, "additionalProperties": {"not": {}}},
    {"type": "number", "const": 1},
    {},
    # As people do.
    True,
    None,
    "string",
    {"type": "object", "properties": {"items": True, "type": STRING}, "required": True},
    {"type": "object", "properties": ["a"]},
    {"type": "string", "description": ["two", "lines"], "enum": 1},
]


def call(id_, arguments='{"city": "Paris"}'):
    return Turn("assistant", tool_calls=[ToolCall(id_, "weather", arguments)])


def result(id_):
    return Turn("tool", f"result-{id_}", tool_call_id=id_)


SYSTEM, ASK, AGAIN = Turn("system", "a-rule"), Turn("user", "an-ask"), Turn("user", "again")
ANSWER = Turn("assistant", "an-answer", "Hm.")
BOTH = Turn("assistant", "", "Hm.", call("a").tool_calls + call("b").tool_calls)
ODD = ["", "null", "[1]", '"a"', '{"a', '{"a": NaN}', '{"a": "\\ud83d"}', '{"items": {"": [null]}}']
ODD.append('{"a":' * 400 + "1" + "}" * 400)
HISTORIES = {
    "an agent's": [SYSTEM, ASK, call("a"), result("a"), ANSWER, AGAIN, call("b"), result("b")],
    "parallel calls": [ASK, BOTH, result("a"), result("b")],
    "calls in messages of their own": [ASK, call("a"), call("b"), result("a"), result("b")],
    "text after a call": [ASK, call("a"), ANSWER, result("a")],
    "a missing result": [ASK, BOTH, result("b")],
    "an interrupted call": [ASK, call("a"), AGAIN],
    "a late result": [ASK, call("a"), AGAIN, result("a")],
    "the user after a result": [ASK, call("a"), result("a"), AGAIN],
    "an orphan result": [ASK, ANSWER, result("a")],
    "a result first": [SYSTEM, result("a"), ASK],
    "a result alone": [result("a")],
    "no user": [SYSTEM, call("a"), result("a")],
    "a system prompt alone": [SYSTEM],
    "the assistant first": [SYSTEM, ANSWER, ASK],
    "a later system message": [ASK, call("a"), result("a"), SYSTEM, AGAIN],
    "repeats and blanks": [ASK, AGAIN, Turn("assistant"), ANSWER, Turn("user")],
    "a result from the user": [Turn("user", "<tool_response>a</tool_response>")],
    "odd arguments": [ASK, *(turn for text in ODD for turn in (call("a", text), result("a")))],
}


def source(maker):
    folder = outside(f"models/{maker}")
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text()
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


def template(maker):
    return ChatTemplate(source(maker), {"bos_token": BOS, "eos_token": EOS}, lambda text: text)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def model(maker):
        tokens = sorted(set(TOKEN.findall(source(maker))))
        return Model(tmp_path_factory.mktemp("model"), source(maker), tokens)

    return model


@pytest.mark.parametrize("maker", MAKERS)
def test_every_history_is_shown_in_full_and_in_order(load, maker):
    model = load(maker)
    for name, turns in HISTORIES.items():
        for tools in ([], [WEATHER, CLOCK]):
            prompt = model.prompt(Chat(turns, tools))
            wanted = ".*".join(re.escape(turn.content) for turn in turns if turn.content)
            assert re.search(wanted, prompt, re.DOTALL), name
            assert not tools or "The forecast." in prompt, name


@pytest.mark.parametrize("maker", MAKERS)
def test_every_schema_is_shown(load, maker):
    roots = [{"type": "object", "properties": {"the_key": each}} for each in PARAMETERS]
    roots.append({"properties": {"the_key": STRING}, "required": True})
    for root in roots:
        tool = Tool("f", "", root | {"$defs": {"Node": NODE}})
        assert "the_key" in load(maker).prompt(Chat([ASK], [tool])), root


@pytest.mark.parametrize("maker", MAKERS)
def test_the_calls_that_a_template_writes_are_read_back(load, maker):
    model, form, end = load(maker), template(maker).form, template(maker).after_answer.strip()
    assert form == getattr(call_formats, MAKERS[maker])
    arguments = {"city": ' 7\n"é" \\', "days": 2, "unit": None, "hours": [True, False]}
    turns = [ASK, call("a", json.dumps(arguments)), result("a")]
    written = model.prompt(Chat(turns, [WEATHER])).partition(ASK.content)[2]
    start = written.index(" to=" if form == call_formats.HARMONY else form.opening.strip())
    written = written[start:].partition(end or "<|observation|>")[0]
    for reasoning in ("none", "high"):
        answer = model.say(Chat([ASK], [WEATHER], reasoning=reasoning), written)[1]
        assert (answer.text.strip(), calls_of(answer)) == ("", [("weather", arguments)])


def test_gpt_oss_shows_a_default_of_any_type(load):
    tool = Tool("f", "", {"properties": {"v": PARAMETERS[0]}})
    assert "v?: number, // default: 1,\n" in load("gpt-oss-20b").prompt(Chat([ASK], [tool]))


def test_qwen_keeps_earlier_reasoning_when_it_is_asked_to(load):
    turns = [ASK, ANSWER, AGAIN]
    assert "Hm." not in load("qwen3.6").prompt(Chat(turns))
    assert "Hm." in load("qwen3.6").prompt(Chat(turns, variables={"preserve_thinking": True}))


def test_gemmas_thought_channel_is_reasoning(load):
    written = "<|channel>thought\nHm.\n<channel|>Yes."
    answer = load("gemma-4-26b-a4b").say(Chat([ASK], reasoning="high"), written)[1]
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("maker", ["gpt-oss-20b", "gemma-4-26b-a4b", "deepseek-v3.2"])
def test_a_shortcut_through_a_slow_template_changes_no_prompt(maker, monkeypatch):
    assert any(slow in source(maker) for slow in jinja.SHORTCUTS)
    quick = template(maker)
    monkeypatch.setattr(jinja, "SHORTCUTS", {})
    slow = template(maker)
    for turns in [*HISTORIES.values(), [ASK, BOTH, result("a"), result("b"), ANSWER, AGAIN] * 2]:
        assert quick.render(Chat(turns, [WEATHER])) == slow.render(Chat(turns, [WEATHER]))
