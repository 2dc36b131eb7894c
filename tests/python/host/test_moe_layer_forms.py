"""How moe_layer's arguments reach the library."""

import pytest

import dgjit
from checkpoints import fp8_blocks, mxfp4_blocks
from reference import E4M3
from shapes import bf16, f32, i32


def experts(make, *count, activations=None, **more):
    layers = make(*count, 256, 384), make(*count, 384, 128)
    return dgjit.Experts(*(layer.pack(activations=activations) for layer in layers), **more)


def run(routed, **more):
    return dgjit.moe_layer(bf16(3, 384), i32(3, 2), f32(3, 2), routed, **more)


def test_each_argument_reaches_the_call(seen):
    routed = experts(mxfp4_blocks, 4, activations=E4M3, l2_bias=f32(4, 384), precision="e4m3_token")
    shared = experts(fp8_blocks, l1_bias=bf16(256), precision="16_bit")
    numbers = {"limit": 3, "beta": 4, "linear_beta": 25, "weights_on_input": 1, "power_of_two": 1}
    words = {"activation": "situ", "gating": "interleaved"}
    y = run(routed, shared=shared, shared_gate=bf16(384), expert_map=i32(8), **numbers, **words)
    assert y.shape == (3, 384)
    assert seen() >= {
        *(f"{key}={value}" for key, value in (numbers | words).items()),
        *("weights=mxfp4", "acts=e4m3_token", "l2_bias=fp32", "mapped_experts=8", "shared_inter=128", "shared_gate=1"),
        *("shared_weights=fp8", "shared_acts=16_bit", "shared_bias=bf16", "shared_l2_bias=none"),
    }


def test_errors_name_the_argument(gpu):
    routed = experts(fp8_blocks, 4)
    for given, more, words in (
        (tuple(routed), {}, "routed is a tuple"),
        (routed, {"shared": routed._replace(l2=bf16(384, 128))}, "shared holds a PackedWeights and a Tensor"),
        (routed._replace(precision="fp8"), {}, "precision = 'fp8'"),
        (routed, {"activation": "swish"}, "activation = 'swish'"),
        (routed, {"gating": "none"}, r"routed\.l1\.format has n = 256"),
        (routed, {"alpha": 2}, "unless the activation is swiglu_oai"),
    ):
        with pytest.raises(dgjit.InvalidError, match=words):
            run(given, **more)
