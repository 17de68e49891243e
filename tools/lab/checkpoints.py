"""The large checkpoints that benchmarks run on, built from one small download."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from safetensors import safe_open
from safetensors.numpy import save_file

from pyrite.shared.checkpoint.folder import SHARD_INDEX, read_config
from pyrite.tools.lab import flash, twin
from pyrite.tools.lab.twin import DEEPSEEK_V2_LITE, Shard

WIDENING = 4  # a power of two, so that dividing by it is exact
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def build_wide(granite: Path, out: Path) -> None:
    """Granite with larger experts: the same text and routing, and four times the bytes."""
    config = read_config(granite)
    config["intermediate_size"] *= WIDENING
    _write(out, config, _wide_shards(granite, config["num_hidden_layers"]), granite)


def build_twin(granite: Path, out: Path, layers: int) -> None:
    config = DEEPSEEK_V2_LITE | {"num_hidden_layers": layers}
    _write(out, config, twin.shards(config), granite)


def build_v4(granite: Path, out: Path) -> None:
    """DeepSeek-V4-Flash with an eighth of its experts: a token uses as many bytes."""
    config = flash.CONFIG | {"n_routed_experts": 32, "num_nextn_predict_layers": 0}
    noise = flash.Noise(config["n_routed_experts"])
    shards = (
        {name: noise.tensor(spec) for name, spec in specs.items()}
        for specs in flash.Inventory(config).shards()
    )
    _write(out, config, shards, granite, extra_shards=2)


def _wide_shards(source: Path, layers: int) -> Iterator[Shard]:
    """Repeat each expert's neurons, shuffled, and scale their outputs down to match."""
    rng = np.random.default_rng(0)
    with safe_open(source / "model.safetensors", "np") as file:
        names = list(file.keys())
        yield {name: file.get_tensor(name) for name in names if ".layers." not in name}
        for layer in range(layers):
            prefix = f"model.layers.{layer}."
            shard = {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
            gate_up = prefix + "block_sparse_moe.input_linear.weight"
            down = prefix + "block_sparse_moe.output_linear.weight"
            width = shard[down].shape[-1]
            neurons = np.concatenate([rng.permutation(width) for _ in range(WIDENING)])
            shard[gate_up] = shard[gate_up].take(np.r_[neurons, neurons + width], axis=1)
            scaled = (shard[down].astype(np.float32) / WIDENING).astype(bfloat16)
            shard[down] = scaled.take(neurons, axis=2)
            yield shard


def _write(
    out: Path,
    config: dict[str, Any],
    shards: Iterable[Shard],
    tokenizer: Path,
    extra_shards: int = 1,
) -> None:
    out.mkdir(parents=True)
    count = config["num_hidden_layers"] + extra_shards
    weight_map: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file(shard, out / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        total += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (out / SHARD_INDEX).write_text(json.dumps(index, indent=1))
    (out / "config.json").write_text(json.dumps(config, indent=1))
    for name in TOKENIZER_FILES:
        if (tokenizer / name).exists():
            shutil.copyfile(tokenizer / name, out / name)
