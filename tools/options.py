"""The options that several of the commands share."""

from pathlib import Path

import click

backend_option = click.option(
    "--backend",
    type=click.Choice(["auto", "cpu", "mlx"]),
    default="auto",
    help="The back end to check.  [default: MLX on Apple silicon, or else the CPU]",
)
text_option = click.option(
    "--text",
    type=click.Path(path_type=Path),
    help="A UTF-8 file to feed.  [default: source from Python's standard library]",
)
