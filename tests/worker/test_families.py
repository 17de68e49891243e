"""Every family against transformers, and MLX conversions against stock mlx-lm.

docs/internals/accuracy.md gives the reasons for the tolerances.
"""

import importlib.util
import json

import numpy as np
import pytest

from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.worker.backends.cpu import stand_in
from pyrite.worker.kv.prefix_files import PrefixFiles
from support import tiny, tiny_mlx, tiny_transformers
from support.rounding import FLOAT32, SIXTEEN_BIT, tolerance_of
from support.running import embedded

BACKENDS = ("cpu", "mlx")
SLOTS = 3  # of 32 experts or more
# deepseek_v4 has tests of its own.
NAMES = [name for name in tiny.NAMES if name != "deepseek_v4"]
CONVERSIONS = [
    ("granite", 4),
    ("deepseek_v2", "mixed"),
    ("deepseek_v2_groups", "plain"),
    ("deepseek_v3", 5),
    ("qwen3_moe", "mxfp4"),
    ("qwen3_5_moe", 4),
    ("glm4_moe", 3),
    ("glm4_moe_lite", 8),
    ("gpt_oss", 6),
    ("mixtral", 2),
    ("olmoe", "mxfp8"),
    *((name, 4) for name in tiny_mlx.OTHERS),
]


def run(runtime, tokens, bulk):
    """Two chunks of prefill, then decode. `bulk` chooses the CPU's kernels for the first."""
    cache = runtime.new_cache()
    chunks = [tokens[:13], tokens[13:20], *([token] for token in tokens[20:])]
    phase = None if bulk else "decode"
    logits = [runtime.forward(part, cache, len(part), phase) for part in chunks]
    return np.concatenate(logits)


def check(folder, backend, expected, tolerance):
    with embedded(folder, backend, slots=SLOTS) as (runtime, pool_server):
        errors = abs(run(runtime, expected.tokens, bulk=False) - expected.logits)
        assert errors.max() < tolerance
        assert pool_server.status().misses > 10 * SLOTS
        if backend == "cpu":
            errors = abs(run(runtime, expected.tokens, bulk=True) - expected.logits).max(-1)
            if tolerance == FLOAT32:
                assert errors.max() < FLOAT32
            else:  # rounding to BF16 may send a token or two to other experts
                assert np.median(errors) < SIXTEEN_BIT / 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_published_layout_matches_transformers(tiny_model, name, backend):
    check(tiny_model(name), backend, tiny.reference(name), tolerance_of(name))


@pytest.fixture(scope="module")
def conversions(tmp_path_factory):
    return tiny_mlx.convert(tmp_path_factory.mktemp("mlx"), CONVERSIONS)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "form"), [each for each in CONVERSIONS if each[0] != "jamba"])
def test_a_conversion_matches_stock_mlx_lm(conversions, name, form, backend):
    """Not Jamba's, whose experts mlx-lm weighs wrongly. It is compared with transformers below."""
    expected = conversions[name, form]
    # mlx-lm decodes an embedding in an MX format to BF16, and rounds the first norm to that.
    narrow = form in ("mxfp4", "mxfp8")
    check(expected.folder, backend, expected, SIXTEEN_BIT if narrow else FLOAT32)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", NAMES)
def test_prefetch_guesses_experts_and_nothing_takes_the_slow_path(tiny_model, name, monkeypatch):
    right, slow = [], set()

    def score(distance, ranked, chosen):
        if distance == 1:
            right.append(np.isin(ranked, chosen).mean())

    def through_mlx(native, *arguments, original=stand_in.through_mlx):
        slow.add(native)
        return original(native, *arguments)

    with embedded(tiny_model(name), slots=8) as (runtime, pool_server):
        monkeypatch.setattr(runtime._prefetcher, "score", score)
        monkeypatch.setattr(stand_in, "through_mlx", through_mlx)
        tokens = tiny.reference(name).tokens
        cache = runtime.new_cache()
        runtime.forward(tokens[:20], cache)
        right.clear()
        for token in tokens[20:]:
            runtime.forward([token], cache)
        assert pool_server.status().guess_bytes > 0
        chance = runtime.moe_layers[1].predictor._top_k / len(runtime.moe_layers[1].blocks)
    assert len(right) == 20 * (len(runtime.moe_layers) - 1)
    assert np.mean(right) > 1.5 * chance
    assert not slow


@pytest.mark.parametrize("name", ["deepseek_v2", "gpt_oss", "glm4_moe"])
def test_a_config_as_transformers_5_saves_it_keeps_its_rope(tmp_path, name):
    file = tiny.build(name, tmp_path) / "config.json"
    config = json.loads(file.read_text())
    rope = config.pop("rope_scaling") or {"rope_type": "default"}
    moved = [key for key in ("rope_theta", "partial_rotary_factor") if key in config]
    config["rope_parameters"] = rope | {key: config.pop(key) for key in moved}
    file.write_text(json.dumps(config))
    check(tmp_path, "mlx", tiny.reference(name), FLOAT32)


@pytest.fixture(scope="module")
def made_by_transformers(tmp_path_factory):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    return tiny_transformers.make(tmp_path_factory.mktemp("transformers"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", tiny_transformers.CONFIGS)
def test_another_family_or_setting_matches_transformers(made_by_transformers, name, backend):
    expected = made_by_transformers[name]
    check(expected.folder, backend, expected, FLOAT32)


def test_longrope_ends_the_context_where_its_angles_would_change(conversions):
    planner = Planner(Index(conversions["phimoe", 4].folder), "cpu")
    assert planner.plan().context == 4096
    with pytest.raises(PyriteError, match="at most 4,096 tokens"):
        planner.plan(None, 4097)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("olmoe", {"clip_qkv": 8.0}),
        ("qwen3_moe", {"use_sliding_window": True}),
        ("deepseek_v2", {"norm_topk_prob": True}),
    ],
)
def test_a_setting_that_mlx_lm_would_ignore_is_refused(tmp_path, name, change):
    with pytest.raises(PyriteError, match=next(iter(change))):
        Index(tiny.build(name, tmp_path, **change))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["nemotron_h", "jamba", "kimi_linear", "deepseek_v32", "llama4"])
def test_a_cache_is_copied_saved_and_rewound(conversions, name, backend, tmp_path):
    expected = conversions[name, 4]
    with embedded(expected.folder, backend) as (runtime, _):
        cold = runtime.forward(expected.tokens, runtime.new_cache(), 11)
        cache, copied, loaded = (runtime.new_cache() for _ in range(3))
        runtime.forward(expected.tokens[:13], cache)
        cache.commit([], mark=True)
        runtime.forward([9] * 70, cache)
        copied.copy_from(cache, 13)
        files = PrefixFiles(tmp_path, "weights", 10**9, runtime.trunk)
        list(files.save(cache))
        files.extend(loaded, expected.tokens)
        cache.rewind(13)
        for each in (cache, copied, loaded):
            logits = runtime.forward(expected.tokens[13:], each, 11)
            assert abs(logits - cold).max() < FLOAT32


@pytest.mark.parametrize("backend", BACKENDS)
def test_sparse_attention_is_the_same_in_a_long_chunk_as_token_by_token(tmp_path, backend):
    """Queries that see all keys, in their expanded form, and then many blocks that must choose."""
    (made,) = tiny_mlx.convert(tmp_path, [("deepseek_v32", "plain")]).values()
    file = made.folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"index_topk": 140}))
    tokens = np.random.RandomState(0).randint(10, 320, 200).tolist()
    with embedded(made.folder, backend) as (runtime, _):
        cache = runtime.new_cache()
        singly = np.concatenate([runtime.forward([token], cache) for token in tokens])
        assert abs(runtime.forward(tokens, runtime.new_cache(), 200) - singly).max() < FLOAT32
