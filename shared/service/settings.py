"""The service's settings: flags, then the environment, then the file, then the last start."""

import os
import re
import shlex
import tomllib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pyrite.shared.errors import PyriteError
from pyrite.shared.files import write_private
from pyrite.shared.service.home import Home
from pyrite.shared.sizes import MiB, format_size, parse_size

DEFAULT_PORT = 11535
VERSION = 1


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    model: str | None = None
    # None: a third of RAM, or less if the model needs less.
    memory: Annotated[int, Meta(ge=0)] | None = None
    context: Annotated[int, Meta(ge=16)] | None = None
    workers: Annotated[int, Meta(ge=1, le=16)] = 1
    backend: Literal["auto", "cpu", "mlx"] = "auto"
    host: str = "127.0.0.1"
    # None: DEFAULT_PORT, or any free port if that is taken. 0: any free port.
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    api_key: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    # Bytes of disk for saved KV caches; 0 saves none.
    prefix_cache: Annotated[int, Meta(ge=0)] = 4_000_000_000


Flags = dict[str, Any]
KEYS = Settings.__struct_fields__
VARIABLES = {f"PYRITE_{key.upper()}": key for key in KEYS}
_SIZE = 'a size in quotes, such as "5GB"'
_NAMES = 'a list of names, such as ["a", "b"]'
_WANTED = {
    "memory": _SIZE,
    "context": "a number of tokens, 16 or more",
    "workers": "a number from 1 to 16",
    "backend": "auto, cpu or mlx",
    "port": "a number from 0 to 65535",
    "allowed_hosts": _NAMES,
    "allowed_origins": _NAMES,
    "prefix_cache": _SIZE,
}
# The gateway compares hosts, origins and keys exactly, so a pattern or a URL would do nothing.
_ADDRESS = r"[\w-][\w.-]*|\[[0-9a-f:.]+\]"
_HOST = re.compile(rf"(?:{_ADDRESS})(?::\d+)?|[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*", re.ASCII)
# Desktop applications have schemes of their own, and Electron's may name the host ".".
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://(?:{_ADDRESS}|\.)(?::([1-9]\d*))?", re.ASCII)
_IMPLIED_PORTS = {("http", "80"), ("https", "443")}  # which a browser leaves out


class LastStart(Struct, omit_defaults=True):
    version: Literal[1]
    flags: Flags
    variables: list[str] = []  # Only the names are kept, since one value may be the API key.


def load_settings(home: Home, **flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    return Settings(**remembered(home, flags) | _given(home, flags))


def check_flags(flags: Flags) -> Flags:
    """The flags that were given, in the types of `Settings`."""
    return {
        key: _check(key, value, f"--{key.replace('_', '-')}")
        for key, value in flags.items()
        if value is not None and value != ()
    }


def typed(flags: Flags) -> str:
    """The flags as the user would write them."""
    words = {key: _exact_size(v) if key == "memory" else str(v) for key, v in flags.items()}
    return " ".join(f"--{key} {shlex.quote(word)}" for key, word in words.items())


def variables() -> dict[str, str]:
    """The settings in the environment, by variable. A CRLF .env file leaves a CR on each."""
    return {name: text for name in VARIABLES if (text := os.environ.get(name, "").strip())}


def remember(home: Home, flags: Flags) -> None:
    """Keep the flags of a start that went well, and the earlier ones that it went on with."""
    settings, earlier = load_settings(home, **flags), last_start(home).flags
    kept = {key: value for key, value in earlier.items() if getattr(settings, key) == value}
    last = LastStart(1, kept | check_flags(flags), list(variables()))
    write_private(home.last_start, msgspec.json.encode(last))


def last_start(home: Home) -> LastStart:
    try:
        last = msgspec.json.decode(home.last_start.read_bytes(), type=LastStart)
        return LastStart(1, check_flags(last.flags), last.variables)
    except (OSError, ValueError, msgspec.DecodeError, PyriteError):
        return LastStart(1, {})


def _given(home: Home, flags: Flags) -> Flags:
    """The file's settings, overridden by the environment's and then by the flags."""
    values = _from_file(home)
    for name, text in variables().items():
        key = VARIABLES[name]
        value = text.replace(",", " ").split() if _WANTED.get(key) == _NAMES else text
        values[key] = _check(key, value, name)
    return values | check_flags(flags)


def remembered(home: Home, flags: Flags) -> Flags:
    """What a start with these flags takes over from the last one."""
    given = _given(home, flags)
    last, unwanted = last_start(home).flags, set(given)
    model = given.get("model")
    # A budget and a context that were chosen for one model say nothing about another.
    if model and last.get("model") not in (model, os.path.realpath(os.path.expanduser(model))):
        unwanted |= {"memory", "context"}
    # An address that others can reach needs the key, which is never remembered.
    host = last.get("host", "")
    if not ("api_key" in given or host in ("localhost", "::1") or host.startswith("127.")):
        unwanted.add("host")
    return {key: value for key, value in last.items() if key not in unwanted}


def _exact_size(count: int) -> str:
    forms = (format_size(count), f"{count // 10**6}MB", f"{count // MiB}MiB", str(count))
    return next(form for form in forms if parse_size(form) == count)


def _from_file(home: Home) -> Flags:
    path = home.settings
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UnicodeDecodeError as error:
        raise PyriteError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise PyriteError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise PyriteError(
            f"{path} is not TOML: {error}. Write each line with straight quotes and ordinary "
            'spaces, which pasted text may lack, like this: memory = "5GB"'
        ) from error
    if str(version := table.pop("version", VERSION)) != str(VERSION):
        raise PyriteError(
            f"{path} has version {version!r} and this Pyrite reads {VERSION}. Upgrade Pyrite."
        )
    values = {key: _check(key, value, f"{key!r} in {path}") for key, value in table.items()}
    if values.get("model", "").startswith("."):  # the service has no working directory of its own
        values["model"] = os.path.normpath(home.root / values["model"])
    return values


def _check(key: str, value: Any, source: str) -> Any:
    if key not in KEYS:
        import difflib

        near = difflib.get_close_matches(key.lower(), KEYS, n=1)
        fix = f"Did you mean {near[0]!r}?" if near else f"The settings are {', '.join(KEYS)}."
        raise PyriteError(f"{source} is not a setting. {fix}")
    try:
        if _WANTED.get(key) == _SIZE and isinstance(value, str):
            value = parse_size(value)
        value = getattr(msgspec.convert({key: value}, Settings, strict=False), key)
        if key == "api_key" and value is not None:
            _check_key(value)
        elif key == "allowed_hosts":
            _check_hosts(value)
        elif key == "allowed_origins":
            _check_origins(value)
        return value
    except PyriteError as error:
        raise PyriteError(f"{source}: {error}") from error
    except msgspec.ValidationError as error:
        # The value stays out of the message, which is logged: it may be the API key.
        raise PyriteError(f"{source} must be {_WANTED.get(key, 'text in quotes')}.") from error


def _check_hosts(hosts: tuple[str, ...]) -> None:
    for host in hosts:
        if not _HOST.fullmatch(host.lower()):
            raise _unmatched(host, 'each name in full and with no scheme, as in "box.example"')


def _check_origins(origins: tuple[str, ...]) -> None:
    for origin in origins:
        written = origin.lower().rstrip("/")
        match = _ORIGIN.fullmatch(written)
        if match and match.groups() in _IMPLIED_PORTS:
            raise _unmatched(origin, f'it without its port, as "{written.rpartition(":")[0]}"')
        if not match and written != "null":  # the origin of a local file or a sandboxed frame
            raise _unmatched(
                origin, 'each origin in full and with no path, as in "http://localhost:3000"'
            )


def _check_key(key: str) -> None:
    if not key or key != key.strip(" ") or re.search(r"[\x00-\x1f\x7f]", key):
        raise PyriteError(
            "no client can send a key that is empty, has a space at an end or holds a control "
            "character. Choose another, or remove the setting to ask for none."
        )


def _unmatched(entry: str, form: str) -> PyriteError:
    cause = "is a wildcard, and entries are matched exactly" if "*" in entry else "can never match"
    return PyriteError(f"{entry!r:.100} {cause}. Remove it, or write {form}.")
