"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.encoding import Lazy, lazy_list
from pyrite.client.gateway.protocols.body import Alternatives, Effort, Limit, ToolMode, unsupported
from pyrite.client.gateway.protocols.choices import ChoiceBody, ChoiceReply, token_text
from pyrite.client.gateway.protocols.conversation import Conversation, Toolset, with_roles
from pyrite.client.gateway.protocols.parts import describe, lines, listed, string
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Candidate, Delta, TokenLogprobs
from pyrite.shared.requests import Chat, Generate, Tool, ToolCall


class ToolSpec(Struct):
    """A tool on offer, or the one that `tool_choice` names."""

    type: str = "function"
    function: Tool | None = None

    def tool(self) -> Tool:
        if self.function is None:
            fix = 'Write it as {"type": "function", "function": {"name": ...}}.'
            raise unsupported("a tool with no `function` on this route", fix)
        return self.function


class ChatBody(ChoiceBody, kw_only=True):
    messages: list[Any]
    tools: list[ToolSpec] = []
    tool_choice: ToolMode | ToolSpec = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False

    def request(self) -> Generate:
        conversation, toolset = Conversation(), Toolset[Tool]()
        for spec in self.tools:
            if spec.type in ("function", "custom"):
                tool = spec.tool()
                toolset.add(tool.name, tool)
        for role, message, is_new in with_roles(self.messages):
            _add_message(conversation, role, message, is_new)
            for fields in listed(message.get("tools")):  # as Kimi's and DeepSeek's clients send
                with suppress(PyriteError):
                    tool = convert(fields, ToolSpec).tool()
                    toolset.add_from_history(tool.name, tool)
        chat = Chat(
            conversation.turns(),
            list(toolset.tools().values()),
            *self._choice(),
            self.parallel_tool_calls,
            self.reasoning_level(self.reasoning_effort),
            self.continue_final_message,
            self.chat_template_kwargs,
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


def _add_message(conversation: Conversation, role: str, message: Json, is_new: bool) -> None:
    content = message.get("content")
    if content is None:
        content = string(message, "refusal")
    conversation.message(role, content, is_new, string(message, "tool_call_id"))
    if role != "assistant":
        return
    conversation.think(lines(message.get("reasoning_content") or message.get("reasoning")))
    if legacy := message.get("function_call"):
        _add_call(conversation, {"function": legacy})
    for call in listed(message.get("tool_calls")):
        _add_call(conversation, call)


def _add_call(conversation: Conversation, call: Any) -> None:
    match call:
        case {"function": {"name": str(name)} as function}:
            conversation.call(string(call, "id"), name, function.get("arguments"))
        case {"custom": {"name": str(name)} as custom}:
            conversation.call(string(call, "id"), name, {"input": custom.get("input")})
        case dict():
            conversation.write([describe(string(call, "type") or "call", call)])


class ChatReply(ChoiceReply[ChatBody]):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._logprobs = body.logprobs
        self._calls_sent = 0

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def content(self, delta: Delta) -> Json:
        numbered = enumerate(delta.tool_calls, self._calls_sent)
        calls = [{"index": index, **_call(call)} for index, call in numbered]
        self._calls_sent += len(calls)
        content = {"delta": _message(delta.text, delta.reasoning, calls)}
        if self._logprobs and delta.logprobs:
            content["logprobs"] = {"content": list(map(_entry, delta.logprobs)), "refusal": None}
        return content

    def whole_content(self, text: str | Lazy, reasoning: str | Lazy, calls: list[ToolCall]) -> Json:
        message = _message(text, reasoning, list(map(_call, calls)))
        content = {"message": {"role": "assistant", "content": None if calls else "", **message}}
        if self._logprobs:
            entries = lazy_list(map(_entry, self.scores()))
            content["logprobs"] = {"content": entries, "refusal": None}
        return content


def _message(text: str | Lazy, reasoning: str | Lazy, calls: list[Json]) -> Json:
    fields = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _entry(entry: TokenLogprobs) -> Json:
    return _token(entry.chosen) | {"top_logprobs": [_token(token) for token in entry.top]}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _token(token: Candidate) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.piece)}
