"""What OpenAI's /v1/completions and /v1/chat/completions share."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct, field

from pyrite.client.gateway.body import Body
from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.options import answer_schema
from pyrite.client.gateway.reply import Reply
from pyrite.shared.events import Candidate, Delta, Done


class StreamOptions(Struct):
    include_usage: bool = False


class NamedSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    type: str = "text"
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # llama.cpp's spelling


class ChoiceBody(Body, kw_only=True):
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    response_format: ResponseFormat = field(default_factory=ResponseFormat)

    def schema(self) -> Json | None:
        wanted = self.response_format
        return answer_schema(wanted.type, (wanted.json_schema or wanted).schema)


B = TypeVar("B", bound=ChoiceBody)


class ChoiceReply(Reply[B]):
    """An answer that is one choice in an envelope."""

    trailer = b"data: [DONE]\n\n"
    chunk_object = whole_object = "text_completion"

    def __init__(self, body: B, model: str) -> None:
        super().__init__(body, model)
        self.deltas: list[Delta] = []

    def content(self, delta: Delta, streamed: bool) -> Json:
        """The protocol's own fields of a choice."""
        raise NotImplementedError

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs:
            self.deltas.append(delta)
            yield self.chunk(self.content(delta, streamed=True))

    def keep_alive(self) -> Json:
        return self.chunk(self.content(Delta(), streamed=True))

    def finish(self, done: Done) -> Iterator[Json]:
        yield self.chunk(self.content(Delta(), streamed=True), done.finish_reason)
        if self.body.stream_options.include_usage:
            yield self.chunk({}) | {"choices": [], "usage": _usage(done)}

    def whole(self, done: Done) -> Json:
        joined = Delta(
            "".join(delta.text for delta in self.deltas),
            "".join(delta.reasoning for delta in self.deltas),
            [call for delta in self.deltas for call in delta.tool_calls],
            [entry for delta in self.deltas for entry in delta.logprobs],
        )
        chunk = self.chunk(self.content(joined, streamed=False), done.finish_reason)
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
