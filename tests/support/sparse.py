"""Checkpoints of any size that take no disk: real headers in front of holes."""

import json
import math

from pyrite.shared.checkpoint.tensors import DTYPES


def write_sparse(folder, config, shards):
    """Each shard maps names to objects with a safetensors `dtype` and a `shape`."""
    files = {}
    for number, specs in enumerate(shards, 1):
        header, end = {}, 0
        for name in sorted(specs, key=lambda name: (specs[name].dtype, name)):
            dtype, shape = specs[name].dtype, specs[name].shape
            offsets = [end, end := end + math.prod(shape) * DTYPES[dtype].itemsize]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / f"model-{number:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        files |= dict.fromkeys(specs, f"model-{number:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
