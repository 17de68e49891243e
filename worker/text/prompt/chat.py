"""A conversation as prompt text.

Templates silently skip what they do not know. So at start-up we render a few probes to learn what
this one can show, and reshape each conversation to fit.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from msgspec.structs import replace

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Tool, ToolCall, Turn
from pyrite.worker.text.parsing.call_formats import FORMATS, HARMONY, PROMPTED, CallFormat
from pyrite.worker.text.parsing.parser import Parser, Shape
from pyrite.worker.text.prompt import history, offered
from pyrite.worker.text.prompt.history import Message
from pyrite.worker.text.prompt.jinja import Template

THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
CUT = "\ufdd2"  # a noncharacter, to find where a template puts the end of a message
MAX_TURNS = 10_000  # a template is slow
SUPPLIED = {"messages", "tools", "add_generation_prompt"}

SYSTEM = Turn("system", "probe-system")
USER = Turn("user", "probe-user")
ANSWER = Turn("assistant", "probe-answer")
CALL = Turn("assistant", tool_calls=[ToolCall("1", "probe_call", '{"key": "value"}')])
RESULT = Turn("tool", "probe-result", tool_call_id="1")
TOOL = Tool("probe_tool", "A probe.", {"type": "object", "properties": {}})


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str], escape: Callable[[str], str]) -> None:
        self._template = Template(source, tokens)
        self._escape = escape
        self._think = next((tags for tags in THINK_TAGS if tags[1] in source), None)
        fitting = (
            form for form in FORMATS if form.signature in source and self._uses(form, source)
        )
        self.form = next(fitting, PROMPTED)
        listed = TOOL.name in self._probe([USER], tools=offered.functions([TOOL]))
        self._lists_tools = listed and self.form != PROMPTED
        self._keeps_system = {
            "user": self._shows([SYSTEM, USER]),
            # Mistral's puts the system prompt in the last message, and only if that is the user's.
            "other": self._shows([SYSTEM, USER, ANSWER]),
            "none": self._shows([SYSTEM]),
        }
        self._keeps_later_system = self._shows([USER, ANSWER, SYSTEM, USER])
        self._keeps_repeats = self._shows([USER, USER, ANSWER, ANSWER, USER])
        before, _, self.after_answer = self._probe([USER, ANSWER]).partition(ANSWER.content)
        lead = before.removeprefix(self._probe([USER], add_generation_prompt=True))
        self._lead = lead if lead.isspace() else ""

    def render(self, chat: Chat) -> str:
        try:
            _validate(chat)
            if not chat.continue_last:
                return self._render(chat, add_generation_prompt=True)
            last = replace(chat.turns[-1], content=chat.turns[-1].content + CUT)
            marked = replace(chat, turns=[*chat.turns[:-1], last])
            text = self._render(marked, add_generation_prompt=False)
        except RecursionError as error:
            raise PyriteError(
                "A tool's schema or a template's variable is nested too deeply. Flatten it."
            ) from error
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
            with suppress(PyriteError):
                other = self._render(replace(chat, turns=turns), add_generation_prompt=False)
                positions.append(len(commonprefix([text, other])))  # noqa: RUF071
        return positions

    def shape(self, chat: Chat, text: str) -> Shape:
        """What the answer to `chat`, rendered as `text`, may hold."""
        tools = [] if chat.tool_choice == "none" else chat.tools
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
            tools={tool.name: tool.parameters for tool in tools if forced in ("", tool.name)},
            must_call=must_call,
            only_one=bool(forced) or not chat.parallel_tool_calls,
            think=think,
            thinking=thinking,
            think_tokens=think is not None and self._escape(think[1]) != think[1],
            lead=lead,
            started=chat.turns[-1].content if chat.continue_last else None,
        )

    def _render(self, chat: Chat, add_generation_prompt: bool) -> str:
        """An agent resends its history, so one refusal would end its thread. Try plainer forms."""
        messages, tools = self._prepare(chat)
        variables = self._variables(chat) | {"add_generation_prompt": add_generation_prompt}
        refusals = []
        for attempt in self._attempts(messages, tools):
            try:
                return self._template.render(variables | attempt)
            except PyriteError as error:
                refusals.append(error)
        raise refusals[0]

    def _attempts(self, messages: list[Message], tools: list[Message]) -> Iterator[dict[str, Any]]:
        yield {"messages": messages, "tools": tools or None}
        tools = [
            tool if self._probe([USER], tools=[tool]) else offered.with_schema_as_text(tool)
            for tool in tools
        ]
        for plainer in (
            messages,
            history.with_user_first(messages),
            history.as_dialogue(messages, self.form),
        ):
            yield {"messages": plainer, "tools": tools or None}

    def _prepare(self, chat: Chat) -> tuple[list[Message], list[Message]]:
        """The messages and the tools to give to the template."""
        tools = offered.functions([] if chat.tool_choice == "none" else chat.tools)
        messages = history.to_messages(chat.turns, self._think)
        messages, tools = history.map_strings([messages, tools], self._escape)
        messages = history.merge(
            messages, lambda _, second: second["role"] == "system" or "tool_calls" in second
        )
        if self.form.result_role:
            messages = history.with_calls_as_text(messages, self.form)
        elif self.form == HARMONY:
            messages = history.for_harmony(messages)
        messages = self._place_system(messages, tools)
        if not self._keeps_repeats:
            messages = history.merge(messages, lambda first, _: first["role"] != "tool")
        return messages, tools if self._lists_tools else []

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
        last = "none" if not messages else "user" if messages[-1]["role"] == "user" else "other"
        if self._keeps_system[last]:
            return [{"role": "system", "content": system}, *messages]
        start = history.merge([{"role": "user", "content": system}, *messages[:1]], lambda *_: True)
        return start + messages[1:]

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """The request's own variables are more exact than its level of reasoning, so they win."""
        taken = SUPPLIED | self._template.reserved
        own = {
            name: history.map_strings(value, self._escape)
            for name, value in chat.variables.items()
            if name not in taken and not name.endswith("_token")
        }
        return self._reasoning_variables(chat) | own

    def _reasoning_variables(self, chat: Chat) -> dict[str, Any]:
        if chat.reasoning is None:
            return {}
        wanted = chat.reasoning != "none"
        variables: dict[str, Any] = {"enable_thinking": wanted, "thinking": wanted}
        effort = "low" if self.form == HARMONY and not wanted else chat.reasoning
        if self._probe([USER], reasoning_effort=effort):  # some refuse the levels that they lack
            variables["reasoning_effort"] = effort
        return variables

    def _uses(self, form: CallFormat, source: str) -> bool:
        """Whether the template's own way to write a call is one that `form` reads back."""
        if form == HARMONY:
            return "to=functions.probe_call" in self._probe([USER, CALL, RESULT])
        if form.result_role:
            return re.split("(?<=>)", form.opening)[0] in source
        text = self._probe([USER, CALL, RESULT]).partition(RESULT.content)[0]
        parts = Parser(Shape(form, {"probe_call": {}})).feed(text, final=True)
        # The parser is lenient, so it would also read a call that has another opening.
        opens = "".join(form.opening.split()) in "".join(text.split())
        return opens and any(part.tool_calls for part in parts)

    def _shows(self, turns: list[Turn]) -> bool:
        """Whether the template shows all of these turns, in their order."""
        pattern = ".*".join(turn.content for turn in turns)
        return re.search(pattern, self._probe(turns), re.DOTALL) is not None

    def _probe(self, turns: list[Turn], **variables: Any) -> str:
        defaults = {"tools": None, "add_generation_prompt": False}
        messages = history.to_messages(turns, None)
        try:
            return self._template.render(defaults | variables | {"messages": messages})
        except PyriteError:
            return ""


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
    offered.check_tools(chat)
