"""An expert layer on one GPU, and a dense MLP."""

from typing import TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._linear import mlp
from .._moe_layer import Activation, Experts, Gating, Precision, moe_layer
from .._options import DEFAULT, Options
from .._packing import Shard
from .._weights import PackedWeights
from ._layer import Layer


class Arithmetic(TypedDict, total=False):
    """Keywords of `dgjit.moe_layer`."""

    activation: Activation
    gating: Gating
    limit: float
    alpha: float
    beta: float
    linear_beta: float
    weights_on_input: bool
    power_of_two: bool


class _Linears(torch.nn.Module):
    """`Experts`, registered."""

    l1_bias: Tensor | None
    l2_bias: Tensor | None

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.l1: PackedWeights = experts.l1
        self.l2: PackedWeights = experts.l2
        self.register_buffer("l1_bias", experts.l1_bias)
        self.register_buffer("l2_bias", experts.l2_bias)
        self.precision: Precision = experts.precision

    def experts(self) -> Experts:
        return Experts(self.l1, self.l2, self.l1_bias, self.l2_bias, self.precision)


class Mlp(Layer):
    """`dgjit.mlp` as a module, for weights that are packed as shared experts are."""

    constant_weights = False
    """As in `Linear`."""

    def __init__(
        self,
        linears: Experts,
        *,
        activation: Activation = "silu",
        power_of_two: bool = False,
        options: Options = DEFAULT,
    ) -> None:
        super().__init__(options)
        self.linears, self.power_of_two = _Linears(linears), power_of_two
        self.activation: Activation = activation

    def _run(self, x: Tensor, options: Options) -> Tensor:
        y = mlp(
            x.reshape(-1, x.shape[-1]).contiguous(),
            self.linears.experts(),
            activation=self.activation,
            power_of_two=self.power_of_two,
            constant_weights=self.constant_weights,
            options=options,
        )
        return y.view(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        l1 = self.linears.l1
        self._run(l1.data.new_empty((1, l1.format.k), dtype=dtype), options)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


class ExpertLayer(Layer):
    """`dgjit.moe_layer` as a module, for `topk` slots a token. It takes that function's keywords.

    `expert_map` may be the `Shard` that `pack_experts` got as `experts`. The caller sums the ranks' results.
    """

    shared_gate: Tensor | None
    expert_map: Tensor | None

    def __init__(
        self,
        routed: Experts,
        topk: int,
        *,
        shared: Experts | None = None,
        shared_gate: Tensor | None = None,
        expert_map: Tensor | Shard | None = None,
        options: Options = DEFAULT,
        **arithmetic: Unpack[Arithmetic],
    ) -> None:
        super().__init__(options)
        if isinstance(expert_map, Shard):
            held = len(routed.l1.data)
            ids = torch.arange(held * expert_map.world_size, dtype=torch.int32, device=routed.l1.data.device)
            expert_map = torch.where(ids // held == expert_map.rank, ids % held, -1)
        self.routed, self.shared = _Linears(routed), shared and _Linears(shared)
        self.hold(shared_gate=shared_gate, expert_map=expert_map)
        self.topk, self.arithmetic = topk, arithmetic

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, options: Options) -> Tensor:
        # One type of ids and of weights, so that any router's output finds its kernels loaded.
        y = moe_layer(
            x.reshape(-1, x.shape[-1]).contiguous(),
            ids.reshape(-1, ids.shape[-1]).int().contiguous(),
            weights.reshape(-1, weights.shape[-1]).float().contiguous(),
            self.routed.experts(),
            shared=None if self.shared is None else self.shared.experts(),
            shared_gate=self.shared_gate,
            expert_map=self.expert_map,
            options=options,
            **self.arithmetic,
        )
        return y.view(x.shape)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns a tensor like x [..., H], given each token's expert ids and routing weights."""
        return self._run(x, ids, weights, self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        like = self.routed.l1.data
        x = like.new_empty((1, self.routed.l1.format.k), dtype=dtype)
        ids, weights = (like.new_empty((1, self.topk), dtype=each) for each in (torch.int32, torch.float32))
        self._run(x, ids, weights, options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in {"topk": self.topk, **self.arithmetic}.items())
