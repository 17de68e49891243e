"""The answer of OpenAI's /v1/responses."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.exceptions import HTTPException

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import Lazy, encode, verbatim
from pyrite.client.gateway.memory.estimates import size_of
from pyrite.client.gateway.protocols.reply import Block, BlockReply
from pyrite.client.gateway.protocols.responses import ResponsesBody
from pyrite.shared.events import Delta, Done
from pyrite.shared.protocol.upload import MAX_REQUEST_BYTES
from pyrite.shared.requests import ToolCall

# For each type of item: the stem of its events' names, and the field that holds its text.
STREAMS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
)


class ResponsesReply(BlockReply[ResponsesBody]):
    id_prefix = "resp_"

    def __init__(self, body: ResponsesBody, model: str) -> None:
        super().__init__(body, model)
        self._tools = {
            name: (spec.type, spec.name, spec.namespace)
            for name, spec in body.callable_tools().items()
            if spec.namespace or spec.type == "custom"
        }
        echoed = {name: getattr(body, name) for name in ECHOED}
        if size_of(echoed) > MAX_REQUEST_BYTES:
            raise HTTPException(
                413, "The request's `tools` and `metadata` are too large. Send less."
            )
        encoded = {name: encode(value) for name, value in echoed.items()}
        self._echoed = {name: verbatim(data) for name, data in encoded.items()}
        self.nbytes += sum(map(len, encoded.values()))
        self.nbytes += sum(400 + 8 * len(name) for name in self._tools)
        self._sequence = itertools.count()
        self._tokens = self._reasoning_tokens = 0
        self._cut: Block | None = None  # the block in which the tokens ran out

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def add(self, delta: Delta) -> Iterator[Json]:
        self._tokens += 1
        if delta.reasoning:
            self._reasoning_tokens = self._tokens
        return super().add(delta)

    def opened(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty: Json = {STREAMS[item["type"]][1]: ""} if block.call else {"content": []}
        yield self._event("output_item.added", output_index=index, item=item | empty)
        if not block.call:
            yield self._about("content_part.added", index, item, part=item["content"][0])

    def extended(self, index: int, block: Block, piece: str) -> Json:
        item = self._item(block, text="")
        stem, name = STREAMS[item["type"]]
        return self._about(f"{stem}.delta", index, item, delta=item.get(name, piece))

    def closed(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block)
        stem, name = STREAMS[item["type"]]
        yield self._about(f"{stem}.done", index, item, **{name: item.get(name, block.text.value())})
        if not block.call:
            yield self._about("content_part.done", index, item, part=item["content"][0])
        yield self._event("output_item.done", output_index=index, item=item)

    def finish(self, done: Done) -> Iterator[Json]:
        self._note_cut(done)
        yield from self.end_block()
        response = self.whole(done)
        yield self._event(response["status"], response=response)

    def fail(self, error: Json) -> Json:
        cause = error["error"]
        cause = {"code": cause["code"] or "server_error", "message": cause["message"]}
        # The `error` beside it makes OpenAI's libraries raise, and not end as if all were well.
        response = self._response("failed") | {"error": cause}
        return self._event("failed", response=response, error=cause)

    def whole(self, done: Done) -> Json:
        self._note_cut(done)
        cut = done.finish_reason == "length"
        reasoning_tokens = min(self._reasoning_tokens, done.completion_tokens)
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": done.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": done.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": done.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": done.prompt_tokens + done.completion_tokens,
            },
        }

    def _note_cut(self, done: Done) -> None:
        if done.finish_reason == "length" and self.blocks and not self.blocks[-1].call:
            self._cut = self.blocks[-1]

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "truncation": "disabled",
        } | self._echoed

    def _item(self, block: Block, text: str | Lazy | None = None) -> Json:
        text = block.text.value() if text is None else text
        status = {"status": "incomplete" if block is self._cut else "completed"}
        if block.call:
            return {"id": f"fc_{block.id}", **status, **self._call(block.call)}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": text}
            item: Json = {"id": f"rs_{block.id}", "type": "reasoning", "summary": []}
        else:
            part = {"type": "output_text", "text": text, "annotations": []}
            item = {"id": f"msg_{block.id}", "type": "message", "role": "assistant"}
        return {**item, **status, "content": [part]}

    def _call(self, call: ToolCall) -> Json:
        kind, name, namespace = self._tools.get(call.name, ("function", call.name, ""))
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            text = msgspec.json.decode(call.arguments).get("input")
            text = text if isinstance(text, str) else call.arguments
            return {"type": "custom_tool_call", **item, "input": text}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def _about(self, kind: str, index: int, item: Json, **fields: Any) -> Json:
        if "content" in item:
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=item["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}
