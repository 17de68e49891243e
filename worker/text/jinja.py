"""A model's Jinja chat template, run in a sandbox with the helpers that templates expect."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pyrite.shared.errors import PyriteError

Render = Callable[..., str]


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on. Escaping anything else
    # would also keep the tokenizer from removing the BREAK in a typed control token.
    return json.dumps(value, ensure_ascii=False, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def compile_template(source: str, variables: dict[str, str]) -> Render:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        variables, raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form)
    )
    try:
        template = environment.from_string(source)
    except TemplateError as error:
        raise PyriteError(
            f"The model's chat template is not valid Jinja: {error}. Download the model again."
        ) from error

    def render(**arguments: Any) -> str:
        try:
            return template.render(**arguments)
        except Exception as error:  # a template is a program, and can raise anything
            reason = " ".join(str(error).split()).rstrip(".")
            raise PyriteError(
                f"The model's chat template refused these messages: {reason:.300}. "
                "Change them to suit."
            ) from error

    return render
