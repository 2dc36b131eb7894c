"""SGLang's gate and KV store, with its names and signatures."""

import torch
from torch import Tensor

from ._errors import InvalidError, UnsupportedError, choose
from ._framework import backend
from ._gate import SCORES, Score, gate_flags, results_of
from ._kv_store import CacheFormat, kv_store
from ._options import DEFAULT
from ._renaming import renames

_LAYOUTS: dict[str, CacheFormat] = {
    "v4": "flashmla",
    "v41": "v41",
    "v41_fp4": "v41_fp4",
    "v41_new": "v41_interleaved",
    "v41_fp4_new": "v41_fp4_interleaved",
}


def _expect(name: str, tensor: Tensor | None, shape: tuple[int, ...], scores: Tensor) -> Tensor:
    """PyTorch would broadcast, and name no argument."""
    if not isinstance(tensor, Tensor):
        raise InvalidError(f"{name} is of {type(tensor)}: must be a tensor")
    if tensor.shape != shape:
        raise InvalidError(f"{name}.shape = {list(tensor.shape)}: must be {list(shape)}")
    if tensor.device != scores.device:
        raise InvalidError(f"{name}.device = {tensor.device}: must be that of scores, {scores.device}")
    return tensor


def _softmax_logits(scores: Tensor, bias: Tensor | None, cap: float) -> Tensor:
    """Under softmax, SGLang caps the logits and then adds the bias to them, so both change the weights."""
    if cap:
        scores = torch.tanh(scores.float() / cap) * cap
    return scores if bias is None else scores.float() + _expect("bias", bias, scores.shape[-1:], scores)


def _route(
    scores: Tensor, bias: Tensor | None, topk: int, softmax_cap: float | None, rules: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    """`moe_gate`, less the microsecond that passing its keywords takes. `rules` are the extension's last arguments."""
    if softmax_cap is not None:
        scores, bias = _softmax_logits(scores, bias, softmax_cap), None
    weights, ids = results_of(scores, topk, None, None, torch.int32)
    backend().moe_gate(DEFAULT.code, scores, bias, weights, ids, *rules)
    return weights, ids


def _padding_rows(scores: Tensor, num_token_non_padded: Tensor | None, dp_real_rows: Tensor | None) -> Tensor | None:
    """Returns a mask [T, 1]. Each argument cuts the rows into equal parts, and counts the real ones that start each."""
    if num_token_non_padded is None and dp_real_rows is None:
        return None
    tokens, padding = scores.shape[0], None
    for name, counts in (("num_token_non_padded", num_token_non_padded), ("dp_real_rows", dp_real_rows)):
        if counts is None:
            continue
        if not isinstance(counts, Tensor):
            raise InvalidError(f"{name} is of {type(counts)}: must be a tensor")
        parts = counts.numel() if name == "dp_real_rows" else 1
        if parts == 0 or tokens % parts:
            raise InvalidError(f"{name} has {parts} elements: must divide the {tokens} rows of scores")
        counts = _expect(name, counts.reshape(-1), (parts,), scores)
        past = (torch.arange(tokens // parts, device=scores.device) >= counts[:, None]).view(tokens, 1)
        padding = past if padding is None else padding | past
    return padding


@renames(
    logits="scores",
    score="scoring_func",
    shared_experts="num_fused_shared_experts",
    groups="num_expert_group",
    topk_groups="topk_group",
)
def moe_fused_gate(
    scores: Tensor,
    bias: Tensor | None,
    topk: int,
    scoring_func: Score = "sigmoid",
    num_fused_shared_experts: int = 0,
    renormalize: bool = True,
    routed_scaling_factor: float | None = 1.0,
    apply_routed_scaling_factor_on_output: bool = False,
    num_expert_group: int = 1,
    topk_group: int = 1,
    *,
    moe_softcapping: float = 0.0,
    bias_alt: Tensor | None = None,
    input_ids: Tensor | None = None,
    bias_alt_token_id: int | None = None,
    num_token_non_padded: Tensor | None = None,
    dp_real_rows: Tensor | None = None,
    renormalize_epsilon: float = 0.0,
    packed_out: Tensor | None = None,
    sqrtsoftplus_log1p: bool = False,
) -> tuple[Tensor, Tensor]:
    """`moe_gate`: returns FP32 weights and int32 ids for the router logits `scores`.

    PyTorch does what the kernel does not, in launches of its own. docs/gate.md has each keyword.
    """
    is_softmax = scoring_func == "softmax"
    if is_softmax and 0 < topk_group < num_expert_group:
        raise UnsupportedError(
            f"num_expert_group = {num_expert_group}: under softmax, SGLang ranks groups by their logits, "
            "and only moe_gate's ranking by scores is served"
        )
    factor = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    scales = apply_routed_scaling_factor_on_output
    has_epsilon = renormalize and renormalize_epsilon > 0
    cap = (moe_softcapping or 0.0) if is_softmax else None
    flags = gate_flags(renormalize and not has_epsilon, scales and not has_epsilon)
    rules = choose("score", scoring_func, SCORES), num_fused_shared_experts, num_expert_group, topk_group, factor, flags
    weights, ids = _route(scores, bias, topk, cap, rules)
    if input_ids is not None:
        if bias_alt_token_id is None:
            raise InvalidError("bias_alt_token_id is None: must be a token's id, as input_ids is given")
        is_alt = _expect("input_ids", input_ids, scores.shape[:1], scores)[:, None] == bias_alt_token_id
        alt_weights, alt_ids = _route(scores, _expect("bias_alt", bias_alt, scores.shape[1:], scores), topk, cap, rules)
        weights, ids = torch.where(is_alt, alt_weights, weights), torch.where(is_alt, alt_ids, ids)
    routed = topk - num_fused_shared_experts
    if has_epsilon:
        weights /= weights[:, :routed].sum(1, keepdim=True) + renormalize_epsilon
        if scales:
            weights *= factor
    if routed < topk and (has_epsilon or not renormalize):
        # The kernel's shared weight grows with the routed ones' sum. SGLang's never does.
        weights[:, routed:].fill_(1.0 if scales else 1.0 / factor)
    padding = _padding_rows(scores, num_token_non_padded, dp_real_rows)
    if padding is not None:
        weights.masked_fill_(padding, 0.0)
        ids.masked_fill_(padding, -1)
    if packed_out is not None:
        if _expect("packed_out", packed_out, ids.shape, scores).dtype != torch.int32:
            raise InvalidError(f"packed_out.dtype = {packed_out.dtype}: must be torch.int32")
        packed_out.copy_(ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF)
    return weights, ids


@renames(format="type", rope="freqs_cis")
def fused_store_cache(
    input: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    page_size: int,
    type: CacheFormat,
    layout: str = "v4",
    freqs_cis: Tensor | None = None,
) -> None:
    """`kv_store`. `layout` may be a member of SGLang's `KVLayout`."""
    word = layout.lower() if isinstance(layout, str) else layout
    if word == "uniform_fp8":
        raise UnsupportedError("layout = 'uniform_fp8': only layouts with scales are served")
    format = choose("layout", word, _LAYOUTS)
    if type != "flashmla" and word != "v4":
        raise InvalidError(f"layout = {word!r}: must be 'v4' unless type is 'flashmla'")
    if isinstance(freqs_cis, Tensor):
        freqs_cis = freqs_cis.contiguous()
    kv_store(input, cache, indices, format=format if type == "flashmla" else type, page_size=page_size, rope=freqs_cis)
