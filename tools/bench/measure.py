"""One benchmark from start to end: the disk, then a fresh service, then the report."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from pyrite.client.connection import get_status
from pyrite.shared.checkpoint.hub import canonical_name, fetch_model
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Generate, Raw
from pyrite.shared.service import control
from pyrite.tools import machine
from pyrite.tools.bench import drive, memory
from pyrite.tools.bench.children import call
from pyrite.tools.bench.session import child_pids, temporary_session
from pyrite.tools.passages import first_tokens, passages

VERSION = 1  # the version of the JSON that `--json` prints
ASSURED_CONTEXT = 2048  # every budget has this much; beyond it, the context must be asked for
SAMPLE_SECONDS = 2  # reading PSS walks the page tables, which takes CPU from the worker


@dataclass(frozen=True)
class Benchmark:
    model: str
    memory: int | None
    text: Path | None
    prefill: int
    decode: int
    clients: int
    mode: str
    overlap: bool
    warm: bool


def context_for(tokens: int) -> int | None:
    return tokens + 1 if tokens >= ASSURED_CONTEXT else None


def measure(bench: Benchmark) -> drive.Figures:
    _check(bench)
    count = bench.prefill + bench.decode + 1  # the last token is chosen and never computed
    texts = passages(bench.text, bench.clients, count)
    flags = {"model": canonical_name(bench.model), "memory": bench.memory}
    flags = control.canonical_flags(flags | {"context": context_for(count)})
    fetch_model(bench.model)  # here, where its progress shows
    disk = call(f"{__package__}.probes:bandwidth", flags["model"], what="Reading the model")
    with temporary_session(flags) as session:
        session.start()
        tokens = [first_tokens(session.tokenize(text), count) for text in texts]
        if bench.warm:
            drive.together(session.home, [Generate(Raw(tokens[0][:64]), 4, reuse=False)])
        before = get_status(session.home)
        sampler = memory.Peak(lambda: memory.process_memory(os.getpid()), SAMPLE_SECONDS)
        with nullcontext() if memory.cgroup_peak(before.budget.total) else sampler as peak:
            figures = drive.MODES[bench.mode](session, tokens, bench.prefill, bench.overlap)
        peak_bytes = peak.bytes if peak else memory.cgroup_peak(before.budget.total)
        after = get_status(session.home)
    if before.daemon_pid == after.daemon_pid and child_pids(before) != child_pids(after):
        raise PyriteError("A process of the service died, probably for lack of memory.", "internal")
    if "decode_tok_s" in figures:
        figures["disk_busy"] = figures["decode_bytes_per_token"] * figures["decode_tok_s"] / disk
    return {
        "version": VERSION,
        **vars(bench),
        "text": str(bench.text) if bench.text else None,
        "memory": after.budget.total,
        "backend": after.backend,
        "slots": after.pool.slots,
        **figures,
        "disk_bytes_s": disk,
        "direct_io": after.pool.direct_io,
        "peak_bytes": peak_bytes,
        "peak_of": "processes" if peak else "cgroup",
        "hardware": machine.hardware(),
    }


def _check(bench: Benchmark) -> None:
    if bench.clients > 1 and bench.mode != "feed":
        raise PyriteError(f"--mode {bench.mode} has one client. Leave out --clients.")
    if not bench.overlap and bench.mode == "http":
        raise PyriteError("HTTP cannot switch overlap off. Leave out --no-overlap.")
    if not bench.decode and (bench.clients > 1 or bench.mode != "feed"):
        raise PyriteError("--decode 0 goes with neither --clients nor --mode. Use 1 or more.")
