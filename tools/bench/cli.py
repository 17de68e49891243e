"""`pyrite-tools bench`."""

import json
import signal
import sys
from typing import Any

import click

from pyrite.shared.sizes import format_size
from pyrite.shared.terminal.command import ModelName, Size, echo
from pyrite.tools.options import text_option

_TOKENS = 1 << 20
_PREFIX_ROWS = {
    "repeated": "Same prompt",
    "extended": "Longer prompt",
    "restarted": "After a restart",
}


def clean_up_on_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


@click.command(context_settings={"show_default": True})
@click.argument("model", type=ModelName())
@click.option("--memory", type=Size(), help="The budget, such as 5GB or 2560MiB.")
@text_option
@click.option("--prefill", type=click.IntRange(1, _TOKENS), default=512, help="Tokens of prompt.")
@click.option("--decode", type=click.IntRange(0, _TOKENS), default=32, help="Tokens after it.")
@click.option("--clients", type=click.IntRange(1, 32), default=1, help="Requests at once.")
@click.option(
    "--mode",
    type=click.Choice(["feed", "generate", "http", "prefix"]),
    default="feed",
    help="Feed the text's own tokens; generate greedily; the same over HTTP; or repeat the prompt.",
)
@click.option("--overlap/--no-overlap", default=True, help="Read while computing, and look ahead.")
@click.option("--warm", is_flag=True, help="Run a short request first.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def bench(as_json: bool, **options: Any) -> None:
    """Measure MODEL's speed, in a service of its own."""
    from pyrite.tools.bench.measure import Benchmark, measure

    clean_up_on_signals()
    figures = measure(Benchmark(**options))
    echo(json.dumps(figures) if as_json else describe(figures))


def describe(figures: dict[str, Any]) -> str:
    f, hardware = figures, figures["hardware"]
    clients = f" for each of {f['clients']} clients" if f["clients"] > 1 else ""
    rows = {
        "Model": f"{f['model']} in {format_size(f['memory'])}: {f['slots']:,} slots, "
        f"{f['backend']} back end{'' if f['overlap'] else ', no overlap'}",
        "Prefill": f"{f['prefill_tok_s']:.1f} tok/s ({f['prefill']:,} tokens{clients}), "
        f"{format_size(f['prefill_bytes'])} read",
        "  time": _shares(f["prefill_seconds"]),
        "First token": f"{f['first_token_s']:.2f} s",
    }
    for key, name in _PREFIX_ROWS.items():
        if seconds := f.get(f"{key}_first_token_s"):
            rows[name] = f"{seconds:.2f} s, {f['first_token_s'] / seconds:.0f} times sooner"
    rows["Disk"] = f"{format_size(f['disk_bytes_s'])}/s{'' if f['direct_io'] else ', not direct'}"
    if "decode_tok_s" in f:
        rows["Disk"] += f", {f['disk_busy']:.0%} of it used in decode"
        rows |= {
            "Decode": f"{f['decode_tok_s']:.2f} tok/s ({f['decode']:,} tokens{clients})",
            "  time ": _shares(f["decode_seconds"]),
            "  hit rate": f"{f['hit_rate']:.1%}",
            "  read": f"{format_size(f['decode_bytes_per_token'])} a token",
            "  prefetch": f"{format_size(f['guess_bytes_per_token'])} a token, "
            f"{format_size(f['wasted_bytes_per_token'])} of it wasted",
        }
    rows |= {
        "Peak memory": f"{format_size(f['peak_bytes'])} ({f['peak_of']})",
        "Hardware": f"{hardware['cpu']}, {hardware['cores']} cores, "
        f"{format_size(hardware['ram_bytes'])}, {hardware['system']}",
        "Thermal": hardware["thermal"] or "not reported",
    }
    return "\n".join(f"{name:<16} {value}" for name, value in rows.items())


def _shares(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {spent / total:.0%}" for name, spent in ranked)
