"""Constraints on the real Granite, through the service."""

import json

import openai
import pytest
from jsonschema import Draft202012Validator

from support.outside import outside
from support.running import wait_for

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def ask(granite_service):
    wait_for(lambda: granite_service.status().gateway_pid)
    client = openai.OpenAI(base_url=f"{granite_service.url}/v1", api_key="-", max_retries=0)
    return lambda **body: client.chat.completions.create(model="any", **body).choices[0]


def question(text):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 64}


def answer_in(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}
    }


def arguments(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls]


@pytest.mark.parametrize(
    ("text", "properties"),
    [
        (
            "Return JSON with the keys city and year for Oslo, 1048.",
            {"year": INTEGER, "city": TEXT},
        ),
        ("Return JSON with the key primes, a list of the first 3.", {"primes": {"items": INTEGER}}),
    ],
)
def test_a_right_answer_keeps_its_value(ask, text, properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    free = ask(**question(text)).message.content
    value = json.JSONDecoder().raw_decode(free[free.index("{") :])[0]  # it may be in a fence
    Draft202012Validator(schema).validate(value)
    for options in (answer_in(schema), {"response_format": {"type": "json_object"}}):
        assert json.loads(ask(**question(text), **options).message.content) == value


def test_a_model_that_was_not_told_the_keys_is_led_to_them(ask):
    schema = {"type": "object", "properties": {"verdict": TEXT}, "required": ["verdict"]}
    choice = ask(**question("Is 7 a prime?") | {"max_tokens": 12}, **answer_in(schema))
    assert choice.message.content.split('"')[1] == "verdict"


def test_a_forced_call_keeps_arguments_that_come_out_of_order(ask):
    properties = {"nights": INTEGER, "guests": INTEGER, "city": TEXT}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "book_hotel", "description": "Book a hotel", "parameters": parameters}
    body = question("Book a hotel in Rome for 2 guests and 3 nights.")
    body["tools"] = [{"type": "function", "function": function}]
    wanted = [{"city": "Rome", "guests": 2, "nights": 3}]
    assert arguments(ask(**body)) == arguments(ask(**body, tool_choice="required")) == wanted


def test_an_answer_that_breaks_the_schema_is_an_error(ask):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    with pytest.raises(openai.BadRequestError, match="`contains` at"):
        ask(**question("Two ones."), **answer_in(schema | {"contains": TEXT}))


def test_the_reported_requests(ask):
    cases = json.loads(outside("cases/requests.json").read_text())
    bodies = {case["name"]: case["body"] for case in cases}
    for name, body in bodies.items():
        if name.startswith("json-"):
            assert json.loads(ask(**body).message.content) == {"name": "Bob", "age": 30}
        elif body.get("max_tokens") == 1 and body.keys() & {"response_format", "tool_choice"}:
            assert ask(**body).finish_reason == "length"
    forced = bodies["forced-call-drops-optional-argument"]
    assert arguments(ask(**forced)) == [{"path": "a.txt", "start_line": 10, "end_line": 20}]
    runaway = bodies["integer-runs-away"]
    for seed in range(1, 7):
        choice = ask(**runaway | {"seed": seed})
        assert choice.finish_reason == "stop"
        degrees = json.loads(choice.message.content)["temp"]
        assert type(degrees) is int and abs(degrees) < 100
