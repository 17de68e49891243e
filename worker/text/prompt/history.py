"""Reshaping a conversation into the messages that a given template can show in full."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, zip_longest
from typing import Any

from pyrite.shared.requests import ToolCall, Turn
from pyrite.worker.text.parsing.argument_types import json_or_text
from pyrite.worker.text.parsing.call_formats import CallFormat

Message = dict[str, Any]
NO_RESULT = "This call has no result."
MAX_DEPTH = 32  # of a call's arguments; templates recurse into them


def to_messages(turns: list[Turn], think: tuple[str, str] | None) -> list[Message]:
    """The turns in the form that templates expect."""
    messages: list[Message] = []
    calls: list[ToolCall] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        if role == "tool":
            messages += _results(calls, list(run))
            continue
        calls = []
        group: list[Message] = []
        for turn in run:
            calls += turn.tool_calls
            (group if calls else messages).append(_message(turn, think))
        # Some clients send each call of a turn, and its text, as a message of its own.
        messages += [_joined(group)] if group else []
    return messages


def _results(calls: list[ToolCall], turns: list[Turn]) -> list[Message]:
    """One result for each call, in their order, since templates pair them by position.

    Templates refuse or garble a result whose call is not just before it, so the user says that.
    """
    # Some clients give several calls one id, or none. Their results come in order.
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.id].append(place)
    texts: list[list[str]] = [[] for _ in calls]
    strays: deque[str] = deque()
    for turn in turns:
        waiting = places[turn.tool_call_id]
        (texts[waiting[0]] if waiting else strays).append(turn.content)
        if len(waiting) > 1:  # the last call keeps any further results
            waiting.popleft()
    results = []
    for call, found in zip(calls, texts, strict=True):
        content = paragraphs(*found) if found else strays.popleft() if strays else NO_RESULT
        identity = {"tool_call_id": _short(call.id), "name": call.name}
        results.append({"role": "tool", "content": content} | identity)
    return results + [{"role": "user", "content": f"A tool's result:\n{text}"} for text in strays]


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
    """The history may come from another model, so the arguments may be any text."""
    value = json_or_text(text.strip() or "{}")
    return (
        value if isinstance(value, dict) and not _deeper(value, MAX_DEPTH) else {"arguments": text}
    )


def _deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper(item, depth - 1) for item in items)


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
    return [_joined(group) for group in groups]


def _joined(group: list[Message]) -> Message:
    message = group[0] | group[-1]
    for key in message.keys() & {"content", "reasoning_content"}:
        message[key] = paragraphs(*(each.get(key, "") for each in group))
    if "tool_calls" in message:
        message["tool_calls"] = [call for each in group for call in each.get("tool_calls", [])]
    return message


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


def with_user_first(messages: list[Message]) -> list[Message]:
    """For a template that insists on a user's message, which an agent may have trimmed away."""
    start = int(messages[0]["role"] == "system")
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def as_dialogue(messages: list[Message], form: CallFormat) -> list[Message]:
    """What the strictest template takes: plain text from the user and the assistant in turn."""
    plain = [
        {"role": "assistant" if each["role"] == "assistant" else "user", "content": each["content"]}
        for each in with_calls_as_text(with_user_first(messages), replace(form, result_role="user"))
    ]
    return merge(plain, lambda *_: True)


def for_harmony(messages: list[Message]) -> list[Message]:
    """gpt-oss's template shows one call a message, and gives a result to the latest call.

    The reasoning that led to a call is dropped once the model has given an answer.
    """
    answers = (
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and "tool_calls" not in message
    )
    last_answer = max(answers, default=0)
    result: list[Message] = []
    later_calls: list[Message] = []
    for place, message in enumerate(messages):
        if message["role"] == "tool":
            result += [message, *later_calls[:1]]
            del later_calls[:1]
            continue
        result += later_calls
        later_calls = []
        thinking = message.get("reasoning_content", "")
        if "tool_calls" in message:
            thoughts = [paragraphs(thinking, message["content"])] if place >= last_answer else []
            message, *later_calls = (
                {"role": "assistant", "content": "", "thinking": thought, "tool_calls": [call]}
                for call, thought in zip_longest(message["tool_calls"], thoughts, fillvalue="")
            )
        elif thinking:
            message = message | {"thinking": thinking}
        result.append(message)
    return result + later_calls
