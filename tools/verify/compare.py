"""Measure how far each step of a trace is from transformers.

The model runs on a batch of two. The first sequence is left alone, and gives the logits end to
end. In the second, each step's output is compared with Pyrite's and then replaced by it. So every
step starts from the same input in both, and an error shows where it is made, not in all that
follows.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pyrite.tools.verify import steps
from pyrite.tools.verify.reference import Reference, is_experts
from pyrite.tools.verify.report import Errors

FREE, LED = 0, 1


class _Comparison:
    def __init__(self, trace: steps.Trace) -> None:
        self.outputs = {key: torch.from_numpy(array) for key, array in trace.outputs.items()}
        self.errors: Errors = defaultdict(dict)
        self.agreed: dict[int, torch.Tensor] = {}  # by layer, the tokens that chose alike

    def lead(self, step: str, layer: int, states: torch.Tensor) -> torch.Tensor:
        ours = self.outputs.pop((step, layer)).reshape(states[LED].shape)
        # A token that went to other experts is counted under routing, and only there.
        rows = self.agreed.get(layer, ...) if step == steps.FEED_FORWARD else ...
        self.errors[step][layer] = relative_error(ours[rows], states[LED][rows])
        return torch.stack([states[FREE], ours])

    def before_first(self, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.lead(steps.EMBEDDING, 0, arguments[0]), *arguments[1:]

    def after(self, step: str, layer: int, _: Any, __: Any, result: Any) -> Any:
        if isinstance(result, tuple):
            return self.lead(step, layer, result[0]), *result[1:]
        return self.lead(step, layer, result)

    def after_experts(self, layer: int, _: Any, arguments: Any, result: torch.Tensor) -> None:
        chosen, weights, result = (each.chunk(2)[LED] for each in (*arguments[1:], result))
        same = self.outputs[steps.ROUTING, layer].long()[:, :, None] == chosen[:, None, :]
        self.errors[steps.ROUTING][layer] = 1 - same.any(1).float().mean().item()
        self.agreed[layer] = rows = same.any(1).all(-1)
        # transformers only gives the weighted sum, so weigh Pyrite's outputs as it did.
        each = self.outputs.pop((steps.EXPERTS, layer))
        ours = torch.einsum("tod,tor,tr->td", each, same.float(), weights)
        theirs = steps.sample_columns(result, chosen.shape[-1])
        self.errors[steps.EXPERTS][layer] = relative_error(ours[rows], theirs[rows])


@torch.no_grad()
def compare(reference: Reference, trace: steps.Trace, layer_done: Callable[[], None]) -> Errors:
    comparison = _Comparison(trace)
    reference.layers[0].register_forward_pre_hook(comparison.before_first)
    for number, layer in enumerate(reference.layers):
        for step, module in (steps.modules_of(layer) | {steps.RESIDUAL: layer}).items():
            if (step, number) in trace.outputs:
                module.register_forward_hook(partial(comparison.after, step, number))
        for module in filter(is_experts, layer.modules()):
            module.register_forward_hook(partial(comparison.after_experts, number))
        layer.register_forward_hook(lambda *_: layer_done())
    batch, positions = torch.tensor([trace.tokens] * 2), torch.tensor(trace.positions)
    logits = reference.model(batch, use_cache=False, logits_to_keep=positions).logits
    ours = torch.tensor(trace.logits)
    comparison.errors[steps.HEAD][None] = relative_error(ours, logits[LED])
    expected = logits[FREE].log_softmax(-1)
    divergence = (expected.exp() * (expected - ours.log_softmax(-1))).sum(-1).mean()
    comparison.errors[steps.LOGITS][None] = abs(divergence.item())
    return comparison.errors


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Of the worst token, so that one wrong expert in one token is not averaged away."""
    if not len(theirs):
        return 0.0
    error, size = ((each.flatten(1).norm(dim=1)) for each in (ours - theirs, theirs))
    # Where terms cancel, a token's result is small but their rounding is not.
    return (error / size.clamp(min=size.median().item() + 1e-30)).max().item()
