"""What a model would need, and how fast it would decode, in each form that it can take."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import BackendName
from pyrite.shared.sizes import format_size, round_up
from pyrite.tools.doctor import sketch
from pyrite.tools.pack.contents import Form

WORKING_CONTEXT = 8192  # what the recommended budget leaves room for
_PACKS: dict[Form, str] = {"lossless": "--lossless", "8-bit": "--bits 8", "4-bit": "--bits 4"}
_CAVEAT = (
    "Decode speeds are estimated from the two bandwidths alone, so a slow processor\n"
    "gives less. `pyrite-tools bench` measures them."
)


class Machine(NamedTuple):
    backend: BackendName
    zero_copy: bool
    disk_bytes_s: float
    memory_bytes_s: float


class Forecast(NamedTuple):
    form: str
    disk: int
    smallest: int
    recommended: int
    recommended_tok_s: float
    tok_s: float | None  # at the budget asked about, unless that is too small


def forecast(
    config: dict[str, Any], folder: Path | None, machine: Machine, memory: int
) -> list[Forecast]:
    """Where the weights are at hand in `folder`, their headers are used in place of a sketch."""
    with tempfile.TemporaryDirectory(prefix="pyrite-") as scratch:
        index = Index(folder) if folder else sketch.from_config(config, Path(scratch, "source"))
        first = _forecast("as it is", index, machine, memory)
        if not folder:  # the download includes layers for multi-token prediction
            extra = index.spec.count("num_nextn_predict_layers", "mtp_num_hidden_layers", or_=0)
            first = first._replace(disk=first.disk + extra * first.disk // index.spec.layers)
        found = [first]
        for form, flag in _PACKS.items():
            try:
                pack = sketch.of_pack(index, form, Path(scratch, form))
            except PyriteError:  # such a pack would be no smaller
                continue
            each, last = _forecast(f"pack {flag}", pack, machine, memory), found[-1]
            # Where only the trunk can shrink, two forms may come to the same.
            if each._replace(form=last.form, disk=last.disk) != last:
                found.append(each)
        return found


def _forecast(form: str, index: Index, machine: Machine, memory: int) -> Forecast:
    planner = Planner(index, machine.backend, machine.zero_copy)
    experts = index.routed_bytes
    context = min(WORKING_CONTEXT, planner.longest)
    recommended = planner.minimum(context) + planner.trunk_bytes + experts

    def tok_s(budget: int) -> float:
        """If all experts were equally likely, and the slower of disk and RAM never idle."""
        spare = budget - planner.minimum()
        pinned = min(spare, planner.trunk_bytes)
        cached = min((spare - pinned) / planner.expert_bytes, 1)
        read = planner.trunk_bytes - pinned + experts * (1 - cached)
        used = planner.trunk_bytes + experts
        return 1 / max(read / machine.disk_bytes_s, used / machine.memory_bytes_s)

    disk = sum(file.path.stat().st_size for file in index.checkpoint.files)
    smallest, recommended = _rounded_up(planner.minimum()), _rounded_up(recommended)
    asked = tok_s(memory) if memory >= planner.minimum() else None
    return Forecast(form, disk, smallest, recommended, tok_s(recommended), asked)


def _rounded_up(size: int) -> int:
    """To the three digits that are printed, so that the figure works as a budget."""
    return round_up(size, 10 ** (len(str(size)) - 3))


def table(forecasts: list[Forecast], budget: int) -> str:
    rows: list[tuple[str, ...]] = [
        ("Form", "Disk", "Smallest", "Recommended", "tok/s", f"tok/s in {format_size(budget)}")
    ]
    for each in forecasts:
        sizes = map(format_size, (each.disk, each.smallest, each.recommended))
        asked = f"{each.tok_s:.3g}" if each.tok_s else "too small"
        rows.append((each.form, *sizes, f"{each.recommended_tok_s:.3g}", asked))
    lines = ["{:<16}{:>8}{:>10}{:>13}{:>9}{:>17}".format(*row) for row in rows]
    return "\n".join([*lines, _CAVEAT])
