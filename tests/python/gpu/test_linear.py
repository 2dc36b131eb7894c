"""linear has the bits of quantize and gemm, and mlp keeps the bounds of an expert layer."""

import pytest
from torch.nn.functional import gelu

import dgjit
from checkpoints import BF16, F16, F32, FOR_E4M3, MAKERS
from mlps import assert_close, mlp, swiglu, tokens_for
from reference import E4M3, assert_same, assert_untouched, poisoned, randn

PDL = dgjit.Options(pdl=True)
BLOCKS = {-1: "token", 128: "1x128", 64: "1x64", 32: "1x32"}


@pytest.mark.parametrize("name", ["int4", "mxfp4_blocks", "fp8_blocks", "fp8_blocks_of_64", "fp8_channels"])
def test_the_bits_of_two_steps(name):
    weights, bias = MAKERS[name](1096, 2176).pack(activations=E4M3), randn(1096)
    for rows in (1, 3, 8, 37):
        x = randn(rows, 2176)
        a, a_scale = dgjit.quantize(x, block=BLOCKS[FOR_E4M3[name]])
        two_steps = dgjit.gemm(a, weights, a_scale=a_scale, bias=bias)
        assert_same(dgjit.linear(x, weights, bias), two_steps)
        assert_same(dgjit.linear(x, weights, bias, constant_weights=True, options=PDL), two_steps)
        assert_same(dgjit.gemm(a, weights, a_scale=a_scale, bias=bias, constant_weights=True, options=PDL), two_steps)


@pytest.mark.parametrize(("name", "k"), [("gptq_reordered", 512), ("nvfp4", 512), ("fp8_channels", 203)])
def test_16_bit_inputs_go_straight_to_the_gemm(name, k):
    weights, x = MAKERS[name](200, k).pack(), randn(5, k, dtype=F16)
    assert_same(dgjit.linear(x, weights, precision="16_bit"), dgjit.gemm(x, weights))


@pytest.mark.parametrize("rows", [1, 2, 7, 133])
@pytest.mark.parametrize(
    ("name", "activations", "precision"),
    [("fp8_blocks", E4M3, E4M3), ("mxfp4_blocks", E4M3, E4M3), ("fp8_channels", E4M3, E4M3), ("awq", None, BF16)],
)
def test_an_mlp_in_a_chain_of_calls(rows, name, activations, precision):
    dense = mlp(MAKERS[name], hidden=1152, inter=640, activations=activations)
    inputs = [tokens_for(dense, rows)[0] for _ in range(3)]
    results = [dgjit.mlp(x, dense.packed, constant_weights=True, options=PDL) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, dense(x.double()), precision)


def test_an_activated_result_leaves_its_gaps_alone():
    dense = mlp(MAKERS["fp8_channels"], hidden=203, inter=91, l1_bias=randn(182, dtype=F32))
    x, wide = tokens_for(dense, 9)[0], poisoned(9, 95)
    sums = x.double() @ dense.l1.T + dense.packed.l1_bias
    how = {"precision": "16_bit", "activation": "gelu", "gating": "interleaved"}
    dgjit.linear(x, dense.packed.l1, dense.packed.l1_bias, wide[:, 1:92], **how)
    assert_close(wide[:, 1:92], gelu(sums[:, ::2]) * sums[:, 1::2], BF16)
    assert_untouched(wide[:, :1])
    assert_untouched(wide[:, 92:])


@pytest.mark.parametrize(("name", "block"), [("fp8_blocks", "1x128"), ("fp8_channels", "token")])
def test_a_quantized_result_feeds_a_gemm(name, block):
    dense = mlp(MAKERS[name], inter=400)
    x = tokens_for(dense)[0]
    h, scales = dgjit.linear(x, dense.packed.l1, activation="silu", quantize=block)
    exact = swiglu(*(x.double() @ dense.l1.T).chunk(2, -1))
    assert_close(dgjit.gemm(h, dense.packed.l2, a_scale=scales), exact @ dense.l2.T, E4M3)
