"""How far a pack's or a GGUF file's predictions are from those of the model that it came from."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyrite.daemon.backends import choose_backend
from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.folder import Checkpoint
from pyrite.shared.checkpoint.hub import fetch_model
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size
from pyrite.tools.embedded import open_model, tokenize
from pyrite.tools.lab.llama import Llama
from pyrite.tools.lab.table import header, row

PASSAGE_TOKENS = 512
HEADER = header("Model", "Size", "Perplexity", "KL divergence", "Same top token", left=1)


class Score(NamedTuple):
    perplexity: float
    divergence: float  # the mean KL(reference || model) of a token, in nats
    divergence_error: float  # its standard error, taking tokens as independent
    agreement: float


def table(
    model: str,
    others: Sequence[str],
    text: Path | None,
    count: int,
    memory: int | None,
    llama: Llama,
) -> Iterator[str]:
    """Markdown rows for `model`, and for each of the `others` measured against it."""
    folder = fetch_model(model)
    paths = [Path(name) if name.endswith(".gguf") else fetch_model(name) for name in others]
    sizes = [_size(path) for path in (folder, *paths)]
    tokens = tokenize(Index(folder), text, count, PASSAGE_TOKENS)
    reference = _pyrite_logits(folder, tokens, memory)
    yield HEADER
    yield _row(model, sizes[0], score(reference, reference, tokens))
    for path, size in zip(paths, sizes[1:], strict=True):
        logits = (
            _peer_logits(llama, path, tokens)
            if path.is_file()
            else _pyrite_logits(path, tokens, memory)
        )
        if logits.shape != reference.shape:
            raise PyriteError(f"{path} has another vocabulary. Name only forms of {model}.")
        yield _row(path.name, size, score(reference, logits, tokens))


def score(reference: np.ndarray, logits: np.ndarray, tokens: list[list[int]]) -> Score:
    """Both arrays are [passage, position, vocabulary]."""
    losses, divergences = [], []
    for expected, actual, passage in zip(reference, logits, tokens, strict=True):
        for position, token in enumerate(passage[1:]):
            p, q = _log_softmax(expected[position]), _log_softmax(actual[position])
            losses.append(-q[token])
            divergences.append((np.exp(p) * (p - q)).sum())
    return Score(
        float(np.exp(np.mean(losses))),
        float(np.mean(divergences)),
        float(np.std(divergences) / len(divergences) ** 0.5),
        float(np.mean(reference[:, :-1].argmax(-1) == logits[:, :-1].argmax(-1))),
    )


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _pyrite_logits(folder: Path, tokens: list[list[int]], memory: int | None) -> np.ndarray:
    index = Index(folder)
    plan = Planner(index, *choose_backend()).plan(memory, PASSAGE_TOKENS)
    parts = []
    with open_model(index, plan) as (runtime, _):
        for passage in tokens:
            cache = runtime.new_cache()
            for start in range(0, len(passage), plan.chunk):
                chunk = passage[start : start + plan.chunk]
                parts.append(runtime.forward(chunk, cache, logits=len(chunk)))
    return np.concatenate(parts).reshape(len(tokens), PASSAGE_TOKENS, -1)


def _peer_logits(llama: Llama, path: Path, tokens: list[list[int]]) -> np.ndarray:
    assert llama.version  # explains how to install it, if it is missing
    with tempfile.TemporaryDirectory(prefix="pyrite-") as scratch:
        llama.call("logits", path=path, passages=tokens, out=(out := Path(scratch) / "logits.npy"))
        return np.load(out)


def _size(path: Path) -> int:
    if path.is_dir():
        return sum(file.path.stat().st_size for file in Checkpoint(path).files)
    if not path.is_file():
        raise PyriteError(f"There is no file {path}. Check its name.")
    return path.stat().st_size


def _row(name: str, size: int, score: Score) -> str:
    divergence = f"{score.divergence:.5f} ± {score.divergence_error:.5f}"
    cells = name, format_size(size), f"{score.perplexity:.3f}", divergence, f"{score.agreement:.1%}"
    return row(*cells)
