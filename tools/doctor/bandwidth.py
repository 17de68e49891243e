"""How fast this machine reads from its disk and from its memory."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from pyrite.shared.checkpoint.tensors import bypass_mac_cache
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import MiB, format_size
from pyrite.tools.disk import Bandwidth, measure_bandwidth

SAMPLE_BYTES = 256 * MiB  # more than a processor's cache, or a disk's own RAM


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
