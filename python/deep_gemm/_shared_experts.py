"""Mega MoE's shared experts: a dense MLP on the buffer's tokens, with weights in the engines' order (docs/moe.md)."""

import torch
from torch import Tensor

from dgjit import InvalidError, Options, UnsupportedError, gemm, swiglu_quantize
from dgjit._renaming import renames

from ._recipes import BLOCKS, Pair, unpack

_BLOCK = 128  # Of scales, along both dimensions.
_RUN = 8  # This many gate rows alternate with as many up rows.


def _checked(name: str, pair: Pair | None, rows: int, k: int) -> tuple[Tensor, Tensor]:
    weights, scales = unpack(name, pair)
    if not (isinstance(weights, Tensor) and isinstance(scales, Tensor)):
        raise InvalidError(f"{name} holds {type(weights)} and {type(scales)}: must be a pair of tensors")
    if weights.dtype != torch.float8_e4m3fn or scales.dtype not in (torch.float32, torch.int32):
        raise UnsupportedError(
            f"{name} is {weights.dtype} with scales of {scales.dtype}: must be E4M3, with FP32 or packed UE8M0 scales"
        )
    wanted = [rows, k], [rows // _BLOCK if scales.dtype == torch.float32 else rows, k // _BLOCK]
    if (list(weights.shape), list(scales.shape)) != wanted:
        raise InvalidError(
            f"{name} is {list(weights.shape)} with scales of {list(scales.shape)}: must be {wanted[0]} with "
            f"{wanted[1]}, for the buffer's hidden, intermediate_hidden and num_shared_experts"
        )
    return weights, scales


def _row_for_row(scales: Tensor, is_l1: bool) -> Tensor:
    """Scales in the order of the stored rows, column-major. They are made for each call, as engines reload in place."""
    if scales.dtype == torch.int32:
        return torch.unflatten(scales.mT, 1, (-1, 32, 4)).transpose(2, 3).flatten(1).mT
    if not is_l1:
        return scales
    # Stored rows alternate between a block of the gate and one of the up half, so each row needs its own scale.
    pairs = torch.unflatten(scales.mT, 1, (2, -1)).mT
    return pairs[:, :, None, :, None].expand(-1, -1, _BLOCK // _RUN, -1, _RUN).flatten(1).mT


def _product(a: Pair, b: Pair, options: Options) -> Tensor:
    return gemm(a[0], b[0], a_scale=a[1], b_scale=b[1], a_block=BLOCKS, b_block=BLOCKS, options=options)


_first_linear = renames(b="shared_l1_weights[0]", b_scale="shared_l1_weights[1]")(_product)
_second_linear = renames(b="shared_l2_weights[0]", b_scale="shared_l2_weights[1]")(_product)


def shared_result(
    x: Pair, l1: Pair | None, l2: Pair | None, width: int, limit: float | None, options: Options
) -> Tensor:
    """Returns BF16 [T, hidden] for E4M3 tokens and their scales. `width` is that of all shared experts together."""
    hidden = x[0].shape[1]
    l1_weights, l1_scales = _checked("shared_l1_weights", l1, 2 * width, hidden)
    l2_weights, l2_scales = _checked("shared_l2_weights", l2, hidden, width)
    sums = _first_linear(x, (l1_weights, _row_for_row(l1_scales, is_l1=True)), options)
    gate_then_up = torch.unflatten(sums, 1, (-1, 2, _RUN)).transpose(1, 2).flatten(1)
    activated = swiglu_quantize(gate_then_up, limit=limit, options=options)
    return _second_linear(activated, (l2_weights, _row_for_row(l2_scales, is_l1=False)), options)
