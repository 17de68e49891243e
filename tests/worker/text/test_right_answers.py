"""If the model's own answer fits the schema, the constraint leaves its value alone."""

import json
import random
from dataclasses import replace
from string import Template

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from pyrite.shared.requests import Sampling
from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.parser import Shape
from support.constrained import FORMS, TEXT, babble, model_for, recite, run
from support.random_schemas import an_object, example, shuffled, spell
from support.text_models import WEATHER, calls_of

THINK = ("<think>", "</think>")
OSLO = {"days": 2, "city": "Oslo"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_for(tmp_path_factory.mktemp("model"), call_formats.HERMES)


def case(seed, make=example):
    rng, definitions = random.Random(seed), {}
    schema, value = make(rng, definitions, 0)
    schema = schema | {"$defs": definitions}
    Draft202012Validator(schema).validate(value)
    return rng, schema, value


def test_a_right_answer_is_kept_however_it_is_spelled(model):
    for seed in range(200):
        rng, schema, value = case(seed)
        text = rng.choice(["", " ", "\n\n"]) + spell(rng, value) + rng.choice(["", "\n", " \r\n"])
        # A model need not cut its text into tokens as its tokenizer would.
        tokens = [token for piece in (text if seed % 2 else [text]) for token in model.ids(piece)]
        reason, answer = recite(model, tokens, schema)
        assert (reason, answer.text.strip()) == ("stop", text.strip()), (seed, schema)


def test_whatever_the_mask_allows_ends_and_fits(model):
    for seed in range(100):
        schema = case(seed)[1]
        closers = ['"', '"', "}", "}", "]", "é", "A", '\\"']
        reason, answer = babble(model, TEXT, seed, schema, closers, max_tokens=50_000)
        assert reason == "stop", (seed, schema)
        Draft202012Validator(schema).validate(json.loads(answer.text))


def write_call(rng, form, arguments):
    if form.call == call_formats.OBJECT:
        return form.opening + spell(rng, {"name": "f", "arguments": arguments}) + form.closing
    written = spell(rng, arguments)
    if form.parameter:
        written = "".join(
            Template(form.parameter).substitute(
                key=key,
                value=value
                if isinstance(value, str)
                else rng.choice([repr(value), spell(rng, value)]),
                is_string=json.dumps(isinstance(value, str)),
            )
            for key, value in shuffled(rng, arguments).items()
        )
    call = Template(form.call).substitute(name="f", arguments=written, id="a1b2c3d4e")
    return form.opening + call + form.closing


@pytest.mark.parametrize("name", FORMS)
def test_a_forced_call_is_the_one_that_the_model_would_make(tmp_path, name):
    model, compared = model_for(tmp_path, FORMS[name]), 0
    for seed in range(25):
        rng, schema, arguments = case(seed, an_object)
        text = write_call(rng, FORMS[name], arguments)
        shape = Shape(FORMS[name], {"weather": WEATHER.parameters, "f": schema}, only_one=seed % 2)
        # Without quotes, a value that may be of any type can be read as another than was meant.
        if calls_of(recite(model, text, shape=shape)[1]) == [("f", arguments)]:
            reason, answer = recite(model, text, shape=replace(shape, must_call=True))
            assert (reason, calls_of(answer)) == ("tool_calls", [("f", arguments)]), (seed, text)
            compared += 1
    assert compared >= 15


QWEN = "<function=weather>\n<parameter=days>\n2\n</parameter>\n<parameter=city>\nOslo\n</parameter>\n</function>"  # noqa: E501
HERMES = call_formats.HERMES.write([("weather", OSLO)])
OPEN_CITY = QWEN.replace("Oslo\n</parameter>", "Oslo")
GLM = call_formats.GLM_4_7.write([("weather", OSLO)])
BODY = "<|message|>" + json.dumps(OSLO)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("GRANITE", '<tool_call> [\n  {"arguments": {"days": 2, "city": "Oslo"}, "name": "weather"}\n]'),  # noqa: E501
        ("GRANITE", '<|tool_call|>[{"arguments": {"days": 1, "city": "Oslo"}, "name": "weather", "arguments": {"days": 2, "city": "Oslo"}}]'),  # noqa: E501
        ("HERMES", '\n<tool_call>{"name":"weather","arguments":{"city":"O\nslo","days":2}}</tool_call>\n'),  # noqa: E501
        ("HERMES", f"<think>I will use <tool_call> tags.</think>\n\n{HERMES}\n\n{HERMES}"),
        ("HERMES", f"<think>It needs a call.\n{HERMES}"),
        ("HERMES", f"<think>It needs a call.\n{HERMES}\n</think>"),
        ("HERMES", HERMES.replace("Oslo", "<think> and </think>")),
        ("QWEN_XML", f"{QWEN}\n</tool_call>"),
        ("QWEN_XML", f"{QWEN}\n{QWEN}"),
        ("QWEN_XML", f"<tool_call>\n{QWEN}\n{QWEN}\n</tool_call>"),
        ("QWEN_XML", QWEN.replace("\n2\n", "2").replace("\nOslo\n", "Oslo")),
        ("QWEN_XML", QWEN.replace("Oslo", "a </parameter> tag")),
        ("QWEN_XML", QWEN.replace("Oslo", "a\n<parameter=x>\n</function>\ntag")),
        ("QWEN_XML", QWEN.replace("2\n</parameter>", "2")),
        ("QWEN_XML", QWEN.replace("\n</parameter>", "")),
        ("QWEN_XML", f"<tool_call>\n{OPEN_CITY}\n</tool_call>\n<tool_call>\n{QWEN}\n</tool_call>"),
        ("QWEN_XML", "<function=weather>\n<parameter=city>\nOslo\n<parameter=days>\n2\n</parameter>\n</function>"),  # noqa: E501
        ("QWEN_XML", QWEN.replace("</function>", "<parameter=why>\nrain\n</parameter>\n</function>")),  # noqa: E501
        ("HERMES", HERMES.replace('"days"', '"why": "rain", "days"')),
        ("GLM_4_7", GLM.replace("</arg_value>", "")),
        ("GLM_4_7", f"<think>It needs a call.\n{GLM}"),
        ("HARMONY", f"<|channel|>commentary to=functions.weather json{BODY}"),
        ("HARMONY", f"<|channel|>analysis to=functions.weather<|constrain|>json{BODY}"),
        ("HARMONY", f" to=functions.weather<|channel|>commentary{BODY}"),
    ],
)  # fmt: skip
def test_a_forced_call_may_be_framed_as_a_free_one_is(tmp_path, name, text):
    model = model_for(tmp_path, FORMS[name])
    shape = Shape(FORMS[name], {"weather": WEATHER.parameters}, think=THINK, think_tokens=True)
    free = calls_of(recite(model, text, shape=shape)[1])
    reason, answer = recite(model, text, shape=replace(shape, must_call=True))
    assert free and (reason, calls_of(answer)) == ("tool_calls", free)


def test_a_call_in_the_reasoning_that_breaks_the_schema_cannot_end_the_answer(model):
    shape = Shape(
        call_formats.HERMES, {"weather": WEATHER.parameters}, True, think=THINK, thinking=True
    )
    wrong = HERMES.replace("2", "20")
    for text in (wrong, wrong + HERMES):
        assert recite(model, text, shape=shape)[0] == "length"


def test_a_string_that_is_left_open_cannot_end_a_call_that_lacks_an_argument(tmp_path):
    shape = Shape(call_formats.QWEN_XML, {"weather": WEATHER.parameters}, must_call=True)
    text = "<function=weather>\n<parameter=city>\nOslo\n</function>"
    assert recite(model_for(tmp_path, shape.form), text, shape=shape)[0] == "length"


def test_a_string_may_mention_tags_that_are_not_in_use(model):
    text = '{"tags": "<think> and <tool_call>"}'
    assert recite(model, text, {"type": "object"})[1].text == text


def test_a_wide_object_may_come_in_any_order(model):
    value = {f"field{index}": index for index in range(150)}
    schema = {
        "properties": {key: {"type": "integer"} for key in value},
        "required": list(value)[:90],
    }
    text = json.dumps(shuffled(random.Random(0), value))
    assert recite(model, text, schema)[1].text == text


@pytest.mark.parametrize("obsession", ["0", "9", " ", "\n", "\t", "1.0", '"a":1,'])
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_model_that_repeats_itself_is_made_to_end(model, kind, obsession):
    properties = {"a": {"type": kind}, "b": {"type": kind, "minimum": 1}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    liked = [token for character in obsession for token in model.ids(character)]

    def logits(step):
        row = np.zeros(model.size, np.float32)
        row[liked], row[liked[step % len(liked)]] = 50, 100
        return row

    schema["additionalProperties"] = False
    reason, answer = run(model, logits, TEXT, schema, Sampling(temperature=0), 1500)
    assert reason == "stop" and answer.text.count('"a"') == 1
    Draft202012Validator(schema).validate(json.loads(answer.text))
