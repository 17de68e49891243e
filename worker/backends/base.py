"""The one interface behind which the two back ends differ."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from pyrite.shared.checkpoint.formats import Matrix
from pyrite.shared.plan import Plan

Array = Any  # an MLX array, or on the CPU a NumPy array that stands in for one
Weights = Any  # a matrix that is ready for `matmul`


class Backend(Protocol):
    writable_pool: bool  # whether segments must be mapped for writing
    bulk: bool  # set while a pass is prefill

    def prepare(self, model: Any, samples: Sequence[Matrix]) -> None:
        """Fit a loaded model to this back end. `samples` has a row of each format and width."""

    def array(self, values: np.ndarray) -> Array: ...

    def to_numpy(self, *arrays: Array) -> list[np.ndarray]:
        """Evaluate these, and all that is held. Floats come back as float32."""

    def dump(self, array: Array) -> np.ndarray:
        """A cache's array for saving, in its own precision."""

    def load(self, values: np.ndarray) -> Array:
        """The reverse of `dump`."""

    def hold(self, arrays: Any) -> None:
        """Have the next evaluation include this tree of arrays, which may read the pool."""

    def settle(self) -> None:
        """Evaluate all that is held, so that the slots it reads may be released."""

    def adopt(self, memory: np.ndarray) -> Any:
        """Make a mapped segment usable by `view`."""

    def view(self, segment: Any, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> Array: ...

    def own(self, matrix: Matrix) -> Matrix:
        """A private NumPy matrix in the form that `view` would give."""

    def bind(self, matrix: Matrix) -> Weights: ...

    def cut(self, weights: Weights, start: int, stop: int) -> Weights:
        """Some rows of a bound matrix, in place."""

    def dense(self, matrix: Matrix) -> Array: ...

    def matmul(
        self, x: Array, weights: Sequence[Weights], counts: Sequence[int], transpose: bool = True
    ) -> Array:
        """Multiply each run of `counts[i]` rows of `x` by `weights[i]`."""

    def scatter(self, parts: Sequence[tuple[np.ndarray, Array]], rows: int) -> Array:
        """Put each part's rows at the numbers that come with it. Rows not named are zero."""

    def append(self, buffer: Array | None, offset: int, new: Array) -> Array:
        """Write `new` into a KV buffer at `offset` on its third axis, and return the buffer."""

    def band(self, queries: int, span: int, window: int) -> Array:
        """The mask by which each of the last `queries` of `span` positions sees `window` of them.

        It takes no memory unless it is used: latent attention ignores one for the whole context.
        """

    def trim(self) -> None:
        """Return freed memory to the system."""


def open_backend(plan: Plan, kv_dtype: np.dtype) -> Backend:
    if plan.backend == "cpu":
        from pyrite.worker.backends.cpu.backend import CpuBackend

        return CpuBackend(plan, kv_dtype)
    from pyrite.worker.backends.mlx.backend import MlxBackend

    return MlxBackend(plan, kv_dtype)
