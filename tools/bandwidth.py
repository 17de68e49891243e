"""How fast this machine reads from its disk and from its memory."""

import os
import random
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from pyrite.daemon.pool.segments import Segment
from pyrite.shared.checkpoint.tensors import File, bypass_mac_cache
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import MiB, format_size

SAMPLE_BYTES = 256 * MiB  # more than a processor's cache, or a disk's own RAM
# Threads, and the bytes of each read. Disks differ in which they like, and the best one counts.
PATTERNS = ((4, 2 * MiB), (4, 8 * MiB), (8, 4 * MiB), (16, MiB))


class Bandwidth(NamedTuple):
    bytes_s: float
    direct: bool  # if not, the page cache may have served the reads


def measure_bandwidth(paths: Sequence[Path], seconds: float = 2.0) -> Bandwidth:
    """The best rate of direct reads from all over `paths`, at least one of which is not empty.

    The reads land in a segment like the pool's, since huge pages make a fast disk half as fast
    again, and a limit measured without them would flatter whoever is compared with it.
    """
    files = [File(path, path.stat()) for path in paths]
    segment = Segment(max(threads * size for threads, size in PATTERNS))
    try:
        best = max(
            _rate(files, segment.memory.data, threads, size, seconds / len(PATTERNS))
            for threads, size in PATTERNS
        )
    finally:
        segment.close()
    return Bandwidth(best, all(file.direct for file in files))


def _rate(files: list[File], memory: memoryview, threads: int, size: int, seconds: float) -> float:
    sizes = {file: file.path.stat().st_size for file in files}

    def read(thread: int) -> int:
        into, total = memory[thread * size : (thread + 1) * size], 0
        while not total or time.perf_counter() - start < seconds:
            [file] = random.choices(files, list(sizes.values()))
            offset = random.randrange(0, sizes[file], size)
            file.read_into(into, offset, direct=True)
            total += min(size, sizes[file] - offset)
        return total

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read, range(threads))) / (time.perf_counter() - start)


def download_folder() -> Path:
    """Hugging Face's cache, or the nearest folder above it that exists."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    return next(folder for folder in (cache, *cache.parents) if folder.is_dir())


def of_disk(folder: Path) -> Bandwidth:
    """On the weights in `folder`, or else on a temporary file there."""
    if weights := [path for path in folder.glob("model*.safetensors") if path.stat().st_size]:
        return measure_bandwidth(weights)
    try:
        with tempfile.NamedTemporaryFile(prefix=".pyrite-doctor-", dir=folder, buffering=0) as file:
            bypass_mac_cache(file.fileno())  # or even uncached reads would be served from it
            noise = os.urandom(16 * MiB)
            for _ in range(SAMPLE_BYTES // len(noise)):
                file.write(noise)
            os.fsync(file.fileno())
            return measure_bandwidth([Path(file.name)])
    except OSError as error:
        raise PyriteError(
            f"Cannot write a {format_size(SAMPLE_BYTES)} sample in {folder}: {error.strerror}. "
            "Models are downloaded there, so make room or set HF_HOME."
        ) from error


def of_memory() -> float:
    threads = psutil.cpu_count(logical=False) or 1
    parts = np.array_split(np.ones(SAMPLE_BYTES // 4, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            return time.perf_counter() - start

        return SAMPLE_BYTES / min(seconds() for _ in range(8))
