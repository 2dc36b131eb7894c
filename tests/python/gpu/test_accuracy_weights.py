"""GEMMs with packed 4-bit weights keep the bounds of docs/accuracy.md, on heavy tails and in the worst case."""

import pytest
import torch

import dgjit
from bounds import Operand, assert_within, fp8_operand, half_operand, product
from checkpoints import BF16, F16, F32, Layer
from reference import E4M3, ints, poisoned, to_fp4, ue8m0
from tails import KINDS, factors

pytestmark = pytest.mark.parametrize("kind", KINDS)

N, K = 136, 2048


def in_words(codes):
    codes = codes.to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def int4(b, dtype=BF16, group=128, zero_points=False):
    """No weight reaches FP16's limit."""
    groups = b.clamp(-3e4, 3e4).unflatten(-1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / 15 if zero_points else high.maximum(-low) / 7).clamp(min=2**-20).to(dtype)
    zeros = (-low / scales).round().clamp(0, 15) if zero_points else torch.full_like(low, 8)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).flatten(-2)
    tensors = {"weight_packed": in_words(codes), "weight_scale": scales, "weight_shape": torch.tensor([N, K])}
    if zero_points:
        tensors["weight_zero_point"] = in_words(zeros.mT).mT.contiguous()
    return Layer("compressed-tensors", tensors, group)


def mxfp4(b):
    codes, scales = to_fp4(b)
    return Layer("mxfp4", {"blocks": codes.unflatten(-1, (-1, 16)), "scales": ue8m0(scales)})


def nvfp4(b):
    codes, scales = to_fp4(b, 16, power_of_two=False)
    factor = scales.amax((-2, -1), keepdim=True) / 448
    stored = (scales / factor).clamp(max=448).to(E4M3)
    return Layer("modelopt", {"weight": codes, "weight_scale": stored, "weight_scale_2": factor.flatten()})


QUANTIZERS = {
    "int4": int4,
    "int4_zero_points": lambda b: int4(b, F16, 32, zero_points=True),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
}


def problem(name, dtype, kind, a_shape, b_shape):
    """A, the packed weights, the exact product and its bound."""
    a, b = factors(kind, a_shape, b_shape, in_16_bits=dtype != E4M3)
    layer = QUANTIZERS[name](b)
    weights = layer.read()
    if dtype == E4M3:
        a = fp8_operand(a, (1, K), power_of_two=kind == "worst")
        # The tensor cores get codes under 4 as subnormal E4M3 values.
        size = weights.values.abs().clamp(min=4) * (weights.values != 0) * weights.scales.abs()
        return a, layer.pack(activations=E4M3), *product(a, Operand(b, None, weights.exact, size))
    a, used = half_operand(a, dtype), weights.as_multiplied_by(dtype)
    least = torch.finfo(dtype).smallest_normal
    exact, bound = product(a, Operand(b, None, used, used.abs().clamp(min=least) * (used != 0)))
    # Rows are scaled before they are rounded, so a weight that is subnormal in FP16 may keep more bits.
    slack = (used - weights.exact).abs() * (weights.exact.abs() < least)
    return a, layer.pack(), exact, bound + 2 * a.size @ slack.mT


def judge(form, name, dtype, kind, d, exact, bound):
    types = f"{name}_{str(dtype).removeprefix('torch.')}"
    assert_within(f"{types} {form} float32", kind, d, exact, bound, 1e-2 if dtype == E4M3 else 1e-3)


@pytest.mark.parametrize("rows", [5, 72])
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, dtype) for name in QUANTIZERS for dtype in (BF16, F16)), ("int4", E4M3)], ids=str
)
def test_dense(name, dtype, rows, kind):
    a, packed, exact, bound = problem(name, dtype, kind, (rows, K), (N, K))
    d = dgjit.gemm(a.values, packed, poisoned(rows, N, dtype=F32), a_scale=a.scales)
    judge(f"dense_{rows}", name, dtype, kind, d, exact, bound)


@pytest.mark.parametrize(("name", "dtype"), [("int4", BF16), ("mxfp4", BF16), ("int4", E4M3)], ids=str)
def test_experts(name, dtype, kind):
    a, packed, exact, bound = problem(name, dtype, kind, (3, 16, K), (3, N, K))
    d = dgjit.grouped_gemm(a.values, packed, ints([16] * 3), "masked", poisoned(3, 16, N, dtype=F32), a_scale=a.scales)
    judge("masked", name, dtype, kind, d, exact, bound)
