"""A small expert layer, its float64 reference, and the calls that the engines make for it."""

import ctypes

import torch

import deep_gemm
import dgjit
import reference
from reference import from_fp4, from_fp8, poisoned, randn, swiglu, to_fp4, to_fp8, ue8m0x4

EXPERTS, TOPK, HIDDEN, WIDTH = 8, 3, 512, 384
TOLERANCE = 1.5e-2


def make_linears(is_fp4):
    """Both linears as (weights, FP32 scales), and as float64. Scales differ from row to row, or block to block."""
    pairs = []
    for n, k in (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH):
        weights = randn(EXPERTS, n, k) / k**0.5
        codes, scales = to_fp4(weights) if is_fp4 else to_fp8(weights, (128, 128))
        pairs.append((codes, scales * torch.randint_like(scales, -1, 2).exp2()))
    return pairs, [from_fp4(pair) if is_fp4 else from_fp8(pair, (128, 128)) for pair in pairs]


def make_shared(is_mxfp8, count):
    """As `make_linears`, for `count` shared experts that are stored as one."""
    block, pairs = (1, 32) if is_mxfp8 else (128, 128), []
    for n, k in (2 * count * WIDTH, HIDDEN), (HIDDEN, count * WIDTH):
        codes, scales = to_fp8(randn(n, k) / k**0.5, block, is_mxfp8)
        pairs.append((codes, scales * torch.randint_like(scales, -1, 2).exp2()))
    return pairs, [from_fp8(pair, block) for pair in pairs]


def expected_shared(exact, x, limit=None):
    return from_fp8(to_fp8(swiglu((from_fp8(to_fp8(x)) @ exact[0].T).bfloat16(), limit))) @ exact[1].T


def give_routed_result(monkeypatch, result):
    """Without a GPU, the routed experts' call is checked but computes nothing."""

    def mega_moe(buffer, l1, l2, y, **keywords):
        dgjit.mega_moe(buffer, l1, l2, y, **keywords).copy_(result)

    if reference.DEVICE == "cpu":
        monkeypatch.setattr(deep_gemm._mega_moe, "mega_moe", mega_moe)


def in_deep_gemm_order(pairs):
    """As docs/moe.md describes it. MXFP4 codes keep a checkpoint's order within each row."""

    def interleaved(rows):
        return rows.unflatten(-2, (2, -1, 8)).transpose(-4, -3).flatten(-4, -2)

    def transposed(rows):
        return rows.unflatten(-2, (-1, 4, 32)).transpose(-3, -2).flatten(-4, -2)

    (l1, l1_scales), (l2, l2_scales) = pairs
    if l1_scales.shape[-2] == l1.shape[-2]:
        l1_scales, l2_scales = transposed(interleaved(ue8m0x4(l1_scales))), transposed(ue8m0x4(l2_scales))
    return (interleaved(l1), l1_scales), (l2, l2_scales)


class Layer:
    def __init__(self, mma_type, group=None):
        self.is_fp4 = mma_type == "fp8xfp4"
        self.buffer = deep_gemm.get_symm_buffer_for_mega_moe(
            group, EXPERTS, 100, TOPK, HIDDEN, WIDTH, mma_type=mma_type
        )
        pairs, self.exact = make_linears(self.is_fp4)
        own = [[part.chunk(self.buffer.ranks)[self.buffer.rank] for part in pair] for pair in pairs]
        self.l1, self.l2 = deep_gemm.transform_weights_for_mega_moe(*map(self.with_required_scales, own))

    def with_required_scales(self, pair):
        weights, scales = pair
        if not self.is_fp4:
            return pair
        groups, n, half_k = weights.shape
        return weights, deep_gemm.transform_sf_into_required_layout(scales, n, 2 * half_k, (1, 32), groups)

    def __call__(self, x, ids, weights, **options):
        buffer, tokens = self.buffer, x.shape[0]
        values, scales = deep_gemm.per_token_cast_to_fp8(x, self.is_fp4, 32 if self.is_fp4 else 128, self.is_fp4)
        buffer.x[:tokens].copy_(values)
        buffer.x_sf[:tokens].copy_(scales)
        buffer.topk_idx[:tokens].copy_(ids)
        buffer.topk_weights[:tokens].copy_(weights)
        y = poisoned(tokens, HIDDEN)
        (deep_gemm.fp8_fp4_mega_moe if self.is_fp4 else deep_gemm.fp8_mega_moe)(y, self.l1, self.l2, buffer, **options)
        return y

    def expected(self, x, ids, weights, limit=None):
        return expected_y(self.exact, self.is_fp4, x, ids, weights, limit)


def expected_y(exact, mx_tokens, x, ids, weights, limit=None):
    """`exact` has both linears' weights as float64."""
    block = (1, 32 if mx_tokens else 128)
    x = from_fp8(to_fp8(x, block, mx_tokens), block)
    h = swiglu(torch.einsum("th,tsih->tsi", x, exact[0][ids]).bfloat16(), limit) * weights[..., None]
    h = from_fp8(to_fp8(h, (1, 32), power_of_two=True), (1, 32))
    slots = torch.einsum("tsi,tshi->tsh", h, exact[1][ids]).bfloat16().double()
    return (slots * (ids >= 0)[..., None]).sum(1)


def make_tokens(count, hidden=HIDDEN):
    """Some slots are empty."""
    ids = torch.randint(-1, EXPERTS, (count, TOPK), device=reference.DEVICE)
    return randn(count, hidden), ids, randn(count, TOPK, dtype=torch.float32).sigmoid()


def is_allocated(address):
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    get_range = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return get_range(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)) == 0
