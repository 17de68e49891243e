"""`--as-mac` must really make a Mac's choices, or its other tests would prove nothing."""

import resource

import psutil
import pytest

from support import as_mac
from support.running import embedded, running_first, service

pytestmark = pytest.mark.skipif(not as_mac.pretending(), reason="needs --as-mac on Linux")


def test_a_service_runs_mlx_in_place_on_posix_memory(tiny_model, tmp_path):
    with service(tiny_model("granite"), env=running_first("", tmp_path)) as running:
        status = running.status()
        daemon, worker = (
            [region.path for region in psutil.Process(pid).memory_maps()]
            for pid in (status.daemon_pid, status.workers[0].pid)
        )
    assert (status.backend, status.zero_copy) == ("mlx", True)
    assert any(path.startswith("/dev/shm/pyrite-") for path in worker)
    assert not any("memfd:pyrite" in path or "libmlx" in path for path in daemon)


def test_this_process_has_zero_copy_and_few_descriptors(tiny_model):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 256
    with embedded(tiny_model("granite"), "mlx") as (runtime, _):
        assert runtime.plan.zero_copy
