"""PyTorch modules that run a checkpoint's layers on dgjit. docs/nn.md is the manual."""

from ._expert_tensors import pack_experts
from ._experts import ExpertLayer, Mlp
from ._layer import Layer, warmup
from ._linear import Linear, linear
from ._quantization import Quantization
from ._router import Router
from ._schemes import PLAIN, Scheme

__all__ = [
    "PLAIN",
    "ExpertLayer",
    "Layer",
    "Linear",
    "Mlp",
    "Quantization",
    "Router",
    "Scheme",
    "linear",
    "pack_experts",
    "warmup",
]
