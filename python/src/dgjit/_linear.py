"""A linear layer, or a dense MLP, in one call. docs/linear.md has the arithmetic."""

from typing import Literal, overload

import torch
from torch import Tensor

from ._constants import DG
from ._errors import InvalidError, choose
from ._framework import backend
from ._moe_layer import ACTIVATIONS, PRECISIONS, Activation, Experts, Gating, Precision, flags_of, members_of
from ._options import DEFAULT, Options
from ._outputs import Layouts, as_input, contiguous, new_outputs
from ._weights import PackedWeights

OutputScales = Literal["1x128", "token"]
_SCALE_COLUMNS = {"1x128": 128, "token": 1 << 30}


def _output(x: Tensor, columns: int, quantize: OutputScales | None) -> Layouts:
    return contiguous((*x.shape[:-1], columns), x.dtype if quantize is None else torch.float8_e4m3fn)


def _scales(x: Tensor, columns: int, quantize: OutputScales) -> Layouts:
    """Column by column, in whole quads, as a GEMM reads them fastest."""
    rows, count = x.shape[0], -(-columns // choose("quantize", quantize, _SCALE_COLUMNS))
    return (((rows, count), torch.float32, (1, -(-rows // 4) * 4)),)


@overload
def linear(
    x: Tensor,
    weights: PackedWeights,
    bias: Tensor | None = None,
    y: Tensor | None = None,
    *,
    precision: Precision = "default",
    activation: Activation | None = None,
    gating: Gating = "halves",
    limit: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    linear_beta: float = 0.0,
    quantize: None = None,
    power_of_two: bool = False,
    constant_weights: bool = False,
    options: Options = DEFAULT,
) -> Tensor: ...
@overload
def linear(
    x: Tensor,
    weights: PackedWeights,
    bias: Tensor | None = None,
    y: Tensor | None = None,
    *,
    precision: Precision = "default",
    activation: Activation | None = None,
    gating: Gating = "halves",
    limit: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    linear_beta: float = 0.0,
    quantize: OutputScales,
    power_of_two: bool = False,
    constant_weights: bool = False,
    options: Options = DEFAULT,
) -> tuple[Tensor, Tensor]: ...
def linear(
    x: Tensor,
    weights: PackedWeights,
    bias: Tensor | None = None,
    y: Tensor | None = None,
    *,
    precision: Precision = "default",
    activation: Activation | None = None,
    gating: Gating = "halves",
    limit: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    linear_beta: float = 0.0,
    quantize: OutputScales | None = None,
    power_of_two: bool = False,
    constant_weights: bool = False,
    options: Options = DEFAULT,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns y [M, N] = activation(x [M, K] times weights transposed + bias), of x's type, BF16 or FP16.

    x is first brought to `precision`: by default, what the weights were packed or made for. A gated activation halves
    the weights' rows. It, its parameters and `power_of_two` are as in `moe_layer`. With `quantize`, y is E4M3 and is
    returned with its FP32 scales. `constant_weights` is as in `gemm`.
    """
    if type(weights) is not PackedWeights:
        raise InvalidError(f"weights is a {type(weights).__name__}: must be a result of pack_weights")
    flags = DG.LINEAR_CONSTANT_WEIGHTS if constant_weights else 0
    columns, function = weights._format.n, 0
    if activation is not None:
        flags += DG.LINEAR_ACTIVATED + flags_of(gating, False, False)
        function = choose("activation", activation, ACTIVATIONS)
        columns //= 1 if gating == "none" else 2
    if y is None:
        (y,) = new_outputs(_output, x, columns, quantize)
    scales = None if quantize is None else new_outputs(_scales, x, columns, quantize)[0]
    backend().linear(
        options.code,
        x,
        weights._buffers["data"],
        weights._word,
        None,
        None,
        bias,
        None,
        choose("precision", precision, PRECISIONS),
        y,
        scales,
        function,
        limit,
        alpha,
        beta,
        linear_beta,
        flags + (DG.LAYER_POWER_OF_TWO_SCALES if power_of_two else 0),
    )
    return y if scales is None else (y, scales)


def mlp(
    x: Tensor,
    linears: Experts,
    y: Tensor | None = None,
    *,
    activation: Activation = "silu",
    gating: Gating = "halves",
    limit: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    linear_beta: float = 0.0,
    power_of_two: bool = False,
    constant_weights: bool = False,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns y [M, H] = l2(activation(l1(x))), for weights [2 I, H] and [H, I]. The options are those of `linear`."""
    if y is None:
        (y,) = new_outputs(as_input, x)
    flags = DG.LINEAR_ACTIVATED + (DG.LINEAR_CONSTANT_WEIGHTS if constant_weights else 0)
    backend().linear(
        options.code,
        x,
        *members_of("linears", linears),
        y,
        None,
        choose("activation", activation, ACTIVATIONS),
        limit,
        alpha,
        beta,
        linear_beta,
        flags + flags_of(gating, False, power_of_two),
    )
    return y
