"""An expert layer of any format across the GPUs of a node. docs/moe.md has the arithmetic and limits."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._constants import DG
from ._errors import InvalidError, choose
from ._framework import define_operator
from ._moe import ON_BUFFER, MoeBuffer, on_buffer
from ._moe_layer import ACTIVATIONS, NO_EXPERTS, Activation, Experts, Gating, flags_of, members_of
from ._options import DEFAULT, Options, with_rows_up_to
from ._outputs import as_input, new_outputs

_MEMBERS = len(NO_EXPERTS)


def _run(
    buffer: MoeBuffer,
    code: int,
    received: Tensor | None,
    first_expert: int,
    most_tokens: int,
    timeout_ms: int,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    y: Tensor,
    *rest: Any,
) -> None:
    """From `x` on, it takes what the extension's moe_layer does."""
    routed, shared, gate = rest[:_MEMBERS], rest[_MEMBERS : 2 * _MEMBERS], rest[2 * _MEMBERS]
    arithmetic = rest[2 * _MEMBERS + 2 :]
    exchange = y, None if shared[0] is None else y, gate, received, first_expert, most_tokens, timeout_ms

    def run_layer(options: int, rows: int) -> None:
        pool, ids, weights, expert_map = buffer._layer_inputs(rows)
        _native.moe_layer(options, pool, ids, weights, pool, *routed, *NO_EXPERTS, None, expert_map, *arithmetic)

    # With no rows it only checks, so that bad arguments are refused before anything is written or a rank waits.
    run_layer(0, 0)
    buffer._load(code, x, topk_idx, topk_weights, buffer.l1_acts, buffer.pool_idx, buffer.pool_weights)
    if shared[0] is not None:
        dense = arithmetic[-1] & ~DG.LAYER_WEIGHTS_ON_INPUT | DG.LINEAR_ACTIVATED
        tokens = buffer.x[: len(x)]
        _native.linear(with_rows_up_to(code, buffer.max_tokens), tokens, *shared, y, None, *arithmetic[:-1], dense)
    buffer._across_ranks(_native.moe_dispatch, code, *exchange)
    # The pool has a row for each token of every rank.
    pool_code = with_rows_up_to(code & 0xFFFFFFFF | buffer.ranks * (code >> 32) << 32, buffer.l1_acts.shape[0])
    run_layer(pool_code, buffer.ranks * (most_tokens or buffer.max_tokens))
    buffer._across_ranks(_native.moe_combine, code, *exchange)


_EXCHANGE = "Tensor(b!)? received, SymInt first_expert, SymInt most_tokens, SymInt timeout_ms"
define_operator(
    "mega_moe_layer",
    _native.SCHEMAS["moe_layer"].replace("SymInt options", f"{ON_BUFFER}, {_EXCHANGE}"),
    on_buffer(_run),
)


def mega_moe_layer(
    buffer: MoeBuffer,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    routed: Experts,
    y: Tensor | None = None,
    *,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    activation: Activation = "silu",
    gating: Gating = "halves",
    limit: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    linear_beta: float = 0.0,
    weights_on_input: bool = False,
    power_of_two: bool = False,
    most_tokens: int = 0,
    received: Tensor | None = None,
    first_expert: int = 0,
    timeout_ms: int = 0,
    options: Options = DEFAULT,
) -> Tensor:
    """As `moe_layer`, with `routed` this rank's share of the experts. Every rank calls it, even with no tokens.

    The buffer's `weight_format` is "packed". `most_tokens` is the same on every rank, and at least each one's tokens;
    a call's time grows with it, and 0 means `max_tokens`. The next three are as in `mega_moe`.
    """
    buffer._expect_alive()
    if "expert_map" not in buffer._view_names:
        raise InvalidError("buffer is for mega_moe: must be made with weight_format='packed'")
    members = members_of("routed", routed)
    if cast("Tensor", members[0]).shape[:-1] != (local := buffer._shape[1] // buffer.ranks,):
        raise InvalidError(f"routed.l1 is {list(routed.l1.shape)}: must have this rank's {local} experts")
    if y is not None and y.shape != x.shape:
        raise InvalidError(f"y is {list(y.shape)}: must be {list(x.shape)}, as x is")
    if y is None:
        (y,) = new_outputs(as_input, x)
    arguments: tuple[Any, ...] = (
        *(received, first_expert, most_tokens, timeout_ms, x, topk_idx, topk_weights, y),
        *members,
        *(NO_EXPERTS if shared is None else members_of("shared", shared)),
        *(shared_gate, None, choose("activation", activation, ACTIVATIONS), limit, alpha, beta, linear_beta),
        flags_of(gating, weights_on_input, power_of_two),
    )
    if is_compiling():
        torch.ops.dgjit.mega_moe_layer(buffer._key, buffer._inputs(), options.code, *arguments)
    else:
        _run(buffer, options.code, *arguments)
    return y
