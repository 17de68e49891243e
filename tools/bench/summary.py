"""A benchmark's figures in words."""

from typing import Any

from pyrite.shared.sizes import format_size

_PREFIX_ROWS = {
    "repeated": "Same prompt",
    "extended": "Longer prompt",
    "restarted": "After a restart",
}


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
