"""The MoE gate and router. docs/gate.md has the rules and limits."""

from typing import Literal

import torch
from torch import Tensor

from ._constants import DG, words_for
from ._errors import choose
from ._framework import backend
from ._options import DEFAULT, Options
from ._outputs import Layouts, contiguous, new_outputs
from ._selections import new_or_given, selections

Score = Literal["sigmoid", "sqrtsoftplus", "softmax"]
SCORES = {word.replace("_", ""): code for word, code in words_for("DG_SCORE_").items()}


def _ids_of(weights: Tensor, dtype: torch.dtype) -> Layouts:
    return contiguous(weights.shape, dtype)


def results_of(
    rows: Tensor, topk: int, weights: Tensor | None, ids: Tensor | None, ids_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    if weights is None and ids is None:
        return new_outputs(selections, rows, "topk", topk, torch.float32, ids_dtype)
    weights = new_or_given("weights", weights, rows, "topk", topk, torch.float32)
    return weights, new_outputs(_ids_of, weights, ids_dtype)[0] if ids is None else ids


def gate_flags(renormalize: bool, scale_output: bool) -> int:
    flags: int = (DG.GATE_RENORMALIZE if renormalize else 0) + (DG.GATE_SCALE_OUTPUT if scale_output else 0)
    return flags


def moe_gate(
    logits: Tensor,
    topk: int,
    *,
    bias: Tensor | None = None,
    score: Score = "sigmoid",
    groups: int = 1,
    topk_groups: int = 0,
    shared_experts: int = 0,
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
    scale_output: bool = False,
    ids_dtype: torch.dtype = torch.int32,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    options: Options = DEFAULT,
) -> tuple[Tensor, Tensor]:
    """Returns FP32 weights and ids, each [T, topk], of the best experts for logits [T, E].

    `bias` changes the selection, never a weight. Only the `topk_groups` best of `groups` equal groups compete (0: all).
    `topk` counts the `shared_experts`. With `scale_output`, weights are multiplied by `routed_scaling_factor`.
    """
    weights, ids = results_of(logits, topk, weights, ids, ids_dtype)
    code, flags = choose("score", score, SCORES), gate_flags(renormalize, scale_output)
    backend().moe_gate(
        options.code,
        logits,
        bias,
        weights,
        ids,
        code,
        shared_experts,
        groups,
        topk_groups,
        routed_scaling_factor,
        flags,
    )
    return weights, ids


def moe_router(
    x: Tensor,
    router: Tensor,
    topk: int,
    *,
    bias: Tensor | None = None,
    score: Score = "sigmoid",
    groups: int = 1,
    topk_groups: int = 0,
    shared_experts: int = 0,
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
    scale_output: bool = False,
    constant_weights: bool = False,
    logit_bias: Tensor | None = None,
    softcap: float = 0.0,
    rank_logits: bool = False,
    expert_scales: Tensor | None = None,
    token_ids: Tensor | None = None,
    expert_table: Tensor | None = None,
    ids_dtype: torch.dtype = torch.int32,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    logits: Tensor | None = None,
    options: Options = DEFAULT,
) -> tuple[Tensor, Tensor]:
    """`moe_gate` of the logits x [T, H] times router [E, H] transposed, in one launch if there are few tokens.

    `constant_weights` promises that no queued work writes `router`. The logits get `logit_bias` and `softcap`, and are
    copied to any `logits`. `expert_table[token_ids]` replaces the choice, and `expert_scales` multiplies the weights.
    """
    weights, ids = results_of(x, topk, weights, ids, ids_dtype)
    flags = gate_flags(renormalize, scale_output)
    flags += (DG.ROUTER_CONSTANT_WEIGHTS if constant_weights else 0) + (DG.ROUTER_RANK_LOGITS if rank_logits else 0)
    backend().moe_router(
        options.code,
        x,
        router,
        bias,
        weights,
        ids,
        choose("score", score, SCORES),
        shared_experts,
        groups,
        topk_groups,
        routed_scaling_factor,
        softcap,
        logit_bias,
        expert_scales,
        token_ids,
        expert_table,
        logits,
        flags,
    )
    return weights, ids
