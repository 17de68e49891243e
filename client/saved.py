"""Saved chats: one JSON file each, so that damage to one touches no other."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from pyrite.shared.errors import PyriteError
from pyrite.shared.files import write_private
from pyrite.shared.home import Home
from pyrite.shared.requests import Turn

VERSION = 1


class _Header(msgspec.Struct):
    version: int


class _File(_Header):
    turns: list[Turn]


class SavedChat:
    def __init__(self, home: Home) -> None:
        self.turns: list[Turn] = []
        self._folder = home.folder("chats")
        self._stored: bytes | None = None
        self.id = self._new_id()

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

    def save(self) -> None:
        """If another terminal has changed this chat meanwhile, both are kept, under two ids."""
        data = msgspec.json.encode(_File(VERSION, self.turns))
        try:
            if self._changed_elsewhere():
                self.id = self._new_id()
            write_private(self.path, data)
        except OSError as error:
            raise PyriteError(
                f"The chat could not be saved in {self._folder}: {error.strerror}."
            ) from error
        self._stored = data

    def discard(self) -> None:
        """Remove the file, unless another terminal has gone on with this chat."""
        if not self._changed_elsewhere():
            self.path.unlink(missing_ok=True)

    def _changed_elsewhere(self) -> bool:
        return self.path.exists() and self.path.read_bytes() != self._stored

    def _new_id(self) -> str:
        return os.urandom(4).hex()


def newest_first(home: Home) -> list[tuple[float, Path]]:
    """When each chat last changed, and its file."""
    found = []
    for path in home.folder("chats").glob("*.json"):
        with suppress(FileNotFoundError):  # deleted meanwhile
            found.append((path.stat().st_mtime, path))
    return sorted(found, reverse=True)


def title(home: Home, id: str) -> str:
    try:
        first = next(iter(SavedChat.load(home, id).questions), "")
    except PyriteError:
        return "(cannot be read)"
    return first.rpartition("\n\n")[2]  # what was typed says more than the piped text before it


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
