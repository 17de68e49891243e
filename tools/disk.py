"""How fast the disk under some files can read, measured the way the daemon reads."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pyrite.daemon.pool.segments import Segment
from pyrite.shared.checkpoint.tensors import File
from pyrite.shared.sizes import MiB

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
