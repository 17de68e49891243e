"""What the command lines have in common. It imports little, so that help is instant."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import parse_size
from pyrite.shared.terminal.printable import printable, unbroken


def echo(text: str, err: bool = False, nl: bool = True) -> None:
    """`click.echo` for text that holds a name, a path or anything else from outside."""
    click.echo(printable(text), err=err, nl=nl)


def _show_crash(kind: type[BaseException], error: BaseException, _: object) -> None:
    import traceback

    echo("".join(traceback.format_exception(error)), err=True, nl=False)


class Commands(click.Group):
    """A program: it reports a `PyriteError` as one line, and its help tells of Tab completion."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def invoke(self, ctx: click.Context) -> Any:
        sys.excepthook = _show_crash
        try:
            return super().invoke(ctx)
        except PyriteError as error:
            raise click.ClickException(unbroken(str(error))) from error
        except click.ClickException as error:  # It may quote an argument, such as a file's name.
            error.message = printable(error.message)  # type: ignore[misc]
            raise
        except KeyboardInterrupt:
            # A shell ends its loop or script only if the command dies of the signal.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
            raise

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        shell = os.path.basename(os.environ.get("SHELL", ""))
        shell = shell if shell in ("zsh", "fish") else "bash"
        program = ctx.command_path
        script = f"_{program.upper().replace('-', '_')}_COMPLETE={shell}_source {program}"
        line = f"{script} | source" if shell == "fish" else f'eval "$({script})"'
        formatter.write(f"\nFor Tab completion, add this to {shell}'s start-up file:\n  {line}\n")


class Size(click.ParamType):
    """A number of bytes, written as 5GB, 2560MiB or a plain count."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return parse_size(str(value))


class ModelName(click.ParamType):
    """Completes to the models that are downloaded, or else to folders."""

    name = "model"

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        from pyrite.shared.checkpoint.hub import downloaded_models

        models = filter(str.isprintable, downloaded_models())
        ids = [CompletionItem(id) for id in models if id.startswith(incomplete)]
        return ids or [CompletionItem(incomplete, type="dir")]


# The settings that the client takes as flags: the type, the metavar and the help of each.
SERVICE_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "model": (ModelName(), None, "A Hugging Face id, a checkpoint folder or a pack."),
    "memory": (Size(), None, "For all processes, as in 5GB. [a third of RAM]"),
    "context": (int, "TOKENS", "Of a prompt and its answer. [32768, or what fits]"),
    "workers": (int, "N", "Processes that run the model. [1]"),
    "port": (int, "PORT", "For HTTP; 0 takes any free one. [11535]"),
    "backend": (click.Choice(["auto", "cpu", "mlx"]), None, "auto is mlx on Apple silicon. [auto]"),
}


def service_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed(SERVICE_OPTIONS.items()):
        command = click.option(f"--{name}", type=kind, metavar=metavar, help=text)(command)
    return command
