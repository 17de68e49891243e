"""Brings the service to the state that a command asks for."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

from pyrite.client.connection import get_status
from pyrite.shared.errors import PyriteError
from pyrite.shared.files import write_private
from pyrite.shared.protocol.status import STARTED, Status
from pyrite.shared.service import control, notices, processes
from pyrite.shared.service.home import Home
from pyrite.shared.service.lock import daemon_pid, open_lock
from pyrite.shared.service.settings import VARIABLES, Flags, last_start, load_settings, typed
from pyrite.shared.terminal.command import echo
from pyrite.shared.terminal.spinner import Spinner

_FAULT_SECONDS = 5.0  # in which the daemon may mend a fault by itself


def start(home: Home, flags: Flags) -> Status:
    """A ready service: the running one if it agrees with `flags`, or else a new one."""
    return _faultless(home, reach(home, flags))


def reach(home: Home, flags: Flags) -> Status:
    """`start` for a chat, which a fault may not touch. One that does will fail the request."""
    flags = control.canonical_flags(flags)
    with Spinner("Waiting for the service"):
        status = _status(home)
    if status is None or status.state not in STARTED:
        with _turn(home):
            if (status := _settled(home)) is None:
                return _launch(home, _installed_flags(home) | flags)
    _check_agrees(home, status, flags)
    return status


def switch(home: Home, flags: Flags) -> Status:
    """Restart with `flags` changed. If that fails, the old service comes back."""
    flags = control.canonical_flags(flags)
    with _turn(home), _variables_of_daemon(home):
        old = None
        with suppress(PyriteError):  # A service that does not answer can still be replaced.
            old = _status(home)
        kept = last_start(home).flags | _installed_flags(home)
        kept |= {"model": old.model} if old else {}
        wanted = kept | flags
        control.check(home, wanted)  # the old service answers on during a download
        control.stop(home)
        try:
            status = _launch(home, wanted)
        except KeyboardInterrupt:
            echo("The service is stopped. `pyrite-client start` starts it.", err=True)
            raise
        except PyriteError as error:
            if old is None:
                raise
            raise PyriteError(f"{error} {_restore(home, kept, old)}", error.code) from error
    return _faultless(home, status)


def check_reachable(home: Home) -> None:
    """Raise if a daemon is serving on a socket that has been deleted."""
    path = home.socket("clients")
    # The daemon makes its socket before its children, and removes it after they are gone.
    lost = not path.exists() and processes.children(home) and not path.exists()
    if lost and (pid := daemon_pid(home)):
        raise PyriteError(
            f"The service runs as process {pid} but cannot be reached, because {path} was "
            "deleted. Run `pyrite-client stop`, then start it again.",
            "unavailable",
        )


@contextmanager
def undoing_a_refused_start(home: Home) -> Iterator[None]:
    """Stop a service that was started for a prompt that it cannot hold, unless others use it."""
    was_running, record = daemon_pid(home) is not None, b""
    with suppress(OSError):
        record = home.last_start.read_bytes()
    try:
        yield
    except PyriteError as error:
        if error.code == "context_length" and not was_running and (status := _status(home)):
            used = status.requests or any(worker.prefill_tokens for worker in status.workers)
            if not used:
                control.stop(home)
                with suppress(OSError):  # Or the next start would take up the same --context.
                    home.last_start.unlink()
                    if record:
                        write_private(home.last_start, record)
        raise


@contextmanager
def _variables_of_daemon(home: Home) -> Iterator[None]:
    """Carry over settings that another shell gave the daemon. Its API key must not be lost."""
    theirs: dict[str, str] = {}
    with suppress(psutil.Error):
        theirs = psutil.Process(pid).environ() if (pid := daemon_pid(home)) else {}
    names = VARIABLES.keys() & theirs.keys() - os.environ.keys()
    os.environ.update({name: theirs[name] for name in names})
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]


def _launch(home: Home, flags: Flags) -> Status:
    told = notices.at_start(home, flags)
    control.launch(home, flags, lambda: _is_ready(home))
    status = get_status(home)
    _check_agrees(home, status, flags)  # a daemon that someone ran by hand may have won the lock
    if not flags.items() <= last_start(home).flags.items():
        told.append("The flags could not be saved for the next start. See `pyrite-client logs`.")
    for notice in told:
        echo(notice, err=True)
    return status


def _faultless(home: Home, status: Status) -> Status:
    deadline = time.monotonic() + _FAULT_SECONDS
    with Spinner("Waiting for the service"):
        while status.fault:
            if time.monotonic() > deadline:
                raise PyriteError(f"The service runs, but fails: {status.fault}", "unavailable")
            time.sleep(0.1)
            status = get_status(home)
    return status


def _restore(home: Home, flags: Flags, old: Status) -> str:
    """Start the old service again, and say how that went."""
    # The settings file may be what has changed, so overrule it where it differs.
    settings = load_settings(home, **flags)
    worked = {"memory": old.budget.total, "context": old.context}
    differs = {k: v for k, v in worked.items() if getattr(settings, k) not in (v, None)}
    try:
        _launch(home, flags | differs)
    except PyriteError as error:
        return f"The old service did not start again either: {error}"
    return "The old service is running again."


def _installed_flags(home: Home) -> Flags:
    installed = control.installed(home)
    return installed.flags if installed else {}


def _check_agrees(home: Home, status: Status, flags: Flags) -> None:
    running: Flags = {
        "model": status.model,
        "memory": status.budget.total,
        "context": status.context,
        "workers": len(status.workers),
        "port": urlsplit(status.url).port,
        "backend": status.backend,
    }
    for key, value in flags.items():
        # `host` comes only from the daemon's own command line, and the status does not give it.
        anything = key not in running or (key, value) in (("port", 0), ("backend", "auto"))
        if not anything and value != running[key]:
            raise PyriteError(
                f"The service is running with {typed({key: running[key]})}. Leave out --{key} "
                f"to use it, or run `pyrite-client switch {typed(flags)}`."
            )


def _status(home: Home) -> Status | None:
    """None unless a daemon listens. One that listens and does not answer is an error."""
    try:
        return get_status(home) if _listens(home) else None
    except PyriteError:
        if _listens(home):
            raise
        return None


def _listens(home: Home) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a frozen daemon's backlog may be full
        return probe.connect_ex(str(home.socket("clients"))) in (0, errno.EAGAIN)


def _is_ready(home: Home) -> bool:
    with suppress(PyriteError):  # a new daemon may be too busy to answer
        return (status := _status(home)) is not None and status.state in STARTED
    return False


def _settled(home: Home) -> Status | None:
    """Wait out a service that is starting or stopping."""
    deadline = time.monotonic() + control.START_SECONDS
    with Spinner("Waiting for the service"):
        while daemon_pid(home) is not None:
            check_reachable(home)
            if status := _status(home):
                if status.state in STARTED:
                    return status
                if status.fault:
                    raise PyriteError(status.fault, "unavailable")
            if time.monotonic() > deadline:
                raise PyriteError("The service is not getting ready. See `pyrite-client logs`.")
            time.sleep(0.05)
    return None


@contextmanager
def _turn(home: Home) -> Iterator[None]:
    """One command at a time starts or replaces the service."""
    with open(open_lock(home, "launch.lock"), "ab") as file:
        with Spinner("Waiting for another command to start the service"):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
