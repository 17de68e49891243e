"""Argument types, for the formats that write a string without quotes."""

import ast
import json
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from pyrite.worker.text.parsing.call_formats import to_json

Schema = dict[str, Any]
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
MAX_BRANCHES = 1024
MAX_REFERENCE_CHARACTERS = 1024
MAX_PYTHON_CHARACTERS = 16_384  # Python's parser takes up to 500 bytes for each


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` at most."""
    return list(_branches(schema, root))


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    waiting = [schema]
    followed: set[int] = set()  # references can form a cycle, or repeat one large schema
    for step in range(MAX_BRANCHES):
        if step == len(waiting):
            return
        schema = waiting[step] if isinstance(waiting[step], dict) else {}
        kind = schema.get("type")
        options = schema.get("anyOf") or schema.get("oneOf")
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if "$ref" in schema:
            target = _follow(schema["$ref"], root)
            waiting += [] if id(target) in followed else [target]
            followed.add(id(target))
        elif isinstance(options, list):
            inherited = {} if kind is None else {"type": kind}
            waiting += [
                inherited | option if isinstance(option, dict) else inherited
                for option in options[: max(0, MAX_BRANCHES - len(waiting))]
            ]
        elif isinstance(values, list):
            yield from ({"type": TYPE_NAMES.get(type(value)), "const": value} for value in values)
        elif isinstance(kind, list):
            waiting += [schema | {"type": name} for name in kind[: len(TYPE_NAMES)]]
        elif kind is None and isinstance(schema.get("allOf"), list) and schema["allOf"]:
            waiting.append(schema["allOf"][0])  # Pydantic 1 wraps a reference in this
        else:
            yield schema


def _follow(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or len(reference) > MAX_REFERENCE_CHARACTERS:
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def _objects(root: Schema) -> list[Schema]:
    """The schemas that name a tool's parameters. A union or a recursive model has them inside."""
    inner = {"anyOf": root["allOf"]} if "allOf" in root else root
    inside = (each for each in islice(_branches(inner, root), MAX_BRANCHES) if each is not root)
    return [each for each in (root, *inside) if properties(each)]


def takes(root: Schema, key: str) -> bool:
    """Whether a tool has this parameter. One that names none may have any."""
    objects = _objects(root)
    return not objects or any(key in properties(each) for each in objects)


def _types(key: str, root: Schema) -> set[str]:
    """The types that a parameter may have, or none if its schema does not say."""
    schemas = [properties(each)[key] for each in _objects(root) if key in properties(each)]
    union = {"anyOf": schemas or [root.get("additionalProperties")]}
    types = set()
    for branch in islice(_branches(union, root), MAX_BRANCHES):
        if isinstance(name := branch.get("type"), str):
            types.add(ALIASES.get(name, name[:16].lower()))
        if branch.get("nullable") is True:
            types.add("null")
    return types | {"integer"} if "number" in types else types


def read_value(text: str, key: str, root: Schema, is_string: bool | None = None) -> Any:
    """An argument's value: `text` itself, unless it spells another type that the tool takes.

    Some formats say whether it is a string. That decides where the schema allows both.
    """
    types = _types(key, root)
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
