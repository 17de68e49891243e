"""A model's Jinja chat template, run in a sandbox with the helpers that templates expect."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.printable import one_line

# Jinja gives these a meaning in a template, a loop or a macro.
JINJA_NAMES = {"self", "super", "loop", "caller", "varargs", "kwargs"}
# These templates go through the whole conversation again for each message, which takes seconds
# for a long one. Each replacement gives the same prompt in linear time.
SHORTCUTS = {
    # gpt-oss looks for a later answer in order to drop reasoning, which `for_harmony` has done.
    "for future_message in loop_messages[loop.index:]": "for future_message in []",
    # Gemma 4 goes on looking for the previous message after it has found it.
    "{%- if not prev_nt.found -%}": "{%- if prev_nt.found -%}{%- break -%}{%- else -%}",
    # DeepSeek-V3.2 looks for a result's call from the first message on.
    "{%- for prev_msg in messages -%}": (
        "{%- for at in range(outer_index - 1, -1, -1) if messages[at].tool_calls -%}"
        "{%- set assistant_idx.value = at -%}{%- break -%}"
    ),
}
# `{% generation %}` marks the assistant's text for training, and changes no output.
GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
JSON_VALUE = bool | int | float | list | dict | None


class _Sandbox(ImmutableSandboxedEnvironment):
    """Templates add a schema's values to their text with `+`, as if all of them were strings."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) and isinstance(right, JSON_VALUE):
            right = _to_json(right)
        elif isinstance(right, str) and isinstance(left, JSON_VALUE):
            left = _to_json(left)
        return left + right


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on. Escaping anything else
    # would also keep the tokenizer from removing the BREAK in a typed control token.
    return json.dumps(value, ensure_ascii=False, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class Template:
    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            tokens, raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form)
        )
        self.reserved = {*environment.globals, *JINJA_NAMES}
        for slow, quick in SHORTCUTS.items():
            source = source.replace(slow, quick)
        source = GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise PyriteError(
                f"The model's chat template is not valid Jinja: {_reason(error)}. "
                "Download the model again."
            ) from error

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except MemoryError:
            raise  # which is no refusal: with more memory the same conversation may render
        except Exception as error:  # a template is a program, and can raise anything
            raise PyriteError(
                f"The model's chat template refused these messages: {_reason(error)}. "
                "Change them to suit."
            ) from error


def _reason(error: Exception) -> str:
    """A template's text is a stranger's, and may hold escape codes for the terminal."""
    text = one_line(str(error), 300).rstrip(".") or type(error).__name__
    return text.encode(errors="replace").decode()
