"""The real model against transformers in float32.

transformers itself, run in BF16 as the model is published, is off from that reference by the
recorded `bf16_max_error` and `bf16_mean_error`. Pyrite must be no further off.
"""

import numpy as np
import pytest

from pyrite.shared.events import Delta
from pyrite.shared.requests import Chat, Generate, Sampling, Turn
from support import tiny
from support.running import answer, on_cpu, service, tight

REFERENCE = tiny.real_granite()


def ask(running):
    chat = Chat([Turn(**message) for message in REFERENCE.messages])
    steps, sampling = len(REFERENCE.continuation), Sampling(temperature=0)
    return running.ask(Generate(chat, steps, sampling=sampling, logprobs=20, reuse=False))


def logprobs(events):
    entries = [entry for event in events if isinstance(event, Delta) for entry in event.logprobs]
    return [{each.token: each.logprob for each in entry.top} for entry in entries]


@pytest.fixture(scope="module")
def in_ram(granite_service):
    return ask(granite_service)


def test_greedy_text_and_logprobs_agree_with_transformers(in_ram):
    assert in_ram[0].prompt_tokens == len(REFERENCE.prompt)
    assert answer(in_ram) == REFERENCE.continuation
    assert "".join(event.text for event in in_ram if isinstance(event, Delta)) == REFERENCE.text
    steps = zip(logprobs(in_ram), REFERENCE.top_tokens, REFERENCE.top_logprobs, strict=True)
    errors = [
        abs(ours[token] - expected)
        for ours, tokens, values in steps
        for token, expected in zip(tokens, values, strict=True)
        if token in ours
    ]
    assert len(errors) > 0.95 * np.size(REFERENCE.top_tokens)
    assert max(errors) <= REFERENCE.bf16_max_error
    assert np.mean(errors) <= REFERENCE.bf16_mean_error


@pytest.mark.skipif(not on_cpu(), reason="Metal may round a matrix's pieces differently")
def test_the_minimum_budget_gives_bit_identical_logprobs(granite, in_ram):
    with service(granite, tight(granite)) as running:
        assert logprobs(ask(running)) == logprobs(in_ram)
        status = running.status()
    assert status.budget.trunk < 20_000_000 and status.pool.misses > status.pool.hits
    assert 0 < status.pool.wasted_bytes < status.pool.guess_bytes / 2
