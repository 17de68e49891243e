"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from pyrite.client.gateway.body import Alternatives, Limit
from pyrite.client.gateway.choices import ChoiceBody, ChoiceReply, token_text
from pyrite.client.gateway.conversation import (
    LEVELS,
    Content,
    Effort,
    Level,
    ToolMode,
    text_of,
    tool_call,
)
from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.unsupported import unsupported
from pyrite.shared.events import Candidate, Delta
from pyrite.shared.requests import Chat, Generate, Tool, ToolCall, Turn


class Function(Struct):
    name: str
    description: str = ""
    parameters: Json = {}
    arguments: str | Json = ""  # an object, in a history that began on Ollama


class Call(Struct):
    function: Function
    id: str = ""

    def call(self) -> ToolCall:
        return tool_call(self.id, self.function.name, self.function.arguments)


class ToolSpec(Struct):
    """A tool on offer, or the one that `tool_choice` names."""

    type: str = "function"
    function: Function | None = None

    def tool(self) -> Tool:
        if (function := self.function) is None:
            fix = 'Write it as {"type": "function", "function": {"name": ...}}.'
            raise unsupported("a tool with no `function` on this route", fix)
        return Tool(function.name, function.description, function.parameters)


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = []
    tool_call_id: str = ""

    def turn(self) -> Turn:
        return Turn(
            "system" if self.role == "developer" else self.role,
            text_of(self.content, from_tool=self.role == "tool"),
            self.reasoning_content or self.reasoning,
            [call.call() for call in self.tool_calls],
            self.tool_call_id,
        )


class ChatBody(ChoiceBody, kw_only=True):
    messages: list[Message]
    tools: list[ToolSpec] = []
    tool_choice: ToolMode | ToolSpec = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False

    def request(self) -> Generate:
        chat = Chat(
            [message.turn() for message in self.messages],
            [spec.tool() for spec in self.tools if spec.type in ("function", "custom")],
            *self._choice(),
            self.parallel_tool_calls,
            self._reasoning(),
            self.continue_final_message,
        )
        return self.generate(
            chat,
            max_tokens=self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=self.schema(),
        )

    def _choice(self) -> tuple[ToolMode, str]:
        if isinstance(self.tool_choice, str):
            return self.tool_choice, ""
        if self.tool_choice.function is None:
            raise unsupported("this `tool_choice`", "Use auto, none, required or one function.")
        return "required", self.tool_choice.function.name

    def _reasoning(self) -> Level | None:
        level = LEVELS.get(self.reasoning_effort)
        for name, value in self.chat_template_kwargs.items():
            if name not in ("enable_thinking", "thinking"):
                raise unsupported(f"the template variable {name!r:.40}")
            level = (level or "medium") if value else "none"
        return level


class ChatReply(ChoiceReply[ChatBody]):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._calls_sent = 0

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def content(self, delta: Delta, streamed: bool) -> Json:
        calls = [_call(call) for call in delta.tool_calls]
        if streamed:
            calls = [{"index": i, **call} for i, call in enumerate(calls, self._calls_sent)]
            self._calls_sent += len(calls)
        fields = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
        message: Json = {name: value for name, value in fields.items() if value}
        if not streamed:
            message = {"role": "assistant", "content": None if calls else "", **message}
        content: Json = {"delta" if streamed else "message": message}
        if self.body.logprobs and (delta.logprobs or not streamed):
            entries = [
                _token(entry.chosen) | {"top_logprobs": [_token(token) for token in entry.top]}
                for entry in delta.logprobs
            ]
            content["logprobs"] = {"content": entries, "refusal": None}
        return content


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _token(token: Candidate) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.piece)}
