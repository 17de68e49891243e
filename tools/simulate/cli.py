"""`pyrite-tools simulate`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.command import ModelName, Size
from pyrite.tools.options import text_option

_FILE = click.Path(dir_okay=False, path_type=Path)
_TOKENS = click.IntRange(1, 1 << 20)


@click.command(context_settings={"show_default": True})
@click.argument("model", type=ModelName(), required=False)
@click.option(
    "--memory",
    "budgets",
    type=Size(),
    multiple=True,
    help="A budget to try; repeat it.  [default: ten, from the least to all in RAM]",
)
@click.option("--trace", type=_FILE, help="Replay this trace instead of recording one.")
@click.option("--save", type=_FILE, help="Keep the trace in this file.")
@text_option
@click.option("--prefill", type=_TOKENS, default=512, metavar="N", help="Tokens of prompt.")
@click.option("--decode", type=_TOKENS, default=128, metavar="N", help="Tokens after it.")
@click.option("--disk", type=Size(), help="Bytes a second, such as 4.5GB.  [default: measured]")
@click.option("--plot", type=_FILE, help="Also draw the curves, in a file such as curves.png.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def simulate(model: str | None, plot: Path | None, as_json: bool, **options: Any) -> None:
    """Show what more memory would buy.

    Records the experts that MODEL chooses on a text, and replays them through the service's own
    cache. The default MODEL is the one that was last used.
    """
    from pyrite.shared.checkpoint.hub import fetch_model
    from pyrite.shared.service.home import Home
    from pyrite.shared.service.settings import load_settings
    from pyrite.shared.terminal.spinner import Spinner

    _check_outputs(options["save"], plot)
    if not (model := model or load_settings(Home.default()).model):
        raise PyriteError("No model has been used yet. Name a Hugging Face id or a folder.")
    folder = fetch_model(model)
    with Spinner("Opening the model") as spinner:
        from pyrite.tools.simulate import curves
        from pyrite.tools.simulate.sweep import sweep

        points = sweep(folder, spinner, **options)
    click.echo(curves.to_json(points) if as_json else curves.table(points))
    if plot:
        with Spinner("Drawing"):
            curves.plot(points, Path(model).name, plot)


def _check_outputs(save: Path | None, plot: Path | None) -> None:
    """Before the recording, which can take many minutes."""
    if plot and not find_spec("matplotlib"):
        raise PyriteError("--plot needs matplotlib. Install Pyrite with its `plot` extra.")
    if plot and plot.suffix:
        from matplotlib.backend_bases import FigureCanvasBase

        if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise PyriteError(f"Cannot draw {plot}. End its name in .png, .svg, .pdf or the like.")
    for path in filter(None, (save, plot)):
        if not os.access(path.parent, os.W_OK):
            raise PyriteError(f"Cannot write in {path.parent}. Make that folder, or name another.")
