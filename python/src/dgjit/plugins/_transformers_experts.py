"""A transformers model's experts on dgjit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear
from transformers.integrations.moe import _default_apply_gate

from .._errors import InvalidError, UnsupportedError
from .._moe_layer import Experts
from .._options import Options
from ..nn import ExpertLayer, Scheme, pack_experts
from ..nn._experts import Arithmetic
from ._transformers_layers import activation_of, adopt, is_copy


def _is_llama4s(module: Module) -> bool:
    """Those follow no `experts_implementation`: their block gives every token to every expert."""
    return hasattr(module, "expert_dim") and is_copy(module, "llama4", "Llama4TextExperts.forward")


def _is_transposed(experts: Any) -> bool:
    return _is_llama4s(experts) or experts.is_transposed


def is_experts(module: Module) -> bool:
    """Whether it follows `experts_implementation`, or is Llama-4's."""
    return hasattr(module, "is_concatenated") or _is_llama4s(module)


def _clamped_step(experts: Any) -> Arithmetic:
    if activation_of(experts) != "silu":
        raise UnsupportedError(f"they clamp the result of {type(experts.act_fn).__name__}")
    return {"activation": "swiglustep", "limit": experts.limit}


_GATES: dict[tuple[str, str], Callable[[Any], Arithmetic]] = {
    ("gpt_oss", "GptOssExperts"): lambda experts: {
        "activation": "swiglu_oai",
        "gating": "interleaved",
        "alpha": experts.alpha,
        "limit": experts.limit,
    },
    ("deepseek_v4", "DeepseekV4Experts"): lambda experts: {
        "activation": activation_of(experts),
        "limit": experts.limit,
    },
    ("glm5_next", "Glm5NextTextExperts"): lambda experts: {"limit": experts.swiglu_limit},
    ("minimax_m3_vl", "MiniMaxM3VLExperts"): lambda experts: {
        "activation": "swiglu_oai",
        "alpha": experts.swiglu_alpha,
        "limit": experts.swiglu_limit,
    },
    ("step3p7", "Step3p7Experts"): _clamped_step,
}


def arithmetic_of(experts: Any) -> Arithmetic:
    if _is_llama4s(experts):
        return {"activation": activation_of(experts), "weights_on_input": True}
    if not experts.has_gate:
        return {"activation": activation_of(experts), "gating": "none"}
    if type(experts)._apply_gate is _default_apply_gate:
        return {"activation": activation_of(experts)}
    for (model, name), read in _GATES.items():
        if is_copy(experts, model, f"{name}._apply_gate"):
            return read(experts)
    raise UnsupportedError(f"{type(experts).__name__} has a gate of its own")


class DgjitExperts(ExpertLayer):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights)


class _Llama4Block(Module):
    """Gives each token only to its own experts. They apply its weights to their inputs."""

    top_k: int
    router: Any
    experts: DgjitExperts
    shared_expert: Module

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        logits = linear(x, self.router.weight)
        best = logits.topk(self.top_k)
        return self.experts(x, best.indices, best.values.float().sigmoid()) + self.shared_expert(x), logits


def _own_tensors(experts: Any) -> dict[str, Tensor]:
    tensors = {name: tensor.data for name, tensor in experts.named_parameters(recurse=False)}
    return {
        name: tensor.mT.contiguous() if _is_transposed(experts) and tensor.ndim == 3 else tensor
        for name, tensor in tensors.items()
    }


def _check_shapes(experts: Any, packed: Experts) -> None:
    for name, weights in (
        ("gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj", packed.l1),
        ("down_proj", packed.l2),
    ):
        own = getattr(experts, name)
        if weights.shape != (shape := tuple((own.mT if _is_transposed(experts) else own).shape)):
            raise InvalidError(f"{name} has the weights {list(weights.shape)}: the model needs {list(shape)}")


def _topk(experts: Any, block: Any) -> int:
    """Only the warm-up uses it."""
    if _is_llama4s(experts):
        return int(block.top_k)
    sizes = (
        getattr(experts.config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    )
    return next((size for size in sizes if isinstance(size, int)), 1)


def new_experts(
    experts: Any,
    block: Any,
    tensors: Mapping[str, Tensor] | None,
    scheme: Scheme,
    device: torch.device,
    options: Options,
) -> Module:
    """Without `tensors`, from the module's own weights. `block` is its parent, and is made to call the result."""
    if tensors and "down_proj" in tensors and _is_llama4s(experts):
        raise UnsupportedError("down_proj holds the codes of all experts, transposed: each must have its own tensors")
    arithmetic = arithmetic_of(experts)
    interleaved = arithmetic.get("gating") == "interleaved"
    packed = pack_experts(tensors or _own_tensors(experts), scheme, interleaved=interleaved, device=device)
    _check_shapes(experts, packed)
    if _is_llama4s(experts):
        adopt(block, _Llama4Block)
    arithmetic["power_of_two"] = scheme.power_of_two
    layer = DgjitExperts(packed, _topk(experts, block), options=options, **arithmetic)
    vars(layer)["num_experts"] = len(packed.l1.data)
    return layer
