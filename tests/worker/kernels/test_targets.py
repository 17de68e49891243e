"""The kernels on other processors than this one's best, and the cache of their code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pyrite.worker.backends.cpu.jit import compiler, target

HERE = Path(__file__).parent

EVERY_KERNEL = """
import numpy as np
from pyrite.tools.bench.kernels import BF16, FORMATS, kernels, normal, random_matrix

x, heads = normal(4, 128), normal(2, 4, 64)
for format in FORMATS.values():
    matrix = random_matrix(format, 128, 128)
    kernels.dequantize(matrix)
    kernels.matmul_untransposed(x, [kernels.bind(matrix)], [4])
    for bulk in (False, True):
        kernels.matmul(x, [kernels.bind(matrix)], [4], bulk)
cache = heads.astype(BF16)
kernels.store(cache, heads)
for length in (1, 4):
    kernels.attention(heads[:, :length], cache, cache, 1.0)
kernels.rope(x, 128, False, x[0, :64], 0, 1.0)
kernels.softmax(kernels.swiglu(kernels.rms_norm(x, x[0], 1e-6), x))
kernels.gated_delta(heads, heads, heads, heads[..., 0], heads[..., 0], normal(4, 64, 64))
"""

FOR_APPLE_SILICON = """
import ctypes
import llvmlite.binding as llvm
import numpy as np
from pyrite.worker.backends.cpu.jit import compiler
from pyrite.worker.backends.cpu.jit.target import TARGET

def compile_only(name, build):
    print(name.rsplit("_", 1)[0], build()[:8].hex())
    return ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
TARGET.triple, TARGET.cpu, TARGET.features = "arm64-apple-darwin", "apple-m1", ""
compiler.load = compile_only
np.empty = np.zeros  # no kernel runs to fill it
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not target.TARGET.wide, reason="the other tests ran the portable kernels")
def test_portable_kernels_pass_the_same_tests():
    others = [HERE / f"test_{name}.py" for name in ("products", "attention", "elementwise")]
    wide = "from pyrite.worker.backends.cpu.jit.target import TARGET; print(TARGET.wide)"
    assert python("-c", wide, PYRITE_KERNELS="portable") == "False\n"
    assert "passed" in python("-m", "pytest", "-qx", *others, PYRITE_KERNELS="portable")


def test_kernels_compile_for_arm64():
    built = dict(
        line.split() for line in python("-c", FOR_APPLE_SILICON + EVERY_KERNEL).splitlines()
    )
    assert {"multiply", "attend", "split", "gated_delta"} <= set(built)
    assert set(built.values()) == {"cffaedfe0c000001"}  # Mach-O, for arm64


def test_cache_is_reused_and_survives_damage(tmp_path):
    path = tmp_path / "kernels" / "name"
    assert compiler.cached(path, lambda: b"first") == b"first"
    assert compiler.cached(path, lambda: b"unused") == b"first"
    path.write_bytes(path.read_bytes()[:-1])
    assert compiler.cached(path, lambda: b"again") == b"again"
    assert compiler.cached(path / "not a folder", lambda: b"uncached") == b"uncached"


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({}, []),
        (
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000", "cpu.max": "20000 100000"},
            [4, 1],
        ),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cpu_quotas(tmp_path, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert target.cpu_quotas(tmp_path) == quotas


def test_helpers_sleep_when_idle_and_the_process_can_end():
    script = """
import time, numpy as np
from pyrite.worker.backends.cpu import kernels
kernels.softmax(np.ones((64, 4096), np.float32))
time.sleep(0.3)
before = time.process_time()
time.sleep(0.3)
print(time.process_time() - before)
kernels.softmax(np.ones((64, 4096), np.float32))
"""
    assert float(python("-c", script)) < 0.1
