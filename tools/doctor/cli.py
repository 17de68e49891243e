"""`pyrite-tools doctor`."""

import shutil

import click

from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.command import ModelName, Size, echo
from pyrite.tools.options import backend_option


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
    from pyrite.tools import bandwidth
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
        "Machine": "{cpu}, {cores} cores, {system}".format_map(facts),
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
        from pyrite.tools.doctor.forecast import Machine, forecast, table

        budget = total_memory() // 3 if memory is None else memory
        machine = Machine(name, zero_copy, disk.bytes_s, memory_bytes_s)
        forecasts = forecast(config, folder, machine, budget)
    echo(f"\n{model} ({config['model_type']})\n{table(forecasts, budget)}")
