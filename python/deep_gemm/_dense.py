"""D = C + A B^T. `nn`, `tn` and `tt` take B as [K, N], both swapped, or A as [K, M]: `nt` on transposed views.

`compiled_dims` and `disable_ue8m0_cast` are hints that do nothing here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dgjit import InvalidError, UnsupportedError, gemm
from dgjit._framework import backend

from . import _settings
from ._recipes import BLOCKS, Pair, Recipe, ceil_div, is_by_32, operand_by_32, operands, unpack

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
]


def transposed(name: str, matrix: Tensor) -> Tensor:
    if not isinstance(matrix, Tensor) or matrix.ndim < 2:
        raise InvalidError(f"{name} must be a tensor of two or more dimensions")
    return matrix.transpose(-2, -1)


def transposed_pair(name: str, pair: Pair) -> Pair:
    values, scales = unpack(name, pair)
    return transposed(name, values), transposed(f"{name}_scale", scales)


def require_output(d: Tensor | None) -> Tensor:
    """dgjit would make a missing output, which these functions could not return."""
    if d is None:
        raise InvalidError("d is None: must be a tensor")
    return d


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    a_block = b_block = BLOCKS
    if (recipe is not None or recipe_b is not None) and is_by_32(recipe, recipe_a, recipe_b):
        a_values, a_scale, a_block = operand_by_32("a", a, 1)
        b_values, b_scale, b_block = operand_by_32("b", b, 32)
    else:
        a_values, a_scale, b_values, b_scale = operands(a, b, recipe, recipe_a, recipe_b)
    # Past dgjit.gemm: engines make this call hundreds of times a step.
    backend().gemm(
        _settings.options.code, a_values, a_scale, b_values, b_scale, c, d, a_block, b_block, 1.0, None, None, 0, 0,
        0, None, None, 0,
    )  # fmt: skip


def fp8_gemm_nn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    fp8_gemm_nt(a, transposed_pair("b", b), d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_tn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    fp8_gemm_nt(transposed_pair("a", a), transposed_pair("b", b), d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_tt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    fp8_gemm_nt(transposed_pair("a", a), b, d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes each left + right columns of the product with `mid` untouched columns between the two parts."""
    if len(head_splits) != 3:
        raise InvalidError(f"head_splits = {head_splits}: must be (left, mid, right)")
    splits = head_splits[0], head_splits[1], head_splits[2]
    a_values, a_scale, b_values, b_scale = operands(a, b, recipe)
    gemm(
        a_values,
        b_values,
        require_output(d),
        a_scale=a_scale,
        b_scale=b_scale,
        a_block=BLOCKS,
        b_block=BLOCKS,
        head_splits=splits,
        options=_settings.options,
    )


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    gemm(a, b, require_output(d), c=c, options=_settings.options)


def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    bf16_gemm_nt(a, transposed("b", b), d, c)


def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    bf16_gemm_nt(transposed("a", a), transposed("b", b), d, c)


def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    bf16_gemm_nt(transposed("a", a), b, d, c)


def _check_unscaled(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    """PyTorch would broadcast or convert, and name no argument."""

    def expect(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
        if not tensor.is_cuda or tensor.device != a.device:
            raise InvalidError(f"{name}.device = {tensor.device}: must be one CUDA device for all arguments")
        if tensor.dtype not in dtypes:
            raise UnsupportedError(f"{name}.dtype = {tensor.dtype}: must be {' or '.join(map(str, dtypes))}")
        if tensor.ndim != 2 or tensor.shape != shape:
            raise InvalidError(f"{name}.shape = {list(tensor.shape)}: must fit a [M, K], b [N, K], c and d [M, N]")

    expect("a", a, (torch.bfloat16, torch.float16, torch.float8_e4m3fn), a.shape)
    expect("b", b, (a.dtype,), (*b.shape[:1], a.shape[1]))
    expect("d", d, (torch.bfloat16, torch.float16, torch.float32), (a.shape[0], b.shape[0]))
    if c is not None:
        expect("c", c, (d.dtype,), d.shape)


def _invariant_unscaled(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    a_scale = b_scale = None
    if a.dtype == torch.float8_e4m3fn:
        a, b, blocks = a.contiguous(), b.contiguous(), ceil_div(a.shape[1], 128)
        a_scale = a.new_ones((a.shape[0], blocks), dtype=torch.float32)
        b_scale = a.new_ones((ceil_div(b.shape[0], 128), blocks), dtype=torch.float32)
    gemm(a, b, d, a_scale=a_scale, b_scale=b_scale, a_block=BLOCKS, b_block=BLOCKS, c=c, options=_settings.options)


def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """Unscaled BF16, FP16 or E4M3, through PyTorch unless the result must be batch-invariant."""
    _check_unscaled(a, b, d, c)
    if _settings.options.batch_invariant:
        _invariant_unscaled(a, b, d, c)
        return
    if not _settings.options.launch:
        return
    if a.dtype == d.dtype and c is None:
        torch.mm(a, b.T, out=d)
        return
    if a.dtype != torch.float8_e4m3fn:
        product = torch.mm(a, b.T, out_dtype=torch.float32)
    else:
        one = a.new_ones((), dtype=torch.float32)
        product = torch._scaled_mm(a.contiguous(), b.contiguous().T, one, one, out_dtype=torch.float32)
    d.copy_(product if c is None else product.add_(c))


def cublaslt_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    cublaslt_gemm_nt(a, transposed("b", b), d, c)


def cublaslt_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    cublaslt_gemm_nt(transposed("a", a), transposed("b", b), d, c)


def cublaslt_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    cublaslt_gemm_nt(transposed("a", a), b, d, c)


fp8_fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_nn = fp8_gemm_nn
fp8_fp4_gemm_tn = fp8_gemm_tn
fp8_fp4_gemm_tt = fp8_gemm_tt
