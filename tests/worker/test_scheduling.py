"""Several clients at once, through the real service."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from pyrite.client.connection import stream
from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, Progress
from pyrite.shared.requests import Generate, Raw
from support import tiny
from support.running import answer, greedy, on_cpu, service, tight, wait_for


def prompt(seed, length):
    return np.random.default_rng(seed).integers(10, 250, length).tolist()


@pytest.fixture(scope="module")
def cramped(tiny_model):
    """There is memory for one whole context, of 2,048 tokens."""
    with service(tiny_model("granite"), tight(tiny_model("granite"))) as running:
        yield running


def deltas_of(events):
    return [event for event in events if isinstance(event, Delta)]


def at_once(running, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(running.ask, requests))


def test_concurrent_answers_equal_lone_ones_even_when_memory_runs_short(tmp_path):
    # Its KV cache is large beside the memory that is kept for reading requests.
    wide = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8}
    folder = tiny.build("granite", tmp_path, **wide)
    requests = [
        greedy(prompt(n, size), 24, reuse=False) for n, size in enumerate([5, 40, 1500] * 4)
    ]
    with service(folder, tight(folder)) as running:
        alone = [answer(running.ask(request)) for request in requests]
        assert [answer(events) for events in at_once(running, requests)] == alone
        wait_for(lambda: running.status().budget.leased == 0)


def test_a_short_request_passes_a_long_prefill(tiny_service):
    long = stream(greedy(prompt(1, 30_000), reuse=False), tiny_service.home)
    next(event for event in long if isinstance(event, Progress))
    tiny_service.ask(greedy(prompt(2, 10), 2))
    (other,) = tiny_service.status().requests
    assert other.prefilled < 30_000
    long.close()


def test_a_cancelled_prefill_keeps_its_finished_chunks(tiny_service):
    tokens = prompt(3, 20_000)
    events = stream(greedy(tokens), tiny_service.home)
    next(event for event in events if isinstance(event, Progress) and event.done > 1100)
    events.close()
    wait_for(lambda: not tiny_service.status().requests)
    again = tiny_service.ask(greedy(tokens[:1100]))
    assert again[-1].cached_tokens >= 1000
    assert answer(again) == answer(tiny_service.ask(greedy(tokens[:1100], reuse=False)))


def test_a_repeated_prompt_gives_the_same_answer_and_on_the_cpu_the_same_bits(tiny_service):
    cold, warm = (tiny_service.ask(greedy(prompt(10, 150))) for _ in range(2))
    assert (cold[-1].cached_tokens, warm[-1].cached_tokens) == (0, 149)
    assert answer(cold) == answer(warm)
    if on_cpu():
        assert deltas_of(cold) == deltas_of(warm)


def test_a_prefix_that_concurrent_requests_share_is_computed_once(tiny_service):
    requests = [greedy([*prompt(9, 3000), last]) for last in (10, 11, 12)]
    results = at_once(tiny_service, requests)
    assert sorted(events[-1].cached_tokens for events in results)[1] >= 2048
    assert sum(events[-1].cached_tokens for events in results) >= 2 * 2048
    for request, events in zip(requests, results, strict=True):
        cold = greedy(request.prompt.prompt, reuse=False)
        assert answer(events) == answer(tiny_service.ask(cold))


@pytest.mark.cpu_only
def test_spare_memory_makes_chunks_longer_and_changes_no_bit(tiny_model):
    folder, results = tiny_model("deepseek_v2"), []
    planner = Planner(Index(folder), "cpu")
    for memory in planner.maximum(32768), planner.maximum(32768) - 1:
        with service(folder, f"--memory={memory}", "--context=32768", "--backend=cpu") as running:
            events = running.ask(greedy(prompt(11, 2100), 1))
            pool = running.status().pool
            results.append((pool.hits + pool.misses, deltas_of(events)))
            # Prompts that would fit one long pass still compute what they share only once.
            both = at_once(running, [greedy([*prompt(12, 900), last], 1) for last in (10, 11)])
            assert sum(events[-1].cached_tokens for events in both) == 900
    (in_three_chunks, expected), (in_one, deltas) = results
    assert in_three_chunks > 2 * in_one
    assert deltas == expected


def test_the_context_is_a_limit_and_never_a_silent_cut(cramped):
    with pytest.raises(PyriteError, match="too long") as caught:
        cramped.ask(greedy(prompt(4, 2048)))
    assert caught.value.code == "context_length"
    done = cramped.ask(greedy(prompt(4, 2040), 100))[-1]
    assert (done.finish_reason, done.completion_tokens) == ("length", 8)


def test_no_tokens_only_warms_the_cache(cramped):
    events = cramped.ask(greedy(tokens := prompt(5, 50), 0))
    assert not answer(events) and events[-1].completion_tokens == 0
    assert cramped.ask(greedy([*tokens, 9]))[-1].cached_tokens == 50


def test_an_echoed_prompt_has_the_logprobs_of_transformers(cramped):
    reference = tiny.reference("granite")
    events = cramped.ask(Generate(Raw(reference.tokens), 0, logprobs=0, echo=True))
    entries = [entry for event in events if isinstance(event, Delta) for entry in event.logprobs]
    logprobs = reference.logits - np.logaddexp.reduce(reference.logits, axis=1, keepdims=True)
    expected = [logprobs[i, token] for i, token in enumerate(reference.tokens[1:])]
    assert [entry.chosen.logprob for entry in entries[1:]] == pytest.approx(expected, abs=1e-3)


def test_two_workers_share_one_pool_and_each_keeps_its_conversations(tiny_model):
    folder = tiny_model("granite")
    options = tight(folder, workers=2), "--workers=2"
    with service(folder, *options, env={"PYRITE_PREFIX_CACHE": "0"}) as running:
        requests = [greedy(prompt(n, 400), 60) for n in (6, 7)]
        first = at_once(running, requests)
        assert all(worker.decode_tokens for worker in running.status().workers)
        for request, events in zip(requests, first, strict=True):
            again = running.ask(request)
            assert again[-1].cached_tokens == 399 and answer(again) == answer(events)
        processes = [psutil.Process(worker.pid) for worker in running.status().workers]
    assert not any(process.is_running() for process in processes)


def test_the_other_back_end_serves_the_same_answer(cramped, tiny_model):
    request, other = greedy(prompt(8, 30)), "mlx" if on_cpu() else "cpu"
    with service(tiny_model("granite"), f"--backend={other}") as running:
        assert running.status().backend == other != cramped.status().backend
        assert answer(running.ask(request)) == answer(cramped.ask(request))
