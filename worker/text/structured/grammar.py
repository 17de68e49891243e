"""A Lark grammar for a whole answer: any reasoning, and then JSON or tool calls."""

import json
import re
from dataclasses import replace

from pyrite.worker.text.parsing.call_formats import HARMONY, OBJECT
from pyrite.worker.text.parsing.calls import FIELD
from pyrite.worker.text.parsing.parser import Shape
from pyrite.worker.text.schemas import Unenforceable
from pyrite.worker.text.structured.document import Document
from pyrite.worker.text.structured.kinds import Array, Constants, Graph, Kind, Node, Object
from pyrite.worker.text.structured.rules import Leeway, Members, Rules, either, quoted
from pyrite.worker.text.structured.strings import Quoting, String
from pyrite.worker.text.structured.values import Values

# The places in a call's format where the model may put whitespace, or leave it out.
GAPS = re.compile(r"\s*\n\s*|(?<=[>\],]) ?|(?<=\[)$")
ANY_TEXT = "/(?s:.*)/"


class Grammar:
    def __init__(
        self, shape: Shape, answer: Document | None, controls: dict[str, int], leeway: Leeway
    ) -> None:
        self._shape = shape
        self._controls = controls
        self._leeway = leeway
        self._any_control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._rules = rules = Rules(leeway)
        self._space = rules.space
        self._gap = f"{self._space}?"
        self._json = Values(rules, "json", Quoting(line_breaks=True))
        self._python = Values(rules, "python", Quoting("'", True), Quoting('"', True))
        self._channels = shape.form is HARMONY and shape.started is None
        answers = [self._calls()] if shape.tools else []
        answers += [self._answer(answer)] if answer else []
        self.text = rules.text(f"{self._reasoning()} {either(answers)}")
        self.limits_early = rules.limits_early

    def _reasoning(self) -> str:
        shape = self._shape
        if self._channels:
            opening = self._literal("<|channel|>analysis<|message|>")
            return f"({opening} {self._text_until('<|end|><|start|>assistant')})?"
        if shape.think is None:
            return self._gap
        rest = f"{self._text_until(shape.think[1])} {self._gap}"
        if shape.thinking:
            return rest
        return f"{self._gap} ({self._literal(shape.think[0])} {rest})?"

    def _answer(self, document: Document) -> str:
        root = Graph(document, self._leeway.lax).root
        if not root.kinds:
            raise Unenforceable("no value fits it")
        value = Values(self._rules, "answer", Quoting()).value(root)
        if self._channels:
            header = f"{self._literal('<|channel|>final')} {self._content_type()}"
            value = f"{header} {self._gap} {value}"
        return f"{value} {self._gap}"

    def _content_type(self) -> str:
        """The end of a header of gpt-oss, which may say that the message is JSON."""
        named = either(map(self._literal, ("json", "JSON")))
        mark = self._literal("<|constrain|>")
        return f'((" " | " "? {mark} " "?) {named})? {self._literal("<|message|>")}'

    def _calls(self) -> str:
        shape, form = self._shape, self._shape.form
        tools = {name: self._arguments(Document(schema)) for name, schema in shape.tools.items()}
        options = [self._call(name, kind) for name, kinds in tools.items() for kind in kinds]
        if not options:
            raise Unenforceable("no arguments fit any tool that may be called")
        call = self._rules.rule(*options)
        if form is HARMONY:
            return call
        if not shape.only_one and (form.separator is not None or form.closing):
            call = f"{call} ({self._gap} {self._frame(form.separator or '')} {call})*"
        closing = f"{self._gap} {self._frame(form.closing.lstrip())}" if form.closing else ""
        openings = either(map(self._frame, filter(None, (form.opening, *form.other_openings))))
        blocks = [f"{openings} {call} {closing or self._gap}"]
        if "" in form.other_openings:
            blocks.append(f"{call} ({closing} | {self._gap})")
        block = self._rules.rule(*blocks)
        return block if shape.only_one or form.separator is not None else f"{block}+"

    def _arguments(self, document: Document) -> list[Object]:
        """A tidied call takes only the listed parameters, unless its schema speaks of others."""
        root = Graph(document, self._leeway.lax).root
        kinds = [kind for kind in root.kinds if isinstance(kind, Object)]
        if not self._leeway.tidy:
            return kinds
        return [replace(k, others=[]) if k.listed or not document.root else k for k in kinds]

    def _call(self, name: str, kind: Object) -> str:
        form = self._shape.form
        if form.call == OBJECT:
            members = {"name": Node([Constants([name])]), "arguments": Node([kind])}
            required = set(members) if kind.required or kind.fewest else {"name"}
            # Granite may write the arguments before the name and again, more fully, after it.
            again = None if self._leeway.tidy else "arguments"
            return self._json.value(Node([Object(members, required, [], again=again)]))
        head, end = form.call.split("$arguments")
        if form.parameter:
            arguments = self._parameters(kind, f"{self._gap} {self._frame(end)}")
        else:
            arguments = f"{self._json.value(Node([kind]))} {self._frame(end) or self._gap}"
        if form is HARMONY:
            recipient = self._literal(f" to=functions.{name}")
            channel = either(self._literal(f"<|channel|>{c}") for c in ("commentary", "analysis"))
            header = f"({channel} {recipient} | {recipient} {channel}) {self._content_type()}"
        else:
            fields = {"$name": self._literal(name), "$id": "/[a-zA-Z0-9]{9}/"}
            header = " ".join(fields.get(part) or self._frame(part) for part in FIELD.split(head))
        return f"{header} {self._gap} {arguments}"

    def _parameters(self, kind: Object, end: str) -> str:
        """Arguments as tags. Every key is one terminal, so that the lexer can tell them apart."""
        members = Members(fewest=kind.fewest, most=kind.most)
        for key, node in kind.properties.items():
            if node.kinds:
                group = members.required if key in kind.required else members.optional
                group.append(self._parameter(quoted(key), node))
        known = either(map(quoted, ["", *kind.properties]))
        other = self._rules.terminal(rf'/[^\s<>"]([^\n<>"]*[^\s<>"])?/ & ~{known}')
        members.repeatable = [self._parameter(other, node) for _, node in kind.others if node.kinds]
        return self._rules.any_order(members, self._gap, end)

    def _parameter(self, key: str, node: Node) -> str:
        start, middle, after = re.split(r"\$key|\$value", self._shape.form.parameter)
        end, own_lines = after.strip(), middle.endswith("\n")
        strings, others = _split(node.kinds)
        # Models forget closing tags, and the parser does without them.
        closing = self._literal(end) if self._leeway.tidy else f"({self._literal(end)})?"
        values = {}
        if strings is None and end in self._controls:
            values[True] = f"{self._rules.terminal(ANY_TEXT)} ({self._literal(end)})?"
        elif strings is None:
            # A tag in the middle of a line is only a mention, where values have their own lines.
            ends = [f"\n{end}", f"{end}\n"] if own_lines else [end]
            values[True] = self._text_until(*ends)
        elif strings:
            edge = '"\\n"?' if own_lines else ""
            word = self._rules.terminal(f"{edge} {either(map(quoted, strings))} {edge}")
            values[True] = f"{word} {closing}"
        # Unless the format says which it is, free text already covers the other kinds.
        if others and (strings is not None or "$is_string" in middle):
            values[False] = f"{self._unquoted(others)} {closing}"
        options = []
        for is_string, value in values.items():
            tags = middle.replace("$is_string", json.dumps(is_string)).removesuffix("\n")
            options.append(f"{self._frame(tags).removesuffix(self._gap)} {value}")
        return f"{self._literal(start)} {key} {self._rules.rule(*options)}"

    def _unquoted(self, kinds: list[Kind]) -> str:
        """A value that is not a string. Templates print these as JSON or as Python does."""
        dialects = (self._json, self._python)
        options = []
        if scalars := [terminal for dialect in dialects for terminal in dialect.scalars(kinds)]:
            options.append(self._rules.terminal(f"{self._gap} {either(scalars)} {self._gap}"))
        if containers := [kind for kind in kinds if isinstance(kind, Array | Object)]:
            written = either(dialect.value(Node([*containers])) for dialect in dialects)
            options.append(f"{self._gap} {written} {self._gap}")
        return self._rules.rule(*options)

    def _text_until(self, *ends: str) -> str:
        """Any text and then one of `ends`. No regular expression matches a control token."""
        plain = self._any_control.split(ends[0])[0]
        if plain == ends[0]:
            return self._rules.shortest(f"{ANY_TEXT} {either(map(quoted, ends))}")
        text = self._rules.terminal(f"{ANY_TEXT} {quoted(plain)}")
        return f"{text} {self._literal(ends[0].removeprefix(plain))}"

    def _frame(self, text: str) -> str:
        """A part of a call's format, with any whitespace between its tags."""
        parts = GAPS.sub("\n", text).replace("\n\n", "\n").split("\n")
        frame = f" {self._gap} ".join(map(self._literal, parts)).strip()
        # Only whitespace can part a tool's name from the backticks after it.
        return frame.replace(self._gap, self._space, 1) if text.startswith("\n```j") else frame

    def _literal(self, text: str) -> str:
        # A terminal for each character: llguidance's lexer is greedy and never backs up, so of
        # two longer terminals that start alike it could not take the shorter.
        return " ".join(
            f"<[{self._controls[part]}]>" if part in self._controls else " ".join(map(quoted, part))
            for part in self._any_control.split(text)
        )


def _split(kinds: list[Kind]) -> tuple[list[str] | None, list[Kind]]:
    """The strings that a value may be, or None if it may be any text, and its other kinds."""
    values = [value for kind in kinds if isinstance(kind, Constants) for value in kind.values]
    others: list[Kind] = [kind for kind in kinds if not isinstance(kind, Constants | String)]
    if rest := [value for value in values if not isinstance(value, str)]:
        others.append(Constants(rest))
    if any(isinstance(kind, String) for kind in kinds):
        return None, others
    return [value for value in values if isinstance(value, str)], others
