"""`pyrite-tools verify`."""

import importlib.util
from pathlib import Path

import click

from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.command import ModelName, Size, echo
from pyrite.tools.options import backend_option, text_option


@click.command()
@click.argument("model", type=ModelName())
@click.option(
    "--tokens",
    type=click.IntRange(16, 2048),  # transformers builds every attention score at once
    default=160,
    show_default=True,
    help="How many tokens to compare.",
)
@text_option
@backend_option
@click.option(
    "--memory",
    type=Size(),
    help="The budget of Pyrite's run.  [default: the trunk and an eighth of the experts]",
)
def verify(model: str, tokens: int, text: Path | None, backend: str, memory: int | None) -> None:
    """Check Pyrite's results against transformers.

    MODEL is a Hugging Face id or a folder. Both run its weights, and each step is compared.
    transformers holds one layer at a time, so the model need not fit in memory. The exit status
    is 1 if they disagree.
    """
    if not importlib.util.find_spec("torch"):
        raise PyriteError(
            "verify needs PyTorch, which is not installed. Install Pyrite with its `verify` extra, "
            "or run `pip install torch` in Pyrite's environment."
        )
    from pyrite.shared.checkpoint.hub import fetch_model
    from pyrite.shared.terminal.spinner import Spinner

    folder = fetch_model(model)
    with Spinner("Loading transformers") as spinner:
        from pyrite.tools.verify import report
        from pyrite.tools.verify.run import run

        sides, rows = run(folder, tokens, text, backend, memory, spinner)
    echo(f"{model}: {tokens} tokens, {sides}\n")
    echo(f"{report.table(rows)}\n\n{report.verdict(rows)}")
    if not all(row.passed for row in rows):
        raise SystemExit(1)
