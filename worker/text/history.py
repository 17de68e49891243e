"""Reshaping a conversation into the messages that a given template can show in full."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any

import msgspec

from pyrite.shared.requests import ToolCall, Turn
from pyrite.worker.text.formats import CallFormat

Message = dict[str, Any]


def to_messages(turns: list[Turn], think: tuple[str, str] | None) -> list[Message]:
    """The turns in the form that templates expect, with results in the order of their calls."""
    messages: list[Message] = []
    calls: list[ToolCall] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        if role != "tool":
            for turn in run:
                messages.append(_message(turn, think))
                calls = turn.tool_calls or calls
            continue
        # Some clients give several calls one id, or none. Their results come in order.
        unanswered: defaultdict[str, deque[tuple[int, str]]] = defaultdict(deque)
        for place, call in enumerate(calls):
            unanswered[call.id].append((place, call.name))
        results = []
        for turn in run:
            waiting = unanswered[turn.tool_call_id]
            place, name = waiting[0] if waiting else (len(calls), "")
            if len(waiting) > 1:  # the last call keeps any further results
                waiting.popleft()
            identity = {"tool_call_id": _short(turn.tool_call_id), "name": name}
            results.append((place, _message(turn, think) | identity))
        messages += [message for _, message in sorted(results, key=itemgetter(0))]
    return messages


def _message(turn: Turn, think: tuple[str, str] | None) -> Message:
    message: Message = {"role": turn.role, "content": turn.content}
    if turn.role != "assistant":
        return message
    reasoning = turn.reasoning
    if think and turn.content.startswith(think[0]) and think[1] in turn.content:
        # Some clients keep reasoning in the text, where escaping would hide it from the template.
        reasoning, _, content = turn.content.removeprefix(think[0]).partition(think[1])
        message["content"] = content.lstrip("\n")
    if reasoning:
        message["reasoning_content"] = reasoning
    if turn.tool_calls:
        message["tool_calls"] = [
            {
                "id": _short(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call.arguments)},
            }
            for call in turn.tool_calls
        ]
    return message


def _short(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits, and no other shows the id."""
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _arguments(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict)
    except (ValueError, RecursionError):
        return {"arguments": text}  # the history may come from another model


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {map_strings(k, change): map_strings(v, change) for k, v in value.items()}
    return value


def merge(messages: list[Message], belong: Callable[[Message, Message], bool]) -> list[Message]:
    """Join each pair of neighbours of one role that `belong` together."""
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1][-1] if groups else {"role": None}
        if last["role"] == message["role"] and "tool_calls" not in last and belong(last, message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        group[0] | group[-1] | {"content": paragraphs(*(each["content"] for each in group))}
        for group in groups
    ]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    result = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            written = form.write([(each["name"], each["arguments"]) for each in functions])
            gap = "\n" if message["content"] and form.separator is None else ""
            message["content"] += gap + written
        elif message["role"] == "tool":
            message["role"] = form.result_role
            if form.result_role == "user":
                message["content"] = f"<tool_response>\n{message['content']}\n</tool_response>"
        result.append(message)
    return result


def for_harmony(messages: list[Message]) -> list[Message]:
    """gpt-oss's template shows one call a message, and gives a result to the latest call."""
    result: list[Message] = []
    later_calls: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result += [message, *later_calls[:1]]
            del later_calls[:1]
            continue
        result += later_calls
        later_calls = []
        thinking = message.get("reasoning_content", "")
        if "tool_calls" in message:
            thoughts = [paragraphs(thinking, message["content"])]
            message, *later_calls = (
                {"role": "assistant", "content": "", "thinking": thought, "tool_calls": [call]}
                for call, thought in zip_longest(message["tool_calls"], thoughts, fillvalue="")
            )
        elif thinking:
            message = message | {"thinking": thinking}
        result.append(message)
    return result + later_calls
