"""The interactive chat."""

import re
from contextlib import closing, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console
from rich.text import Text

from pyrite.client import launcher
from pyrite.client.terminal.render import Renderer
from pyrite.client.terminal.saved import SavedChat, newest_first
from pyrite.client.terminal.talk import Talk, note
from pyrite.shared.errors import PyriteError
from pyrite.shared.service.home import Home
from pyrite.shared.service.lock import daemon_pid
from pyrite.shared.service.settings import Flags
from pyrite.shared.terminal.printable import printable, unbroken

HELP = """\
Enter       send                       /new    start another chat
Alt-Enter   new line (or end with \\)   /undo   take back the last question
Up, Ctrl-R  earlier questions          /help   this list
Ctrl-C      stop the answer            /exit   leave (or Ctrl-D)"""
_HISTORY_CHATS = 50
_REPLAYED_TURNS = 6
_REPLAYED_LINES = 8  # of a question, which may hold a whole file that was piped in
_KEYS = KeyBindings()


def converse(talk: Talk, model: str, service: Flags) -> None:
    console = Console(highlight=False)
    session: PromptSession[str] = PromptSession(
        [("bold ansiyellow", "> ")],
        history=_history(talk.client.home),
        key_bindings=_KEYS,
        prompt_continuation="  ",
    )
    note(f"{model} · /help for keys and commands")
    _replay(talk.chat, console)
    while True:
        try:
            console.print()
            line = session.prompt().strip("\n")
            if line.strip() in ("/exit", "/quit"):
                break
            if re.fullmatch(r"/[a-z?]+", line.strip()):
                _command(talk, line.strip())
            elif line.strip():
                _answer(talk, line, console, service)
        except KeyboardInterrupt:
            continue
        except EOFError:
            break
        except PyriteError as error:
            console.print(Text(unbroken(str(error)), "red"))
            if error.code == "context_length":
                note("/undo or /new makes room.")
    if talk.saves and talk.chat.path.exists():
        note(f"Go on with: pyrite-client chat --resume {talk.chat.id}")


def _answer(talk: Talk, question: str, console: Console, service: Flags) -> None:
    if daemon_pid(talk.client.home) is None:
        launcher.reach(talk.client.home, service)
    try:
        with closing(Renderer(console)) as renderer:
            done = talk.ask(question, renderer.write)
        talk.report(done)
    except KeyboardInterrupt:
        note("Stopped.")
    finally:
        talk.save()


def _command(talk: Talk, name: str) -> None:
    turns = talk.chat.turns
    if name == "/new":
        talk.chat = SavedChat(talk.client.home)
        talk.chat.turns = [turn for turn in turns if turn.role == "system"]
        note("A new chat.")
    elif name == "/undo" and talk.chat.questions:
        talk.undo()
        note("The last question and its answer are gone.")
    elif name == "/undo":
        note("There is nothing to take back.")
    elif name in ("/help", "/?"):
        note(HELP)
    else:
        note(f"There is no command {name}.\n{HELP}")


def _replay(chat: SavedChat, console: Console) -> None:
    turns = [turn for turn in chat.turns if turn.role != "system"]
    if len(turns) > _REPLAYED_TURNS:
        note(f"({len(turns) - _REPLAYED_TURNS} earlier messages)")
    for turn in turns[-_REPLAYED_TURNS:]:
        if turn.role == "user":
            lines = printable(turn.content).split("\n")
            if (hidden := len(lines) - _REPLAYED_LINES) > 1:
                lines[:hidden] = [f"({hidden:,} earlier lines)"]
            console.print(Text.assemble(("\n> ", "bold yellow"), "\n  ".join(lines)))
        else:
            with closing(Renderer(console)) as renderer:
                renderer.write(printable(turn.content))


def _history(home: Home) -> InMemoryHistory:
    """Drawn from the saved chats, so that deleting a chat leaves no copy of its questions."""
    questions = []
    for _, path in reversed(newest_first(home)[:_HISTORY_CHATS]):
        with suppress(PyriteError):
            questions += SavedChat.load(home, path.stem).questions
    return InMemoryHistory(questions)


@_KEYS.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_KEYS.add("enter", filter=~is_searching)
def _send(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.text_before_cursor.endswith("\\"):
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()
