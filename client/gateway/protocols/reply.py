"""How the service's events become one protocol's answer.

Streamed, the client gets the events that `start`, `add` and `finish` return. Unstreamed, the same
deltas go to `keep`, and it gets `whole`. A reply copies what it needs of the request, which may be
large, and counts in `nbytes` all that it keeps.
"""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import Text, pieces
from pyrite.client.gateway.protocols.body import Body
from pyrite.shared.events import Delta, Done
from pyrite.shared.requests import ToolCall

B = TypeVar("B", bound=Body)
BLOCK_BYTES = 2048  # a block's or a call's objects, and those that show it in the last event


def kept_bytes(delta: Delta) -> int:
    """For its text and calls. A call's arguments are decoded for some protocols."""
    calls = sum(BLOCK_BYTES + 16 * len(call.arguments) for call in delta.tool_calls)
    return calls + 2 * len((delta.text + delta.reasoning).encode())


class ProtocolReply(Generic[B]):
    id_prefix = ""
    named_events = False  # each event's `type` is also its name in the stream
    trailer = b""

    def __init__(self, body: B, model: str) -> None:
        self.stream = body.stream
        self.nbytes = 0
        self.model = model
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        return iter(())

    def add(self, delta: Delta) -> Iterator[Json]:
        raise NotImplementedError

    def keep(self, delta: Delta) -> None:
        """This is enough for a protocol whose `add` keeps the answer."""
        list(self.add(delta))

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

    def frame(self, event: Json) -> Iterator[bytes]:
        yield f"event: {event['type']}\ndata: ".encode() if self.named_events else b"data: "
        yield from pieces(event)
        yield b"\n\n"


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None
    text: Text = field(default_factory=Text)
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class BlockReply(ProtocolReply[B]):
    """For protocols whose answer is a list of blocks, of which only the last is open."""

    named_events = True

    def __init__(self, body: B, model: str) -> None:
        super().__init__(body, model)
        self.blocks: list[Block] = []
        self._open = False

    def add(self, delta: Delta) -> Iterator[Json]:
        self.nbytes += kept_bytes(delta)
        texts: list[tuple[Any, str]] = [("reasoning", delta.reasoning), ("text", delta.text)]
        for kind, piece in texts:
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
        self.nbytes += BLOCK_BYTES
        self._open = True
        yield from self.opened(len(self.blocks) - 1, block)

    def _extend(self, piece: str) -> Json:
        self.blocks[-1].text.add(piece)
        return self.extended(len(self.blocks) - 1, self.blocks[-1], piece)

    def opened(self, index: int, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def extended(self, index: int, block: Block, piece: str) -> Json:
        raise NotImplementedError

    def closed(self, index: int, block: Block) -> Iterator[Json]:
        raise NotImplementedError
