import numpy as np
import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Sampling
from pyrite.worker.text.sampler import Defaults, Sampler

NEUTRAL = Defaults(1.0, 1.0, 0)


def draws(logits, count=1, prompt=(), **options):
    logits = np.array(logits, np.float32)
    sampler = Sampler(Sampling(**{"seed": 0} | options), NEUTRAL, list(prompt), len(logits))
    return [sampler.choose(logits) for _ in range(count)]


def expected(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The textbook way: sort everything."""
    order = np.argsort(-logits)[: top_k or None]
    shares = np.exp(logits[order] / temperature)
    shares /= shares.sum()
    keep = (shares.cumsum() - shares < top_p) & (shares >= min_p * shares[0])
    result = np.zeros(len(logits))
    result[order[keep]] = shares[keep] / shares[keep].sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 2.0, "top_k": 5},
        {"top_k": 8, "top_p": 0.7},
        {"min_p": 0.2},
    ],
)
def test_draws_follow_the_filtered_distribution(options):
    logits = np.full(2000, -12.0)
    logits[::50] = np.random.default_rng(1).normal(size=40) * 1.5
    shares = np.bincount(draws(logits, 4000, **options), minlength=2000) / 4000
    wanted = expected(logits, **options)
    assert not shares[wanted == 0].any()
    assert shares[wanted > 0.005].all()
    assert np.abs(shares - wanted).max() < 0.03


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_extreme_settings_are_greedy(options):
    assert draws([0, 0.2, 0.1], 20, **options) == [1] * 20


@pytest.mark.parametrize("seed", [0, -1, 2**63, 10**30])
def test_a_seed_repeats_its_draws(seed):
    flat = np.zeros(100)
    assert draws(flat, 20, seed=seed) == draws(flat, 20, seed=seed) != draws(flat, 20, seed=5)


def test_penalties_and_bias():
    assert draws([1, 0.9, 0], 3, temperature=0, presence_penalty=0.5) == [0, 1, 0]
    assert draws([1, 0.3, 0], 4, temperature=0, frequency_penalty=0.4) == [0, 0, 1, 0]
    assert draws([-1, -1.5], prompt=[0], temperature=0, repetition_penalty=2) == [1]
    assert draws([2, 1.5], prompt=[0], temperature=0, repetition_penalty=2) == [1]
    assert draws([2, 1.5, 1.2], 4, temperature=0, repetition_penalty=2) == [0, 1, 2, 0]
    assert draws([5, 0], 20, logit_bias=[(0, -np.inf)]) == [1] * 20


@pytest.mark.parametrize("bias", [(2, 1.0), (-1, 1.0), (0, np.nan), (0, np.inf)])
def test_a_bad_bias_is_refused(bias):
    with pytest.raises(PyriteError, match="logit_bias"):
        draws([0, 0], logit_bias=[bias])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[9, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_damaged_logits_are_an_error(logits, temperature):
    with pytest.raises(PyriteError, match="logits"):
        draws(logits, temperature=temperature)


def test_nan_is_an_error_under_a_grammar_too():
    sampler = Sampler(Sampling(), NEUTRAL, [], 2)
    with pytest.raises(PyriteError, match="logits"):
        sampler.choose(np.array([0, np.nan], np.float32), np.array([True, False]))


def test_the_makers_repetition_penalty_applies_unless_the_request_has_its_own():
    defaults = Defaults.read({"repetition_penalty": 2, "min_p": 0.1})
    assert defaults == Defaults(0.7, 0.95, 0, 0.1, 2)
    for asked, token in [(None, 1), (1, 0)]:
        sampler = Sampler(Sampling(temperature=0, repetition_penalty=asked), defaults, [0], 2)
        assert sampler.choose(np.array([2, 1.5], np.float32)) == token


def test_the_makers_settings_replace_all_of_ours():
    assert Defaults.read({"eos_token_id": 0}) == Defaults(0.7, 0.95, 0)
    assert Defaults.read({"temperature": 0.3, "top_k": None}) == Defaults(0.3, 1.0, 0)
