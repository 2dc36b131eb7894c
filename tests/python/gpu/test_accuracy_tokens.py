"""The quantizers, the cache stores and the gate keep the bounds of docs/accuracy.md on heavy tails."""

import pytest
import torch
from torch.nn.functional import softplus

import dgjit
import reference
from bounds import BF16_ROUNDING, assert_within, quantization
from reference import E4M3, block_scales, expand, from_fp4, from_fp8, ints, swiglu
from tails import KINDS, RANDOM_KINDS, draw, rows_of

# Each has the rows and columns of a block, the values' format, and whether scales are powers of two.
FORMATS = {
    "e4m3_1x128": ((1, 128), "e4m3", False),
    "e4m3_1x64": ((1, 64), "e4m3", False),
    "e4m3_token": ((1, 1024), "e4m3", False),
    "e4m3_1x32": ((1, 32), "e4m3", True),
    "e4m3_128x1": ((128, 1), "e4m3", False),
    "e4m3_128x128": ((128, 128), "e4m3", False),
    "mxfp4": ((1, 32), "e2m1", True),
}


def values_to_round(kind, rows, columns):
    """In the worst case they lie midway between two codes, where those are furthest apart, in E4M3 and in E2M1."""
    if kind == "worst":
        return rows_of([[448, 272, 17 * 2**-10, 2**-10], [6, 5, 2.5, 0.25]], 32, (rows, columns)).bfloat16()
    return draw(kind, rows, columns).bfloat16()


def options_for(name):
    block, value_format, power_of_two = FORMATS[name]
    word = "token" if name == "e4m3_token" else "{}x{}".format(*block)
    return {"block": word, "format": value_format, "power_of_two": power_of_two}


def judge_blocks(name, kind, pair, exact, block, value_format, power_of_two):
    # The bound grows with the scale, so it takes the one that the definition gives, and not the result's.
    # SwiGLU's own error may carry that past a power of two.
    largest = 448 if value_format == "e4m3" else 6
    scales = expand(block_scales(exact * (1 + 2**-19), block, largest, power_of_two), exact.shape, block)
    decoded = from_fp8(pair, block) if value_format == "e4m3" else from_fp4(pair)
    assert_within(name, kind, decoded, exact, quantization(exact, scales, value_format))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FORMATS)
def test_quantize(name, kind):
    x = values_to_round(kind, 130, 1024)
    judge_blocks(f"quantize {name}", kind, dgjit.quantize(x, **options_for(name)), x.double(), *FORMATS[name])


@pytest.mark.parametrize("kind", RANDOM_KINDS)
@pytest.mark.parametrize("limit", [None, 10])
@pytest.mark.parametrize("name", ["e4m3_1x128", "e4m3_token", "mxfp4"])
def test_swiglu_quantize(name, limit, kind):
    x, weights = draw(kind, 64, 2048).bfloat16(), draw("positive", 64)
    pair = dgjit.swiglu_quantize(x, row_weights=weights, limit=limit, **options_for(name))
    exact = swiglu(x, limit) * weights[:, None]
    judge_blocks(f"swiglu_quantize {name} limit={limit}", kind, pair, exact, *FORMATS[name])


@pytest.mark.parametrize("kind", KINDS)
def test_static_scale(kind):
    x = values_to_round(kind, 130, 1024)
    scale = x.float().abs().max() / 600
    values, _ = dgjit.quantize(x, block="static", static_scale=scale)
    scale = scale.double()
    exact = x.double().clamp(-448 * scale, 448 * scale)
    assert_within("quantize e4m3_static", kind, values.double() * scale, exact, quantization(exact, scale, "e4m3"))


@pytest.mark.parametrize("kind", RANDOM_KINDS)
def test_rms_norm(kind):
    x, weight = draw(kind, 64, 7168).bfloat16(), draw("student", 7168).bfloat16()
    exact = x.double() * (x.double().square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight.double()
    assert_within("rms_norm", kind, dgjit.rms_norm(x, weight), exact, (BF16_ROUNDING + 2**-19) * exact.abs())


def stored_page(x, cache_format):
    slots = x.shape[0]
    cache = torch.zeros((1, dgjit.kv_page_bytes(cache_format, slots)), dtype=torch.uint8, device=reference.DEVICE)
    dgjit.kv_store(x, cache, ints(range(slots)), format=cache_format, page_size=slots)
    return cache[0]


@pytest.mark.parametrize("kind", KINDS)
def test_indexer_store(kind):
    x = values_to_round(kind, 64, 128)
    values, scales = stored_page(x, "indexer").split([64 * 128, 64 * 4])
    pair = values.view(E4M3).view(64, 128), scales.view(torch.float32)[:, None]
    judge_blocks("kv_store indexer", kind, pair, x.double(), (1, 128), "e4m3", False)


@pytest.mark.parametrize("kind", KINDS)
def test_flashmla_store(kind):
    # FP32, so that the last 64 values are rounded too.
    x = values_to_round(kind, 64, 512).float() * (1 if kind == "worst" else 1.1)
    page = stored_page(x, "flashmla")
    rows, exponents = page[: 64 * 576].view(64, 576), page[64 * 576 : 64 * 584].view(64, 8)[:, :7]
    pair = rows[:, :448].view(E4M3), (exponents.int() << 23).view(torch.float32)
    head, tail = x.double().split([448, 64], 1)
    judge_blocks("kv_store flashmla", kind, pair, head, (1, 64), "e4m3", True)
    assert_within("kv_store flashmla_bf16", kind, rows[:, 448:].view(torch.bfloat16), tail, BF16_ROUNDING * tail.abs())


# Each score, its relative error, and the groups and how many of them compete.
GATES = {
    "sigmoid": (torch.sigmoid, 2**-20, 8, 4),
    "sqrtsoftplus": (lambda x: softplus(x, threshold=50).sqrt(), 2**-20, 1, 1),
    "softmax": (lambda x: x.softmax(-1), 2**-16, 1, 1),
}
UNDERFLOW = 2**-147


def assert_no_better_expert(ids, low, high, groups, topk_groups):
    """Each exact rank, with its error, lies from `low` to `high`."""
    group_size = low.shape[1] // groups
    group_low, group_high = (ranks.unflatten(1, (groups, -1)).topk(2).values.sum(-1) for ranks in (low, high))
    group_low, group_high = group_low - 2**-24 * group_low.abs(), group_high + 2**-24 * group_high.abs()
    surely_ahead = (group_low[:, None] > group_high[..., None]).sum(-1)
    assert (surely_ahead.gather(1, ids // group_size) < topk_groups).all(), "an id is outside the best groups"

    perhaps_ahead = (group_high[:, None] >= group_low[..., None]).sum(-1) - 1
    competes = (perhaps_ahead < topk_groups).scatter(1, ids // group_size, True)
    rivals = low.masked_fill(~competes.repeat_interleave(group_size, 1), -torch.inf)
    for slot, picks in enumerate(ids.split(1, 1)):
        assert (rivals.gather(1, picks) > -torch.inf).all(), f"slot {slot} repeats an id"
        assert (rivals <= high.gather(1, picks)).all(), f"slot {slot} passes over a better expert"
        rivals = rivals.scatter(1, picks, -torch.inf)


@pytest.mark.parametrize("kind", RANDOM_KINDS)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", GATES)
def test_gate(score, renormalize, kind):
    function, error, groups, topk_groups = GATES[score]
    logits, bias = draw(kind, 128, 256), draw("student", 256) / 10
    options = {"score": score, "groups": groups, "topk_groups": topk_groups, "renormalize": renormalize}
    weights, ids = dgjit.moe_gate(logits, 8, bias=bias, routed_scaling_factor=2.5, scale_output=True, **options)
    scores, ids = function(logits.double()), ids.long()
    ranks = scores + bias
    slack = error * scores + 2**-24 * ranks.abs() + UNDERFLOW
    assert_no_better_expert(ids, ranks - slack, ranks + slack, groups, topk_groups)

    chosen = scores.gather(1, ids)
    gain = 2.5 / chosen.sum(1, keepdim=True) if renormalize else 2.5
    exact = chosen * gain
    bound = 2 * error * exact + 9 * UNDERFLOW * (gain + 1)
    assert_within(f"gate {score} renormalize={renormalize}", kind, weights, exact, bound)
