"""The folder of saved KV caches, and which chats each file in it belongs to.

A file's owners are listed, one to a line, in a file of the same name in a second folder. Only the
request that writes a KV file starts its list. So a file from an older Pyrite has none, however it
is used later, and since it could hold any chat it goes whenever one is deleted.
"""

import hashlib
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path


def owner(chat: str) -> str:
    """How a chat is listed. "" stands for every request that is not a saved chat's."""
    return hashlib.sha256(chat.encode(errors="surrogateescape")).hexdigest()[:16]


class KVFolder:
    def __init__(self, path: Path) -> None:
        self._path, self._lists = path, path.with_name(f"{path.name}-owners")

    def files(self) -> dict[Path, os.stat_result]:
        """Every file, with those that a crash left half written."""
        found = {}
        for path in self._path.glob("*"):
            with suppress(FileNotFoundError):  # other processes use the folder too
                if path.is_file():
                    found[path] = path.stat()
        return found

    def owners(self, path: Path) -> set[str]:
        """Empty if they are not known."""
        try:
            return set((self._lists / path.name).read_text("ascii").split())
        except (OSError, ValueError):
            return set()

    def adopt(self, path: Path, chats: Collection[str], replaced: Iterable[Path] = ()) -> None:
        """List the owners of a new file: these chats, and those of the files that it contains."""
        inherited = [self.owners(each) for each in replaced]
        if all(inherited):
            self._append(path, _owners(chats).union(*inherited))
        else:
            self._unlist(path)

    def share(self, path: Path, chats: Collection[str]) -> None:
        """Add these chats to the owners of a file that was already there."""
        if (known := self.owners(path)) and (new := _owners(chats) - known):
            self._append(path, new)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._unlist(path)

    def purge(self, chats: Collection[str]) -> None:
        """Remove every file that may hold one of these chats, or all files if none is named."""
        wanted = _owners(chats)
        for path in self.files():
            if not chats or not (known := self.owners(path)) or known & wanted:
                self.remove(path)
        for path in self._lists.glob("*"):
            if not (self._path / path.name).exists():
                self._unlist(path)

    def _append(self, path: Path, owners: set[str]) -> None:
        try:
            self._lists.mkdir(mode=0o700, exist_ok=True)
            with (self._lists / path.name).open("a") as file:
                file.write("".join(f"{each}\n" for each in owners))
        except OSError:
            self._unlist(path)  # A list that lacks an owner is worse than none.

    def _unlist(self, path: Path) -> None:
        with suppress(OSError):
            (self._lists / path.name).unlink()


def _owners(chats: Collection[str]) -> set[str]:
    return {owner(chat) for chat in chats or [""]}
