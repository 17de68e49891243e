"""Tells the user of settings that have no effect, where that is no reason to refuse a start."""

import difflib
import os
from contextlib import suppress

import psutil

from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import (
    VARIABLES,
    Flags,
    last_start,
    load_settings,
    typed,
    variables,
)


def at_start(home: Home, flags: Flags) -> list[str]:
    """What the last start had and a start with `flags` will lack, and misspelt variables."""
    settings, last, notices = load_settings(home, **flags), last_start(home), []
    given = {key for key, value in flags.items() if value is not None}
    lost = {
        key: value
        for key, value in last.flags.items()
        if key not in {"model", *given} and getattr(settings, key) != value
    }
    unset = [
        name
        for name in last.variables
        if name not in variables() and VARIABLES.get(name) not in {"model", *given}
    ]
    if lacking := " ".join([typed(lost), *unset]).strip():
        notices.append(f"The last start had {lacking}, which this one goes without.")
    for name in sorted(os.environ.keys() - VARIABLES.keys() - {"PYRITE_HOME"}):
        if name.upper().startswith("PYRITE_"):
            for near in difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0.88):
                notices.append(f"{name} is not a setting. Did you mean {near}?")
    return notices


def while_running(home: Home, pid: int) -> list[str]:
    """The sources of settings that say something which the running daemon has not read."""
    unread = []
    with suppress(psutil.Error, OSError):
        daemon = psutil.Process(pid)
        theirs = daemon.environ()
        # A model's path is made absolute for the daemon, so that one cannot be compared.
        ours = variables().keys() - {"PYRITE_MODEL"}
        unread += [name for name in sorted(ours) if os.environ[name] != theirs.get(name)]
        if home.settings.stat().st_mtime > home.last_start.stat().st_mtime:
            unread.append(f"the latest {home.settings.name}")
    if not unread:
        return []
    return [f"It was started without {', '.join(unread)}. To change that, stop it and start again."]
