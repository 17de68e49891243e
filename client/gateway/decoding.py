"""From the bytes of a request to a typed body."""

from typing import Any, TypeVar

import msgspec

from pyrite.shared.errors import PyriteError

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


def parse_object(data: memoryview) -> Json:
    """`data` must have passed `scan_json`."""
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
