"""Saved chats: one JSON file each, so that damage to one touches no other."""

import fcntl
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from pyrite.shared.errors import PyriteError, explaining
from pyrite.shared.files import drafts, write_private
from pyrite.shared.requests import Turn
from pyrite.shared.service.home import Home
from pyrite.shared.terminal.printable import one_line

VERSION = 1


class _Header(msgspec.Struct):
    version: int


class _File(_Header):
    turns: list[Turn]


class SavedChat:
    def __init__(self, home: Home) -> None:
        self.turns: list[Turn] = []
        self._home, self._folder = home, home.folder("chats")
        self._stored: bytes | None = None
        self.id = _new_id()

    @classmethod
    def load(cls, home: Home, id: str) -> "SavedChat":
        """The chat of this id, or the latest for "last"."""
        path = find(home, id)
        chat = cls(home)
        try:
            chat.id, chat._stored = path.stem, path.read_bytes()
            if msgspec.json.decode(chat._stored, type=_Header).version != VERSION:
                raise PyriteError(f"Chat {chat.id} is from another version. Upgrade Pyrite.")
            chat.turns = msgspec.json.decode(chat._stored, type=_File).turns
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise PyriteError(
                f"{path} is damaged. Repair it, or run `pyrite-client delete {chat.id}`."
            ) from error
        return chat

    @property
    def path(self) -> Path:
        return self._folder / f"{self.id}.json"

    @property
    def questions(self) -> list[str]:
        return [turn.content for turn in self.turns if turn.role == "user"]

    @property
    def deleted(self) -> bool:
        """Whether another terminal has deleted the file since this one read or wrote it."""
        return self._stored is not None and not self.path.exists()

    def save(self) -> None:
        """If another terminal has changed this chat meanwhile, both are kept, under two ids.

        A chat that was deleted meanwhile stays deleted.
        """
        data = msgspec.json.encode(_File(VERSION, self.turns))
        try:
            with _locked(self._folder):
                if self.deleted:
                    return
                if self._changed_elsewhere():
                    self.id, self._stored = _new_id(), None
                write_private(self.path, data)
        except OSError as error:
            raise PyriteError(
                f"The chat could not be saved in {self._folder}: {error.strerror}."
            ) from error
        self._stored = data

    def discard(self) -> None:
        """Remove the file, unless another terminal has gone on with this chat."""
        if not self._changed_elsewhere():
            remove(self._home, [self.path])
            self._stored = None

    def _changed_elsewhere(self) -> bool:
        return self.path.exists() and self.path.read_bytes() != self._stored


def newest_first(home: Home) -> list[tuple[float, Path]]:
    """When each chat last changed, and its file."""
    found = []
    for path in home.folder("chats").glob("*.json"):
        with suppress(FileNotFoundError):  # deleted meanwhile
            found.append((path.stat().st_mtime, path))
    return sorted(found, reverse=True)


def title(home: Home, id: str, width: int = 50) -> str:
    try:
        first = next(iter(SavedChat.load(home, id).questions), "")
    except PyriteError:
        return "(cannot be read)"
    # What was typed says more than the piped text before it.
    return one_line(first.rpartition("\n\n")[2], width)


def find(home: Home, id: str) -> Path:
    if id == "last":
        for _, path in newest_first(home):
            return path
        raise PyriteError("No chat is saved yet. Start one with `pyrite-client chat`.")
    path = home.folder("chats") / f"{id}.json"
    if not re.fullmatch(r"[\w-]{1,64}", id) or not path.is_file():
        raise PyriteError(
            f"There is no chat {id!r:.60}. Give `last`, or an id from `pyrite-client chats`."
        )
    return path


def remove(home: Home, paths: Collection[Path]) -> None:
    folder = home.folder("chats")
    with explaining("delete"), _locked(folder):
        # Nobody writes while the lock is held, so every draft is one that a crash left.
        for path in (*paths, *drafts(folder, "*.json")):
            path.unlink(missing_ok=True)


def _new_id() -> str:
    return os.urandom(4).hex()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps a save from putting back a chat that is being deleted."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder, and the chat must still be saved.
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)
