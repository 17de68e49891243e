import os
import sys

from pyrite.daemon.backends import choose_backend, sees_rewrites
from pyrite.daemon.pool.segments import open_posix_memory
from pyrite.shared.mapping import HUGE_PAGE, map_segment
from support import as_mac

PROBE = """
import sys
from pyrite.shared.mapping import map_segment
memory = map_segment(int(sys.argv[1]), writable=False){}
for _ in sys.stdin:
    print(memory.sum(), flush=True)
"""


def test_the_macs_kind_of_shared_memory_is_shared_and_aligned():
    fd = open_posix_memory()
    os.ftruncate(fd, 65536)
    writer, reader = map_segment(fd, writable=True), map_segment(fd, writable=False)
    os.close(fd)
    writer[-1] = 7
    assert reader[-1] == 7 and not reader.flags.writeable
    assert writer.ctypes.data % HUGE_PAGE == 0


def test_the_proof_tells_sharing_from_a_silent_copy():
    assert sees_rewrites([sys.executable, "-c", PROBE.format("")])
    assert not sees_rewrites([sys.executable, "-c", PROBE.format(".copy()")])


def test_mlx_falls_back_to_copying_without_metal():
    import mlx.core as mx

    assert choose_backend("mlx") == ("mlx", mx.metal.is_available() or as_mac.pretending())
