"""The table of families, and the worker's check of it."""

import pytest

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.spec import families, mixers
from pyrite.shared.spec.families import CHOICE, SCORES, Router
from pyrite.shared.spec.model import ModelSpec
from support import tiny
from support.running import embedded
from support.tiny_others import OTHERS, config_of


def test_every_entry_has_a_test_case_or_is_another_name_for_one():
    tested = {config["model_type"] for _, config in tiny.CASES.values()} | set(OTHERS)
    covered = {families.FAMILIES[kind] for kind in tested}
    assert [kind for kind, family in families.FAMILIES.items() if family not in covered] == []


@pytest.mark.parametrize(
    ("kind", "changes", "top_k"),
    [
        ("step3p5", {}, 12),
        ("kimi_linear", {}, 12),
        ("gemma4_text", {"top_k_experts": 3}, 3),
        ("hunyuan", {"moe_topk": [2, 6, 2]}, 6),
    ],
)
def test_top_k_is_read_from_the_key_that_the_family_uses(kind, changes, top_k):
    assert ModelSpec(config_of(kind, **changes)).top_k == top_k


def test_top_k_is_never_guessed(tmp_path):
    with pytest.raises(PyriteError, match="lacks num_experts_per_tok"):
        Index(tiny.build("mixtral", tmp_path, num_experts_per_tok=None))


@pytest.mark.parametrize(
    ("name", "router"),
    [
        ("qwen3_moe", CHOICE),
        ("qwen3_moe", Router("router")),
        ("qwen3_moe", Router(norm="ffn_norm")),
        ("deepseek_v2", SCORES),
    ],
)
def test_a_wrong_router_is_found_at_load(tiny_model, monkeypatch, name, router):
    monkeypatch.setitem(families.FAMILIES, name, families.FAMILIES[name]._replace(router=router))
    with (
        pytest.raises(PyriteError, match=f"entry for {name} .* Router"),
        embedded(tiny_model(name)),
    ):
        pass


def test_a_cache_that_was_not_counted_is_found_at_load(tiny_model, monkeypatch):
    stateless = ({"A_log", "conv1d"}, lambda shapes, index: mixers.Mixer())
    monkeypatch.setattr(mixers, "KINDS", [stateless, *mixers.KINDS])
    with pytest.raises(PyriteError, match="recurrent caches"), embedded(tiny_model("qwen3_5_moe")):
        pass
