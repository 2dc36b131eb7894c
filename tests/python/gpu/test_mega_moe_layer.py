"""mega_moe_layer on one rank. test_moe_ranks.py has two."""

import pytest
import torch

import dgjit
from checkpoints import BF16, F16, MAKERS, plain
from mlps import EXPERTS, HIDDEN, TOPK, assert_close, expected, mlp, tokens_for
from reference import E4M3, assert_same, assert_untouched, ints, poisoned, randn


def make_buffer(hidden=HIDDEN, dtype=BF16):
    shape = {"experts": EXPERTS, "max_tokens": 48, "topk": TOPK, "hidden": hidden}
    return dgjit.MoeBuffer(None, **shape, weight_format="packed", dtype=dtype)


@pytest.mark.parametrize(("name", "dtype"), [("nvfp4", BF16), ("gptq_reordered", F16), ("fp8_channels", BF16)])
def test_the_bits_of_moe_layer(name, dtype):
    routed, buffer = mlp(MAKERS[name], EXPERTS, hidden=2176), make_buffer(2176, dtype)
    received, how = ints([0] * EXPERTS), {"activation": "gelu", "options": dgjit.Options(batch_invariant=True)}
    counts = torch.zeros_like(received)
    for count, most in [(37, 0), (5, 9), (0, 9), (48, 48)]:
        x, ids, weights = (given[:count] for given in tokens_for(routed, 48, dtype))
        y = dgjit.mega_moe_layer(
            buffer, x, ids + 10, weights, routed.packed, first_expert=10, most_tokens=most, received=received, **how
        )
        assert_same(y, dgjit.moe_layer(x, ids, weights, routed.packed, **how))
        counts += torch.bincount(ids.flatten() + 1, minlength=EXPERTS + 2)[1:-1]
    assert_same(received, counts)


@pytest.mark.parametrize("compiled", [False, True])
def test_gated_shared_experts(compiled):
    routed, shared, buffer = mlp(MAKERS["fp8_blocks"], EXPERTS), mlp(plain, inter=520), make_buffer()
    (x, ids, weights), gate = tokens_for(routed), randn(HIDDEN)
    own = (x.double() @ gate.double()).sigmoid()[:, None] * shared(x.double())

    def layer(ids):
        return dgjit.mega_moe_layer(buffer, x, ids, weights, routed.packed, shared=shared.packed, shared_gate=gate)

    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_close(layer(torch.full_like(ids, -1)), own, BF16)
    assert_close(layer(ids), expected(routed, x, ids, weights) + own, E4M3)


def test_bad_weights_are_refused_before_y_is_written():
    routed, shared, y = mlp(plain, EXPERTS, hidden=HIDDEN + 8), mlp(plain), poisoned(37, HIDDEN)
    with pytest.raises(dgjit.InvalidError, match="k = 392"):
        dgjit.mega_moe_layer(make_buffer(), *tokens_for(shared), routed.packed, y, shared=shared.packed)
    assert_untouched(y)
