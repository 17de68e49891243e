"""How the service's events become one protocol's answer.

A reply is fed the same events whether or not it is streamed. Streamed, the client gets what
each step returns; unstreamed, it gets `whole`, which is built from the same state.
"""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import msgspec

from pyrite.client.gateway.decoding import Json
from pyrite.shared.events import Delta, Done
from pyrite.shared.requests import ToolCall

B = TypeVar("B")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Reply(Generic[B]):
    id_prefix = ""
    named_events = False  # each event's `type` is also its name in the stream
    trailer = b""

    def __init__(self, body: B, model: str) -> None:
        self.body = body
        self.model = model
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        return iter(())

    def add(self, delta: Delta) -> Iterator[Json]:
        raise NotImplementedError

    def keep_alive(self) -> Json:
        """An event that changes nothing. Some clients ignore comments and some fail on them."""
        raise NotImplementedError

    def finish(self, done: Done) -> Iterator[Json]:
        raise NotImplementedError

    def fail(self, error: Json) -> Json:
        """The event for an error that comes after the headers."""
        return error

    def whole(self, done: Done) -> Json:
        raise NotImplementedError

    def frame(self, event: Json) -> bytes:
        name = f"event: {event['type']}\n".encode() if self.named_events else b""
        # Some clients split lines as Python's `splitlines` does, which JSON does not expect.
        data = msgspec.json.encode(event)
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        return b"%bdata: %b\n\n" % (name, data)


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply[B]):
    """For protocols whose answer is a list of blocks, of which only the last is open."""

    named_events = True

    def __init__(self, body: B, model: str) -> None:
        super().__init__(body, model)
        self.blocks: list[Block] = []
        self._open = False

    def add(self, delta: Delta) -> Iterator[Json]:
        pieces: list[tuple[Any, str]] = [("reasoning", delta.reasoning), ("text", delta.text)]
        for kind, piece in pieces:
            if piece:
                if not self._open or self.blocks[-1].kind != kind:
                    yield from self._begin(Block(kind))
                yield self._extend(piece)
        for call in delta.tool_calls:
            yield from self._begin(Block("call", call))
            yield self._extend(call.arguments)
            yield from self.end_block()

    def end_block(self) -> Iterator[Json]:
        if self._open:
            self._open = False
            yield from self.closed(len(self.blocks) - 1, self.blocks[-1])

    def _begin(self, block: Block) -> Iterator[Json]:
        yield from self.end_block()
        self.blocks.append(block)
        self._open = True
        yield from self.opened(len(self.blocks) - 1, block)

    def _extend(self, piece: str) -> Json:
        self.blocks[-1].pieces.append(piece)
        return self.extended(len(self.blocks) - 1, self.blocks[-1], piece)

    def opened(self, index: int, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def extended(self, index: int, block: Block, piece: str) -> Json:
        raise NotImplementedError

    def closed(self, index: int, block: Block) -> Iterator[Json]:
        raise NotImplementedError
