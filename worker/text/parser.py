"""Splitting an answer into reasoning, text and tool calls while it is being written.

The result does not depend on how the answer is cut into pieces.
"""

from dataclasses import dataclass, field

from pyrite.shared.events import Delta
from pyrite.worker.text.calls import BlockReader, triggers
from pyrite.worker.text.formats import PROMPTED, CallFormat
from pyrite.worker.text.markers import Incoming, Reading, first_marker
from pyrite.worker.text.schema import Schema

RESULT_TAG = "<tool_response>"


@dataclass(frozen=True)
class Shape:
    """What an answer may hold. The default is plain text."""

    form: CallFormat = PROMPTED
    tools: dict[str, Schema] = field(default_factory=dict)
    must_call: bool = False
    only_one: bool = False
    think: tuple[str, str] | None = None  # the tags around reasoning, if some may come first
    thinking: bool = False  # the prompt has opened them
    think_tokens: bool = False  # the tags are control tokens, so spelled out they are text
    lead: str = ""  # whitespace that the template itself puts before an answer
    started: str | None = None  # the part of the answer that the prompt already holds

    def markers(self) -> str:
        """Text that holds every control token that the parser has to see."""
        form = self.form
        calls = (form.opening, form.call, form.closing, form.parameter, RESULT_TAG)
        return " ".join((*(self.think or ()), *(calls if self.tools else ())))


class Parser:
    def __init__(self, shape: Shape) -> None:
        self.done = False  # the answer is complete, though the model has not ended it
        self._shape = shape
        self._incoming = Incoming()
        self._control = False
        self._parts: list[Delta] = []
        self._reading = self._answer()

    def feed(self, text: str, final: bool = False, control: bool = False) -> list[Delta]:
        """Take the next piece. `control` says that it ends in a control token."""
        self._incoming.text += text
        self._incoming.final = final
        self._control = control
        self._parts = []
        next(self._reading, None)
        return self._parts

    def _answer(self) -> Reading[None]:
        shape = self._shape
        if shape.think and (shape.thinking or (yield from self._opens(shape.think[0]))):
            yield from self._skip_line_breaks()
            yield from self._pass_on([shape.think[1]], "\n", reasoning=True)
            self._incoming.take(len(shape.think[1]))
            yield from self._skip_line_breaks()
        else:
            while shape.lead.startswith(self._incoming.text) and not self._incoming.final:
                yield
            self._incoming.text = self._incoming.text.removeprefix(shape.lead)
        yield from self._text_and_calls() if shape.tools else self._pass_on([], "")

    def _opens(self, tag: str) -> Reading[bool]:
        incoming = self._incoming
        while not (head := incoming.text.lstrip()).startswith(tag):
            if incoming.final or not tag.startswith(head):
                return False
            yield
        incoming.text = head.removeprefix(tag)
        return True

    def _skip_line_breaks(self) -> Reading[None]:
        incoming = self._incoming
        while not incoming.text.lstrip("\n") and not incoming.final:
            incoming.text = ""
            yield
        incoming.text = incoming.text.lstrip("\n")

    def _text_and_calls(self) -> Reading[None]:
        """Whitespace beside a call belongs to the call."""
        shape, markers = self._shape, triggers(self._shape.form)
        called = False
        while not self.done:
            space, marker = yield from self._pass_on([*markers, RESULT_TAG] if called else markers)
            if not marker:
                self._parts.append(Delta(text="" if called else space))
                return
            reader = BlockReader(self._incoming, shape.form, shape.tools)
            if marker == RESULT_TAG:  # the model is making up its call's result
                self.done = True
            elif calls := (yield from reader.read(shape.only_one)):
                self._parts.append(Delta(tool_calls=calls))
                called, self.done = True, shape.only_one
            else:
                self._parts.append(Delta(text=space + self._incoming.take(len(marker))))

    def _pass_on(
        self, markers: list[str], spaces: str | None = None, reasoning: bool = False
    ) -> Reading[tuple[str, str]]:
        """Send text up to a marker or the end. Return its last `spaces`, unsent, and the marker."""
        incoming, held = self._incoming, ""
        while True:
            spelled_out = reasoning and self._shape.think_tokens and not self._control
            start, marker = first_marker(incoming.text, [] if spelled_out else markers)
            text = incoming.take(len(incoming.text) if incoming.final and not marker else start)
            if words := text.rstrip(spaces):
                said, held = held + words, ""
                self._parts.append(Delta(reasoning=said) if reasoning else Delta(text=said))
            held += text[len(words) :]
            if marker or incoming.final:
                return held, marker
            yield
