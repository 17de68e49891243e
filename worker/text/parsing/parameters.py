"""Reading arguments that are written as tags, such as Qwen's `<parameter=KEY>VALUE</parameter>`.

Nothing in a value is escaped, and models forget closing tags. So a tag may be structure or part
of a value, and only what follows it can tell.
"""

import re
from typing import Any

from pyrite.worker.text.parsing.argument_types import read_value, takes
from pyrite.worker.text.parsing.call_formats import CallFormat
from pyrite.worker.text.parsing.incoming import Incoming, Reading
from pyrite.worker.text.schemas import Schema

NAME = re.compile(r'[^\s<>\[\]{"\\]*')
KEY = re.compile(r'[^\n<>"]*')
IS_STRING = ' string="$is_string"'
KEY_END = "</arg_key>"


class NotACall(Exception):
    pass


class Unfinished(NotACall):
    """The answer is over in the middle of an argument."""


class ParameterReader:
    """Takes the arguments of one call."""

    def __init__(self, incoming: Incoming, form: CallFormat, schema: Schema) -> None:
        self._incoming = incoming
        self._schema = schema
        self._arguments: dict[str, Any] = {}
        self._start, rest = form.parameter.split("$key")
        self._after_key, end = rest.split("$value")
        self._end = end.strip()
        self._line_break = ""  # GLM may spell out the line breaks between its tags
        head, call_end = form.call.split("$arguments")
        head = form.opening + head if head.startswith("$name") else head
        self._call_start, self._after_name = head.split("$name")
        self._closers = [tag for tag in (call_end, form.closing.strip()) if tag]
        self._next_calls = [self._call_start, form.opening + self._call_start]

    def read(self) -> Reading[dict[str, Any]]:
        """Take the parameters, and the tag that ends the call unless the model left it out."""
        incoming = self._incoming
        if KEY_END in self._after_key and (yield from incoming.exactly("\\n")):
            self._line_break = "\\n"
            self._after_key = self._after_key.replace(KEY_END, f"{KEY_END}\\n ")
        while found := (yield from self._key()):
            key, is_string = found
            self._arguments[key] = None
            own_lines = self._after_key.endswith("\n") and (yield from incoming.exactly("\n"))
            start = incoming.at
            incoming.rewind((yield from self._value_end(own_lines)))
            text = incoming.between(start, incoming.at)
            closed = yield from incoming.exactly(self._end)
            yield from incoming.exactly(self._line_break)
            if self._after_key.endswith("\n") or not closed:
                text = text.removesuffix("\n")
            self._arguments[key] = read_value(text, key, self._schema, is_string)
        if (yield from incoming.accept(self._closers[0])):
            return self._arguments
        if self._arguments and (yield from self._call_is_over()):
            return self._arguments
        raise NotACall

    def _key(self) -> Reading[tuple[str, bool | None] | None]:
        """Take a parameter's opening: its key, and whether it says that its value is a string."""
        incoming, start = self._incoming, self._incoming.at
        if (yield from incoming.accept(self._start)):
            key = (yield from incoming.word(KEY)).strip()
            for is_string in (None, True, False):
                said = "" if is_string is None else f' string="{str(is_string).lower()}"'
                rest = self._after_key.replace(IS_STRING, said)
                if (yield from incoming.accept(rest, rest.removeprefix(KEY_END))):
                    return key, is_string
        incoming.at = start
        return None

    def _value_end(self, own_lines: bool) -> Reading[int]:
        """Where the value ends: at a closing tag after which the call goes on as it should."""
        incoming = self._incoming
        doubt: int | None = None  # another parameter seems to start here; its end will tell
        fallback: int | None = None  # the call seems to end here, with the value left open
        settled = False  # and the block ends there too, so no later fallback is better
        depth, quoted = 0, False  # of calls that the value quotes, and whether there was one
        tags = [self._start, self._end, self._call_start, *self._closers]
        while tag := (yield from incoming.find(tags)):
            here = incoming.at
            if tag == self._call_start:
                depth += yield from self._call_begins()
            elif depth:
                depth, quoted = depth - (tag == self._closers[0]), True
            elif tag == self._start:
                if doubt is None and (yield from self._parameter_begins(own_lines)):
                    doubt = here
            elif tag == self._end:
                incoming.at += len(tag)
                yield from incoming.exactly(self._line_break)
                opens = yield from incoming.comes(self._start)
                found = yield from self._key()
                if opens and not (found and self._is_awaited(found[0])):
                    doubt = doubt or here
                elif found or (yield from self._call_is_over()):
                    return doubt or here
                else:
                    doubt = None
            elif not settled and (tag == self._closers[0] or not quoted):
                incoming.at += len(tag)
                fallback = doubt or here
                settled = yield from self._call_is_over()
            incoming.at = here + len(tag)
            if not incoming.may_reread() and (guess := fallback or doubt):
                return guess
        if fallback and not incoming.cut_off:
            return fallback
        raise Unfinished

    def _is_awaited(self, key: str) -> bool:
        return key not in self._arguments and takes(self._schema, key)

    def _parameter_begins(self, own_lines: bool) -> Reading[bool]:
        """Whether the next parameter starts here. A tag inside a sentence is only a mention."""
        incoming = self._incoming
        starts_line = incoming.between(incoming.at - 1, incoming.at) == "\n"
        found = yield from self._key()
        if not found or found[0] in self._arguments:
            return False
        if not takes(self._schema, found[0]):
            return starts_line or KEY_END in self._after_key
        return not own_lines or starts_line or (yield from incoming.exactly("\n"))

    def _call_begins(self) -> Reading[bool]:
        incoming = self._incoming
        incoming.at += len(self._call_start)
        if not (yield from incoming.word(NAME)):
            return False
        bodies = (self._after_name + tag for tag in (self._start, self._closers[0]))
        return (yield from incoming.comes(*bodies))

    def _call_is_over(self) -> Reading[bool]:
        if (yield from self._incoming.comes(*self._closers, *self._next_calls, "</think>")):
            return True
        # A model may also end its turn after the last argument that the tool needs.
        if not (yield from self._incoming.ends()) or self._incoming.cut_off:
            return False
        required = self._schema.get("required")
        return not isinstance(required, list) or all(
            isinstance(key, str) and key in self._arguments for key in required
        )
