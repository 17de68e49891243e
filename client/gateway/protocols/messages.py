"""The request of Anthropic's /v1/messages."""

from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, field

from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.protocols.body import Body, Stops
from pyrite.client.gateway.protocols.conversation import Conversation, with_roles
from pyrite.client.gateway.protocols.offer import Offer
from pyrite.client.gateway.protocols.options import (
    LEVELS,
    Effort,
    Format,
    Level,
    ToolMode,
    answer_schema,
    reasoning_level,
)
from pyrite.client.gateway.protocols.parts import listed, string
from pyrite.client.gateway.protocols.unsupported import unsupported
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Generate, Tool

# Claude Code opens its system prompt with a block for Anthropic's accounts. It varies, so with it
# no prefix would be cached, and it is not meant for the model.
BILLING_BLOCK = "x-anthropic-billing-header:"
MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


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
        wanted = self.output_config.format or self.output_format
        schema = answer_schema(wanted.type, wanted.schema)
        return self.generate(chat, stop=self.stop_sequences, json_schema=schema)

    def chat(self) -> Chat:
        conversation, offer = Conversation(), Offer[Tool]()
        for spec in self.tools:
            if not spec.is_vendors:
                offer.add(spec.name, spec.tool())
        if self.messages and (system := self._system()):
            conversation.message("system", system)
        for role, message, is_new in with_roles(self.messages):
            _add_message(conversation, role, message, is_new)
            for block in listed(message.get("content")):
                _change_tools(offer, block)
        turns = conversation.turns()
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise unsupported("a `tool_choice` of type tool with no name", "Name the tool.")
        return Chat(
            turns,
            list(offer.tools().values()),
            MODES[choice.type],
            choice.name if choice.type == "tool" else "",
            not choice.disable_parallel_tool_use,
            reasoning_level(self._reasoning(), self.chat_template_kwargs),
            continue_last=any(t.role == "assistant" and not t.tool_calls for t in turns[-1:]),
            variables=self.chat_template_kwargs,
        )

    def _system(self) -> list[Any]:
        parts = listed(self.system or None)
        return [part for part in parts if not string(part, "text").startswith(BILLING_BLOCK)]

    def _reasoning(self) -> Level | None:
        if self.thinking.type == "disabled":
            switched = self.chat_template_kwargs
            return None if switched.get("enable_thinking") or switched.get("thinking") else "none"
        if (budget := self.thinking.budget_tokens) is not None:
            return "low" if budget < 4096 else "medium" if budget < 16384 else "high"
        return LEVELS.get(self.output_config.effort)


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


def _change_tools(offer: Offer[Tool], block: Any) -> None:
    match block:
        case {"type": "tool_addition", "tool": {"definition": definition}}:
            with suppress(PyriteError):
                tool = convert(definition, ToolSpec).tool()
                offer.add_from_history(tool.name, tool)
        case {
            "type": "tool_addition" | "tool_removal" as kind,
            "tool": {"type": "tool_reference", "name": str(name)},
        }:
            offer.switch(name, on=kind == "tool_addition")
        case {"tool_changes": list(changes)}:  # what a compaction replaced
            for change in changes:
                _change_tools(offer, change)
