"""Packs a checkpoint: threads read and encode ahead, while one writes in order."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from pyrite.shared.checkpoint.folder import PACK_VERSION, SHARD_INDEX, Manifest, Unfinished
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.checkpoint.tensors import Tensor
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import PAGE
from pyrite.tools.pack import contents, pieces
from pyrite.tools.pack.contents import Block, Entry, Form
from pyrite.tools.pack.folder import Folder, opened
from pyrite.tools.pack.shard import ShardWriter, Slices

Report = Callable[[int, int], None]  # the source's bytes that are done, and all of them

_THREADS = min(os.cpu_count() or 1, 12) + 2  # two more, which wait for the disk
_AHEAD = 32  # pieces: enough to keep the threads busy while the writer flushes
_COMPANIONS = (
    "tokenizer*", "*.jinja", "chat_template*", "generation_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.*", "merges.txt", "*tiktoken*", "LICENSE*", "NOTICE*",
)  # fmt: skip


def pack(source: Path, out: Path, form: Form, report: Report = lambda *_: None) -> int:
    """Write or finish the pack of `source` in `out`, and return the size of its weights."""
    if out.resolve().is_relative_to(source.resolve()):
        raise PyriteError(f"{out} is within the model's own folder. Name a new folder outside it.")
    index = Index(source)
    shards = contents.shards(index, form)
    unfinished = Unfinished(index.checkpoint.fingerprint, {})
    fresh = Manifest(PACK_VERSION, {}, form, contents.was_stacked(index), unfinished)
    with opened(out, fresh) as folder:
        todo = {name: blocks for name, blocks in shards.items() if not folder.has(name)}
        for name in todo:
            folder.draft(name).unlink(missing_ok=True)
        remaining = contents.entries(*todo.values())
        folder.begin(sum(entry.expected_bytes for entry in remaining))
        folder.write("config.json", _json(contents.config(index, form, shards)))
        for path in {path for pattern in _COMPANIONS for path in source.glob(pattern)}:
            if path.is_file():
                folder.write(path.name, path.read_bytes())

        total = sum(entry.source_bytes for entry in contents.entries(*shards.values()))
        done = total - sum(entry.source_bytes for entry in remaining)
        report(done, total)
        with ThreadPoolExecutor(_THREADS) as pool:
            # New checksums must not vouch for a source that is itself a damaged pack.
            list(pool.map(Tensor.check_on_disk, index.checkpoint.tensors.values()))
            for name, blocks in todo.items():
                for entry in _write_shard(folder, name, blocks, pool):
                    report(done := done + entry.source_bytes, total)
        folder.write(SHARD_INDEX, _json({"weight_map": folder.shard_of_each_tensor()}))
        return folder.finish()


def _write_shard(folder: Folder, name: str, blocks: list[Block], pool: Executor) -> Iterator[Entry]:
    """Yields each entry once it is written."""
    entries = contents.entries(blocks)
    results = _in_order(pool, (task for entry in entries for task in pieces.tasks(entry)))
    names = (name for entry in entries for name in pieces.names(entry))
    with folder.draft(name).open("wb", buffering=0) as file:
        writer = ShardWriter(file.fileno(), Path(name).stem.rpartition("-")[2], names)
        for block in blocks:
            writer.align(PAGE)
            for entry in block:
                _write_entry(writer, entry, islice(results, len(pieces.tasks(entry))))
                yield entry
        writer.finish()
    folder.record(name, writer.checksums)


def _write_entry(writer: ShardWriter, entry: Entry, results: Iterator[Slices]) -> None:
    if not entry.target or entry.target.kind != "lossless":
        writer.add(results)
    elif not writer.add(pieces.joined(results, entry.path), limit=entry.source_bytes):
        writer.add(task() for task in pieces.tasks(entry._replace(target=None)))


def _in_order(pool: Executor, tasks: Iterable[pieces.Task]) -> Iterator[Slices]:
    futures = (pool.submit(task) for task in tasks)
    ahead = deque(islice(futures, _AHEAD))
    while ahead:
        ahead.extend(islice(futures, 1))
        yield ahead.popleft().result()


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
