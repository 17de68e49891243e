"""Resolving `$ref`, `allOf`, `anyOf` and `oneOf`, so that only plain keywords are left to read.

A tool's schema need not be valid, so every reader here skips a keyword of the wrong type.
"""

from collections.abc import Iterator
from typing import Any

from pyrite.worker.text.parsing.argument_types import Schema
from pyrite.worker.text.structured.document import Document
from pyrite.worker.text.structured.rules import Unenforceable

MAX_STEPS = 200_000  # unions inside `allOf` multiply
SCALAR_KEYWORDS = {
    *("type", "pattern", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
KEYWORDS = {
    *SCALAR_KEYWORDS,
    *("const", "enum", "format", "items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties"),
}
MAX_COUNT = 1 << 20  # no answer is long enough to reach a greater limit


class Conjunction:
    """Schemas whose plain keywords all apply to one value."""

    def __init__(self, schemas: list[Schema]) -> None:
        self.schemas = [schema for schema in schemas if not KEYWORDS.isdisjoint(schema)]
        self.key = frozenset(map(id, self.schemas))

    def each(self, keyword: str, *types: type) -> list[Any]:
        return [s[keyword] for s in self.schemas if type(s.get(keyword)) in types]

    def limits(self, counted: str) -> tuple[int, int | None]:
        """The tightest of `minItems` and `maxItems`, for example."""
        fewest = max([0, *self.each(f"min{counted}", int, float)])
        most = min([MAX_COUNT, *self.each(f"max{counted}", int, float)])
        return int(min(fewest, MAX_COUNT)), int(most) if most < MAX_COUNT else None


class Flattener:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise Unenforceable(f"expanding its unions and enums takes over {MAX_STEPS:,} steps")

    def alternatives(self, schemas: list[Any]) -> Iterator[Conjunction]:
        """The ways to satisfy all of `schemas`. `oneOf` is read as `anyOf`."""
        # What is waiting is a schema, or a tuple of schemas of which one must hold.
        paths: list[tuple[dict[int, Schema], list[Any]]] = [({}, list(schemas))]
        while paths:
            taken, waiting = paths.pop()
            self.spend(1 + (len(taken) + len(waiting)) // 16)
            while waiting:
                schema = waiting.pop()
                if isinstance(schema, tuple):
                    self.spend(len(schema) * (len(taken) + len(waiting)) // 16)
                    paths += [(dict(taken), [*waiting, option]) for option in reversed(schema)]
                    break
                if schema is False or (
                    isinstance(schema, dict) and schema.get("not") in ({}, True)
                ):
                    break
                if isinstance(schema, dict) and id(schema) not in taken:
                    self.spend(1)
                    taken[id(schema)] = schema
                    waiting += self._parts(schema)
            else:
                yield Conjunction(list(taken.values()))

    def _parts(self, schema: Schema) -> list[Any]:
        parts = [self._document.target(schema)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(listed := schema.get(keyword), list) and listed:
                parts += listed if keyword == "allOf" else [tuple(listed)]
        return parts
