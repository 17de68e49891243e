"""One question and its answer, as the one-shot command and the conversation both need them."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import click

from pyrite.client.api import Client, Options
from pyrite.client.terminal.kv_caches import forget
from pyrite.client.terminal.report import reading, speed
from pyrite.client.terminal.saved import SavedChat
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, Done, Progress
from pyrite.shared.requests import Chat, Turn
from pyrite.shared.terminal.printable import printable
from pyrite.shared.terminal.spinner import Spinner, watched


@dataclass
class Talk:
    client: Client
    chat: SavedChat
    options: Options
    saves: bool

    def ask(self, question: str, show: Callable[[str], None]) -> Done:
        """Stream the answer to `show`. Whatever arrived joins the chat, however this ends."""
        turns = [*self.chat.turns, Turn("user", question)]
        text: list[str] = []
        reasoning: list[str] = []
        unseen = os.path.isfile("/dev/fd/1")  # what goes to a pipe may still reach the terminal
        options: Options = {**self.options, "save": self.saves and not self.chat.deleted}
        events = self.client.events(Chat(turns), self.chat.id, **options)
        try:
            with closing(events), Spinner("Waiting for the model") as spinner:
                for event in events:
                    # It also comes between slow tokens, where it would hide their count.
                    if isinstance(event, Progress) and not (text or reasoning):
                        spinner.text = reading(event)
                    elif isinstance(event, Delta) and event.text:
                        text.append(event.text)
                        spinner.text = f"Writing: {len(text):,} tokens"
                        if not unseen:
                            spinner.close()
                        show(printable(event.text))
                    elif isinstance(event, Delta) and event.reasoning:
                        reasoning.append(event.reasoning)
                        spinner.text = f"Thinking: {len(reasoning):,} tokens"
        finally:
            if text:
                self.chat.turns = [*turns, Turn("assistant", "".join(text), "".join(reasoning))]
        assert isinstance(event, Done)
        return event

    def save(self) -> None:
        if not (self.saves and self.chat.questions):
            return
        asked_as = self.chat.id
        try:
            self.chat.save()
            if self.chat.deleted:
                note("This chat has been deleted, so it is no longer saved.")
            # The latest answer's cache is filed under an id that `delete` would not find it by.
            if self.chat.deleted or self.chat.id != asked_as:
                forget(self.client.home, [asked_as])
        except PyriteError as error:  # the answer matters more than its copy
            note(str(error))

    def undo(self) -> None:
        """Take back the last question. Taking back the only one deletes the chat."""
        self.chat.turns = self.chat.turns[:-2]
        if self.saves and not self.chat.questions:
            self.chat.discard()
            forget(self.client.home, [self.chat.id])
        self.save()

    def report(self, done: Done) -> None:
        if done.finish_reason == "length":
            at_limit = done.completion_tokens == self.options.get("max_tokens")
            note(f"The answer was cut short by {'--max-tokens' if at_limit else 'a full context'}.")
        if watched():
            note(speed(done))


def answer_once(talk: Talk, question: str) -> None:
    """Write the answer, and nothing else, to standard output."""
    last = "\n"

    def show(text: str) -> None:
        nonlocal last
        last = text or last
        try:
            click.echo(text.encode(), nl=False)  # UTF-8 like the input, whatever the locale
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            raise PyriteError(f"Cannot write the answer: {error.strerror}.") from error

    before = talk.chat.turns
    try:
        done = talk.ask(question, show)
    finally:
        if talk.chat.turns is not before:
            talk.save()
        if not last.endswith("\n"):
            show("\n")
    talk.report(done)


def note(text: str) -> None:
    click.secho(printable(text), dim=True, err=True)
