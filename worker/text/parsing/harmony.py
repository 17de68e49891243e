"""gpt-oss's answers: a series of messages, each with a header that names its channel."""

import re

from pyrite.shared.events import Delta
from pyrite.worker.text.parsing.calls import make_call
from pyrite.worker.text.parsing.parser import Shape

OPENERS = ("<|start|>", "<|channel|>")
MESSAGE = "<|message|>"
END = "<|end|>"
TOKENS = (*OPENERS, "<|constrain|>", MESSAGE, END)
MARKERS = " ".join(TOKENS)
AUTHOR = re.compile(r"<\|start\|>\s*([^\s<]*)")
CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)", re.IGNORECASE)
RECIPIENT = re.compile(r"\bto=(?!(?:assistant|user|all)(?![\w.-]))([^\s<{]+)")
HEADER_FIELD = re.compile(
    rf"{AUTHOR.pattern}|{CHANNEL.pattern}(?:\s+json\b)?|<\|constrain\|>\s*\w*|\bto=[^\s<{{]*"
)


class HarmonyParser:
    """Only control tokens give structure. The same characters, spelled out, are text."""

    def __init__(self, shape: Shape) -> None:
        self.done = False
        self._shape = shape
        self._in_body = shape.started is not None
        self._held: list[str] = []  # the header so far, or else the arguments of a call
        self._structured = False  # the header holds a control token
        self._channel = "final" if self._in_body else ""
        self._recipient = ""
        self._called = False
        self._gaps = {"text": "", "reasoning": ""}  # what goes before the next message of each kind
        self._said = ""  # the kind of the current message, once some of it has been sent
        self._parts: list[Delta] = []

    def feed(
        self, text: str, final: bool = False, control: bool = False, cut_off: bool = False
    ) -> list[Delta]:
        """Take the next piece, as `Parser.feed` does."""
        self._parts = []
        if self.done:
            return []
        token = next(filter(text.endswith, TOKENS), "") if control else ""
        self._add(text.removesuffix(token))
        # A model may begin a message without ending the one before.
        if token == END or (self._in_body and token in OPENERS):
            self._close(whole=True)
            self.done = self.done or (token == END and self._channel == "final")
        if token == MESSAGE and not self._in_body:
            self._open(has_body=True)
        elif token not in ("", END) and not self._in_body:
            self._held.append(token)
            self._structured = True
        if final and not self.done:
            self._close(whole=not cut_off)
        return self._parts

    def _add(self, text: str) -> None:
        if self._in_body and not self._recipient:
            self._say(text, "reasoning" if self._channel == "analysis" else "text")
        else:
            self._held.append(text)

    def _open(self, has_body: bool) -> None:
        """Read the header. Without <|message|>, all that is not one of its fields is the body."""
        header, self._held, self._in_body = "".join(self._held), [], True
        if not (has_body or self._structured):
            self._channel = ""
            self._add(header if header.strip() else "")
            return
        self._channel = ["", *CHANNEL.findall(header)][-1].lower()
        self._recipient = ["", *RECIPIENT.findall(header)][-1]
        if self._called and any(author != "assistant" for author in AUTHOR.findall(header)):
            self.done = True  # the model is making up its call's result
        elif has_body:
            self._say(HEADER_FIELD.sub("", header.partition("<|")[0]).strip(), "text")
            self._end_paragraph()
        else:
            self._add(HEADER_FIELD.sub("", header).strip())

    def _close(self, whole: bool) -> None:
        if not self._in_body:
            self._open(has_body=False)
        if self._recipient and not self.done:
            arguments = "".join(self._held).strip()
            call = make_call(self._recipient, arguments, self._shape.tools)
            if call and (arguments or whole):
                self._parts.append(Delta(tool_calls=[call]))
                self._called, self.done = True, self._shape.only_one
            else:
                self._say(f"to={self._recipient} {arguments}".rstrip(), "text")
        self._end_paragraph()
        self._in_body, self._structured, self._held, self._recipient = False, False, [], ""

    def _say(self, text: str, kind: str) -> None:
        if text:
            text, self._gaps[kind], self._said = self._gaps[kind] + text, "", kind
            self._parts.append(Delta(text=text) if kind == "text" else Delta(reasoning=text))

    def _end_paragraph(self) -> None:
        if self._said:
            self._gaps[self._said], self._said = "\n\n", ""
