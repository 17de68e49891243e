"""The pieces of a conversation that the chat protocols spell alike."""

from typing import Literal

import msgspec
from msgspec import Struct

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.unsupported import unsupported
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import ToolCall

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
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Format(Struct):
    type: str = "text"
    schema: Json | None = None


class Part(Struct):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    tool_name: str = ""


Content = str | list[Part]


def text_of(content: Content, from_tool: bool = False) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, from_tool) for part in content)


def _part_text(part: Part, from_tool: bool) -> str:
    if part.type in TEXT_TYPES:
        return part.text or part.refusal
    if part.type == "tool_reference":  # what an agent's own tool search finds
        return f"[The tool {part.tool_name} is available.]"
    if from_tool:
        # An agent sends its history again with every request, so a refusal would end the session
        # for one screenshot. The model is told, and can try something else.
        return f"[The tool returned {part.type!r:.40} content, but you can read only text.]"
    raise unsupported(f"{part.type!r:.40} content", "Send only text.")


def tool_call(id: str, name: str, arguments: str | Json) -> ToolCall:
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    return ToolCall(id, name, arguments or "{}")


def answer_schema(kind: str, schema: Json | None) -> Json | None:
    if kind == "text":
        return None
    if kind == "json_object":
        return schema or {"type": "object"}
    if kind != "json_schema":
        raise unsupported(f"the format {kind!r:.40}", "Use text, json_object or json_schema.")
    if schema is None:
        raise PyriteError("The json_schema format needs a `schema`. Add one.")
    return schema
