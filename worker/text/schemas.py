"""Resolving `$ref`, `allOf`, `anyOf` and `oneOf`, so that only plain keywords are left to read.

Both the parser of calls and the grammars read schemas this way. A tool's schema need not be
valid, so every reader here skips a keyword of the wrong type.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from pyrite.shared.errors import PyriteError

Schema = dict[str, Any]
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


class Unenforceable(PyriteError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            "The JSON schema or a tool's parameters cannot be enforced: "
            f"{' '.join(reason.split()).rstrip('.'):.300}. Correct or simplify the schema."
        )


def follow(found: Any, pointer: str) -> Any:
    """What a JSON pointer such as "/$defs/a" leads to, or None."""
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and int(step[:20]) < len(found):
            found = found[int(step[:20])]
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
    return found


class Conjunction:
    """Schemas whose plain keywords all apply to one value."""

    def __init__(self, schemas: list[Schema]) -> None:
        self.schemas = [schema for schema in schemas if not KEYWORDS.isdisjoint(schema)]
        self.key = frozenset(map(id, self.schemas))

    def each(self, keyword: str, *types: type) -> list[Any]:
        return [s[keyword] for s in self.schemas if type(s.get(keyword)) in types]

    def enums(self) -> list[list[Any]]:
        return [[s["const"]] for s in self.schemas if "const" in s] + self.each("enum", list)

    def types(self) -> list[list[Any]]:
        return [[named] for named in self.each("type", str)] + self.each("type", list)

    def limits(self, counted: str) -> tuple[int, int | None]:
        """The tightest of `minItems` and `maxItems`, for example."""
        fewest = max([0, *self.each(f"min{counted}", int, float)])
        most = min([MAX_COUNT, *self.each(f"max{counted}", int, float)])
        return int(min(fewest, MAX_COUNT)), int(most) if most < MAX_COUNT else None


class Flattener:
    """`target` gives what a schema's `$ref` points to. Unions multiply, so steps are limited."""

    def __init__(self, target: Callable[[Schema], Any], limit: int) -> None:
        self._target, self._limit = target, limit
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._limit:
            raise Unenforceable(f"expanding its unions and enums takes over {self._limit:,} steps")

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
                    taken[id(schema)] = schema
                    waiting += self._parts(schema)
            else:
                yield Conjunction(list(taken.values()))

    def _parts(self, schema: Schema) -> list[Any]:
        parts = [self._target(schema)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(listed := schema.get(keyword), list) and listed:
                parts += listed if keyword == "allOf" else [tuple(listed)]
        self.spend(1 + len(parts) // 16)
        return parts
