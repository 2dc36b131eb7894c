"""SGLang's gate and KV store, with its names and signatures."""

from torch import Tensor

from ._gate import Score, moe_gate
from ._kv_store import CacheFormat, kv_store
from ._renaming import renames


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
    routed_scaling_factor: float = 1.0,
    apply_routed_scaling_factor_on_output: bool = False,
    num_expert_group: int = 1,
    topk_group: int = 1,
) -> tuple[Tensor, Tensor]:
    """`moe_gate`: returns FP32 weights and int32 ids for the router logits `scores`."""
    return moe_gate(
        scores,
        topk,
        bias=bias,
        score=scoring_func,
        groups=num_expert_group,
        topk_groups=topk_group,
        shared_experts=num_fused_shared_experts,
        renormalize=renormalize,
        routed_scaling_factor=routed_scaling_factor,
        scale_output=apply_routed_scaling_factor_on_output,
    )


@renames(format="type")
def fused_store_cache(input: Tensor, cache: Tensor, indices: Tensor, *, page_size: int, type: CacheFormat) -> None:
    """`kv_store`."""
    kv_store(input, cache, indices, format=type, page_size=page_size)
