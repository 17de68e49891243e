"""`pyrite-client logs`. It does not hand over to `tail`, which would pass escape codes on."""

import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pyrite.shared.errors import PyriteError

_POLL_SECONDS = 0.2


def tail(log: Path, lines: int, follow: bool) -> Iterator[str]:
    """The last `lines` of the log, and with `follow` all that is written later."""
    if not log.exists() and not follow:
        raise PyriteError("Nothing is logged yet. Start the service with `pyrite-client start`.")
    wanted: int | None = lines if log.exists() else None
    while True:
        try:
            with log.open(encoding="utf-8", errors="replace") as file:
                yield "".join(deque(file, wanted))
                if not follow:
                    return
                wanted = None
                yield from _until_rotated(file, log)
        except FileNotFoundError:
            time.sleep(_POLL_SECONDS)
        except OSError as error:
            raise PyriteError(f"Cannot read {log}: {error.strerror}.") from error


def _until_rotated(file: TextIO, log: Path) -> Iterator[str]:
    current = True
    while current:
        time.sleep(_POLL_SECONDS)
        opened = os.fstat(file.fileno())
        current = log.exists() and os.path.samestat(log.stat(), opened)
        if opened.st_size < file.tell():  # someone has emptied it
            file.seek(0)
        yield file.read()
