"""The options that the chat protocols spell alike."""

from typing import Literal

from msgspec import Struct

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.protocols.unsupported import unsupported
from pyrite.shared.errors import PyriteError

Level = Literal["none", "low", "medium", "high"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]

LEVELS: dict[Effort | None, Level] = {
    "none": "none",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


class Format(Struct):
    type: str = "text"
    schema: Json | None = None


def reasoning_level(level: Level | None, variables: Json) -> Level | None:
    """`level`, unless the template's own variables switch reasoning on or off."""
    for name, value in variables.items():
        if name in ("enable_thinking", "thinking") and value is not None:
            level = (level or "medium") if value else "none"
    return level


def answer_schema(kind: str, schema: Json | None) -> Json | None:
    if kind == "text":
        return None
    if kind == "json_object":
        return schema or {"type": "object"}
    if kind != "json_schema":
        raise unsupported(f"the format {kind[:40]!r}", "Use text, json_object or json_schema.")
    if schema is None:
        raise PyriteError("The json_schema format needs a `schema`. Add one.")
    return schema
