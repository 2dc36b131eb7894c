"""What vLLM and SGLang call on Hopper around Mega MoE, whose weights they put in order themselves."""

from __future__ import annotations

import torch
from torch import Tensor

from dgjit import InvalidError, UnsupportedError, quantize
from dgjit._moe import buffer_with
from dgjit._quantize import as_words, pack_codes
from dgjit._renaming import renames

from . import _settings
from ._recipes import Pair, unpack

__all__ = [
    "mega_moe_pre_dispatch_sm90",
    "relayout_fp4_weights_for_sm90_mega_moe",
    "requantize_fp8_weights_for_sm90_mega_moe",
    "transform_fp4_sf_for_sm90_mega_moe",
    "transform_fp8_block_sf_for_sm90_mega_moe",
]


def _loads(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, views: tuple[Tensor, ...], factor: float) -> bool:
    """Tries `load_tokens`, which is one launch, but writes only to a buffer's own views."""
    buffer = buffer_with(*views)
    if buffer is None or buffer.x_sf.dtype != torch.float32:
        return False
    try:
        buffer.load_tokens(x, topk_idx, topk_weights, options=_settings.options)
    except InvalidError:
        return False  # PyTorch takes more types and strides.
    if factor != 1 and _settings.options.launch:
        buffer.topk_weights[: x.shape[0]].mul_(factor)
    return True


@renames(input="x", output="buf_x", scales="buf_x_sf")
def mega_moe_pre_dispatch_sm90(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    buf_x: Tensor,
    buf_x_sf: Tensor,
    buf_topk_idx: Tensor,
    buf_topk_weights: Tensor,
    num_tokens: int,
    group_size: int = 128,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Writes the first `num_tokens` of x as E4M3, with their routing, to the views of a buffer."""
    if group_size != 128:
        raise UnsupportedError(f"group_size = {group_size!r}: only 128 is served")
    views = buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights
    if 0 < num_tokens == x.shape[0] and _loads(x, topk_idx, topk_weights, views, routed_scaling_factor):
        return
    if not 0 <= num_tokens <= min(len(x), len(buf_x)):
        raise InvalidError(f"num_tokens = {num_tokens}: x has {len(x)} rows, and buf_x {len(buf_x)}")
    for name, given in (("topk_idx", topk_idx), ("topk_weights", topk_weights)):
        if given[:num_tokens].shape != (shape := buf_topk_idx[:num_tokens].shape):
            raise InvalidError(f"{name}.shape = {list(given.shape)}: must be {list(shape)}")
    rows = slice(num_tokens)
    quantize(x[rows], out=(buf_x[rows], buf_x_sf[rows]), options=_settings.options)
    buf_topk_idx[rows].copy_(topk_idx[rows])
    torch.mul(topk_weights[rows].float(), routed_scaling_factor, out=buf_topk_weights[rows])
    if num_tokens == 0:
        # SGLang then runs one row, and drops its result.
        buf_topk_idx[0].fill_(-1)


@renames(weights="w")
def relayout_fp4_weights_for_sm90_mega_moe(w: Tensor) -> Tensor:
    """Puts the bits of each row of MXFP4 codes in the order that `fp8_fp4_mega_moe` reads."""
    packed = torch.empty_like(w, memory_format=torch.contiguous_format)
    pack_codes(w.contiguous(), as_words("w", packed), _settings.options)
    return packed


def requantize_fp8_weights_for_sm90_mega_moe(
    weights: Pair, is_sf_transposed_for_utccp: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `weights`: the shared experts' GEMMs apply a scale to each 32 of K, so nothing is rounded again."""
    return unpack("weights", weights)


def transform_fp4_sf_for_sm90_mega_moe(sf: Tensor, w: Tensor | None = None) -> Tensor:
    """Returns `sf`: the kernel reads UE8M0 scales as they are, however far apart."""
    return sf


def transform_fp8_block_sf_for_sm90_mega_moe(w: Tensor, sf: Tensor, is_l1: bool) -> Tensor:
    """Returns `sf`: the kernel reads a checkpoint's scales, with any strides."""
    return sf
