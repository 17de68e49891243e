"""Tiny checkpoints that transformers itself makes and saves, with the logits that it gives.

They are for what mlx-lm gets wrong or ignores, where it cannot be the reference. Needs PyTorch.
"""

import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support import tiny
from support.tiny_cases import GLM4_MOE, MIXTRAL, QWEN3_MOE
from support.tiny_mlx import TOKENS
from support.tiny_others import config_of

# fmt: off
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
PHIMOE = config_of("phimoe") | dict(attention_bias=True, lm_head_bias=True, rope_scaling=dict(
    type="longrope", original_max_position_embeddings=len(TOKENS),
    short_mscale=1.1, long_mscale=1.3,
    short_factor=np.linspace(1, 2, 16).tolist(), long_factor=np.linspace(1, 40, 16).tolist()),
    original_max_position_embeddings=len(TOKENS))
CONFIGS = {
    "phimoe": PHIMOE,
    "phimoe with a window": PHIMOE | dict(rope_scaling=None, sliding_window=8),
    "mixtral with a window": MIXTRAL | dict(sliding_window=8),
    "qwen3_moe with yarn": QWEN3_MOE | dict(rope_scaling=YARN),
    "glm4_moe with a gain": GLM4_MOE | dict(rope_scaling=YARN | dict(attention_factor=1.5)),
    "granitemoehybrid": config_of("granitemoehybrid", time_step_limit=None),
    "minimax_m2": config_of("minimax") | dict(model_type="minimax_m2"),
    "deepseek_v32": config_of("deepseek_v32", routed_scaling_factor=2.5),
    "longcat_flash": config_of("longcat_flash", head_dim=32, norm_topk_prob=False),
    "gemma4_text": config_of("gemma4_text", num_kv_shared_layers=0),
    **{name: config_of(name) for name in ("jamba", "lfm2_moe")},
}
CONVERTED = ("granitemoehybrid", "gemma4_text")  # Pyrite does not read their publishers' layouts
# fmt: on


def make(folder):
    """Each case's `folder`, `tokens` and `logits`, made in another process as `tiny_mlx`'s are."""
    command = [sys.executable, "-m", __name__, str(folder)]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent)
    logits = {name: np.load(folder / f"{name}.npy") for name in CONFIGS}
    return {
        name: SimpleNamespace(folder=folder / name, tokens=TOKENS, logits=logits[name])
        for name in CONFIGS
    }


def _make(target, config):
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    options = dict(attn_implementation="eager", experts_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_config(settings, **options).eval()
    for name, weight in model.named_parameters():
        weight += 0.08 * torch.randn_like(weight)
        if name.endswith("dt_bias"):  # so that some of Mamba's steps are very short
            weight[::2] = -9
    logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    np.save(f"{target}.npy", logits.numpy())
    model.save_pretrained(
        source := Path(f"{target}-source") if target.name in CONVERTED else target
    )
    (source / "config.json").write_text(json.dumps(config))
    if source != target:
        from mlx_lm import utils

        converted, config = utils.load_model(source)
        utils.save_model(target, converted)
        utils.save_config(config, target / "config.json")
    tiny.write_tokenizer(target)


if __name__ == "__main__":
    for name, config in CONFIGS.items():
        _make(Path(sys.argv[1]) / name, config)
