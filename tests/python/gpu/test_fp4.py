import pytest
import torch

import deep_gemm
import dgjit
from reference import (
    assert_close,
    assert_same,
    from_fp4,
    from_fp8,
    ints,
    poisoned,
    randn,
    to_fp4,
    to_fp8,
    ue8m0,
    ue8m0x4,
)

SCALE_FORMS = {
    "fp32": lambda scales: scales,
    "bytes": ue8m0,
    "e8m0": lambda scales: ue8m0(scales).view(torch.float8_e8m0fnu),
    "words": ue8m0x4,
}
SGLANG_RECIPES = {"recipe_a": (1, 128), "recipe_b": (1, 32)}


@pytest.mark.parametrize("form", SCALE_FORMS)
def test_checkpoint_weights(form):
    a, (b, b_scale), d = to_fp8(randn(19, 640)), to_fp4(randn(264, 640)), poisoned(19, 264)
    deep_gemm.fp8_fp4_gemm_nt(a, (b, SCALE_FORMS[form](b_scale)), d, **SGLANG_RECIPES)
    assert_close(d, from_fp8(a) @ from_fp4((b, b_scale)).T)


@pytest.mark.parametrize(("width", "form"), [(32, "fp32"), (32, "words"), (128, "words")])
def test_the_recipe_says_what_packed_scales_of_a_mean(width, form):
    # With K = 128, one word holds the scales of either width.
    (a, a_scale), b, d = to_fp8(randn(19, 128), (1, width), True), to_fp4(randn(64, 128)), poisoned(19, 64)
    deep_gemm.fp8_fp4_gemm_nt((a, SCALE_FORMS[form](a_scale)), b, d, recipe_a=(1, width), recipe_b=(1, 32))
    assert_close(d, from_fp8((a, a_scale), (1, width)) @ from_fp4(b).T)


@pytest.mark.parametrize("in_place", [False, True])
def test_packed_weights(in_place):
    (a, a_scale), (b, b_scale) = to_fp8(randn(19, 640)), to_fp4(randn(264, 640))
    expected = from_fp8((a, a_scale)) @ from_fp4((b, b_scale)).T
    packed, packed_scale = dgjit.pack_fp4(b, ue8m0(b_scale), in_place=in_place)
    assert (packed.dtype, packed.shape, packed.data_ptr() == b.data_ptr()) == (torch.int32, (264, 80), in_place)
    assert_same(packed_scale, ue8m0x4(b_scale))
    assert_close(dgjit.gemm(a, packed, a_scale=a_scale, b_scale=packed_scale), expected)


def test_sglangs_grouped_calls():
    a, (b, b_scale) = to_fp8(randn(2, 128, 384)), to_fp4(randn(2, 256, 384))
    expected = from_fp8(a) @ from_fp4((b, b_scale)).mT

    d = poisoned(256, 256)
    rows = tuple(part.flatten(0, 1) for part in a)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, (b, b_scale), d, ints([0] * 128 + [1] * 128), **SGLANG_RECIPES)
    assert_close(d, expected.flatten(0, 1))

    d = poisoned(2, 128, 256)
    packed_scale = deep_gemm.transform_sf_into_required_layout(b_scale, 256, 384, (1, 32), num_groups=2)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a, (b, packed_scale), d, ints([9, 9]), 9, **SGLANG_RECIPES)
    assert_close(d[:, :9], expected[:, :9])
