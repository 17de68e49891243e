"""What a request will take in memory, found out before that memory is spent."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple
from starlette.exceptions import HTTPException

from pyrite.client.connection import too_long
from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol.upload import MAX_REQUEST_BYTES

MAX_DEPTH = 64
MAX_VALUES = 500_000
WINDOW = 1 << 16  # a body is scanned this much at a time, so that other threads can run

# The bytes that CPython takes for what each of these marks, not counting a string's characters.
# They are doubled, since what is made of a value lives beside it for a while.
_COSTS = {b"{": 2 * 192, b"[": 2 * 96, b":": 2 * 48, b",": 2 * 32}
_STRING_COST = 2 * 64
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ASTRAL = re.compile(rb"[\xf0-\xff]|\\u[dD]")
# JavaScript agents cut a tool's output in mid-emoji, and then send it with every request.
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)
_OPEN_ESCAPE = re.compile(rb"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z")


def size_of(value: Any) -> int:
    """About how many bytes `value` takes once it is encoded."""
    if isinstance(value, str):
        return 1 + len(value if value.isascii() else value.encode())
    if isinstance(value, dict):
        return 1 + sum(map(size_of, value)) + sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return 1 + sum(map(size_of, value))
    return size_of(astuple(value)) if isinstance(value, Struct) else 5


class Room:
    """Counts the text of one prompt as it is put together.

    Joining needs a check of its own: one emoji makes every character of the result take 4 bytes.
    """

    def __init__(self) -> None:
        self._left = MAX_REQUEST_BYTES

    def take(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise too_long()

    def join(self, texts: Sequence[str]) -> str:
        self.take(sum(map(len, texts)))
        return "".join(texts)


def scan_json(data: memoryview, most: int) -> int:
    """The most memory that `data` and its decoding take at once, until the request is sent.

    Refuses a body that is over a limit, and turns half of a surrogate pair into U+FFFD in place.
    """
    tally, start = _Tally(), 0
    while start < len(data) and tally.depth >= 0:  # the decoder stops at a stray bracket too
        # With these two escapes masked, each backslash begins an escape and each quote counts.
        window = bytes(data[start : start + WINDOW])
        window = window.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")
        if start + WINDOW < len(data) and (cut := _OPEN_ESCAPE.search(window, WINDOW - 11)):
            window = window[: cut.start()]
        for half in _HALF_PAIR.finditer(window):
            data[start + half.start() : start + half.end()] = b"\\ufffd"
        tally.add(window)
        start += len(window)
        if tally.cost(len(data)) > most and tally.text > tally.structure:
            raise too_long()
        if tally.cost(len(data)) > most or tally.values >= MAX_VALUES:
            raise HTTPException(413, "The request holds too many JSON values. Send fewer.")
    return tally.cost(len(data))


class _Tally:
    def __init__(self) -> None:
        self.depth = self.values = 0
        self.structure = self.text = 0  # in bytes of memory
        self._widest = 1
        self._scratch = self._widening = 0  # what the decoder needs for one string at a time
        # The string that is being read: Python stores each character as wide as the widest.
        self._inside = self._escaped = False
        self._length, self._width = 0, 1

    def cost(self, size: int) -> int:
        decoding = size + self._scratch + self._widening
        # The body is gone by the time that its text is joined, and then encoded for the daemon.
        sending = min(size, MAX_REQUEST_BYTES) * (self._widest + 3)
        return self.structure + self.text + max(decoding, sending)

    def add(self, window: bytes) -> None:
        parts = window.split(b'"')
        self._add_structure(b"".join(parts[self._inside :: 2]))
        for place in range(not self._inside, len(parts), 2):
            if place:
                self._length, self._width, self._escaped = 0, 1, False
                self.structure += _STRING_COST
            self._add_text(parts[place])
        self._inside ^= len(parts) % 2 == 0

    def _add_structure(self, skeleton: bytes) -> None:
        brackets = skeleton.translate(None, _NOT_BRACKETS)
        self.values += skeleton.count(b",") + len(brackets) // 2
        self.structure += sum(cost * skeleton.count(mark) for mark, cost in _COSTS.items())
        self.structure += len(skeleton) // 2  # for the digits of long integers
        steps = (1 if bracket in b"[{" else -1 for bracket in brackets)
        depths = list(itertools.accumulate(steps, initial=self.depth))
        if max(depths) > MAX_DEPTH:
            raise PyriteError(f"The request is nested over {MAX_DEPTH} levels deep. Flatten it.")
        self.depth = depths[-1]

    def _add_text(self, part: bytes) -> None:
        self.text -= self._length * self._width
        self._length += len(part)
        self._escaped = self._escaped or b"\\" in part
        if not part.isascii() or b"\\u" in part:
            self._width = 4 if self._width == 4 or _ASTRAL.search(part) else 2
            self._widest = max(self._widest, self._width)
        self.text += self._length * self._width
        if self._escaped:
            self._scratch = max(self._scratch, self._length)
        if self._width > 1:
            self._widening = max(self._widening, self._length * self._width // 2)
