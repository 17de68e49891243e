"""A `Constraint` that lives in a sandbox. Each of its calls suspends the sequence that makes it."""

import time

import numpy as np
from numpy.typing import NDArray

from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol import wire
from pyrite.shared.sizes import MiB, format_size
from pyrite.worker.sandbox.preparer import Follow, Mask, Validate, ask
from pyrite.worker.sandbox.process import ForkServer, Overrun, Sandbox, suspend

FIRST_BYTES = 16 * MiB
MOST_BYTES = 256 * MiB
SECONDS = 10  # the time that one call may take


class GrammarServer:
    """The grammar engine indexes the whole vocabulary, so it is loaded only while it is used."""

    def __init__(self, root: ForkServer) -> None:
        self._root = root
        self.branch: ForkServer | None = None
        self.used = 0.0

    def fork(self, nbytes: int, seconds: float) -> Sandbox:
        self.branch, self.used = self.branch or self._root.branch(), time.monotonic()
        return self.branch.fork(nbytes, seconds)

    def close(self) -> None:
        if self.branch:
            self.branch.close()
            self.branch = None


class RemoteConstraint:
    def __init__(self, server: GrammarServer, grammar: bytes, size: int) -> None:
        self._server, self._grammar, self._size = server, grammar, size
        self._tokens: list[int] = []
        self._mask = Mask(b"")
        self.nbytes = FIRST_BYTES  # that must be leased before the sandbox starts
        self.sandbox: Sandbox | None = None

    @property
    def complete(self) -> bool:
        return self._mask.complete

    def allowed(self) -> NDArray[np.bool_]:
        if not self._mask.allowed:
            self.advance([])
        bits = np.frombuffer(self._mask.allowed, np.uint8)
        return np.unpackbits(bits, count=self._size).view(np.bool_)

    def advance(self, tokens: list[int]) -> None:
        self._mask = self._ask(Follow(tokens))
        self._tokens += tokens

    def validate(self, answer: str) -> None:
        self._ask(Validate(answer))

    def close(self) -> None:
        """Free the sandbox. A later call starts another, and brings it to the same place."""
        if self.sandbox:
            self.sandbox.close()
            self.sandbox = None

    def _ask(self, message: wire.Message) -> Mask:
        while True:
            try:
                if (sandbox := self.sandbox) is None:
                    sandbox = self.sandbox = self._server.fork(self.nbytes, SECONDS)
                    ask(sandbox, wire.encode(Follow(self._tokens, self._grammar)))
                return ask(sandbox, wire.encode(message))
            except Overrun as overrun:
                if self.sandbox:  # or else it was closed on purpose
                    self.close()
                    self._grow(overrun.slow)

    def _grow(self, slow: bool) -> None:
        if slow or self.nbytes >= MOST_BYTES:
            raise PyriteError(
                f"The JSON schema takes over {SECONDS} s or {format_size(MOST_BYTES)} to enforce. "
                "Simplify it."
            )
        self.nbytes *= 2
        suspend()  # for the scheduler to lease it
