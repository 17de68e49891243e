"""A back end has two parts: a device that runs the trunk, and an executor for the experts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pyrite.shared.checkpoint.formats import Matrix
from pyrite.worker.backends.model_code import ModelCode
from pyrite.worker.engine.step import Step

Array = Any  # an MLX array, or on the CPU a NumPy array that stands in for one
Weights = Any  # a matrix that is ready for `matmul`


class Device(Protocol):
    """A processor, with its arrays and its view of the pool."""

    writable_pool: bool  # whether segments must be mapped for writing
    ops: Any  # `mlx.core`, or what stands in for it on this device's arrays
    code: ModelCode  # the models' modules, bound to this device

    def selected(self) -> Any:
        """A context in which MLX's own arrays are computed on this device."""

    def prepare(self, model: Any, samples: Sequence[Matrix]) -> None:
        """Fit a loaded model to this device. `samples` has a row of each format and width."""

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
        self,
        step: Step,
        x: Array,
        weights: Sequence[Weights],
        counts: Sequence[int],
        transpose: bool = True,
    ) -> Array:
        """Multiply each run of `counts[i]` rows of `x` by `weights[i]`."""

    def scatter(self, parts: Sequence[tuple[np.ndarray, Array]], rows: int) -> Array:
        """Put each part's rows at the numbers that come with it. Rows not named are zero."""

    def append(self, buffer: Array | None, offset: int, new: Array) -> Array:
        """Write `new` into a KV buffer at `offset` on its third axis, and return the buffer."""

    def band(self, step: Step, queries: int, span: int, window: int) -> Array:
        """The mask by which each of the last `queries` of `span` positions sees `window` of them.

        It takes no memory unless it is used: latent attention ignores one for the whole context.
        """

    def trim(self) -> None:
        """Return freed memory to the system."""


class Experts(NamedTuple):
    """One layer's."""

    blocks: range  # in the pool, by expert
    activation: Callable[..., Array]  # the model's own, of up and gate
    interleaved: bool  # gate and up alternate by row, where they are one matrix


class Executor(Protocol):
    def run(
        self, step: Step, experts: Experts, x: Array, chosen: np.ndarray, guesses: list[int]
    ) -> Array:
        """Each row of `x` through each of its `chosen` experts, unweighted: [rows, top k, width].

        `x` and the result are the trunk's arrays. Every output has a fixed place, so the order
        in which experts arrive changes nothing. `guesses` are the blocks to read next.
        """


class Backend(NamedTuple):
    trunk: Device
    experts: Executor
