"""A transformers model in float32 that holds one layer, and one expert of it, at a time."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from pyrite.shared.errors import PyriteError
from pyrite.tools.verify.weights import Weights

HEAD_ROWS = 8192  # how many rows of the head are decoded at once
EXPERT = re.compile(
    r"(?<!mtp\.)layers\.(?P<layer>\d+)\.\w+\."
    r"(?:experts\.(?P<expert>\d+)\.|experts\.|switch_mlp\.|(?=\w+put_linear))"
    r"(?P<matrix>w[123]|\w+?_proj|fc[12]|\w+put_linear)(?P<ending>[._]\w+|)$"
)
MATRICES = {
    "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "fc1": "up_proj", "fc2": "down_proj",
    "input_linear": "gate_up_proj", "output_linear": "down_proj",
}  # fmt: skip
ENDINGS = {"": "", ".weight": "", "_blocks": "", ".bias": "_bias", "_bias": "_bias"}


class OnDemand:
    """Stands in for a parameter that stacks a layer's experts."""

    def __init__(self, read: Callable[[int], torch.Tensor]) -> None:
        self.read = read

    def __getitem__(self, expert: Any) -> torch.Tensor:
        return self.read(int(expert))


class Reference:
    def __init__(self, folder: Path) -> None:
        settings = _read_config(folder)
        tile = (getattr(settings, "quantization_config", None) or {}).get("weight_block_size")
        self.weights = Weights(folder, tile or [128, 128])
        self.config = settings.get_text_config()
        with torch.device("meta"):
            self.model = transformers.AutoModelForCausalLM.from_config(
                self.config,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            ).eval()
        self.layers = list(self.model.base_model.layers)
        self.names: dict[str, str] = {}  # the checkpoint's name for each of transformers'
        self.experts: dict[tuple[int, str, int | None], str] = {}  # by layer, parameter and expert
        self._sort_names()
        self.norms_shifted = self.config.model_type.startswith(("qwen3_5", "qwen3_next")) and any(
            "conv1d" in name and entry.shape[-1] == 1  # as only MLX stores them
            for name, entry in self.weights.entries.items()
        )
        self._attach()

    def _sort_names(self) -> None:
        rules = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        wanted, prefix = self.model.state_dict(), self.model.base_model_prefix
        for name in self.weights.entries:
            if not (match := EXPERT.search(name)):
                published = name.removeprefix("language_model.")  # which MLX conversions add
                self.names[rename_source_key(published, renamings, [], prefix, wanted)[0]] = name
                self.names.setdefault(published, name)
            elif match["ending"] in ENDINGS:
                key = MATRICES.get(match["matrix"], match["matrix"]) + ENDINGS[match["ending"]]
                expert = int(match["expert"]) if match["expert"] else None
                self.experts[int(match["layer"]), key, expert] = name

    def _attach(self) -> None:
        """Replace what is too large to hold, and have each layer load itself while it runs."""
        paths = {module: path for path, module in self.model.named_modules()}
        for module in paths:
            if module._non_persistent_buffers_set:  # RoPE's frequencies, which no file holds
                self.model._init_weights(module.to_empty(device="cpu", recurse=False))
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        source = embedding if self.config.tie_word_embeddings else head
        embedding.forward = partial(self._embed, self._name(f"{paths[embedding]}.weight"))
        head.forward = partial(self._project, self._name(f"{paths[source]}.weight"))
        for index, layer in enumerate(self.layers):
            for module in filter(is_experts, layer.modules()):
                for key in list(module._parameters):
                    shape = module._parameters.pop(key).shape[1:]
                    setattr(module, key, OnDemand(partial(self._expert, module, index, key, shape)))
            layer.register_forward_pre_hook(lambda layer, _: self._load(layer, paths[layer]))
            layer.register_forward_hook(lambda layer, *_: _unload(layer))
        for child in self.model.base_model.children():
            if child not in (embedding, self.model.base_model.layers):
                self._load(child, paths[child])

    def _name(self, key: str) -> str:
        if key not in self.names:
            raise PyriteError(
                f"verify cannot find transformers' {key} in this checkpoint. "
                "Verify the publisher's release of the model instead."
            )
        return self.names[key]

    def _load(self, module: Any, path: str) -> None:
        shapes = {key: value.shape for key, value in module.state_dict().items()}
        values = {key: self._tensor(f"{path}.{key}", shape) for key, shape in shapes.items()}
        module.load_state_dict(values, assign=True)

    def _tensor(self, key: str, shape: torch.Size) -> torch.Tensor:
        """Also undoes what mlx-lm changes when it converts a checkpoint."""
        if key.endswith("kv_b_proj.weight") and key not in self.names:
            keys, values = (key.replace("kv_b_proj", half) for half in ("embed_q", "unembed_out"))
            halves = [
                self.weights.read(self._name(keys), self.config.qk_nope_head_dim).mT,
                self.weights.read(self._name(values), self.config.kv_lora_rank),
            ]
            return torch.cat(halves, 1).reshape(shape)
        tensor = self.weights.read(self._name(key), shape[-1])
        if self.norms_shifted and key.endswith("norm.weight") and "linear_attn" not in key:
            tensor = tensor - 1
        return tensor.reshape(shape)  # convolutions have their unit axis elsewhere

    def _expert(
        self, module: Any, layer: int, key: str, shape: torch.Size, expert: int
    ) -> torch.Tensor:
        transposed = module.is_transposed and len(shape) == 2
        cols = shape[0] if transposed else shape[-1]

        def read(key: str) -> torch.Tensor:
            if name := self.experts.get((layer, key, expert)):
                return self.weights.read(name, cols)
            if name := self.experts.get((layer, key, None)):
                return self.weights.read(name, cols, slice(expert, expert + 1))[0]
            if "gate_up" not in key:
                raise PyriteError(f"verify cannot find the {key} of layer {layer}'s experts.")
            halves = [read(key.replace("gate_up", half)) for half in ("gate", "up")]
            return torch.stack(halves, 0 if module.is_concatenated else 1).flatten(0, 1)

        return read(key).T if transposed else read(key)

    def _embed(self, name: str, tokens: torch.Tensor) -> torch.Tensor:
        parts = [slice(token, token + 1) for token in tokens.flatten().tolist()]
        rows = [self.weights.read(name, self.config.hidden_size, part) for part in parts]
        return torch.cat(rows).unflatten(0, tokens.shape)

    def _project(self, name: str, x: torch.Tensor) -> torch.Tensor:
        parts = [slice(row, row + HEAD_ROWS) for row in range(0, self.config.vocab_size, HEAD_ROWS)]
        return torch.cat([x @ self.weights.read(name, x.shape[-1], part).T for part in parts], -1)


def is_experts(module: Any) -> bool:
    """Whether this is transformers' block of routed experts, called with (x, chosen, weights)."""
    return hasattr(module, "is_transposed") and hasattr(module, "is_concatenated")


def _unload(layer: Any) -> None:
    empty = {key: value.to("meta") for key, value in layer.state_dict().items()}
    layer.load_state_dict(empty, assign=True)


def _read_config(folder: Path) -> Any:
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise PyriteError(
            f"transformers {transformers.__version__} has no {kind} model to compare with, and "
            "verify never runs a checkpoint's own code. Try a later transformers."
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(settings)
