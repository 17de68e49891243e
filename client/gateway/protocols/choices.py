"""What OpenAI's /v1/completions and /v1/chat/completions share."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct, field

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import Lazy, Text
from pyrite.client.gateway.memory.spool import Spool
from pyrite.client.gateway.protocols.body import Body, Format
from pyrite.client.gateway.protocols.reply import ProtocolReply, kept_bytes
from pyrite.shared.events import Candidate, Delta, Done, TokenLogprobs
from pyrite.shared.requests import ToolCall


class StreamOptions(Struct):
    include_usage: bool = False


class NamedSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Format):
    json_schema: NamedSchema | None = None  # llama.cpp's clients send `schema` beside `type`


class ChoiceBody(Body, kw_only=True):
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    response_format: ResponseFormat = field(default_factory=ResponseFormat)

    def schema(self) -> Json | None:
        wanted = self.response_format
        return Format(wanted.type, (wanted.json_schema or wanted).schema).answer_schema()


B = TypeVar("B", bound=ChoiceBody)


class ChoiceReply(ProtocolReply[B]):
    """An answer that is one choice in an envelope."""

    trailer = b"data: [DONE]\n\n"
    chunk_object = whole_object = "text_completion"

    def __init__(self, body: B, model: str) -> None:
        super().__init__(body, model)
        self._include_usage = body.stream_options.include_usage
        self._text, self._reasoning, self._scores = Text(), Text(), Spool()
        self._calls: list[ToolCall] = []

    def content(self, delta: Delta) -> Json:
        """The protocol's own fields of a choice in a stream."""
        raise NotImplementedError

    def whole_content(self, text: str | Lazy, reasoning: str | Lazy, calls: list[ToolCall]) -> Json:
        """The same for the unstreamed answer, whose logprobs are in `scores`."""
        raise NotImplementedError

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs:
            yield self.chunk(self.content(delta))

    def keep(self, delta: Delta) -> None:
        self._text.add(delta.text)
        self._reasoning.add(delta.reasoning)
        self._calls += delta.tool_calls
        before = self._scores.nbytes
        if delta.logprobs:
            self._scores.put(Delta(logprobs=delta.logprobs))
        self.nbytes += kept_bytes(delta) + self._scores.nbytes - before

    def scores(self) -> Iterator[TokenLogprobs]:
        return (entry for delta in self._scores for entry in delta.logprobs)

    def keep_alive(self) -> Json:
        return self.chunk(self.content(Delta()))

    def finish(self, done: Done) -> Iterator[Json]:
        yield self.chunk(self.content(Delta()), done.finish_reason)
        if self._include_usage:
            yield self.chunk({}) | {"choices": [], "usage": _usage(done)}

    def whole(self, done: Done) -> Json:
        content = self.whole_content(self._text.value(), self._reasoning.value(), self._calls)
        chunk = self.chunk(content, done.finish_reason)
        return chunk | {"object": self.whole_object, "usage": _usage(done)}

    def chunk(self, content: Json, finish_reason: str | None = None) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_object,
            "created": self.created,
            "model": self.model,
            "choices": [{"index": 0, "logprobs": None, **content, "finish_reason": finish_reason}],
        }


def token_text(token: Candidate) -> str:
    """Parts of characters are spelled out, as OpenAI does, so that no two tokens look alike."""
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)


def _usage(done: Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.completion_tokens,
        "total_tokens": done.prompt_tokens + done.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
    }
