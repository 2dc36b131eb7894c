"""Experts and dense MLPs from weights as checkpoints have them, and their float64 results."""

from typing import NamedTuple

import torch
from torch.nn.functional import silu

import dgjit
from checkpoints import BF16, F16, F32
from reference import E4M3, ints, randn

EXPERTS, TOPK, HIDDEN, INTER = 6, 3, 384, 256
BOUNDS = {F16: 0.0015, BF16: 0.01, E4M3: 0.08}


def swiglu(gate, up):
    return silu(gate) * up


class Mlp(NamedTuple):
    packed: dgjit.Experts
    l1: torch.Tensor
    l2: torch.Tensor

    def __call__(self, x, expert=..., function=swiglu, gating="halves"):
        def bias(given):
            return 0 if given is None else given[expert].double()

        sums = x @ self.l1[expert].mT + bias(self.packed.l1_bias)
        parts = {"halves": sums.chunk(2, -1), "interleaved": (sums[:, ::2], sums[:, 1::2]), "none": (sums,)}
        return function(*parts[gating]) @ self.l2[expert].mT + bias(self.packed.l2_bias)


def mlp(make, *experts, hidden=HIDDEN, inter=INTER, gated=True, activations=None, **more):
    layers = make(*experts, inter * (1 + gated), hidden), make(*experts, hidden, inter)
    packed = (layer.pack(activations=activations) for layer in layers)
    return Mlp(dgjit.Experts(*packed, **more), *(layer.read().exact for layer in layers))


def tokens_for(routed, count=37, dtype=BF16, ids=EXPERTS):
    """The first linear's sums are about 1. Ids repeat, and some are -1 or too large."""
    size = routed.l1.square().sum(-1).mean().rsqrt()
    x = (randn(count, routed.l1.shape[-1], dtype=F32) * size).to(dtype)
    return x, ints(torch.randint(-1, ids + 1, (count, TOPK)).tolist()), randn(count, TOPK, dtype=F32)


def expected(routed, x, ids, weights, on_input=False, **how):
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        tokens, slots = (ids == expert).nonzero().unbind(1)
        weight = weights[tokens, slots, None].double()
        results = routed(x[tokens].double() * (weight if on_input else 1), expert, **how)
        y.index_add_(0, tokens, results * (1 if on_input else weight))
    return y


def assert_close(y, exact, precision):
    assert (y.double() - exact).norm() <= BOUNDS[precision] * exact.norm()
