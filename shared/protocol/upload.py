"""How a large request reaches the daemon: its client asks for room before it sends.

ZeroMQ takes in whatever every client sends at once, so only the senders can keep to a budget.
"""

from contextlib import suppress

import msgspec
import xxhash

from pyrite.shared.protocol.wire import Message
from pyrite.shared.requests import Chat, Prompt

SMALL_BYTES = 32 << 10  # a request up to this size is sent without asking
MAX_REQUEST_BYTES = 4 << 20  # about a million tokens of text
MARK_BYTES = 1024  # the bytes of a prompt between two of its marks
MAX_MARKS = 2048  # this limit keeps an `Upload` small

# A schema may hold values that JSON lacks. The worker refuses those, and here they do not matter.
_encode = msgspec.json.Encoder(enc_hook=repr).encode


class Upload(Message):
    """Answered by `Proceed`, or by `Failure`. The client's next frame is then the request."""

    nbytes: int
    marks: list[int]  # of its prompt, since the daemon never decodes a large request


class Proceed(Message):
    pass


class Waiting(Message):
    """Sent until a request is accepted. Only a send tells the daemon that a client has gone."""


def prompt_marks(prompt: Prompt) -> list[int]:
    """Hashes of ever longer prefixes. The daemon has no tokenizer, so these are of bytes."""
    parts = (
        [(prompt.tools, prompt.turns[:1]), *prompt.turns[1:]]
        if isinstance(prompt, Chat)
        else [prompt]
    )
    digest, marks = xxhash.xxh3_64(), []
    with suppress(RecursionError):  # the worker refuses a schema that is so deep
        for part in map(_encode, parts):
            for start in range(0, len(part), MARK_BYTES):
                digest.update(part[start : start + MARK_BYTES])
                marks.append(digest.intdigest())
    return marks[:MAX_MARKS]
