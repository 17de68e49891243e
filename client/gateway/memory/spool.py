"""A queue of deltas, packed: a token with 20 alternatives takes 350 bytes instead of 3,000."""

import struct
from collections import deque
from collections.abc import Iterator

import msgspec

from pyrite.shared.events import Candidate, Delta, TokenLogprobs
from pyrite.shared.requests import ToolCall

PAGE_BYTES = 32 << 10
MAX_CHARACTERS = 4096  # in one delta; an echoed prompt is cut into several
_LENGTH = struct.Struct("<I")
# The text, the reasoning, the calls, and for each token the pieces and their logprobs.
_Packed = tuple[str, str, list[ToolCall], list[tuple[list[bytes], list[float | None]]]]
_decoder = msgspec.msgpack.Decoder(_Packed)


class Spool:
    """Tokens' ids are not kept, since no protocol shows them."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._pages: deque[bytearray] = deque()

    def __iter__(self) -> Iterator[Delta]:
        """Everything, for a spool from which nothing is taken."""
        for page in self._pages:
            at = 0
            while at < len(page):
                delta, at = _unpack(page, at)
                yield delta

    def put(self, delta: Delta) -> None:
        *earlier, last = range(0, len(delta.text) or 1, MAX_CHARACTERS)
        for at in earlier:
            self._append((delta.text[at : at + MAX_CHARACTERS], "", [], []))
        rows = ((entry.chosen, *entry.top) for entry in delta.logprobs)
        scores = [([each.piece for each in row], [each.logprob for each in row]) for row in rows]
        self._append((delta.text[last:], delta.reasoning, delta.tool_calls, scores))

    def take(self) -> Delta | None:
        if not self._pages:
            return None
        delta, end = _unpack(self._pages[0], 0)
        del self._pages[0][:end]
        self.nbytes -= end
        if not self._pages[0]:
            self._pages.popleft()
        return delta

    def _append(self, packed: _Packed) -> None:
        if not self._pages or len(self._pages[-1]) >= PAGE_BYTES:
            if self._pages:
                self._pages[-1] = self._pages[-1].copy()  # without the room that it had to grow
            self._pages.append(bytearray())
        data = msgspec.msgpack.encode(packed)
        self._pages[-1] += _LENGTH.pack(len(data)) + data
        self.nbytes += _LENGTH.size + len(data)


def _unpack(page: bytearray, at: int) -> tuple[Delta, int]:
    start = at + _LENGTH.size
    end = start + _LENGTH.unpack_from(page, at)[0]
    text, reasoning, calls, scores = _decoder.decode(page[start:end])
    rows = ([Candidate(0, *pair) for pair in zip(*row, strict=True)] for row in scores)
    return Delta(text, reasoning, calls, [TokenLogprobs(row[0], row[1:]) for row in rows]), end
