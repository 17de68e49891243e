"""The folder that a pack is written to, which can be resumed from wherever a run stopped.

The manifest is written first and marked unfinished, and lists each shard once that is on disk.
Shards keep the ending `.part` until all are whole, so that no other program loads them either.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from safetensors import safe_open

from pyrite.shared.checkpoint.folder import PACK_MANIFEST, Manifest
from pyrite.shared.errors import PyriteError
from pyrite.shared.files import read_json
from pyrite.shared.sizes import format_size

_SPARE_BYTES = 200_000_000  # packing must not leave the disk full
_HARMLESS = {".DS_Store", "lost+found", f"{PACK_MANIFEST}.part"}


class Folder:
    def __init__(self, path: Path, fd: int, fresh: Manifest) -> None:
        self.path, self._fd = path, fd
        self._manifest = self._find_manifest(fresh)
        assert self._manifest.unfinished
        self._sizes = self._manifest.unfinished.sizes

    def draft(self, name: str) -> Path:
        return self.path / f"{name}.part"

    def has(self, shard: str) -> bool:
        """Whether an earlier run wrote this shard, and it is still there."""
        path = self._find(shard)
        return path.exists() and path.stat().st_size == self._sizes.get(shard)

    def begin(self, needed: int) -> None:
        free = shutil.disk_usage(self.path).free
        if needed + _SPARE_BYTES > free:
            raise PyriteError(
                f"The pack needs {format_size(needed + _SPARE_BYTES)} more of disk and "
                f"{self.path} has {format_size(free)} free. Make room, or choose another disk."
            )
        self._save()

    def record(self, shard: str, checksums: dict[str, int]) -> None:
        self._sizes[shard] = self.draft(shard).stat().st_size
        self._manifest.checksums |= checksums
        self._save()

    def shard_of_each_tensor(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for shard in self._sizes:
            with safe_open(self._find(shard), "numpy") as file:
                found |= dict.fromkeys(self._manifest.checksums.keys() & file.keys(), shard)
        return found

    def write(self, name: str, data: bytes) -> None:
        with self.draft(name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self.draft(name).replace(self.path / name)
        os.fsync(self._fd)

    def finish(self) -> int:
        """Returns the size of the shards."""
        for shard in self._sizes:
            if self.draft(shard).exists():
                self.draft(shard).replace(self.path / shard)
        os.fsync(self._fd)
        self._manifest.unfinished = None
        self._save()
        return sum(self._sizes.values())

    def _find(self, shard: str) -> Path:
        """A run that stopped in `finish` has renamed some shards."""
        return self.draft(shard) if self.draft(shard).exists() else self.path / shard

    def _save(self) -> None:
        self.write(PACK_MANIFEST, msgspec.json.encode(self._manifest, order="deterministic"))

    def _find_manifest(self, fresh: Manifest) -> Manifest:
        if not (self.path / PACK_MANIFEST).exists():
            if others := set(os.listdir(self.path)) - _HARMLESS:
                raise PyriteError(
                    f"{self.path} is not empty: it holds {min(others)!r}. Name a new folder."
                )
            return fresh
        manifest = read_json(self.path / PACK_MANIFEST, Manifest)
        if not manifest.unfinished:
            raise PyriteError(f"{self.path} already holds a pack. Delete it, or name a new folder.")
        if _job(manifest) != _job(fresh):
            raise PyriteError(
                f"{self.path} holds an unfinished {manifest.form} pack that was begun with other "
                "files or options. Repeat that command, delete the folder, or name a new one."
            )
        return manifest


def _job(manifest: Manifest) -> tuple[object, ...]:
    return manifest.version, manifest.form, manifest.unfinished and manifest.unfinished.source


@contextmanager
def opened(path: Path, fresh: Manifest) -> Iterator[Folder]:
    """The folder, held against other runs. `fresh` is its manifest before any work is done."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        fd = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Folder(path, fd, fresh)
        finally:
            os.close(fd)
    except BlockingIOError as error:
        raise PyriteError(f"Another run is packing into {path}. Wait for it to end.") from error
    except FileExistsError as error:
        raise PyriteError(f"{path} is a file. Name a new folder.") from error
    except OSError as error:
        raise PyriteError(
            f"Cannot pack into {path}: {error.strerror}. Fix that, then repeat the command to go "
            "on from where it stopped.",
            "storage",
        ) from error
