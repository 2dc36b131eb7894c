"""Quantizers, RMSNorm and scale layouts. docs/quantize.md has the arithmetic and limits."""

from typing import Literal, cast

import torch
from torch import Tensor

from ._constants import DG, words_for
from ._errors import InvalidError, UnsupportedError, choose
from ._framework import backend
from ._options import DEFAULT, Options
from ._outputs import Layout, Layouts, as_input, new_outputs, zero
from ._renaming import renames

Block = Literal["1x128", "1x64", "1x32", "128x1", "128x128", "token", "static"]
ValueFormat = Literal["e4m3", "e2m1"]
ScaleFormat = Literal["fp32", "ue8m0", "ue8m0x4"]
Rows = Literal["dense", "masked", "prefix_sums"]
Inexact = Literal["report", "nan", "round_up"]
Outputs = tuple[Tensor, Tensor | None]

_INEXACT_FLAGS = {"report": 0, "round_up": DG.TRANSFORM_SCALES_ROUND_UP, "nan": DG.TRANSFORM_SCALES_NO_REPORT}
_BLOCKS = words_for("DG_BLOCK_")
# The rows and columns that share a scale, for the blocks that are less than a row wide.
_BLOCK_SHAPES = {word: tuple(map(int, word.split("x"))) for word in _BLOCKS if "x" in word}
# The type, and how many one element holds.
_VALUE_FORMATS = {"e4m3": (torch.float8_e4m3fn, 1), "e2m1": (torch.uint8, 2)}
_SCALE_FORMATS = {"fp32": (torch.float32, 1), "ue8m0": (torch.uint8, 1), "ue8m0x4": (torch.int32, 4)}
_ROWS = words_for("DG_ROWS_")


def _rounding_flags(power_of_two: bool, ties_to_even: bool) -> int:
    return (DG.QUANTIZE_POWER_OF_TWO if power_of_two else 0) + (DG.QUANTIZE_TIES_TO_EVEN if ties_to_even else 0)


def _matrix_shape(input: Tensor) -> tuple[tuple[int, ...], int, int]:
    """Any groups, the rows and the columns."""
    shape = input.shape
    if len(shape) not in (2, 3):
        raise InvalidError(f"input.ndim = {len(shape)}: must be 2 or 3")
    return (shape[0],) if len(shape) == 3 else (), shape[-2], shape[-1]


def _scales(groups: tuple[int, ...], rows: int, blocks: int, scale_format: ScaleFormat, column_major: bool) -> Layout:
    dtype, in_element = choose("scale_format", scale_format, _SCALE_FORMATS)
    columns, strides = (blocks + in_element - 1) // in_element, None
    if column_major:
        in_16_bytes = 16 // dtype.itemsize
        pitch = (rows + in_16_bytes - 1) // in_16_bytes * in_16_bytes
        strides = (pitch * columns, 1, pitch) if groups else (1, pitch)
    return (*groups, rows, columns), dtype, strides


def _quantized(
    input: Tensor, halves: int, block: Block, format: ValueFormat, scale_format: ScaleFormat, column_major: bool | None
) -> Layouts:
    groups, rows, columns = _matrix_shape(input)
    columns //= halves
    dtype, in_element = choose("format", format, _VALUE_FORMATS)
    output = (*groups, rows, columns // in_element), dtype, None
    if block == "static":
        if scale_format != "fp32":
            raise UnsupportedError(f"scale_format = {scale_format!r}: must be 'fp32' with a static scale")
        return output, None
    if block == "token":
        return output, _scales(groups, rows, 1, scale_format, column_major is not False)
    height, width = _BLOCK_SHAPES[block]
    if column_major is None:
        column_major = block in ("1x128", "1x64")
    rows, blocks = (rows + height - 1) // height, (columns + width - 1) // width
    return output, _scales(groups, rows, blocks, scale_format, column_major)


def _transformed(input: Tensor, scale_format: ScaleFormat, column_major: bool, repeat: int) -> Layouts:
    groups, rows, columns = _matrix_shape(input)
    blocks = columns * 4 if input.dtype == torch.int32 else columns
    return (_scales(groups, rows * max(repeat, 1), blocks, scale_format, column_major),)


def _as_matrices(static_scale: Tensor | None) -> Tensor | None:
    """Checkpoints have [], [1] or [G], where the library takes [1, 1] or [G, 1, 1]."""
    if static_scale is None or static_scale.ndim > 1:
        return static_scale
    return static_scale.view(1, 1) if static_scale.numel() == 1 else static_scale[:, None, None]


def _for_gemm(output: Tensor, scales: Tensor | None, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where no scales were written, a GEMM takes the static one, with the output's leading dimension."""
    if scales is not None:
        return output, scales
    given = cast("Tensor", static_scale)  # The library refuses a call with neither.
    return output, given.expand(output.shape[0], 1, 1) if output.ndim > given.ndim else given


def quantize(
    input: Tensor,
    *,
    block: Block = "1x128",
    format: ValueFormat = "e4m3",
    scale_format: ScaleFormat = "fp32",
    power_of_two: bool = False,
    ties_to_even: bool = False,
    static_scale: Tensor | None = None,
    scale_ub: float = 0.0,
    column_major: bool | None = None,
    out: Outputs | None = None,
    options: Options = DEFAULT,
) -> tuple[Tensor, Tensor]:
    """Returns (output, scales) for input [M, K] or [G, M, K], with a scale for each block.

    MXFP4 is block="1x32", format="e2m1", scale_format="ue8m0". Scales are `column_major`, as the GEMMs read them
    fastest, by default for "1x128", "1x64" and "token". Given `out`, its types and strides decide. E2M1 rounds ties
    toward zero, or with `ties_to_even` as E4M3 always does.

    With block="token", a row's largest magnitude counts as at most `scale_ub`, unless that is 0. With "static",
    `static_scale` has one FP32 value or one for each group. It comes back as the scales, in the GEMMs' shape, unless
    `out` has an [M, 1] to copy it to in place of None.
    """
    code, static_scale = choose("block", block, _BLOCKS), _as_matrices(static_scale)
    output, scales = out or new_outputs(_quantized, input, 1, block, format, scale_format, column_major)
    flags = _rounding_flags(power_of_two, ties_to_even)
    backend().quantize(options.code, input, output, scales, code, flags, static_scale, scale_ub)
    return _for_gemm(output, scales, static_scale)


def swiglu_quantize(
    input: Tensor,
    *,
    row_weights: Tensor | None = None,
    limit: float | None = None,
    rows: Rows = "dense",
    layout: Tensor | None = None,
    alignment: int = 0,
    block: Block = "1x128",
    format: ValueFormat = "e4m3",
    scale_format: ScaleFormat = "fp32",
    power_of_two: bool = False,
    ties_to_even: bool = False,
    static_scale: Tensor | None = None,
    scale_ub: float = 0.0,
    column_major: bool | None = None,
    out: Outputs | None = None,
    options: Options = DEFAULT,
) -> tuple[Tensor, Tensor]:
    """As `quantize`, of silu(min(gate, limit)) * clamp(up, -limit, limit) * row_weights, for rows of gate then up.

    With `rows` "masked" or "prefix_sums", `layout` and `alignment` (0: 128) are as in `grouped_gemm`, and rows outside
    the groups are neither read nor written, so without `out` they are zeroed first. With "prefix_sums", a static
    scale for each group comes back as one for each row, which the GEMMs take.
    """
    code, rows_code = choose("block", block, _BLOCKS), choose("rows", rows, _ROWS)
    static_scale = _as_matrices(static_scale)
    output, scales = out or new_outputs(_quantized, input, 2, block, format, scale_format, column_major)
    if not out and rows != "dense":
        zero(output)
        if scales is not None:
            zero(scales)
    if scales is None and static_scale is not None and static_scale.ndim > input.ndim:
        scales = input.new_zeros((input.shape[0], 1), dtype=torch.float32)
    flags = _rounding_flags(power_of_two, ties_to_even) + (0 if limit is None else DG.SWIGLU_CLAMP)
    backend().swiglu_quantize(
        options.code,
        input,
        output,
        scales,
        row_weights,
        layout,
        code,
        rows_code,
        alignment,
        limit or 0.0,
        flags,
        static_scale,
        scale_ub,
    )
    return _for_gemm(output, scales, static_scale)


def rms_norm(
    input: Tensor,
    weight: Tensor,
    *,
    residual: Tensor | None = None,
    epsilon: float = 1e-6,
    gemma: bool = False,
    normalized: Tensor | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns x / sqrt(mean(x^2) + epsilon) * weight over each row of a 16-bit [M, K] or [G, M, K].

    x is the input or, given `residual`, that tensor after the input is added to it in place. `gemma` multiplies by
    1 + weight. `normalized` takes the result, and may be the input.
    """
    if normalized is None:
        (normalized,) = new_outputs(as_input, input)
    flags = DG.RMS_NORM_GEMMA if gemma else 0
    backend().rms_norm(options.code, input, weight, residual, normalized, None, None, None, 0, 0.0, epsilon, flags)
    return normalized


def rms_norm_quantize(
    input: Tensor,
    weight: Tensor,
    *,
    residual: Tensor | None = None,
    epsilon: float = 1e-6,
    gemma: bool = False,
    normalized: Tensor | None = None,
    block: Block = "1x128",
    scale_format: ScaleFormat = "fp32",
    power_of_two: bool = False,
    static_scale: Tensor | None = None,
    scale_ub: float = 0.0,
    column_major: bool | None = None,
    out: Outputs | None = None,
    options: Options = DEFAULT,
) -> tuple[Tensor, Tensor]:
    """The bits of `quantize` to E4M3 after `rms_norm`, in one kernel. It writes `normalized` only if that is given."""
    code, static_scale = choose("block", block, _BLOCKS), _as_matrices(static_scale)
    output, scales = out or new_outputs(_quantized, input, 1, block, "e4m3", scale_format, column_major)
    flags = _rounding_flags(power_of_two, False) + (DG.RMS_NORM_GEMMA if gemma else 0)
    backend().rms_norm(
        options.code, input, weight, residual, normalized, output, scales, static_scale, code, scale_ub, epsilon, flags
    )
    return _for_gemm(output, scales, static_scale)


def transform_scales(
    input: Tensor,
    output: Tensor | None = None,
    *,
    scale_format: ScaleFormat = "fp32",
    column_major: bool = True,
    repeat: int = 1,
    inexact: Inexact = "report",
    options: Options = DEFAULT,
) -> Tensor:
    """Copies scales [M, B] or [G, M, B] to other strides or another type, each row `repeat` times.

    An int32 input counts as four scales a word, unless `output` has fewer columns. As UE8M0, an FP32 scale that is no
    power of two becomes NaN, and a later call raises `EarlierFailureError`. With `inexact="nan"` none does, and with
    `"round_up"` it becomes the next power of two.
    """
    flags = choose("inexact", inexact, _INEXACT_FLAGS)
    if output is None:
        (output,) = new_outputs(_transformed, input, scale_format, column_major, repeat)
    backend().transform_scales(options.code, input, output, repeat, flags)
    return output


def as_words(name: str, codes: Tensor) -> Tensor:
    """Bytes of MXFP4 as int32, which marks them as being in the order of `pack_fp4`."""
    if codes.dtype not in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
        raise UnsupportedError(f"{name}.dtype = {codes.dtype}: must be MXFP4, as uint8 or int8")
    try:
        return codes.view(torch.int32)
    except RuntimeError:
        raise InvalidError(
            f"{name} has shape {list(codes.shape)} and strides {list(codes.stride())}: "
            "rows must be contiguous, and aligned multiples of 16 bytes"
        ) from None


@renames(input="weights")
def pack_codes(weights: Tensor, packed: Tensor, options: Options) -> None:
    backend().pack_fp4(options.code, weights, packed)


@renames(input="scales")
def pack_fp4(
    weights: Tensor, scales: Tensor, *, in_place: bool = False, options: Options = DEFAULT
) -> tuple[Tensor, Tensor]:
    """Puts MXFP4 weights [.., N, K / 2] and their scales in the order that the GEMMs and Mega MoE read fastest.

    The weights come back as int32 [.., N, K / 8], so that neither order can be taken for the other. With `in_place`
    they keep their memory. The scales come back as column-major int32 [.., N, ceil(K / 128)].
    """
    packed = as_words("weights", weights if in_place else weights.new_empty(size=weights.shape))
    packed_scales = transform_scales(scales, scale_format="ue8m0x4", options=options)
    pack_codes(weights, packed, options)
    return packed, packed_scales
