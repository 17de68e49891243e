"""gpt-oss's answers: a series of messages, each with a header that names its channel."""

import re

from pyrite.shared.events import Delta
from pyrite.worker.text.calls import NotACall, make_call
from pyrite.worker.text.parser import Shape

MARKERS = "<|start|> <|channel|> <|constrain|> <|message|> <|end|>"


class HarmonyParser:
    """Only control tokens give structure. The same characters, spelled out, are text."""

    def __init__(self, shape: Shape) -> None:
        self.done = False
        self._tools = shape.tools
        self._in_body = shape.started is not None
        self._header = "<|channel|>final" if self._in_body else ""
        self._arguments: list[str] = []

    def feed(self, text: str, final: bool = False, control: bool = False) -> list[Delta]:
        if self.done:
            return []
        if not self._in_body:
            self._header += text
            self._in_body = control and text.endswith("<|message|>")
            return [Delta(text=self._header)] if final and "<|" not in self._header else []
        closed = control and text.endswith("<|end|>")
        parts = self._body(text.removesuffix("<|end|>") if closed else text, closed or final)
        if closed:
            self.done = self.done or "<|channel|>final" in self._header
            self._in_body, self._header, self._arguments = False, "", []
        return parts

    def _body(self, text: str, whole: bool) -> list[Delta]:
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", self._header)
        if recipient is None:
            return [Delta(reasoning=text) if "analysis" in self._header else Delta(text=text)]
        self._arguments.append(text)
        if not whole:
            return []
        arguments = "".join(self._arguments)
        try:
            call = make_call(recipient[1], arguments, self._tools)
        except NotACall:
            return [Delta(text=arguments)]
        self.done = True
        return [Delta(tool_calls=[call])]
