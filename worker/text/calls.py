"""Reading one block of tool calls from an answer that may not be finished yet."""

import json
import re
import secrets
from typing import Any

from pyrite.shared.requests import ToolCall
from pyrite.worker.text.formats import OBJECT, CallFormat, to_json
from pyrite.worker.text.markers import Incoming, Reading, first_marker
from pyrite.worker.text.schema import Schema, json_or_text, read_value

NAME = re.compile(r'[^\s<>\[\]"\\]*')
KEY = re.compile(r'[^\n<>"]*')
FIELD = re.compile(r"(\$[a-z_]+)")
WORD = re.compile(r"[^\s>\]]*[>\]]|[^\s>\]]+")
JSON_MARK = re.compile(r'\\.|["{}]', re.DOTALL)


class NotACall(Exception):
    pass


def triggers(form: CallFormat) -> list[str]:
    """The markers at which a block may start."""
    starts = (opening + form.call for opening in (form.opening, *form.other_openings))
    return [re.split(r"(?<=[>\]=])", start, maxsplit=1)[0] for start in starts]


def make_call(name: Any, arguments: Any, tools: dict[str, Schema]) -> ToolCall:
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        text = to_json(arguments)
        text.encode()  # JSON can spell half of a surrogate pair, which cannot be sent
    except (ValueError, RecursionError) as error:
        raise NotACall from error
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
        raise NotACall
    return ToolCall(f"call_{secrets.token_hex(12)}", name, text)


class BlockReader:
    """Takes a block from `incoming`. Whitespace between the parts of a format is optional."""

    def __init__(self, incoming: Incoming, form: CallFormat, tools: dict[str, Schema]) -> None:
        self._incoming = incoming
        self._form = form
        self._tools = tools
        self._taken: list[str] = []

    def read(self, only_one: bool) -> Reading[list[ToolCall]]:
        """The block's calls. If it is no block after all, there are none and nothing is taken."""
        try:
            return (yield from self._block(only_one))
        except NotACall:
            self._incoming.text = self._since(0) + self._incoming.text
            return []

    def _block(self, only_one: bool) -> Reading[list[ToolCall]]:
        form = self._form
        yield from self._expect(form.opening, *form.other_openings)
        calls = [(yield from self._call())]
        while not (only_one or (yield from self._accept(form.closing))):
            if self._incoming.final and not self._incoming.text.strip():
                break  # a model may end its turn after a whole call and leave the block open
            if form.separator is None:
                raise NotACall
            yield from self._expect(form.separator)
            calls.append((yield from self._call()))
        return calls

    def _call(self) -> Reading[ToolCall]:
        if self._form.call == OBJECT:
            call = yield from self._object()
            arguments = call.get("arguments", call.get("parameters", {}))
            return make_call(call.get("name"), arguments, self._tools)
        name, arguments = "", {}
        for part in FIELD.split(self._form.call):
            if part == "$name":
                name = yield from self._word(NAME)
                if name not in self._tools:
                    raise NotACall
            elif part == "$id":
                yield from self._word(NAME)
            elif part == "$arguments":
                reading = self._parameters(name) if self._form.parameter else self._object()
                arguments = yield from reading
            else:
                yield from self._expect(part)
        return make_call(name, arguments, self._tools)

    def _parameters(self, name: str) -> Reading[dict[str, Any]]:
        start, rest = self._form.parameter.split("$key")
        before, after = rest.split("$value")
        arguments = {}
        while (yield from self._accept(start)):
            key = (yield from self._word(KEY)).strip()
            quoted = yield from self._accept(before.replace("$is_string", "true"))
            if not quoted:
                yield from self._expect(before.replace("$is_string", "false"))
            text = yield from self._value(after.strip(), start)
            if before.endswith("\n"):
                text = text.removeprefix("\n").removesuffix("\n")
            if "$is_string" not in before:
                arguments[key] = read_value(text, key, self._tools[name])
            else:
                arguments[key] = text if quoted else json_or_text(text)
        return arguments

    def _value(self, end: str, next_parameter: str) -> Reading[str]:
        """Read up to `end`. A value may mention it, so what follows must fit the format too."""
        start = len(self._taken)
        call_end = self._form.call.partition("$arguments")[2]
        while True:
            at, found = first_marker(self._incoming.text, [end])
            self._take(at + len(found))
            if not found:
                yield from self._more()
            elif (yield from self._peek(next_parameter, call_end)) is not None:
                return self._since(start).removesuffix(end)

    def _object(self) -> Reading[dict[str, Any]]:
        """Find the closing brace, since the JSON library cannot wait for the rest of its input."""
        yield from self._expect("{")
        start, depth, in_string = len(self._taken), 1, False
        while depth:
            if mark := JSON_MARK.search(self._incoming.text):
                self._take(mark.end())
                in_string ^= mark[0] == '"'
                depth += 0 if in_string else (mark[0] == "{") - (mark[0] == "}")
            else:
                self._take(len(self._incoming.text.removesuffix("\\")))
                yield from self._more()
        try:
            # Models put real line breaks in strings.
            return dict(json.loads("{" + self._since(start), strict=False))
        except (ValueError, RecursionError) as error:
            raise NotACall from error

    def _word(self, pattern: re.Pattern[str]) -> Reading[str]:
        while pattern.fullmatch(self._incoming.text.lstrip()):
            yield from self._more()
        self._take(len(self._incoming.text) - len(self._incoming.text.lstrip()))
        word = pattern.match(self._incoming.text)
        return self._take(word.end() if word else 0)

    def _expect(self, *literals: str) -> Reading[None]:
        if not (yield from self._accept(*literals)):
            raise NotACall

    def _accept(self, *literals: str) -> Reading[bool]:
        length = yield from self._peek(*literals)
        self._take(length or 0)
        return length is not None

    def _peek(self, *literals: str) -> Reading[int | None]:
        """The length, as the model wrote it, of the first of `literals` that comes next."""
        incoming = self._incoming
        for literal in literals:
            words = WORD.findall(literal)
            pattern = re.compile("".join(rf"\s*{re.escape(word)}" for word in words))
            while not (match := pattern.match(incoming.text)):
                if incoming.final or not "".join(words).startswith("".join(incoming.text.split())):
                    break
                yield
            if match:
                return match.end()
        return None

    def _more(self) -> Reading[None]:
        if self._incoming.final:
            raise NotACall
        yield

    def _take(self, length: int) -> str:
        self._taken.append(self._incoming.take(length))
        return self._taken[-1]

    def _since(self, start: int) -> str:
        return "".join(self._taken[start:])
