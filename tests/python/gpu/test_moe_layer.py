"""moe_layer keeps the bounds of docs/moe-layer.md against float64, from weights as checkpoints have them."""

import pytest
import torch
from torch.nn.functional import gelu, silu

import dgjit
from checkpoints import BF16, F16, F32, FOR_E4M3, MAKERS, plain
from mlps import EXPERTS, HIDDEN, assert_close, expected, mlp, tokens_for
from reference import E4M3, ints, poisoned, randn


@pytest.mark.parametrize("name", ["int4", "gptq_reordered", "mxfp4_blocks", "nvfp4", "fp8_blocks"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_inputs(name, dtype):
    routed = mlp(MAKERS[name], EXPERTS, precision="16_bit")
    given = tokens_for(routed, dtype=dtype)
    assert_close(dgjit.moe_layer(*given, routed.packed), expected(routed, *given), dtype)


@pytest.mark.parametrize("name", sorted(FOR_E4M3.keys() - {"gptq_symmetric", "signed_int4"}))
def test_e4m3_inputs_by_default(name):
    routed = mlp(MAKERS[name], EXPERTS, activations=E4M3)
    given = tokens_for(routed)
    assert_close(dgjit.moe_layer(*given, routed.packed), expected(routed, *given), E4M3)


@pytest.mark.parametrize(
    ("keywords", "function"),
    [
        ({"limit": 0.75}, lambda g, u: silu(g.clamp(max=0.75)) * u.clamp(-0.75, 0.75)),
        ({"activation": "gelu"}, lambda g, u: gelu(g) * u),
        ({"activation": "gelu_tanh"}, lambda g, u: gelu(g, approximate="tanh") * u),
        ({"activation": "relu2", "gating": "none"}, lambda g: g.relu().square()),
        ({"activation": "swiglustep", "limit": 0.75}, lambda g, u: silu(g).clamp(max=0.75) * u.clamp(-0.75, 0.75)),
        (
            {"activation": "situ", "beta": 1.5, "linear_beta": 2},
            lambda g, u: 1.5 * (g / 1.5).tanh() * g.sigmoid() * 2 * (u / 2).tanh(),
        ),
        (
            {"activation": "swiglu_oai", "gating": "interleaved", "limit": 1.5},
            lambda g, u: silu(1.702 * g.clamp(max=1.5)) / 1.702 * (u.clamp(-1.5, 1.5) + 1),
        ),
    ],
)
def test_activations_with_biases_at_odd_sizes(keywords, function):
    gating, hidden, inter = keywords.get("gating", "halves"), 203, 91
    gated = gating != "none"
    biases = {"l1_bias": randn(EXPERTS, inter * (1 + gated), dtype=F32), "l2_bias": randn(EXPERTS, hidden, dtype=F16)}
    routed = mlp(lambda *shape: plain(*shape, dtype=F16), EXPERTS, hidden=hidden, inter=inter, gated=gated, **biases)
    given = tokens_for(routed, dtype=F16)
    y = dgjit.moe_layer(*given, routed.packed, **keywords)
    assert_close(y, expected(routed, *given, function=function, gating=gating), F16)


def test_gated_shared_experts_and_weights_on_the_input_in_place():
    routed, shared = mlp(MAKERS["int4"], EXPERTS), mlp(plain, inter=520)
    (x, ids, weights), gate = tokens_for(routed), randn(HIDDEN)
    factor = (x.double() @ gate.double()).sigmoid()[:, None]
    rest, own = expected(routed, x, ids, weights, on_input=True), factor * shared(x.double())
    keywords = {"shared": shared.packed, "shared_gate": gate, "weights_on_input": True}
    assert_close(dgjit.moe_layer(x, torch.full_like(ids, -1), weights, routed.packed, **keywords), own, BF16)
    assert dgjit.moe_layer(x, ids, weights, routed.packed, x, **keywords) is x
    assert_close(x, rest + own, BF16)


@pytest.mark.parametrize("count", [5, 1500])
def test_a_graph_replays_with_new_routing_through_an_expert_map(count):
    routed, expert_map = mlp(plain, EXPERTS), ints([4, -1, 0, 5, -1, 1, -1, 3, 2])
    x, ids, weights = tokens_for(routed, count, ids=9)
    ids, y, graph = ids.long(), poisoned(count, HIDDEN), torch.cuda.CUDAGraph()
    dgjit.moe_layer(x, ids, weights, routed.packed, expert_map=expert_map)
    with torch.cuda.graph(graph):
        dgjit.moe_layer(x, ids, weights, routed.packed, y, expert_map=expert_map)
    for new_ids in (tokens_for(routed, count, ids=9)[1], torch.full_like(ids, 3), torch.full_like(ids, -1)):
        ids.copy_(new_ids)
        graph.replay()
        assert_close(y, expected(routed, x, torch.cat((expert_map, ints([-1])))[ids], weights), BF16)


def test_no_tokens():
    routed = mlp(plain, EXPERTS)
    assert dgjit.moe_layer(*(given[:0] for given in tokens_for(routed)), routed.packed).shape == (0, HIDDEN)
