"""llama.cpp's /infill."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import Lazy, Text
from pyrite.client.gateway.memory.estimates import Room
from pyrite.client.gateway.protocols.body import LARGEST, Body
from pyrite.client.gateway.protocols.reply import ProtocolReply, kept_bytes
from pyrite.shared.events import Delta, Done
from pyrite.shared.requests import Generate, Infill


class Extra(Struct):
    text: str
    filename: str = "tmp"


class InfillBody(Body, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[Extra] = []
    prompt: str = ""  # the current line, up to the cursor
    n_indent: Annotated[int, Meta(ge=0)] = 0
    t_max_predict_ms: float = 0
    response_fields: list[str] = []

    def request(self) -> Generate:
        files = [(extra.filename, extra.text) for extra in self.input_extra]
        prefix = Room().join([self.input_prefix, self.prompt])
        prompt = Infill(prefix, self.input_suffix, files, min(self.n_indent, LARGEST))
        seconds = self.t_max_predict_ms / 1000
        return self.generate(prompt, max_seconds=seconds if seconds > 0 else None)


class InfillReply(ProtocolReply[InfillBody]):
    def __init__(self, body: InfillBody, model: str) -> None:
        super().__init__(body, model)
        self._text = Text()
        shape = self._result("", Done("stop", 0, 0, 0, 0.0, 0.0))
        paths = dict.fromkeys(path for path in body.response_fields if len(path) < 64)
        self._paths = [path for path in paths if _lookup(shape, path) is not None]

    def keep(self, delta: Delta) -> None:
        self._text.add(delta.text)
        self.nbytes += kept_bytes(delta)

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.text:
            yield {"content": delta.text, "stop": False}

    def keep_alive(self) -> Json:
        return {"content": "", "stop": False}

    def finish(self, done: Done) -> Iterator[Json]:
        yield self._result("", done)

    def whole(self, done: Done) -> Json:
        result = self._result(self._text.value(), done)
        return {path: _lookup(result, path) for path in self._paths} or result

    def _result(self, content: str | Lazy, done: Done) -> Json:
        word = done.stop or ""
        ended = "limit" if done.finish_reason == "length" else "word" if word else "eos"
        return {
            "content": content,
            "stop": True,
            "stop_type": ended,
            "stopping_word": word,
            "model": self.model,
            "truncated": False,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_predicted": done.completion_tokens,
            "tokens_cached": done.cached_tokens,
            "timings": {
                "cache_n": done.cached_tokens,
                **_timing("prompt", done.prompt_tokens - done.cached_tokens, done.prefill_seconds),
                **_timing("predicted", max(done.completion_tokens - 1, 0), done.decode_seconds),
                "predicted_n": done.completion_tokens,
            },
        }


def _timing(name: str, steps: int, seconds: float) -> Json:
    return {
        f"{name}_n": steps,
        f"{name}_ms": round(seconds * 1000, 3),
        f"{name}_per_token_ms": round(seconds * 1000 / steps, 3) if steps else 0.0,
        f"{name}_per_second": round(steps / seconds, 3) if seconds else 0.0,
    }


def _lookup(value: Any, path: str) -> Any:
    for name in path.split("/"):
        value = value.get(name) if isinstance(value, dict) else None
    return value
