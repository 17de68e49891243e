"""One verification: Pyrite's run, then transformers'."""

from itertools import count
from pathlib import Path

import transformers

from pyrite.daemon.backends import choose_backend
from pyrite.daemon.planner import Planner
from pyrite.daemon.system import total_memory
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.terminal.spinner import Spinner
from pyrite.tools.embedded import tokenize
from pyrite.tools.verify import report
from pyrite.tools.verify.compare import compare
from pyrite.tools.verify.reference import Reference
from pyrite.tools.verify.trace import trace

POOL_SHARE = 8  # the default pool holds one in this many experts, so that slots are used again


def run(
    folder: Path, length: int, text: Path | None, backend: str, memory: int | None, spinner: Spinner
) -> tuple[str, list[report.Row]]:
    """What was compared, in words, and how far apart each step was."""
    transformers.logging.set_verbosity_error()
    index = Index(folder)
    [tokens] = tokenize(index, text, 1, length, "--tokens")
    plan = _plan(index, backend, memory, len(tokens))
    reference = Reference(folder)  # first, since it may refuse the model
    spinner.text = "Running Pyrite"
    ours, done = trace(index, plan, tokens), count()

    def layer_done() -> None:
        spinner.text = f"Running transformers: {next(done)} of {index.spec.layers} layers done"

    layer_done()
    errors = compare(reference, ours, layer_done)
    sides = (
        f"Pyrite's {plan.backend} back end against "
        f"transformers {transformers.__version__} in float32"
    )
    return sides, report.rows(errors, report.FLOAT32 if _is_float32(index) else report.SIXTEEN_BIT)


def _plan(index: Index, backend: str, memory: int | None, context: int) -> Plan:
    planner = Planner(index, *choose_backend(backend))
    if context > planner.longest:
        raise PyriteError(f"This model takes at most {planner.longest} tokens. Use fewer --tokens.")
    least = planner.minimum(context)
    roomy = least + planner.trunk_bytes + planner.expert_bytes // POOL_SHARE
    return planner.plan(memory or max(least, min(roomy, total_memory() // 3)), context)


def _is_float32(index: Index) -> bool:
    """With any narrower weights, both back ends round some activations to 16 bits."""
    matrices = (*index.matrices.values(), *index.first_expert.values())
    return all(stored.tensors["weight"].dtype == "F32" for stored in matrices)
