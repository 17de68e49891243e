"""A message's content as lines of text, whatever its shape.

An agent sends its whole history with every request, so to refuse one old screenshot would end
its session. What the model cannot read becomes a line that tells it so.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from pyrite.client.gateway.memory.estimates import size_of
from pyrite.client.gateway.protocols.body import unsupported

TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# These mean nothing to a model that did not write them, or are dealt with elsewhere.
SILENT_TYPES = ("thinking", "redacted_thinking", "fallback", "tool_removal", "mcp_tool_listing")
MAX_DATA_BYTES = 32_768  # of data that is shown as JSON; anything longer is likely to be a file


def listed(value: Any) -> list[Any]:
    """Some clients send a single value where the protocol has a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def string(fields: Any, name: str) -> str:
    """A field that should be a string. It is empty if it is anything else."""
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, str) else ""


def lines(content: Any, strict: bool = False) -> Iterator[str]:
    """With `strict`, what cannot be read is refused: the user has only just sent it."""
    for part in listed(content):
        match part:
            case None:
                pass
            case str():
                yield part
            case list():
                yield from lines(part, strict)
            case dict() if kind := string(part, "type"):
                yield from _typed_lines(kind, part, strict)
            case {"text": str(text)}:
                yield text
            case _ if strict:
                raise unsupported("content that is neither text nor a typed part", "Send text.")
            case _:
                yield as_json(part)


def _typed_lines(kind: str, part: dict[str, Any], strict: bool) -> Iterator[str]:
    match kind, part:
        case _ if kind in TEXT_TYPES:
            yield from lines(part.get("text") or part.get("refusal"), strict)
        case _ if kind in SILENT_TYPES:
            pass
        case ("tool_reference", {"tool_name": str(name)}) | (
            "tool_addition",
            {"tool": {"name": str(name)} | {"definition": {"name": str(name)}}},
        ):
            yield f"[The tool {name:.200} is available.]"
        case "tool_addition", _:
            pass
        case "document", {"source": {"type": "text", "data": str(text)}}:
            yield text
        case "document", {"source": {"type": "content", "content": inner}}:
            yield from lines(inner, strict)
        case "search_result" | "compaction" | "mcp_tool_result" | "tool_result", _:
            yield from lines([part.get(name) for name in ("title", "source", "content")])
        case "tool_use" | "server_tool_use" | "mcp_tool_use", _:
            yield describe(kind, part)
        case _ if strict:
            raise unsupported(f"{kind[:40]!r} content", "Send only text.")
        case _, {"text": str(text)}:
            yield text
        case _:
            yield left_out(kind)


def left_out(kind: str) -> str:
    return f"[{kind[:40]!r} content is left out here, because you can read only text.]"


def describe(kind: str, call: dict[str, Any]) -> str:
    """One line for a call that cannot be shown as a call to a function."""
    names = ("name", "action", "actions", "arguments", "input", "operation", "code", "queries")
    details = {name: call[name] for name in names if call.get(name)}
    return f"[{kind:.40}: {as_json(details)}]" if details else f"[{kind:.40}]"


def as_json(value: Any) -> str:
    if size_of(value) > MAX_DATA_BYTES:
        return left_out("data")
    return msgspec.json.encode(value).decode()
