"""The tool's schema gives a type to each value that is written without quotes."""

import pytest

from support.answers import parse

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
OBJECT, ARRAY = {"type": "object"}, {"type": "array"}
DEFINITIONS = {"a/b c": STRING, "list": [INTEGER, STRING], "loop": {"$ref": "#/$defs/loop"}}


def read(written, schema):
    text = f"<function=f>\n<parameter=v>\n{written}\n</parameter>\n</function>"
    [(_, arguments)] = parse(text, "QWEN_XML", {"f": schema}, cuts=[10**6])[2]
    return arguments["v"]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *((STRING, text, text) for text in ("12", '"a"', "null", "True", '{"a": 1}', " a ")),
        (INTEGER, " -14 ", -14),
        (INTEGER, "1" * 30, int("1" * 30)),
        (INTEGER, "many", "many"),
        *(({"type": "number"}, text, text) for text in ("1e999", "NaN", "9" * 5000)),
        ({"type": "float"}, "3.14", 3.14),
        ({"type": "str"}, "3.14", "3.14"),
        ({"type": "STRING", "nullable": True}, "1", "1"),
        ({"type": "STRING", "nullable": True}, "null", None),
        ({"type": "boolean"}, "False", False),
        ({"type": ["null", "string"]}, "42", "42"),
        ({"type": ["null", "string"]}, "null", None),
        ({"anyOf": [INTEGER, NULL]}, "None", None),
        ({"anyOf": [STRING, {"type": "number"}]}, "42", 42),
        ({"anyOf": [STRING, INTEGER]}, "2 dollars", "2 dollars"),
        ({"oneOf": [STRING, OBJECT]}, '{"a": 1}', {"a": 1}),
        ({"oneOf": [STRING, OBJECT]}, '{"a":', '{"a":'),
        ({"oneOf": [STRING, OBJECT]}, '"{}"', '"{}"'),
        (STRING | {"anyOf": [{"format": "date"}, {"maxLength": 4}]}, "2024", "2024"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"allOf": [{"$ref": "#/$defs/a~1b%20c"}]}, "1", "1"),
        ({"$ref": "#/$defs/list/1"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"$ref": "#/$defs/absent/7"}, "1", 1),
        (True, "1.5", 1.5),
        (ARRAY, '["a",\n true]', ["a", True]),
        (ARRAY, '["a\nb"]', ["a\nb"]),
        (ARRAY, "['a', True, None, '\\d']", ["a", True, None, "\\d"]),
        (ARRAY, r"[{\"path\": \"C:\\\\a\"}]", [{"path": "C:\\a"}]),
        (ARRAY, "[" * 5000, "[" * 5000),
        (ARRAY, "[1e999]", "[1e999]"),
        (OBJECT, "\"{'a': 1}\"", {"a": 1}),
        (OBJECT, "{1, 2}", "{1, 2}"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_type_of_a_value(schema, written, value):
    found = read(written, {"properties": {"v": schema}, "$defs": DEFINITIONS})
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "root",
    [
        {"$ref": "#/$defs/node", "$defs": {"node": {"properties": {"v": STRING}}}},
        {"anyOf": [{"properties": {"w": INTEGER}}, {"properties": {"v": STRING}}]},
        {"allOf": [{"properties": {"w": INTEGER}}, {"properties": {"v": STRING}}]},
        {"properties": {"w": INTEGER}, "allOf": [{"properties": {"v": STRING}}]},
        {"additionalProperties": STRING},
    ],
)
def test_parameters_that_are_not_named_at_the_root(root):
    assert read("1", root) == "1"


def test_a_schema_of_astronomical_size_is_not_expanded():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 10} for n in range(50)}
    definitions = levels | {"50": {"enum": [str(n) for n in range(100_000)]}}
    assert read("1", {"properties": {"v": {"$ref": "#/$defs/0"}}, "$defs": definitions}) == "1"
