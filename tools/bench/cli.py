"""`pyrite-tools bench`."""

import json
import signal
import sys
from typing import Any

import click

from pyrite.shared.terminal.command import ModelName, Size, echo
from pyrite.tools.options import text_option

_TOKENS = 1 << 20


def clean_up_on_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


@click.command(context_settings={"show_default": True})
@click.argument("model", type=ModelName())
@click.option("--memory", type=Size(), help="The budget, such as 5GB or 2560MiB.")
@text_option
@click.option("--prefill", type=click.IntRange(1, _TOKENS), default=512, help="Tokens of prompt.")
@click.option("--decode", type=click.IntRange(0, _TOKENS), default=32, help="Tokens after it.")
@click.option("--clients", type=click.IntRange(1, 32), default=1, help="Requests at once.")
@click.option(
    "--mode",
    type=click.Choice(["feed", "generate", "http", "prefix"]),
    default="feed",
    help="Feed the text's own tokens; generate greedily; the same over HTTP; or repeat the prompt.",
)
@click.option("--overlap/--no-overlap", default=True, help="Read while computing, and look ahead.")
@click.option("--warm", is_flag=True, help="Run a short request first.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def bench(as_json: bool, **options: Any) -> None:
    """Measure MODEL's speed, in a service of its own."""
    from pyrite.tools.bench.measure import Benchmark, measure
    from pyrite.tools.bench.summary import describe

    clean_up_on_signals()
    figures = measure(Benchmark(**options))
    echo(json.dumps(figures) if as_json else describe(figures))
