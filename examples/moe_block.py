"""A DeepSeek-style MoE block on dgjit: gate, quantize, experts. It checks itself against plain PyTorch.

Nothing in it waits for the GPU, so it can be captured in a CUDA graph or given to torch.compile.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

import dgjit

GROUPS, TOPK_GROUPS, ROUTED_TOPK, ROUTED_SCALE = 8, 4, 6, 2.5


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)


class MoeBlock(nn.Module):
    """Routed experts and one shared expert, which is the last, with FP8 weights in blocks of 128 x 128."""

    def __init__(self, experts: int, hidden: int, width: int) -> None:
        super().__init__()

        def random_weights(*shape: int) -> Tensor:
            return torch.randn(shape, device="cuda") / math.sqrt(shape[-1])

        self.router = random_weights(experts, hidden)
        self.bias = random_weights(experts)
        self.gate_up, self.gate_up_scale = dgjit.quantize(
            random_weights(experts + 1, 2 * width, hidden), block="128x128"
        )
        self.down, self.down_scale = dgjit.quantize(random_weights(experts + 1, hidden, width), block="128x128")

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = dgjit.moe_gate(
            x.float() @ self.router.T,
            ROUTED_TOPK + 1,
            bias=self.bias,
            groups=GROUPS,
            topk_groups=TOPK_GROUPS,
            shared_experts=1,
            routed_scaling_factor=ROUTED_SCALE,
            scale_output=True,
        )
        # A row for each (token, slot), sorted by expert. Groups given by offsets need no padding.
        row_experts, row_slots = ids.flatten().sort(stable=True)
        every_expert = torch.arange(len(self.down) + 1, dtype=torch.int32, device=x.device)
        offsets = torch.searchsorted(row_experts, every_expert, out_int32=True)

        a, a_scale = dgjit.quantize(x[row_slots // ids.shape[1]])
        gate_up = dgjit.grouped_gemm(a, self.gate_up, offsets, "offsets", a_scale=a_scale, b_scale=self.gate_up_scale)
        h, h_scale = dgjit.swiglu_quantize(gate_up, row_weights=weights.flatten()[row_slots])
        rows = dgjit.grouped_gemm(h, self.down, offsets, "offsets", a_scale=h_scale, b_scale=self.down_scale)
        return rows[row_slots.argsort()].view(*ids.shape, -1).sum(1)

    def reference(self, x: Tensor) -> Tensor:
        """The same in FP32, with activations that are not quantized."""
        x = x.float()
        scores = (x @ self.router.T).sigmoid()
        ranks = (scores + self.bias).view(len(x), GROUPS, -1)
        group_ranks = ranks.topk(2).values.sum(-1, keepdim=True)
        competes = group_ranks >= group_ranks.topk(TOPK_GROUPS, dim=1).values[:, -1:]
        chosen = ranks.masked_fill(~competes, -torch.inf).flatten(1).topk(ROUTED_TOPK).indices
        routed = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        weights = torch.cat((routed / routed.sum(1, keepdim=True) * ROUTED_SCALE, torch.ones_like(x[:, :1])), 1)
        gate, up = torch.einsum("th,eih->tei", x, dequantize(self.gate_up, self.gate_up_scale)).chunk(2, -1)
        return torch.einsum("tei,ehi->th", silu(gate) * up * weights[..., None], dequantize(self.down, self.down_scale))


def main() -> None:
    torch.manual_seed(0)
    block = MoeBlock(experts=64, hidden=1024, width=256)
    x = torch.randn(100, 1024, device="cuda", dtype=torch.bfloat16)
    expected = block.reference(x)
    error = float((block(x) - expected).norm() / expected.norm())
    # Rounding the activations to E4M3, three times over, accounts for about 0.05.
    print(f"relative error against FP32: {error:.3f}")
    if not error < 0.06:
        raise SystemExit("that is too large")


if __name__ == "__main__":
    main()
