"""A checkpoint sorted into experts, trunk matrices and small tensors."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from pyrite.shared.checkpoint.folder import Checkpoint
from pyrite.shared.checkpoint.stored import Stored, describe
from pyrite.shared.checkpoint.tensors import DTYPES, Tensor
from pyrite.shared.errors import PyriteError
from pyrite.shared.spec import names
from pyrite.shared.spec.model import ModelSpec

Expert = dict[str, Stored]  # by projection: gate and up, or gate_up, or up alone; and down
_BY_HEAD = ("embed_q", "unembed_out")  # the only matrices with three axes


class Index:
    def __init__(self, folder: Path) -> None:
        self.checkpoint = checkpoint = Checkpoint(folder)
        self.spec = ModelSpec(checkpoint.config)
        self.config = self.spec.config
        self.experts: dict[int, list[Expert]] = {}  # by layer, in order
        self.matrices: dict[str, Stored] = {}  # the trunk and the embedding, by module path
        self.vectors: dict[str, Tensor] = {}  # everything else, which each worker copies
        self.expert_paths: list[str] = []
        self._sort()
        self.embedding = self._find_embedding()

    @property
    def trunk(self) -> dict[str, Stored]:
        """The matrices that every token uses whole. Embedding rows are read as they are needed."""
        tied = self.config.get("tie_word_embeddings")
        heads = [path for path in self.matrices if names.HEAD.search(path)]
        idle = heads if tied else [self.embedding] if heads else []
        return {path: stored for path, stored in self.matrices.items() if path not in idle}

    @property
    def first_expert(self) -> Expert:
        return next(iter(self.experts.values()))[0]

    @property
    def routed_bytes(self) -> int:
        """The size of the experts that one token uses."""
        expert = sum(stored.nbytes for stored in self.first_expert.values())
        return len(self.experts) * self.spec.top_k * expert

    @property
    def kv_dtype(self) -> np.dtype:
        """Only a float32 model caches its keys in more than 16 bits."""
        embedding = self.matrices[self.embedding]
        tensors = list(embedding.tensors.values())
        if not embedding.format.has_floats:
            tensors = [t for name, t in self.vectors.items() if name.endswith("norm.weight")]
        return DTYPES["F32" if any(tensor.dtype == "F32" for tensor in tensors) else "BF16"]

    def _sort(self) -> None:
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.checkpoint.tensors.items():
            if names.is_used(name, self.spec.layers):
                path, role = names.split_name(name)
                modules[path][role] = tensor
        found: dict[int, dict[int, Expert]] = defaultdict(lambda: defaultdict(dict))
        for path, tensors in modules.items():
            if expert := self.spec.expert_name(path):
                self.expert_paths.append(path)
                self._add_expert(found[names.layer_of(path) or 0], path, expert, tensors)
                continue
            if _is_matrix(path, tensors):
                bias = tensors.pop("bias", None)
                self.matrices[path] = describe(path, tensors, self.config)
                tensors = {"bias": bias} if bias else {}
            self.vectors |= {tensor.name: tensor for tensor in tensors.values()}
        self.spec.check_experts(self.expert_paths)
        for layer, experts in sorted(found.items()):
            self.experts[layer] = [experts[number] for number in range(max(experts) + 1)]
            _check_experts(layer, self.experts[layer])

    def _add_expert(
        self,
        experts: dict[int, Expert],
        path: str,
        name: names.ExpertName,
        tensors: dict[str, Tensor],
    ) -> None:
        stored = describe(path, tensors, self.config)
        if name.expert is not None:
            experts[name.expert][name.projection] = stored
            return
        count = tensors["weight"].shape[0]
        rows = stored.rows // count
        for number in range(count):
            experts[number][name.projection] = stored.cut(number * rows, (number + 1) * rows)

    def _find_embedding(self) -> str:
        for path in self.matrices:
            if names.EMBEDDING.search(path):
                return path
        raise PyriteError(f"{self.checkpoint.folder} has no token embedding. Download it again.")


def _is_matrix(path: str, tensors: dict[str, Tensor]) -> bool:
    weight = tensors.get("weight")
    if weight is None or not weight.name.endswith(names.MATRIX_ENDINGS):
        return False
    return len(weight.shape) == (3 if path.endswith(_BY_HEAD) else 2)


def _check_experts(layer: int, experts: list[Expert]) -> None:
    shapes = [{name: (m.rows, m.cols) for name, m in expert.items()} for expert in experts]
    rows, cols = shapes[0].get("down", (0, 0))
    allowed = {"gate": (cols, rows), "up": (cols, rows), "gate_up": (2 * cols, rows)}
    allowed["down"] = rows, cols
    for number, shape in enumerate(shapes):
        if set(shape) not in names.EXPERT_SHAPES or not shape.items() <= allowed.items():
            raise PyriteError(
                f"Expert {number} of layer {layer} is incomplete or laid out in an unknown way "
                f"({shape}). Download the model again, or use an MLX conversion of it."
            )
