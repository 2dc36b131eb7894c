"""Mega MoE, which DeepGEMM has only for later GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dgjit import MOE_TOKEN_ALIGNMENT, InvalidError, MoeBuffer, UnsupportedError, mega_moe, pack_fp4
from dgjit._quantize import as_words
from dgjit._renaming import renames

from . import _settings
from ._recipes import Pair, Recipe, unpack
from ._shared_experts import shared_result
from .utils.math import align

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "SymmBuffer",
    "fp8_fp4_mega_moe",
    "fp8_mega_moe",
    "get_block_m_for_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "get_token_alignment_for_mega_moe",
    "transform_weights_for_mega_moe",
]


def _expect(name: str, value: object, served: object) -> None:
    if value != served:
        raise UnsupportedError(f"{name} = {value!r}: only {served!r} is served")


# Weights do not show their order, so a process that has made some in dgjit's may not also ask for the engines'.
_has_transformed = False


def get_token_alignment_for_mega_moe() -> int:
    return MOE_TOKEN_ALIGNMENT


def get_block_m_for_mega_moe(
    num_ranks: int, num_experts: int, num_max_tokens_per_rank: int, num_tokens: int, num_topk: int, mma_type: str
) -> int:
    """The rows by which callers lay out `shared_l1_acts_sf`. Nothing reads that, so one size serves every call."""
    return 128


class SymmBuffer(MoeBuffer):
    """`dgjit.MoeBuffer`, with DeepGEMM's names for its sizes.

    vLLM and SGLang order the weights themselves, and both pass `num_shared_experts`. A buffer that gets it takes
    weights in their order, and tokens with an FP32 scale for each 128 values.
    """

    shared_l1_acts_sf: Tensor | None = None
    """With shared experts, room for the copy of `x_sf` that callers write. The shared experts read `x_sf` itself."""

    @renames(
        experts="num_experts", max_tokens="num_max_tokens_per_rank", topk="num_topk", intermediate="intermediate_hidden"
    )
    def __init__(
        self,
        group: ProcessGroup,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        use_fp8_dispatch: bool | None = None,
        mma_type: str = "fp8xfp4",
        activation: str = "swiglu",
        *,
        num_shared_experts: int | None = None,
    ) -> None:
        self.num_shared_experts, self.deep_gemm_order = num_shared_experts or 0, num_shared_experts is not None
        if not isinstance(self.num_shared_experts, int) or self.num_shared_experts < 0:
            raise InvalidError(f"num_shared_experts = {num_shared_experts!r}: must be an integer, 0 or more")
        if num_shared_experts and (hidden % 128 or intermediate_hidden % 128):
            raise UnsupportedError(
                f"hidden = {hidden}, intermediate_hidden = {intermediate_hidden}: shared experts need multiples of 128"
            )
        if use_fp8_dispatch is not None and use_fp8_dispatch is not True:
            # Later releases of DeepGEMM take a count of shared experts in this place, and 1 == True.
            raise UnsupportedError(f"use_fp8_dispatch = {use_fp8_dispatch!r}: only True and None are served")
        _expect("activation", activation, "swiglu")
        if mma_type not in ("fp8xfp4", "fp8xfp8"):
            raise UnsupportedError(f"mma_type = {mma_type!r}: must be 'fp8xfp4' or 'fp8xfp8'")
        super().__init__(
            group,
            experts=num_experts,
            max_tokens=align(num_max_tokens_per_rank, MOE_TOKEN_ALIGNMENT),
            topk=num_topk,
            hidden=hidden,
            intermediate=intermediate_hidden,
            weight_format="e2m1" if mma_type == "fp8xfp4" and not self.deep_gemm_order else "e4m3",
        )
        self.num_experts, self.num_max_tokens_per_rank, self.num_topk = num_experts, self.max_tokens, num_topk
        self.intermediate_hidden, self.mma_type = intermediate_hidden, mma_type
        if num_shared_experts:
            self.shared_l1_acts_sf = torch.empty_like(self.x_sf)


def get_symm_buffer_for_mega_moe(
    group: ProcessGroup,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
    *,
    num_shared_experts: int | None = None,
    **later_keywords: object,
) -> SymmBuffer:
    """Every rank of `group` calls it. The most tokens are rounded up to `get_token_alignment_for_mega_moe()`."""
    for name, value in later_keywords.items():
        raise UnsupportedError(f"{name} = {value!r}: no such argument is served")
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SymmBuffer(group, *sizes, use_fp8_dispatch, mma_type, activation, num_shared_experts=num_shared_experts)


def _transformed(name: str, pair: Pair) -> tuple[Tensor, Tensor]:
    weights, scales = unpack(name, pair)
    if weights.dtype == torch.float8_e4m3fn:
        return weights, scales
    packed, packed_scales = renames(weights=f"{name}[0]", scales=f"{name}[1]")(pack_fp4)(weights, scales)
    return packed.view(torch.int8), packed_scales


def transform_weights_for_mega_moe(
    l1_weights: Pair, l2_weights: Pair, activation: str = "swiglu"
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Puts MXFP4 weights in an order that only `fp8_fp4_mega_moe` reads. E4M3 weights come back as they are."""
    global _has_transformed
    _expect("activation", activation, "swiglu")
    _has_transformed = True
    return _transformed("l1_weights", l1_weights), _transformed("l2_weights", l2_weights)


def _marked_as_packed(name: str, pair: Pair) -> tuple[Tensor, Tensor]:
    weights, scales = unpack(name, pair)
    return weights if weights.dtype == torch.float8_e4m3fn else as_words(f"{name}[0]", weights), scales


def _run_shared(y: Tensor, buffer: SymmBuffer, l1: Pair | None, l2: Pair | None, limit: float | None) -> Tensor | None:
    if not (isinstance(buffer, SymmBuffer) and buffer.num_shared_experts):
        if l1 is None and l2 is None:
            return None
        name = "shared_l2_weights" if l1 is None else "shared_l1_weights"
        raise InvalidError(f"{name} is given: sym_buffer must then be made with num_shared_experts above 0")
    buffer._expect_alive()
    if y.shape[1:] != (buffer.hidden,) or len(y) > buffer.max_tokens:
        raise InvalidError(
            f"y.shape = {list(y.shape)}: must be [tokens, {buffer.hidden}], with at most {buffer.max_tokens} tokens"
        )
    x, width = (buffer.x[: len(y)], buffer.x_sf[: len(y)]), buffer.num_shared_experts * buffer.intermediate_hidden
    return shared_result(x, l1, l2, width, limit, _settings.options)


@renames(
    received="cumulative_local_expert_recv_stats",
    limit="activation_clamp",
    buffer="sym_buffer",
    expected_tokens="num_tokens_for_block_m",
    l1_scales="l1_weights[1]",
    l2_scales="l2_weights[1]",
)
def _run(
    y: Tensor,
    l1: Pair,
    l2: Pair,
    buffer: SymmBuffer,
    received: Tensor | None,
    limit: float | None,
    fast_math: bool,
    expected_tokens: int = 0,
    shared: tuple[Pair | None, Pair | None] = (None, None),
) -> None:
    if not isinstance(y, Tensor):
        raise InvalidError(f"y is of {type(y)}: must be a tensor")
    reordered = isinstance(buffer, SymmBuffer) and buffer.deep_gemm_order
    if reordered and _has_transformed:
        raise InvalidError(
            "buffer was made with num_shared_experts, for weights in the engines' own order: leave that out for "
            "the weights of transform_weights_for_mega_moe, which this process has called"
        )
    # First, so that bad shared weights are refused before y is written.
    shared_part = _run_shared(y, buffer, *shared, limit)
    mega_moe(
        buffer,
        l1,
        l2,
        y,
        limit=limit,
        fast_math=fast_math,
        deep_gemm_order=reordered,
        received=received,
        expected_tokens=expected_tokens,
        options=_settings.options,
    )
    if shared_part is not None and _settings.options.launch:
        y.add_(shared_part)


def fp8_fp4_mega_moe(
    y: Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: Recipe = (1, 1, 32),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    shared_l1_weights: Pair | None = None,
    shared_l2_weights: Pair | None = None,
    num_tokens_for_block_m: int | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
) -> None:
    """Fills y [T, hidden] for the first T tokens of the buffer's `x`, `x_sf`, `topk_idx` and `topk_weights`.

    `num_tokens_for_block_m` is the average of T over the ranks, and changes only speed. With a buffer of mma_type
    'fp8xfp8' the weights are E4M3, and `recipe` stays as it is. A buffer with shared experts needs their weights:
    E4M3, with FP32 scales for blocks of 128 x 128 or packed UE8M0 ones for each 32 of K.
    """
    _expect("recipe", tuple(recipe), (1, 1, 32))
    _expect("activation", activation, "swiglu")
    _expect("activation_alpha", activation_alpha, 1.0)
    _expect("activation_beta", activation_beta, 0.0)
    l1, l2 = _marked_as_packed("l1_weights", l1_weights), _marked_as_packed("l2_weights", l2_weights)
    _run(
        y,
        l1,
        l2,
        sym_buffer,
        cumulative_local_expert_recv_stats,
        activation_clamp,
        fast_math,
        num_tokens_for_block_m or 0,
        (shared_l1_weights, shared_l2_weights),
    )


def fp8_mega_moe(
    y: Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: Recipe = (128, 128, 128),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """The same for E4M3 weights, with a buffer of mma_type 'fp8xfp8'."""
    _expect("recipe", tuple(recipe), (128, 128, 128))
    _expect("activation", activation, "swiglu")
    l1, l2 = unpack("l1_weights", l1_weights), unpack("l2_weights", l2_weights)
    _run(y, l1, l2, sym_buffer, cumulative_local_expert_recv_stats, activation_clamp, fast_math)
