"""Linear layers of a transformers model that run as one: a gated MLP's three, and attention's q, k and v."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._checkpoints import read_projection
from .._errors import InvalidError
from .._options import Options
from ..nn import Linear, Mlp, Scheme
from ..nn._expert_tensors import pack_projections
from ..nn._linear import without_bias
from ._transformers_layers import activation_of, adopt, is_copy

MLP_PARTS, ATTENTION_PARTS = ("gate_proj", "up_proj", "down_proj"), ("q_proj", "k_proj", "v_proj")
# Each calls the three projections once, on its input, and sets no attribute.
_ATTENTIONS = {
    "llama": "LlamaAttention",
    "mistral": "MistralAttention",
    "qwen2": "Qwen2Attention",
    "qwen3": "Qwen3Attention",
    "gpt_oss": "GptOssAttention",
}
_STACKED_SDPA = "_dgjit_stacked_sdpa"


class Part(NamedTuple):
    """A linear layer as the model made it, and the weights that it is to have."""

    module: Any
    scheme: Scheme
    tensors: Mapping[str, Tensor]


def parts_of(module: Module) -> tuple[str, ...]:
    """The names of its linear layers that may be fused."""
    if hasattr(module, "gate_proj") and is_copy(module, "llama", "LlamaMLP.forward"):
        return MLP_PARTS
    if hasattr(module, "q_proj") and any(is_copy(module, key, f"{name}.forward") for key, name in _ATTENTIONS.items()):
        return ATTENTION_PARTS
    return ()


class _Overlay:
    """Has the attributes `own`, and otherwise those of `under`."""

    def __init__(self, under: object, **own: object) -> None:
        self.under = under
        for name, value in own.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.under, name)


def _stacked_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    """Given a mask, transformers copies the whole cache for each query head of a group.

    With one new token, a group's heads can instead be so many queries of their one key head.
    """
    batch, heads, tokens, width = query.shape
    if tokens != 1 or mask is None or mask.shape[1] != 1:
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **keywords)  # type: ignore[no-any-return]
    stacked = query.reshape(batch, key.shape[1], -1, width)
    y = scaled_dot_product_attention(stacked, key, value, mask, keywords["dropout"], scale=keywords["scaling"])
    return y.reshape(batch, 1, heads, -1), None


ALL_ATTENTION_FUNCTIONS.register(_STACKED_SDPA, _stacked_sdpa)


class _Attention(Module):
    """Runs the model's own code on a view of the module, whose projections return their shares of one product."""

    config: Any
    qkv_proj: Linear
    qkv_sizes: list[int]
    own_forward: Callable[..., Any]

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        q, k, v = torch.split(self.qkv_proj(hidden_states), self.qkv_sizes, -1)
        config = self.config
        if config._attn_implementation == "sdpa":
            config = _Overlay(config, _attn_implementation=_STACKED_SDPA)
        view = _Overlay(self, config=config, q_proj=lambda _: q, k_proj=lambda _: k, v_proj=lambda _: v)
        return self.own_forward(view, hidden_states, *arguments, **keywords)


def _is_as_made(part: Part) -> bool:
    weights, module = read_projection(without_bias(part.tensors), part.scheme.format), part.module
    made = module.out_features, module.in_features, module.bias is not None
    return (weights.n, weights.k, "bias" in part.tensors) == made


def _fused(module: Any, parts: Sequence[Part], options: Options) -> Module | None:
    scheme, tensors = parts[0].scheme, [part.tensors for part in parts]
    sizes, is_mlp = [part.module.out_features for part in parts], parts_of(module) == MLP_PARTS
    # A projection that ended inside a block of scales would make all the blocks smaller.
    splits_block = any(size % scheme.block[0] for size in sizes[: 1 if is_mlp else 2])
    if splits_block or not all(part.scheme == scheme and _is_as_made(part) for part in parts):
        return None
    if is_mlp:
        if scheme.has_own_scales:
            return None
        activation, linears = activation_of(module), pack_projections(tensors[:2], tensors[2], scheme)
        return Mlp(linears, activation=activation, power_of_two=scheme.rounds_scales, options=options)
    module.qkv_proj = Linear.from_checkpoint(tensors, scheme, options=options)
    for name in ATTENTION_PARTS:
        delattr(module, name)
    adopt(module, _Attention, qkv_sizes=sizes, own_forward=type(module).forward)
    return module  # type: ignore[no-any-return]


def fuse(module: Module, parts: Sequence[Part], options: Options) -> Module | None:
    """What replaces the module, or None if its `parts_of` stay apart. A fault in one then shows under its own name."""
    try:
        return _fused(module, parts, options)
    except InvalidError:
        return None
