"""An exception, as the event that ends its request."""

import logging
import traceback

from pyrite.shared import events
from pyrite.shared.errors import PyriteError

log = logging.getLogger(__name__)


def failure(error: Exception) -> events.Failure:
    if isinstance(error, PyriteError):
        return events.Failure(error.code, str(error))
    # The error's own text may quote the prompt, so the log gets only where it happened.
    log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return events.Failure("internal", f"The worker failed with {error!r:.300}. Please report it.")
