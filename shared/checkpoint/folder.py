"""A model's folder: its config, and the tensors that its safetensors headers describe."""

import hashlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pyrite.shared.checkpoint.tensors import DTYPES, File, Tensor
from pyrite.shared.errors import PyriteError
from pyrite.shared.files import read_json, unreadable

PACK_MANIFEST = "pyrite-pack.json"
PACK_VERSION = 1
SHARD_INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Unfinished(msgspec.Struct):
    source: str  # the fingerprint of the checkpoint that is being packed
    sizes: dict[str, int]  # of the shards that are whole


class Manifest(msgspec.Struct):
    """What makes a checkpoint a pack."""

    version: int
    checksums: dict[str, int] = {}  # by tensor name; tensors without one are padding
    form: str = "plain"
    stacked: bool = False  # the source held each layer's experts in one tensor
    unfinished: Unfinished | None = None


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = _manifest(folder)
        self.config = read_config(folder)
        self.files: list[File] = []
        self.tensors: dict[str, Tensor] = {}
        for path in _shards(folder):
            self._add(path)
        if self.manifest:
            checksums = self.manifest.checksums
            if missing := checksums.keys() - self.tensors.keys():
                raise PyriteError(f"The pack {folder} lacks {min(missing)}. Copy it again.")
            self.tensors = {n: self.tensors[n]._replace(checksum=c) for n, c in checksums.items()}

    @property
    def fingerprint(self) -> str:
        """Changes whenever the weights or the config may have."""
        facts = [self.config, [(file.path.name, file.stamp) for file in self.files]]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def _add(self, path: Path) -> None:
        try:
            with path.open("rb") as stream:
                stat = os.fstat(stream.fileno())
                start = 8 + int.from_bytes(stream.read(8), "little")
                if start > min(stat.st_size, MAX_HEADER_BYTES):
                    raise ValueError("it has no whole safetensors header")
                header = msgspec.json.decode(stream.read(start - 8), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            file = File(path, stat)
            for name, raw in header.items():
                self.tensors[name] = _tensor(name, raw, file, start, stat.st_size)
        except OSError as error:
            raise unreadable(path, error) from error
        except (ValueError, RecursionError) as error:
            raise PyriteError(
                f"{path} is truncated or damaged: {error}. Delete it and download the model again."
            ) from error
        self.files.append(file)


def _manifest(folder: Path) -> Manifest | None:
    if not (folder / PACK_MANIFEST).exists():
        return None
    manifest: Manifest = read_json(folder / PACK_MANIFEST, Manifest)
    if manifest.version > PACK_VERSION:
        raise PyriteError(
            f"{folder} is a pack of version {manifest.version}, and this Pyrite reads "
            f"up to {PACK_VERSION}. Upgrade Pyrite."
        )
    if manifest.unfinished:
        raise PyriteError(
            f"{folder} is an unfinished pack. Repeat its `pyrite-tools pack` command to finish it."
        )
    return manifest


def _tensor(name: str, raw: msgspec.Raw, file: File, start: int, size: int) -> Tensor:
    entry = msgspec.json.decode(raw, type=_Entry)
    if entry.dtype not in DTYPES:
        raise PyriteError(
            f"{name} in {file.path} is {entry.dtype}, which Pyrite cannot read. "
            "Use the model's BF16 release or an MLX conversion."
        )
    first, last = entry.data_offsets
    tensor = Tensor(name, file, start + first, entry.dtype, entry.shape)
    if tensor.nbytes != last - first:
        raise ValueError(f"the offsets of {name} do not match its shape")
    if start + last > size:
        raise ValueError(f"{name} ends at byte {start + last:,} of {size:,}")
    return tensor


def _shards(folder: Path) -> list[Path]:
    if (folder / SHARD_INDEX).exists():
        names = set(read_json(folder / SHARD_INDEX, _ShardIndex).weight_map.values())
        return [folder / Path(name).name for name in sorted(names)]
    if shards := sorted(folder.glob("model*.safetensors")):
        return shards
    raise PyriteError(f"{folder} has no model*.safetensors. Use a checkpoint in that format.")


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json", dict[str, Any])
