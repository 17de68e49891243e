"""The service's status, and an answer's figures, in words."""

from pyrite.shared.events import Done, Progress
from pyrite.shared.protocol.status import Budget, Status
from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.printable import unbroken


def headline(status: Status) -> str:
    return f"{status.model} is ready in {format_size(status.budget.total)}, at {status.url}"


def describe(status: Status) -> str:
    pool = status.pool
    wanted = pool.hits + pool.misses
    hits = f"{pool.hits / wanted:.0%} hits, " if wanted else ""
    spent = ", ".join(f"{name} {format_size(n)}" for name, n in shares(status.budget).items() if n)
    copies = "" if status.zero_copy else ", copying weights as they are used"
    rows = {
        "State": f"{status.state}, up {duration(status.uptime_seconds)}",
        "Fault": status.fault,
        "Model": f"{status.model} ({status.model_type})",
        "Context": f"{status.context:,} tokens",
        "HTTP": status.url,
        "Memory": f"{format_size(status.budget.total)}: {spent}",
        "Pool": f"{pool.resident:,} of {pool.slots:,} slots full, {hits}"
        f"{format_size(pool.bytes_read)} read{', warming' if pool.warming else ''}",
        "Back end": f"{status.backend}{copies}{'' if pool.direct_io else ', no direct I/O'}",
        "Processes": f"daemon {status.daemon_pid}, gateway {status.gateway_pid or 'none'}, "
        f"workers {' '.join(str(worker.pid) for worker in status.workers) or 'none'}",
        "Requests": str(len(status.requests)),
    }
    return "\n".join(f"{name:<10} {unbroken(value)}" for name, value in rows.items() if value)


def reading(progress: Progress) -> str:
    if progress.waiting:
        return "Waiting behind other requests, which `pyrite-client top` shows"
    share = progress.done / max(1, progress.total)
    return f"Reading {progress.total:,} tokens {'━' * int(20 * share):·<20} {share:.0%}"


def speed(done: Done) -> str:
    parts = [f"{done.completion_tokens:,} tokens"]
    if done.completion_tokens > 1 and done.decode_seconds > 0:
        parts.append(f"{(done.completion_tokens - 1) / done.decode_seconds:.1f} tok/s")
    prompt = f"prompt {done.prompt_tokens:,} tokens ({done.cached_tokens:,} cached)"
    return " · ".join([*parts, f"{prompt} in {done.prefill_seconds:.1f}s"])


def shares(budget: Budget) -> dict[str, int]:
    return {
        "runtime": budget.runtime,
        "trunk": budget.trunk,
        "pool": budget.pool,
        "caches": budget.leased,
        "given back": budget.yielded,
    }


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"
