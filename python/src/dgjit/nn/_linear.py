"""A linear layer on 16-bit or packed weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._checkpoints import read_projection
from .._errors import InvalidError
from .._gemm import gemm
from .._linear import linear as packed_linear
from .._options import DEFAULT, Options
from .._packing import Share, shares_of, span_of
from .._quantize import quantize
from .._weights import PackedWeights
from ._layer import Layer
from ._schemes import PLAIN, Scheme

Tensors = Mapping[str, Tensor]


def linear(
    x: Tensor,
    weight: Tensor | PackedWeights,
    bias: Tensor | None = None,
    *,
    scheme: Scheme = PLAIN,
    input_scale: Tensor | None = None,
    constant_weights: bool = False,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns [..., N] of x's type for BF16 or FP16 x [..., K], which is first quantized as `scheme` says.

    `constant_weights` is the promise that `dgjit.gemm` takes.
    """
    a, a_scale = x.reshape(-1, x.shape[-1]).contiguous(), None
    if isinstance(weight, PackedWeights):
        if not scheme.has_own_scales:
            y = packed_linear(
                a,
                weight,
                bias,
                precision=scheme.precision,
                power_of_two=scheme.rounds_scales,
                constant_weights=constant_weights,
                options=options,
            )
            return y.view(*x.shape[:-1], y.shape[-1])
        if scheme.inputs == "static":
            a, a_scale = quantize(a, block="static", static_scale=input_scale, options=options)
        else:
            a, a_scale = quantize(a, block="token", scale_ub=scheme.scale_ub, options=options)
    y = gemm(
        a, weight, a_scale=a_scale, bias=bias, out_dtype=x.dtype, constant_weights=constant_weights, options=options
    )
    return y.view(*x.shape[:-1], y.shape[-1])


def fused_bias(projections: Sequence[Tensors], format: str, n_shard: Share | list[Share]) -> Tensor | None:
    """A rank's share of each projection's `bias`, [N] or [E, N], one after another. A missing one is zeros."""
    biases = [tensors.get("bias") for tensors in projections]
    given = next((bias for bias in biases if bias is not None), None)
    if given is None:
        return None
    parts = []
    for tensors, bias, share in zip(projections, biases, shares_of(n_shard, len(projections)), strict=True):
        weights = read_projection(without_bias(tensors), format)
        shape = (*weights.codes.shape[:-2], weights.n)
        if bias is not None and bias.shape != shape:
            raise InvalidError(f"bias.shape = {list(bias.shape)}: must be {list(shape)}")
        parts.append(
            (given.new_zeros(shape) if bias is None else bias).narrow(-1, *span_of("n_shard", share, weights.n))
        )
    return torch.cat(parts, -1)


def without_bias(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != "bias"}


def adds_bias(k_shard: Share) -> bool:
    """The ranks' results are summed, so only the one with the start of K adds it."""
    return k_shard is None or (k_shard.start if isinstance(k_shard, range) else k_shard.rank) == 0


def _static_scale(projections: Sequence[Tensors]) -> Tensor:
    """Fused projections share their input, so it gets the largest of their scales."""
    scales = [tensors.get("input_scale", tensors.get("activation_scale")) for tensors in projections]
    if any(scale is None for scale in scales):
        raise InvalidError("input_scale is missing: the scheme has a static scale for its inputs")
    return torch.cat([scale.float().flatten() for scale in scales if scale is not None]).amax().reshape(1, 1)


class Linear(Layer):
    """`linear` as a module. A `weight` that is a tensor is used as it is, and stays shared with its owner."""

    weight: Tensor | PackedWeights
    bias: Tensor | None
    input_scale: Tensor | None
    constant_weights = False
    """Set it only if no kernel that writes the weights can still run when the layer is called."""

    def __init__(
        self,
        weight: Tensor | PackedWeights,
        bias: Tensor | None = None,
        *,
        scheme: Scheme = PLAIN,
        input_scale: Tensor | None = None,
        options: Options = DEFAULT,
    ) -> None:
        super().__init__(options)
        if len(weight.shape) != 2:
            raise InvalidError(f"weight.shape = {list(weight.shape)}: must be [N, K]")
        self.out_features, self.in_features = weight.shape
        self.scheme = scheme
        self.hold(weight=weight, bias=bias, input_scale=input_scale)

    @staticmethod
    def from_checkpoint(
        tensors: Tensors | Sequence[Tensors],
        scheme: Scheme,
        *,
        n_shard: Share | list[Share] = None,
        k_shard: Share = None,
        options: Options = DEFAULT,
    ) -> "Linear":
        """Takes what `dgjit.pack_weights` does, and each projection's `bias` and `input_scale`."""
        projections = tensors if isinstance(tensors, Sequence) else [tensors]
        weight = scheme.pack([without_bias(each) for each in projections], n_shard=n_shard, k_shard=k_shard)
        bias = fused_bias(projections, scheme.format, n_shard) if adds_bias(k_shard) else None
        input_scale = _static_scale(projections) if scheme.inputs == "static" else None
        return Linear(weight, bias, scheme=scheme, input_scale=input_scale, options=options)

    def project(self, x: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        """For a caller that holds the bias itself."""
        return linear(
            x,
            self.weight,
            bias,
            scheme=self.scheme,
            input_scale=self.input_scale,
            constant_weights=self.constant_weights,
            options=options,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x, self.bias, self.options)

    def rehearse(self, dtype: torch.dtype, options: Options) -> None:
        self.project(self.weight.data.new_empty((1, self.in_features), dtype=dtype), self.bias, options)

    def extra_repr(self) -> str:
        scheme = self.scheme
        return f"{self.in_features}, {self.out_features}, weights={scheme.weights}, inputs={scheme.inputs}"
