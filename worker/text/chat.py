"""A conversation as prompt text.

Templates silently skip what they do not know. So at start-up we render a few probes to learn what
this one can show, and reshape each conversation to fit.
"""

import re
from collections.abc import Callable
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from msgspec.structs import replace

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Tool, ToolCall, Turn
from pyrite.worker.text import history
from pyrite.worker.text.calls import NAME
from pyrite.worker.text.formats import FORMATS, HARMONY, PROMPTED, CallFormat, to_json
from pyrite.worker.text.history import Message
from pyrite.worker.text.jinja import compile_template
from pyrite.worker.text.parser import Parser, Shape

THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
CUT = "\ufdd2"  # a noncharacter, to find where a template puts the end of a message
MAX_TURNS = 10_000  # a template is slow, and all other requests wait while it runs

SYSTEM = Turn("system", "probe-system")
USER = Turn("user", "probe-user")
ANSWER = Turn("assistant", "probe-answer")
CALL = Turn("assistant", tool_calls=[ToolCall("1", "probe_call", '{"key": "value"}')])
RESULT = Turn("tool", "probe-result", tool_call_id="1")
TOOL = Tool("probe_tool", "A probe.", {"type": "object", "properties": {}})


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str], escape: Callable[[str], str]) -> None:
        self._render = compile_template(source, tokens)
        self._escape = escape
        self._think = next((tags for tags in THINK_TAGS if tags[1] in source), None)
        fitting = (
            form for form in FORMATS if form.signature in source and self._uses(form, source)
        )
        self.form = next(fitting, PROMPTED)
        listed = TOOL.name in self._probe([USER], tools=_functions([TOOL]))
        self._lists_tools = listed and self.form is not PROMPTED
        self._keeps_system = {
            "user": self._shows([SYSTEM, USER]),
            # Mistral's puts the system prompt in the last message, and only if that is the user's.
            "other": self._shows([SYSTEM, USER, ANSWER]),
        }
        self._keeps_later_system = self._shows([USER, ANSWER, SYSTEM, USER])
        self._keeps_repeats = self._shows([USER, USER, ANSWER, ANSWER, USER])
        before, _, self.after_answer = self._probe([USER, ANSWER]).partition(ANSWER.content)
        lead = before.removeprefix(self._probe([USER], add_generation_prompt=True))
        self._lead = lead if lead.isspace() else ""

    def render(self, chat: Chat) -> str:
        try:
            _validate(chat)
            messages, variables = self._prepare(chat)
        except RecursionError as error:
            raise PyriteError(
                "A tool's schema or call is nested too deeply. Flatten it."
            ) from error
        if not chat.continue_last:
            return self._render(messages=messages, add_generation_prompt=True, **variables)
        messages[-1]["content"] += CUT
        text = self._render(messages=messages, add_generation_prompt=False, **variables)
        if CUT not in text:
            raise PyriteError(
                "The model's chat template cannot continue this assistant message. Leave it out."
            )
        return text.rpartition(CUT)[0]

    def boundaries(self, chat: Chat, text: str) -> list[int]:
        """Where in `text` another conversation, and this one's next turn, will start to differ."""
        system = list(takewhile(lambda turn: turn.role == "system", chat.turns))
        others = [[*system, Turn("user", CUT)]] if system or chat.tools else []
        others.append(chat.turns[:-1] if chat.continue_last else chat.turns)
        positions = []
        for turns in filter(None, others):
            messages, variables = self._prepare(replace(chat, turns=turns))
            other = self._try(messages, **variables)
            positions.append(len(commonprefix([text, other])))  # noqa: RUF071
        return positions

    def shape(self, chat: Chat, text: str) -> Shape:
        """What the answer to `chat`, rendered as `text`, may hold."""
        offered = [] if chat.tool_choice == "none" else chat.tools
        must_call = chat.tool_choice == "required"
        forced = chat.tool_name if must_call else ""
        think, lead, thinking = self._think, self._lead, False
        if chat.continue_last:
            think, lead = None, ""
        elif think and text.rstrip().endswith(think[1]):
            lead = "\n" if text.endswith(think[1]) else ""
            think = None
        elif think:
            thinking = text.rstrip().endswith(think[0])
        return Shape(
            self.form,
            tools={tool.name: tool.parameters for tool in offered if forced in ("", tool.name)},
            must_call=must_call,
            only_one=bool(forced) or not chat.parallel_tool_calls,
            think=think,
            thinking=thinking,
            think_tokens=think is not None and self._escape(think[1]) != think[1],
            lead=lead,
            started=chat.turns[-1].content if chat.continue_last else None,
        )

    def _prepare(self, chat: Chat) -> tuple[list[Message], dict[str, Any]]:
        tools = _functions([] if chat.tool_choice == "none" else chat.tools)
        messages = history.to_messages(chat.turns, self._think)
        messages, tools = history.map_strings([messages, tools], self._escape)
        messages = history.merge(
            messages, lambda _, second: second["role"] == "system" or "tool_calls" in second
        )
        if self.form.result_role:
            messages = history.with_calls_as_text(messages, self.form)
        elif self.form is HARMONY:
            messages = history.for_harmony(messages)
        messages = self._place_system(messages, tools)
        if not self._keeps_repeats:
            messages = history.merge(messages, lambda first, _: first["role"] != "tool")
        variables = self._reasoning_variables(chat)
        return messages, variables | {"tools": tools if tools and self._lists_tools else None}

    def _place_system(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        if tools and not self._lists_tools:
            listing = self.form.describe([tool["function"] for tool in tools])
            system = history.paragraphs(system or "", listing)
        elif tools and system is not None:
            system = history.paragraphs(system, self.form.reminder)
        if not self._keeps_later_system:
            messages = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
        if system is None:
            return messages
        last = "user" if messages and messages[-1]["role"] == "user" else "other"
        if self._keeps_system[last]:
            return [{"role": "system", "content": system}, *messages]
        start = history.merge([{"role": "user", "content": system}, *messages[:1]], lambda *_: True)
        return start + messages[1:]

    def _reasoning_variables(self, chat: Chat) -> dict[str, Any]:
        if chat.reasoning is None:
            return {}
        wanted = chat.reasoning != "none"
        variables: dict[str, Any] = {"enable_thinking": wanted, "thinking": wanted}
        effort = "low" if self.form is HARMONY and not wanted else chat.reasoning
        if self._probe([USER], reasoning_effort=effort):  # some refuse the levels that they lack
            variables["reasoning_effort"] = effort
        return variables

    def _uses(self, form: CallFormat, source: str) -> bool:
        """Whether the template's own way to write a call is one that `form` reads back."""
        if form is HARMONY:
            return "to=functions.probe_call" in self._probe([USER, CALL, RESULT])
        if form.result_role:
            return re.split("(?<=>)", form.opening)[0] in source
        text = self._probe([USER, CALL, RESULT]).partition(RESULT.content)[0]
        parts = Parser(Shape(form, {"probe_call": {}})).feed(text, final=True)
        return any(part.tool_calls for part in parts)

    def _shows(self, turns: list[Turn]) -> bool:
        """Whether the template shows all of these turns, in their order."""
        pattern = ".*".join(turn.content for turn in turns)
        return re.search(pattern, self._probe(turns), re.DOTALL) is not None

    def _probe(self, turns: list[Turn], **variables: Any) -> str:
        return self._try(history.to_messages(turns, None), **variables)

    def _try(self, messages: list[Message], **variables: Any) -> str:
        defaults = {"tools": None, "add_generation_prompt": False}
        try:
            return self._render(messages=messages, **defaults | variables)
        except PyriteError:
            return ""


def _functions(tools: list[Tool]) -> list[Message]:
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters or {"type": "object", "properties": {}},
            },
        }
        for tool in tools
    ]


def _validate(chat: Chat) -> None:
    if not chat.turns:
        raise PyriteError("The conversation is empty. Send at least one message.")
    if len(chat.turns) > MAX_TURNS:
        raise PyriteError(
            f"The prompt is too long: {len(chat.turns):,} messages, and the limit is "
            f"{MAX_TURNS:,}. Shorten it.",
            "context_length",
        )
    if chat.continue_last and (chat.turns[-1].role != "assistant" or chat.turns[-1].tool_calls):
        raise PyriteError("Only an assistant's text can be continued. End the messages with one.")
    names: set[str] = set()
    for tool in chat.tools:
        if not tool.name or not NAME.fullmatch(tool.name):
            raise PyriteError(
                f"A model cannot call a tool named {tool.name!r:.80}. Use letters, digits, _ and -."
            )
        if tool.name in names:
            raise PyriteError(f"Two tools are named {tool.name!r:.80}. Rename one.")
        try:
            to_json(tool.parameters)
        except (ValueError, TypeError) as error:
            raise PyriteError(
                f"The parameters of {tool.name!r:.80} are not JSON: {error}. Correct them."
            ) from error
        names.add(tool.name)
    if chat.tool_choice == "required" and not names:
        raise PyriteError("A tool call is required, but there are no tools. Send a function.")
    if chat.tool_name and chat.tool_name not in names:
        raise PyriteError(f"The chosen tool {chat.tool_name!r:.80} is not among the tools. Add it.")
