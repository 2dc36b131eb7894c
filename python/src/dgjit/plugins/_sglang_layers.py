"""SGLang's linear layers, expert layers, gate, top-k and KV-cache stores on dgjit."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from sglang.srt.layers.linear import LinearBase, get_group_rank_size
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase, QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, get_schedule
from torch import Tensor
from torch.nn import Parameter
from transformers.utils import cached_file

from .._errors import InvalidError, UnsupportedError
from .._moe_layer import Gating
from .._sglang import fused_store_cache, moe_fused_gate
from ..nn import Quantization, Scheme
from ..nn._experts import Arithmetic
from ..nn._schemes import TENSOR, WHOLE
from ._common import ConfigFacts, options_for
from ._methods import (
    REFUSALS,
    Chooser,
    ExpertsMethod,
    PackedLinearMethod,
    PlainLinearMethod,
    Settings,
    plain_parameter,
)
from ._sglang_topk import KERNELS
from ._staging import Loader, Stored
from .sglang import CACHE_VARIABLE, USERS_CACHE_VARIABLE, hook

_logger = logging.getLogger("sglang.dgjit")


@contextmanager
def _users_cache() -> Iterator[None]:
    """dgjit reads the variable in its first call. SGLang and its DeepGEMM go on with their own folder."""
    own, users = os.getenv(CACHE_VARIABLE, ""), os.getenv(USERS_CACHE_VARIABLE)
    os.environ[CACHE_VARIABLE] = users or own
    try:
        yield
    finally:
        os.environ[CACHE_VARIABLE] = own


class _InUsersCache:
    def process_weights_after_loading(self, layer: Any) -> None:
        with _users_cache():
            super().process_weights_after_loading(layer)  # type: ignore[misc]


class DgjitPlainLinearMethod(_InUsersCache, PlainLinearMethod, UnquantizedLinearMethod):
    pass


def _keep_both_scales(fuse: Callable[..., Tensor], name: str, *, q_a: Tensor, kv_a: Tensor, **more: Any) -> Tensor:
    """Of two scalars, SGLang passes on the query's alone. The other goes along for `_loader_of_both`."""
    fused = fuse(name, q_a=q_a, kv_a=kv_a, **more)
    if fused.ndim == 0:
        vars(fused)["dgjit_both"] = torch.stack((q_a, kv_a))
    return fused


def _loader_of_both(loader: Loader, query_rows: int) -> Loader:
    def load(param: Parameter, loaded_weight: Tensor) -> None:
        scales = vars(loaded_weight).get("dgjit_both", loaded_weight)
        if scales.numel() == 2:
            loader(param, scales.flatten()[0])
            param.data[query_rows:] = scales.flatten()[1].item()
        else:
            loader(param, scales)

    return load


class DgjitLinearMethod(_InUsersCache, PackedLinearMethod, LinearMethodBase):
    chooser: "SglangChooser"

    def _query_rows(self) -> int:
        """Latent attention declares two fused projections as one, though each may have a scale for its tensor."""
        has_tensor_scale = self.given.weights == "nvfp4" or self.given.block == TENSOR
        return self.chooser.q_lora_rank if has_tensor_scale and self.name.endswith(".fused_qkv_a_proj_with_mqa") else 0

    def projections(self, sizes: Sequence[int]) -> list[int]:
        query_rows = self._query_rows()
        return [query_rows, sum(sizes) - query_rows] if query_rows else list(sizes)

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        super().create_weights(layer, *arguments, **keywords)
        # GLM-4's code asks for the type of `weight`, whatever the format calls its codes.
        if not hasattr(layer, "weight"):
            vars(layer)["weight"] = next(iter(self.staging.parameters.values())).data.new_empty((0, 0))

    def make_parameter(self, data: Tensor, stored: Stored | None, loader: Loader) -> Parameter:
        if stored is None:
            return plain_parameter(data, loader)
        if stored.rows == WHOLE and (query_rows := self._query_rows()):
            loader = _loader_of_both(loader, query_rows)
        n_dim = int(stored.is_transposed)
        packing = {"packed_dim": n_dim, "pack_factor": stored.packed_rows} if stored.packed_rows > 1 else {}
        return plain_parameter(data, loader, output_dim=n_dim, input_dim=1 - n_dim, **packing)

    def rank(self, layer: Any) -> int:
        return int(get_group_rank_size(layer.tp_group)[0])


def _arithmetic(runner: Any) -> Arithmetic:
    name, alpha, limit = runner.activation, runner.gemm1_alpha, runner.gemm1_clamp_limit
    if not runner.is_gated:
        if name in ("silu", "gelu", "relu2") and limit is None:
            return {"activation": name, "gating": "none"}
    elif name == "silu" and alpha is not None:
        if runner.gemm1_beta in (None, 1):
            gating: Gating = "interleaved" if runner.gate_up_interleaved else "halves"
            return {"activation": "swiglu_oai", "gating": gating, "alpha": alpha, "limit": limit or 0.0}
    elif name == "silu":
        return {"activation": "swiglustep", "limit": limit} if limit else {"limit": runner.swiglu_limit or 0.0}
    elif name == "situ":
        return {"activation": "situ", "beta": alpha or 4.0, "linear_beta": limit or 0.0}
    elif name in ("gelu", "gelu_tanh"):
        return {"activation": name}
    raise UnsupportedError(f"their activation is {name}, with alpha {alpha} and limit {limit}")


class DgjitMoEMethod(_InUsersCache, ExpertsMethod, FusedMoEMethodBase):
    bias_name = "weight_bias"

    def __init__(self, chooser: Chooser, scheme: Scheme, layer: Any, prefix: str) -> None:
        super().__init__()
        runner, moe = layer.moe_runner_config, get_exec().moe
        moves = moe.enable_eplb or moe.elastic_ep_backend or moe.enable_paged_experts or moe.kt_weight_path
        obstacles = {
            "the engine moves their weights": moves or get_parallel().dwdp_size > 1,
            "their tokens go through all-to-all kernels": not get_moe_a2a_backend().is_none(),
            "LoRA is on": get_lora().enable_lora,
            "FlashInfer runs them": layer.use_flashinfer_trtllm_moe
            or layer.use_flashinfer_mxfp4_moe
            or layer.enable_flashinfer_cutlass_moe,
            "the model wants each slot's result": runner.no_combine or runner.use_tp_all_gather_activation,
            "they have biases, and are not MXFP4": layer.with_bias and scheme.format != "mxfp4",
        }
        self.plan(
            chooser,
            scheme,
            prefix,
            obstacles,
            width=layer.intermediate_size_per_partition,
            tp_size=layer.moe_tp_size,
            topk=layer.top_k,
            has_bias=layer.with_bias,
            arithmetic={**_arithmetic(runner), "weights_on_input": runner.apply_router_weight_on_input},
        )

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.factor = moe_runner_config.routed_scaling_factor or 1.0

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing = dispatch_output.topk_output
        y = layer.dgjit(dispatch_output.hidden_states, routing.topk_ids, routing.topk_weights)
        return StandardCombineInput(hidden_states=y if self.factor == 1 else y.mul_(self.factor))


class SglangChooser(Chooser):
    engine = "SGLang"
    q_lora_rank, is_dummy = 0, False

    def __call__(self, layer: Any, prefix: str) -> Any:
        # A bare LinearBase is how SGLang asks whether a name is quantized, and it never gets weights.
        if isinstance(layer, LinearBase) and type(layer) is not LinearBase:
            return self.for_linear(layer, prefix, UnquantizedLinearMethod, DgjitPlainLinearMethod, DgjitLinearMethod)
        if isinstance(layer, FusedMoE):
            return self.for_experts(layer, prefix, DgjitMoEMethod)
        return self.engines_method(layer, prefix)

    def settings(self) -> Settings:
        schedule = get_schedule()
        max_tokens = max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens) * get_parallel().attn_dp_size
        options = options_for(get_exec().deterministic.enable_deterministic_inference)
        return Settings(options, max_tokens, self.is_dummy)

    def log(self, line: str) -> None:
        _logger.info(line)


class DgjitConfig(ConfigFacts, QuantizationConfig):
    """For a checkpoint that SGLang has no config for, such as one with 16-bit weights."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """For the layers that dgjit leaves. Each instance's chooser hides this."""
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return SglangChooser(cls(), Quantization(config), is_engines=False).config

    def can_fuse_shared_expert(self) -> bool:
        """A quantized checkpoint may store it in another format than the routed experts."""
        return not cast(Chooser, self.get_quant_method).quantization.config

    def get_scaled_act_names(self) -> list[str]:
        return []


def _ours_first(ours: Callable[..., Any], most_positional: int) -> Callable[..., Any]:
    """A hook that leaves SGLang the calls that `ours` does not serve. Beyond `most_positional`, the orders differ."""

    def around(own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) <= most_positional:
            with suppress(InvalidError):
                return ours(*arguments, **keywords)
        return own(*arguments, **keywords)

    return around


def _biased_grouped_topk(
    *,
    gating_output: Tensor,
    correction_bias: Tensor,
    topk: int,
    hidden_states: Tensor,
    apply_routed_scaling_factor_on_output: bool | None = False,
    dp_pad_rows: object = None,
    **how: Any,
) -> tuple[Tensor, Tensor]:
    """For the usual sizes SGLang has other kernels than `moe_fused_gate`. It masks the padding rows afterwards."""
    scales = bool(apply_routed_scaling_factor_on_output)
    return moe_fused_gate(gating_output, correction_bias, topk, apply_routed_scaling_factor_on_output=scales, **how)


def _quantization_of(model_config: Any) -> Quantization:
    found = Quantization.from_model_config(model_config.hf_config.to_dict())
    if not found.config and model_config.quantization:
        # SGLang found ModelOpt's file, which is all that it looks for beside a config.
        path = cached_file(model_config.model_path, "hf_quant_config.json", revision=model_config.revision)
        found = Quantization(json.loads(Path(path).read_bytes()))
    if model_config.is_fp4_experts:
        found.expert_dtype = "fp4"
    return found


def config_for(model_config: Any, load_config: Any, engines_config: Callable[[], Any]) -> Any:
    """The config to build the model with."""
    hook("sglang.kernels.ops.moe.moe_fused_gate.moe_fused_gate", _ours_first(moe_fused_gate, 8))
    hook("sglang.srt.layers.moe.topk.biased_grouped_topk", _ours_first(_biased_grouped_topk, 0))
    hook("sglang.kernels.ops.attention.dsv4.attn.fused_store_cache", _ours_first(fused_store_cache, 3))
    for ours, most_positional in KERNELS.items():
        hook(f"sglang.kernels.ops.attention.dsv4.topk.{ours.__name__}", _ours_first(ours, most_positional))
    q_lora_rank = getattr(model_config.hf_text_config, "q_lora_rank", None) or 0
    if q_lora_rank:
        hook("sglang.srt.models.deepseek_common.utils.fuse_qkv_a_proj_tensors", _keep_both_scales)
    HookRegistry.apply_hooks()
    quantization = _quantization_of(model_config)
    try:
        own = engines_config()
    except REFUSALS as error:
        _logger.debug("SGLang's own %s refuses the checkpoint: %s", model_config.quantization, error)
        own = None
    chooser = SglangChooser(own or DgjitConfig(), quantization, is_engines=own is not None)
    chooser.q_lora_rank, chooser.is_dummy = q_lora_rank, load_config.load_format == "dummy"
    return chooser.config
