"""The hardware that a figure was measured on."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil


def hardware() -> dict[str, Any]:
    system = f"{platform.system()} {platform.mac_ver()[0] or platform.release()}"
    cores, ram = psutil.cpu_count(logical=False) or 1, psutil.virtual_memory().total
    return {
        "cpu": _cpu(),
        "cores": cores,
        "ram_bytes": ram,
        "system": system,
        "thermal": _thermal(),
    }


def _cpu() -> str:
    if sys.platform == "darwin":
        return _ask("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    rows = (row.partition(":") for row in Path("/proc/cpuinfo").read_text().splitlines())
    return next((v.strip() for k, _, v in rows if k.strip() == "model name"), platform.machine())


def _thermal() -> str | None:
    if sys.platform == "darwin":
        return "; ".join(" ".join(row.split()) for row in _ask("pmset", "-g", "therm").splitlines())
    chips = psutil.sensors_temperatures().items()
    return (
        ", ".join(f"{chip} {max(s.current for s in each):.0f} °C" for chip, each in chips) or None
    )


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
