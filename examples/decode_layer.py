"""Times the linear and expert work of one DeepSeek-V3 decode layer, from BF16 in to BF16 out, and prints CSV rows.

The sizes are one rank's of TP 8. Attention, norms and the all-reduce are left out. A CUDA graph runs through eight
layers, so that the weights come from memory. The limit is that of an H100.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import dgjit

PDL = dgjit.Options(pdl=True)
HIDDEN, EXPERTS, WIDTH, TOPK = 7168, 256, 256, 8
PROJECTIONS = (2112, HIDDEN), (3072, 1536), (HIDDEN, 2048)
BYTES_PER_US, LAUNCH_US = 3.2e6, 0.6


def random_weights(*shape: int) -> dgjit.PackedWeights:
    codes = torch.randint(0, 0x77, shape, dtype=torch.uint8, device="cuda").view(torch.float8_e4m3fn)
    scales = torch.full((*shape[:-2], -(-shape[-2] // 128), shape[-1] // 128), 1e-4, device="cuda")
    return dgjit.pack_weights({"weight": codes, "weight_scale_inv": scales}, "fp8", block=(128, 128))


def random_experts(*count: int) -> dgjit.Experts:
    return dgjit.Experts(random_weights(*count, 2 * WIDTH, HIDDEN), random_weights(*count, HIDDEN, WIDTH))


class Layer(NamedTuple):
    projections: list[dgjit.PackedWeights]
    router: Tensor
    bias: Tensor
    routed: dgjit.Experts
    shared: dgjit.Experts


def random_layer() -> Layer:
    router = torch.randn(EXPERTS, HIDDEN, dtype=torch.bfloat16, device="cuda") * 0.02
    projections = [random_weights(*shape) for shape in PROJECTIONS]
    return Layer(projections, router, torch.zeros(EXPERTS, device="cuda"), random_experts(EXPERTS), random_experts())


class Step:
    """The parts of a decode step, on random tokens."""

    def __init__(self, tokens: int) -> None:
        self.inputs = [torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda") for _, k in PROJECTIONS]
        self.quantized = [dgjit.quantize(x, column_major=True) for x in self.inputs]

    def gemms_only(self, layer: Layer) -> list[Tensor]:
        """As after `rms_norm_quantize`."""
        pairs = zip(self.quantized, layer.projections, strict=True)
        return [dgjit.gemm(a, b, a_scale=scales, constant_weights=True, options=PDL) for (a, scales), b in pairs]

    def projections(self, layer: Layer) -> list[Tensor]:
        pairs = zip(self.inputs, layer.projections, strict=True)
        return [dgjit.linear(x, weights, constant_weights=True, options=PDL) for x, weights in pairs]

    def route(self, layer: Layer) -> tuple[Tensor, Tensor]:
        return dgjit.moe_router(
            self.inputs[0],
            layer.router,
            TOPK,
            bias=layer.bias,
            groups=8,
            topk_groups=4,
            constant_weights=True,
            options=PDL,
        )

    def moe_block(self, layer: Layer) -> Tensor:
        weights, ids = self.route(layer)
        return dgjit.moe_layer(self.inputs[0], ids, weights, layer.routed, shared=layer.shared, options=PDL)


def microseconds(part: Callable[[Layer], object], layers: Sequence[Layer]) -> float:
    part(layers[0])
    torch.cuda.synchronize()
    graph, times = torch.cuda.CUDAGraph(), []
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        for layer in layers:
            part(layer)
    for _ in range(11):
        torch.cuda._sleep(200_000)  # type: ignore[no-untyped-call]  # Hides the host's work.
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(layers))
    return statistics.median(times[2:])


def main(token_counts: Sequence[int] = (1, 8, 32, 128), layer_count: int = 8) -> None:
    layers = [random_layer() for _ in range(layer_count)]
    dense_bytes, router_bytes = sum(n * k for n, k in PROJECTIONS), 2 * EXPERTS * HIDDEN
    for tokens in token_counts:
        step = Step(tokens)
        experts = 1 + statistics.mean(len(set(step.route(layer)[1].flatten().tolist())) for layer in layers)
        parts: dict[Callable[[Layer], object], float] = {
            step.gemms_only: dense_bytes,
            step.projections: dense_bytes,
            step.route: router_bytes,
            step.moe_block: router_bytes + experts * 3 * WIDTH * HIDDEN,
        }
        for part, size in parts.items():
            print(f"layer_{part.__name__},tokens={tokens},dgjit,{microseconds(part, layers):.2f}")
            print(f"layer_{part.__name__},tokens={tokens},limit,{size / BYTES_PER_US + LAUNCH_US:.2f}", flush=True)


if __name__ == "__main__":
    main()
