"""The service's settings: flags, then the environment, then the file, then the last start."""

import os
import tomllib
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pyrite.shared.errors import PyriteError
from pyrite.shared.files import write_private
from pyrite.shared.home import Home
from pyrite.shared.sizes import parse_size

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


class _LastStart(Struct):
    version: Literal[1]
    flags: Flags


def load_settings(home: Home, **flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    values = _from_file(home) | _from_environment() | check_flags(flags)
    last = recall(home)
    model = values.setdefault("model", last.get("model"))
    # A budget that was chosen for one model says nothing about another.
    if model and last.get("model") in (model, os.path.realpath(os.path.expanduser(model))):
        values.setdefault("memory", last.get("memory"))
    return Settings(**values)


def check_flags(flags: Flags) -> Flags:
    """The flags that were given, in the types of `Settings`."""
    return {
        key: _check(key, value, f"--{key.replace('_', '-')}")
        for key, value in flags.items()
        if value is not None and value != ()
    }


def remember(home: Home, flags: Flags) -> None:
    """Keep the flags of a start that went well, and a remembered budget that it went on with."""
    with suppress(OSError, PyriteError):  # nothing here is worth stopping a running service
        kept = check_flags(flags)
        memory = recall(home).get("memory")
        if memory and memory == load_settings(home, **kept).memory:
            kept["memory"] = memory
        write_private(home.last_start, msgspec.json.encode(_LastStart(1, kept)))


def recall(home: Home) -> Flags:
    try:
        last = msgspec.json.decode(home.last_start.read_bytes(), type=_LastStart)
        return check_flags(last.flags)
    except (OSError, ValueError, msgspec.DecodeError, PyriteError):
        return {}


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


def _from_environment() -> Flags:
    values = {}
    for key in KEYS:
        variable = f"PYRITE_{key.upper()}"
        if text := os.environ.get(variable, "").strip():  # a CRLF .env file leaves a CR on each
            is_list = _WANTED.get(key) == _NAMES
            value = text.replace(",", " ").split() if is_list else text
            values[key] = _check(key, value, variable)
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
        return getattr(msgspec.convert({key: value}, Settings, strict=False), key)
    except PyriteError as error:
        raise PyriteError(f"{source}: {error}") from error
    except msgspec.ValidationError as error:
        # The value stays out of the message, which is logged: it may be the API key.
        raise PyriteError(f"{source} must be {_WANTED.get(key, 'text in quotes')}.") from error
