"""The parts that each of the plan's back ends is made of."""

import numpy as np

from pyrite.shared.plan import Plan
from pyrite.worker.backends.base import Backend, Device
from pyrite.worker.backends.executor import PoolExecutor
from pyrite.worker.pool_client import PoolClient


def open_backend(plan: Plan, kv_dtype: np.dtype, pool: PoolClient) -> Backend:
    device: Device
    if plan.backend == "cpu":
        from pyrite.worker.backends.cpu.device import CpuDevice

        device = CpuDevice(plan, kv_dtype)
    else:
        from pyrite.worker.backends.mlx.device import MlxDevice

        device = MlxDevice(plan, kv_dtype)
    return Backend(device, PoolExecutor(device, device, pool))
