"""An answer that arrives a piece at a time, and a reader's position in it."""

import io
import re
from collections.abc import Generator, Sequence
from typing import TypeVar

from pyrite.worker.text.parsing.markers import first_marker

T = TypeVar("T")
# A reader yields when it needs the next piece, so its result cannot depend on the pieces.
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s*")
WORD = re.compile(r"[^\s>\]]*[>\]]|[^\s>\]]+")
WINDOW = 256  # characters that are looked at in one go, which is more than any marker has
REREADINGS = 8


class Incoming:
    def __init__(self) -> None:
        self.at = 0
        self.size = 0
        self.final = False  # no more will come
        self.cut_off = False  # because of a limit, and not because the model has ended its turn
        self._text = io.StringIO(newline="")
        self._furthest = 0
        self._reread = 0

    def add(self, text: str, final: bool, cut_off: bool) -> None:
        self._text.seek(self.size)
        self.size += self._text.write(text)
        self.final, self.cut_off = final, final and cut_off

    def between(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def rewind(self, position: int) -> None:
        """Go back after looking far ahead."""
        self._furthest = max(self._furthest, self.at)
        self._reread += self.at - position
        self.at = position

    def may_reread(self) -> bool:
        """A model can repeat a broken call without end. Going back each time would be quadratic."""
        return self._reread <= REREADINGS * self._furthest

    def scan(self, markers: Sequence[str]) -> str:
        """Move to the next marker and return it, or else move as far as none can start."""
        while True:
            last = self.at + WINDOW >= self.size
            start, marker = first_marker(self.between(self.at, self.at + WINDOW), markers)
            self.at = self.size if last and self.final and not marker else self.at + start
            if marker or last:
                return marker

    def find(self, markers: Sequence[str]) -> Reading[str]:
        """Move to the next marker and return it. At the end of the answer, return ""."""
        while not (marker := self.scan(markers)) and not self.final:
            yield
        return marker

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take a run of characters, which may be empty."""
        start = self.at
        while True:
            window = self.between(self.at, self.at + WINDOW)
            run = characters.match(window)
            length = run.end() if run else 0
            self.at += length
            if length < len(window) or (self.final and not window):
                return self.between(start, self.at)
            if not window:
                yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        yield from self.span(SPACE)
        return (yield from self.span(characters))

    def exactly(self, text: str) -> Reading[bool]:
        """Take `text` if it comes next."""
        while (found := self.between(self.at, self.at + len(text))) != text:
            if self.final or not text.startswith(found):
                return False
            yield
        self.at += len(text)
        return True

    def accept(self, *literals: str) -> Reading[bool]:
        """Take the first of `literals` that comes next, with any whitespace before its words."""
        start = self.at
        for literal in literals:
            for word in WORD.findall(literal):
                yield from self.span(SPACE)
                if not (yield from self.exactly(word)):
                    break
            else:
                return True
            self.at = start
        return False

    def comes(self, *literals: str) -> Reading[bool]:
        """Like `accept`, but nothing is taken."""
        start = self.at
        found = yield from self.accept(*literals)
        self.at = start
        return found

    def ends(self) -> Reading[bool]:
        """Whether only whitespace is left of the answer."""
        start = self.at
        yield from self.span(SPACE)
        end, self.at = self.at, start
        return end == self.size
