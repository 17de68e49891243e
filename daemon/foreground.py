"""Makes this process the daemon: its lock, its log, its limits and its exit status."""

import logging
import os
import resource
import sys
import traceback
from contextlib import suppress
from logging.handlers import RotatingFileHandler

from pyrite.shared.checkpoint.hub import fetch_model
from pyrite.shared.errors import PyriteError
from pyrite.shared.service import notices
from pyrite.shared.service.control import prepare
from pyrite.shared.service.home import Home
from pyrite.shared.service.lock import take_lock
from pyrite.shared.service.settings import Flags, load_settings, remember, remembered, typed
from pyrite.shared.terminal.printable import printable, unbroken

LOG_BYTES, OLD_LOGS = 2_000_000, 3
# macOS allows 256 by default. A large pool has more segments than that, and the gateway, which
# inherits this limit, needs several descriptors for each request.
OPEN_FILES = 4096


def serve(flags: Flags, managed: bool) -> None:
    status = os.EX_CONFIG
    try:
        home = Home.default()
        if not take_lock(home):
            status = os.EX_TEMPFAIL
            raise PyriteError("The service is already running. End it with `pyrite-client stop`.")
        _serve(home, flags)
    except PyriteError as error:
        if logging.root.handlers:
            logging.error("Error: %s", unbroken(str(error)), extra={"shown": True})
        print(f"Error: {unbroken(str(error))}", file=sys.stderr)
        # launchd restarts after any failure, and a restart would not mend this one.
        sys.exit(0 if managed else status)
    except Exception:
        if logging.root.handlers:  # in the background, nobody sees standard error
            logging.exception("the daemon crashed", extra={"shown": True})
        raise


def _serve(home: Home, flags: Flags) -> None:
    _start_log(home)
    name = prepare(home, flags)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, OPEN_FILES), hard), hard))
    # The core dump of a worker would put every prompt in its memory on the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    # Pyrite brings its own threads. These libraries' pools would only take memory and cores.
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    from pyrite.daemon.main import Daemon

    for notice in notices.at_start(home, flags):
        logging.warning("%s", notice)
    try:
        service = Daemon(name, fetch_model(name), load_settings(home, **flags), home)
    except PyriteError as error:
        raise PyriteError(f"{error}{_taken_over(home, flags)}", error.code) from error
    try:
        service.run(on_ready=lambda: _remember(home, flags | {"model": name}))
    except PyriteError:
        raise
    except Exception as error:
        # The error's own text may quote a prompt, so only its kind and its place are told.
        place = "".join(traceback.format_tb(error.__traceback__))
        logging.error("the daemon crashed with %s\n%s", type(error).__name__, place)
        sys.exit(1)


def _taken_over(home: Home, flags: Flags) -> str:
    """A start may fail for a flag that the user gave long ago."""
    earlier = {key: value for key, value in remembered(home, flags).items() if key != "model"}
    if not earlier:
        return ""
    return f" This start took {typed(earlier)} from the last one; delete {home.last_start} to undo."


def _remember(home: Home, flags: Flags) -> None:
    try:
        remember(home, flags)
    except (OSError, PyriteError) as error:  # Nothing here is worth stopping a running service.
        logging.warning("the flags of this start were not saved for the next: %s", error)


class _Printable(logging.Formatter):
    """The log is read in terminals, and it quotes file names and what the children print."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _start_log(home: Home) -> None:
    logging.raiseExceptions = False  # a full disk must not stop the service
    file = RotatingFileHandler(home.log, "a", LOG_BYTES, OLD_LOGS, "utf-8", delay=True)
    handlers: list[logging.Handler] = [file]
    if sys.stderr.isatty():
        handlers.append(logging.StreamHandler())
        handlers[-1].addFilter(lambda record: not hasattr(record, "shown"))
    for handler in handlers:
        handler.setFormatter(_Printable("%(asctime)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    logging.getLogger("pyrite").setLevel(logging.INFO)
