"""The request of OpenAI's /v1/responses. Nothing is stored, so each brings its whole history."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.protocols.body import Body, Effort, Format, Limit, ToolMode, unsupported
from pyrite.client.gateway.protocols.conversation import ROLES, Conversation, newest, unknown_role
from pyrite.client.gateway.protocols.parts import describe, left_out, lines, string
from pyrite.client.gateway.protocols.responses_tools import ToolSpec, flat_name, offered
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Generate


class TextOptions(Struct):
    format: Format = field(default_factory=Format)


class Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | list[Any]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: ToolMode | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Limit | None = None
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: Reasoning = field(default_factory=Reasoning)
    metadata: Json = {}
    include: list[str] = []
    prompt: Any = None

    def request(self) -> Generate:
        if self.prompt is not None:
            raise unsupported("a stored `prompt`", "Send its text as `instructions`.")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("logprobs on this route", "Use /v1/chat/completions.")
        conversation = self._conversation()
        effort = self._setting("reasoning", "effort", Reasoning).effort
        chat = Chat(
            conversation.turns(),
            [spec.tool(name, conversation.room) for name, spec in self.callable_tools().items()],
            *self._choice(),
            self.parallel_tool_calls,
            self.reasoning_level(effort),
            variables=self.chat_template_kwargs,
        )
        schema = self._setting("text", "format", TextOptions).format.answer_schema()
        return self.generate(chat, max_tokens=self.max_output_tokens, json_schema=schema)

    def callable_tools(self) -> dict[str, ToolSpec]:
        return offered(self.tools, self._items())

    def _items(self) -> list[Any]:
        return [{"content": self.input}] if isinstance(self.input, str) else self.input

    def _conversation(self) -> Conversation:
        conversation, items = Conversation(), self._items()
        if self.instructions:
            conversation.message("system", self.instructions)
        roles = [_role(item) for item in items]
        if items and _kind(items[-1]) in ("item_reference", ""):
            raise unsupported(
                "a last item that is an item_reference or no object", "Send it whole."
            )
        if items and _kind(items[-1]) == "message" and roles[-1] not in ROLES:
            raise unknown_role(f"input[{len(items) - 1}]")
        first_new = newest(roles)
        for place, item in enumerate(items):
            _add_item(conversation, item, roles[place], place >= first_new)
        return conversation

    def _setting(self, name: str, key: str, kind: type) -> Any:
        """The request's own, unless an item of the history has changed it in a way we know."""
        setting = getattr(self, name)
        for item in self._items():
            if _kind(item) == "configuration_update" and isinstance(item.get(name), dict):
                with suppress(PyriteError):
                    update: Any = convert(item[name], kind)
                    if isinstance(update, TextOptions):
                        update.format.answer_schema()  # raises if it is of an unknown type
                    setting = update if key in item[name] else setting
        return setting

    def _choice(self) -> tuple[ToolMode, str]:
        if isinstance(self.tool_choice, str):
            return self.tool_choice, ""
        name = flat_name(self.tool_choice)
        if self.tool_choice.get("type") not in ("function", "custom") or not name:
            raise unsupported("this `tool_choice`", "Use auto, none, required or one function.")
        return "required", name


def _kind(item: Any) -> str:
    if not isinstance(item, dict):
        return ""
    untyped = "message" if "content" in item or "role" in item else "item_reference"
    return string(item, "type") or untyped


def _role(item: Any) -> str:
    """Who speaks in an item. It is empty for one that only informs or sets something up."""
    kind = _kind(item)
    if kind == "message":
        return string(item, "role") or "user"
    if kind.endswith("_output"):
        return "tool"
    return "assistant" if kind.endswith("_call") or kind in ("reasoning", "program") else ""


def _add_item(conversation: Conversation, item: Any, role: str, is_new: bool) -> None:
    kind, call_id = _kind(item), string(item, "call_id")
    if kind == "reasoning":
        if any(thoughts := list(lines(item.get("content") or item.get("summary")))):
            conversation.resume_assistant()
            conversation.think(thoughts)
    elif role == "assistant":
        conversation.resume_assistant()
        _add_assistants(conversation, kind, item)
    elif kind == "message":
        conversation.message(role, item.get("content"), is_new, call_id)
    elif role == "tool":
        conversation.result(call_id, item.get("output", item.get("result")))
    elif kind and item.get("content"):  # such as a message from another agent
        conversation.message(string(item, "author") or kind, item["content"])
    elif "compaction" in kind and item.get("encrypted_content"):
        conversation.message("user", left_out(kind))


def _add_assistants(conversation: Conversation, kind: str, item: Json) -> None:
    call_id = string(item, "call_id")
    if kind == "message":
        conversation.write(lines(item.get("content")))
    elif kind == "function_call":
        conversation.call(call_id, flat_name(item), item.get("arguments"))
    elif kind == "custom_tool_call":
        conversation.call(call_id, flat_name(item), {"input": item.get("input") or ""})
    else:  # a tool that the vendor defines, whose result may be in the same item
        conversation.write([describe(kind, item)])
        conversation.write(lines(item.get("output")))
