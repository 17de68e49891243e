"""Grammar rules for the values of a schema's graph, written as JSON or as Python prints them."""

import json
from functools import cache
from itertools import takewhile

from pyrite.worker.text.structured import numerals
from pyrite.worker.text.structured.kinds import Array, Constants, Kind, Node, Object
from pyrite.worker.text.structured.numerals import Number
from pyrite.worker.text.structured.rules import SHORT_ENUM, Members, Rules, quoted, repeated
from pyrite.worker.text.structured.strings import Quoting, String, Strings

MAX_UNIQUE = 50  # about as many members as `any_order` can tell apart


class Values:
    def __init__(self, rules: Rules, name: str, *quotings: Quoting) -> None:
        self._rules = rules
        self._name = name
        self._python = quotings[0].python
        self._strings = [Strings(rules, quoting) for quoting in quotings]
        self._space = rules.space
        self._comma, self._colon = self._mark(","), self._mark(":")
        self._containers: dict[Array | Object, str] = {}
        self._waiting: list[Array | Object] = []
        self._scalar = cache(self._spell)  # many properties can share one long enum

    def value(self, node: Node) -> str:
        """The rule for a node that has at least one kind."""
        name = self._refer(node)
        # Recursion would not do here, since schemas can be deep and can refer to themselves.
        while self._waiting:
            kind = self._waiting.pop()
            body = self._array(kind) if isinstance(kind, Array) else self._object(kind)
            self._rules.define(self._containers[kind], body)
        return name

    def scalars(self, kinds: list[Kind]) -> list[str]:
        """Terminals for those of the kinds that are not arrays or objects."""
        scalars = [kind for kind in kinds if not isinstance(kind, Array | Object)]
        constants = [kind for kind in scalars if isinstance(kind, Constants)]
        if len(constants) > SHORT_ENUM:  # an enum whose values each have a description
            merged = Constants([value for kind in constants for value in kind.values])
            scalars = [merged, *(kind for kind in scalars if not isinstance(kind, Constants))]
        return list(map(self._scalar, scalars))

    def _refer(self, node: Node) -> str:
        scalars = self.scalars(node.kinds)
        options = [self._rules.terminal(*scalars)] if scalars else []
        for kind in node.kinds:
            if isinstance(kind, Array | Object):
                if kind not in self._containers:
                    self._containers[kind] = f"{self._name}{len(self._containers)}"
                    self._waiting.append(kind)
                options.append(self._containers[kind])
        return options[0] if len(options) == 1 else self._rules.rule(*options)

    def _spell(self, kind: Constants | Number | String) -> str:
        if isinstance(kind, Number):
            return numerals.numbers(self._rules, kind)
        if isinstance(kind, String):
            return self._rules.terminal(*(strings.matching(kind) for strings in self._strings))
        words = [value for value in kind.values if value is None or isinstance(value, bool)]
        options = [quoted(repr(word) if self._python else json.dumps(word)) for word in words]
        numbers = [value for value in kind.values if type(value) in (int, float)]
        options += numerals.constants(self._rules, numbers)
        if texts := [value for value in kind.values if isinstance(value, str)]:
            options += [strings.constants(texts) for strings in self._strings]
        return self._rules.terminal(*options)

    def _array(self, array: Array) -> str:
        opening, end = self._brackets("[]")
        if choices := self._choices(array):
            members = Members([], choices, [], array.fewest, array.most)
            return f"{opening} {self._rules.any_order(members, self._comma, end)}"
        nodes = list(takewhile(lambda node: node.kinds, [*array.prefix, array.rest]))[: array.most]
        items = [f"{self._comma if at else ''} {self._refer(n)}" for at, n in enumerate(nodes)]
        tail = ""
        if len(nodes) > len(array.prefix):
            most = None if array.most is None else array.most - len(nodes)
            more = f"{self._comma} {self._refer(array.rest)}"
            tail = repeated(more, max(array.fewest - len(nodes), 0), most)
        for item in reversed(items[array.fewest :]):
            tail = self._rules.rule(f"{item} {tail}") + "?"
        return " ".join([opening, *items[: array.fewest], tail, end])

    def _choices(self, array: Array) -> list[str]:
        """The possible items of a set that is drawn from a short enum."""
        enums = [kind for kind in array.rest.kinds if isinstance(kind, Constants)]
        if not array.unique or array.prefix or enums != array.rest.kinds:
            return []
        values = [value for enum in enums for value in enum.values]
        if len(values) > MAX_UNIQUE:
            return []
        choices = list(dict.fromkeys(self._spell(Constants([value])) for value in values))
        return choices if len(choices) >= array.fewest else []

    def _object(self, kind: Object) -> str:
        members = Members(fewest=kind.fewest, most=kind.most)
        for key, node in kind.properties.items():
            if node.kinds:
                member = f"{self._spell(Constants([key]))} {self._colon} {self._refer(node)}"
                (members.required if key in kind.required else members.optional).append(member)
                members.repeatable += [member] if key == kind.again else []
        for name, node in kind.others:
            if node.kinds:
                keys = (each.matching(name, list(kind.properties)) for each in self._strings)
                member = f"{self._rules.terminal(*keys)} {self._colon} {self._refer(node)}"
                members.repeatable.append(member)
        opening, end = self._brackets("{}")
        return f"{opening} {self._rules.any_order(members, self._comma, end)}"

    def _mark(self, mark: str) -> str:
        before = "" if self._rules.leeway.tidy else f"{self._space}?"
        return self._rules.terminal(f'{before} "{mark}" {self._space}?')

    def _brackets(self, pair: str) -> tuple[str, str]:
        terminal = self._rules.terminal
        return terminal(f'"{pair[0]}" {self._space}?'), terminal(f'{self._space}? "{pair[1]}"')
