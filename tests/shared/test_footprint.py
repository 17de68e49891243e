"""The footprint against the caches that models really keep, and the memory that prefill takes."""

import importlib.util
import json
import random
import tracemalloc
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from pyrite.daemon.planner import LONG_CHUNK
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.spec.costs import LONGEST_CHUNK, STATE_COPIES, WORKING_COPIES, footprint
from pyrite.shared.spec.model import ModelSpec
from pyrite.tools.doctor.sketch import from_config
from pyrite.worker.kv.cache import MAX_SNAPSHOTS
from support import tiny
from support.headers import rewrite_header
from support.outside import outside
from support.running import embedded
from support.tiny_others import OTHERS, config_of

TOKENS = random.Random(0).choices(range(10, 250), k=1024)
# With tiny layers, the allowances that do not depend on width would hide a wrong count.
WIDE = {
    "bailing_moe_linear": dict(hidden_size=1024, num_attention_heads=8),
    "granitemoehybrid": dict(mamba_n_heads=48, mamba_d_head=64, mamba_d_state=128),
    "jamba": dict(hidden_size=1024, num_attention_heads=8),
    "kimi_linear": dict(linear_attn_config=dict(kda_layers=[1, 3], num_heads=16, head_dim=128)),
    "lfm2_moe": dict(hidden_size=1024, num_attention_heads=8, num_experts_per_tok=1),
    "qwen3_next": dict(linear_num_value_heads=32, linear_value_head_dim=128),
}


@pytest.fixture
def model(tiny_model, tmp_path):
    """A tiny case, or a checkpoint of zeros, whose values make no difference to memory."""

    def build(name, **changes):
        if name in tiny.NAMES:
            return tiny_model(name)
        if name == "phixtral":  # whose experts have biases, which a sketch has only in stacks
            changes["quantization"] = {"bits": 8, "group_size": 32}
        return from_config(config_of(name, **changes), tmp_path / name).checkpoint.folder

    return build


def held_states(*caches):
    """The bytes that recurrent states keep alive, with the whole of any array that one views."""
    owners = {}
    for array in (array for layers in caches for layer in layers for array in layer.cache):
        while isinstance(getattr(array, "base", None), np.ndarray):
            array = array.base
        owners[id(array)] = getattr(array, "nbytes", 0)
    return sum(owners.values())


def peak(runtime, tokens, cache):
    """tracemalloc sees NumPy's arrays, and MLX counts its own."""
    tracemalloc.start()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    runtime.forward(tokens, cache)
    traced = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return traced + max(mx.get_peak_memory() - before, 0)


@pytest.mark.parametrize("name", [*tiny.NAMES, *OTHERS])
@pytest.mark.cpu_only
def test_caches_and_their_snapshots_take_what_was_counted(model, name):
    with embedded(model(name)) as (runtime, _):
        cost, cache = runtime.plan.footprint, runtime.new_cache()
        for _ in range(MAX_SNAPSHOTS + 1):
            runtime.forward(TOKENS[:127], cache)
            cache.commit([], mark=True)
        runtime.forward(TOKENS[:4], cache)
    entries = sum(part.nbytes for layer in cache.growing for part in layer.span(0, 512))
    assert entries == 512 * cost.kv_per_token
    now = held_states(cache.recurrent_layers())
    every = held_states(*map(cache.recurrent_layers, [None, *cache.snapshots]))
    assert every + now <= cost.kv_fixed  # a pass makes one more
    if name != "deepseek_v4":  # whose unfinished groups are seldom full
        assert cost.kv_fixed <= (STATE_COPIES + WORKING_COPIES) * now


@pytest.mark.parametrize(
    ("name", "changes"), [*((name, {}) for name in (*tiny.NAMES, *OTHERS)), *WIDE.items()]
)
@pytest.mark.cpu_only
def test_prefill_stays_within_its_scratch(model, name, changes):
    with embedded(model(name, **changes), context=4096) as (runtime, _):
        cost, cache = runtime.plan.footprint, runtime.new_cache()
        runtime.forward(TOKENS[:200], cache)  # which compiles the kernels
        states = 2 * held_states(cache.recurrent_layers())
        for size in (1024, 1024, 300):
            taken = peak(runtime, TOKENS[:size], cache)
            assert taken <= cost.scratch(size, len(cache.tokens)) + states


@pytest.mark.parametrize("name", ["nemotron_h", "jamba", "kimi_linear", "deepseek_v32", "gpt_oss"])
def test_mlx_stays_within_its_scratch_and_keeps_no_chunk(model, name):
    cost = footprint(Index(folder := model(name)), "mlx")
    with embedded(folder, "mlx") as (runtime, _):
        runtime.forward(TOKENS[:8], runtime.new_cache())
        cache = runtime.new_cache()
        for _ in range(2):
            taken = peak(runtime, TOKENS, cache)
            assert taken <= cost.scratch(1024, len(cache.tokens)) + cost.kv(len(cache.tokens))
        states = [layer.cache for layer in cache.recurrent_layers()]
        nbytes, before = held_states(cache.recurrent_layers()), mx.get_active_memory()
        for arrays in [*states, *(layer.cache for layer in cache.recurrent_layers(2048))]:
            arrays.clear()
        assert before - mx.get_active_memory() <= 2 * nbytes  # it allocates whole pages


@pytest.mark.parametrize(
    ("name", "per_token", "state"),
    [
        # Six layers attend, with two heads of 128. Each of 23 has Mamba-2's state and 3 inputs.
        ("nemotron-3-nano", 6 * 2 * 2 * 128, 23 * (64 * 64 * 128 + 3 * 6144)),
        ("nemotron-3-ultra", 12 * 2 * 2 * 128, 48 * (256 * 64 * 128 + 3 * 18432)),
        ("qwen3-next-80b-a3b", 12 * 2 * 2 * 256, 36 * (32 * 128 * 128 + 3 * 8192)),
        ("qwen3.5-35b-a3b", 10 * 2 * 2 * 256, 30 * (32 * 128 * 128 + 3 * 8192)),
        ("gemma-4-26b-a4b", 2 * (25 * 8 * 256 + 5 * 2 * 512), 0),
        ("deepseek-v3.2", 61 * (512 + 64 + 128), 0),
    ],
)
def test_a_real_config_gives_its_makers_sizes(tmp_path, name, per_token, state):
    config = json.loads(outside(f"models/{name}/config.json").read_text())
    cost = footprint(from_config(config, tmp_path / name))
    assert cost.kv_per_token == 2 * per_token
    assert cost.kv_fixed == pytest.approx(4 * STATE_COPIES * state, rel=0.04)


def test_every_family_of_mlx_lm_is_measured_here_or_refused():
    folder = Path(importlib.util.find_spec("mlx_lm").submodule_search_locations[0], "models")
    kinds = {file.stem for file in folder.glob("*.py") if ".switch_layers" in file.read_text()}
    for kind in kinds - {config["model_type"] for _, config in tiny.CASES.values()} - set(OTHERS):
        with pytest.raises(PyriteError, match=f"cannot run {kind} models"):
            ModelSpec({"model_type": kind, "num_experts": 8})
    assert len(kinds) > 40


def test_a_layer_of_an_unknown_kind_is_refused(model):
    def rename(header):
        for name in [name for name in header if name.endswith(".A_log")]:
            header[name.replace("A_log", "decay")] = header.pop(name)

    rewrite_header((folder := model("nemotron_h")) / "model.safetensors", rename)
    with pytest.raises(PyriteError, match=r"cannot work out the memory that .*layers\.0\.mixer"):
        footprint(Index(folder))


def test_a_second_table_of_embeddings_is_refused(model):
    folder = model("gemma4_text", hidden_size_per_layer_input=32, vocab_size_per_layer_input=320)
    with pytest.raises(PyriteError, match="second table of embeddings"), embedded(folder):
        pass


def test_masks_are_counted_for_the_longest_chunk():
    assert LONG_CHUNK <= LONGEST_CHUNK
