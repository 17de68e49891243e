import tracemalloc

import numpy as np
from safetensors.numpy import save_file

from pyrite.daemon.planner import BYTES_PER_TENSOR, Planner
from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.checkpoint.index import Index
from pyrite.tools.lab import flash
from support import tiny
from support.running import embedded
from support.sparse import write_sparse


def test_the_real_inventory_opens_within_what_the_planner_allows(tmp_path):
    write_sparse(tmp_path, flash.CONFIG, flash.Inventory(flash.CONFIG).shards())
    tracemalloc.start()
    index = Index(tmp_path)
    plan = Planner(index, "cpu").plan(3_200_000_000)
    blocks = Blocks(index, plan)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    tensors = index.checkpoint.tensors.values()
    published = 46, 69_187, 159_609_485_896
    assert (len(index.checkpoint.files), len(tensors), sum(t.nbytes for t in tensors)) == published
    assert held <= BYTES_PER_TENSOR * len(tensors)
    assert "layers.7.attn.wo_a" in blocks.pieces
    assert "layers.7.hc_ffn_fn" in index.trunk


def test_the_noise_runs_and_spreads_tokens_over_the_experts(tmp_path):
    folder = tiny.build("deepseek_v4", tmp_path, num_nextn_predict_layers=0)
    config, noise = Index(folder).config, flash.Noise(16, length=100_003)
    for file in folder.glob("model*"):
        file.unlink()
    specs = {name: s for shard in flash.Inventory(config).shards() for name, s in shard.items()}
    save_file({name: noise.tensor(s) for name, s in specs.items()}, folder / "model.safetensors")
    with embedded(folder) as (runtime, _):
        layer, chosen = runtime.moe_layers[-1], []
        run = layer.run
        layer.run = lambda *args: (chosen.append(args[2]), run(*args))[1]
        logits = runtime.forward(range(200), runtime.new_cache(), logits=200)
    assert 0.5 < logits.std() < 2
    assert np.bincount(np.ravel(chosen)).max() < 2 * np.size(chosen) / 16
