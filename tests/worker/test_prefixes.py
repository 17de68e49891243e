import random
import shutil

import numpy as np
import pytest

from pyrite.shared.service.kv_folder import KVFolder
from pyrite.worker.kv.prefix_cache import PrefixCache
from pyrite.worker.kv.prefix_files import PrefixFiles
from support.running import embedded

TOKENS = random.Random(0).choices(range(10, 250), k=600)
MARK = 300


@pytest.fixture(
    scope="module",
    params=[
        ("granite", "mlx"),
        *(
            pytest.param((name, "cpu"), marks=pytest.mark.cpu_only)
            for name in ("granite", "gpt_oss", "qwen3_5_moe")
        ),
    ],
    ids="-".join,
)
def runtime(request, tiny_model):
    with embedded(tiny_model(request.param[0]), request.param[1]) as (runtime, _):
        yield runtime


def filled(runtime, tokens=TOKENS):
    cache = runtime.new_cache()
    runtime.forward(tokens[:MARK], cache)
    cache.commit([], mark=True)
    runtime.forward(tokens[MARK:], cache)
    return cache


def store(runtime, folder, identity="weights", limit=10**9):
    return PrefixCache(runtime.plan, PrefixFiles(folder, identity, limit, runtime.trunk))


def saved(runtime, folder, tokens=TOKENS, **options):
    prefixes = store(runtime, folder, **options)
    prefixes.keep(filled(runtime, tokens))
    while prefixes.save_some():
        pass


def resume(runtime, prefixes, tokens):
    """The tokens that were reused. The logits must be those of a cold run."""
    cache = prefixes.take(tokens[:-1]) or runtime.new_cache()
    prefixes.fill(cache, tokens[:-1], [])
    reused = len(cache.tokens)
    cold = runtime.forward(tokens, runtime.new_cache())
    # gpt-oss is published in BF16, in which keys that differ by a rounding differ by 0.4%.
    tolerance = 0.05 if runtime.model.model_type == "gpt_oss" else 1e-4
    np.testing.assert_allclose(runtime.forward(tokens[reused:], cache), cold, atol=tolerance)
    return reused


@pytest.mark.parametrize("shared", [600, 420, 40])
def test_a_hit_in_memory_or_on_disk_gives_the_cold_logits(runtime, tmp_path, shared):
    expected = shared
    if runtime.new_cache().recurrent:
        expected = max(length for length in (0, MARK, 600) if length <= shared)
    tokens = [*TOKENS[:shared], 7, 8, 9]
    in_memory = store(runtime, tmp_path, limit=0)
    in_memory.keep(filled(runtime))
    assert resume(runtime, in_memory, tokens) == expected
    saved(runtime, tmp_path)
    assert resume(runtime, store(runtime, tmp_path), tokens) == expected


def test_a_copied_prefix_leaves_its_source_whole(runtime, tmp_path):
    prefixes, longer = store(runtime, tmp_path, limit=0), TOKENS + TOKENS[:50]
    prefixes.keep(filled(runtime, longer))
    assert resume(runtime, prefixes, [*TOKENS[:MARK], 7, 8]) == MARK
    assert resume(runtime, prefixes, [*longer, 7]) == len(longer)


def test_a_private_request_adds_nothing_to_the_files_of_a_saved_one(runtime, tmp_path):
    def flushed(name, *requests):
        (folder := tmp_path / name).mkdir()
        prefixes = store(runtime, folder)
        for tokens, save in requests:
            cache = prefixes.take(tokens) or runtime.new_cache()
            prefixes.fill(cache, tokens[:-1], [])
            runtime.forward(tokens[len(cache.tokens) :], cache)
            cache.commit([], mark=True)
            prefixes.keep(cache, save)
        while prefixes.evict():
            pass
        return {path.name for path in folder.glob("*.kv")}

    public, private = ([*TOKENS[:400], 7], True), ([*TOKENS[:400], *[8] * 200], False)
    alone = flushed("alone", public)
    assert flushed("private", private) == set()
    assert flushed("before", private, public) == alone
    assert flushed("after", public, private) <= alone


def test_a_forgotten_chat_is_not_written_and_others_are(runtime, tmp_path):
    prefixes = store(runtime, tmp_path)
    prefixes.keep(filled(runtime, TOKENS[::-1]), chat="kept")
    prefixes.keep(filled(runtime), chat="gone")
    prefixes.save_some()
    prefixes.forget("gone")
    KVFolder(tmp_path).purge(["gone"])
    while prefixes.save_some():
        pass
    assert resume(runtime, prefixes, [*TOKENS, 7]) == 0
    assert resume(runtime, store(runtime, tmp_path), [*TOKENS[::-1], 7]) == 600


@pytest.mark.parametrize("known", [True, False])
def test_a_file_that_another_request_took_over_still_goes_with_its_chat(runtime, tmp_path, known):
    (folder := tmp_path / "prefixes").mkdir()
    files = PrefixFiles(folder, "weights", 10**9, runtime.trunk)
    list(files.save(filled(runtime, TOKENS[:400]), "first"))
    if not known:
        shutil.rmtree(tmp_path / "prefixes-owners")
    list(files.save(filled(runtime), "second"))
    KVFolder(folder).purge(["first"])
    assert [path.stem.split("-")[2] for path in folder.glob("*.kv")] == ["88"]


def test_other_weights_share_nothing(runtime, tmp_path):
    saved(runtime, tmp_path)
    assert resume(runtime, store(runtime, tmp_path, identity="others"), [*TOKENS, 7]) == 0


def test_the_folder_keeps_to_its_limit_and_to_the_latest(runtime, tmp_path):
    saved(runtime, tmp_path)
    limit = int(1.2 * sum(path.stat().st_size for path in tmp_path.iterdir()))
    saved(runtime, tmp_path, TOKENS[::-1], limit=limit)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit
    assert resume(runtime, store(runtime, tmp_path), [*TOKENS[::-1], 7]) == 600


def test_any_damage_costs_only_the_reuse(runtime, tmp_path):
    rng = random.Random(1)
    for cut in (False, True, False):
        saved(runtime, tmp_path)
        path = rng.choice(sorted(tmp_path.glob("*.kv")))
        data = bytearray(path.read_bytes())
        data[at := rng.randrange(len(data) - 1)] ^= 1
        path.write_bytes(data[:at] if cut else data)
        assert resume(runtime, store(runtime, tmp_path), [*TOKENS, 7]) < 600
