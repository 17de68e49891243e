import os
import sys
from functools import cache

import pytest

from pyrite.shared.checkpoint.hub import fetch_model
from support import as_mac, running, tiny

# What `--as-mac` leaves out, because a Mac's choices matter little or not at all to it.
# A file that is named on the command line runs whole.
SAME_ON_A_MAC = (
    "tests/client/gateway/test_frozen.py",
    "tests/client/gateway/test_history.py",
    "tests/client/gateway/test_memory.py",
    "tests/client/gateway/test_process.py",
    "tests/client/gateway/test_replies.py",
    "tests/client/gateway/test_requests.py",
    "tests/client/test_cli.py",
    "tests/client/test_escapes.py",
    "tests/client/test_privacy.py",
    "tests/client/test_stop.py",
    "tests/daemon/pool/test_cache.py",
    "tests/daemon/pool/test_eviction.py",
    "tests/shared/test_checkpoint.py",
    "tests/shared/test_footprint.py::test_a_real_config",
    "tests/shared/test_hub.py",
    "tests/test_",
    "tests/tools/bench/test_bench.py::test_a_short_text",
    "tests/tools/doctor/test_doctor.py::test_a_sketch",
    "tests/tools/lab/test_compare.py",
    "tests/tools/lab/test_flash.py",
    "tests/tools/pack/test_affine.py",
    "tests/tools/pack/test_contents.py",
    "tests/tools/pack/test_folder.py",
    "tests/tools/verify/test_verify.py::test_the_reference",
    "tests/worker/cpu/",
    "tests/worker/kernels/",
    "tests/worker/mlx/test_formats.py",
    "tests/worker/test_isolation.py",
    "tests/worker/test_model_code.py",
    "tests/worker/test_sandbox.py",
    "tests/worker/test_scheduler.py",
    "tests/worker/text/",
)


def pytest_addoption(parser):
    parser.addoption(
        "--as-mac",
        action="store_true",
        help="run what depends on a Mac's choices: MLX, POSIX shared memory, zero-copy, 256 files",
    )


def pytest_configure(config):
    os.environ["MLX_ENABLE_TF32"] = "0"  # or on an M5, stock MLX is no float32 reference
    if config.option.as_mac and sys.platform == "linux":
        as_mac.begin()


def pytest_runtest_setup():
    if as_mac.pretending():
        as_mac.limit_open_files()  # for each test, because importing mlx-lm raises the limit


def pytest_collection_modifyitems(config, items):
    if config.option.as_mac:
        named = {(config.invocation_params.dir / a.split("::")[0]).resolve() for a in config.args}
        left_out = {item for item in items if item.path not in named and is_left_out(item)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def is_left_out(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return (
        item.nodeid.startswith(SAME_ON_A_MAC)
        or item.get_closest_marker("cpu_only")
        or parameters.get("backend") == "cpu"
        or "granite" in item.fixturenames  # MLX's CPU build is too slow for a real model
    )


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a case's name to its checkpoint, which tests must not change."""
    return cache(lambda name: tiny.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_service(tiny_model):
    """Shared by all tests, which must leave it running."""
    with running.service(tiny_model(running.steady_case())) as service:
        yield service


@pytest.fixture(scope="session")
def granite():
    return fetch_model(running.GRANITE)


@pytest.fixture(scope="session")
def granite_service(granite):
    """Real Granite, all in RAM. Shared by all tests, which must leave it running."""
    with running.service(running.GRANITE, "--memory=4GB") as service:
        yield service
