"""The limit on what is passed to the daemon, checked before any text is copied."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol.upload import MAX_REQUEST_BYTES
from pyrite.shared.sizes import MiB


def too_long() -> PyriteError:
    """An overflow and not a 413, because that is what makes an agent shorten its history."""
    return PyriteError(
        f"The prompt is too long: its text and tools are over {MAX_REQUEST_BYTES // MiB} MiB. "
        "Shorten it.",
        "context_length",
    )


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
