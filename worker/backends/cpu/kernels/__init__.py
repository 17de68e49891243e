"""The CPU back end's heavy operations: Python that LLVM compiles. See docs/internals/kernels.md."""
# ruff: noqa: F401

from pyrite.worker.backends.cpu.kernels.attend import attention
from pyrite.worker.backends.cpu.kernels.binding import Weights, bind
from pyrite.worker.backends.cpu.kernels.elementwise import rms_norm, rope, softmax, store, swiglu
from pyrite.worker.backends.cpu.kernels.lossless import encode_lossless
from pyrite.worker.backends.cpu.kernels.products import dequantize, matmul, matmul_untransposed
from pyrite.worker.backends.cpu.kernels.recurrence import gated_delta
