"""Matrix products, D = activation(alpha A B^T + bias) + C. docs/gemm.md has the layouts and limits."""

from typing import Literal

import torch
from torch import Tensor

from ._constants import DG, words_for
from ._errors import InvalidError, choose
from ._framework import backend
from ._options import DEFAULT, Options
from ._outputs import Layouts, contiguous, new_outputs, zero
from ._weights import PackedWeights

Grouping = Literal["ids", "prefix_sums", "offsets", "masked", "along_k"]
_GROUPINGS = {word.removeprefix("by_"): code for word, code in words_for("DG_GROUP_").items()}


def _product(a: Tensor, b: Tensor | int, c: Tensor | None, dtype: torch.dtype | None, first_dim: int = 0) -> Layouts:
    """`b` may be its count of rows. A wrong rank must reach the library, which names it."""
    if dtype is None:
        dtype = c.dtype if c is not None else torch.float16 if a.dtype == torch.float16 else torch.bfloat16
    columns = b if isinstance(b, (int, torch.SymInt)) else b.shape[-2] if len(b.shape) > 1 else 0
    return contiguous((*a.shape[:-1], columns)[first_dim:], dtype)


def _unpack(b: Tensor | PackedWeights) -> tuple[Tensor | None, Tensor | None, str | None, Tensor | int]:
    """The extension's b, weights and format, and what `_product` takes for b."""
    if type(b) is PackedWeights:
        # `b.data` would pass through Module.__getattr__, which takes half a microsecond.
        return None, b._buffers["data"], b._word, b._format.n
    return b, None, None, b


def gemm(
    a: Tensor,
    b: Tensor | PackedWeights,
    d: Tensor | None = None,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    a_block: str | None = None,
    b_block: str | None = None,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    head_splits: tuple[int, int, int] = (0, 0, 0),
    constant_weights: bool = False,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns d [M, N] = activation(alpha * a [M, K] times b [N, K] transposed + bias [N]) + c.

    The operands are BF16, FP16, E4M3, or E4M3 times MXFP4. E4M3 has FP32 scales: one for each block along K, for each
    row ([rows] or [rows, 1], and for b also [1, N]), or for the tensor (one element). Their shape says which. `a_block`
    and `b_block` state it, and must where a shape has two meanings: "token" for a, "channel" for b, "tensor", a size
    such as "1x128" or "128x128", or "blocks" for any size.

    `b` may be from `pack_weights`, and then holds its own scales. A BF16 or FP16 `a` takes 4-bit weights only so, and
    E4M3 ones either way.

    `activation` is a name such as "relu", "silu", "gelu" or "gelu_tanh".
    Without `d`, it is made with `out_dtype`, else c's type, else FP16 for FP16 operands, else BF16. `c` may be `d`.
    With `head_splits` (left, mid, right), `mid` untouched columns of `d` lie inside each left + right.
    `constant_weights` promises that no kernel which may still run writes `b` or its scales, so they load sooner.
    """
    left, mid, right = head_splits
    plain, weights, format, rows = _unpack(b)
    if d is None:
        if mid:
            raise InvalidError("d is left out: must be given with head_splits, which leave its gaps untouched")
        (d,) = new_outputs(_product, a, rows, c, out_dtype)
    backend().gemm(
        options.code,
        a,
        a_scale,
        plain,
        b_scale,
        c,
        d,
        a_block,
        b_block,
        alpha,
        bias,
        activation,
        left,
        mid,
        right,
        weights,
        format,
        DG.GEMM_CONSTANT_WEIGHTS if constant_weights else 0,
    )
    return d


def batched_gemm(
    a: Tensor,
    b: Tensor,
    d: Tensor | None = None,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    a_block: str | None = None,
    b_block: str | None = None,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """As `gemm`, for tensors with one more, leading dimension of any stride.

    Scales may also be [G], one for each matrix, or [G, rows]. `bias` is [N] or [G, N].
    """
    if d is None:
        (d,) = new_outputs(_product, a, b, c, out_dtype)
    backend().batched_gemm(options.code, a, a_scale, b, b_scale, c, d, a_block, b_block, alpha, bias, activation)
    return d


def batch_reduce_gemm(
    a: Tensor,
    b: Tensor,
    d: Tensor | None = None,
    *,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """As `gemm`, of the sum over s of a[s] times b[s] transposed, with BF16 or FP16 a [S, M, K] and b [S, N, K]."""
    if d is None:
        (d,) = new_outputs(_product, a, b, c, out_dtype, 1)
    backend().batch_reduce_gemm(options.code, a, b, c, d, alpha, bias, activation)
    return d


def grouped_gemm(
    a: Tensor,
    b: Tensor | PackedWeights,
    layout: Tensor,
    grouping: Grouping,
    d: Tensor | None = None,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    a_block: str | None = None,
    b_block: str | None = None,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alignment: int = 128,
    expected_m: int = 0,
    keep_padding: bool = False,
    zero_all_padding: bool = False,
    options: Options = DEFAULT,
) -> Tensor:
    """Multiplies each group of a's rows by its own matrix of b [G, N, K]. The int32 `layout` is read on the GPU.

    "ids":          [M], each row's group, or -1 for padding, in any order.
    "prefix_sums":  [G], each group's end. A group starts at the previous end, rounded up to `alignment`.
    "offsets":      [G + 1], each group's first row, then the end.
    "masked":       [G], each group's row count, for a [G, max M, K].
    "along_k":      [G], each group's slice of K, for weight gradients. Only this takes `c`, and it needs `d`.

    Padding rows of `d` from a group's end to the next multiple of `alignment` get zeros, unless `keep_padding`. Other
    rows outside the groups are not written, unless `zero_all_padding`, which is for ids. A `d` that is left out has
    zeros in all of them. `expected_m`, the typical rows in a group, changes only speed. Scales, `bias` and the rest
    are as in `batched_gemm`. With groups of rows, `b` may be experts from `pack_weights`.
    """
    code = choose("grouping", grouping, _GROUPINGS)
    plain, weights, format, rows = _unpack(b)
    if d is None:
        if grouping == "along_k":
            raise InvalidError("d is left out: must be given with grouping = 'along_k', which takes M and N from it")
        (d,) = new_outputs(_product, a, rows, c, out_dtype)
        # The kernel can zero the padding among ids, which spares a pass over all of d.
        if grouping == "ids" and not keep_padding:
            zero_all_padding = True
        else:
            zero(d)
    flags = (DG.GROUPED_KEEP_PADDING if keep_padding else 0) | (DG.GROUPED_ZERO_ALL_PADDING if zero_all_padding else 0)
    backend().grouped_gemm(
        options.code,
        a,
        a_scale,
        plain,
        b_scale,
        c,
        d,
        a_block,
        b_block,
        alpha,
        bias,
        activation,
        layout,
        code,
        alignment,
        expected_m,
        flags,
        weights,
        format,
    )
    return d
