"""The tools on offer, which the items of a conversation may add to and take from."""

import itertools
import re
from typing import Generic, TypeVar

from pyrite.shared.errors import PyriteError

T = TypeVar("T")
MAX_TOOLS = 10_000
_PLAIN_NAME = re.compile(r"[\w.:/-]+")


class Offer(Generic[T]):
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
