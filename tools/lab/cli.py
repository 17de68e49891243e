"""The commands with which Pyrite's maintainers measure it."""

import fnmatch
import json
import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.command import ModelName, Size, echo
from pyrite.tools.bench.cli import clean_up_on_signals
from pyrite.tools.options import text_option

Item = TypeVar("Item")

lab = click.Group()
_command = partial(lab.command, context_settings={"show_default": True})
_peer_python = click.option(
    "--peer-python",
    type=Path,
    default=sys.executable,
    show_default="this one",
    help="A Python that has llama-cpp-python.",
)


def select(patterns: Sequence[str], items: Mapping[str, Item]) -> dict[str, Item]:
    """The items whose names match, in their own order. No pattern means all."""
    for pattern in patterns:
        if not fnmatch.filter(items, pattern):
            raise PyriteError(f"There is no case {pattern!r}. The cases are {', '.join(items)}.")
    chosen = {name for pattern in patterns or ["*"] for name in fnmatch.filter(items, pattern)}
    return {name: item for name, item in items.items() if name in chosen}


@_command()
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@click.option(
    "--work",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The folder for workloads and results.jsonl.",
)
@_peer_python
@click.option(
    "--runs", type=click.IntRange(0), default=3, help="Runs for each median. 0 only builds."
)
@click.option(
    "--once-over",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Do not repeat a run that took longer.",
)
@click.option("--prune", is_flag=True, help="Delete workloads in --work when the disk is short.")
@click.option("--layers", type=click.IntRange(2, 27), default=27, help="The depth of twin.")
@text_option
def compare(
    patterns: tuple[str, ...],
    work: Path,
    peer_python: Path,
    runs: int,
    once_over: float | None,
    prune: bool,
    layers: int,
    text: Path | None,
) -> None:
    """Run Pyrite beside llama.cpp, under one memory cap.

    It builds the workloads that are missing. A CASE is a name such as wide, or a pattern such as
    'twin*'. The default is all of them.
    Capped cases need root on Linux, and drop the machine's page cache before each run.
    """
    from pyrite.tools.lab import cap
    from pyrite.tools.lab.cases import CASES
    from pyrite.tools.lab.compare import HEADER, Comparison, trials_of
    from pyrite.tools.lab.llama import Llama
    from pyrite.tools.lab.workloads import Workloads

    clean_up_on_signals()
    cases, work = select(patterns, CASES).values(), work.resolve()
    trials = trials_of([row for rows in cases for row in rows])
    report = partial(echo, err=True)
    llama = Llama(peer_python, work)
    if any(trial.is_peer for trial in trials):
        report(f"The peer is llama-cpp-python {llama.version}")
    if runs and any(trial.memory != "all" for trial in trials):
        cap.check_possible()
    try:
        work.mkdir(parents=True, exist_ok=True)
        (log := work / "results.jsonl").touch()
    except OSError as error:
        raise PyriteError(f"Cannot write to {work}: {error.strerror}.") from error
    workloads = Workloads(work, llama, report, layers, prune)
    if not runs:
        for trial in trials:
            workloads.build(trial.workload, {trial.workload for trial in trials})
        return
    patience = math.inf if once_over is None else once_over
    comparison = Comparison(workloads, log, runs, patience, text)
    echo(HEADER)
    for rows in cases:
        echo("\n".join(comparison.run(rows)))
    if comparison.errors:
        raise PyriteError(f"{len(comparison.errors)} of the runs failed. See {log}.")


@_command()
@click.argument("model", type=ModelName())
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@click.option("--memory", type=Size(), help="The service's budget.  [default: a third of RAM]")
def timings(model: str, patterns: tuple[str, ...], memory: int | None) -> None:
    """Time each command and interface on MODEL, cold and warm.

    A CASE is the name in a row of the table, or a pattern such as 'http*'. The default is all.
    They run in a temporary home, with a service of their own.
    """
    from pyrite.tools.lab.rig import open_rig
    from pyrite.tools.lab.timing_cases import CASES
    from pyrite.tools.lab.timings import lines

    clean_up_on_signals()
    cases = select(patterns, CASES)
    with open_rig(model, memory) as rig:
        for line in lines(rig, cases):
            echo(line)


@_command()
@click.argument("model", type=ModelName())
@click.argument("others", metavar="[OTHER]...", nargs=-1)
@text_option
@click.option("--passages", type=click.IntRange(1, 32), default=4, help="Each is 512 tokens.")
@click.option("--memory", type=Size(), help="The budget for running each model.")
@_peer_python
def quality(peer_python: Path, passages: int, **options: Any) -> None:
    """Measure what quantizing costs.

    Prints how far the predictions of each OTHER, a pack or a GGUF file, are from MODEL's.
    """
    from pyrite.tools.lab.llama import Llama
    from pyrite.tools.lab.quality import table

    for line in table(count=passages, llama=Llama(peer_python, Path()), **options):
        echo(line)


@_command()
@click.argument("model", type=ModelName())
@click.option("--memory", type=Size(), default="1500MB", help="The budget, and the cap.")
@click.option("--minutes", type=click.FloatRange(0.1), default=30)
@click.option("--clients", type=click.IntRange(1, 32), default=16)
@click.option("--kill-every", type=click.FloatRange(5), default=60, metavar="SECONDS")
def soak(model: str, memory: int, minutes: float, clients: int, kill_every: float) -> None:
    """Load a service for a long time while killing its worker.

    The clients are of mixed kinds, and the service is under a memory cap, which needs root on
    Linux.
    """
    from pyrite.tools.lab.soak import Soak, capped_service

    if minutes * 60 < 2 * kill_every:
        raise PyriteError("No worker would be killed. Use more --minutes or a lower --kill-every.")
    clean_up_on_signals()
    with capped_service(model, memory) as session:
        figures = Soak(session, minutes * 60).run(clients, kill_every)
    echo(json.dumps(figures, indent=2))
    if broken := [key for key in ("wrong", "hung", "failed", "leaked_pins") if figures[key]]:
        raise PyriteError(f"The soak failed: {', '.join(broken)}.")
