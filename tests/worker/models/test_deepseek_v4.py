import tracemalloc

import numpy as np
import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Generate, Turn
from pyrite.worker.backends.cpu import stand_in
from pyrite.worker.engine.step import Feed, Step
from pyrite.worker.kv.prefix_files import PrefixFiles
from support import tiny
from support.running import embedded, service

# 300 tokens: past the window of 16, the indexer's 8 entries of 4, and two groups of 128.
REFERENCE = tiny.reference("deepseek_v4")
TOKENS = REFERENCE.tokens
UNEVEN = [1, 2, 30, 1, 1, 1, 91, 1, 1, 125, 1, 1, 1, 40, 1, 1, 1]


@pytest.fixture(scope="module")
def cpu(tiny_model):
    with embedded(tiny_model("deepseek_v4")) as (runtime, _):
        yield runtime


def run(runtime, sizes, cache=None, bulk=False):
    """The logits of the tokens after the cache's. `bulk` chooses the kernels of prefill."""
    cache, logits = cache or runtime.new_cache(), []
    for size in sizes:
        tokens = TOKENS[len(cache.tokens) :][:size]
        logits.append(runtime.forward(tokens, cache, size, "prefill" if bulk else "decode"))
    return np.concatenate(logits)


def assert_matches(logits, start=0):
    np.testing.assert_allclose(logits, REFERENCE.logits[start : start + len(logits)], atol=1e-4)


@pytest.mark.parametrize("sizes", [[300], [128, 128, 44], [7] * 42, UNEVEN, [1] * 300])
@pytest.mark.cpu_only
def test_the_cpu_matches_transformers_without_the_slow_path(cpu, sizes, monkeypatch):
    monkeypatch.setattr(stand_in, "through_mlx", lambda native, *_: pytest.fail(str(native)))
    assert_matches(run(cpu, sizes))


@pytest.mark.parametrize("sizes", [[300], UNEVEN])
def test_mlx_matches_transformers_with_the_trunk_streaming(tiny_model, sizes):
    with embedded(tiny_model("deepseek_v4"), "mlx", stream_trunk=True) as (runtime, _):
        assert_matches(run(runtime, sizes))


@pytest.mark.cpu_only
def test_the_bulk_kernels_keep_float32_with_fp8_and_fp4_weights(cpu):
    assert_matches(run(cpu, [300], bulk=True))


@pytest.mark.cpu_only
def test_pieces_that_straddle_output_groups_give_identical_logits(tmp_path):
    folder = tiny.build("deepseek_v4", tmp_path, o_lora_rank=512, moe_intermediate_size=256)
    with embedded(folder) as (runtime, _):
        resident = run(runtime, [40, 1], bulk=True)
    with embedded(folder, slots=2, stream_trunk=True) as (runtime, pool_server):
        path = "layers.0.attn.wo_a"
        first = pool_server.blocks.pooled[pool_server.blocks.pieces[path][0]]
        assert 512 % first.matrices[path].rows
        assert np.array_equal(run(runtime, [40, 1], bulk=True), resident)


def test_sequences_at_different_positions_share_a_pass(cpu):
    caches = {length: cpu.new_cache() for length in (3, 127)}
    for length, cache in caches.items():
        run(cpu, [length], cache)
    both = cpu.begin(
        Step("decode", tuple(Feed(cache, [TOKENS[length]]) for length, cache in caches.items()))
    )
    while (results := cpu.advance(both)) is None:
        pass
    for length, logits in zip(caches, results, strict=True):
        assert_matches(logits, length)


@pytest.mark.parametrize("mark", [2, 67, 258])
def test_a_cache_is_copied_saved_and_rewound_in_the_middle_of_a_group(cpu, tmp_path, mark):
    cache, copied, loaded = (cpu.new_cache() for _ in range(3))
    run(cpu, [mark], cache)
    cache.commit([], mark=True)
    cpu.forward([9] * 150, cache)
    copied.copy_from(cache, mark)
    files = PrefixFiles(tmp_path, "weights", 10**9, cpu.trunk)
    list(files.save(cache))
    files.extend(loaded, TOKENS)
    cache.rewind(mark)
    for each in (cache, copied, loaded):
        assert len(each.tokens) == mark
        assert_matches(run(cpu, [300 - mark], each), mark)


def test_layers_that_route_by_token_are_guessed_as_a_pass_begins(cpu, monkeypatch):
    layer, asked = cpu.moe_layers[1], []
    cpu.begin(Step("prefill", (Feed(cpu.new_cache(), TOKENS[:2]),)))
    guesses, original = layer.guesses, layer.run
    monkeypatch.setattr(layer, "run", lambda *args: (asked.append(args[2]), original(*args))[1])
    run(cpu, [2])
    assert guesses == [layer.blocks[expert] for expert in np.unique(asked)]


def test_the_router_is_asked_ahead_through_the_four_streams(tiny_model, monkeypatch):
    with embedded(tiny_model("deepseek_v4"), slots=3) as (runtime, _):
        layer, same = runtime.moe_layers[2], []
        original = layer.run

        def check(step, x, indices, residual):
            ranked = layer.predictor.rank(layer.predictor.ask(residual))
            same.append(np.array_equal(np.sort(ranked), np.sort(indices)))
            return original(step, x, indices, residual)

        monkeypatch.setattr(layer, "run", check)
        run(runtime, [20, 1])
    assert same == [True, True]


def test_a_long_prompt_stays_within_its_footprint(tiny_model):
    with embedded(tiny_model("deepseek_v4"), context=4096) as (runtime, _):
        cache, footprint = runtime.new_cache(), runtime.plan.footprint
        for _ in range(3):
            runtime.forward(TOKENS * 3, cache)
        tracemalloc.start()
        runtime.forward(TOKENS * 3, cache)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak <= footprint.scratch(900, 3600)
    entries = sum(part.nbytes for layer in cache.growing for part in layer.span(0, 3600))
    assert entries == pytest.approx(3600 * footprint.kv_per_token, rel=0.01)
    arrays = [array for layer in cache.recurrent_layers() for array in layer.cache[1:]]
    assert all(array is None or array.base is None for array in arrays), "a view keeps its chunk"
    assert 5 * sum(array.nbytes for array in arrays if array is not None) <= footprint.kv_fixed


@pytest.mark.parametrize(
    "change", [{"scoring_func": "sigmoid"}, {"rope_scaling": {"type": "linear", "factor": 2}}]
)
def test_a_variant_that_would_compute_something_else_is_refused(tmp_path, change):
    folder = tiny.build("deepseek_v4", tmp_path, **change)
    with pytest.raises(PyriteError, match=next(iter(change))), embedded(folder):
        pass


def test_the_service_answers_a_chat(tiny_model):
    with service(tiny_model("deepseek_v4")) as running:
        done = running.ask(Generate(Chat([Turn("user", "Hello")]), max_tokens=5))[-1]
    assert done.completion_tokens > 0
