"""The worker's half of the proof that the GPU sees the daemon's writes (`daemon/backends.py`)."""

import sys

import mlx.core as mx

from pyrite.shared.mapping import map_segment
from pyrite.worker.backends.mlx.device import adopt


def main() -> None:
    try:
        segment = adopt(map_segment(int(sys.argv[1]), writable=True))
    except ValueError:
        return
    for _ in sys.stdin:
        print(segment.astype(mx.uint32).sum().item(), flush=True)


if __name__ == "__main__":
    main()
