"""Decides what a pack holds: each tensor's shard, name and format."""

import math
import re
from typing import Any, Literal, NamedTuple

from pyrite.shared.checkpoint.formats import LOSSLESS, Affine, Format
from pyrite.shared.checkpoint.index import Expert, Index
from pyrite.shared.checkpoint.stored import Stored
from pyrite.shared.checkpoint.tensors import DTYPES, Tensor
from pyrite.shared.errors import PyriteError
from pyrite.shared.spec import families, names

Form = Literal["plain", "lossless", "8-bit", "4-bit"]
BASE = "model-base.safetensors"

GROUP = 64  # weights that share a scale
_EIGHT, _FOUR = Affine(bits=8, group=GROUP), Affine(bits=4, group=GROUP)
# The formats of the experts and of the trunk. docs/internals/formats.md gives the reasons.
_FORMATS = {
    "plain": (None, None),
    "lossless": (LOSSLESS, LOSSLESS),
    "8-bit": (_EIGHT, _EIGHT),
    "4-bit": (_FOUR, _EIGHT),
}
_ROUTER = re.compile(r"\.(?:gate|router)(?:\.|$)")
_AFTER_MOE_BLOCK = re.compile(r"(?:\.(?:experts|switch_mlp|switch_glu))*\.\w+$")
_ESCAPES = 0.075  # bytes for each lossless weight: more than is usual, so that the disk has room
_FEWEST_ROWS = 64  # smaller trunk matrices are gates, where errors cost much and bytes little


class Entry(NamedTuple):
    """A matrix, or one tensor that is not part of a matrix."""

    tensors: dict[str, Tensor]  # as they are written if they are copied, by their new names
    path: str = ""
    source: Stored | None = None
    target: Format | None = None  # None: copy it

    @property
    def source_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def expected_bytes(self) -> int:
        if not (self.source and self.target):
            return self.source_bytes
        rows, cols = self.source.rows, self.source.cols
        return sum(
            math.prod(shape) * DTYPES[dtypes[0]].itemsize if shape else int(_ESCAPES * rows * cols)
            for dtypes, shape in self.target.parts(rows, cols).values()
        )


Block = list[Entry]  # written together, from the start of a page
Shards = dict[str, list[Block]]  # by file name


def shards(index: Index, form: Form) -> Shards:
    for_experts, for_trunk = _FORMATS[form]
    found = {BASE: _base(index, for_trunk)}
    for layer, experts in index.experts.items():
        blocks = [_expert(number, expert, for_experts) for number, expert in enumerate(experts)]
        found[f"model-experts-{layer:03}.safetensors"] = blocks
    _check_form(index, form, found)
    return found


def was_stacked(index: Index) -> bool:
    """mlx-lm tells some publishers' checkpoints from its own conversions by this alone."""
    if manifest := index.checkpoint.manifest:
        return manifest.stacked
    return not names.PER_EXPERT.search(index.expert_paths[0])


def entries(*shards: list[Block]) -> list[Entry]:
    return [entry for blocks in shards for block in blocks for entry in block]


def config(index: Index, form: Form, found: Shards) -> dict[str, Any]:
    """The source's config, with MLX's `quantization` entry for whatever is affine."""
    source = index.checkpoint.config
    formats = {
        entry.path: entry.target or entry.source.format
        for entry in entries(*found.values())
        if entry.source
    }
    affine = {path: _setting(format) for path, format in formats.items() if format.kind == "affine"}
    if not affine:
        return source
    default = source.get("quantization") or _setting(_FORMATS[form][0] or _FOUR)
    common = {key: default.get(key, "affine") for key in ("group_size", "bits", "mode")}
    exceptions = {path: setting for path, setting in affine.items() if setting != common}
    return source | {"quantization": default | exceptions}


def _setting(format: Format) -> dict[str, Any]:
    return {"group_size": format.group, "bits": format.bits, "mode": "affine"}


def _base(index: Index, format: Format | None) -> list[Block]:
    blocks, trunk = [[Entry({name: tensor}) for name, tensor in index.vectors.items()]], index.trunk
    for path, stored in index.matrices.items():
        tensors = {t.name: index.checkpoint.tensors[t.name] for t in stored.tensors.values()}
        # An embedding that is not also the head is read a row at a time, so it costs only disk.
        exact = path not in trunk or _stays_exact(path, stored, index.spec.family)
        blocks.append([Entry(tensors, path, stored, None if exact else _target(stored, format))])
    return blocks


def _stays_exact(path: str, stored: Stored, family: families.Family) -> bool:
    if path.endswith(".kv_b_proj"):
        return not family.latent  # mlx-lm's own attention splits it as it loads
    special = _ROUTER.search(path) or names.NEVER_STREAMED.search(path)
    return bool(special) or stored.rows < _FEWEST_ROWS


def _expert(number: int, expert: Expert, format: Format | None) -> Block:
    block = []
    for projection, stored in sorted(expert.items()):
        path, _ = names.split_name(stored.tensors["weight"].name)
        if not names.PER_EXPERT.search(path):
            path = _AFTER_MOE_BLOCK.sub(f".experts.{number}.{projection}_proj", path, count=1)
        tensors = {f"{path}.{role}": tensor for role, tensor in stored.tensors.items()}
        bias = tensors.pop(f"{path}.bias", None)  # which is copied, whatever becomes of the matrix
        block.append(Entry(tensors, path, stored, _target(stored, format)))
        if bias:
            block.append(Entry({f"{path}.bias": bias}))
    return block


def _target(stored: Stored, format: Format | None) -> Format | None:
    kind = stored.format.kind
    if format is None or not format.allows(stored.cols):
        return None
    if format == LOSSLESS:
        return format if stored.tensors["weight"].dtype == "BF16" else None
    # Quantizing twice adds the errors, so it is done only to FP8, and only where that halves it.
    return format if kind in ("dense", "lossless") or (kind == "fp8" and format == _FOUR) else None


def _check_form(index: Index, form: Form, found: Shards) -> None:
    if form == "plain":
        return
    down = index.first_expert["down"]
    changes = any(entry.target for entry in entries(*found.values()))
    if changes and down.format.kind != "affine":
        return
    kind = down.tensors["weight"].dtype if down.format.kind == "dense" else down.format.kind
    kind = f"{down.format.bits}-bit" if kind == "affine" else kind
    flag = "--lossless" if form == "lossless" else "--bits"
    raise PyriteError(
        f"This model's weights are {kind}, which {flag} cannot make smaller. "
        "Run it as it is, or pack its BF16 release."
    )
