"""`pyrite-client`. Each command imports what it needs when it runs, so that help is instant."""

import os
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from pyrite.shared.errors import PyriteError
from pyrite.shared.service.home import Home
from pyrite.shared.terminal.command import SERVICE_OPTIONS, Commands, echo, service_options

_LATEST = 20  # chats that are listed or completed
_FAILING = 3  # the exit status of `status`, where 1 means that nothing answers


def _chat_ids(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """zsh and fish show each id with its question."""
    from pyrite.client.terminal.saved import newest_first, title

    home = Home.default()
    ids = [path.stem for _, path in newest_first(home) if path.stem.isprintable()]
    fitting = [id for id in ["last", *ids] if ids and id.startswith(typed)][:_LATEST]
    return [CompletionItem(id, help=title(home, id)) for id in fitting]


@click.group(cls=Commands)
@click.version_option(package_name="pyrite")
def main() -> None:
    """Chat with a Mixture-of-Experts model that is streamed from SSD.

    \b
      pyrite-client chat --model ibm-granite/granite-3.1-1b-a400m-instruct
      git diff | pyrite-client chat "Write a commit message"
      pyrite-client chat --resume "Make it shorter"
    """


@main.command()
@click.argument("prompt", nargs=-1)
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--temperature", type=click.FloatRange(0, 100), metavar="T", help="0 is greedy.")
@click.option("--top-p", type=click.FloatRange(0, 1), metavar="P", help="Nucleus sampling.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The longest answer.")
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End the answer here. Repeatable.")
@click.option(
    "--resume",
    is_flag=False,
    flag_value="last",
    metavar="[ID]",
    shell_complete=_chat_ids,
    help="Go on with the last saved chat, or with this one.",
)
@click.option("--no-save", is_flag=True, help="Write nothing of this chat to disk.")
@service_options
def chat(
    prompt: tuple[str, ...], system: str | None, resume: str | None, no_save: bool, **options: Any
) -> None:
    """Answer PROMPT and piped input, or hold a conversation.

    Starts the service if it is not running, with the last model unless --model names one.
    A PROMPT of - waits for standard input however long it takes.
    """
    from pyrite.client.api import Client
    from pyrite.client.launcher import reach, undoing_a_refused_start
    from pyrite.client.terminal.piped import decode, read_piped
    from pyrite.client.terminal.saved import SavedChat
    from pyrite.client.terminal.talk import Talk, answer_once
    from pyrite.shared.requests import Turn

    if resume and len(resume.split()) > 1:  # no id has a space, so this is the prompt
        prompt, resume = (resume, *prompt), "last"
    client = Client()
    service: Any = {name: options.pop(name) for name in SERVICE_OPTIONS}
    saved = SavedChat.load(client.home, resume) if resume else SavedChat(client.home)
    if system is not None:
        saved.turns = [Turn("system", system), *(t for t in saved.turns if t.role != "system")]
    sampling: Any = options
    talk = Talk(client, saved, sampling, saves=not no_save)
    if not prompt and os.isatty(0):
        from pyrite.client.terminal.repl import converse

        converse(talk, reach(client.home, service).model, service)
        return
    typed = " ".join(word for word in prompt if word != "-")
    typed = decode(typed.encode(errors="surrogateescape"))  # finds what the locale could not read
    piped = read_piped(required=not prompt or "-" in prompt)
    # The document goes first, so that another question about it finds it in the prefix cache.
    question = "\n\n".join(part for part in (piped, typed) if part.strip())
    if not question:
        raise PyriteError("The prompt is empty. Give one as an argument, or pipe text in.")
    with undoing_a_refused_start(client.home):
        reach(client.home, service)
        answer_once(talk, question)


@main.command()
@click.option("--all", "everything", is_flag=True, help=f"List all, not the latest {_LATEST}.")
def chats(everything: bool) -> None:
    """List the saved chats, newest first."""
    import shutil
    import time

    from pyrite.client.terminal.saved import newest_first, title

    home = Home.default()
    found = newest_first(home)
    width = max(20, shutil.get_terminal_size().columns - 29)
    shown = found if everything else found[:_LATEST]
    for changed, path in shown:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(changed))
        echo(f"{path.stem}  {when}  {title(home, path.stem, width)}")
    if not found:
        click.echo("No chat is saved yet.", err=True)
    elif more := len(found) - len(shown):
        click.echo(f"{more} more; add --all to list them.", err=True)


@main.command()
@click.argument("ids", nargs=-1, metavar="ID...", shell_complete=_chat_ids)
@click.option("--all", "everything", is_flag=True, help="Delete every saved chat and KV cache.")
def delete(ids: tuple[str, ...], everything: bool) -> None:
    """Delete saved chats, and their KV caches."""
    from pyrite.client.terminal.kv_caches import forget
    from pyrite.client.terminal.saved import find, newest_first, remove

    if bool(ids) == everything:
        raise PyriteError("Give either ids from `pyrite-client chats`, or --all.")
    home = Home.default()
    paths = {find(home, id) for id in ids} or {path for _, path in newest_first(home)}
    remove(home, paths)
    forget(home, [] if everything else [path.stem for path in paths])
    click.echo(f"Deleted {len(paths)} chat{'' if len(paths) == 1 else 's'}.", err=True)


@main.command()
@click.option("--clear", is_flag=True, help="Delete them all, from disk and from memory.")
def cache(clear: bool) -> None:
    """Show the KV caches on disk, which hold recent prompts."""
    from pyrite.client.terminal.kv_caches import describe, forget

    if clear:
        forget(Home.default())
    echo(describe(Home.default()), err=clear)


@main.command()
@service_options
def start(**options: Any) -> None:
    """Start the service in the background, for editors and agents.

    It takes the last start's model and flags, unless flags or the settings name others.
    """
    from pyrite.client.api import Client
    from pyrite.client.terminal.report import headline
    from pyrite.shared.service.notices import while_running

    client = Client()
    now = client.start(**options)
    echo("\n".join([headline(now), *while_running(client.home, now.daemon_pid)]), err=True)


@main.command()
@service_options
def switch(**options: Any) -> None:
    """Restart the service with another model or budget.

    What is not named stays as it is. If the new choice fails, the old service comes back.
    """
    from pyrite.client.api import Client
    from pyrite.client.terminal.report import headline

    echo(headline(Client().switch(**options)), err=True)


@main.command()
def stop() -> None:
    """Stop the service and free its memory."""
    from pyrite.client.api import Client

    click.echo("Stopped." if Client().stop() else "The service is not running.", err=True)


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print every field, as JSON.")
def status(as_json: bool) -> None:
    """Show what the service is doing. Fails if it is not running, or has a fault."""
    import json

    import msgspec

    from pyrite.client.connection import get_status
    from pyrite.client.terminal.report import describe
    from pyrite.shared.terminal.spinner import Spinner

    home = Home.default()
    if not home.socket("clients").exists():
        from pyrite.client.launcher import check_reachable

        check_reachable(home)
    with Spinner("Waiting for the service"):
        now = get_status(home)
    # Python's encoder escapes every control character, and msgspec's only those of ASCII.
    echo(json.dumps(msgspec.to_builtins(now), indent=2) if as_json else describe(now))
    if now.fault:
        raise SystemExit(_FAILING)


@main.command()
@click.option("--svg", type=click.Path(path_type=Path), help="Save one frame as a picture.")
def top(svg: Path | None) -> None:
    """Watch the pool, the disk and the requests. Press q to leave."""
    from pyrite.client.terminal.top import save_picture, watch

    if svg:
        save_picture(Home.default(), svg)
    else:
        watch(Home.default())


@main.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing lines as they are written.")
@click.option("-n", "--lines", type=click.IntRange(0), default=50, metavar="N", help="The last N.")
def logs(follow: bool, lines: int) -> None:
    """Show the service's log."""
    from pyrite.client.terminal.logs import tail

    for text in tail(Home.default().log, lines, follow):
        echo(text, nl=False)
