import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pyrite.shared.sizes import parse_size
from pyrite.tools.bench.children import TOOLS
from pyrite.tools.bench.session import temporary_session
from pyrite.tools.lab import meter
from pyrite.tools.lab.rig import Rig


def timings(model, folder, *options):
    env = os.environ | {"TMPDIR": str(folder)}
    command = [*TOOLS, "timings", model, *options]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    homes = [(p.info["environ"] or {}).get("PYRITE_HOME") for p in psutil.process_iter(["environ"])]
    assert set(os.listdir(folder)) <= {"mlx"}  # where MLX's CPU build keeps what it compiles
    assert not any(str(folder) in home for home in homes if home)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines()]
    return result, rows[2:]


def test_each_kind_of_step_is_timed_and_nothing_is_left(tiny_model, tmp_path):
    cases = "*killed*", "http /v1/r*", "client logs"
    result, rows = timings(tiny_model("granite_bf16"), tmp_path, *cases)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [row[:2] for row in rows] == [
        ["http /v1/responses", "200 tokens"],
        ["http /v1/responses", "2,000 tokens"],
        ["client logs", ""],
        ["service, killed worker", ""],
    ]
    for *_, cold, warm, process, service in rows:
        assert float(cold.split()[0]) > 0 and float(warm.split()[0]) > 0
        assert 10**6 < parse_size(process) < parse_size(service)


def test_a_failed_case_is_a_row_and_the_rest_still_run(tiny_model, tmp_path):
    result, rows = timings(tiny_model("granite_bf16"), tmp_path, "--memory=1MB", "http /[hm]*")
    assert result.returncode == 1 and "2 of the cases failed" in result.stderr
    assert [row[2].startswith("failed: ") for row in rows] == [True, True]


def test_the_meter_counts_the_command_and_not_its_caller():
    def peak(size):
        command = [sys.executable, "-I", "-S", "-c", f"b'x' * {size}"]
        metered = [sys.executable, "-I", "-S", Path(meter.__file__), *command]
        return int(subprocess.check_output(metered).split()[1])

    assert peak(1) < psutil.Process().memory_info().rss / 2
    assert 10**8 < peak(10**8) < 1.3 * 10**8


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has PSS")
def test_a_pool_that_is_mapped_twice_counts_once(tiny_model, monkeypatch):
    code = (
        "import mmap, os, time; fd = os.memfd_create('pool'); os.ftruncate(fd, 10**8); "
        "maps = [mmap.mmap(fd, 0) for _ in range(2)]; [m[::4096] for m in maps]; time.sleep(1.5)"
    )
    children = psutil.Process.children  # other tests' services are children of this process too
    theirs = set(psutil.Process().children())
    monkeypatch.setattr(
        psutil.Process,
        "children",
        lambda *a, **k: [c for c in children(*a, **k) if c not in theirs],
    )
    with temporary_session({"model": str(tiny_model("granite_bf16"))}) as session:
        reading = Rig(session).command_with_pool(f'{{python}} -I -S -c "{code}"')
    assert 10**8 < reading.process_bytes < 1.5 * 10**8
