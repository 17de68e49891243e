"""Giving a model's answer to the parsers, cut into pieces in several ways."""

import random
import re

from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.harmony import HarmonyParser
from pyrite.worker.text.parsing.parser import Parser, Shape
from support.text_models import CLOCK, WEATHER, calls_of, join

TOOLS = {tool.name: tool.parameters for tool in (WEATHER, CLOCK)}
THINK = ("<think>", "</think>")
CONTROL = re.compile(r"(<\|(?:start|channel|constrain|message|end)\|>)")


def parse(text, form="HERMES", tools=TOOLS, cut_off=False, cuts=(10**6, 1, 4, 20), **options):
    """Text, reasoning and calls, after checking that they are the same for any split."""
    shape = Shape(getattr(call_formats, form), tools, **options)
    rng = random.Random(text)
    results = []
    for longest in cuts:
        parser = HarmonyParser(shape) if form == "HARMONY" else Parser(shape)
        pieces = list(_pieces(text, longest, rng))
        # The turn may end with the last piece, or after it.
        *pieces, (last, control) = pieces if pieces and longest == 4 else [*pieces, ("", False)]
        parts = [part for piece, real in pieces for part in parser.feed(piece, control=real)]
        whole = join(parts + parser.feed(last, True, control, cut_off))
        results.append((whole.text, whole.reasoning, calls_of(whole)))
    assert all(result == results[0] for result in results), text
    return results[0]


def _pieces(text, longest, rng):
    """Each piece, and whether it is one of Harmony's control tokens, which are never cut."""
    for place, run in enumerate(CONTROL.split(text)):
        start = 0
        while start < len(run):
            end = len(run) if place % 2 else start + rng.randint(1, longest)
            yield run[start:end], place % 2 == 1
            start = end
