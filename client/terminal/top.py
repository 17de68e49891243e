"""`pyrite-client top`: the pool, the disk and the requests, live."""

import os
import select
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.color import Color
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.style import Style
from rich.table import Table
from rich.text import Text

from pyrite.client.connection import get_status
from pyrite.client.terminal.report import duration, shares
from pyrite.shared.errors import PyriteError, explaining
from pyrite.shared.protocol.status import Budget, Status
from pyrite.shared.service.home import Home
from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.printable import unbroken
from pyrite.shared.terminal.spinner import Spinner

_INTERVAL_SECONDS = 0.5
_WINDOW = 7  # samples; rates cover the three seconds between the first and the last
_SHOWN_REQUESTS = 4
_OTHER_LINES = 11 + _SHOWN_REQUESTS  # everything but the map
_ON_DISK = Color.from_rgb(22, 23, 28)
_RAMP = [
    Color.parse(f"#{rgb}") for rgb in ("4b4468", "7d5274", "b0605c", "dd8440", "f5b63c", "fff08c")
]
_SHARE_COLORS = ("blue", "magenta", "yellow", "green", "red")


def watch(home: Home) -> None:
    """Redraw until q or Ctrl-C. It outlasts a restart of the service."""
    console = Console(highlight=False)
    if not (console.is_terminal and sys.stdin.isatty()):
        console.print(_one_frame(home, console))
        return
    samples = deque([get_status(home, heat=True)], maxlen=_WINDOW)
    with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        view = frame(samples[0], samples[0], console)
        while True:
            live.update(view, refresh=True)
            pressed = select.select([sys.stdin], [], [], _INTERVAL_SECONDS)[0]
            if pressed and os.read(sys.stdin.fileno(), 64) in (b"q", b"Q", b"\x1b", b""):
                return
            try:
                status = get_status(home, heat=True)
            except PyriteError as error:
                view = Text(unbroken(f"{error} (q to quit)"), "red")
                continue
            if status.daemon_pid != samples[-1].daemon_pid:
                samples.clear()
            samples.append(status)
            view = frame(samples[0], status, console)


def save_picture(home: Home, path: Path) -> None:
    with open(os.devnull, "w") as nowhere:
        console = Console(file=nowhere, record=True, width=100, height=40, color_system="truecolor")
        console.print(_one_frame(home, console))
    with explaining("write", path):
        console.save_svg(str(path), title="pyrite-client top")


def frame(then: Status, now: Status, console: Console) -> RenderableType:
    width, height = console.size
    plain = console.no_color or not console.color_system
    title = Text.assemble(
        (unbroken(now.model), "bold"),
        (f"  {now.state} · {now.backend} · up {duration(now.uptime_seconds)} · {now.url}", "dim"),
        no_wrap=True,
        overflow="ellipsis",
    )
    legend = Text.assemble(
        ("Experts across, layers down   ", "dim"),
        _cell(_ON_DISK, _ON_DISK, 2, plain),
        (" on disk   in memory: cold ", "dim"),
        *(_cell(color, color, 2, plain) for color in _RAMP),
        (" hot", "dim"),
    )
    return Group(
        title,
        Text(unbroken(now.fault or ""), "red"),
        _rates(then, now),
        "",
        legend,
        heat_map(now.heat, width, max(2, height - _OTHER_LINES), plain),
        "",
        _budget(now.budget, width),
        "",
        _requests(now),
    )


def heat_map(heat: list[list[float]], width: int, height: int, plain: bool = False) -> Text:
    """A character holds two layers if need be, and a cell the mean of several experts."""
    if not heat or not heat[0]:
        return Text()
    experts = max(map(len, heat))
    hottest = max(1e-9, *map(max, heat))
    across, down = -(-experts // width), -(-len(heat) // (2 * height))
    bands = [heat[y : y + down] for y in range(0, len(heat), down)]
    spans = [slice(x, x + across) for x in range(0, experts, across)]
    grid = [
        [_color([value for layer in band for value in layer[span]], hottest) for span in spans]
        for band in bands
    ]
    cell = max(1, min(4, width // experts))
    lines = []
    step = 1 if len(grid) <= height else 2
    for y in range(0, len(grid), step):
        lower = grid[y + step - 1] if y + step <= len(grid) else [None] * len(grid[y])
        cells = [_cell(a, b, cell, plain) for a, b in zip(grid[y], lower, strict=True)]
        lines.append(Text.assemble(*cells))
    return Text("\n").join(lines)


def _cell(upper: Color, lower: Color | None, width: int, plain: bool) -> tuple[str, Style]:
    if plain:  # without colours, the hotter of the two is drawn as a denser character
        level = max([_ON_DISK, *_RAMP].index(color) for color in (upper, lower) if color)
        return ".-=+*#@"[level] * width, Style()
    if upper == lower:
        return " " * width, Style(bgcolor=upper)
    return "▀" * width, Style(color=upper, bgcolor=lower)


def _color(values: list[float], hottest: float) -> Color:
    resident = [value for value in values if value >= 0]
    if not resident:
        return _ON_DISK
    level = sum(resident) / len(values) / hottest
    return _RAMP[min(len(_RAMP) - 1, int(level * len(_RAMP)))]


def _rates(then: Status, now: Status) -> Text:
    seconds = max(now.uptime_seconds - then.uptime_seconds, 1e-9)
    before = {worker.pid: worker for worker in then.workers}
    pairs = [(before[worker.pid], worker) for worker in now.workers if worker.pid in before]
    hits, misses = now.pool.hits - then.pool.hits, now.pool.misses - then.pool.misses
    decoded = sum(new.decode_tokens - old.decode_tokens for old, new in pairs)
    prefilled = sum(new.prefill_tokens - old.prefill_tokens for old, new in pairs)
    figures = {
        "decode": f"{decoded / seconds:.1f} tok/s",
        "prefill": f"{prefilled / seconds:.0f} tok/s",
        "hits": f"{hits / (hits + misses):.0%}" if hits + misses else "-",
        "disk": f"{format_size((now.pool.bytes_read - then.pool.bytes_read) / seconds)}/s",
        "slots": f"{now.pool.resident}/{now.pool.slots}",
    }
    return Text("   ").join(
        Text.assemble((f"{name} ", "dim"), (value, "bold")) for name, value in figures.items()
    )


def _budget(budget: Budget, width: int) -> Text:
    bar, key = Text(), Text.assemble(("memory ", "dim"), (format_size(budget.total), "bold"))
    spent = 0
    for (name, size), color in zip(shares(budget).items(), _SHARE_COLORS, strict=True):
        spent += size
        bar.append(
            " " * (min(width, round(width * spent / budget.total)) - len(bar)), f"on {color}"
        )
        if size:
            key.append("  ■ ", color).append(f"{name} {format_size(size)}")
    return Text("\n").join([key, bar.append("·" * (width - len(bar)), "dim")])


def _requests(status: Status) -> RenderableType:
    if not status.requests:
        return Text("No requests", "dim")
    table = Table(box=None, header_style="dim", pad_edge=False)
    for name in ("request", "worker", "age", "prompt read", "written"):
        table.add_column(name, justify="right")
    for request in status.requests[:_SHOWN_REQUESTS]:
        table.add_row(
            str(request.id),
            str(request.worker or "queued"),
            duration(request.seconds),
            f"{request.prefilled:,}/{request.prompt_tokens:,}",
            f"{request.generated:,}",
        )
    if (hidden := len(status.requests) - _SHOWN_REQUESTS) > 0:
        table.add_row(f"{hidden} more")
    return table


def _one_frame(home: Home, console: Console) -> RenderableType:
    then = get_status(home)
    with Spinner("Measuring"):
        time.sleep(2)
    return frame(then, get_status(home, heat=True), console)


@contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    except KeyboardInterrupt:
        pass
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
