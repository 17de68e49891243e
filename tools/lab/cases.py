"""What `compare` measures, and the target for each figure."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from pyrite.shared.sizes import MiB


@dataclass(frozen=True)
class Trial:
    """One run of Pyrite, or of llama.cpp if the workload is a GGUF file."""

    workload: str
    memory: int | Literal["minimum", "all"]  # "all" is in RAM: warm, and with no cap
    prefill: int = 512
    decode: int = 32
    clients: int = 1
    mode: str = "feed"
    overlap: bool = True
    flash: bool = True  # llama.cpp's flash attention

    @property
    def is_peer(self) -> bool:
        return self.workload.endswith(".gguf")

    def on(self, form: str) -> "Trial":
        """The same run on another form of the same checkpoint."""
        return replace(self, workload=f"{self.workload.partition('-')[0]}-{form}")


class Row(NamedTuple):
    """A trial's figure, alone or as a ratio to the best of the same figure in other trials."""

    title: str
    trial: Trial
    figure: str
    against: tuple[Trial, ...] = ()
    least: float | None = None
    most: float | None = None
    over: str | None = None  # divide by this figure of the same trial instead


PREFILL, DECODE, BYTES = "prefill_tok_s", "decode_tok_s", "decode_bytes_per_token"
BF16, FOUR_BITS = ["bf16.gguf"], ["q4_0.gguf", "q4_k_m.gguf"]
SMALL, WIDE, TWIN = Trial("small", "all"), Trial("wide", 2560 * MiB), Trial("twin", 5 * 10**9)
WIDE_4BIT = Trial("wide-4bit", 1280 * MiB)
WIDE_8 = replace(WIDE, clients=8)
WIDE_PREFIX = replace(WIDE, prefill=4096, mode="prefix")
WIDE_HTTP = replace(WIDE, mode="http")
TWIN_8192 = replace(TWIN, prefill=8192, decode=8)
V4 = Trial("v4", 3_200_000_000, prefill=32, decode=12)
BUDGETS = [Trial("wide", "minimum"), Trial("wide", 1280 * MiB), WIDE]
BUDGETS += [Trial("wide", 5120 * MiB), Trial("wide", "all")]


def _peer(trial: Trial, figure: str, least: float | None, forms: list[str] = BF16) -> Row:
    title = f"{figure.partition('_')[0]}, against llama.cpp"
    peers = [trial.on(form) for form in forms]
    if trial.memory == "all":  # where there is room for the scores, either attention may win
        peers += [replace(peer, flash=False) for peer in peers]
    return Row(title, trial, figure, tuple(peers), least)


def _disk(trial: Trial, busy: float | None = None, most: float | None = None) -> list[Row]:
    return [
        Row("share of the disk used", trial, "disk_busy", least=busy),
        Row("read a token", trial, BYTES, most=most),
        Row("hit rate", trial, "hit_rate"),
        Row("peak memory", trial, "peak_bytes"),
    ]


def _pack(plain: Trial, form: str, least: float | None) -> Row:
    return Row("decode, against the plain checkpoint", plain.on(form), DECODE, (plain,), least)


def _sooner(title: str, figure: str, least: float | None) -> Row:
    title = f"first token, cold over {title}"
    return Row(title, WIDE_PREFIX, "first_token_s", least=least, over=f"{figure}_first_token_s")


def _in_ram(trial: Trial, decode: float, forms: list[str], prefill: float | None) -> list[Row]:
    return [_peer(trial, PREFILL, prefill, forms), _peer(trial, DECODE, decode, forms)]


# In the order that shares most runs and needs least disk.
CASES: dict[str, list[Row]] = {
    "small": _in_ram(SMALL, 0.7, BF16, prefill=1.5),
    "small-4096": _in_ram(replace(SMALL, prefill=4096), 0.7, BF16, prefill=1.5),
    "small-4bit": _in_ram(SMALL.on("4bit"), 0.5, FOUR_BITS, prefill=None),
    "wide": [_peer(WIDE, DECODE, 5), _peer(WIDE, PREFILL, 3), *_disk(WIDE, 0.85, 1.5e9)],
    "wide-lossless": [
        _pack(WIDE, "lossless", 1.35),
        _peer(WIDE.on("lossless"), DECODE, 7),
        *_disk(WIDE.on("lossless")),
    ],
    "wide-8bit": [_pack(WIDE, "8bit", 2.2), *_disk(WIDE.on("8bit"))],
    "wide-overlap": [
        Row("decode, against no overlap", WIDE, DECODE, (replace(WIDE, overlap=False),)),
        Row("prefill, against no overlap", WIDE, PREFILL, (replace(WIDE, overlap=False),)),
    ],
    "wide-http": [
        Row("decode, against bench", WIDE_HTTP, DECODE, (WIDE,), 0.95),
        Row(
            "the same, on equal tokens", WIDE_HTTP, DECODE, (replace(WIDE, mode="generate"),), 0.95
        ),
    ],
    "wide-budgets": [
        Row("decode", BUDGETS[0], DECODE),
        *(
            Row("decode, against the budget below", b, DECODE, (a,), 1)
            for a, b in pairwise(BUDGETS)
        ),
        *(Row("prefill", trial, PREFILL) for trial in BUDGETS),
    ],
    "wide-4096": [_peer(replace(WIDE, prefill=4096, decode=0), PREFILL, 3)],
    "wide-4bit": [
        _peer(WIDE_4BIT, DECODE, 8, FOUR_BITS),
        _peer(WIDE_4BIT, PREFILL, 1.3, FOUR_BITS),
        *_disk(WIDE_4BIT),
    ],
    "wide-4bit-ram": _in_ram(Trial("wide-4bit", "all"), 0.8, FOUR_BITS, prefill=None),
    "wide-clients": [
        Row("decode, against one client", WIDE_8, DECODE, (WIDE,), 1.7),
        _peer(WIDE_8, DECODE, 3),
        *_disk(WIDE_8),
    ],
    "wide-prefix": [
        _sooner("repeated", "repeated", 20),
        _sooner("repeated after a restart", "restarted", 10),
        _sooner("repeated with 32 new tokens", "extended", None),
    ],
    # `twin` and its GGUF leave no room in 72 GB for a third form. So its packs are measured before
    # that file is made, and Q4_0 is made from that file once nothing needs `twin` any more.
    "twin-8192": [
        Row("prefill", TWIN_8192, PREFILL),
        Row("decode", TWIN_8192, DECODE),
        *_disk(TWIN_8192),
    ],
    "twin-lossless": [_pack(TWIN, "lossless", None), *_disk(TWIN.on("lossless"), most=1.9e9)],
    "twin-4bit": [_pack(TWIN, "4bit", None), *_disk(TWIN.on("4bit"), most=0.48e9)],
    "twin": [_peer(TWIN, DECODE, 4), _peer(TWIN, PREFILL, 2), *_disk(TWIN, 0.85)],
    "twin-4096": [_peer(replace(TWIN, prefill=4096, decode=0), PREFILL, 2)],
    "twin-4bit-peer": [_peer(TWIN.on("4bit"), f, None, ["q4_0.gguf"]) for f in (DECODE, PREFILL)],
    "v4": [Row("decode", V4, DECODE), *_disk(V4, 0.8)],
}
