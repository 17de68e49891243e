"""Checkpoints with real headers and no weights, on which the real index and planner can work."""

import json
import math
import re
from pathlib import Path
from typing import Any

from mlx.utils import tree_flatten

from pyrite.shared import families
from pyrite.shared.index import Index
from pyrite.shared.matrix import Format
from pyrite.shared.tensors import DTYPES
from pyrite.tools.pack import contents
from pyrite.worker.architecture import build_model

Tensors = dict[str, tuple[str, tuple[int, ...]]]  # by name, the dtype and shape

_DENSE, _MXFP4 = Format("dense"), Format("mxfp4", group=32)
_FLOATS = {"float32": "F32", "float16": "F16"}
_STACK = re.compile(r"\.\w+(\.\w+)$")
# Publishers of FP8 models leave these in 16 bits.
_NEVER_FP8 = re.compile(
    r"embed$|embed_tokens|head|_mixer|\.(?:gate|router|compressor|weights_proj)\b"
)
ESCAPED = 0.04  # the share of trained weights whose exponent the lossless code cannot name


def from_config(config: dict[str, Any], folder: Path) -> Index:
    """The model as its config says that it is stored, less the parts that Pyrite does not run."""
    family, text = families.family_of(config), families.text_config(config)
    dtype = _FLOATS.get(text.get("dtype") or text.get("torch_dtype") or "", "BF16")
    stacked = bool(family.layouts) or "quantization" in config
    tensors: Tensors = {}
    for name, parameter in tree_flatten(build_model(config).parameters()):
        path, shape = name.removesuffix(".weight"), tuple(parameter.shape)
        is_experts = bool(families.MLX_STACKED.search(path))
        if path == name or len(shape) == 1 or "conv" in path:
            tensors[name] = dtype, shape
        elif is_experts and not stacked:
            for expert in range(shape[0]):
                own = _STACK.sub(rf".experts.{expert}\1", path)
                tensors |= _matrix(own, _format(config, path, True), shape[1:], dtype)
        else:
            tensors |= _matrix(path, _format(config, path, is_experts), shape, dtype)
    return _write(folder, config, tensors)


def of_pack(index: Index, form: contents.Form, folder: Path) -> Index:
    """What `pyrite-tools pack` would write. Raises PyriteError where it would refuse."""
    shards = contents.shards(index, form)
    tensors: Tensors = {}
    for entry in (entry for blocks in shards.values() for entry in contents.entries(blocks)):
        if entry.source and entry.target:
            shape = entry.source.rows, entry.source.cols
            tensors |= _matrix(entry.path, entry.target, shape, "BF16")
        else:
            tensors |= {name: (t.dtype, t.shape) for name, t in entry.tensors.items()}
    return _write(folder, contents.config(index, form, shards), tensors)


def _format(config: dict[str, Any], path: str, is_experts: bool) -> Format:
    if mlx := config.get("quantization"):
        setting = mlx.get(path, True)
        setting = mlx if setting is True else setting
        if not setting or (path.endswith(".gate") and path not in mlx):
            return _DENSE
        kinds = {"mxfp4": _MXFP4, "mxfp8": Format("fp8", group=32)}
        affine = Format("affine", setting["bits"], setting["group_size"])
        return kinds.get(setting.get("mode"), affine)
    published = families.text_config(config).get("quantization_config") or {}
    method = published.get("quant_method")
    if is_experts and (method == "mxfp4" or config.get("expert_dtype") == "fp4"):
        return _MXFP4
    if method == "fp8" and not _NEVER_FP8.search(path):
        rows, cols = published.get("weight_block_size") or (128, 128)
        return Format("fp8", group=cols, tile_rows=rows)
    return _DENSE


def _matrix(path: str, format: Format, shape: tuple[int, ...], dtype: str) -> Tensors:
    """The tensors that `shared/matrix.py` describes."""
    (kind, bits, group, tile_rows), (*stack, rows, cols) = format, shape
    roles: Tensors = {"weight": (dtype, (rows, cols))}
    scales = -(-rows // tile_rows), -(-cols // (group or 1))
    if kind == "affine" and cols % group == 0:
        roles = {"weight": ("U32", (rows, cols * bits // 32))}
        roles |= dict.fromkeys(("scales", "biases"), (dtype, scales))
    elif kind == "mxfp4":
        roles = {"weight": ("U8", (rows, cols // 2)), "scales": ("U8", scales)}
    elif kind == "fp8":
        tiles = -(-math.prod(shape[:-1]) // tile_rows), scales[1]  # which run across the stack
        return {f"{path}.weight": ("F8_E4M3", shape), f"{path}.scales": ("U8", tiles)}
    elif kind == "lossless":
        roles = {"weight": ("U8", (rows, cols)), "codes": ("U8", (rows, cols * 3 // 8))}
        roles |= {"bases": ("U8", (rows,)), "starts": ("U32", (rows,))}
        roles["escapes"] = "U8", (int(ESCAPED * rows * cols),)
    return {f"{path}.{role}": (kind, (*stack, *own)) for role, (kind, own) in roles.items()}


def _write(folder: Path, config: dict[str, Any], tensors: Tensors) -> Index:
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)  # a hole, which takes no disk
    return Index(folder)
