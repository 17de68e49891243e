"""What the service answers to a request. Every request ends, in its answer or in `Failure`."""

from typing import Literal

from msgspec import Struct

from pyrite.shared.errors import Code
from pyrite.shared.protocol.wire import Message
from pyrite.shared.requests import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class Accepted(Message):
    """The request is valid and fits the context. It may still wait for its turn."""

    prompt_tokens: int


class Progress(Message):
    """Sent for each layer of prefill, and about once a second while the request is queued."""

    done: int  # cached tokens included
    total: int
    waiting: bool = False  # the worker is busy with other requests


class Candidate(Struct):
    token: int
    piece: bytes  # may hold part of a character
    logprob: float | None  # None for the first token of an echoed prompt


class TokenLogprobs(Struct):
    chosen: Candidate
    top: list[Candidate]


class Delta(Message):
    """Sent for each token, so it is empty while text is held back. A tool call comes whole."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    logprobs: list[TokenLogprobs] = []


class Done(Message):
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prefill_seconds: float  # until the first token was chosen
    decode_seconds: float  # from then on, so it covers `completion_tokens - 1` steps
    stop: str | None = None  # the stop string that ended the answer


class Tokens(Message):
    tokens: list[int]


class Forgotten(Message):
    pass


class Failure(Message):
    code: Code
    message: str


Event = Accepted | Progress | Delta | Done | Tokens | Forgotten | Failure
