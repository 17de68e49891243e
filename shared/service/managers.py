"""launchd and systemd, behind one interface."""

import hashlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import platformdirs

from pyrite.shared.errors import PyriteError
from pyrite.shared.service.home import Home

# After `bootout`, launchd refuses the label with error 5 until the old job has gone, which may take
# the plist's whole ExitTimeOut.
BUSY_SECONDS = 20.0
_BUSY = 5
# macOS grants these to the terminal, and not to an agent that was installed from it.
_GUARDED = ("Desktop", "Documents", "Downloads")


class Launchd:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._label = f"local.{_name(home)}"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self._label}"
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self._label}.plist"

    def check(self) -> None:
        """Refuse an agent that macOS would stop before it could say why."""
        move = "Install Pyrite outside it, as `uv tool install` and `pipx install` do"
        needed = [
            (sys.prefix, "Python environment", move),
            (str(Path(__file__).parents[2]), "code", f"{move} without --editable"),
            (sys.base_prefix, "Python", "Install Pyrite with a Python that is outside it"),
            (str(self._home.root), "home folder", "Set PYRITE_HOME to a folder outside it"),
        ]
        for path, what, fix in needed:
            if folder := _guarded_folder(Path(path)):
                raise PyriteError(
                    f"macOS keeps background services out of {folder}, which holds Pyrite's "
                    f"{what} ({path}). {fix}, then run `pyrite-daemon install` again."
                )

    def define(self, command: list[str], environment: dict[str, str]) -> bytes:
        import plistlib

        plist = plistlib.loads(_template("pyrite.plist").encode())
        plist.update(Label=self._label, ProgramArguments=command, EnvironmentVariables=environment)
        return plistlib.dumps(plist | {"StandardErrorPath": str(self._home.stderr)})

    def start(self) -> int:
        """Load the definition as it is now, and return the daemon's pid."""
        self.stop()  # launchd reads a definition only when it loads it
        _call("launchctl", "enable", self._target)
        _call("launchctl", "bootstrap", self._domain, str(self.path), patience=BUSY_SECONDS)
        return _last_number(_call("launchctl", "kickstart", "-p", self._target))

    def stop(self) -> None:
        _call("launchctl", "bootout", self._target, check=False)  # fails if it is not loaded

    def remove(self) -> None:
        self.stop()
        self.path.unlink(missing_ok=True)


class Systemd:
    def __init__(self, home: Home) -> None:
        self._unit = f"{_name(home)}.service"
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = config / "systemd" / "user" / self._unit

    def check(self) -> None:
        """A user's unit can read all that the user can."""

    def define(self, command: list[str], environment: dict[str, str]) -> bytes:
        unit = _template("pyrite.service").format(
            command=" ".join(map(_quote, command)),
            environment=" ".join(_quote(f"{key}={value}") for key, value in environment.items()),
        )
        return unit.encode()

    def start(self) -> int:
        """Load the definition as it is now, and return the daemon's pid."""
        self._systemctl("enable", self._unit)  # which also reloads it
        # Starts that the user asks for must not count towards the limit on restarts.
        self._systemctl("reset-failed", self._unit, check=False)
        self._systemctl("start", self._unit)
        return _last_number(self._systemctl("show", "--property=MainPID", self._unit))

    def stop(self) -> None:
        self._systemctl("stop", self._unit, check=False)

    def remove(self) -> None:
        self._systemctl("disable", "--now", self._unit, check=False)
        self.path.unlink(missing_ok=True)
        self._systemctl("daemon-reload", check=False)

    def _systemctl(self, *arguments: str, check: bool = True) -> str:
        return _call("systemctl", "--user", *arguments, check=check)


def manager_for(home: Home) -> Launchd | Systemd:
    return Launchd(home) if sys.platform == "darwin" else Systemd(home)


def _name(home: Home) -> str:
    """Each home has a service of its own."""
    if home.root == platformdirs.user_data_path("pyrite").resolve():
        return "pyrite"
    return f"pyrite-{hashlib.sha256(os.fsencode(home.root)).hexdigest()[:8]}"


def _guarded_folder(path: Path) -> Path | None:
    # A Mac's disk ignores case, and a link does not get round the guard.
    folders = (Path.home() / name for name in _GUARDED)
    inside = Path(str(path.resolve()).lower()).is_relative_to
    return next((folder for folder in folders if inside(str(folder.resolve()).lower())), None)


def _template(name: str) -> str:
    from importlib.resources import files

    return files("pyrite.launchd").joinpath(name).read_text()


def _quote(word: str) -> str:
    """One word of a systemd unit, in which nothing is special."""
    escaped = re.sub(
        r'[\x00-\x1f\x7f"\\\udc80-\udcff]', lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", word
    )
    return f'"{escaped.replace("%", "%%")}"'


def _last_number(text: str) -> int:
    return int(["0", *re.findall(r"\d+", text)][-1])


def _call(*command: str, check: bool = True, patience: float = 0) -> str:
    """The command's output. It is tried again for `patience` seconds while launchd is busy."""
    deadline = time.monotonic() + patience
    try:
        while True:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
            )
            if done.returncode != _BUSY or time.monotonic() >= deadline:
                break
            time.sleep(0.25)
        if done.returncode == 0:
            return done.stdout
        cause = done.stderr.strip().partition("\n")[0].rstrip(".") or f"exit {done.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    if check:
        raise PyriteError(
            f"`{' '.join(command)}` failed: {cause}. Run this in a login session, or do without "
            "the service manager: `pyrite-daemon uninstall`, then `pyrite-client start`.",
            "unavailable",
        )
    return ""
