"""Blocks: the units in which weights are read, and where their bytes land in memory."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.checkpoint.stored import Stored
from pyrite.shared.checkpoint.tensors import File, Tensor
from pyrite.shared.plan import Plan
from pyrite.shared.sizes import PAGE, MiB, round_up
from pyrite.shared.spec import names

SECTOR = 4096  # direct reads are aligned to this, in the file and in memory
SEGMENT_BYTES = 256 * MiB
# Metal's kernels may load 16 bytes at once. CPUs need no more than a tensor's element.
ALIGNMENT = {"mlx": 16, "cpu": 4}
KEPT_LAYOUTS = 1024  # of a kilobyte each. Working one out delays a small block's read.


class Run(NamedTuple):
    """Neighbouring tensors, read as the aligned range around them."""

    file: File
    offset: int
    length: int
    at: int  # where the range goes in the slot
    shift: int  # how far down to move it afterwards, to align its tensors


class Layout(NamedTuple):
    runs: list[Run]
    places: dict[Tensor, int]
    size: int


class Block(NamedTuple):
    """An expert, some rows of a streamed trunk matrix, or a group of pinned ones."""

    matrices: dict[str, Stored]
    position: int = 0  # when a token uses it: 2 * layer, plus 1 for an expert

    def layout(self, alignment: int) -> Layout:
        tensors = [t for stored in self.matrices.values() for t in stored.tensors.values()]
        runs, at = [], 0
        places: dict[Tensor, int] = {}
        for group in _neighbours(tensors, alignment):
            first, last = group[0], group[-1]
            offset, shift = first.offset - first.offset % SECTOR, first.offset % alignment
            length = round_up(last.offset + last.nbytes, SECTOR) - offset
            runs.append(Run(first.file, offset, length, at, shift))
            places |= {tensor: at + tensor.offset - offset - shift for tensor in group}
            at += length
        assert all(place % alignment == 0 for place in places.values())
        return Layout(runs, places, round_up(at, PAGE))


def _neighbours(tensors: list[Tensor], alignment: int) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    # The daemon and each worker work this order out for themselves, and must agree.
    for tensor in sorted(tensors, key=lambda t: (t.file.path, t.offset, t.nbytes)):
        if group:
            last = group[-1]
            near = (
                tensor.file is last.file
                and 0 <= tensor.offset - last.offset - last.nbytes <= SECTOR
            )
            if not near or (tensor.offset - last.offset) % alignment:
                yield group
                group = []
        group.append(tensor)
    yield group


def expert_blocks(index: Index) -> list[Block]:
    return [Block(e, 2 * layer + 1) for layer, experts in index.experts.items() for e in experts]


def rows_per_block(stored: Stored, slot_bytes: int) -> int:
    """How many rows are sure to fit a slot. 0 where the matrix cannot stream."""
    row_bytes = stored.nbytes / stored.rows
    if stored.format.kind == "lossless":
        # Escapes may bunch in a few rows, up to one for each weight.
        row_bytes += stored.cols - stored.tensors["escapes"].nbytes / stored.rows
    rows = int((slot_bytes - 2 * SECTOR * len(stored.tensors)) / row_bytes)
    step = max(stored.format.tile_rows, 16)
    return max(rows - rows % step, 0)


class Blocks:
    """Every block under one plan, numbered alike in the daemon and in the workers."""

    def __init__(self, index: Index, plan: Plan) -> None:
        self.alignment = ALIGNMENT[plan.backend]
        self.pooled = expert_blocks(index)
        self.layout = lru_cache(KEPT_LAYOUTS)(lambda n: self.pooled[n].layout(self.alignment))
        self.experts: dict[int, range] = {}  # each layer's block numbers
        self.pieces: dict[str, range] = {}  # each streamed matrix's, from its first rows on
        self.pinned: list[Block] = []  # each has a segment of its own, numbered from -1 down
        start = 0
        for layer, experts in index.experts.items():
            self.experts[layer] = range(start, start := start + len(experts))
        streamed = set(plan.streamed)
        layers = {path: _layer(path, index) for path in index.trunk}
        for path, stored in sorted(index.trunk.items(), key=lambda item: layers[item[0]]):
            if path in streamed:
                self._stream(path, stored, 2 * layers[path], plan.slot_bytes)
            elif plan.zero_copy and not (
                plan.backend == "mlx" and stored.format.kind == "lossless"
            ):
                self._pin(path, stored)

    def _stream(self, path: str, stored: Stored, position: int, slot_bytes: int) -> None:
        first, rows = len(self.pooled), rows_per_block(stored, slot_bytes)
        for start in range(0, stored.rows, rows):
            piece = stored.cut(start, min(start + rows, stored.rows))
            self.pooled.append(Block({path: piece}, position))
        self.pieces[path] = range(first, len(self.pooled))

    def _pin(self, path: str, stored: Stored) -> None:
        group = self.pinned[-1].matrices.values() if self.pinned else ()
        if not group or sum(m.nbytes for m in group) + stored.nbytes > SEGMENT_BYTES:
            self.pinned.append(Block({}))
        self.pinned[-1].matrices[path] = stored


def _layer(path: str, index: Index) -> int:
    layer = names.layer_of(path)
    return index.spec.layers if layer is None else layer
