"""llama.cpp's side of a comparison: `python peer.py FUNCTION`, with JSON in and out.

This runs in the peer's own environment, so it imports nothing of Pyrite.
"""

import ctypes
import json
import sys
import time
from typing import Any

import llama_cpp as lc
import numpy as np


def version() -> str:
    return str(lc.__version__)


def quantize(source: str, out: str, kind: str, threads: int) -> None:
    params = lc.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}"), threads
    if lc.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(params)):
        sys.exit(f"llama.cpp could not quantize {source}.")


def measure(
    path: str, passages: list[str], prefill: int, decode: int, in_ram: bool, **settings: int
) -> dict[str, float]:
    """Prefill each passage, then feed the tokens that follow, one of each passage in a batch."""
    params = lc.llama_model_default_params()
    params.load_mode = lc.LLAMA_LOAD_MODE_MMAP
    params.use_extra_bufts = in_ram  # repacked weights are faster, and cannot be paged out
    if not (model := lc.llama_model_load_from_file(path.encode(), params)):
        sys.exit(f"llama.cpp could not load {path}.")
    texts = [_tokenize(model, passage, prefill + decode) for passage in passages]
    context = _context(model, len(texts), prefill, decode, settings)
    batch = lc.llama_batch_init(len(texts) * prefill, 0, 1)

    def step(start: int, stop: int) -> None:
        places = [(sequence, at) for sequence in range(len(texts)) for at in range(start, stop)]
        batch.n_tokens = len(places)
        for row, (sequence, at) in enumerate(places):
            batch.token[row], batch.pos[row] = texts[sequence][at], at
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = at == stop - 1
        if lc.llama_decode(context, batch):
            sys.exit("llama_decode failed.")
        lc.llama_synchronize(context)

    if in_ram:
        step(0, min(prefill, 512))
        lc.llama_memory_clear(lc.llama_get_memory(context), True)
    began = time.perf_counter()
    step(0, prefill)
    prefilled = time.perf_counter()
    for at in range(prefill, prefill + decode):
        step(at, at + 1)
    rates = {"prefill_tok_s": len(texts) * prefill / (prefilled - began)}
    if decode:
        rates["decode_tok_s"] = len(texts) * decode / (time.perf_counter() - prefilled)
    return rates


def logits(path: str, passages: list[list[int]], out: str) -> None:
    """Save the logits after each token of each passage."""
    model = lc.Llama(path, n_ctx=max(map(len, passages)), logits_all=True, verbose=False)
    scores = []
    for tokens in passages:
        model.reset()
        model.eval(tokens)
        scores.append(model.scores[: len(tokens)].copy())
    np.save(out, scores)


def _context(model: Any, count: int, prefill: int, decode: int, settings: dict[str, int]) -> Any:
    params = lc.llama_context_default_params()
    params.n_seq_max, params.n_ctx = count, count * (prefill + decode)
    params.n_batch = max(count * prefill, 32)
    for name, value in settings.items():
        setattr(params, name, value)
    return lc.llama_init_from_model(model, params) or sys.exit("llama.cpp made no context.")


def _tokenize(model: Any, passage: str, count: int) -> list[int]:
    text, vocabulary = passage.encode(), lc.llama_model_get_vocab(model)
    buffer = (lc.llama_token * len(text))()
    found = lc.llama_tokenize(vocabulary, text, len(text), buffer, len(text), False, False)
    if found < count:
        sys.exit(f"The text has {found} tokens, and {count} are needed.")
    return buffer[:count]


if __name__ == "__main__":
    lc.llama_backend_init()
    functions: dict[str, Any] = {f.__name__: f for f in (version, quantize, measure, logits)}
    print(json.dumps(functions[sys.argv[1]](**json.load(sys.stdin))))
