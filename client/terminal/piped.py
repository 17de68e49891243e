"""Reads what is piped to `chat`."""

import os
import re
import select
import sys
from contextlib import suppress
from glob import iglob

from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.spinner import Spinner, watched

MAX_BYTES = 16 << 20  # about four million tokens
# Only Linux can tell for sure that an open pipe is not part of a pipeline.
_GRACE_SECONDS = 0.5 if sys.platform == "linux" else 3.0


def read_piped(required: bool) -> str:
    """Standard input as text. Unless `required`, an input that nobody writes to counts as empty."""
    if sys.stdin is None or (sys.stdin.isatty() and not required):
        return ""
    with Spinner("Waiting for standard input") as spinner:
        if sys.stdin.isatty():
            spinner.close()
        if not (required or _readable(_GRACE_SECONDS) or _in_pipeline() or _readable(0)):
            spinner.close()
            print("Standard input is open but silent. Add - to wait for it.", file=sys.stderr)
            return ""
        try:
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        except OSError as error:
            if required:
                raise PyriteError(f"Cannot read standard input: {error.strerror}.") from error
            return ""  # nohup leaves it open for writing only
    if not data and not required and watched():  # as after `git diff` with nothing changed
        print("Standard input is empty, so only the prompt is sent.", file=sys.stderr)
    return decode(data)


def decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise PyriteError(f"The input is over {MAX_BYTES >> 20} MiB. Send a part of it.")
    text = data.decode("utf-8-sig", "surrogateescape")
    if bad := re.search("[\0\udc80-\udcff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise PyriteError(
            f"The input is binary, or text that is not UTF-8, at line {line:,}. "
            "Convert it first, as with `iconv -f latin1 -t utf-8`."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")


def _readable(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _in_pipeline() -> bool:
    """Tells `slow-command | chat` from a pipe that an editor or a job runner left open."""
    if sys.platform == "linux":
        pipe = os.readlink("/proc/self/fd/0")
        for output in iglob("/proc/[0-9]*/fd/1"):
            with suppress(OSError):
                if pipe.startswith("pipe:") and os.readlink(output) == pipe:
                    return True
        return False
    import psutil

    # A shell makes the first command of a pipeline the leader of its process group.
    lineage = [os.getpid(), *(parent.pid for parent in psutil.Process().parents())]
    return os.getpgrp() not in lineage and psutil.pid_exists(os.getpgrp())
