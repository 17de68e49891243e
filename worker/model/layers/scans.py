"""Run mlx-lm's recurrences a few tokens at a time.

Given a whole chunk, they hold a copy of the state for each of its tokens: Jamba's by design, and
the others because MLX computes every step's state before it reads any output from them.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from pyrite.worker.backends.base import Array
from pyrite.worker.model.layers.sparse import after

STEP = 8  # tokens, counted in `shared/spec/mixers.py`


def shorten_scans(name: str, module: Any) -> None:
    """Change a back end's own copy of the mlx-lm module with this name, if it has a recurrence."""
    if change := _CHANGES.get(name.removeprefix("mlx_lm.models.")):
        change(module)


def _scan(run: Callable[..., Any], arrays: list[Array], state: Array, axis: int = 1) -> Any:
    """`run` takes a part of each array and the state, and gives its outputs and the next state."""
    outputs: list[Array] = []
    for start in range(0, arrays[0].shape[axis], STEP):
        part = (*[slice(None)] * axis, slice(start, start + STEP))
        y, state = run(*(after(outputs, array[part]) for array in arrays), state)
        outputs.append(y)
    return mx.concatenate(outputs, axis=axis), state


def _gated_delta(module: Any) -> None:
    """Metal and the CPU back end have kernels for it, so this is for MLX without a GPU."""
    whole = module.gated_delta_ops
    # A sequence has a pass to itself, so there is no padding and no mask.
    module.gated_delta_ops = lambda q, k, v, g, beta, state, mask: _scan(
        whole, [q, k, v, g, beta], state
    )


def _lightning(module: Any) -> None:
    whole = module.recurrent_gla
    module.recurrent_gla = lambda q, k, v, g, scale, h: _scan(
        lambda q, k, v, h: whole(q, k, v, g, scale, h), [q, k, v], h, axis=2
    )


def _mamba(module: Any) -> None:
    def ssm_step(mixer: Any, x: Array, rates: Array, state: Array) -> tuple[Array, Array]:
        def run(x: Array, dt: Array, into: Array, out_of: Array, state: Array) -> Any:
            added = (dt * x)[..., None] * into[:, :, None]
            decay, states = mx.exp(dt[..., None] * rates), []
            for t in range(x.shape[1]):
                state = added[:, t] if state is None else state * decay[:, t] + added[:, t]
                states.append(state)
            return (mx.stack(states, axis=1) @ out_of[..., None])[..., 0], state

        edges = [mixer.time_step_rank, mixer.time_step_rank + mixer.ssm_state_size]
        dt, into, out_of = mx.split(mixer.x_proj(x), edges, axis=-1)
        dt = nn.softplus(mixer.dt_proj(mixer.dt_layernorm(dt)))
        y, state = _scan(run, [x, dt, mixer.b_layernorm(into), mixer.c_layernorm(out_of)], state)
        return y + mixer.D * x, state

    module.JambaMambaMixer.ssm_step = ssm_step


_CHANGES = {"gated_delta": _gated_delta, "bailing_moe_linear": _lightning, "jamba": _mamba}
