"""A client's JSON schema: brought up to draft 2020-12, held to limits, and used to validate."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import jsonschema_rs
import msgspec

from pyrite.shared.errors import PyriteError
from pyrite.worker.text.schemas import Schema, Unenforceable, follow
from pyrite.worker.text.structured.patterns import standard
from pyrite.worker.text.structured.string_formats import FORMATS

MAX_BYTES = 2 << 20
MAX_SCHEMAS = 20_000
MAX_DEPTH = 400  # llguidance and the validator recurse, and overflow the stack on deep schemas
MAX_BRANCHES = 2_000
MAX_PATTERN = 10_000

# The keywords that hold a schema or a list of them, and those that hold one for each name.
HOLDERS = re.compile(
    "(all|any|one)Of|not|if|then|else|items|prefixItems|contains|propertyNames"
    "|(additional|unevaluated)(Items|Properties)"
)
NAMERS = re.compile(r"properties|patternProperties|\$defs|definitions|dependen(cies|tSchemas)")


class Document:
    def __init__(self, schema: Schema) -> None:
        try:
            encoded = msgspec.json.encode(schema)
            if len(encoded) > MAX_BYTES:
                raise Unenforceable(f"it is larger than {MAX_BYTES >> 20} MB")
            self.root: Schema = msgspec.json.decode(encoded)  # a copy that we may change
        except (ValueError, RecursionError) as error:
            raise Unenforceable(f"it cannot be read ({error})") from error
        self._resources: dict[int, Schema] = {}  # for each schema, where its "#" points
        self._anchors: dict[str, Schema] = {}
        self._heights: dict[int, int] = {}
        self._prepare(self.root, self.root, 0)
        self._measure(self.root, 0)

    def target(self, schema: Schema) -> Any:
        """What the schema's `$ref` points to, or None if that is not in this document."""
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._anchors.get(f"#{fragment}")
        resource = self._anchors.get(address) if address else self._resources.get(id(schema))
        return follow(resource, fragment)

    def _prepare(self, schema: Schema, resource: Schema, depth: int) -> None:
        if id(schema) in self._resources:
            return
        _check_depth(depth)
        if len(self._resources) >= MAX_SCHEMAS:
            raise Unenforceable(f"it has more than {MAX_SCHEMAS:,} subschemas")
        _upgrade(schema)
        if isinstance(schema.get("$id"), str):
            resource = self._anchors[schema["$id"].rstrip("#")] = schema
        if "$anchor" in schema:
            self._anchors[f"#{schema['$anchor']}"] = schema
        self._resources[id(schema)] = resource
        for child in _children(schema):
            self._prepare(child, resource, depth + 1)

    def _measure(self, schema: Schema, depth: int) -> int:
        """How many levels lie below, with references followed. A cycle counts once."""
        if id(schema) not in self._heights:
            _check_depth(depth)
            self._heights[id(schema)] = height = 0
            children = list(_children(schema))
            if isinstance(target := self.target(schema), dict):
                # It may lie under a keyword that is not JSON Schema's, such as "components".
                self._prepare(target, self._resources[id(schema)], depth)
                children.append(target)
            for child in children:
                height = max(height, self._measure(child, depth + 1) + 1)
            _check_depth(height)
            self._heights[id(schema)] = height
        return self._heights[id(schema)]


class Validator:
    def __init__(self, document: Document) -> None:
        try:
            # Without `offline`, a `$ref` could make it read a file or call a server.
            self._validator = jsonschema_rs.Draft202012Validator(
                _exactly(msgspec.json.encode(document.root)),
                offline=True,
                validate_formats=True,
                formats={name: partial(_fits, pattern) for name, pattern in FORMATS.items()},
            )
        except jsonschema_rs.ValidationError as error:
            place = f"at {_path(error.instance_path)}, " if error.instance_path else ""
            raise Unenforceable(place + error.message) from error
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise Unenforceable(str(error)) from error

    def check(self, answer: str) -> None:
        try:
            self._validator.validate(_exactly(answer))
        except jsonschema_rs.ValidationError as error:
            # The library's own message quotes the answer, which must stay out of logs.
            keyword = error.schema_path[-1] if error.schema_path else "false"
            raise PyriteError(
                f"The answer breaks the JSON schema's `{keyword}` at {_path(error.instance_path)}, "
                "which can only be checked afterwards. State that rule in the prompt, or try again."
            ) from None
        except (ValueError, RecursionError):
            raise PyriteError(
                "The answer is not whole JSON, or is nested too deeply to check against the "
                "schema. Remove any stop string that JSON can contain, such as a line break."
            ) from None


def _exactly(text: str | bytes) -> Any:
    """JSON with its numbers as they are written, since rounding can make a right one wrong."""
    return json.loads(text, parse_float=Decimal)


def _fits(pattern: str, text: str) -> bool:
    return re.fullmatch(pattern, text, re.ASCII) is not None


def _path(steps: list[str | int]) -> str:
    return "$" + "".join(f"[{json.dumps(step):.80}]" for step in steps[:20])


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Unenforceable(f"it is more than {MAX_DEPTH} levels deep, counting each $ref")


def _children(schema: Schema) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if NAMERS.fullmatch(keyword) and isinstance(value, dict):
            value = list(value.values())
        elif not HOLDERS.fullmatch(keyword):
            continue
        elif isinstance(value, list) and len(value) > MAX_BRANCHES:
            raise Unenforceable(f"its {keyword} has more than {MAX_BRANCHES:,} entries")
        listed = value if isinstance(value, list) else [value]
        yield from (child for child in listed if isinstance(child, dict))


def _upgrade(schema: Schema) -> None:
    """Respell what older drafts and OpenAPI write differently. Generators mix them freely."""
    schema.pop("$schema", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.pop("additionalItems", True)
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/items(?=/[0-9]+(/|$))", "/prefixItems", schema["$ref"])
    if str(schema.get("$id")).startswith("#") and re.fullmatch(r"#\w+", name := schema.pop("$id")):
        schema["$anchor"] = name[1:]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("nullable") is True:
        _allow_null(schema)
    if isinstance(patterned := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {_pattern(key): value for key, value in patterned.items()}
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _pattern(schema["pattern"])
        # Zod gives the exact pattern with the nearest format's name, and the two can disagree.
        if schema["pattern"].startswith("^") and schema["pattern"].endswith("$"):
            schema.pop("format", None)


def _allow_null(schema: Schema) -> None:
    """OpenAPI's `nullable`, which Zod also puts beside an enum, a union or a wrapped `$ref`."""
    if isinstance(schema.get("type"), str):
        schema["type"] = sorted({schema["type"], "null"})
    match schema.get("allOf"):
        case [{"$ref": _}] if "anyOf" not in schema:
            schema["anyOf"] = schema.pop("allOf")
    for keyword, null in (("enum", None), ("anyOf", {"type": "null"})):
        if isinstance(schema.get(keyword), list):
            schema[keyword].append(null)


def _pattern(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN:
        raise Unenforceable(f"a pattern is longer than {MAX_PATTERN:,} characters")
    return standard(pattern)
