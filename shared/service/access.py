"""Refuses the settings for who may call that no request could ever match.

The gateway compares hosts, origins and keys exactly, so a pattern or a URL would do nothing.
"""

import re

from pyrite.shared.errors import PyriteError

_NAME = r"[\w-][\w.-]*|\[[0-9a-f:.]+\]"
_HOST = re.compile(rf"(?:{_NAME})(?::\d+)?|[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*", re.ASCII)
# Desktop applications have schemes of their own, and Electron's may name the host ".".
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://(?:{_NAME}|\.)(?::([1-9]\d*))?", re.ASCII)
_IMPLIED_PORTS = {("http", "80"), ("https", "443")}  # which a browser leaves out


def check_hosts(hosts: tuple[str, ...]) -> None:
    for host in hosts:
        if not _HOST.fullmatch(host.lower()):
            raise _unmatched(host, 'each name in full and with no scheme, as in "box.example"')


def check_origins(origins: tuple[str, ...]) -> None:
    for origin in origins:
        written = origin.lower().rstrip("/")
        match = _ORIGIN.fullmatch(written)
        if match and match.groups() in _IMPLIED_PORTS:
            raise _unmatched(origin, f'it without its port, as "{written.rpartition(":")[0]}"')
        if not match and written != "null":  # the origin of a local file or a sandboxed frame
            raise _unmatched(
                origin, 'each origin in full and with no path, as in "http://localhost:3000"'
            )


def check_key(key: str) -> None:
    if not key or key != key.strip(" ") or re.search(r"[\x00-\x1f\x7f]", key):
        raise PyriteError(
            "no client can send a key that is empty, has a space at an end or holds a control "
            "character. Choose another, or remove the setting to ask for none."
        )


def _unmatched(entry: str, form: str) -> PyriteError:
    cause = "is a wildcard, and entries are matched exactly" if "*" in entry else "can never match"
    return PyriteError(f"{entry!r:.100} {cause}. Remove it, or write {form}.")
