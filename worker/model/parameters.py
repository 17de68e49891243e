"""Match a checkpoint's tensors to a model's parameters, without reading the large ones."""

from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.spec import names
from pyrite.worker.backends.base import Device


def name_weights(model: Any, index: Index, device: Device, widen: bool) -> dict[str, Any]:
    """By the model's parameter names: an array, or the path of a matrix in the index.

    mlx-lm's `sanitize` renames and rewrites tensors. It is shown placeholders for the matrices.
    Those that come through untouched are used in place, and only the others are read for it.
    """
    vectors = {name: _vector(tensor.read(), widen) for name, tensor in index.vectors.items()}
    # Some families tell a publisher's checkpoint from a converted one by these names alone.
    dummy = mx.zeros((2, 2))
    experts = [path for path in index.expert_paths if names.PER_EXPERT.search(path)]
    if not (index.checkpoint.manifest and index.checkpoint.manifest.stacked):
        vectors |= {f"{path}.weight": dummy for path in experts}
    paths = [path for path in {*index.trunk, index.embedding} if not _is_latent(path, index)]
    matrices = {
        path: mx.zeros((index.matrices[path].rows, index.matrices[path].cols)) for path in paths
    }

    def sanitized() -> dict[str, Any]:
        given = vectors | {f"{path}.weight": array for path, array in matrices.items()}
        return model.sanitize(given) if hasattr(model, "sanitize") else given

    weights = sanitized()
    survivors = set(map(id, weights.values()))
    untouched = {id(array): path for path, array in matrices.items() if id(array) in survivors}
    if len(untouched) < len(matrices):
        for path in matrices.keys() - untouched.values():
            dense = device.dense(device.own(index.matrices[path].read()))
            matrices[path] = mx.array(np.asarray(dense)) if widen else dense
        weights = sanitized()
    return {
        name: untouched.get(id(array), array)
        for name, array in weights.items()
        if not index.spec.expert_name(names.split_name(name)[0])
    }


def _is_latent(path: str, index: Index) -> bool:
    """`LatentAttention` uses this matrix as it is stored, where `sanitize` would split a copy."""
    return index.spec.family.latent and path.endswith(".kv_b_proj")


def _vector(values: np.ndarray, widen: bool) -> mx.array:
    return mx.array(values.astype(np.float32) if widen and values.dtype.kind in "fV" else values)
