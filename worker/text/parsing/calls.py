"""Reading blocks of tool calls from an answer that may not be finished yet."""

import re
import secrets
from typing import Any

from pyrite.shared.requests import ToolCall
from pyrite.worker.text.parsing.argument_types import json_or_text, takes
from pyrite.worker.text.parsing.call_formats import OBJECT, CallFormat, to_json
from pyrite.worker.text.parsing.incoming import Incoming, Reading
from pyrite.worker.text.parsing.parameters import NAME, NotACall, ParameterReader, Unfinished
from pyrite.worker.text.schemas import Schema

FIELD = re.compile(r"(\$[a-z_]+)")
IN_STRING = re.compile(r'[^"\\]*')
OUTSIDE_STRINGS = re.compile(r'[^"{}<]*')
EMPTY_ELEMENT = '" />'  # ends a call that has no arguments, where the name is an attribute

Part = ToolCall | str  # a call, or the text of one that cannot be made


def triggers(form: CallFormat) -> list[str]:
    """The markers at which a block may start."""
    starts = (opening + form.call for opening in (form.opening, *form.other_openings))
    return [re.split(r"(?<=[>\]=])", start, maxsplit=1)[0] for start in starts]


def make_call(name: Any, arguments: Any, tools: dict[str, Schema]) -> ToolCall | None:
    """The call, if the tool was offered and the arguments are an object or its JSON."""
    if not isinstance(name, str):
        return None
    name = name if name in tools else name.removeprefix("functions.")
    arguments = _decoded({} if arguments in (None, "") else arguments)
    if name not in tools or not isinstance(arguments, dict):
        return None
    try:
        text = to_json(_unwrapped(arguments, tools[name]))
    except RecursionError:
        return None
    return ToolCall(f"call_{secrets.token_hex(12)}", name, text)


def _decoded(value: Any) -> Any:
    return json_or_text(value) if isinstance(value, str) else value


def _unwrapped(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Models sometimes put all of the arguments inside one that the tool does not have."""
    for wrapper in ("arguments", "input"):
        if arguments.keys() == {wrapper} and not takes(schema, wrapper):
            inner = _decoded(arguments[wrapper])
            if isinstance(inner, dict) and inner and all(takes(schema, key) for key in inner):
                return inner
    return arguments


class BlockReader:
    """Takes blocks from `incoming`. Whitespace between the parts of a format is optional."""

    def __init__(self, incoming: Incoming, form: CallFormat, tools: dict[str, Schema]) -> None:
        self._incoming = incoming
        self._form = form
        self._tools = tools
        self._text_until = 0  # no block starts before this position

    def read(self, marker: str, only_one: bool) -> Reading[list[Part]]:
        """The parts of the block at `marker`. With no call among them, what was taken is text."""
        incoming, start = self._incoming, self._incoming.at
        if start >= self._text_until:
            try:
                parts = yield from self._block(only_one)
                return parts if any(isinstance(part, ToolCall) for part in parts) else []
            except NotACall as failure:
                self._go_back(start, failure)
        incoming.at += len(marker)
        return []

    def _go_back(self, start: int, failure: NotACall) -> None:
        """A good call may follow a broken one. But a call that is cut off may only quote one."""
        incoming = self._incoming
        if not incoming.may_reread() or (isinstance(failure, Unfinished) and incoming.cut_off):
            self._text_until = incoming.at
        incoming.rewind(start)

    def _block(self, only_one: bool) -> Reading[list[Part]]:
        """Models put several calls in one block, and leave it open, whatever their format says."""
        incoming, form = self._incoming, self._form
        yield from self._expect(form.opening, *form.other_openings)
        closing = "]" + form.closing if (yield from incoming.accept("[")) else form.closing
        parts = [(yield from self._call())]
        while closing and not (only_one and isinstance(parts[-1], ToolCall)):
            if (yield from incoming.accept(closing, f"}} {closing}", f", {closing}")):
                break
            if not closing.startswith("]") and (yield from incoming.comes(', "')):
                raise NotACall  # a stray brace has closed the object before its last arguments
            start = incoming.at
            try:
                yield from incoming.accept(",")
                parts.append((yield from self._call()))
            except NotACall as failure:
                self._go_back(start, failure)
                break
        return parts

    def _call(self) -> Reading[Part]:
        incoming, start = self._incoming, self._incoming.at
        # A model of any family may fall back on the JSON object that it has seen most often.
        if self._form.call == OBJECT or (yield from incoming.comes("{")):
            call = yield from self._object()
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if self._form.parameter:
                yield from incoming.accept(self._form.call_end)
        else:
            name = yield from self._name()
            if (yield from incoming.accept(EMPTY_ELEMENT)):
                arguments = {}
            elif self._form.parameter and not (yield from incoming.comes("{")):
                schema = self._tools.get(name) or self._tools.get(name.removeprefix("functions."))
                arguments = yield from ParameterReader(incoming, self._form, schema or {}).read()
            else:
                arguments = yield from self._object()
                self._text_until = incoming.at  # a call in its strings is only quoted
                yield from self._expect(self._form.call_end)
        return make_call(name, arguments, self._tools) or incoming.between(start, incoming.at)

    def _name(self) -> Reading[str]:
        """Take all that comes before the arguments."""
        name = ""
        for part in FIELD.split(self._form.call.partition("$arguments")[0]):
            if part == "$name":
                name = yield from self._incoming.word(NAME)
            elif part == "$id":
                yield from self._incoming.word(NAME)
            elif name and (yield from self._incoming.comes("{", EMPTY_ELEMENT)):
                break  # Mistral's models may leave out [ARGS]
            else:
                yield from self._expect(part)
        return name

    def _object(self) -> Reading[dict[str, Any]]:
        """Find the closing brace, since the JSON library cannot wait for the rest of its input."""
        incoming = self._incoming
        yield from self._expect("{")
        start, depth, in_string = incoming.at - 1, 1, False
        while depth:
            yield from incoming.span(IN_STRING if in_string else OUTSIDE_STRINGS)
            mark = yield from self._character()
            if mark == "<":
                raise NotACall
            if mark == "\\":
                yield from self._character()
            in_string ^= mark == '"'
            depth += (mark == "{") - (mark == "}")
        value = json_or_text(incoming.between(start, incoming.at))
        if not isinstance(value, dict):
            raise NotACall
        return value

    def _character(self) -> Reading[str]:
        incoming = self._incoming
        while incoming.at == incoming.size:
            if incoming.final:
                raise Unfinished
            yield
        incoming.at += 1
        return incoming.between(incoming.at - 1, incoming.at)

    def _expect(self, *literals: str) -> Reading[None]:
        if not (yield from self._incoming.accept(*literals)):
            raise NotACall
