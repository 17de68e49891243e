import numpy as np
import pytest

from pyrite.daemon.pool.eviction import NextUse
from pyrite.tools.simulate.replay import Step, replay

LAYERS, EXPERTS, TOP_K = 8, 16, 4
POSITIONS = [2 * layer + 1 for layer in range(LAYERS) for _ in range(EXPERTS)]


def random_routes(tokens):
    scores = np.random.default_rng(0).random((tokens, LAYERS, EXPERTS))
    return scores.argsort()[..., :TOP_K] + EXPERTS * np.arange(LAYERS)[:, None]


def hit_rate(routes, prefill, slots=32):
    steps = [Step(np.unique(r).tolist(), r.tolist()) for r in routes[:prefill].swapaxes(0, 1)]
    steps += [Step(route) for route in routes[prefill:].reshape(-1, TOP_K).tolist()]
    reads = replay(steps, NextUse(POSITIONS, TOP_K), len(POSITIONS), slots)[LAYERS:]
    return 1 - np.mean([len(read) for read in reads]) / TOP_K


def test_random_routing_hits_as_often_as_the_pool_is_large():
    assert hit_rate(random_routes(300), 100) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("prefill", [100, 700])
def test_routing_that_repeats_the_prompt_is_foreseen(prefill):
    # Frequencies say next to nothing here, and alone would give the same 0.25.
    prompt = random_routes(prefill)
    assert hit_rate(np.concatenate([prompt, prompt[-100:]]), prefill) > 0.4


def test_any_mixture_of_requests_gives_usable_distances():
    rng, positions = np.random.default_rng(1), [*POSITIONS, 0, 4, 4, 2 * LAYERS]
    policy, routes = NextUse(positions, TOP_K), random_routes(600)
    for _ in range(500):
        chosen = routes[: rng.choice([1, 1, 2, 600]), rng.integers(LAYERS)]
        blocks = np.unique(chosen).tolist()
        match rng.integers(5):
            case 0:
                policy.observe([rng.integers(len(POSITIONS), len(positions))])
            case 1:
                policy.observe(blocks, chosen.tolist())
            case 2:
                policy.observe_token(blocks)
            case _:
                policy.observe(blocks)
        distances = policy.distance(np.arange(len(positions)))
        assert np.isfinite(distances).all() and (distances > 0).all()
        assert ((policy.usage >= 0) & (policy.usage <= 1 + 1e-9)).all()
