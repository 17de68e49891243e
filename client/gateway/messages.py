"""Anthropic's /v1/messages."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from pyrite.client.gateway.body import Body, Stops
from pyrite.client.gateway.conversation import (
    LEVELS,
    Content,
    Effort,
    Format,
    Level,
    Part,
    ToolMode,
    answer_schema,
    text_of,
    tool_call,
)
from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.reply import Block, BlockReply
from pyrite.client.gateway.unsupported import unsupported
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Done
from pyrite.shared.requests import Chat, Generate, Tool, Turn

# Claude Code opens its system prompt with a block for Anthropic's accounts. It varies, so with it
# no prefix would be cached, and it is not meant for the model.
BILLING_BLOCK = "x-anthropic-billing-header:"
MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class InputBlock(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False
    source: Any = None
    tool: Any = None


class Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[InputBlock]

    def turns(self) -> Iterator[Turn]:
        """Tool results travel inside a user's message here, and templates want them apart."""
        if isinstance(self.content, str):
            yield Turn(self.role, self.content)
            return
        turn, parts, results = Turn(self.role), [], []
        for block in self.content:
            if block.type == "tool_result":
                result = ("Error: " if block.is_error else "") + text_of(block.content, True)
                results.append(Turn("tool", result, tool_call_id=block.tool_use_id))
            elif block.type == "tool_use":
                turn.tool_calls.append(tool_call(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                turn.reasoning += block.thinking
            else:
                parts.append(_as_part(block))
        turn.content = text_of(parts)
        yield from results
        if parts or not results:
            yield turn


def _as_part(block: InputBlock) -> Part:
    match block.type, block.source or block.tool:
        case "document", {"type": "text", "data": str(text)}:
            return Part(text=text)
        case "tool_addition", {"type": "tool_reference", "name": str(name)}:
            return Part("tool_reference", tool_name=name)
    return block


class ToolSpec(Struct):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None

    @property
    def is_vendors(self) -> bool:
        """One that Anthropic defines or runs, such as web search. Only its models know those."""
        return self.input_schema is None and self.type not in ("custom", "function")

    def tool(self) -> Tool:
        if self.input_schema is None:
            raise unsupported("a tool with no `input_schema`", "Put it beside the tool's `name`.")
        return Tool(self.name, self.description, self.input_schema)


class ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Struct):
    type: str = "disabled"
    budget_tokens: int | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(Body, kw_only=True):
    messages: list[Message]
    system: Content = ""
    stop_sequences: Stops | None = None
    tools: list[ToolSpec] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking = field(default_factory=Thinking)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: Format = field(default_factory=Format)

    def request(self) -> Generate:
        chat = self.chat()
        if chat.turns and chat.turns[-1].tool_calls:
            raise PyriteError("The last message calls a tool. Add a message with its tool_result.")
        wanted = self.output_config.format or self.output_format
        schema = answer_schema(wanted.type, wanted.schema)
        return self.generate(chat, stop=self.stop_sequences, json_schema=schema)

    def chat(self) -> Chat:
        turns = [turn for message in self.messages for turn in message.turns()]
        if turns and (system := self._system()):
            turns.insert(0, Turn("system", system))
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise unsupported("a `tool_choice` of type tool with no name", "Name the tool.")
        return Chat(
            turns,
            [spec.tool() for spec in self.tools if not spec.is_vendors],
            MODES[choice.type],
            choice.name if choice.type == "tool" else "",
            not choice.disable_parallel_tool_use,
            self._reasoning(),
            continue_last=any(t.role == "assistant" and not t.tool_calls for t in turns[-1:]),
        )

    def _system(self) -> str:
        system = self.system
        if isinstance(system, list):
            system = [part for part in system if not part.text.startswith(BILLING_BLOCK)]
        return text_of(system)

    def _reasoning(self) -> Level | None:
        if self.thinking.type == "disabled":
            return "none"
        if (budget := self.thinking.budget_tokens) is not None:
            return "low" if budget < 4096 else "medium" if budget < 16384 else "high"
        return LEVELS.get(self.output_config.effort)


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
        arguments = msgspec.json.decode(block.text or "{}")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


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
