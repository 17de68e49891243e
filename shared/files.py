"""Small files: read with a clear error, and written so as to survive a crash or a full disk."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from pyrite.shared.errors import PyriteError


def read_json(path: Path, expected: Any) -> Any:
    """A model's file. Python's parser reads the Infinity and NaN that transformers writes."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), expected)
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise PyriteError(f"{path} is damaged: {error}. Fix it or download it again.") from error


def unreadable(path: Path, error: OSError) -> PyriteError:
    return PyriteError(f"Cannot read {path}: {error.strerror}. Check that the model is complete.")


def write_private(path: Path, data: bytes) -> None:
    with private_file(path) as file:
        file.write(data)


def drafts(folder: Path, name: str) -> list[Path]:
    """What `private_file` left of the files that match `name`, when its process was killed."""
    return list(folder.glob(f".{name}.*"))


@contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """Replace `path` wholly or not at all, with a file that only this user can read."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
