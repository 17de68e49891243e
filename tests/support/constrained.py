"""Models for tests of constraints: one that knows what it wants, and one that knows nothing."""

import re

import numpy as np

from pyrite.shared.requests import Chat, Generate, Sampling
from pyrite.worker.text import Encoded
from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.parser import Shape
from support.text_models import EOS, Model, join

FORMS = {name: form for name, form in vars(call_formats).items() if form in call_formats.FORMATS}
CONTROL = r"<\|\w+\|>|<｜[^<>]+｜>|｜DSML｜|\[[A-Z_]+\]|</?(?:tool_call|arg_key|arg_value|think)>"
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
CLOSERS = [
    "\n</parameter>\n",
    "</arg_value>",
    "</｜DSML｜parameter>",
    "</think>",
    '"',
    "<|end|><|start|>assistant",
]
TEXT = Shape()


def model_for(folder, form):
    """A model whose tokenizer has the control tokens of a call format."""
    added = sorted(set(re.findall(CONTROL, f"{form} <think></think><|start|><|end|>")))
    return Model(folder, PLAIN + "{# " + " ".join(added) + " #}", added)


def babble(model, shape, seed, schema=None, closers=CLOSERS, max_tokens=5000):
    """Random logits, with a taste for whatever closes a string or a thought."""
    rng = np.random.default_rng(seed)
    wanted = []

    def logits(step):
        row = rng.normal(size=model.size).astype(np.float32)
        wanted.extend([] if wanted else model.ids(closers[rng.integers(len(closers))]))
        row[wanted.pop(0)] = 20
        return row

    return run(model, logits, shape, schema, Sampling(seed=seed), max_tokens)


def recite(model, text, schema=None, shape=TEXT, **options):
    """A greedy model that wants `text`, or these tokens. Where that is masked it goes astray."""
    tokens = [*(model.ids(text) if isinstance(text, str) else text), *model.ids(EOS)]

    def logits(step):
        row = np.zeros(model.size, np.float32)
        row[tokens[min(step, len(tokens) - 1)]] = 100
        return row

    return run(model, logits, shape, schema, Sampling(temperature=0), len(tokens), **options)


def run(model, logits, shape, schema, sampling, max_tokens, **options):
    prompt = Chat([], tool_choice="required" if shape.must_call else "auto")
    request = Generate(prompt, sampling=sampling, json_schema=schema, **options)
    reply = model.text.reply(request, Encoded([1], shape=shape), max_tokens)
    deltas = []
    while reply.finish_reason is None:
        deltas.append(reply.step(logits(reply.count)))
    return reply.finish_reason, join(deltas)
