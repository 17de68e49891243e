"""The hit rate and the speed that each budget would give on a routing trace."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyrite.daemon.backends import choose_backend
from pyrite.daemon.planner import LEAST_CONTEXT, Planner
from pyrite.daemon.system import total_memory
from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.terminal.spinner import Spinner
from pyrite.tools.bandwidth import measure_bandwidth
from pyrite.tools.simulate import routing
from pyrite.tools.simulate.replay import POLICIES, Step, replay
from pyrite.tools.simulate.routing import Trace, token_bytes


class Outcome(NamedTuple):
    hit_rate: float
    bytes_per_token: float
    tok_s: float


class Point(NamedTuple):
    memory: int
    slots: int
    outcomes: dict[str, Outcome]  # by policy


def sweep(
    folder: Path,
    spinner: Spinner,
    budgets: Sequence[int],
    trace: Path | None,
    save: Path | None,
    text: Path | None,
    prefill: int,
    decode: int,
    disk: float | None,
) -> list[Point]:
    index = Index(folder)
    planner = Planner(index, *choose_backend())
    recorded = routing.load(trace, index) if trace else None
    tokens = len(recorded.experts) if recorded else prefill + decode
    if tokens > planner.longest:
        raise PyriteError(
            f"This model takes at most {planner.longest:,} tokens, not {tokens:,}. "
            "Use a smaller --prefill or --decode."
        )
    context = _context(planner, tokens)
    # Planned first, so that a budget that is too small is refused before the recording.
    # The planner also refuses more than this machine has, and the rest would go to the pool.
    plans = {
        memory: planner.plan(min(memory, total_memory()), context)
        for memory in sorted(budgets) or _default_budgets(planner, tokens)
    }
    if not recorded:
        plan = planner.plan(None, context)
        recorded = routing.record(index, plan, text, prefill, decode, spinner)
    if save:
        routing.save(recorded, save)
    spinner.text = "Measuring the disk"
    disk = disk or measure_bandwidth([file.path for file in index.checkpoint.files]).bytes_s
    points = []
    for number, (memory, plan) in enumerate(plans.items(), 1):
        spinner.text = f"Replaying budget {number} of {len(plans)}"
        points.append(_simulate(index, plan, recorded, memory, disk))
    return points


def _simulate(index: Index, plan: Plan, trace: Trace, memory: int, disk: float) -> Point:
    tokens = len(trace.experts)
    blocks = Blocks(index, plan)
    pool = plan.pool + memory - plan.memory - plan.footprint.kv(tokens)
    slots = min(pool // plan.slot_bytes, len(blocks.pooled))
    positions = [block.position for block in blocks.pooled]
    sizes = np.array([sum(m.nbytes for m in block.matrices.values()) for block in blocks.pooled])
    prompt = _pass(blocks, trace.experts[: trace.prefill])
    decode = [
        step for token in trace.experts[trace.prefill :] for step in _pass(blocks, token[None])
    ]
    outcomes = {}
    for name, make in POLICIES.items():
        policy = make(positions, trace.experts.shape[2], prompt + decode)
        reads = replay(prompt + decode, policy, len(positions), slots)[len(prompt) :]
        # A pool with room for everything is filled at the start.
        missed = [block for read in reads for block in read] if slots < len(positions) else []
        read = float(sizes[missed].sum()) / (tokens - trace.prefill)
        seconds = max(read / disk, token_bytes(index) / trace.compute_bytes_s)
        hit_rate = 1 - len(missed) / sum(len(step.blocks) for step in decode)
        outcomes[name] = Outcome(hit_rate, read, 1 / seconds)
    return Point(memory, slots, outcomes)


def _context(planner: Planner, tokens: int) -> int | None:
    """The default context, unless the trace may be longer."""
    return tokens if tokens > min(LEAST_CONTEXT, planner.longest) else None


def _default_budgets(planner: Planner, tokens: int) -> list[int]:
    """Ten sizes from the least to all in RAM, closer together where memory is short."""
    context = _context(planner, tokens) or min(LEAST_CONTEXT, planner.longest)
    sizes = np.geomspace(planner.minimum(context), planner.maximum(context), 10)
    return [int(size) + 1 for size in sizes]


def _pass(blocks: Blocks, experts: np.ndarray) -> list[Step]:
    """The requests of one pass over some tokens, with those for the trunk where it streams."""
    steps = [Step(list(pieces)) for pieces in blocks.pieces.values()]
    for layer, numbers in enumerate(blocks.experts.values()):
        routes = experts[:, layer].astype(int) + numbers.start
        steps.append(Step(np.unique(routes).tolist(), routes.tolist()))
    return sorted(steps, key=lambda step: blocks.pooled[step.blocks[0]].position)
