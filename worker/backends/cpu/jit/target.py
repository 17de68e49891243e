"""The processor that kernels are compiled for, and how many threads run them."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import psutil

LANES = 16  # of float32 in a vector, on every processor: LLVM splits it where registers are smaller


@dataclass
class Target:
    triple: str
    cpu: str
    features: str

    @classmethod
    def detect(cls) -> "Target":
        """This processor. `PYRITE_KERNELS=portable` hides AVX-512, which leaves AVX2."""
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # where LLVM cannot list them, the processor's name implies them
            features = ""
        if os.environ.get("PYRITE_KERNELS") == "portable":
            features = features.replace("+avx512", "-avx512").replace("+avx10", "-avx10")
        return cls(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def wide(self) -> bool:
        """Whether the registers hold 32 vectors. Those of AVX2 and NEON hold 8."""
        return self.has("avx512bw")


TARGET = Target.detect()


@functools.cache
def thread_count() -> int:
    """One thread for each physical core that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed, psutil.cpu_count(logical=False), *cpu_quotas(Path("/"))]
    return min((limit for limit in limits if limit), default=1)


def cpu_quotas(root: Path) -> list[int]:
    """The quotas of this process's cgroup and of those above it, in whole cores."""
    mount = root / "sys/fs/cgroup"
    limits = [_words(mount / "cpu/cpu.cfs_quota_us") + _words(mount / "cpu/cpu.cfs_period_us")]
    for entry in _words(root / "proc/self/cgroup"):
        if entry.startswith("0::/"):
            group = Path(entry.removeprefix("0::/"))
            limits += [_words(mount / folder / "cpu.max") for folder in (group, *group.parents)]
    pairs = [limit for limit in limits if len(limit) == 2 and limit[0].isdigit()]
    return [max(1, round(int(quota) / int(period))) for quota, period in pairs]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
