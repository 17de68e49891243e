"""Makes this process the daemon: its lock, its log, its limits and its exit status."""

import logging
import os
import resource
import sys
from contextlib import suppress
from logging.handlers import RotatingFileHandler

from pyrite.shared.errors import PyriteError
from pyrite.shared.home import Home
from pyrite.shared.hub import fetch_model
from pyrite.shared.lock import take_lock
from pyrite.shared.service import prepare
from pyrite.shared.settings import Flags, load_settings, remember

LOG_BYTES, OLD_LOGS = 2_000_000, 3
OPEN_FILES = 4096  # launchd's default of 256 is fewer than a large pool has segments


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
            logging.error("Error: %s", error, extra={"shown": True})
        print(f"Error: {error}", file=sys.stderr)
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
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), hard))
    # Pyrite brings its own threads. These libraries' pools would only take memory and cores.
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    from pyrite.daemon.service import Service

    Service(name, fetch_model(name), load_settings(home, **flags), home).run(
        on_ready=lambda: remember(home, flags | {"model": name})
    )


def _start_log(home: Home) -> None:
    logging.raiseExceptions = False  # a full disk must not stop the service
    file = RotatingFileHandler(home.log, "a", LOG_BYTES, OLD_LOGS, "utf-8", delay=True)
    handlers: list[logging.Handler] = [file]
    if sys.stderr.isatty():
        handlers.append(logging.StreamHandler())
        handlers[-1].addFilter(lambda record: not hasattr(record, "shown"))
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", handlers=handlers)
    logging.getLogger("pyrite").setLevel(logging.INFO)
