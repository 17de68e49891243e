"""`pyrite-tools pack`."""

import shlex
from pathlib import Path
from typing import Any

import click

from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.command import ModelName, echo


@click.command()
@click.argument("model", type=ModelName())
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--lossless", is_flag=True, help="Compress BF16 to about 70%, with the same answers.")
@click.option(
    "--bits",
    type=click.Choice([4, 8]),
    help="Quantize the experts: 8 gives about half of BF16's size, and 4 a third at some cost in "
    "quality.",
)
def pack(model: str, out: Path, bits: int | None, lossless: bool) -> None:
    """Write a smaller form of a model, which streams faster.

    MODEL is a Hugging Face id or a folder, and OUT is a new folder. The pack stands alone and can
    be used wherever a model is named. With no option it is a copy with checksums. If packing is
    interrupted, the same command goes on from where it stopped.
    """
    if bits and lossless:
        raise click.UsageError("Choose --bits or --lossless, not both.")
    from rich import progress
    from rich.console import Console

    from pyrite.shared.checkpoint.hub import fetch_model

    form: Any = f"{bits}-bit" if bits else "lossless" if lossless else "plain"
    source, out, console = fetch_model(model), out.expanduser(), Console(stderr=True)
    columns = *progress.Progress.get_default_columns(), progress.DownloadColumn()
    with progress.Progress(
        progress.SpinnerColumn(),  # the bar stands still while the quantizer is compiled
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        bar.add_task("Packing", total=None)
        (task,) = bar.tasks

        def report(done: int, total: int) -> None:
            if not console.is_terminal and 10 * done // total > 10 * task.completed // total:
                echo(f"Packing: {100 * done // total}%", err=True)
            bar.update(task.id, completed=done, total=total)

        try:
            from pyrite.tools.pack import packer

            size = packer.pack(source, out, form, report)
        except KeyboardInterrupt:
            bar.stop()
            echo(f"Interrupted. Repeat the command to go on, or delete {out}.", err=True)
            raise
    echo(
        f"Packed {format_size(task.completed)} of weights into {format_size(size)} "
        f"({size / task.completed:.1%}). To use it:\n"
        f"  pyrite-client switch --model {shlex.quote(str(out))}",
        err=True,
    )
