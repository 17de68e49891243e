"""JSON that is written a piece at a time, so that a long answer is never in memory as a whole."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from pyrite.client.gateway.http_connection import PIECE_BYTES

_GAP = b"\0"  # where a lazy value goes. JSON never has this byte.
_SEPARATORS = [(each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029"]
SLICE_BYTES = 2048  # of text, which escapes can make six times as long

Lazy = Callable[[], Iterator[bytes]]  # a value inside an answer, whose JSON is made as it is sent


class Text:
    """Text that grows by tokens. As UTF-8 it takes a fifteenth of what a list of them would."""

    def __init__(self) -> None:
        self._data = bytearray()

    def __str__(self) -> str:
        return self._data.decode()

    def add(self, piece: str) -> None:
        self._data += piece.encode()

    def value(self) -> str | Lazy:
        """The text as it is now, for a place in an answer."""
        size = len(self._data)

        def string() -> Iterator[bytes]:
            starts = range(0, size, SLICE_BYTES)
            slices = (bytes(self._data[at : min(at + SLICE_BYTES, size)]) for at in starts)
            yield b'"'
            yield from (encode(text)[1:-1] for text in codecs.iterdecode(slices, "utf-8"))
            yield b'"'

        return str(self) if size <= SLICE_BYTES else string


def lazy_list(items: Iterable[Any]) -> Lazy:
    def array() -> Iterator[bytes]:
        yield b"["
        for place, item in enumerate(items):
            yield b"," * bool(place) + encode(item)
        yield b"]"

    return array


def verbatim(data: bytes) -> Lazy:
    """A value that is already encoded."""
    return lambda: (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))


def encode(value: Any, hook: Callable[[Any], Any] | None = None) -> bytes:
    data = msgspec.json.encode(value, enc_hook=hook)
    # Some clients split lines as Python's `splitlines` does, which JSON does not expect.
    for separator, escape in _SEPARATORS:
        data = data.replace(separator, escape)
    return data


def pieces(value: Any) -> Iterator[bytes]:
    later: list[Lazy] = []

    def put_off(lazy: Lazy) -> msgspec.Raw:
        later.append(lazy)
        return msgspec.Raw(_GAP)

    first, *rest = encode(value, put_off).split(_GAP)
    yield first
    for lazy, after in zip(later, rest, strict=True):
        yield from lazy()
        yield after


def gathered(small: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces that are worth a write. Only the last may be short."""
    batch = bytearray()
    for piece in small:
        batch += piece
        while len(batch) >= PIECE_BYTES:
            yield bytes(batch[:PIECE_BYTES])
            del batch[:PIECE_BYTES]
    yield bytes(batch)
