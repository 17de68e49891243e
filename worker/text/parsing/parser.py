"""Splitting an answer into reasoning, text and tool calls while it is being written.

The result does not depend on how the answer is cut into pieces.
"""

import re
from dataclasses import dataclass, field

from pyrite.shared.events import Delta
from pyrite.shared.requests import ToolCall
from pyrite.worker.text.parsing.call_formats import PROMPTED, CallFormat
from pyrite.worker.text.parsing.calls import BlockReader, triggers
from pyrite.worker.text.parsing.incoming import Incoming, Reading
from pyrite.worker.text.schemas import Schema

RESULT_TAG = "<tool_response>"  # after a call, the model is making up its result
LINE_BREAKS = re.compile(r"\n*")
FENCE = re.compile(r"```\w*\n\Z")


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
        openings = (form.opening, *form.other_openings)
        calls = (*openings, form.call, form.closing, form.parameter, RESULT_TAG)
        return " ".join((*(self.think or ()), *(calls if self.tools else ())))


class Parser:
    def __init__(self, shape: Shape) -> None:
        self.done = False  # the answer is complete, though the model has not ended it
        self._shape = shape
        self._incoming = Incoming()
        self._blocks = BlockReader(self._incoming, shape.form, shape.tools)
        self._triggers = triggers(shape.form) if shape.tools else []
        self._think_ends: set[int] = set()  # the positions after real closing tokens
        self._sent = 0  # the text before this position has been sent or dropped
        self._answered = False  # some text has been sent
        self._gap = ""  # the whitespace between that text and a call
        self._called = False
        self._drafts: dict[tuple[str, str], ToolCall] = {}  # the calls in the reasoning
        self._apart: dict[tuple[str, str], ToolCall] = {}  # those on lines of their own
        self._parts: list[Delta] = []
        self._reading = self._answer()

    def feed(
        self, text: str, final: bool = False, control: bool = False, cut_off: bool = False
    ) -> list[Delta]:
        """Take the next piece.

        `control` says that it ends in a control token. With `final`, `cut_off` says that a limit
        has stopped the model, so what it left open is not complete.
        """
        self._incoming.add(text, final, cut_off)
        if control and self._shape.think and text.endswith(self._shape.think[1]):
            self._think_ends.add(self._incoming.size)
        self._parts = []
        next(self._reading, None)
        return self._parts

    def _answer(self) -> Reading[None]:
        shape, incoming = self._shape, self._incoming
        if shape.think and ((yield from incoming.accept(shape.think[0])) or shape.thinking):
            yield from self._reasoning(shape.think[1])
            yield from incoming.span(LINE_BREAKS)
        elif shape.think and (yield from incoming.accept(shape.think[1])):
            yield from incoming.span(LINE_BREAKS)
        else:
            yield from incoming.exactly(shape.lead)
        self._sent = incoming.at
        yield from self._text_and_calls() if shape.tools else self._pass_on([], "")
        if not (self._called or incoming.cut_off):
            self._call(list((self._apart if self._answered else self._drafts).values()))

    def _reasoning(self, closing: str) -> Reading[None]:
        """Models call tools before they close their reasoning, but also draft calls in it.

        Those calls are made if the reasoning ends with one, or if no answer follows it. After an
        answer that makes no call, those are made that are not in a sentence or a code fence.
        """
        incoming = self._incoming
        yield from incoming.span(LINE_BREAKS)
        self._sent = first = incoming.at
        apart = False
        after_call = False  # only whitespace has followed the latest call, which is not sent yet
        while True:
            sent = self._sent
            markers = [closing, *self._triggers, RESULT_TAG]
            marker = yield from self._pass_on(markers, None if after_call else "\n", True)
            after_call = after_call and self._sent == sent
            end = incoming.at + len(marker)
            closes = marker == closing and (end in self._think_ends or not self._shape.think_tokens)
            if closes or not marker or (marker == RESULT_TAG and after_call):
                break
            parts, start = [], incoming.at
            if marker in self._triggers:
                parts = yield from self._blocks.read(marker, only_one=False)
            else:
                incoming.at = end
            calls = [part for part in parts if isinstance(part, ToolCall)]
            drafts = {(call.name, call.arguments): call for call in calls}
            self._drafts |= drafts
            if not after_call:
                before = incoming.between(max(first, start - 16), start)
                apart = before[-1:] in ("", "\n") and not FENCE.search(before)
            self._apart |= drafts if apart else {}
            after_call = bool(calls)
            if not calls or len(calls) < len(parts):
                self._send(incoming.at, reasoning=True)
        # A forced call comes after the reasoning, where the grammar holds it to its schema.
        if after_call and not (closes and self._shape.must_call):
            self._call(list(self._drafts.values()))
        else:
            rest = incoming.between(self._sent, incoming.at).rstrip("\n")
            self._send(self._sent + len(rest), reasoning=True)
        incoming.at = end if closes else incoming.at

    def _text_and_calls(self) -> Reading[None]:
        """Whitespace before a call belongs to it, unless it alone keeps two words apart."""
        incoming = self._incoming
        made = set(self._drafts) if self._called else set()
        while not self.done:
            markers = [*self._triggers, RESULT_TAG] if self._called else self._triggers
            marker = yield from self._pass_on(markers, None)
            if not marker:
                self._send(self._sent if self._called else incoming.at)
                return
            if marker == RESULT_TAG:
                self.done = True
                return
            start = incoming.at
            parts = yield from self._blocks.read(marker, self._shape.only_one)
            if not parts:
                self._send(incoming.at)
            elif self._answered:
                self._gap = self._gap or incoming.between(self._sent, start)
            self._sent = incoming.at
            for part in parts:
                if isinstance(part, str):
                    self._parts.append(Delta(text=part))
                elif (part.name, part.arguments) not in made:  # the model may repeat an early call
                    self._call([part])

    def _call(self, calls: list[ToolCall]) -> None:
        if calls:
            self._parts.append(Delta(tool_calls=calls[:1] if self._shape.only_one else calls))
            self._called, self.done = True, self._shape.only_one

    def _pass_on(
        self, markers: list[str], spaces: str | None, reasoning: bool = False
    ) -> Reading[str]:
        """Send text up to a marker or the end, but for its last `spaces`. Return the marker."""
        incoming = self._incoming
        while True:
            start = incoming.at
            marker = incoming.scan(markers)
            if words := incoming.between(start, incoming.at).rstrip(spaces):
                self._send(start + len(words), reasoning)
            if marker or incoming.final:
                return marker
            yield

    def _send(self, end: int, reasoning: bool = False) -> None:
        if text := self._incoming.between(self._sent, end):
            text, self._gap = text if text[0].isspace() else self._gap + text, ""
            self._parts.append(Delta(reasoning=text) if reasoning else Delta(text=text))
            self._answered = self._answered or not (reasoning or text.isspace())
        self._sent = end
