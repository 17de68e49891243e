"""Builds the turns and the tools of a conversation from the messages of any chat protocol."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import msgspec

from pyrite.client.gateway.memory.estimates import Room, size_of
from pyrite.client.gateway.protocols.parts import describe, lines, string
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import ToolCall, Turn

Role = Literal["system", "user", "assistant", "tool"]
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",  # OpenAI's first name for it
}
TURN_BYTES = 64  # counted for each turn, so that there cannot be very many empty ones
MAX_TOOLS = 10_000
_PLAIN_NAME = re.compile(r"[\w.:/-]+")
T = TypeVar("T")


@dataclass(slots=True)
class _Draft:
    role: Role
    call_id: str = ""
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class Conversation:
    def __init__(self) -> None:
        self.room = Room()
        self._drafts: list[_Draft] = []
        self._called = False  # whether the latest assistant turn has calls

    def turns(self) -> list[Turn]:
        return [
            Turn(d.role, "".join(d.text), "".join(d.reasoning), d.calls, d.call_id)
            for d in self._drafts
        ]

    def begin(self, role: Role, call_id: str = "") -> None:
        self.room.take(TURN_BYTES)
        self._drafts.append(_Draft(role, call_id))
        self._called = self._called and role != "assistant"

    def resume_assistant(self) -> None:
        """For a protocol in which reasoning, text and calls are separate items of one turn."""
        if not self._drafts or self._drafts[-1].role != "assistant":
            self.begin("assistant")

    def message(self, role: str, content: Any, newest: bool = False, call_id: str = "") -> None:
        """Begin a turn with this content. A role that templates lack becomes a user's line."""
        known = ROLES.get(role)
        if known == "tool":
            return self.result(call_id, content)
        self.begin(known or "user")
        if role and not known:
            self.write([f"[A message from {role[:40]!r}:]"])
        self.write(lines(content, strict=newest and known != "assistant"))

    def write(self, texts: Iterable[str], lead: str = "") -> None:
        self._append(self._drafts[-1].text, texts, lead)

    def think(self, texts: Iterable[str]) -> None:
        self._append(self._drafts[-1].reasoning, texts)

    def call(self, id: str, name: str, arguments: Any) -> None:
        """Only an assistant's call with a name can go through a template. Others become text."""
        if not name or self._drafts[-1].role != "assistant":
            return self.write([describe("call", {"name": name, "arguments": arguments})])
        self.room.take(len(name) + (size := size_of(arguments)))
        if arguments is not None and not isinstance(arguments, str):
            data = msgspec.json.encode(arguments)
            self.room.take(len(data) - size)  # escapes make it longer
            arguments = data.decode()
        self._drafts[-1].calls.append(ToolCall(id, name, arguments or "{}"))
        self._called = True

    def result(self, call_id: str, content: Any, failed: bool = False) -> None:
        """Some templates refuse a result that follows no call, so that becomes a user's line."""
        if self._called:
            self.begin("tool", call_id)
        else:
            self.begin("user")
            self.write(["[A tool's result:]"])
        self.write(lines(content or "" if failed else content), "Error: " if failed else "")

    def _append(self, pieces: list[str], texts: Iterable[str], lead: str = "") -> None:
        if pieces == [""]:
            pieces.clear()
        gap = ("\n" if pieces else "") + lead
        for text in texts:
            self.room.take(len(gap) + len(text))
            pieces += (gap, text) if gap else (text,)
            gap = "\n"


class Toolset(Generic[T]):
    """The tools on offer, which the items of a conversation may add to and take from."""

    def __init__(self) -> None:
        self._tools: dict[str, tuple[T, str]] = {}
        # For each tool and namespace, when it was last switched and whether on. The empty name
        # stands for all of them. The latest word on a tool holds.
        self._switches: dict[str, tuple[int, bool]] = {"": (0, True)}
        self._clock = itertools.count(1)

    def add(self, name: str, tool: T, namespace: str = "") -> None:
        """A tool that is offered twice keeps its first place and takes its last definition."""
        self._tools[name] = tool, namespace
        self.switch(name, on=True)
        if len(self._tools) > MAX_TOOLS:
            raise PyriteError(
                f"The prompt is too long: it has over {MAX_TOOLS:,} tools. Offer fewer.",
                "context_length",
            )

    def add_from_history(self, name: str, tool: T, namespace: str = "") -> None:
        """Skips a name that the worker might refuse, as it would then refuse the whole thread."""
        if _PLAIN_NAME.fullmatch(name):
            self.add(name, tool, namespace)

    def switch(self, name: str, on: bool) -> None:
        if name:
            self._switches[name] = next(self._clock), on

    def withdraw_all(self) -> None:
        self._switches[""] = next(self._clock), False

    def tools(self) -> dict[str, T]:
        return {
            name: tool
            for name, (tool, namespace) in self._tools.items()
            if max(self._switches.get(key, (0, True)) for key in (name, namespace, ""))[1]
        }


def newest(roles: Sequence[str]) -> int:
    """Where the message that is to be answered is. Agents add instructions after it."""
    spoken = [place for place, role in enumerate(roles) if role and ROLES.get(role) != "system"]
    return spoken[-1] if spoken else len(roles) - 1


def with_roles(messages: list[Any]) -> Iterable[tuple[str, dict[str, Any], bool]]:
    """Each message with its role, and whether it is new. Only a new one can be refused."""
    roles = [string(message, "role") for message in messages]
    first_new = newest(roles)
    for place, (role, message) in enumerate(zip(roles, messages, strict=True)):
        if role not in ROLES and place == len(messages) - 1:
            raise unknown_role(f"messages[{place}]")
        if role or (isinstance(message, dict) and message.get("content")):
            yield role, message, place >= first_new


def unknown_role(where: str) -> PyriteError:
    return PyriteError(
        f"Invalid request: `{where}.role` is missing or unknown. "
        "Use system, developer, user, assistant or tool."
    )
