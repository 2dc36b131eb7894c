"""Which of a transformers model's modules run on dgjit, and how.

transformers repeats a layer's code in each model that has it. So a module is known by the code of its method, which
finds every copy and mistakes no variant for one.
"""

from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from .._errors import UnsupportedError
from .._moe_layer import Activation
from .._options import Options
from .._quantize import rms_norm
from ..nn import Layer, linear
from ..nn._router import Ranking, route
from ._common import is_plain_matrix

_LONGEST_NORM = 32768
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}


def _fingerprint(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


@cache
def _original(model: str, method: str) -> object:
    return _fingerprint(attrgetter(method)(import_module(f"transformers.models.{model}.modeling_{model}")))


def is_copy(module: Module, model: str, method: str) -> bool:
    """Whether the module has the code of `method`, such as "LlamaRMSNorm.forward", of that model."""
    return _fingerprint(getattr(type(module), method.partition(".")[2], None)) == _original(model, method)


class _Linear(Layer):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != self.weight.dtype:
            return super().forward(input)  # type: ignore[no-any-return]
        return linear(input, self.weight, self.bias, options=self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        linear(self.weight.new_empty((1, self.weight.shape[1])), self.weight, self.bias, options=options)


class GroupedLinear(torch.nn.ModuleList):
    """Gives each of the G groups of x [..., G, K] a linear layer of its own."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(group) for layer, group in zip(self, x.unbind(-2), strict=True)], -2)


def is_grouped_linear(module: Module) -> bool:
    return hasattr(module, "n_groups") and is_copy(module, "deepseek_v4", "DeepseekV4GroupedLinear.forward")


class _Norm(Layer):
    weight: Tensor
    variance_epsilon: float

    def _run(self, x: Tensor, options: Options) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return rms_norm(rows, self.weight, epsilon=self.variance_epsilon, options=options).view(x.shape)

    def forward(self, hidden_states: Tensor) -> Tensor:
        # A compiler fuses the norm into the residual sum before it, or the rotation after it.
        if hidden_states.dtype != self.weight.dtype or is_compiling():
            return super().forward(hidden_states)  # type: ignore[no-any-return]
        return self._run(hidden_states, self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        self._run(self.weight.new_empty((1, len(self.weight))), options)


class _Router(Layer):
    weight: Tensor
    top_k: int
    ranking: Ranking

    def _run(self, x: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
        bias, selection_bias = getattr(self, "bias", None), getattr(self, "e_score_correction_bias", None)
        logits = x.new_empty(size=(x.numel() // x.shape[-1], len(self.weight)), dtype=torch.float32)
        return logits, *route(x, self.weight, bias, selection_bias, self.top_k, self.ranking, options, logits=logits)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._run(hidden_states, self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        self._run(self.weight.new_empty((1, self.weight.shape[1])), options)


@cache
def _subclass(ours: type, theirs: type) -> type:
    return type(f"Dgjit{theirs.__name__}", (ours, theirs), {})


def adopt(module: Any, ours: type, **attributes: object) -> None:
    """The module keeps its parameters and remains of its class, which tied weights and output recorders rely on."""
    module.__class__ = _subclass(ours, module.__class__)
    vars(module).update(attributes)


def _routing(router: Any) -> Ranking | None:
    if is_copy(router, "qwen3_moe", "Qwen3MoeTopKRouter.forward"):
        return {"score": "softmax", "renormalize": router.norm_topk_prob}
    if is_copy(router, "gpt_oss", "GptOssTopKRouter.forward"):
        return {"score": "softmax"}
    if is_copy(router, "deepseek_v3", "DeepseekV3TopkRouter.forward"):
        return {
            "score": "sigmoid",
            "groups": router.num_group,
            "topk_groups": router.topk_group,
            "renormalize": router.norm_topk_prob,
            "routed_scaling_factor": router.routed_scaling_factor,
        }
    return None


def adopt_16_bit(module: Module, options: Options) -> str | None:
    """Moves a linear layer, a norm or a router with 16-bit weights to dgjit, and returns which it was."""
    weight = getattr(module, "weight", None)
    if isinstance(module, Layer) or not isinstance(weight, Tensor):
        return None
    if type(module) is torch.nn.Linear and is_plain_matrix(weight):
        adopt(module, _Linear, options=options)
        return "16-bit linears"
    if hasattr(module, "top_k") and is_plain_matrix(weight) and (ranking := _routing(module)):
        adopt(module, _Router, options=options, ranking=ranking)
        return "routers"
    is_row = is_plain_matrix(weight[None]) and len(weight) <= _LONGEST_NORM
    if is_row and hasattr(module, "variance_epsilon") and is_copy(module, "llama", "LlamaRMSNorm.forward"):
        adopt(module, _Norm, options=options)
        return "norms"
    return None


def activation_of(module: Any) -> Activation:
    name = type(module.act_fn).__name__
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"their activation is {name}")
    return _ACTIVATIONS[name]
