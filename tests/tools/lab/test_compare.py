import json
import os
import sys

import numpy as np
import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import MiB
from pyrite.tools.bench.children import run
from pyrite.tools.bench.memory import memory_cgroup
from pyrite.tools.lab import cap, cases
from pyrite.tools.lab.checkpoints import build_wide
from pyrite.tools.lab.cli import select
from pyrite.tools.lab.compare import Comparison, trials_of
from pyrite.tools.lab.llama import Llama
from pyrite.tools.lab.workloads import NAMES, Workloads
from support.running import embedded


def comparison(work):
    workloads = Workloads(work, Llama(work / "no-python", work), lambda line: None)
    return Comparison(workloads, work / "results.jsonl", runs=3, patience=60)


def test_every_case_runs_on_a_workload_that_can_be_built():
    rows = [row for rows in cases.CASES.values() for row in rows]
    assert {trial.workload for trial in trials_of(rows)} <= set(NAMES)
    with pytest.raises(PyriteError, match="wide-4bit"):
        select(["wid"], cases.CASES)


def test_a_ratio_is_of_medians_against_the_faster_peer(tmp_path):
    row, subject = cases.CASES["wide-4bit"][0], comparison(tmp_path)
    for trial, rates in zip(trials_of([row]), ([9, 1, 7], [0.5] * 3, [1, 9, 0.9]), strict=True):
        subject.results[trial] = [{cases.DECODE: rate} for rate in rates]
    [line] = subject.run([row])
    assert line.endswith("| 7 tok/s | 1 tok/s | 7.00× | at least 8.00×: **missed** | 3 |")
    assert json.loads(subject.log.read_text())["met"] is False


def test_a_trial_in_ram_plans_its_budget_and_runs(tiny_model, tmp_path):
    (tmp_path / "wide").symlink_to(tiny_model("granite_bf16"))
    trial, subject = cases.Trial("wide", "all", prefill=16, decode=8), comparison(tmp_path)
    subject.runs = 1
    [line] = subject.run([cases.Row("x", trial, cases.DECODE)])
    assert not subject.errors and "tok/s" in line


def test_a_failed_run_is_a_line_of_the_table(tmp_path):
    (tmp_path / "small-bf16.gguf").touch()
    [line] = comparison(tmp_path).run([cases.Row("x", cases.SMALL.on("bf16.gguf"), cases.DECODE)])
    assert "failed" in line and "no-python" in line


def test_wide_computes_its_sources_function(tiny_model, tmp_path):
    def logits(folder):
        with embedded(folder) as (runtime, _):
            return runtime.forward(range(3, 20), runtime.new_cache(), logits=17)

    source = tiny_model("granite")
    build_wide(source, tmp_path / "wide")
    np.testing.assert_allclose(logits(tmp_path / "wide"), logits(source), atol=0.03)


def test_the_cap_kills_what_exceeds_it_and_is_removed():
    group = memory_cgroup()
    if not group or not os.access(group / "memory.limit_in_bytes", os.W_OK):
        pytest.skip("needs a version 1 memory cgroup of its own")
    with cap.limited(100 * MiB, group) as prefix:
        assert (
            run([*prefix, sys.executable, "-c", "print(len(b'x' * 2**24))"], "It") == "16777216\n"
        )
        with pytest.raises(PyriteError, match="killed"):
            run([*prefix, sys.executable, "-c", "b'x' * 2**28"], "It")
    assert not (group / f"pyrite-{os.getpid()}").exists()
