"""The answer of Anthropic's /v1/messages."""

from collections.abc import Iterator

import msgspec

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.protocols.messages import MessagesBody
from pyrite.client.gateway.protocols.reply import Block, BlockReply
from pyrite.shared.events import Done

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply(BlockReply[MessagesBody]):
    id_prefix = "msg_"

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": self._message([], usage)}

    def opened(self, index: int, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": _content(block)}

    def extended(self, index: int, block: Block, piece: str) -> Json:
        delta = {
            "text": {"type": "text_delta", "text": piece},
            "reasoning": {"type": "thinking_delta", "thinking": piece},
            "call": {"type": "input_json_delta", "partial_json": piece},
        }[block.kind]
        return {"type": "content_block_delta", "index": index, "delta": delta}

    def closed(self, index: int, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": index}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def finish(self, done: Done) -> Iterator[Json]:
        yield from self.end_block()
        yield {"type": "message_delta", "delta": _ending(done), "usage": _usage(done)}
        yield {"type": "message_stop"}

    def whole(self, done: Done) -> Json:
        content = [_content(block) for block in self.blocks]
        return self._message(content, _usage(done)) | _ending(done)

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }


def _content(block: Block) -> Json:
    if call := block.call:
        arguments = msgspec.json.decode(str(block.text) or "{}")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text.value(), "signature": ""}
    return {"type": "text", "text": block.text.value()}


def _ending(done: Done) -> Json:
    if done.finish_reason == "stop" and done.stop is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": done.stop}
    return {"stop_reason": STOP_REASONS[done.finish_reason], "stop_sequence": None}


def _usage(done: Done) -> Json:
    """Unlike OpenAI, Anthropic leaves cached tokens out of the input's count."""
    return {
        "input_tokens": done.prompt_tokens - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": done.completion_tokens,
    }
