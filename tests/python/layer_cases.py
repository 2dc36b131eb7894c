"""Layers in any format of saved.py, and what they give in float64."""

import torch
from torch.nn.functional import silu

from reference import assert_close
from saved import OF_EXPERTS, uneven

EXPERTS, TOPK = 8, 2


def assert_right(y, exact, name, linears=1):
    """Within the bounds of docs/accuracy.md and docs/moe-layer.md, for inputs that the reference does not round."""
    assert_close(y, exact, linears * (0.04 if OF_EXPERTS[name].rounds_inputs else 0.005))


def projections(name, shapes, device):
    """Their tensors under their names, and each one's weights."""
    layers = {prefix: OF_EXPERTS[name].quantize(uneven(*shape, device)) for prefix, shape in shapes.items()}
    tensors = {f"{prefix}.{key}": tensor for prefix, layer in layers.items() for key, tensor in layer.tensors.items()}
    return tensors, [layer.read().exact for layer in layers.values()]


class Experts:
    def __init__(self, name, hidden, width, device, names=("gate_proj", "up_proj", "down_proj")):
        sizes = dict(zip(names, ((width, hidden), (width, hidden), (hidden, width)), strict=True))
        shapes = {f"{expert}.{projection}": size for expert in range(EXPERTS) for projection, size in sizes.items()}
        self.tensors, exact = projections(name, shapes, device)
        self.gate, self.up, self.down = (torch.stack(exact[start::3]) for start in range(3))

    def __call__(self, x, ids, weights, columns=slice(None), held=range(EXPERTS)):
        """Of a rank that has only these columns of the width, and these experts."""
        gate, up = (torch.einsum("th,eih->tei", x.double(), each[:, columns]) for each in (self.gate, self.up))
        return combine(torch.einsum("tei,ehi->teh", silu(gate) * up, self.down[..., columns]), ids, weights, held)


def combine(results, ids, weights, held=range(EXPERTS)):
    """From every expert's result for every token."""
    factors = results.new_zeros(results.shape[:2]).scatter_add_(1, ids.long(), weights.double())
    return torch.einsum("te,teh->th", factors[:, held], results[:, held])


def gpt_oss(tensors, exact, x, ids, weights):
    sums = torch.einsum("th,eih->tei", x.double(), exact[0]) + tensors["gate_up_proj_bias"]
    gate, up = sums[..., ::2].clamp(max=7), sums[..., 1::2].clamp(-7, 7)
    inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    return combine(torch.einsum("tei,ehi->teh", inner, exact[1]) + tensors["down_proj_bias"], ids, weights)


def routing(logits):
    """Softmax, renormalized."""
    best = logits.double().topk(TOPK)
    return best.indices, best.values.softmax(1).float()


def assert_best(chosen, logits, starts, lengths, place=lambda row, positions: positions):
    """Each row has `place` of its best positions, which count from its start, and then -1."""
    for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        count = min(length, chosen.shape[1])
        best = place(row, logits[row, start : start + length].topk(count).indices.sort().values)
        assert chosen[row].tolist() == best.tolist() + [-1] * (chosen.shape[1] - count)


def share(size, rank, ranks):
    return slice(rank * size // ranks, (rank + 1) * size // ranks)
