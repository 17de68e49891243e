"""Busy workers divide the cores among them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyrite.worker.backends.cpu.jit.target import thread_count
from support.running import answer, greedy, service, wait_for


@pytest.mark.skipif(thread_count() < 2, reason="there is only one core to share")
@pytest.mark.cpu_only
def test_a_worker_has_all_the_cores_only_while_no_other_is_busy(tiny_model):
    with service(tiny_model("granite_bf16"), "--workers=2", "--backend=cpu") as running:

        def ask(prompt):
            """The answer, and the threads of the worker that gave it."""
            before = {worker.pid: worker.decode_tokens for worker in running.status().workers}
            tokens = answer(running.ask(greedy(prompt)))
            [worker] = [w for w in running.status().workers if w.decode_tokens > before[w.pid]]
            return tokens, worker

        alone, first = ask(range(10, 40))
        assert first.threads == thread_count()

        # A worker that is paused stays busy for as long as the test needs it to.
        os.kill(first.pid, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            try:
                held = pool.submit(running.ask, greedy(range(10, 40)))
                wait_for(lambda: [r.worker for r in running.status().requests] == [first.pid])
                shared, second = ask(range(50, 80))
            finally:
                os.kill(first.pid, signal.SIGCONT)
            assert answer(held.result()) == alone
        assert second.pid != first.pid
        assert second.threads in (thread_count() // 2, (thread_count() + 1) // 2)

        again, last = ask(range(50, 80))
        assert (again, last.threads) == (shared, thread_count())
