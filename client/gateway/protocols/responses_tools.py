"""The tools of OpenAI's /v1/responses, from the request and from the items of its history."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from msgspec import Struct

from pyrite.client.gateway.decoding import Json, convert
from pyrite.client.gateway.memory.estimates import Room
from pyrite.client.gateway.protocols.body import unsupported
from pyrite.client.gateway.protocols.conversation import Toolset
from pyrite.client.gateway.protocols.parts import listed, string
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Tool

# A custom tool takes free text, and models call only functions: it becomes one of one string.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
MAX_NAME = 256  # a namespace's name is repeated in the name of each of its tools


def flat_name(fields: Json) -> str:
    """The name that the model sees, since templates know no namespaces."""
    name, namespace = string(fields, "name")[:MAX_NAME], string(fields, "namespace")[:MAX_NAME]
    return f"{namespace}__{name}" if namespace and name else name


class ToolSpec(Struct):
    type: str
    name: str = ""
    namespace: str = ""
    description: str = ""
    parameters: Json = {}
    format: Json = {}
    tools: list[Json] = []

    def tool(self, name: str, room: Room) -> Tool:
        if self.type == "function":
            return Tool(name, self.description, self.parameters)
        grammar = string(self.format, "definition")
        rule = ["\n`input` must follow this grammar:\n", grammar] if grammar else []
        return Tool(name, room.join([self.description, *rule]), CUSTOM_PARAMETERS)


def offered(tools: list[Json], items: list[Any]) -> dict[str, ToolSpec]:
    """The tools that can be called once all of `items` have had their say, by flat name."""
    toolset = Toolset[ToolSpec]()
    for fields in tools:
        for name, spec in _flatten(fields):
            toolset.add(name, spec, spec.namespace)
    for item in items:
        match item:
            case {"type": "configuration_update", "tools": dict(update)}:
                _update(toolset, update)
            case {"tools": more}:
                for fields in listed(more):
                    _add(toolset, fields)
    return toolset.tools()


def _flatten(
    fields: Any, namespace: str = "", lenient: bool = False
) -> Iterator[tuple[str, ToolSpec]]:
    """Leaves out the tools that OpenAI would run itself, such as web search."""
    if string(fields, "type") not in ("function", "custom", "namespace"):
        return
    with suppress(PyriteError) if lenient else nullcontext():
        fields = fields | {"namespace": namespace}
        spec = convert(fields, ToolSpec, "tool")
        if not spec.name:
            raise unsupported("a tool with no `name`", "Put it beside `type` on this route.")
        if max(len(spec.name), len(namespace)) > MAX_NAME:
            raise unsupported(f"a tool's name of over {MAX_NAME} characters", "Shorten it.")
        if spec.type != "namespace":
            yield flat_name(fields), spec
        for inner in spec.tools if spec.type == "namespace" else ():
            yield from _flatten(inner, flat_name(fields), lenient)


def _add(toolset: Toolset[ToolSpec], fields: Any) -> None:
    for name, spec in _flatten(fields, lenient=True):
        toolset.add_from_history(name, spec, spec.namespace)


def _update(toolset: Toolset[ToolSpec], update: Json) -> None:
    if isinstance(update.get("replace"), list):
        toolset.withdraw_all()
    for reference in listed(update.get("remove")):
        _switch(toolset, reference, on=False)
    for entry in listed(update.get("replace")) + listed(update.get("add")):
        match entry:
            case {"reference": reference}:
                _switch(toolset, reference, on=True)
            case {"definition": fields} | fields:
                _add(toolset, fields)


def _switch(toolset: Toolset[ToolSpec], reference: Any, on: bool) -> None:
    if string(reference, "type") in ("function", "custom", "namespace"):
        toolset.switch(flat_name(reference), on)
