"""How each family of models writes a tool call.

One description serves to write calls into a prompt, to read them from an answer (`calls.py`)
and to force them (`structured/grammar.py`).
"""

import json
from dataclasses import dataclass, replace
from string import Template
from typing import Any

OBJECT = '{"name": "$name", "arguments": $arguments}'


@dataclass(frozen=True)
class CallFormat:
    """A block is `opening`, one or more of `call` with `separator` between them, and `closing`."""

    signature: str  # text that the family's chat template contains
    opening: str
    call: str
    closing: str = ""
    separator: str | None = None  # None: each call has a block of its own
    between_blocks: str = "\n"
    parameter: str = ""  # `$arguments` is one of these for each key, or else a JSON object
    other_openings: tuple[str, ...] = ()  # which the models also write
    ends: tuple[str, ...] = ()  # tokens that end a turn, beside those in the model's settings
    # For templates that cannot show earlier calls: we write them, and results get this role.
    result_role: str = ""
    # For templates that do not list the tools: we do, in the system prompt.
    entry: str = '{"name": "$name", "description": $quoted_description, "parameters": $schema}\n'
    instructions: str = (
        "# Tools\n\nYou can call these tools:\n\n$entries\n"
        "To call one, write exactly this, with its name and arguments, and then stop:\n\n"
        "$example\n\nThe result comes in the next message. "
        "When you need no tool, or have the result, answer in plain text."
    )
    # For templates that explain calls only in their default system prompt.
    reminder: str = ""

    @property
    def call_end(self) -> str:
        return self.call.partition("$arguments")[2]

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = [
            Template(self.call).substitute(name=name, arguments=self._arguments(arguments), id="")
            for name, arguments in calls
        ]
        blocks = written if self.separator is None else [self.separator.join(written)]
        return self.between_blocks.join(self.opening + block + self.closing for block in blocks)

    def describe(self, tools: list[dict[str, Any]]) -> str:
        entries = "".join(
            Template(self.entry).substitute(
                name=tool["name"],
                description=tool["description"],
                quoted_description=to_json(tool["description"]),
                schema=to_json(tool["parameters"]),
            )
            for tool in tools
        )
        example = self.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
        return Template(self.instructions).substitute(entries=entries, example=example)

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if not self.parameter:
            return to_json(arguments)
        return "".join(
            Template(self.parameter).substitute(
                key=key,
                value=value if isinstance(value, str) else to_json(value),
                is_string=to_json(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


HERMES = CallFormat("<tool_call>", "<tool_call>\n", OBJECT, "\n</tool_call>")
PROMPTED = replace(HERMES, result_role="user")
QWEN_XML = CallFormat(
    "<function=",
    opening="<tool_call>\n",
    call="<function=$name>\n$arguments</function>",
    closing="\n</tool_call>",
    parameter="<parameter=$key>\n$value\n</parameter>\n",
    other_openings=("",),  # Qwen3-Coder often leaves <tool_call> out
)
GLM_4_7 = CallFormat(
    "</arg_key><arg_value>",
    opening="<tool_call>",
    call="$name$arguments</tool_call>",
    between_blocks="",
    parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    ends=("<|user|>", "<|observation|>"),
)
GLM_4_5 = replace(
    GLM_4_7,
    signature="<arg_key>",
    call="$name\n$arguments</tool_call>",
    between_blocks="\n",
    parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
)
GRANITE = CallFormat(
    "<|tool_call|>",
    opening="<|tool_call|>[",
    call=OBJECT,
    closing="]",
    separator=", ",
    other_openings=("<tool_call>[",),  # what Granite 3.1 1B really writes
    result_role="tool_response",
    reminder="To use a tool, respond with <|tool_call|> followed by a JSON list of the calls.",
)
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS][", OBJECT, "]", separator=", ")
MISTRAL_SPACED = replace(MISTRAL_LIST, signature="[TOOL_CALLS] [", opening="[TOOL_CALLS] [")
MISTRAL = CallFormat("[ARGS]", "[TOOL_CALLS]", "$name[ARGS]$arguments", between_blocks="")
MISTRAL_WITH_ID = replace(MISTRAL, signature="[CALL_ID]", call="$name[CALL_ID]$id[ARGS]$arguments")
DEEPSEEK_V3 = CallFormat(
    "```json",
    opening="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
    separator="\n",
    result_role="tool",
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_V3,
    signature="<｜tool▁sep｜>",
    call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    separator="",
    # The wording that DeepSeek's model card prescribes.
    entry="### $name\nDescription: $description\n\nParameters: $schema\n\n",
    instructions=(
        "## Tools\nYou have access to the following tools:\n\n${entries}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments"
        "<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>\n\nWhere:\n"
        "- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's "
        "Parameters Schema\n"
        "- For multiple tool calls, chain them directly without separators or spaces"
    ),
)
DSML = CallFormat(
    "｜DSML｜",
    opening="<｜DSML｜tool_calls>\n",
    call='<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
    closing="\n</｜DSML｜tool_calls>",
    separator="\n",
    parameter='<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n',
    other_openings=("",),
)
DSML_V3_2 = replace(
    DSML, opening="<｜DSML｜function_calls>\n", closing="\n</｜DSML｜function_calls>"
)
MINIMAX = CallFormat(
    "<minimax:tool_call>",
    opening="<minimax:tool_call>\n",
    call='<invoke name="$name">\n$arguments</invoke>',
    closing="\n</minimax:tool_call>",
    separator="\n",
    parameter='<parameter name="$key">$value</parameter>\n',
)
# A call is a message of its own. `harmony.py` reads it.
HARMONY = CallFormat(
    "<|channel|>",
    opening="<|channel|>commentary to=functions.",
    call="$name <|constrain|>json<|message|>$arguments",
    ends=("<|call|>", "<|return|>"),
)

# The first that fits a template is its format.
FORMATS = (
    HARMONY,
    DSML,
    DSML_V3_2,
    MINIMAX,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    GRANITE,
    GLM_4_7,
    GLM_4_5,
    QWEN_XML,
    HERMES,
    MISTRAL_WITH_ID,
    MISTRAL,
    MISTRAL_SPACED,
    MISTRAL_LIST,
)
