from pyrite.shared.spec.model import ModelSpec
from support.tiny_cases import CASES, YARN
from support.tiny_others import config_of

COUNTS = {"num_experts": 8, "num_hidden_layers": 2, "num_experts_per_tok": 2}


def cache_revision(config):
    return ModelSpec(config | COUNTS).cache_revision


def test_saved_caches_stay_in_use_where_their_meaning_is_the_same():
    configs = [config for _, config in CASES.values()] + [config_of("nemotron_h")]
    assert {cache_revision(config) for config in configs} == {""}


def test_saved_caches_are_set_aside_where_it_has_changed():
    configs = [config_of(name) for name in ("phimoe", "jamba", "deepseek_v32", "llama4")]
    configs.append(CASES["qwen3_moe"][1] | {"rope_scaling": YARN})
    configs.append(CASES["mixtral"][1] | {"sliding_window": 4096})
    assert all(map(cache_revision, configs))
