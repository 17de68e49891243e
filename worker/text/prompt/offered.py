"""The tools that a request offers, checked and in the form that templates expect."""

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Tool
from pyrite.worker.text.parsing.call_formats import to_json
from pyrite.worker.text.parsing.parameters import NAME
from pyrite.worker.text.prompt.history import Message, paragraphs


def functions(tools: list[Tool]) -> list[Message]:
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters or {"type": "object", "properties": {}},
            },
        }
        for tool in tools
    ]


def with_schema_as_text(tool: Message) -> Message:
    """For a schema that a template cannot show: it becomes part of the description."""
    function = tool["function"]
    schema = f"Its arguments follow this JSON schema: {to_json(function['parameters'])}"
    return functions([Tool(function["name"], paragraphs(function["description"], schema))])[0]


def check_tools(chat: Chat) -> None:
    names: set[str] = set()
    for tool in chat.tools:
        if not tool.name or not NAME.fullmatch(tool.name):
            raise PyriteError(
                f"A model cannot call a tool named {tool.name!r:.80}. Use letters, digits, _ and -."
            )
        if tool.name in names:
            raise PyriteError(f"Two tools are named {tool.name!r:.80}. Rename one.")
        try:
            to_json(tool.parameters)
        except (ValueError, TypeError) as error:
            raise PyriteError(
                f"The parameters of {tool.name!r:.80} are not JSON: {error}. Correct them."
            ) from error
        names.add(tool.name)
    if chat.tool_choice == "required" and not names:
        raise PyriteError("A tool call is required, but there are no tools. Send a function.")
    if chat.tool_name and chat.tool_name not in names:
        raise PyriteError(f"The chosen tool {chat.tool_name!r:.80} is not among the tools. Add it.")
