"""The request of OpenAI's /v1/responses. Nothing is stored, so each brings its whole history."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from pyrite.client.gateway.body import Body, Limit
from pyrite.client.gateway.conversation import (
    LEVELS,
    Content,
    Effort,
    Format,
    ToolMode,
    answer_schema,
    text_of,
    tool_call,
)
from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.unsupported import unsupported
from pyrite.shared.requests import Chat, Generate, Tool, ToolCall, Turn

# A custom tool takes free text, and models call only functions: it becomes one of one string.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class Named(Struct):
    type: str
    name: str = ""
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        """The name that the model sees, since templates know no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ToolSpec(Named):
    description: str = ""
    parameters: Json = {}
    format: Json = {}
    tools: list[Json] = []

    def tool(self) -> Tool:
        description = self.description
        if self.type == "function":
            return Tool(self.flat_name, description, self.parameters)
        if grammar := self.format.get("definition"):
            description += f"\n`input` must follow this grammar:\n{grammar}"
        return Tool(self.flat_name, description, CUSTOM_PARAMETERS)


class Item(Named):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    arguments: str = ""
    input: str = ""
    output: Content = ""

    def call(self) -> ToolCall:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return tool_call(self.call_id, self.flat_name, arguments)


class TextOptions(Struct):
    format: Format = field(default_factory=Format)


class Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | list[Json]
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
        turns = [Turn("system", self.instructions)] if self.instructions else []
        items = [{"content": self.input}] if isinstance(self.input, str) else self.input
        for index, fields in enumerate(items):
            _add_item(turns, fields, f"input[{index}]")
        chat = Chat(
            turns,
            [spec.tool() for spec in self.callable_tools()],
            *self._choice(),
            self.parallel_tool_calls,
            LEVELS.get(self.reasoning.effort),
        )
        wanted = self.text.format
        schema = answer_schema(wanted.type, wanted.schema)
        return self.generate(chat, max_tokens=self.max_output_tokens, json_schema=schema)

    def callable_tools(self) -> list[ToolSpec]:
        return list(_flatten(self.tools, None))

    def _choice(self) -> tuple[ToolMode, str]:
        if isinstance(self.tool_choice, str):
            return self.tool_choice, ""
        choice = convert(self.tool_choice, Named, "tool_choice")
        if choice.type not in ("function", "custom") or not choice.name:
            raise unsupported("this `tool_choice`", "Use auto, none, required or one function.")
        return "required", choice.flat_name


def _flatten(tools: list[Json], namespace: str | None) -> Iterator[ToolSpec]:
    """Leaves out the tools that OpenAI would run itself, such as web search."""
    for fields in tools:
        if fields.get("type") in ("function", "custom", "namespace"):
            spec = convert(fields | {"namespace": namespace}, ToolSpec, "tool")
            if not spec.name:
                raise unsupported("a tool with no `name`", "Put it beside `type` on this route.")
            yield from _flatten(spec.tools, spec.flat_name) if spec.type == "namespace" else [spec]


def _add_item(turns: list[Turn], fields: Json, where: str) -> None:
    match fields.get("type") or ("message" if "content" in fields else "item_reference"):
        case "message":
            item = convert(fields, Item, where)
            if item.role == "assistant":
                turn = _assistant(turns)
                turn.content += ("\n" if turn.content else "") + text_of(item.content)
            else:
                role = "system" if item.role == "developer" else item.role
                turns.append(Turn(role, text_of(item.content)))
        case "reasoning":
            item = convert(fields, Item, where)
            if reasoning := text_of(item.content or item.summary):
                _assistant(turns).reasoning += reasoning
        case "function_call" | "custom_tool_call":
            _assistant(turns).tool_calls.append(convert(fields, Item, where).call())
        case "function_call_output" | "custom_tool_call_output":
            item = convert(fields, Item, where)
            turns.append(Turn("tool", text_of(item.output, True), tool_call_id=item.call_id))
        case kind:
            raise unsupported(
                f"{kind!r:.40} items", "Send the messages, calls and outputs themselves."
            )


def _assistant(turns: list[Turn]) -> Turn:
    """Reasoning, text and calls are separate items here, and one turn in a template."""
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    return turns[-1]
