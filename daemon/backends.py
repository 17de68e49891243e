"""Choose the back end, and prove that it can use the pool in place before planning on that."""

import logging
import platform
import subprocess
import sys
from contextlib import suppress

from pyrite.daemon.pool.segments import Segment
from pyrite.shared.plan import BackendName
from pyrite.shared.sizes import PAGE

log = logging.getLogger(__name__)


def choose_backend(wanted: str = "auto") -> tuple[BackendName, bool]:
    """The back end, and whether it computes straight from shared memory."""
    apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    if wanted == "cpu" or (wanted == "auto" and not apple_silicon):
        return "cpu", True
    zero_copy = sees_rewrites([sys.executable, "-P", "-m", "pyrite.worker.backends.mlx.probe"])
    if not zero_copy:
        log.warning("MLX cannot use shared memory in place here, so it will copy weights")
    return "mlx", zero_copy


def sees_rewrites(probe: list[str]) -> bool:
    """Whether the `probe` process sees this one rewrite a slot that it has already read.

    It gets the segment's descriptor, and answers each line with the sum of the segment's bytes.
    """
    segment = Segment(4 * PAGE)
    pipe = subprocess.PIPE
    child = subprocess.Popen(
        [*probe, str(segment.fd)], stdin=pipe, stdout=pipe, bufsize=0, pass_fds=[segment.fd]
    )
    assert child.stdin and child.stdout
    answers = []
    with child, suppress(BrokenPipeError):
        for value in (1, 2, 3):
            segment.memory[:] = value
            child.stdin.write(b"\n")
            answers.append(child.stdout.readline() == b"%d\n" % (value * len(segment.memory)))
    segment.close()
    return answers == [True] * 3
