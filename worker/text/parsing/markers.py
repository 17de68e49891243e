"""Finding markers in text that arrives a piece at a time."""

import re
from collections.abc import Iterable

LINE_START = re.compile(r"\n([ \t]*)(?=(\S)|\Z)")


def _undecided(text: str, markers: Iterable[str]) -> int:
    """Where the longest end of `text` begins that could still grow into a marker."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


def first_marker(text: str, markers: Iterable[str]) -> tuple[int, str]:
    """The position and text of the marker that ends first, or where one may yet start and ""."""
    found = [(at + len(m), at, m) for m in markers if (at := text.find(m)) >= 0]
    return min(found)[1:] if found else (_undecided(text, markers), "")


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        text = self._held + text
        start, stop = first_marker(text, self._stops)
        self._held = "" if stop else text[start:]
        self.found = stop or None
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Outdent:
    """Passes text on up to the first word of a later line that is indented by under `indent`."""

    def __init__(self, indent: int) -> None:
        self._indent = indent
        self._blank = ""  # the current line and the break before it, until it has a word
        self.found = False

    def feed(self, text: str) -> str:
        sent, self._blank = self._blank, ""
        for line in LINE_START.finditer(sent + text):
            if line[2] is None:
                self._blank = line[0]
            elif len(line[1]) < self._indent:
                self.found = True
                return text[: line.end() - len(sent)]
        return text
