"""Argument types, for the formats that write a string without quotes."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pyrite.worker.text.parsing.call_formats import to_json
from pyrite.worker.text.schemas import Conjunction, Flattener, Schema, Unenforceable, follow

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Schemas that are written by hand often have Python's names for the types.
ALIASES = {kind.__name__: name for kind, name in TYPE_NAMES.items()}
# Qwen's templates print values as Python does, and so its models do too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# The worker reads a schema for each argument, so it reads only the start of a huge one.
MAX_STEPS = 4096
MAX_REFERENCE_CHARACTERS = 1024
MAX_PYTHON_CHARACTERS = 16_384  # Python's parser takes up to 500 bytes for each


def _alternatives(schemas: list[Any], root: Schema) -> Iterator[Conjunction]:
    """The ways to satisfy any one of `schemas`."""

    def target(schema: Schema) -> Any:
        reference = schema.get("$ref")
        usable = isinstance(reference, str) and len(reference) <= MAX_REFERENCE_CHARACTERS
        return follow(root, schema["$ref"]) if usable else None

    with suppress(Unenforceable):
        yield from Flattener(target, MAX_STEPS).alternatives([tuple(schemas)])


def _parameters(root: Schema) -> list[Schema]:
    """Each `properties` that names a tool's parameters. A union has several."""
    ways = _alternatives([root], root)
    return [listed for way in ways for listed in way.each("properties", dict) if listed]


def takes(root: Schema, key: str) -> bool:
    """Whether a tool has this parameter. One that names none may have any."""
    parameters = _parameters(root)
    return not parameters or any(key in listed for listed in parameters)


def _type_names(key: str, root: Schema) -> Iterator[Any]:
    """The types that a parameter may have, as its schema spells them."""
    schemas = [listed[key] for listed in _parameters(root) if key in listed]
    for way in _alternatives(schemas or [root.get("additionalProperties")], root):
        if enums := way.enums():
            yield from (TYPE_NAMES.get(type(value)) for value in enums[0])
        else:
            yield from (name for names in way.types() for name in names)
        if any(way.each("nullable", bool)):
            yield "null"


def read_value(text: str, key: str, root: Schema, is_string: bool | None = None) -> Any:
    """An argument's value: `text` itself, unless it spells another type that the tool takes.

    Some formats say whether it is a string. That decides where the schema allows both.
    """
    names = islice(_type_names(key, root), MAX_STEPS)
    types = {ALIASES.get(name, name[:16].lower()) for name in names if isinstance(name, str)}
    types |= {"integer"} if "number" in types else set()
    if is_string and (not types or "string" in types):
        return text
    value = json_or_text(PYTHON_WORDS.get(text.strip(), text))
    if isinstance(value, str) and types & {"array", "object"}:
        # The model may have written it as Python, put it in quotes, or escaped its quotes.
        spellings = [text] if "string" in types else [value, json_or_text(f'"{text}"')]
        value = next((each for each in map(_container, spellings) if each is not None), value)
    if isinstance(value, str):
        return value if is_string is False else text
    return value if "string" not in types or TYPE_NAMES[type(value)] in types else text


def _container(text: str) -> Any:
    """The array or object that `text` spells in JSON or in Python, or None."""
    value = json_or_text(text)
    if isinstance(value, str) and len(text) <= MAX_PYTHON_CHARACTERS:
        try:
            with warnings.catch_warnings(action="ignore"):  # they would put the text in the log
                value = json_or_text(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
            return None
    return value if isinstance(value, list | dict) else None


def json_or_text(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)  # models put real line breaks in strings
        to_json(value).encode()  # infinity and half of a surrogate pair cannot be sent
    except (ValueError, RecursionError):
        return text
    return value
