"""Schemas as Pydantic and Zod write them, validation, limits, and schemas that make no sense."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from pyrite.shared.errors import PyriteError
from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.parser import Shape
from pyrite.worker.text.schemas import KEYWORDS
from support.constrained import TEXT, babble, model_for, recite


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_for(tmp_path_factory.mktemp("model"), call_formats.HERMES)


def outcome(model, schema, text):
    """What becomes of an answer: it is kept, masked as it is written, or refused at its end."""
    try:
        reason, answer = recite(model, text, schema)
    except PyriteError as error:
        assert "\n" not in str(error) and str(error).startswith("The answer breaks")
        return "refused"
    return "kept" if (reason, answer.text) == ("stop", text) else "masked"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blå"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]
    puppies: list["Dog"] = []


@pytest.mark.parametrize(
    ("annotation", "right", "wrong"),
    [
        (Path, "/tmp/a", 1),
        (bytes, "abc", None),
        (decimal.Decimal, "-1.50", [1]),
        (Annotated[decimal.Decimal, Field(max_digits=4, decimal_places=2)], "12.34", True),
        (datetime.datetime, "2024-02-29T23:00:00.5+01:00", "2023-02-29T23:00:00Z"),
        (datetime.date, "2000-02-29", "1900-02-29"),
        (datetime.timedelta, "P1DT2.5S", "P1DT"),
        (uuid.UUID, "12345678-1234-1234-1234-123456789abc", "12345678"),
        (pydantic.UUID4, "12345678-1234-4234-9234-123456789abc", str(uuid.UUID(int=1))),
        (pydantic.HttpUrl, "https://[::1]:80/a?b=%20#c", "not a link"),
        (ipaddress.IPv4Address, "10.0.0.255", "10.0.0.256"),
        (ipaddress.IPv6Address, "fe80::1:10.0.0.1", "1::2::3"),
        (ipaddress.IPv4Network, "10.0.0.0/8", 8),
        (pydantic.Json[list[int]], "[1]", [1]),
        (tuple[int, str], [1, "a"], ["a", 1]),
        (set[Colour], ["blå", "red"], ["red", "red"]),
        (dict[Colour, int], {"blå": 1}, {"green": 1}),
        (dict[Annotated[str, Field(pattern="^x")], int], {"x1": 1}, {"x1": "a"}),
        (Annotated[dict[str, Any], Field(min_length=1)], {"a": [{}]}, {}),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat"}, {"kind": "cow"}),
        (Dog, {"puppies": [{"kind": "dog"}], "kind": "dog"}, {"kind": "dog", "age": 1}),
        (Annotated[float, Field(gt=0, lt=1)], 1e-05, 1),
        (Annotated[float, Field(multiple_of=0.25)], 5.0, 5.3),
        (Annotated[int, Field(multiple_of=60, ge=-(2**70))], -3600, -3610),
        (Annotated[str, Field(pattern=r"(?i)^(?P<x>[a-c]+)\z")], "aB", "d"),
        (Annotated[str, Field(pattern=r"^\p{Lu}\p{Ll}+$")], "Åse", "åse"),
        (Annotated[str, Field(pattern=r"^[[:digit:]]\pL$")], "1é", "11"),
        (Annotated[float, Field(le=0.1, ge=0.1)], 0.1, 0.11),
        (Literal[1, "1", None] | None, None, True),
    ],
)
def test_pydantics_schemas_are_enforced(model, annotation, right, wrong):
    adapter = pydantic.TypeAdapter(annotation)
    adapter.validate_json(json.dumps(right))
    schema = adapter.json_schema()
    assert outcome(model, schema, json.dumps(right)) == "kept"
    assert outcome(model, schema, json.dumps(wrong, ensure_ascii=False)) == "masked"


def string(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PAIR = [{"type": "string"}, {"$ref": "#/items/0"}]
NUMBER = {"type": "number"}
PATTERNS = [{"pattern": "^x.*"}, {"pattern": r".*y\/$"}]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (string(r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$", format="email"), "a.b@c", "a..b@c"),
        (string(r"^$|^(?:[a-z+/]{4})+$", format="base64", contentEncoding="base64"), "", "abc"),
        (string(r"^\d\d:\d\d$", format="time"), "10:30", "10:30Z"),
        (string(r"^P(?:\d+W|(?!.*W)(?=\d)(\d+D)?)$", format="duration"), "P2D", "P"),
        (string(r"a\ b\-\é"), "(a b-é)", "a b"),
        (string(r"^[\w-.]{2}{$"), "-.{", "é.{"),
        (string(r"^\u{1F600}\uD83D\uDE00[^]$"), "😀😀\n", "😀\n\n"),
        (string(r"^\d$"), "3", "٣"),
        (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.50", "-."),
        (string("^a.$"), "ab", "ab\n"),
        ({"type": "string", "allOf": PATTERNS}, "xy/", "y/"),
        ({"propertyNames": string("^x"), "additionalProperties": NUMBER}, {"x": 1}, {"y": 1}),
        (DRAFT_7 | {"items": PAIR, "additionalItems": False}, ["a", "b"], ["a", 1]),
        (DRAFT_7 | NUMBER | {"minimum": 0, "exclusiveMinimum": True}, 0.1, 0),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"anyOf": [NUMBER, {"type": "string"}], "nullable": True}, None, True),
        ({"allOf": [{"$ref": "#/$defs/a"}], "nullable": True, "$defs": {"a": NUMBER}}, None, "1"),
        ({"anyOf": [{"not": {}}, NUMBER]}, 1, "1"),
        ({"properties": {"never": {"not": {}}}}, {"other": 1}, {"never": 1}),
        ({"minimum": -1.7976931348623157e308, "maximum": 3.4e38}, -1.5e300, 3.5e38),
        ({"type": "integer", "maximum": 9007199254740991}, 9007199254740991, 9007199254740992),
        ({"enum": [1e308, 1e23]}, 1e308, 1e307),
        ({"minimum": 1e23, "maximum": 1e23}, 1e23, 1e22),
        (NUMBER | {"multipleOf": 0.01}, 19.99, 19.991),
        ({"$ref": "#/components/a~1b", "components": {"a/b": NUMBER}}, 1, "1"),
        ({"$ref": "#it", "$defs": {"a": NUMBER | {"$anchor": "it"}}}, 1, "1"),
    ],
)
def test_schemas_in_zods_and_older_styles_are_enforced(model, schema, right, wrong):
    assert outcome(model, schema, json.dumps(right)) == "kept"
    assert outcome(model, schema, json.dumps(wrong)) == "masked"


@pytest.mark.parametrize(
    ("schema", "right", "wrong", "keyword"),
    [
        ({"uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"contains": NUMBER}, ["a", 1], ["a"], "contains"),
        ({"oneOf": [NUMBER, {"type": "integer"}]}, 1.5, 1, "oneOf"),
        ({"not": {"const": "a"}}, "b", "a", "not"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, {"a": 1}, "required"),
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "dependentRequired"),
        (string(r"^(.)\1$"), "aa", "ab", "pattern"),
        (string(r"\bcat(?<!bobcat)"), "a cat", "scat", "pattern"),
        (string("a?" * 4000 + "b"), "b", "a", "pattern"),  # too much for llguidance
        ({"multipleOf": 1001}, 2002, 2003, "multipleOf"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_enforced_is_validated(model, schema, right, wrong, keyword):
    schema = {"properties": {"v": schema}}
    assert outcome(model, schema, json.dumps({"v": right})) == "kept"
    with pytest.raises(PyriteError, match=rf'`{keyword}` at \$\["v"\]'):
        recite(model, json.dumps({"v": wrong}), schema)


def test_an_answer_that_a_stop_string_cuts_short_is_no_success(model):
    with pytest.raises(PyriteError, match="not whole JSON"):
        recite(model, "[1, 2]", {"type": "array"}, stop=[","])


def test_a_reference_to_a_file_is_not_read(model, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(PyriteError, match="cannot be enforced"):
        recite(model, "1", {"$ref": (tmp_path / "other.json").as_uri()})


def chain(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in reversed(range(length))}
    return {"$defs": {f"d{length}": NUMBER} | links, "$ref": "#/$defs/d0"}


def union(size):
    return {"oneOf": [{"const": n} for n in range(size)]}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (chain(1000), "400 levels deep"),
        (union(5000), "2,000 entries"),
        ({"properties": {str(n): {} for n in range(20_001)}}, "20,000 subschemas"),
        ({"description": "x" * (3 << 20)}, "2 MB"),
        (string("a" * 10_001), "10,000 characters"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_past_a_limit_is_refused(model, schema, reason):
    for answer, shape in ((schema, TEXT), (None, Shape(tools={"f": schema}, must_call=True))):
        with pytest.raises(PyriteError, match=reason):
            recite(model, "1", answer, shape)


def test_large_schemas_within_the_limits_work(model):
    words = [chr(0x4E00 + n % 4000) + f"/{n}" for n in range(10_000)]
    for schema, value in ((chain(190), [[]]), (union(2000), 1234), ({"enum": words}, words[-1])):
        assert outcome(model, schema, json.dumps(value)) == "kept"


LEAVES = [None, True, False, 0, 1, 3, -1, 0.5, 1e308, 10**30, -(10**400), "", "a", "#", "#/$defs/a"]
LEAVES += ["string", "integer", "object", "array", "date", "^a+$", "[", "(?=a)b", "[]", "\\", "\0"]
NAMES = [*sorted(KEYWORDS), "$ref", "$defs", "$id", "anyOf", "allOf", "oneOf", "not", "a", "a", ""]


def nonsense(rng, depth=0):
    if depth == 0 or rng.random() < 0.8 / depth:
        return {key: nonsense(rng, depth + 1) for key in rng.sample(NAMES, rng.randint(0, 3))}
    if rng.random() < 0.3:
        return [nonsense(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice(LEAVES)


def test_any_json_is_a_working_schema_or_is_refused(model):
    endings = []
    for seed in range(300):
        schema = nonsense(random.Random(seed))
        form = call_formats.QWEN_XML if seed % 2 else call_formats.HERMES
        for answer, shape in ((schema, TEXT), (None, Shape(form, {"f": schema}, True, True))):
            try:
                endings.append(babble(model, shape, seed, answer, max_tokens=300)[0])
            except PyriteError as error:
                assert "\n" not in str(error) and "NoExtension" not in str(error), schema
                endings.append("refused")
    assert {"stop", "tool_calls", "refused"} <= set(endings)
