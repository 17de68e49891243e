"""What each value of a schema may be: a graph of nodes, each with its kinds of value."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jsonschema_rs

from pyrite.worker.text.schemas import SCALAR_KEYWORDS, Conjunction, Flattener, Schema
from pyrite.worker.text.structured.document import Document
from pyrite.worker.text.structured.numerals import Number, read_number
from pyrite.worker.text.structured.patterns import compiled
from pyrite.worker.text.structured.string_formats import FORMATS
from pyrite.worker.text.structured.strings import String

MAX_STEPS = 200_000
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
STRING = {"type": "string"}


@dataclass(eq=False)
class Node:
    kinds: list["Kind"] = field(default_factory=list)  # none: no value fits


@dataclass(eq=False)
class Constants:
    values: list[Any]  # never an array or an object


@dataclass(eq=False)
class Array:
    prefix: list[Node]
    rest: Node
    fewest: int
    most: int | None
    unique: bool


@dataclass(eq=False)
class Object:
    properties: dict[str, Node]
    required: set[str]
    others: list[tuple[String, Node]]  # for keys that are not in `properties`
    fewest: int = 0
    most: int | None = None
    listed: bool = False  # the schema lists properties and says nothing about others
    again: str | None = None  # a listed key that may come more than once


Kind = Constants | Number | String | Array | Object


class Graph:
    """A `lax` graph leaves out patterns and multiples, which can be too much for llguidance."""

    def __init__(self, document: Document, lax: bool) -> None:
        self._flattener = Flattener(document.target, MAX_STEPS)
        self._lax = lax
        self._nodes: dict[frozenset[int], Node] = {}
        self._kinds: dict[frozenset[int], list[Kind]] = {}
        self._waiting: list[tuple[Node, list[Any]]] = []
        self.root = self._node([document.root])
        # This list grows as we go. It also keeps made-up schemas alive, so their ids stay unique.
        for node, schemas in self._waiting:
            for conjunction in self._flattener.alternatives(schemas):
                if conjunction.key not in self._kinds:
                    self._kinds[conjunction.key] = self._read(conjunction)
                node.kinds += self._kinds[conjunction.key]
        self._prune()

    def _node(self, schemas: list[Any]) -> Node:
        schemas = [schema for schema in schemas if schema is not True and schema != {}]
        if (key := frozenset(map(id, schemas))) not in self._nodes:
            self._nodes[key] = Node()
            self._waiting.append((self._nodes[key], schemas))
        return self._nodes[key]

    def _read(self, keywords: Conjunction) -> list[Kind]:
        self._flattener.spend(2 * len(keywords.schemas))
        types = set(TYPES)
        for named in keywords.types():
            known = {name for name in TYPES if name in named}
            types &= (known | {"integer"} if "number" in known else known) or types
        if enums := keywords.enums():
            return self._enum(keywords, enums, types)
        kinds: list[Kind] = []
        if words := [None] * ("null" in types) + [True, False] * ("boolean" in types):
            kinds.append(Constants(words))
        if "integer" in types:
            kinds.append(read_number(keywords, "number" not in types, self._lax))
        if "string" in types:
            named = [FORMATS[name] for name in keywords.each("format", str) if name in FORMATS]
            patterns = self._patterns(keywords.each("pattern", str) + named)
            kinds.append(String(patterns, *keywords.limits("Length")))
        if "array" in types:
            kinds.append(self._array(keywords))
        if "object" in types:
            kinds.append(self._object(keywords))
        return kinds

    def _enum(self, keywords: Conjunction, enums: list[list[Any]], types: set[str]) -> list[Kind]:
        values = enums[0]
        self._flattener.spend(len(values))
        checks = [{key: s[key] for key in SCALAR_KEYWORDS & s.keys()} for s in keywords.schemas]
        with suppress(ValueError):  # a tool's schema may be invalid
            schema = {"allOf": checks + [{"enum": other} for other in enums[1:]]}
            values = list(filter(jsonschema_rs.Draft202012Validator(schema).is_valid, values))
        kinds: list[Kind] = [Constants([v for v in values if not isinstance(v, list | dict)])]
        for value in values:
            if isinstance(value, list) and "array" in types:
                items = [self._node([{"const": item}]) for item in value]
                kinds.append(Array(items, Node(), len(items), len(items), False))
            elif isinstance(value, dict) and "object" in types:
                members = {key: self._node([{"const": item}]) for key, item in value.items()}
                kinds.append(Object(members, set(value), []))
        return kinds

    def _patterns(self, patterns: list[str]) -> tuple[str, ...]:
        return () if self._lax else tuple(filter(compiled, patterns))

    def _array(self, keywords: Conjunction) -> Array:
        def item(schema: Schema, index: int) -> Any:
            prefix = schema.get("prefixItems")
            listed = isinstance(prefix, list) and index < len(prefix)
            return schema["prefixItems"][index] if listed else schema.get("items", True)

        length = max(map(len, keywords.each("prefixItems", list)), default=0)
        nodes = [
            self._node([item(s, index) for s in keywords.schemas]) for index in range(length + 1)
        ]
        fewest, most = keywords.limits("Items")
        return Array(nodes[:-1], nodes[-1], fewest, most, any(keywords.each("uniqueItems", bool)))

    def _object(self, keywords: Conjunction) -> Object:
        listed = keywords.each("properties", dict)
        required = [key for keys in keywords.each("required", list) for key in keys]
        required = [key for key in required if isinstance(key, str)]
        keys = [key for each in listed for key in each] + required
        names = keywords.each("propertyNames", dict, bool)
        free: list[String] = []
        for each in self._flattener.alternatives([*names, STRING]) if names else []:
            for kind in self._read(each):
                keys += kind.values if isinstance(kind, Constants) else []
                free += [kind] if isinstance(kind, String) else []
        patterned = [
            item for each in keywords.each("patternProperties", dict) for item in each.items()
        ]
        self._flattener.spend(len(keys) * (len(keywords.schemas) + len(patterned)) // 2)
        nodes = {key: self._node(_for_key(keywords, key)) for key in keys if isinstance(key, str)}
        additional = keywords.each("additionalProperties", dict, bool)
        unlike = self._patterns([pattern for pattern, _ in patterned])
        others = []
        for name in free if names else [String()]:
            others.append((replace(name, unlike=unlike), self._node(additional)))
            for pattern, schema in patterned:
                patterns = name.patterns + self._patterns([pattern])
                others.append((replace(name, patterns=patterns), self._node([schema])))
        fewest, most = keywords.limits("Properties")
        silent = bool(listed) and fewest <= len(nodes) and not (names or patterned or additional)
        return Object(nodes, set(required), others, fewest, most, silent)

    def _prune(self) -> None:
        """Remove the kinds of which no value can be written in full, since they are dead ends."""
        nodes = list(reversed(self._nodes.values()))  # children mostly come after their parents
        possible: set[Node] = set()
        while nodes:
            before = len(possible)
            for node in nodes:
                if any(_possible(kind, possible) for kind in node.kinds):
                    possible.add(node)
            nodes = [node for node in nodes if node not in possible and len(possible) > before]
        for node in self._nodes.values():
            node.kinds = [kind for kind in dict.fromkeys(node.kinds) if _possible(kind, possible)]


def _for_key(keywords: Conjunction, key: str) -> list[Any]:
    found = []
    for schema in keywords.schemas:
        one = Conjunction([schema])
        own = [listed[key] for listed in one.each("properties", dict) if key in listed]
        for patterned in one.each("patternProperties", dict):
            own += [v for p, v in patterned.items() if (test := compiled(p)) and test.is_valid(key)]
        found += own or one.each("additionalProperties", dict, bool)
    return found


def _possible(kind: Kind, nodes: set[Node]) -> bool:
    """Whether a value of this kind can be made from values of `nodes`."""
    match kind:
        case Constants(values):
            return bool(values)
        case Number():
            return kind.low <= kind.high
        case String():
            return kind.longest is None or kind.shortest <= kind.longest
        case Array(prefix, rest, fewest, most):
            return nodes.issuperset([*prefix, rest][:fewest]) and (most is None or fewest <= most)
        case Object(properties, required, others, fewest, most):
            keys = {key for key, node in properties.items() if node in nodes}
            enough = len(keys) >= fewest or any(node in nodes for _, node in others)
            room = most is None or max(fewest, len(required)) <= most
            return required <= keys and enough and room
