"""`pyrite-tools`. Each command imports what it needs when it runs, so that help is instant."""

import click

from pyrite.shared.terminal.command import Commands
from pyrite.tools.bench.cli import bench, compare, quality, soak, timings
from pyrite.tools.doctor.cli import doctor
from pyrite.tools.pack.cli import pack
from pyrite.tools.simulate.cli import simulate
from pyrite.tools.verify.cli import verify


@click.group(cls=Commands)
@click.version_option(package_name="pyrite")
def main() -> None:
    """Pack, check and measure models."""


main.add_command(doctor)
main.add_command(pack)
main.add_command(verify)
main.add_command(bench)
main.add_command(compare)
main.add_command(quality)
main.add_command(simulate)
main.add_command(soak)
main.add_command(timings)
