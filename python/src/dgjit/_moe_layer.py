"""A whole expert layer on one GPU. docs/moe-layer.md has the arithmetic and the limits."""

from typing import Literal, NamedTuple

from torch import Tensor

from ._constants import DG, words_for
from ._errors import InvalidError, choose
from ._framework import backend
from ._options import DEFAULT, Options
from ._outputs import as_input, new_outputs
from ._weights import PackedWeights

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai", "swiglustep", "situ"]
Gating = Literal["halves", "interleaved", "none"]
Precision = Literal["default", "16_bit", "e4m3_block", "e4m3_token"]
ACTIVATIONS = words_for("DG_EXPERT_")
GATINGS = {"halves": 0, "interleaved": DG.LAYER_INTERLEAVED, "none": DG.LAYER_UNGATED}
PRECISIONS = words_for("DG_PRECISION_")


class Experts(NamedTuple):
    """The routed experts, [E, 2 I, H] and [E, H, I], or the shared ones, fused into [2 I, H] and [H, I].

    `precision` is that of both linears' inputs. The default is what the weights were packed or made for.
    """

    l1: PackedWeights
    l2: PackedWeights
    l1_bias: Tensor | None = None
    l2_bias: Tensor | None = None
    precision: Precision = "default"


def members_of(name: str, experts: Experts) -> tuple[Tensor | str | int | None, ...]:
    if not isinstance(experts, Experts):
        raise InvalidError(f"{name} is a {type(experts).__name__}: must be dgjit.Experts")
    l1, l2, l1_bias, l2_bias, precision = experts
    if not (isinstance(l1, PackedWeights) and isinstance(l2, PackedWeights)):
        raise InvalidError(
            f"{name} holds a {type(l1).__name__} and a {type(l2).__name__}: must hold two results of pack_weights"
        )
    # `.data` would pass through Module.__getattr__, which takes half a microsecond.
    first, second = l1._buffers["data"], l2._buffers["data"]
    return first, l1._word, second, l2._word, l1_bias, l2_bias, choose("precision", precision, PRECISIONS)


NO_EXPERTS = (None, None, None, None, None, None, 0)


def flags_of(gating: Gating, weights_on_input: bool, power_of_two: bool) -> int:
    return int(
        choose("gating", gating, GATINGS)
        + (DG.LAYER_WEIGHTS_ON_INPUT if weights_on_input else 0)
        + (DG.LAYER_POWER_OF_TWO_SCALES if power_of_two else 0)
    )


def moe_layer(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    routed: Experts,
    y: Tensor | None = None,
    *,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: Activation = "silu",
    gating: Gating = "halves",
    limit: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    linear_beta: float = 0.0,
    weights_on_input: bool = False,
    power_of_two: bool = False,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns y [T, H]: each token's experts' results times their FP32 weights, plus the shared experts' result.

    `y` may be `x`. A slot whose id names no expert, after the int32 `expert_map` if there is one, adds nothing.
    `shared_gate` is [H], and sigmoid(x @ shared_gate) multiplies the shared result.

    `gating` says where the first linear has its gate and up rows. `limit` clamps both. `alpha` belongs to
    "swiglu_oai", and `beta` and `linear_beta` to "situ". For each of the four, 0 means the usual value, or none.
    With `power_of_two`, the scales of E4M3 inputs are rounded up.
    """
    if y is None:
        (y,) = new_outputs(as_input, x)
    backend().moe_layer(
        options.code,
        x,
        topk_idx,
        topk_weights,
        y,
        *members_of("routed", routed),
        *(NO_EXPERTS if shared is None else members_of("shared", shared)),
        shared_gate,
        expert_map,
        choose("activation", activation, ACTIVATIONS),
        limit,
        alpha,
        beta,
        linear_beta,
        flags_of(gating, weights_on_input, power_of_two),
    )
    return y
