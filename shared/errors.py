"""The one exception that users see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pyrite.shared.terminal.printable import printable

Code = Literal[
    "invalid",  # the request, a setting or the model is wrong, and the user can fix it
    "context_length",  # the prompt does not fit the context
    "busy",  # the queue is full
    "unavailable",  # the service is not running, is stopping, or lost a worker
    "storage",  # a model file could not be read, or is damaged
    "internal",
]


class PyriteError(Exception):
    """A failure whose message is one line that names the cause and the fix."""

    def __init__(self, message: str, code: Code = "invalid") -> None:
        super().__init__(printable(message))  # it may quote a template or a file name
        self.code: Code = code


@contextmanager
def explaining(verb: str, path: object = None, fix: str = "") -> Iterator[None]:
    """Turn an `OSError` into one line. Without a `path`, it names the file that failed."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot {verb} {path or error.filename}: {error.strerror}."
        raise PyriteError(f"{cause} {fix}".rstrip()) from error
