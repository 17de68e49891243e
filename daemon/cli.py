"""`pyrite-daemon`. Each command imports what it needs when it runs, so that help is instant."""

from typing import Any

import click

from pyrite.shared.terminal.command import Commands, echo, service_options

_host_option = click.option(
    "--host", metavar="ADDRESS", help="Any but loopback needs an API key. [127.0.0.1]"
)


@click.group(cls=Commands)
@click.version_option(package_name="pyrite")
def main() -> None:
    """Run the service that holds a model's experts and answers every client.

    To run it in the background, use `pyrite-client start`.
    """


@main.command()
@service_options
@_host_option
@click.option("--managed", is_flag=True, hidden=True)
def run(managed: bool, **flags: Any) -> None:
    """Serve in the foreground, until Ctrl-C or `pyrite-client stop`."""
    from pyrite.daemon.foreground import serve

    serve(flags, managed)


@main.command()
@service_options
@_host_option
def check(**flags: Any) -> None:
    """Check the settings, the model and the budget."""
    from pyrite.daemon.backends import choose_backend
    from pyrite.daemon.planner import Planner
    from pyrite.shared.checkpoint.hub import fetch_model
    from pyrite.shared.checkpoint.index import Index
    from pyrite.shared.service.control import prepare
    from pyrite.shared.service.home import Home
    from pyrite.shared.service.settings import load_settings
    from pyrite.shared.sizes import format_size

    home = Home.default()
    name, settings = prepare(home, flags), load_settings(home, **flags)
    planner = Planner(Index(fetch_model(name)), *choose_backend(settings.backend), settings.workers)
    plan = planner.plan(settings.memory, settings.context)
    click.echo(f"It fits {format_size(plan.memory)}, with a context of {plan.context:,} tokens.")


@main.command()
@service_options
@_host_option
def install(**flags: Any) -> None:
    """Run the service now and at each login.

    It is installed under launchd on macOS, and under systemd on Linux.
    """
    from pyrite.shared.service import control
    from pyrite.shared.service.home import Home

    echo(f"Installed {control.install(Home.default(), **flags)}", err=True)


@main.command()
def uninstall() -> None:
    """Stop the installed service and remove it.

    Models, chats and settings stay.
    """
    from pyrite.shared.service import control
    from pyrite.shared.service.home import Home

    removed = control.uninstall(Home.default())
    click.echo("Uninstalled." if removed else "The service is not installed.", err=True)
