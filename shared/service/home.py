"""Where one instance keeps its state."""

import hashlib
import os
import stat
from pathlib import Path

from pyrite.shared.errors import explaining

MAX_SOCKET_PATH = 103  # macOS's limit, applied everywhere


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings = root / "settings.toml"
        self.last_start = root / "last.json"
        self.installed = root / "installed.json"
        self.prefixes = root / "prefixes"
        # The daemon holds `flock` on this file while it runs, and writes its pid there.
        self.lock = root / "run" / "daemon.lock"

    @classmethod
    def default(cls) -> "Home":
        """`PYRITE_HOME`, or the system's folder for a user's application data."""
        import platformdirs  # slow to import, and help has no use for it

        root = os.environ.get("PYRITE_HOME") or platformdirs.user_data_path("pyrite")
        return cls(Path(root).expanduser().resolve())

    @property
    def log(self) -> Path:
        return self.folder("logs") / "pyrite.log"

    @property
    def stderr(self) -> Path:
        """What a daemon in the background printed, which matters if it died before it could log."""
        return self.folder("logs") / "stderr.log"

    def folder(self, name: str) -> Path:
        """A folder that only this user can enter, made on first use."""
        return _private(self.root / name)

    def address(self, name: str) -> str:
        return f"ipc://{self.socket(name)}"

    def socket(self, name: str) -> Path:
        path = self.folder("run") / name
        if len(os.fsencode(path)) > MAX_SOCKET_PATH:
            digest = hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]
            path = _private(Path(f"/tmp/pyrite-{os.getuid()}-{digest}")) / name
        return path


def _private(folder: Path) -> Path:
    with explaining("use", folder, "Set PYRITE_HOME to a folder of your own."):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(0, "It belongs to another user")
        if stat.S_IMODE(folder.stat().st_mode) != 0o700:
            folder.chmod(0o700)
    return folder
