"""The limit on each step's error, and the table that shows them."""

import math
from typing import NamedTuple

from pyrite.tools.verify import steps

Errors = dict[str, dict[int | None, float]]  # by step and layer


class Limits(NamedTuple):
    """docs/internals/accuracy.md gives the reasons for these."""

    step: float  # the relative error of the worst token
    routing: float  # the share of a layer's choices that differ
    logits: float  # the mean Kullback-Leibler divergence, in nats


FLOAT32 = Limits(step=1e-3, routing=0.01, logits=1e-3)
SIXTEEN_BIT = Limits(step=0.08, routing=0.05, logits=0.05)


class Row(NamedTuple):
    step: str
    layer: int | None  # the first that fails, or else the worst
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # which NaN is not


def rows(errors: Errors, limits: Limits) -> list[Row]:
    found = []
    for step in sorted(errors, key=steps.ORDER.index):
        limit = {steps.ROUTING: limits.routing, steps.LOGITS: limits.logits}.get(step, limits.step)
        layers = [Row(step, layer, error, limit) for layer, error in errors[step].items()]
        failed = [row for row in layers if not row.passed]
        found.append(failed[0] if failed else max(layers, key=lambda row: row.error))
    return found


def table(found: list[Row]) -> str:
    lines = [f"{'Step':<26}{'Layer':>5}{'Error':>10}{'Limit':>10}"]
    for row in found:
        form = ".1%" if row.step == steps.ROUTING else ".1e"
        layer, mark = "" if row.layer is None else row.layer, "ok" if row.passed else "FAIL"
        lines.append(f"{row.step:<26}{layer:>5}{row.error:>10{form}}{row.limit:>10{form}}  {mark}")
    return "\n".join(lines)


def verdict(found: list[Row]) -> str:
    failed = [row for row in found if not row.passed]
    if not failed:
        return "PASS: Pyrite agrees with transformers."
    first = min(failed, key=lambda row: math.inf if row.layer is None else row.layer)
    place = "" if first.layer is None else f" of layer {first.layer}"
    return f"FAIL: Pyrite first differs from transformers in the step '{first.step}'{place}."
