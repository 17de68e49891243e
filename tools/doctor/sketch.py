"""Checkpoints with real headers and no weights, on which the real index and planner can work."""

import json
import math
import re
from pathlib import Path
from typing import Any

from mlx.utils import tree_flatten

from pyrite.shared.checkpoint.formats import DENSE, FLOATS, MXFP4, MXFP8, Affine, Format, Fp8
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.checkpoint.tensors import DTYPES
from pyrite.shared.spec import names
from pyrite.shared.spec.model import ModelSpec, text_config
from pyrite.tools.pack import contents
from pyrite.worker.backends.mlx.attention import MLX_CODE
from pyrite.worker.model.architecture import build_model

Tensors = dict[str, tuple[str, tuple[int, ...]]]  # by name, the dtype and shape

_FLOATS = {"float32": "F32", "float16": "F16"}
_STACK = re.compile(r"\.\w+(\.\w+)$")
# Publishers of FP8 models leave these in 16 bits.
_NEVER_FP8 = re.compile(r"embed$|embed_tokens|head|\.(?:gate|router|compressor|weights_proj)\b")
# DeepSeek-V4's hyper-connections, which are published under other names. Some never stream.
_MIXER = re.compile(r"(.*?)(attn|ffn|head)_mixer\.fn")
ESCAPED = 0.04  # the share of trained weights whose exponent the lossless code cannot name


def from_config(config: dict[str, Any], folder: Path) -> Index:
    """The model as its config says that it is stored, less the parts that Pyrite does not run."""
    family, text = ModelSpec(config).family, text_config(config)
    dtype = _FLOATS.get(text.get("dtype") or text.get("torch_dtype") or "", "BF16")
    stacked = bool(family.layouts or config.get("quantization"))
    tensors: Tensors = {}
    for name, parameter in tree_flatten(build_model(config, MLX_CODE).parameters()):
        path, shape = name.removesuffix(".weight"), tuple(parameter.shape)
        is_experts = bool(names.MLX_STACKED.search(path))
        if mixer := _MIXER.fullmatch(path):
            tensors[mixer.expand(r"\1hc_\2_fn")] = "F32", shape
        elif path == name or len(shape) == 1 or "conv" in path:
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
    for entry in contents.entries(*shards.values()):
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
            return DENSE
        kinds = {"mxfp4": MXFP4, "mxfp8": MXFP8}
        affine = Affine(bits=setting.get("bits", 4), group=setting.get("group_size", 64))
        return kinds.get(setting.get("mode"), affine)
    text = text_config(config)
    method = (text.get("quantization_config") or {}).get("quant_method")
    if is_experts and (method == "mxfp4" or config.get("expert_dtype") == "fp4"):
        return MXFP4
    if method == "fp8" and not _NEVER_FP8.search(path):
        return Fp8.tiled(text)
    return DENSE


def _matrix(path: str, format: Format, shape: tuple[int, ...], dtype: str) -> Tensors:
    """The tensors of a matrix or of a stack of them, in a model whose float type is `dtype`."""
    rows, cols = math.prod(shape[:-1]), shape[-1]
    if not format.allows(cols) and cols % format.group:  # quantizers skip such a matrix
        format = DENSE
    tensors: Tensors = {}
    for role, (dtypes, own) in format.parts(rows, cols).items():
        own = own or (int(ESCAPED * rows * cols),)
        own = (*shape[:-1], own[-1]) if role == "weight" else own
        tensors[f"{path}.{role}"] = dtype if dtypes == FLOATS else dtypes[0], own
    return tensors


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
