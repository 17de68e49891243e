"""Shows and deletes the KV caches that the service keeps, whether it runs or not."""

import time
from collections.abc import Collection

from pyrite.client.connection import stream
from pyrite.client.terminal.saved import newest_first, title
from pyrite.shared.errors import PyriteError, explaining
from pyrite.shared.requests import Forget
from pyrite.shared.service.home import Home
from pyrite.shared.service.kv_folder import KVFolder, owner
from pyrite.shared.service.lock import daemon_pid
from pyrite.shared.service.processes import STOP_SECONDS
from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.spinner import Spinner


def forget(home: Home, chats: Collection[str] = ()) -> None:
    """Delete the caches of these chats, or all caches if none is named."""
    try:
        # Memory goes first, because a worker writes what it holds there when it is next idle.
        with Spinner("Waiting for the service"):
            for chat in chats or [""]:
                _drop_from_memory(home, chat)
    finally:
        with explaining("delete", fix="Mend that, then run `pyrite-client cache --clear`."):
            KVFolder(home.prefixes).purge(chats)


def describe(home: Home) -> str:
    folder = KVFolder(home.prefixes)
    files = [(stat.st_size, folder.owners(path)) for path, stat in folder.files().items()]
    if not files:
        return f"Nothing is kept in {home.prefixes}."
    chats = {owner(path.stem): path.stem for _, path in newest_first(home)}
    rows = {
        f"{id}  {title(home, id)}": size
        for listed, id in chats.items()
        if (size := sum(size for size, owners in files if listed in owners))
    }
    rows["Editors, agents and other requests"] = sum(
        size for size, owners in files if owners and not owners & chats.keys()
    )
    rows["Of unknown origin"] = sum(size for size, owners in files if not owners)
    total = format_size(sum(size for size, _ in files))
    count = f"{len(files):,} file{'' if len(files) == 1 else 's'}"
    lines = [f"{format_size(size):>9}  {name}" for name, size in rows.items() if size]
    return "\n".join([f"{total} in {count} in {home.prefixes}", *lines])


def _drop_from_memory(home: Home, chat: str) -> None:
    """A service that is stopping saves its caches first, so that one is waited out."""
    deadline = time.monotonic() + STOP_SECONDS
    while daemon_pid(home) is not None:
        try:
            list(stream(Forget(chat), home))
            return
        except PyriteError as error:
            if error.code != "unavailable" or time.monotonic() > deadline:
                raise PyriteError(
                    "The files are deleted, but the running service did not drop its KV caches "
                    "and may write them again. Run `pyrite-client stop`, then "
                    "`pyrite-client cache --clear`.",
                    "unavailable",
                ) from error
            time.sleep(0.1)
