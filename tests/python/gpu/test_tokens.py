"""The gate, the cache stores, the quantizers and the scale layouts."""

import pytest
import torch
from torch.nn.functional import softplus

import deep_gemm
import dgjit
from reference import (
    DEVICE,
    assert_close,
    assert_same,
    column_major,
    from_fp8,
    ints,
    randn,
    swiglu,
    to_fp4,
    to_fp8,
    ue8m0,
    ue8m0x4,
)

SCORES = {"sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: softplus(x).sqrt(), "softmax": lambda x: x.softmax(-1)}


@pytest.mark.parametrize("score", SCORES)
def test_gate(score):
    logits, bias = randn(33, 160, dtype=torch.float32), randn(160, dtype=torch.float32) / 10
    weights, ids = dgjit.moe_gate(logits, 6, bias=bias, score=score, renormalize=False)
    scores = SCORES[score](logits.double())
    expected = (scores + bias).topk(6).indices
    assert_same(ids, expected.int())
    assert_close(weights, scores.gather(1, expected), 1e-5)


def test_gate_with_groups_and_a_shared_expert():
    logits, bias = randn(33, 256, dtype=torch.float32), randn(256, dtype=torch.float32) / 10
    weights, ids = dgjit.moe_fused_gate(logits, bias, 9, "sigmoid", 1, True, 2.5, True, 8, 4)
    scores = logits.double().sigmoid()
    ranks = (scores + bias).unflatten(1, (8, 32))
    losers = ranks.topk(2).values.sum(-1).topk(4, largest=False).indices
    routed = ranks.scatter(1, losers[..., None].expand(-1, -1, 32), -torch.inf).flatten(1).topk(8).indices
    assert_same(ids, torch.cat((routed, torch.full_like(routed[:, :1], 256)), 1).int())
    chosen = scores.gather(1, routed)
    assert_close(weights, torch.cat((chosen / chosen.sum(1, True) * 2.5, torch.ones_like(chosen[:, :1])), 1), 1e-5)


def test_a_later_call_raises_for_what_only_a_kernel_can_see():
    rows, cache = randn(2, 128), torch.zeros((1, 64, 1, 132), dtype=torch.uint8, device=DEVICE)
    scales = torch.full((4, 4), 0.75, device=DEVICE)
    dgjit.fused_store_cache(rows, cache, ints([-1, 64]), page_size=64, type="indexer")
    assert not cache.any()
    with pytest.raises(dgjit.EarlierFailureError, match=r"indices\[1\] = 64"):
        dgjit.transform_scales(scales)
    assert (deep_gemm.transform_sf_into_required_layout(scales, 4, 128, (1, 32)) == -1).all()
    with pytest.raises(dgjit.EarlierFailureError, match=r"= 0\.75"):
        dgjit.transform_scales(scales)
    assert (dgjit.transform_scales(scales, scale_format="ue8m0x4", inexact="nan") == -1).all()
    assert (dgjit.transform_scales(scales, scale_format="ue8m0x4", inexact="round_up") == 0x7F7F7F7F).all()
    assert_same(dgjit.transform_scales(scales), scales)


@pytest.mark.parametrize("tokens", [3, 200])
def test_router(tokens):
    x, router, bias, scales = randn(tokens, 2880), randn(128, 2880) / 50, randn(128), randn(128)
    logits = torch.empty(tokens, 128, device=DEVICE)
    weights, ids = dgjit.moe_router(x, router, 4, score="softmax", logit_bias=bias, expert_scales=scales, logits=logits)
    assert_close(logits, x.double() @ router.double().T + bias, 1e-5)
    best = logits.topk(4)
    assert_same(ids, best.indices.int())
    assert_close(weights, best.values.double().softmax(1) * scales[best.indices], 1e-5)


def test_router_with_a_table():
    x, router, table, tokens = randn(3, 64), randn(8, 64), ints([[7, 0], [2, 3]], torch.int64), ints([1, 0, 1])
    weights, ids = dgjit.moe_router(
        x,
        router,
        2,
        score="sqrtsoftplus",
        renormalize=False,
        token_ids=tokens,
        expert_table=table,
        constant_weights=True,
    )
    assert_same(ids, table[tokens].int())
    assert_close(weights, softplus(x.double() @ router.double().T).sqrt().gather(1, table[tokens]), 1e-4)


def rotated(tails, angles):
    (x, y), (cos, sin) = tails.float().view(-1, 32, 2).unbind(2), torch.view_as_real(angles).unbind(2)
    return torch.stack((x * cos - y * sin, x * sin + y * cos), 2).flatten(1).to(tails.dtype)


def test_v32_store_takes_rows_in_two_parts():
    latents, tails, angles = randn(96, 512), randn(96, 64), (1j * randn(96, 32, dtype=torch.float32)).exp()
    cache = torch.zeros((2, 48, 1, 656), dtype=torch.uint8, device=DEVICE)
    dgjit.kv_store(latents, cache, ints(range(96)), format="v32", page_size=48, rope=angles, tail=tails)
    parts = *to_fp8(latents, power_of_two=True), rotated(tails, angles)
    assert_same(cache.view(96, 656), torch.cat([part.view(torch.uint8) for part in parts], 1))


@pytest.mark.parametrize(("layout", "rows"), [("v41", 1), ("V41_NEW", 32)])
def test_v41_store(layout, rows):
    x, angles = randn(32, 512), (1j * randn(32, 32, dtype=torch.float32)).exp()
    cache = torch.zeros((1, 32, 1, 528), dtype=torch.uint8, device=DEVICE)
    dgjit.fused_store_cache(x, cache, ints(range(32)), page_size=32, type="flashmla", layout=layout, freqs_cis=angles)
    codes, scales = to_fp8(torch.cat((x[:, :448], rotated(x[:, 448:], angles)), 1), (1, 32), power_of_two=True)
    assert_same(
        cache.view(rows, -1), torch.cat((codes.view(torch.uint8).view(rows, -1), ue8m0(scales).view(rows, -1)), 1)
    )


def test_flashmla_store():
    rows, slots = randn(4, 512), [70, -1, 3, -(1 << 38)]
    cache = torch.full((2, dgjit.kv_page_bytes("flashmla", 64)), 7, dtype=torch.uint8, device=DEVICE)
    expected = cache.clone()
    dgjit.fused_store_cache(rows, cache, ints(slots, torch.int64), page_size=64, type="flashmla")
    values, scales = to_fp8(rows[:, :448], (1, 64), power_of_two=True)
    for row in (0, 2):
        page, slot = divmod(slots[row], 64)
        expected[page, 576 * slot :][:576] = torch.cat(
            (values[row].view(torch.uint8), rows[row, 448:].view(torch.uint8))
        )
        expected[page, 576 * 64 + 8 * slot :][:7] = ue8m0(scales[row])
    assert_same(cache, expected)


def test_indexer_store_takes_the_engines_shape():
    rows, cache = randn(128, 128), torch.zeros((2, 64, 1, 132), dtype=torch.uint8, device=DEVICE)
    dgjit.fused_store_cache(rows, cache, ints(range(128)), page_size=64, type="indexer")
    assert_same(cache.view(2, -1), torch.cat([part.view(torch.uint8).view(2, -1) for part in to_fp8(rows)], 1))


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(
    ("name", "gran_k", "block"),
    [
        ("per_token_cast_to_fp8", 128, (1, 128)),
        ("per_token_cast_to_fp8", 32, (1, 32)),
        ("per_block_cast_to_fp8", 128, (128, 128)),
        ("per_block_cast_to_fp8", 32, (32, 32)),
        ("per_channel_cast_to_fp8", 128, (128, 1)),
    ],
)
def test_fp8_casts(name, gran_k, block, power_of_two):
    x = randn(416, 256).T
    cast = getattr(deep_gemm, name)(x, power_of_two, gran_k)
    for actual, expected in zip(cast, to_fp8(x, block, power_of_two), strict=True):
        assert actual.is_contiguous()
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("gran_k", "power_of_two", "packed"), [(32, True, True), (32, True, False), (128, False, False)]
)
def test_fp4_cast(gran_k, power_of_two, packed):
    x = randn(33, 416)
    values, scales = deep_gemm.per_token_cast_to_fp4(x, power_of_two, gran_k, packed)
    expected_values, expected_scales = to_fp4(x, gran_k, power_of_two)
    assert_same(values, expected_values)
    assert_same(scales, ue8m0x4(expected_scales) if packed else expected_scales)


@pytest.mark.parametrize(
    ("ties_to_even", "codes"), [(False, [0, 1, 2, 3, 4, 5, 6, 7]), (True, [0, 2, 2, 4, 4, 6, 6, 7])]
)
def test_e2m1_ties(ties_to_even, codes):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]], device=DEVICE)
    gate_and_up = torch.cat((torch.full_like(x, 64), x), 1)  # silu(64) is 64.
    for function, given in (dgjit.quantize, x), (dgjit.swiglu_quantize, gate_and_up):
        values, _ = function(given, block="1x32", format="e2m1", scale_format="ue8m0", ties_to_even=ties_to_even)
        assert [code for byte in values[0].tolist() for code in (byte % 16, byte // 16)] == codes


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("scale_format", ["ue8m0", "ue8m0x4", "fp32"])
def test_a_weight_that_is_not_finite_reaches_the_product(special, scale_format):
    weights = randn(64, 256)
    weights[5, 32:64] = 0
    weights[5, 37] = weights[40, 255] = special
    a, a_scale = dgjit.quantize(randn(8, 256))
    plain = dgjit.quantize(weights, block="1x32", format="e2m1", scale_format=scale_format, power_of_two=True)
    for b, b_scale in plain, dgjit.pack_fp4(*plain):
        finite = dgjit.gemm(a, b, a_scale=a_scale, b_scale=b_scale).isfinite()
        assert finite.sum(0).tolist() == [0 if n in (5, 40) else 8 for n in range(64)]


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_an_activation_that_is_not_finite_reaches_the_product(special, power_of_two):
    x = randn(8, 256)
    x[3, 130] = special
    a, a_scale = dgjit.quantize(x, power_of_two=power_of_two)
    b, b_scale = dgjit.quantize(randn(64, 256), block="128x128")
    finite = dgjit.gemm(a, b, a_scale=a_scale, b_scale=b_scale).isfinite()
    assert finite.sum(1).tolist() == [0 if m == 3 else 64 for m in range(8)]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("name", ["per_token_cast_to_fp4", "per_token_cast_to_fp8"])
def test_host_and_gpu_casts_agree_on_nan_and_infinity(name, power_of_two):
    x = randn(3, 64)
    x[0, 1], x[1, 40], x[2, 7] = torch.nan, torch.inf, -torch.inf
    cast = getattr(deep_gemm, name)
    for on_gpu, on_host in zip(cast(x, power_of_two, 32), cast(x.cpu(), power_of_two, 32), strict=True):
        torch.testing.assert_close(on_gpu.cpu().float(), on_host.float(), rtol=0, atol=0, equal_nan=True)


def test_quantize_gives_the_scale_layout_that_gemms_want():
    x = randn(3, 33, 384)
    values, scales = dgjit.quantize(x)
    assert scales.stride() == (3 * 36, 1, 36)
    for actual, expected in zip((values, scales), to_fp8(x), strict=True):
        assert_same(actual, expected)


def test_masked_swiglu():
    x, weights, counts = randn(2, 40, 512) * 3, randn(2, 40, dtype=torch.float32), [40, 7]
    values, scales = dgjit.swiglu_quantize(x, row_weights=weights, limit=2, rows="masked", layout=ints(counts))
    expected = from_fp8(to_fp8(swiglu(x, 2) * weights[..., None]))
    for group, count in enumerate(counts):
        assert_close(from_fp8((values, scales))[group, :count], expected[group, :count], 5e-3)


def powers_of_two(*shape):
    return (torch.randint(100, 140, shape, dtype=torch.int32, device=DEVICE) << 23).view(torch.float32)


@pytest.mark.parametrize("groups", [(), (3,)])
def test_scale_layouts(groups):
    sf = powers_of_two(*groups, 33, 6)
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(sf)
    assert aligned.stride() == column_major(sf).stride()
    assert_same(aligned, sf)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned).data_ptr() == aligned.data_ptr()
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf)
    assert packed.stride() == column_major(ue8m0x4(sf)).stride()
    assert_same(packed, ue8m0x4(sf))


def test_required_layouts():
    transform = deep_gemm.transform_sf_into_required_layout
    by_row, by_block, by_32 = powers_of_two(130, 3), powers_of_two(2, 3), powers_of_two(2, 130, 12)
    assert transform(by_row, 130, 384, (1, 128, 128), is_sfa=True).stride() == (1, 132)
    assert transform(by_block, 130, 384, (1, 128, 128), is_sfa=False) is by_block
    assert_same(transform(by_32, 130, 384, (1, 32), num_groups=2), ue8m0x4(by_32))
    assert_same(transform(ue8m0(by_32).view(torch.float8_e8m0fnu), 130, 384, (1, 32), 2), ue8m0x4(by_32))
    assert_same(transform(by_32[0, :5], 130, 384, (32, 32)), ue8m0x4(by_32[0, :5].repeat_interleave(32, 0)[:130]))


@pytest.mark.parametrize(
    ("layout", "ks_cpu", "psum"),
    [([640, 0, 256], [640, 0, 256], False), ([640, 0, 256], None, False), ([600, 640, 890], None, True)],
)
def test_k_grouped_scales_are_packed_by_group(layout, ks_cpu, psum):
    sf = powers_of_two(7, 24)
    packed = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(sf, ints(layout), ks_cpu, 128, 128, psum)
    assert_same(packed, torch.cat([ue8m0x4(part.T).T for part in sf.split([5, 2])]))
