import numpy as np
import pytest
from llvmlite import ir

from pyrite.worker.backends.cpu import kernels
from pyrite.worker.backends.cpu.jit import threads
from pyrite.worker.backends.cpu.jit.memory import Array
from pyrite.worker.backends.cpu.jit.target import thread_count
from pyrite.worker.backends.cpu.jit.values import I64, Value, call
from support.running import wait_for
from support.weight_formats import BF16, CASES, COLS, ROWS, normal

pytestmark = pytest.mark.skipif(thread_count() < 2, reason="there is only one core to share")


@pytest.fixture(autouse=True)
def all_cores_afterwards():
    yield
    threads.share_cores(0, 1)


@threads.threaded
def sign(signatures: Array):
    for task in threads.parallel(signatures.shape[0]):
        signatures.at(kind=I64)[task] = Value(call("pthread_self", ir.IntType(64)), I64)


def threads_at_work():
    sign()(signatures := np.zeros(100_000, np.int64))
    assert signatures.all()
    return len(np.unique(signatures))


def test_shares_add_up_to_the_cores_and_none_is_empty():
    for among in range(1, thread_count() + 3):
        shares = [threads.share_cores(place, among) for place in range(among)]
        assert sum(shares) == max(thread_count(), among) and min(shares) >= 1


def test_threads_that_were_given_up_do_no_work_until_they_are_taken_back():
    for _ in range(3):
        wait_for(lambda: threads_at_work() > 1)
        threads.share_cores(0, thread_count())
        assert {threads_at_work() for _ in range(50)} == {1}
        threads.share_cores(0, 1)


def test_results_do_not_depend_on_the_share():
    weights = [kernels.bind(CASES[name](ROWS, COLS)[0]) for name in ("dense", "affine-4")]
    x, queries, cache = normal(70, COLS), normal(8, 70, 64), normal(2, 1500, 64).astype(BF16)

    def results(among):
        threads.share_cores(0, among)
        found = [kernels.matmul(x, weights, [1, 69], bulk) for bulk in (False, True)]
        found += [kernels.attention(queries[:, :n], cache, cache, 0.1) for n in (1, 70)]
        return b"".join(each.tobytes() for each in found)

    assert results(1) == results(2) == results(thread_count())
