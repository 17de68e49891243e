"""Run each case cold and then warm, and make the table."""

import statistics
import time
from collections.abc import Iterator, Mapping

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size
from pyrite.tools.bench import memory
from pyrite.tools.lab import table
from pyrite.tools.lab.rig import Rig
from pyrite.tools.lab.timing_cases import Case

HEADER = table.header("Case", "Input", "Cold", "Warm", "Process", "Service", left=1)
WARM_RUNS, WARM_SECONDS = 5, 1.0  # a warm run is repeated until either is reached
SAMPLE_SECONDS = 0.5


def lines(rig: Rig, cases: Mapping[str, Case]) -> Iterator[str]:
    """A case that fails has its error for a row, and raises only after the last."""
    failed = set()
    yield HEADER
    for name, case in cases.items():
        for size in case.sizes:
            try:
                cells = _cells(rig, case, size)
            except PyriteError as error:
                failed.add(name)
                cells = [f"failed: {error}", "", "", ""]
            yield table.row(name, f"{size:,} {case.unit}" if size else "", *cells)
    if failed:
        raise PyriteError(f"{len(failed)} of the cases failed. The table says why.")


def _cells(rig: Rig, case: Case, size: int) -> list[str]:
    rig.begin(size, case.unit, case.fresh)
    cold, start = _run(rig, case), time.monotonic()
    warm = [_run(rig, case)]
    while len(warm) < WARM_RUNS and time.monotonic() - start < WARM_SECONDS:
        warm.append(_run(rig, case))
    seconds, *sizes = zip(cold, *warm, strict=True)
    times, peaks = (seconds[0], statistics.median(seconds[1:])), map(max, sizes)
    return [*map(_duration, times), *(format_size(peak) if peak else "" for peak in peaks)]


def _run(rig: Rig, case: Case) -> tuple[float, int, int]:
    """The seconds, the peak of the process and the peak of the service."""
    case.before(rig)
    with memory.Peak(rig.service_memory, SAMPLE_SECONDS) as peak:
        reading = case.step(rig)
    return *reading, peak.bytes


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.2f} s"
