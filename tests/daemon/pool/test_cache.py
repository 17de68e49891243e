import random

import pytest

from pyrite.daemon.pool.cache import Cache
from pyrite.daemon.pool.eviction import NextUse

LAYERS, EXPERTS, TOP_K = 4, 6, 2


def new_cache(slots, layers=LAYERS, experts=EXPERTS, ring=3):
    positions = [2 * layer + 1 for layer in range(layers) for _ in range(experts)]
    cache = Cache(len(positions), NextUse(positions, TOP_K), ring)
    cache.add_slots(range(slots))
    return cache


def use(cache, blocks, *observed):
    """One request, served to its end by a disk that never fails."""
    cache.policy.observe(blocks, *observed)
    cache.release(b"w", cache.need(b"w", blocks))
    while (block := cache.next_demand()) is not None:
        cache.loaded(block)
        cache.release(b"w", [block])


class Simulation:
    """Workers, a disk and a pool that changes size, with their own record of each slot's bytes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.cache = new_cache(self.random.randint(1, 12))
        self.next_slot = len(self.cache.slots)
        self.bytes = dict.fromkeys(self.cache.slots)  # the block that each slot holds whole
        self.reading = {}  # block: slot
        self.held = {owner: {} for owner in (b"a", b"b", b"c")}  # block: slot
        self.waiting = {owner: set() for owner in self.held}
        self.ended = 0

    def owner(self):
        return self.random.choice(list(self.held))

    def some_blocks(self, most):
        first = self.random.randrange(LAYERS) * EXPERTS
        return self.random.sample(range(first, first + EXPERTS), self.random.randint(1, most))

    def take(self, owner, block):
        self.waiting[owner].remove(block)
        self.held[owner][block] = slot = self.cache.slot_of[block]
        assert self.bytes[slot] == block
        self.ended += not self.waiting[owner]

    def ask(self):
        if not self.waiting[owner := self.owner()]:
            self.release(owner)
            self.waiting[owner] = set(blocks := self.some_blocks(EXPERTS))
            self.cache.policy.observe(blocks)
            for block in self.cache.need(owner, blocks, self.some_blocks(3)):
                self.take(owner, block)

    def release(self, owner=None):
        held = self.held[owner := owner or self.owner()]
        assert all(self.bytes[slot] == block for block, slot in held.items())
        self.cache.release(owner, list(held))
        held.clear()

    def start_read(self):
        block = self.cache.next_demand()
        if block is None and self.random.random() < 0.7:
            block = self.cache.next_guess()
        elif block is None and self.cache.warm(cold := self.some_blocks(1)[0]):
            block = cold
        if block is not None:
            slot = self.cache.slot_of[block]
            assert self.is_unused(slot)
            self.reading[block], self.bytes[slot] = slot, None

    def is_unused(self, slot):
        return all(slot not in each.values() for each in (self.reading, *self.held.values()))

    def end_read(self, luck=None):
        if not self.reading:
            return
        block = self.random.choice(list(self.reading))
        slot, luck = self.reading.pop(block), luck or self.random.random()
        if luck < 0.03:
            for owner in self.cache.failed(block):
                self.die(owner)
        elif luck < 0.1:
            self.cache.cancelled(block)
        else:
            self.bytes[slot] = block
            for owner in self.cache.loaded(block):
                self.take(owner, block)

    def die(self, owner=None):
        self.cache.forget(owner := owner or self.owner())
        self.held[owner], self.waiting[owner] = {}, set()

    def resize(self):
        slot = self.random.choice(list(self.bytes))
        if self.random.random() < 0.4 and len(self.bytes) < 30:
            self.cache.add_slots([self.next_slot])
            self.bytes[self.next_slot] = None
            self.next_slot += 1
        elif len(self.bytes) > 1 and self.cache.worth([slot]) is not None:
            assert self.is_unused(slot)
            self.cache.retire([slot])
            del self.bytes[slot]

    def drain(self):
        """With no new work and no failures, every open request must end."""
        for _ in range(100):
            for owner in self.held:
                self.release(owner)
            if not any(self.waiting.values()):
                return
            self.start_read()
            self.end_read(luck=1)
        raise AssertionError(f"requests do not end: {self.waiting}")


@pytest.mark.parametrize("seed", range(10))
def test_a_hundred_thousand_random_events_keep_the_contract(seed):
    world = Simulation(seed)
    events = [world.ask, world.release, world.start_read, world.end_read, world.resize, world.die]
    for step, event in enumerate(world.random.choices(events, [20, 20, 30, 27, 2, 1], k=100_000)):
        event()
        if step % 50 == 0:
            world.cache.check()
            assert set(world.cache.slots) == set(world.bytes)
        if step % 1000 == 999:
            world.drain()
            assert world.cache.pinned == 0
    assert world.ended > 1000


def test_a_cycle_larger_than_the_pool_still_hits():
    cache = new_cache(slots=10, layers=10)
    for _ in range(50):
        for layer in range(10):
            use(cache, [layer * EXPERTS, layer * EXPERTS + 1])
    assert cache.hits / (cache.hits + cache.misses) > 0.4  # LRU gets none


def test_a_scan_leaves_the_hot_experts_resident():
    cache = new_cache(slots=12, experts=16)
    hot = [[layer * 16, layer * 16 + 1] for layer in range(LAYERS)]
    for blocks in hot * 50:
        use(cache, blocks)
    for first, _ in hot:
        routes = [[first + e, first + e + 1] for e in [*range(2, 16, 2), *[0] * 28] * 4]
        use(cache, list(range(first, first + 16)), routes)
    assert all(cache.is_resident(block) for blocks in hot for block in blocks)


def test_guesses_that_another_worker_used_do_not_block_demand():
    cache = new_cache(slots=3, ring=2)
    use(cache, [0])
    cache.need(b"a", [], guesses=[6, 7])
    for _ in range(2):
        cache.loaded(cache.next_guess())
    use(cache, [6, 7])
    cache.need(b"a", [1], guesses=[6, 7])
    assert cache.next_demand() == 1


def test_guesses_wait_for_demand_and_are_counted_when_wrong():
    cache = new_cache(slots=4)
    cache.need(b"w", [0], guesses=[6, 7])
    assert cache.next_guess() is None
    assert (cache.next_demand(), cache.next_guess(), cache.next_guess()) == (0, 6, 7)
    assert [cache.loaded(block) for block in (0, 6, 7)] == [[b"w"], [], []]
    assert cache.need(b"w", [6]) == [6]
    assert (cache.hits, cache.misses, cache.wrong_guesses) == (0, 2, [7])
