"""Run the cases: Pyrite and llama.cpp in turn, under the same cap, on the same text."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size
from pyrite.tools.bench import children
from pyrite.tools.bench.measure import VERSION, context_for
from pyrite.tools.lab import cap, table
from pyrite.tools.lab.cases import Row, Trial
from pyrite.tools.lab.llama import THREADS
from pyrite.tools.lab.workloads import Workloads
from pyrite.tools.passages import passages

HEADER = table.header("Workload", "Figure", "Pyrite", "Against", "Ratio", "Target", "Runs", left=7)


def trials_of(rows: list[Row]) -> list[Trial]:
    return list(dict.fromkeys(trial for row in rows for trial in (row.trial, *row.against)))


@dataclass
class Comparison:
    workloads: Workloads
    log: Path
    runs: int
    patience: float  # seconds after which a trial is not repeated
    text: Path | None = None
    results: dict[Trial, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    errors: dict[Trial, str] = field(default_factory=dict)

    def run(self, rows: list[Row]) -> Iterator[str]:
        """Measure what earlier cases have not, and yield the table's lines."""
        trials = [trial for trial in trials_of(rows) if trial not in self.results]
        for _ in range(self.runs):
            for trial in trials:
                done = self.results[trial]
                if trial not in self.errors and not (done and done[0]["seconds"] > self.patience):
                    self._attempt(trial, keep={trial.workload for trial in trials})
        yield from map(self._line, rows)

    def _attempt(self, trial: Trial, keep: set[str]) -> None:
        """A failure is a result too: an hour's comparison goes on without that trial."""
        try:
            path = self.workloads.build(trial.workload, keep)
            start = time.monotonic()
            figures = self._peer(trial, path) if trial.is_peer else self._pyrite(trial, path)
            figures["seconds"] = time.monotonic() - start
            self.results[trial].append(figures)
            rates = (f"{k} {v:.2f}" for k, v in figures.items() if k.endswith("_tok_s"))
            outcome = f"{', '.join(rates)}, in {figures['seconds']:.0f} s"
        except PyriteError as error:
            self.errors[trial] = outcome = str(error)
            figures = {"error": outcome}
        self.workloads.report(f"{name_of(trial)}: {outcome}")
        self._record({"trial": asdict(trial), "figures": figures})

    def _pyrite(self, trial: Trial, path: Path) -> dict[str, Any]:
        memory = trial.memory
        if isinstance(memory, str):
            context = context_for(trial.prefill + trial.decode + 1)
            probe = "pyrite.tools.bench.probes:budgets"
            memory = children.call(probe, str(path), context, what="Planning")[memory]
        options = [f"--{k}={getattr(trial, k)}" for k in ("prefill", "decode", "clients", "mode")]
        options += [
            f"--memory={memory}",
            "--json",
            "--overlap" if trial.overlap else "--no-overlap",
        ]
        options += ["--warm"] * (trial.memory == "all") + [f"--text={self.text}"] * bool(self.text)
        command: children.Command = [*children.TOOLS, "bench", path, *options]
        limit = None if trial.memory == "all" else int(memory)
        return dict(json.loads(cap.run_capped(limit, command, "Pyrite")))

    def _peer(self, trial: Trial, path: Path) -> dict[str, Any]:
        in_ram = trial.memory == "all"
        settings = {"n_threads": THREADS, "n_threads_batch": THREADS}
        # Under a cap, each micro-batch is one more pass over the disk, so there is only one.
        whole = trial.prefill * trial.clients
        settings["n_ubatch"] = min(whole, 2048 if trial.flash else 512) if in_ram else whole
        settings["flash_attn_type"] = int(trial.flash)
        figures = self.workloads.llama.call(
            "measure",
            None if in_ram else int(trial.memory),
            path=path,
            passages=passages(self.text, trial.clients, trial.prefill + trial.decode + 1),
            prefill=trial.prefill,
            decode=trial.decode,
            in_ram=in_ram,
            **settings,
        )
        return {**figures, "llama_cpp_python": self.workloads.llama.version, "settings": settings}

    def _line(self, row: Row) -> str:
        trials, cells = trials_of([row]), [name_of(row.trial), row.title]
        if error := next(filter(None, map(self.errors.get, trials)), None):
            return table.row(*cells, f"failed: {error}", "", "", "", "")
        ours = self._median(row.trial, row.figure)
        others = [self._median(trial, row.figure) for trial in row.against]
        theirs = self._median(row.trial, row.over) if row.over else max(others, default=None)
        judged = ours / theirs if theirs else ours
        show = (lambda ratio: f"{ratio:.2f}×") if theirs else partial(_amount, row.figure)
        met, target = None, ""
        if row.least is not None:
            met, target = judged >= row.least, f"at least {show(row.least)}"
        elif row.most is not None:
            met, target = judged <= row.most, f"at most {show(row.most)}"
        runs = min(len(self.results[trial]) for trial in trials)
        outcome = {"pyrite": ours, "against": theirs, "judged": judged, "met": met, "runs": runs}
        self._record({"workload": cells[0], "row": row.title, **outcome})
        cells += [_amount(row.figure, ours)]
        cells += [_amount(row.figure, theirs), show(judged)] if theirs else ["", ""]
        cells += [target + {True: ": met", False: ": **missed**", None: ""}[met], str(runs)]
        return table.row(*cells)

    def _median(self, trial: Trial, figure: str) -> float:
        return float(statistics.median(figures[figure] for figures in self.results[trial]))

    def _record(self, entry: dict[str, Any]) -> None:
        with self.log.open("a") as file:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
            print(json.dumps({"version": VERSION, "time": stamp, **entry}), file=file)


def name_of(trial: Trial) -> str:
    memory = trial.memory
    if isinstance(memory, int):
        room = format_size(memory) if memory % 2**20 else f"{memory >> 20}MiB"
    else:
        room = {"all": "all in RAM", "minimum": "least memory"}[memory]
    parts = [trial.workload, room, f"{trial.prefill} tokens"]
    parts += [f"{trial.clients} clients"] * (trial.clients > 1)
    parts += [trial.mode] * (trial.mode != "feed") + ["no overlap"] * (not trial.overlap)
    return ", ".join(parts + ["no flash attention"] * (not trial.flash))


def _amount(figure: str, value: float) -> str:
    if figure.endswith("_tok_s"):
        return f"{value:.3g} tok/s" if value < 100 else f"{value:.0f} tok/s"
    if figure.endswith("_s"):
        return f"{value:.2f} s"
    return format_size(value) if "bytes" in figure else f"{value:.0%}"
