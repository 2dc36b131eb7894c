"""The error bounds of docs/accuracy.md, and the judging of results by them."""

import csv
import os
from typing import NamedTuple

import torch

from reference import ACTIVATIONS, E4M3, expand, from_fp4, from_fp8, to_fp4, to_fp8, ue8m0

BF16_ROUNDING = 2**-8
LEAST_NORMAL_E4M3 = 2**-6


class Operand(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None
    exact: torch.Tensor
    size: torch.Tensor  # What each value counts for in S.
    shift: torch.Tensor | None = None  # How far each may move when four groups of 32 get one scale.


def counted_size(exact, scales):
    """The tensor cores align a subnormal E4M3 value as they do the least normal one."""
    return exact.abs().maximum(LEAST_NORMAL_E4M3 * scales) * (exact != 0)


def half_operand(x, dtype=torch.bfloat16):
    """Subnormal values count as the least normal one, as those of E4M3 do."""
    limits = torch.finfo(dtype)
    values = x.clamp(limits.min, limits.max).to(dtype)
    exact = values.double()
    return Operand(values, None, exact, exact.abs().clamp(min=limits.smallest_normal) * (exact != 0))


def fp8_operand(x, block=(1, 128), power_of_two=False):
    values, scales = to_fp8(x, block, power_of_two)
    exact = from_fp8((values, scales), block)
    return Operand(values, scales, exact, counted_size(exact, expand(scales.double(), x.shape, block)))


def mxfp8_operand(x):
    """E4M3 with a UE8M0 scale for each 32 values."""
    values, scales = to_fp8(x, (1, 32), power_of_two=True)
    exact = from_fp8((values, scales), (1, 32))
    counted = scales.double() * (exact != 0).unflatten(-1, (-1, 32)).any(-1)
    shared = expand(counted.unflatten(-1, (-1, 4)).amax(-1), x.shape, (1, 128))
    size = counted_size(exact, shared)
    return Operand(values, ue8m0(scales), exact, size, 2**-10 * shared * (size > exact.abs()))


def mxfp4_operand(x):
    values, scales = to_fp4(x)
    exact = from_fp4((values, scales))
    return Operand(values, ue8m0(scales), exact, exact.abs())


def product(a, b, k_slice=slice(None)):
    """The exact a times b transposed, and the bound on its FP32 sums."""
    a_exact, a_size, b_exact, b_size = (part[..., k_slice] for part in (a.exact, a.size, b.exact, b.size))
    k = a_exact.shape[-1]
    in_long_runs = b.values.dtype == torch.int8 and a.scales is not None and a.scales.shape[-1] == 1
    share = (2**-4 if in_long_runs else 2**-6) + 2**-29 * k if a.values.dtype == E4M3 else 2**-24 * (k + 1)
    slack = share * a_size if a.shift is None else share * a_size + a.shift[..., k_slice]
    return a_exact @ b_exact.mT, slack @ b_size.mT


def affine(exact, bound, alpha, bias):
    """alpha times a product, plus the bias. Rounded to FP32 are alpha, its product with a row's scale, that times the
    sum, and the result."""
    scaled, bias = alpha * exact, bias.double()
    return scaled + bias, (1 + 2**-21) * abs(alpha) * bound + 2**-21 * scaled.abs() + 2**-23 * bias.abs()


def activated(name, exact, bound):
    """The activation's steepest slope carries the error on, and it adds one of its own."""
    reach = exact.abs() + bound
    slope, own = {"identity": (1, 0), "relu": (1, 0), "relu2": (2 * reach, 2**-23 * reach)}.get(name, (1.13, 2**-19))
    return ACTIVATIONS[name](exact), slope * bound + own * reach


def output_rounding(result):
    if result.dtype == torch.float16:
        return (2**-11 * result.double().abs()).clamp(min=2**-25)
    return result.double().abs() * (BF16_ROUNDING if result.dtype == torch.bfloat16 else 0)


def quantization(x, scales, value_format="e4m3"):
    """For exact values x, and a scale for each."""
    relative, absolute = {"e4m3": (1 / 17, 2**-10), "e2m1": (1 / 5, 1 / 4)}[value_format]
    return (relative * x.abs()).maximum(absolute * scales.double()) + 2**-19 * x.abs()


def assert_within(name, kind, result, exact, bound, row_limit=None):
    """Holds each element to its bound, and appends the errors to the file that DG_TEST_ACCURACY_REPORT names.

    Random data stays far below a worst-case bound, which could hide a fault. So with `row_limit`, each row's relative
    L2 error must also be below that.
    """
    assert result.shape == exact.shape == bound.shape, (result.shape, exact.shape, bound.shape)
    error = (result.double() - exact).abs()
    ratios = torch.where(error == 0, 0, error / bound).nan_to_num(torch.inf, torch.inf)
    row_errors = torch.where(error.sum(-1) == 0, 0, error.norm(dim=-1) / exact.norm(dim=-1))
    ratio, overall, worst_row = ratios.max().item(), (error.norm() / exact.norm()).item(), row_errors.max().item()
    if path := os.environ.get("DG_TEST_ACCURACY_REPORT"):
        with open(path, "a", newline="") as report:
            rows = [] if report.tell() else [["case", "data", "error_over_bound", "l2_error", "worst_row_l2_error"]]
            csv.writer(report).writerows([*rows, [name, kind, f"{ratio:.3g}", f"{overall:.2e}", f"{worst_row:.2e}"]])
    if ratio > 1:
        at = tuple((ratios == ratios.max()).nonzero()[0].tolist())
        raise AssertionError(
            f"{name} on {kind} data: {(ratios > 1).sum()} of {ratios.numel()} elements are past their bounds. "
            f"Element {at} is {result[at].item():.9g}, not {exact[at].item():.9g} +- {bound[at].item():.3g}"
        )
    if row_limit and kind != "worst":
        assert worst_row <= row_limit, f"{name} on {kind} data: a row's relative L2 error is {worst_row:.2e}"
