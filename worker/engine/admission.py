"""Which requests may run: those that have a seat and memory.

A request that fits passes one that waits. But one that has waited long is owed the memory of all
that came after it, and takes it once its elders leave room. So none stalls, and none starves.
"""

import time
from operator import attrgetter

from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size
from pyrite.worker.engine.ledger import Batch, Ledger
from pyrite.worker.engine.runtime import Runtime
from pyrite.worker.engine.sequence import Sequence
from pyrite.worker.failure import failure
from pyrite.worker.kv.prefix_cache import PrefixCache

MAX_ACTIVE = 16
BRIEF_SEATS, BRIEF_TOKENS = 4, 256  # further seats, for answers of at most so many tokens
FEW_LASTING = 2  # so many longer answers may use the memory that is left to small requests
PATIENCE_SECONDS = 30
# A chunk whose client has gone is put aside, since a client that times out sends its prompt again.
MAX_PARKED, PARKED_SECONDS, LEAST_PARKED_TOKENS = 2, 60, 64

_arrival = attrgetter("arrived")


def _lasting(sequences: list[Sequence]) -> list[Sequence]:
    return [each for each in sequences if each.max_tokens > BRIEF_TOKENS]


class Admission:
    def __init__(self, runtime: Runtime, ledger: Ledger, prefixes: PrefixCache) -> None:
        self._runtime, self._ledger, self._prefixes = runtime, ledger, prefixes
        self._queued, self._active = ledger.queued, ledger.active
        self._considered: object = None

    @property
    def parked(self) -> list[Sequence]:
        return [sequence for sequence in self._active if sequence.abandoned]

    def update(self) -> None:
        for sequence in self.parked:
            self._bequeath(sequence)
        # A long queue takes milliseconds to go through, which is too much for every token.
        if self._queued and self._state() != self._considered:
            for sequence in sorted(self._queued, key=_arrival):
                if sequence in self._queued:  # or else it was refused for an older one's sake
                    self._consider(sequence)
            self._considered = self._state()
        self.make_room()

    def cancel(self, sequence: Sequence) -> None:
        batch = self._batch_of(sequence)
        reusable = sequence.request.reuse and not sequence.scores_prompt
        if not (batch and reusable and len(batch.feeds[sequence].tokens) >= LEAST_PARKED_TOKENS):
            return self.remove(sequence)
        sequence.abandon()
        if len(self.parked) > MAX_PARKED:
            self.remove(min(self.parked, key=self._work))

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, wherever it is, and keep what was computed for it."""
        sequence.close()
        if sequence in self._active:
            self._preempt(sequence)
        self._queued.remove(sequence)

    def interrupt(self, sequence: Sequence) -> None:
        """Take a sequence out of its pass, and undo that pass's work."""
        if batch := self._batch_of(sequence):
            batch.run.drop(batch.run.lanes[list(batch.feeds).index(sequence)])
            del batch.feeds[sequence]
            if not batch.feeds:
                self._ledger.batches.remove(batch)
        if sequence.cache:
            sequence.cache.rewind(len(sequence.cache.tokens))

    def drop_parked(self) -> bool:
        """Free the memory of one parked chunk. False if there is none."""
        if parked := self.parked:
            self.remove(min(parked, key=self._work))
        return bool(parked)

    def reclaim(self, nbytes: int, arrived: float) -> None:
        """Make room for a request that has waited long to be read, if its elders leave as much."""
        ledger = self._ledger
        elders = [each for each in self._active if each.arrived <= arrived]
        passes = sum(b.scratch for b in ledger.batches if not b.feeds.keys().isdisjoint(elders))
        owed = time.monotonic() - arrived > PATIENCE_SECONDS
        if owed and ledger.peak(elders) + passes + nbytes <= ledger.limit:
            while ledger.room < nbytes and any(each not in elders for each in self._active):
                if not self.drop_parked():
                    self._preempt(max(self._active, key=_arrival))

    def expire(self) -> None:
        for sequence in self.parked:
            if time.monotonic() - sequence.abandoned > PARKED_SECONDS:
                self.remove(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        """Take what others have computed of this prompt, also since it arrived."""
        assert sequence.cache
        live = [each.cache for each in self._active if each.cache and each is not sequence]
        self._prefixes.fill(sequence.cache, sequence.reusable, live)

    def make_room(self) -> None:
        """Where growing caches no longer fit, the youngest wait to be prefilled again."""
        ledger = self._ledger
        if ledger.room >= ledger.reserve:
            return
        # Long answers that have grown into the reserve would keep every new request unread.
        while len(lasting := _lasting(self._active)) > FEW_LASTING:
            if ledger.peak(lasting) - ledger.intake_bytes <= ledger.limit - ledger.reserve:
                break
            if not self.drop_parked():
                self._preempt(max(lasting, key=_arrival))
        while ledger.room < 0 and self.drop_parked():
            pass
        while ledger.room < 0 and len(self._active) > 1:
            self._preempt(max(self._active, key=_arrival))
        while self._active and not ledger.intake_bytes and ledger.peak(self._active) > ledger.limit:
            self._refuse_for(self._active[0])
        if ledger.room < 0 and self._active and not ledger.intake_bytes:
            self.interrupt(self._active[0])  # its next chunk will be shorter

    def _state(self) -> object:
        """Changes with whatever could let a request in, and also each second."""
        ledger = self._ledger
        sequences = [*map(_arrival, self._queued)], len(self._active), len(self.parked)
        passes = sum(batch.scratch for batch in ledger.batches)
        return sequences, passes, ledger.intake_bytes, int(time.monotonic())

    def _consider(self, sequence: Sequence) -> None:
        ledger = self._ledger
        while not self._fits(sequence, self._active):
            staying = [each for each in self._active if not each.abandoned]
            if time.monotonic() - sequence.arrived > PATIENCE_SECONDS:
                staying = [each for each in staying if each.arrived < sequence.arrived]
            if not self._active and not ledger.intake_bytes:
                if self._refuse_for(sequence) is sequence:
                    return
                continue
            if len(staying) == len(self._active) or not self._fits(sequence, staying):
                return
            if not self.drop_parked():
                self._preempt(max(self._active, key=_arrival))
        # A pass that has borrowed from its own cache's future may leave less than that for now.
        while ledger.held_with(sequence) > ledger.limit:
            if not self.drop_parked():
                return
        self._queued.remove(sequence)
        sequence.cache = self._prefixes.take(sequence.reusable) or self._runtime.new_cache()
        self._active.append(sequence)
        ledger.lease()
        self.catch_up(sequence)

    def _fits(self, sequence: Sequence, others: list[Sequence]) -> bool:
        ledger = self._ledger
        lasting = _lasting([*others, sequence])
        if len(lasting) > MAX_ACTIVE or len(others) >= MAX_ACTIVE + BRIEF_SEATS:
            return False
        large = sum(ledger.alone(each) > ledger.headroom for each in others)
        crowds = large and ledger.alone(sequence) > ledger.headroom
        # Many long answers of middling size would fill the memory just as large ones do.
        crowds = crowds or (sequence in lasting and len(lasting) > FEW_LASTING)
        return ledger.peak([*others, sequence]) <= ledger.limit - (ledger.headroom if crowds else 0)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.pause()
        self.interrupt(sequence)
        self._active.remove(sequence)
        self._queued.append(sequence)
        cache, sequence.cache = sequence.cache, None
        if cache and sequence.request.reuse:
            self._prefixes.keep(cache, sequence.request.save, sequence.request.chat)

    def _refuse_for(self, sequence: Sequence) -> Sequence:
        """Refuse a sequence that cannot run even alone, or else the heaviest that waits beside it.

        The plan has room for a whole context, but not always for large schemas as well.
        """
        if self._ledger.could_run(sequence):
            others = [each for each in self._queued if each is not sequence]
            sequence = max(others, key=attrgetter("idle_bytes"))
            error = PyriteError("The requests that wait take too much memory. Try again.", "busy")
        else:
            needed = format_size(self._ledger.alone(sequence))
            advice = "Simplify its schema, or raise --memory."
            error = PyriteError(f"The request needs {needed} of memory. {advice}")
        sequence.emit(failure(error))
        self.remove(sequence)
        return sequence

    def _bequeath(self, parked: Sequence) -> None:
        """Hand a parked chunk, and its cache, to a request that begins with the same tokens."""
        batch = self._batch_of(parked)
        assert batch and parked.cache
        stop = parked.done + len(batch.feeds[parked].tokens)
        for heir in (*self._active, *self._queued):
            free = heir.done < stop and heir.reusable and not (heir.blocked or self._batch_of(heir))
            if free and heir.tokens[:stop] == parked.tokens[:stop]:
                (self._active if heir.cache else self._queued).remove(heir)
                self._active[self._active.index(parked)] = heir
                heir.cache = parked.cache
                batch.feeds = {heir if e is parked else e: f for e, f in batch.feeds.items()}
                return

    def _batch_of(self, sequence: Sequence) -> Batch | None:
        return next((batch for batch in self._ledger.batches if sequence in batch.feeds), None)

    def _work(self, sequence: Sequence) -> int:
        batch = self._batch_of(sequence)
        return batch.layers * len(batch.feeds[sequence].tokens) if batch else 0
