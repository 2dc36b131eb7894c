"""What `moe_fused_gate` computes around the kernel, which is replaced here by its description in docs/gate.md."""

import random
import struct

import pytest
import torch
from torch.nn.functional import softplus

import dgjit
from dgjit import _gate, _native
from dgjit._constants import DG
from shapes import f32, i32

TOKENS, EXPERTS, TOPK = 12, 16, 4
SCORES = {"sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: softplus(x).sqrt(), "softmax": lambda x: x.softmax(-1)}


def kernel(code, logits, bias, weights, ids, score, shared, groups, topk_groups, factor, flags):
    scores = next(function for name, function in SCORES.items() if _gate.SCORES[name] == score)(logits.float())
    best = (scores if bias is None else scores + bias).topk(ids.shape[1] - shared).indices
    total = scores.gather(1, best).sum(1, keepdim=True)
    weights.copy_(torch.cat((scores.gather(1, best), (total / factor).expand(-1, shared)), 1))
    ids.copy_(torch.cat((best, (EXPERTS + torch.arange(shared)).expand(len(best), -1)), 1))
    weights /= total if flags & DG.GATE_RENORMALIZE else 1
    weights *= factor if flags & DG.GATE_SCALE_OUTPUT else 1


def expected_row(row, scores, bias, topk, scoring_func, **given):
    """One token's weights and ids as SGLang 1.0 defines them, in float64."""
    real, counts = given["num_token_non_padded"], given["dp_real_rows"]
    rank, place = divmod(row, TOKENS // 3)
    if (real is not None and row >= real) or (counts is not None and place >= counts[rank]):
        return [0.0] * topk, [-1] * topk
    if given["input_ids"] is not None and given["input_ids"][row] == given["bias_alt_token_id"]:
        bias = given["bias_alt"]
    x, cap = scores[row].double(), given["moe_softcapping"]
    if scoring_func == "softmax":
        ranks = values = ((cap * (x / cap).tanh() if cap else x) + bias).softmax(0)
    else:
        values = SCORES[scoring_func](x)
        ranks = values + bias
    shared, factor = given["num_fused_shared_experts"], given["routed_scaling_factor"]
    ids = ranks.argsort(descending=True)[: topk - shared]
    weights = values[ids] / (values[ids].sum() + given["renormalize_epsilon"] if given["renormalize"] else 1)
    scale = factor if given["apply_routed_scaling_factor_on_output"] else 1
    return (weights * scale).tolist() + [scale / factor] * shared, ids.tolist() + [EXPERTS + j for j in range(shared)]


def test_any_mix_of_keywords(monkeypatch):
    monkeypatch.setattr(_native, "moe_gate", kernel)
    pick = random.Random(0).choice
    for _ in range(200):
        given = {
            "scores": torch.randn(TOKENS, EXPERTS).to(pick([torch.float32, torch.bfloat16])),
            "bias": torch.randn(EXPERTS),
            "topk": TOPK,
            "scoring_func": pick(list(SCORES)),
            "num_fused_shared_experts": pick([0, 1, 2]),
            "renormalize": pick([False, True]),
            "routed_scaling_factor": 2.5,
            "apply_routed_scaling_factor_on_output": pick([False, True]),
            "moe_softcapping": pick([0.0, 1.5]),
            "bias_alt": torch.randn(EXPERTS),
            "input_ids": pick([None, torch.randint(6, 9, (TOKENS,))]),
            "bias_alt_token_id": 7,
            "num_token_non_padded": pick([None, torch.tensor(9), torch.tensor([0]), torch.tensor([99])]),
            "dp_real_rows": pick([None, torch.tensor([4, 0, 2])]),
            "renormalize_epsilon": pick([0.0, 0.25]),
        }
        scores, packed = given["scores"].clone(), i32(TOKENS, TOPK)
        weights, ids = dgjit.moe_fused_gate(**given, packed_out=packed)
        expected_weights, expected_ids = zip(*(expected_row(row, **given) for row in range(TOKENS)), strict=True)
        assert ids.dtype == torch.int32 and ids.tolist() == list(expected_ids)
        torch.testing.assert_close(weights, torch.tensor(expected_weights), rtol=1e-5, atol=0)
        assert torch.equal(scores, given["scores"])
        # Each word is a BF16 weight in its low half, and the id in its high one.
        halves = torch.stack((weights.bfloat16().view(torch.int16), ids.short()), -1).flatten().tolist()
        assert struct.pack(f"<{packed.numel()}i", *packed.flatten().tolist()) == struct.pack(
            f"<{len(halves)}h", *halves
        )


def test_keywords_are_traced(gpu):
    def gate(scores, bias, real, packed):
        keywords = {"num_token_non_padded": real, "renormalize_epsilon": 1e-20, "packed_out": packed}
        return dgjit.moe_fused_gate(scores, bias, TOPK, "sqrtsoftplus", 1, **keywords)

    compiled = torch.compile(gate, fullgraph=True, backend="aot_eager")
    weights, ids = compiled(f32(TOKENS, EXPERTS), f32(EXPERTS), torch.tensor(5), i32(TOKENS, TOPK))
    assert (weights[5:] == 0).all() and (ids[5:] == -1).all()


@pytest.mark.parametrize(
    ("message", "keywords"),
    [
        (r"bias\.shape = \[1\]: must be \[16\]", {"bias": f32(1), "scoring_func": "softmax"}),
        (r"bias_alt_token_id is None", {"input_ids": i32(TOKENS), "bias_alt": f32(EXPERTS)}),
        (r"bias_alt is of <class 'NoneType'>", {"input_ids": i32(TOKENS), "bias_alt_token_id": 1}),
        (r"input_ids\.shape = \[1\]", {"input_ids": i32(1), "bias_alt_token_id": 1, "bias_alt": f32(EXPERTS)}),
        (r"num_token_non_padded\.shape = \[2\]", {"num_token_non_padded": i32(2)}),
        (r"num_token_non_padded is of <class 'int'>", {"num_token_non_padded": 2}),
        (r"num_token_non_padded\.device = meta", {"num_token_non_padded": i32(1).to("meta")}),
        (r"dp_real_rows has 5 elements: must divide the 12 rows", {"dp_real_rows": i32(5)}),
        (r"packed_out\.shape = \[12, 5\]", {"packed_out": i32(TOKENS, 5)}),
        (r"packed_out\.dtype = torch\.float32", {"packed_out": f32(TOKENS, TOPK)}),
    ],
)
def test_a_bad_keyword_is_named(gpu, message, keywords):
    with pytest.raises(dgjit.InvalidError, match=f"^{message}"):
        dgjit.moe_fused_gate(f32(TOKENS, EXPERTS), **{"bias": None, "topk": TOPK} | keywords)
