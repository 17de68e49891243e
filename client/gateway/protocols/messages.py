"""Anthropic's /v1/messages."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, field, json

from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.protocols.body import Body, Effort, Format, Stops, ToolMode, unsupported
from pyrite.client.gateway.protocols.conversation import Conversation, Toolset, with_roles
from pyrite.client.gateway.protocols.parts import listed, string
from pyrite.client.gateway.protocols.reply import Block, BlockReply
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Done
from pyrite.shared.requests import Chat, Generate, Tool

# Claude Code opens its system prompt with a block for Anthropic's accounts. It varies, so with it
# no prefix would be cached, and it is not meant for the model.
BILLING_BLOCK = "x-anthropic-billing-header:"
MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ToolSpec(Struct):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None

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
    messages: list[Any]
    system: str | list[Any] = ""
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
        schema = (self.output_config.format or self.output_format).answer_schema()
        return self.generate(chat, stop=self.stop_sequences, json_schema=schema)

    def chat(self) -> Chat:
        conversation, toolset = Conversation(), Toolset[Tool]()
        for spec in self.tools:
            # The others are Anthropic's own, such as web search, which only its models know.
            if spec.input_schema is not None or spec.type in ("custom", "function"):
                toolset.add(spec.name, spec.tool())
        if self.messages and (system := self._system()):
            conversation.message("system", system)
        for role, message, is_new in with_roles(self.messages):
            _add_message(conversation, role, message, is_new)
            for block in listed(message.get("content")):
                _change_tools(toolset, block)
        turns = conversation.turns()
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise unsupported("a `tool_choice` of type tool with no name", "Name the tool.")
        return Chat(
            turns,
            list(toolset.tools().values()),
            MODES[choice.type],
            choice.name if choice.type == "tool" else "",
            not choice.disable_parallel_tool_use,
            self.reasoning_level(self._effort()),
            continue_last=any(t.role == "assistant" and not t.tool_calls for t in turns[-1:]),
            variables=self.chat_template_kwargs,
        )

    def _system(self) -> list[Any]:
        parts = listed(self.system or None)
        return [part for part in parts if not string(part, "text").startswith(BILLING_BLOCK)]

    def _effort(self) -> Effort | None:
        if self.thinking.type == "disabled":
            switched = self.chat_template_kwargs
            return None if switched.get("enable_thinking") or switched.get("thinking") else "none"
        if (budget := self.thinking.budget_tokens) is not None:
            return "low" if budget < 4096 else "medium" if budget < 16384 else "high"
        return self.output_config.effort


def _add_message(conversation: Conversation, role: str, message: Json, is_new: bool) -> None:
    """Tool results travel inside a user's message here, and templates want them apart."""
    blocks, rest, answered = listed(message.get("content")), [], False
    for block in blocks:
        kind = string(block, "type")
        if kind == "tool_result" and role != "assistant":
            failed, answered = block.get("is_error") is True, True
            conversation.result(string(block, "tool_use_id"), block.get("content"), failed)
        elif kind not in ("thinking", "redacted_thinking", "tool_use"):
            rest.append(block)
    if rest or not answered:
        conversation.message(role, rest, is_new, string(message, "tool_call_id"))
    for block in blocks:
        match block:
            case {"type": "thinking"} if role == "assistant":
                conversation.think([string(block, "thinking")])
            case {"type": "tool_use"}:
                conversation.call(string(block, "id"), string(block, "name"), block.get("input"))


def _change_tools(toolset: Toolset[Tool], block: Any) -> None:
    match block:
        case {"type": "tool_addition", "tool": {"definition": definition}}:
            with suppress(PyriteError):
                tool = convert(definition, ToolSpec).tool()
                toolset.add_from_history(tool.name, tool)
        case {
            "type": "tool_addition" | "tool_removal" as kind,
            "tool": {"type": "tool_reference", "name": str(name)},
        }:
            toolset.switch(name, on=kind == "tool_addition")
        case {"tool_changes": list(changes)}:  # what a compaction replaced
            for change in changes:
                _change_tools(toolset, change)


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
        arguments = json.decode(str(block.text) or "{}")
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
