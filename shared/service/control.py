"""Starts, stops and installs the daemon's process, through the service manager where installed."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from pyrite.shared.checkpoint import hub
from pyrite.shared.errors import PyriteError, explaining
from pyrite.shared.files import write_private
from pyrite.shared.service import processes
from pyrite.shared.service.home import Home
from pyrite.shared.service.lock import daemon_pid
from pyrite.shared.service.managers import manager_for
from pyrite.shared.service.settings import VARIABLES, Flags, check_flags, load_settings
from pyrite.shared.service.stopping import end_service, find_service
from pyrite.shared.spec.model import ModelSpec
from pyrite.shared.terminal.spinner import Spinner

START_SECONDS = 600  # a large trunk, on what may be a slow disk and a busy machine
_SMALL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")


class Installed(msgspec.Struct):
    """What a service definition was made from, so that it can be made again with a change."""

    flags: Flags
    environment: dict[str, str]
    version: Literal[1] = 1


def prepare(home: Home, flags: Flags) -> str:
    """Check the settings and download the model, here where the user can watch. Names the model."""
    model = load_settings(home, **flags).model
    if not model:
        raise PyriteError(
            "No model is chosen yet. Add --model with a folder or a Hugging Face id, "
            f"such as {next(iter(hub.downloaded_models()), _SMALL_MODEL)}."
        )
    hub.fetch_model(model)
    ModelSpec(hub.fetch_config(model))
    return hub.canonical_name(model)


def check(home: Home, flags: Flags) -> str:
    """`prepare`, and refuse a model or a budget before a running service is stopped for it."""
    model = prepare(home, flags)
    with Spinner(f"Checking {os.path.basename(model)}"):
        env = os.environ | _environment(home)
        result = subprocess.run(_command(flags, "check"), capture_output=True, cwd="/", env=env)
    if result.returncode and (reason := _last_error(result.stderr)):
        raise PyriteError(reason)
    return model


def canonical_flags(flags: Flags) -> Flags:
    """The flags that were given, in a form that means the same to another process."""
    given = check_flags(flags)
    return given | {"model": hub.canonical_name(given["model"])} if "model" in given else given


def installed(home: Home) -> Installed | None:
    if not manager_for(home).path.exists():
        return None
    try:
        return msgspec.json.decode(home.installed.read_bytes(), type=Installed)
    except (OSError, msgspec.DecodeError) as error:
        raise PyriteError(
            f"Cannot read {home.installed}. Run `pyrite-daemon uninstall`, then install again."
        ) from error


def launch(home: Home, flags: Flags, ready: Callable[[], bool]) -> None:
    """Start a daemon and wait until `ready()`. A start that fails leaves nothing changed."""
    before = installed(home)
    with Spinner(f"Starting {os.path.basename(prepare(home, flags))}"):
        if before:
            _launch_managed(home, Installed(flags, before.environment | _environment(home)), ready)
        else:
            _launch_detached(home, flags, ready)


def stop(home: Home) -> bool:
    """Return once every process of the service is gone. False if there was none."""
    with Spinner("Stopping the service"):
        families = find_service(home)
        if (manager := manager_for(home)).path.exists():
            manager.stop()
        return end_service(home, families)


def install(home: Home, **flags: Any) -> Path:
    """Run the service now and at each login. Returns the definition's path."""
    manager_for(home).check()
    flags = canonical_flags(flags)
    model = check(home, flags)
    stop(home)
    # Making requests is the client's job, but a daemon also records its start once it is ready.
    earlier = _changed(home.last_start)
    wanted = Installed(flags, _environment(home))
    with Spinner(f"Starting {os.path.basename(model)}"):
        _launch_managed(home, wanted, lambda: _changed(home.last_start) != earlier)
    return manager_for(home).path


def uninstall(home: Home) -> bool:
    """Stop the installed service and remove its definition. False if there was none."""
    manager = manager_for(home)
    if not manager.path.exists():
        return False
    stop(home)
    manager.remove()
    home.installed.unlink(missing_ok=True)
    return True


def _launch_detached(home: Home, flags: Flags, ready: Callable[[], bool]) -> None:
    output = home.stderr  # a pipe would break when this process ends
    try:
        with output.open("wb") as stderr:
            process = subprocess.Popen(
                _command(flags),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                cwd="/",
                env=os.environ | _environment(home),
                start_new_session=True,
            )
    except OSError as error:
        raise PyriteError(f"Cannot start the service: {error}.", "unavailable") from error

    def alive() -> bool:
        lost_race = process.poll() == os.EX_TEMPFAIL
        return process.returncode is None or (lost_race and daemon_pid(home) is not None)

    try:
        _wait(ready, alive, {output: 0})
    except BaseException:
        if process.poll() is None:
            processes.end(processes.family(process.pid))
        raise


def _launch_managed(home: Home, wanted: Installed, ready: Callable[[], bool]) -> None:
    manager = manager_for(home)
    command = [*_command(wanted.flags), "--managed"]
    files = {
        home.installed: msgspec.json.encode(wanted),
        manager.path: manager.define(command, wanted.environment),
    }
    before = {path: path.read_bytes() for path in files if path.exists()}
    logged = home.log.stat().st_size if home.log.exists() else 0
    try:
        _write({path: data for path, data in files.items() if data != before.get(path)})
        _write({home.stderr: b""})  # launchd only appends to it
        pid = manager.start()
        daemon = processes.family(pid)[:1] if pid else []
        _wait(ready, lambda: any(map(processes.alive, daemon)), {home.log: logged, home.stderr: 0})
    except BaseException:
        if manager.path in before:
            manager.stop()
            _write(before)
        else:
            manager.remove()
            home.installed.unlink(missing_ok=True)
        raise


def _write(files: dict[Path, bytes]) -> None:
    for path, data in files.items():
        with explaining("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_private(path, data)


def _wait(ready: Callable[[], bool], alive: Callable[[], bool], outputs: dict[Path, int]) -> None:
    """If the daemon ends first, its reason is in one of `outputs`, after the byte given."""
    deadline = time.monotonic() + START_SECONDS
    while not ready():
        if not alive():
            written = {path: _read_from(path, start) for path, start in outputs.items()}
            if reason := _last_error(b"\n".join(written.values())):
                raise PyriteError(reason)
            output = max(written, key=lambda path: bool(written[path]))
            raise PyriteError(f"The service ended while starting. See {output}.", "unavailable")
        if time.monotonic() > deadline:
            raise PyriteError("The service took too long to start. See `pyrite-client logs`.")
        time.sleep(0.03)


def _read_from(path: Path, start: int) -> bytes:
    written = path.read_bytes() if path.exists() else b""
    return written[start if start <= len(written) else 0 :]  # a log may have been rotated


def _last_error(output: bytes) -> str:
    lines = reversed(output.decode(errors="replace").splitlines())
    return next(filter(None, (f" {line}".partition(" Error: ")[2] for line in lines)), "")


def _changed(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _command(flags: Flags, verb: str = "run") -> list[str]:
    options = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    return [sys.executable, "-m", "pyrite.daemon", verb, *options]


def _environment(home: Home) -> dict[str, str]:
    """What the daemon needs of this environment, with paths that hold in any directory."""
    found = {"PYRITE_HOME": str(home.root)}
    for name in (*_CACHE_VARIABLES, *VARIABLES):
        if value := os.environ.get(name):
            is_path = name in _CACHE_VARIABLES or (name == "PYRITE_MODEL" and os.path.isdir(value))
            found[name] = os.path.abspath(os.path.expanduser(value)) if is_path else value
    return found
