import re

import numpy as np
import pytest

from pyrite.daemon.planner import LEAST_SLOTS, Planner
from pyrite.daemon.system import next_yield
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import LEAST_CHUNK
from pyrite.shared.sizes import parse_size


@pytest.mark.parametrize(
    "backend, zero_copy, workers", [("cpu", True, 1), ("cpu", True, 3), ("mlx", False, 2)]
)
def test_every_budget_is_kept_and_holds_its_context(granite, backend, zero_copy, workers):
    planner = Planner(Index(granite), backend, zero_copy, workers)
    trunks = []
    for memory in np.geomspace(planner.minimum(), 6e9, 40).round().astype(int).tolist():
        plan = planner.plan(memory)
        assert plan.runtime + plan.trunk + plan.pool <= memory
        cost = plan.footprint
        least = cost.kv(plan.context) + cost.scratch(LEAST_CHUNK, plan.context)
        assert least + plan.reserve <= plan.lease_limit
        leases = workers * plan.lease_limit + plan.gateway_limit
        assert plan.pool - leases >= LEAST_SLOTS * plan.slot_bytes
        trunks.append(plan.trunk)
    assert trunks[0] < trunks[-1] / 10 and trunks[-1] == planner.trunk_bytes


def test_the_minimum_that_is_named_works(granite):
    planner = Planner(Index(granite), "cpu")
    with pytest.raises(PyriteError, match="below this model's minimum") as caught:
        planner.plan(100_000_000)
    assert planner.plan(parse_size(re.search(r"--memory (\S+)", str(caught.value))[1])).streamed


def test_a_second_worker_adds_no_weights(granite):
    one, two = (Planner(Index(granite), "cpu", workers=n).plan(2_000_000_000) for n in (1, 2))
    assert one.trunk == two.trunk


def test_impossible_wishes_are_refused(granite):
    planner = Planner(Index(granite), "cpu")
    with pytest.raises(PyriteError, match="at most 131,072 tokens"):
        planner.plan(None, 200_000)
    with pytest.raises(PyriteError, match="with a context of 100,000"):
        planner.plan(1_500_000_000, 100_000)
    with pytest.raises(PyriteError, match="more than this machine's"):
        planner.plan(10**15)


def test_memory_is_given_back_under_pressure_and_taken_again():
    assert next_yield(0, 800, spare=5000, level=1) == 0
    assert next_yield(0, 800, spare=-300, level=1) == 300
    assert next_yield(300, 800, spare=50, level=1) == 300
    assert next_yield(300, 800, spare=5000, level=1) == 200
    assert next_yield(0, 800, spare=5000, level=2) == 400
    assert next_yield(0, 800, spare=5000, level=4) == 800
