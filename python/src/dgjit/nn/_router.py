"""A router: a small linear layer and the gate."""

from typing import TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._errors import InvalidError
from .._gate import Score, moe_router
from .._options import DEFAULT, Options
from ._layer import Layer


class Ranking(TypedDict, total=False):
    """Keywords of `dgjit.moe_router`."""

    score: Score
    groups: int
    topk_groups: int
    renormalize: bool
    routed_scaling_factor: float


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    topk: int,
    ranking: Ranking,
    options: Options,
    *,
    logits: Tensor | None = None,
    constant_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the routing weights and the ids, and fills any FP32 `logits`."""
    return moe_router(
        x.reshape(-1, x.shape[-1]).contiguous(),
        weight,
        topk,
        bias=selection_bias,
        logit_bias=bias,
        scale_output=True,
        constant_weights=constant_weights,
        logits=logits,
        options=options,
        **ranking,
    )


class Router(Layer):
    """Chooses `topk` experts for each token, from a 16-bit `weight` [E, H] and its `bias`.

    `selection_bias` is `dgjit.moe_router`'s bias, and `ranking` has its other keywords. Every routing weight is
    multiplied by `routed_scaling_factor`.
    """

    weight: Tensor
    bias: Tensor | None
    selection_bias: Tensor | None
    constant_weights = False
    """As in `Linear`."""

    def __init__(
        self,
        weight: Tensor,
        topk: int,
        *,
        bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        options: Options = DEFAULT,
        **ranking: Unpack[Ranking],
    ) -> None:
        super().__init__(options)
        if weight.ndim != 2:
            raise InvalidError(f"weight.shape = {list(weight.shape)}: must be [E, H]")
        self.hold(weight=weight, bias=bias, selection_bias=selection_bias)
        self.topk, self.ranking = topk, ranking

    def _run(self, x: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        return route(
            x,
            self.weight,
            self.bias,
            self.selection_bias,
            self.topk,
            self.ranking,
            options,
            constant_weights=self.constant_weights,
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns FP32 weights and int32 ids, each [T, topk], for the T tokens of x [..., H]."""
        return self._run(x, self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        self._run(self.weight.new_empty((1, self.weight.shape[1]), dtype=dtype), options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in {"topk": self.topk, **self.ranking}.items())
