"""Every form of GEMM keeps the bounds of docs/accuracy.md, on heavy tails and in the worst case."""

import pytest
import torch

import dgjit
from bounds import (
    activated,
    affine,
    assert_within,
    fp8_operand,
    half_operand,
    mxfp4_operand,
    mxfp8_operand,
    output_rounding,
    product,
)
from reference import ACTIVATIONS, ints, poisoned
from tails import KINDS, draw, factors

pytestmark = pytest.mark.parametrize("kind", KINDS)

N, K = 136, 2048
# "fp4_ue8m0" has activations with a scale for each 32, and "fp8_wgrad" a scale for each row of B. Both operands of
# "fp8_rows" have one scale for each row, as has A in "fp4_rows", and those of "fp8_tensors" one in all.
ROW_LIMITS = {"bf16": 2e-4, "fp16": 2e-4, "fp8": 3e-3, "fp8_wgrad": 3e-3, "fp4": 3e-3, "fp4_ue8m0": 3e-2}
ROW_LIMITS |= {"fp8_rows": 1e-2, "fp8_tensors": 1e-2, "fp4_rows": 1e-2}
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def operands(types, kind, a_shape, b_shape):
    a, b = factors(kind, a_shape, b_shape, in_16_bits=types in HALVES, run=512 if types == "fp4_rows" else 128)
    if types in HALVES:
        return half_operand(a, HALVES[types]), half_operand(b, HALVES[types])
    power_of_two = kind == "worst"
    if types in ("fp8_rows", "fp8_tensors"):
        return (fp8_operand(x, (1 if types == "fp8_rows" else x.shape[-2], K), power_of_two) for x in (a, b))
    block = 1, K if types == "fp4_rows" else 128
    a = mxfp8_operand(a) if types == "fp4_ue8m0" else fp8_operand(a, block, power_of_two)
    if types.startswith("fp4"):
        return a, mxfp4_operand(b)
    return a, fp8_operand(b, (1, 128) if types == "fp8_wgrad" else (128, 128), power_of_two)


def addend(kind, exact, dtype):
    """A C of the product's size. In the worst case it cancels the product, and leaves little but the error."""
    return (-exact if kind == "worst" else draw(kind, *exact.shape) * exact.abs().median()).to(dtype)


def judge(form, types, kind, d, exact, bound, c=None, limits_rows=True):
    if c is not None:
        exact, bound = exact + c.double(), bound + 2**-22 * c.double().abs()
    row_limit = ROW_LIMITS[types] + (4e-3 if d.dtype == torch.bfloat16 else 0)
    name = f"{types} {form} {str(d.dtype).removeprefix('torch.')}"
    assert_within(name, kind, d, exact, bound + output_rounding(d), row_limit if limits_rows else None)


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp8", "fp8_rows", "fp8_tensors", "fp4", "fp4_rows", "fp4_ue8m0"])
def test_dense(types, kind):
    a, b = operands(types, kind, (72, K), (N, K))
    d = dgjit.gemm(a.values, b.values, poisoned(72, N, dtype=torch.float32), a_scale=a.scales, b_scale=b.scales)
    judge("dense", types, kind, d, *product(a, b))


@pytest.mark.parametrize("types", ["bf16", "fp8", "fp4"])
def test_few_rows_with_c(types, kind):
    a, b = operands(types, kind, (5, K), (N, K))
    exact, bound = product(a, b)
    c = addend(kind, exact, torch.bfloat16)
    d = dgjit.gemm(a.values, b.values, poisoned(5, N), a_scale=a.scales, b_scale=b.scales, c=c)
    judge("dense_with_c", types, kind, d, exact, bound, c)


def test_subnormal_fp16_operands(kind):
    a, b = factors(kind, (72, K), (N, K), in_16_bits=True)
    a, b = half_operand(a * 2**-16, torch.float16), half_operand(b, torch.float16)
    d = dgjit.gemm(a.values, b.values, poisoned(72, N, dtype=torch.float32))
    judge("subnormal", "fp16", kind, d, *product(a, b))


@pytest.mark.parametrize("largest", [2**15, 2**-16], ids=["normal", "subnormal"])
@pytest.mark.parametrize("types", ["fp16", "fp8_rows"])
def test_fp16_output_is_rounded_once_after_alpha(types, largest, kind):
    a, b = operands(types, kind, (72, K), (N, K))
    exact, bound = product(a, b)
    alpha, d = largest / exact.abs().max().item(), poisoned(72, N, dtype=torch.float16)
    dgjit.gemm(a.values, b.values, d, a_scale=a.scales, b_scale=b.scales, alpha=alpha)
    # A row that is far below the largest is lost among the subnormals.
    judge(f"up_to_{largest:g}", types, kind, d, *affine(exact, bound, alpha, d.new_zeros(N)), limits_rows=False)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("types", ["fp16", "fp8_rows"])
def test_epilogue(types, activation, kind):
    a, b = operands(types, kind, (5, K), (N, K))
    exact, bound = product(a, b)
    # So that most values lie where an activation bends.
    alpha, bias = -1 / exact.abs().median().item(), torch.linspace(-6, 6, N, device=exact.device)
    exact, bound = activated(activation, *affine(exact, bound, alpha, bias))
    c = addend(kind, exact, torch.float32)
    given = {"alpha": alpha, "bias": bias, "activation": activation, "c": c}
    d = dgjit.gemm(a.values, b.values, poisoned(5, N, dtype=c.dtype), a_scale=a.scales, b_scale=b.scales, **given)
    # An activation may zero the values that make up a row's norm.
    judge(activation, types, kind, d, exact, bound + 2**-23 * exact.abs(), c, limits_rows=False)


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp8", "fp8_rows"])
def test_batched(types, kind):
    a, b = operands(types, kind, (3, 5, K), (3, N, K))
    exact, bound = product(a, b)
    c = addend(kind, exact, torch.bfloat16)
    d = c.clone()
    dgjit.batched_gemm(a.values, b.values, d, a_scale=a.scales, b_scale=b.scales, c=d)
    judge("batched_with_c", types, kind, d, exact, bound, c)


@pytest.mark.parametrize("with_c", [False, True])
def test_batch_reduced(with_c, kind):
    batches, m = 32, 64
    a, b = operands("bf16", kind, (m, batches * 256), (N, batches * 256))
    exact, bound = product(a, b)
    c = addend(kind, exact, torch.float32) if with_c else None
    in_batches = (side.values.unflatten(1, (batches, -1)).transpose(0, 1).contiguous() for side in (a, b))
    d = dgjit.batch_reduce_gemm(*in_batches, poisoned(m, N, dtype=torch.float32), c=c)
    judge("batch_reduced" + "_with_c" * with_c, "bf16", kind, d, exact, bound, c)


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp8", "fp8_rows", "fp4", "fp4_rows", "fp4_ue8m0"])
@pytest.mark.parametrize("grouping", ["masked", "offsets"])
def test_groups_of_rows(grouping, types, kind):
    counts, most = [16, 1, 7], 16
    a, b = operands(types, kind, (len(counts), most, K), (len(counts), N, K))

    def in_use(tensor):
        return None if tensor is None else torch.cat([tensor[group, :count] for group, count in enumerate(counts)])

    if grouping == "masked":
        rows, scales, layout = a.values, a.scales, counts
    else:
        rows, scales, layout = in_use(a.values), in_use(a.scales), [0, 16, 17, 24]
    d = poisoned(*rows.shape[:-1], N)
    dgjit.grouped_gemm(rows, b.values, ints(layout), grouping, d, a_scale=scales, b_scale=b.scales, expected_m=8)
    judge(grouping, types, kind, in_use(d) if grouping == "masked" else d, *map(in_use, product(a, b)))


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp8_wgrad"])
def test_groups_along_k(types, kind):
    m, ks = 72, [1920, 0, 128]
    a, b = operands(types, kind, (m, K), (N, K))
    parts = [product(a, b, slice(sum(ks[:group]), sum(ks[: group + 1]))) for group in range(len(ks))]
    exact, bound = map(torch.stack, zip(*parts, strict=True))
    c = addend(kind, exact, torch.float32)
    d = c.clone()
    if types in HALVES:
        sides = [side.values.T.contiguous() for side in (a, b)]
    else:
        sides = [torch.cat([part.flatten() for part in side.values.split(ks, 1)]) for side in (a, b)]
    dgjit.grouped_gemm(*sides, ints(ks), "along_k", d, a_scale=a.scales, b_scale=b.scales, c=d)
    judge("along_k_with_c", types, kind, d, exact, bound, c)
