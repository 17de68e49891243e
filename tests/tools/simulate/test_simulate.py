import json
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.tools.cli import main
from pyrite.tools.simulate import routing
from pyrite.tools.simulate.replay import Belady, LeastRecent, Step, replay


def misses(requests, policy, slots):
    return sum(map(len, replay([Step([block]) for block in requests], policy, 8, slots)))


def test_lru_gives_the_textbook_count():
    requests = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]
    assert misses(requests, LeastRecent(8), 3) == 12


@pytest.mark.parametrize("seed", range(10))
def test_belady_equals_an_exhaustive_search(seed):
    requests = np.random.default_rng(seed).integers(6, size=25).tolist()

    @cache
    def fewest(at, held):
        if at == len(requests):
            return 0
        if requests[at] in held:
            return fewest(at + 1, held)
        rests = [held - {victim} for victim in held] if len(held) == 3 else [held]
        return 1 + min(fewest(at + 1, rest | {requests[at]}) for rest in rests)

    policy = Belady(8, [Step([block]) for block in requests])
    assert misses(requests, policy, 3) == fewest(0, frozenset())


def test_a_recorded_trace_replays_the_same_and_plots(tiny_model, tmp_path):
    def simulate(*options):
        arguments = ["simulate", tiny_model("granite_bf16"), "--disk=1MB", "--json", *options]
        result = CliRunner(env={"PYRITE_HOME": str(tmp_path)}).invoke(main, map(str, arguments))
        assert result.exit_code == 0, (result.output, result.exception)
        return json.loads(result.stdout)["budgets"]

    trace, plot = tmp_path / "trace", tmp_path / "plot.png"
    budgets = simulate("--prefill=20", "--decode=12", "--save", trace)
    assert simulate("--trace", trace, "--plot", plot) == budgets
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert budgets[-1]["pyrite"]["hit_rate"] == 1
    for row in budgets:
        assert row["belady"]["hit_rate"] >= max(row[p]["hit_rate"] for p in ("pyrite", "lru"))


def test_a_damaged_or_foreign_trace_is_refused(tiny_model, tmp_path):
    index, path = Index(tiny_model("granite_bf16")), tmp_path / "trace"
    experts = np.tile(np.arange(2, dtype=np.uint16), (9, len(index.experts), 1))
    routing.save(routing.Trace(experts, 4, 1e9), path)
    whole = path.read_bytes()
    assert np.array_equal(routing.load(path, index).experts, experts)
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(PyriteError, match="not a routing trace"):
            routing.load(path, index)
    routing.save(routing.Trace(experts + 999, 4, 1e9), path)
    with pytest.raises(PyriteError, match="another shape"):
        routing.load(path, index)


def test_any_picture_that_matplotlib_writes_is_accepted(tiny_model, tmp_path):
    model, trace, plot = tiny_model("granite_bf16"), tmp_path / "trace", tmp_path / "plot.JPG"
    layers = len(Index(model).experts)
    routing.save(routing.Trace(np.tile(np.uint16([0, 1]), (6, layers, 1)), 4, 1e9), trace)
    options = ["simulate", model, "--trace", trace, "--plot", plot, "--disk=1GB", "--memory=1GB"]
    assert CliRunner().invoke(main, map(str, options)).exit_code == 0
    assert plot.read_bytes().startswith(b"\xff\xd8")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--memory=1MB", "1MB"),
        ("--save=missing/trace", "Make that folder"),
        ("--plot=missing/plot.png", "Make that folder"),
        ("--prefill=900000", "a smaller --prefill"),
        ("--plot=plot.txt", ".png"),
    ],
)
def test_a_wrong_option_is_refused_before_the_recording(tiny_model, monkeypatch, option, cause):
    monkeypatch.setattr(routing, "record", lambda *_: pytest.fail("it recorded"))
    result = CliRunner().invoke(main, ["simulate", str(tiny_model("granite_bf16")), option])
    assert result.exit_code == 1 and cause in result.stderr
