"""Scales for each token, static scales and RMSNorm, and the GEMMs that take their results."""

import pytest
import torch

import dgjit
from reference import DEVICE, E4M3, assert_close, assert_same, ints, randn, swiglu, to_fp8


def under(scale, x):
    return (x.float() * scale.reciprocal()).clamp(-448, 448).to(E4M3)


@pytest.mark.parametrize("k", [40, 1076, 1191])
@pytest.mark.parametrize("block", ["token", "1x64"])
def test_rows_need_no_padding(block, k):
    x = randn(33, k)
    expected = to_fp8(x, (1, k if block == "token" else 64))
    for actual, wanted in zip(dgjit.quantize(x, block=block), expected, strict=True):
        assert_same(actual, wanted)


def test_an_upper_bound_clips_outliers():
    x = randn(2, 360)
    x[0, 7] = 5000
    values, scales = dgjit.quantize(x, block="token", scale_ub=896)
    assert scales[0].item() == 2
    assert_same(scales[1:], dgjit.quantize(x[1:], block="token")[1])
    assert_same(values, under(scales, x))


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_a_static_scale_as_checkpoints_have_it(shape):
    x, scale = randn(3, 9, 88), randn(3, dtype=torch.float32).abs() / 200 + 1e-3
    scale = scale if shape == (3,) else scale[0].view(shape)
    values, scales = dgjit.quantize(x, block="static", static_scale=scale)
    assert_same(scales, scale.view(-1, 1, 1).expand(3, 1, 1))
    assert_same(values, under(scales, x))


def test_each_row_gets_the_static_scale_of_its_group():
    x, scale = randn(40, 176), torch.tensor([0.25, 0.125], device=DEVICE)
    layout = {"rows": "prefix_sums", "layout": ints([5, 30]), "alignment": 16}
    values, scales = dgjit.swiglu_quantize(x, block="static", static_scale=scale, **layout)
    assert scales.flatten().tolist() == [0.25] * 5 + [0] * 11 + [0.125] * 14 + [0] * 10
    assert_close(values.double() * scales, swiglu(x, None) * (scales > 0), 0.05)


@pytest.mark.parametrize("block", ["token", "static"])
def test_a_gemm_takes_the_result(block):
    scale = torch.tensor(0.02, device=DEVICE) if block == "static" else None
    a, a_scale = dgjit.quantize(randn(33, 256), block=block, static_scale=scale)
    b, b_scale = dgjit.quantize(randn(64, 256), block="token")
    expected = (a.double() * a_scale) @ (b.double() * b_scale).T
    assert_close(dgjit.gemm(a, b, a_scale=a_scale, b_scale=b_scale), expected, 5e-3)


@pytest.mark.parametrize("block", ["1x128", "1x32", "token", "static"])
def test_the_fused_norm_has_the_bits_of_separate_steps(block):
    x, residual, weight = randn(300, 1076), randn(300, 1076), randn(1076)
    scaling = {"block": block, "static_scale": torch.tensor(0.01, device=DEVICE) if block == "static" else None}
    total = x + residual
    normalized = dgjit.rms_norm(total, weight, gemma=True)
    assert_same(dgjit.rms_norm(total[7:8], weight, gemma=True), normalized[7:8])
    fused = dgjit.rms_norm_quantize(x, weight, residual=residual, gemma=True, normalized=x, **scaling)
    expected = (total, normalized, *dgjit.quantize(normalized, **scaling))
    for actual, wanted in zip((residual, x, *fused), expected, strict=True):
        assert_same(actual, wanted)
