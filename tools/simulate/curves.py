"""A simulation's results as a table, JSON or a plot."""

import json
from pathlib import Path

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size
from pyrite.tools.simulate.sweep import Point

LABELS = {"pyrite": "Pyrite", "lru": "LRU", "belady": "Belady's optimum"}


def to_json(points: list[Point]) -> str:
    rows = [
        {"memory": memory, "slots": slots} | {name: o._asdict() for name, o in outcomes.items()}
        for memory, slots, outcomes in points
    ]
    return json.dumps({"version": 1, "budgets": rows})


def table(points: list[Point]) -> str:
    lines = [" " * 16 + "".join(f"{name:>20}" for name in LABELS.values())]
    lines.append(f"{'Memory':>8} {'Slots':>7}" + f"{'Hits':>12}{'tok/s':>8}" * len(LABELS))
    for memory, slots, outcomes in points:
        cells = (f"{o.hit_rate:>12.1%} {o.tok_s:>7.2f}" for o in outcomes.values())
        lines.append(f"{format_size(memory):>8} {slots:>7,}" + "".join(cells))
    return "\n".join(lines)


def plot(points: list[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    hits, speed = figure.subplots(1, 2)
    gigabytes = [point.memory / 1e9 for point in points]
    for (name, label), style in zip(LABELS.items(), ("o-", "s:", "^--"), strict=True):
        outcomes = [point.outcomes[name] for point in points]
        hits.plot(gigabytes, [o.hit_rate for o in outcomes], style, label=label, markersize=4)
        speed.plot(gigabytes, [o.tok_s for o in outcomes], style, markersize=4)
    for axes, label in ((hits, "Hit rate"), (speed, "Expected tok/s")):
        axes.set(xlabel="Memory (GB)", ylabel=label, xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    hits.legend()
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise PyriteError(f"Cannot write {path}: {error.strerror}.") from error
