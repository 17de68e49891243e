"""`pyrite-tools doctor`."""

import shutil
from typing import TYPE_CHECKING

import click

from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.command import ModelName, Size, echo
from pyrite.tools.options import backend_option

if TYPE_CHECKING:
    from pyrite.tools.doctor.forecast import Forecast

_CAVEAT = (
    "Decode speeds are estimated from the two bandwidths alone, so a slow processor\n"
    "gives less. `pyrite-tools bench` measures them."
)


@click.command()
@click.argument("model", type=ModelName(), required=False)
@click.option("--memory", type=Size(), help="Estimate for this budget.  [default: a third of RAM]")
@backend_option
def doctor(model: str | None, memory: int | None, backend: str) -> None:
    """Check this machine, and say what a model would need.

    MODEL is a Hugging Face id or a folder. No weights are downloaded.
    """
    from pyrite.daemon.backends import choose_backend
    from pyrite.daemon.system import total_memory
    from pyrite.shared.checkpoint import hub
    from pyrite.shared.spec.model import ModelSpec
    from pyrite.shared.terminal.spinner import Spinner
    from pyrite.tools.doctor import bandwidth
    from pyrite.tools.machine import hardware

    name, zero_copy = choose_backend(backend)
    with Spinner("Looking for the model") as spinner:
        config = hub.fetch_config(model) if model else None
        if config is not None:
            ModelSpec(config)
        folder = hub.find_model(model) if model else None
        spinner.text = "Measuring the disk and memory"
        place = folder or bandwidth.download_folder()
        disk, memory_bytes_s, facts = bandwidth.of_disk(place), bandwidth.of_memory(), hardware()
    lines = {
        "Machine": f"{facts.cpu}, {facts.cores} cores, {facts.system}",
        "Memory": f"{format_size(total_memory())}, read at {format_size(memory_bytes_s)}/s",
        "Back end": name,
        "Zero-copy": "works" if zero_copy else "does not work, so weights are copied for use",
        "Disk": f"{format_size(disk.bytes_s)}/s, {format_size(shutil.disk_usage(place).free)} free",
        "Measured in": str(place),
        "Direct I/O": "works" if disk.direct else "does not work, so that speed may be the cache's",
    }
    echo("\n".join(f"{key:<12}{value}" for key, value in lines.items()))
    if config is None:
        return
    with Spinner("Planning each form of the model"):
        from pyrite.tools.doctor.forecast import Machine, forecast

        budget = total_memory() // 3 if memory is None else memory
        machine = Machine(name, zero_copy, disk.bytes_s, memory_bytes_s)
        forecasts = forecast(config, folder, machine, budget)
    echo(f"\n{model} ({config['model_type']})\n{_table(forecasts, budget)}")


def _table(forecasts: list["Forecast"], budget: int) -> str:
    rows: list[tuple[str, ...]] = [
        ("Form", "Disk", "Smallest", "Recommended", "tok/s", f"tok/s in {format_size(budget)}")
    ]
    for each in forecasts:
        sizes = map(format_size, (each.disk, each.smallest, each.recommended))
        asked = f"{each.tok_s:.3g}" if each.tok_s else "too small"
        rows.append((each.form, *sizes, f"{each.recommended_tok_s:.3g}", asked))
    lines = ["{:<16}{:>8}{:>10}{:>13}{:>9}{:>17}".format(*row) for row in rows]
    return "\n".join([*lines, _CAVEAT])
