"""Routing traces: the experts that each token of a text chose, and the file that holds them."""

import io
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.files import write_private
from pyrite.shared.plan import Plan
from pyrite.shared.terminal.spinner import Spinner

VERSION = 1
CHUNK = 256  # tokens of a pass; each needs logits, or the last layer would skip it
TIMED_TOKENS = 4


class Trace(NamedTuple):
    experts: np.ndarray  # [token, MoE layer, top k]
    prefill: int  # the tokens that are a prompt; the rest are decoded
    compute_bytes_s: float  # weights that the recording machine got through when it did not wait


def token_bytes(index: Index) -> int:
    """The weights that one token uses."""
    return sum(stored.nbytes for stored in index.trunk.values()) + index.routed_bytes


def record(
    index: Index, plan: Plan, text: Path | None, prefill: int, decode: int, spinner: Spinner
) -> Trace:
    """Run the model over `text`. Routing is causal, so large chunks choose as decode would."""
    from pyrite.tools.embedded import open_model, tokenize

    [tokens] = tokenize(index, text, 1, prefill + decode)
    with open_model(index, plan) as (runtime, _):
        footprint, length = plan.footprint, len(tokens)
        runtime.pool.lease(footprint.kv(length) + footprint.scratch(plan.chunk, length))
        seen: list[list[np.ndarray]] = [[] for _ in runtime.moe_layers]

        def tap(run: Any, rows: list[Any], step: Any, x: Any, chosen: Any, *rest: Any) -> Any:
            rows.append(np.array(runtime.trunk.to_numpy(chosen)[0], np.uint16))
            return run(step, x, chosen, *rest)

        for layer, rows in zip(runtime.moe_layers, seen, strict=True):
            layer.run = partial(tap, layer.run, rows)  # type: ignore[method-assign]
        cache, timed = runtime.new_cache(), min(TIMED_TOKENS, decode)
        bulk, costs = tokens[:-timed], []
        for start in range(0, len(bulk), CHUNK):
            spinner.text = f"Recording: {start:,} of {length:,} tokens"
            chunk = bulk[start : start + CHUNK]
            runtime.forward(chunk, cache, logits=len(chunk))
        for token in tokens[-timed:]:
            before = runtime.seconds
            runtime.forward([token], cache)
            costs.append(sum(s - before[k] for k, s in runtime.seconds.items() if k != "wait"))
    experts = np.stack([np.concatenate(rows) for rows in seen], axis=1)
    return Trace(experts, prefill, token_bytes(index) / min(costs))


def save(trace: Trace, path: Path) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, version=VERSION, **trace._asdict())
    try:
        write_private(path, buffer.getvalue())
    except OSError as error:
        raise PyriteError(f"Cannot write {path}: {error.strerror}.") from error


def load(path: Path, index: Index) -> Trace:
    try:
        with zipfile.ZipFile(path) as archive:
            fields = {
                name: np.lib.format.read_array(archive.open(f"{name}.npy"))
                for name in ("version", *Trace._fields)
                if f"{name}.npy" in archive.namelist()
            }
        if (version := int(fields["version"])) > VERSION:
            raise PyriteError(f"{path} is a trace of the later version {version}. Upgrade Pyrite.")
        experts = fields["experts"]
        trace = Trace(experts, int(fields["prefill"]), float(fields["compute_bytes_s"]))
        typed = experts.ndim == 3 and experts.size and experts.dtype.kind == "u"
        distinct = typed and np.diff(np.sort(experts)).all()
        if not (distinct and 0 < trace.prefill < len(experts) and trace.compute_bytes_s > 0):
            raise ValueError("malformed")
    except OSError as error:
        raise PyriteError(
            f"Cannot read {path}: {error.strerror or error}. Check its name."
        ) from error
    except PyriteError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy have a dozen ways to say so
        raise PyriteError(f"{path} is not a routing trace. Record one with --save.") from error
    counts = [len(experts) for experts in index.experts.values()]
    if trace.experts.shape[1] != len(counts) or (trace.experts.max((0, 2)) >= counts).any():
        raise PyriteError(f"{path} was recorded on a model of another shape. Record it anew.")
    return trace
