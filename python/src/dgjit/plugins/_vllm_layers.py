"""vLLM's linear layers, expert layers and routers on dgjit."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter, get_moe_padding_mask
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.parameter import ModelWeightParameter, PackedvLLMParameter

from .._errors import InvalidError, UnsupportedError
from .._gate import moe_gate
from .._options import Options
from ..nn import Scheme
from ..nn._experts import Arithmetic
from ._common import options_for
from ._methods import Chooser, ExpertsMethod, PackedLinearMethod, PlainLinearMethod, Settings, plain_parameter
from ._staging import Loader, Stored
from ._vllm_attention import serve_stores


@linear.register_weight_loader_v2_supported_method
class DgjitPlainLinearMethod(PlainLinearMethod, linear.UnquantizedLinearMethod):
    pass


@linear.register_weight_loader_v2_supported_method
class DgjitLinearMethod(PackedLinearMethod, linear.LinearMethodBase):
    def make_parameter(self, data: Tensor, stored: Stored | None, loader: Loader) -> Parameter:
        if stored is None:
            return plain_parameter(data, loader)
        n_dim = int(stored.is_transposed)
        how = {"data": data, "output_dim": n_dim, "input_dim": 1 - n_dim, "weight_loader": loader}
        parameter: Parameter = (
            ModelWeightParameter(**how)
            if stored.packed_rows == 1
            else PackedvLLMParameter(packed_dim=n_dim, packed_factor=stored.packed_rows, **how)
        )
        return parameter

    def rank(self, layer: Any) -> int:
        return int(layer.tp_rank)


def _arithmetic(moe: Any) -> Arithmetic:
    name, limit = moe.activation.value, moe.swiglu_limit or 0.0
    if name == "swigluoai":
        return {"activation": "swiglu_oai", "gating": "interleaved", "limit": 7.0}
    if name == "swigluoai_uninterleave" and moe.swiglu_beta == 1:
        return {"activation": "swiglu_oai", "limit": limit, "alpha": moe.swiglu_alpha or 1.0}
    if name == "swiglustep":
        return {"activation": "swiglustep", "limit": limit or 7.0}
    if name == "situ":
        linear_beta = max(moe.activation_situ_linear_beta or 0.0, 0.0)
        return {"activation": "situ", "beta": moe.activation_situ_beta, "linear_beta": linear_beta}
    if name == "silu" and moe.swiglu_alpha in (None, 1) and not moe.swiglu_beta:
        return {"activation": "silu", "limit": limit}
    if name in ("gelu", "gelu_tanh"):
        return {"activation": name}
    if name in ("silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul"):
        return {"activation": name.removesuffix("_no_mul"), "gating": "none"}
    raise UnsupportedError(f"their activation is {name}, with alpha {moe.swiglu_alpha} and beta {moe.swiglu_beta}")


class _Gate:
    """Stands in for a router's `_compute_routing`."""

    def __init__(self, router: Any, options: Options) -> None:
        self.router, self.options = router, options

    def gate(self, logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        router = self.router
        return moe_gate(
            logits.contiguous(),
            router.top_k,
            bias=getattr(router, "e_score_correction_bias", None),
            score=router.scoring_func,
            groups=getattr(router, "num_expert_group", 1),
            topk_groups=getattr(router, "topk_group", 0),
            renormalize=router.renormalize,
            routed_scaling_factor=getattr(router, "routed_scaling_factor", 1.0),
            scale_output=True,
            options=options,
        )

    def __call__(self, hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        weights, ids = self.gate(router_logits, self.options)
        if (is_padding := get_moe_padding_mask(len(ids))) is not None:
            ids.masked_fill_(is_padding[:, None], -1)
        return weights, ids


class DgjitMoEMethod(ExpertsMethod, FusedMoEMethodBase):
    bias_name = "bias"

    def __init__(self, chooser: Chooser, scheme: Scheme, layer: Any, prefix: str) -> None:
        moe = layer.moe_config
        FusedMoEMethodBase.__init__(self, moe)
        parallel = moe.moe_parallel_config
        obstacles = {
            "EPLB moves their weights": parallel.enable_eplb,
            "their tokens go through all-to-all kernels": parallel.use_all2all_kernels,
            "they have LoRA adapters": moe.is_lora_enabled,
            "shared or substituted experts are fused in": layer.expert_map_manager.num_fused_shared_experts
            or moe.require_partial_expert_execution,
            "they are padded": moe.intermediate_size_per_partition * parallel.tp_size != moe.intermediate_size,
        }
        self.plan(
            chooser,
            scheme,
            prefix,
            obstacles,
            # Kimi-K3 widens a rank's share for vLLM's kernels, and loads nothing into the rest.
            width=moe.intermediate_size_per_partition_unpadded or moe.intermediate_size_per_partition,
            tp_size=parallel.tp_size,
            topk=moe.experts_per_token,
            has_bias=moe.has_bias,
            arithmetic={**_arithmetic(moe), "weights_on_input": layer.apply_router_weight_on_input},
        )
        # The layer's runner, which holds its router, will be listed here.
        self.runners = get_current_vllm_config().compilation_config.static_forward_context

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, self.width

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def expert_map(self, layer: Any) -> Tensor | None:
        return None if layer.expert_map is None else layer.expert_map.int()

    def serve_router(self, layer: Any) -> None:
        router = getattr(self.runners.get(layer.layer_name), "router", None)
        is_usual = type(router) in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
        if not is_usual or any(getattr(router, name, None) is not None for name in ("_hash_indices_table", "bias_vl")):
            self.chooser.report.leave("routers", "they do more than score and rank")
            return
        gate = _Gate(router, self.settings.options)
        try:
            # Only the model knows which of these its logits have.
            for dtype in (self.dtype, torch.float32):
                logits = layer.dgjit.routed.l1.data.new_empty((1, self.moe.num_logical_experts), dtype=dtype)
                gate.gate(logits, self.settings.warming)
        except InvalidError as error:
            self.chooser.report.leave("routers", error)
            return
        vars(router)["_compute_routing"] = gate
        self.chooser.report.serve("routers")

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        y: Tensor = layer.dgjit(x, topk_ids, topk_weights)
        return y


def default_method(config: Any, layer: Any) -> Any:
    """For a checkpoint that vLLM has no config for. A quantized one may hold scales for the KV cache."""
    if isinstance(layer, linear.LinearBase):
        return linear.UnquantizedLinearMethod()
    has_scales = isinstance(layer, Attention) and config.get_quant_method.quantization.config
    return BaseKVCacheMethod(config) if has_scales else None


class VllmChooser(Chooser):
    engine = "vLLM"

    def __call__(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, linear.LinearBase):
            unquantized = linear.UnquantizedLinearMethod
            return self.for_linear(layer, prefix, unquantized, DgjitPlainLinearMethod, DgjitLinearMethod)
        if isinstance(layer, RoutedExperts):
            return self.for_experts(layer, prefix, DgjitMoEMethod)
        # Such a layer asks again once its weights are loaded, and only then has its backend.
        if isinstance(layer, MLAAttention) and hasattr(layer, "impl"):
            serve_stores(layer, self.settings())
        return self.engines_method(layer, prefix)

    def settings(self) -> Settings:
        config = get_current_vllm_config()
        if config.kernel_config.monokernel:
            raise UnsupportedError(
                "--monokernel reads weights in vLLM's own layout: leave out either it or --quantization dgjit"
            )
        # Without all-to-all kernels, an expert layer gets the tokens of every data-parallel rank.
        max_tokens = config.scheduler_config.max_num_batched_tokens * config.parallel_config.data_parallel_size
        is_dummy = config.load_config.load_format == "dummy"
        return Settings(options_for(bool(envs.VLLM_BATCH_INVARIANT)), max_tokens, is_dummy)

    def log(self, line: str) -> None:
        logging.getLogger("vllm.dgjit").info(line)
