"""The models that comparisons run on, each built in a work folder when it is first needed.

A name is a checkpoint (`wide`), a pack of one (`wide-4bit`) or a GGUF file (`wide-q4_0.gguf`).
"""

import os
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from pyrite.shared.checkpoint.hub import fetch_model
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size
from pyrite.tools.bench.children import TOOLS, call, run
from pyrite.tools.lab.llama import THREADS, Llama

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TWIN_LAYERS = 27
PACKS = {"lossless": ["--lossless"], "8bit": ["--bits", "8"], "4bit": ["--bits", "4"]}
# To check the disk before building: each checkpoint's bytes, and each form's share of them.
BYTES = {"small": 2.7e9, "wide": 9.95e9, "twin": 31.5e9, "v4": 27.3e9}
SHARES = {
    "": 1, "lossless": 0.78, "8bit": 0.56, "4bit": 0.34,
    "bf16.gguf": 1, "q4_0.gguf": 0.3, "q4_k_m.gguf": 0.34,
}  # fmt: skip
NAMES = [f"{base}-{form}".rstrip("-") for base in BYTES for form in SHARES]
SPARE_BYTES = 1e9


@dataclass
class Workloads:
    work: Path
    llama: Llama
    report: Callable[[str], None]
    layers: int = TWIN_LAYERS
    prune: bool = False

    def path(self, name: str) -> Path:
        if name == "small":
            return fetch_model(GRANITE)
        short = self.layers != TWIN_LAYERS
        return self.work / (name.replace("twin", f"twin{self.layers}") if short else name)

    def build(self, name: str, keep: Collection[str] = ()) -> Path:
        """Build `name` if it is missing. With `prune`, others but `keep` may make room for it."""
        if (out := self.path(name)).exists():
            return out
        base, _, form = name.partition("-")
        parent = f"{base}-bf16.gguf" if form.startswith("q") else base if form else "small"
        source = self.build(parent, keep)
        draft = out.with_name(f".draft-{out.name}")  # so that what has its name is whole
        _delete(draft)
        self._make_room(name, {*keep, parent})
        self.report(f"Building {out}")
        start = time.perf_counter()
        try:
            self._make(name, source, draft)
            draft.rename(out)
        finally:
            _delete(draft)
        self.report(f"Built {out.name} in {time.perf_counter() - start:.1f} s")
        os.sync()  # or the writing would go on under the next measurement
        return out

    def _make(self, name: str, source: Path, out: Path) -> None:
        base, _, form = name.partition("-")
        if not form:
            layers = [self.layers] if base == "twin" else []
            function = f"pyrite.tools.lab.checkpoints:build_{base}"
            call(function, source, out, *layers, what=f"Building {name}")
        elif form in PACKS:
            run([*TOOLS, "pack", source, out, *PACKS[form]], f"Packing {name}")
        elif form == "bf16.gguf":
            self.llama.convert(source, out)
        else:
            kind = form.removesuffix(".gguf")
            self.llama.call("quantize", source=source, out=out, kind=kind, threads=THREADS)

    def _make_room(self, name: str, keep: set[str]) -> None:
        base, _, form = name.partition("-")
        depth = (self.layers + 1) / (TWIN_LAYERS + 1) if base == "twin" else 1
        needed = BYTES[base] * depth * SHARES[form] + SPARE_BYTES
        # GGUF files go first, since nothing of Pyrite's is built from them.
        spare = sorted(set(NAMES) - keep - {"small"}, key=lambda n: ("gguf" not in n, "-" not in n))
        for other in spare if self.prune else ():
            if shutil.disk_usage(self.work).free < needed and self.path(other).exists():
                self.report(f"Deleting {self.path(other)} to make room")
                _delete(self.path(other))
        if (free := shutil.disk_usage(self.work).free) < needed:
            fix = "Make room." if self.prune else "Make room, or add --prune."
            raise PyriteError(
                f"{name} needs {format_size(needed)} and {self.work} has {format_size(free)}. {fix}"
            )


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
