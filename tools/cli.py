"""`pyrite-tools`. Each command imports what it needs when it runs, so that help is instant."""

import click

from pyrite.shared.terminal.command import Commands
from pyrite.tools.bench.cli import bench
from pyrite.tools.doctor.cli import doctor
from pyrite.tools.pack.cli import pack
from pyrite.tools.simulate.cli import simulate
from pyrite.tools.verify.cli import verify


def _for_maintainers() -> dict[str, click.Command]:
    from pyrite.tools.lab.cli import lab

    return dict(lab.commands)


class _Tools(Commands):
    """Lists the maintainers' commands apart, and does not import them to run a user's command."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *_for_maintainers()])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return self.commands.get(name) or _for_maintainers().get(name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {"Commands": self.commands, "Commands for maintainers": _for_maintainers()}
        for heading, commands in sections.items():
            width = formatter.width - 6 - max(map(len, commands))
            rows = [(name, commands[name].get_short_help_str(width)) for name in sorted(commands)]
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.group(cls=_Tools, commands=[bench, doctor, pack, simulate, verify])
@click.version_option(package_name="pyrite")
def main() -> None:
    """Pack, check and measure models."""
