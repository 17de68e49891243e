"""From the bytes of a request to a typed body, within limits."""

import asyncio
import codecs
import itertools
import re
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from pyrite.shared.errors import PyriteError

MAX_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_VALUES = 500_000  # an empty object is 2 bytes to send and 64 to hold
MAX_SECONDS = 60

# The closing quote is optional so that no match fails, which keeps the search linear.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# JavaScript agents cut a tool's output in mid-emoji, and then send it with every request.
_HALF_PAIR = re.compile(
    rb"\\(?<!\\\\)((?:\\\\)*+)"  # an odd number of backslashes
    rb"(?:ud[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\)ud[c-f]\w\w)",
    re.IGNORECASE,
)
# These are passed on as they came: a null means something in a schema, a call or a template's
# variable, and a history is read with no types.
_VERBATIM = {
    *("input_schema", "json_schema", "parameters", "schema"),
    *("chat_template_kwargs", "input", "messages", "metadata", "system"),
}
# These name one of a few choices. An error quotes a wrong one whole, so a long one is cut.
_CHOICES = {"effort", "reasoning_effort", "tool_choice", "type"}

Json = dict[str, Any]
T = TypeVar("T")


async def read_json(request: Request) -> Json:
    # A web page can post any other type without asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    too_large = HTTPException(413, f"The request is over {MAX_BYTES >> 20} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(MAX_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BYTES:
                    raise too_large
    except TimeoutError:
        raise HTTPException(
            408, f"The request took over {MAX_SECONDS} s to arrive. Send it again."
        ) from None
    return parse_object(bytes(data).removeprefix(codecs.BOM_UTF8))


def parse_object(data: bytes) -> Json:
    skeleton, strings = _STRING.subn(b"", data, 2 * MAX_VALUES)
    brackets = skeleton.translate(None, _NOT_BRACKETS)
    if max(strings // 2, skeleton.count(b",") + len(brackets) // 2) >= MAX_VALUES:
        raise HTTPException(413, f"The request holds over {MAX_VALUES:,} values. Send less.")
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_DEPTH:
        raise PyriteError(f"The request is nested over {MAX_DEPTH} levels deep. Flatten it.")
    data = _HALF_PAIR.sub(rb"\\\1ufffd", data, MAX_VALUES)
    try:
        return msgspec.json.decode(data, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise PyriteError(
            f"The request is not a JSON object in UTF-8: {error!s:.200}. Correct its body."
        ) from None


def convert(fields: Json, kind: type[T], where: str = "") -> T:
    """`where` locates `fields` in the request, for the message of an error."""
    try:
        return msgspec.convert(_tidy(fields), kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", f"`{where}." if where else "`")
        raise PyriteError(f"Invalid {where or 'request'}: {problem:.300}. Correct it.") from None


def _tidy(value: Any) -> Any:
    """A null counts as absent, since many clients send one for each field that they left unset,
    and 40.0 counts as 40. This works in place, because a copy would double a large request."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, list):
        for place, item in enumerate(value):
            value[place] = _tidy(item)
    elif isinstance(value, dict):
        for name in list(value):
            if (item := value[name]) is None:
                del value[name]
            elif name in _CHOICES and isinstance(item, str):
                value[name] = item[:200]
            elif name not in _VERBATIM:
                value[name] = _tidy(item)
    return value
