"""Prints the host time of a warm call, in microseconds. Run it on an idle GPU, with both packages installed."""

import statistics
import time

import torch

import deep_gemm
import dgjit

# Few enough calls that the driver's launch queue never fills.
CALLS, ROUNDS = 200, 25


def report(name, call):
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((time.perf_counter() - start) / CALLS * 1e6)
    print(f"{statistics.median(rounds):6.2f}  {name}", flush=True)


def report_gemm(m, n, k, column_major=True):
    a = dgjit.quantize(torch.randn(m, k, device="cuda"), column_major=column_major)
    b = dgjit.quantize(torch.randn(n, k, device="cuda"), block="128x128")
    d = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    name = f"deep_gemm.fp8_gemm_nt m={m} n={n} k={k}, {'column' if column_major else 'row'}-major scales"
    report(name, lambda: deep_gemm.fp8_gemm_nt(a, b, d))


def report_layers(x):
    def weights(*shape):
        return dgjit.pack_weights({"weight": torch.randn(shape, dtype=x.dtype, device="cuda")}, "plain")

    square, experts = weights(256, 256), dgjit.Experts(weights(8, 512, 256), weights(8, 256, 256))
    router, token, y = x[:8], x[:1], torch.empty_like(x[:1])
    routing, ids = dgjit.moe_router(token, router, 2)
    report("dgjit.linear, given its output", lambda: dgjit.linear(token, square, None, y))
    report("dgjit.moe_router, given its outputs", lambda: dgjit.moe_router(token, router, 2, weights=routing, ids=ids))
    report("dgjit.moe_layer, one token, given its output", lambda: dgjit.moe_layer(token, ids, routing, experts, y))


def main():
    for shape in [(1, 2112, 7168), (16, 4096, 7168), (16, 7168, 2048), (128, 4096, 7168), (1024, 4096, 1024)]:
        report_gemm(*shape)
    report_gemm(16, 4096, 7168, column_major=False)

    x = torch.randn(16, 256, dtype=torch.bfloat16, device="cuda")
    quantized, product = dgjit.quantize(x), x @ x.T
    report("dgjit.quantize, given its outputs", lambda: dgjit.quantize(x, out=quantized))
    report("dgjit.moe_fused_gate", lambda: dgjit.moe_fused_gate(x, None, 8))
    report_layers(x)
    transposed = x.T
    report("torch.mm, given its output", lambda: torch.mm(x, transposed, out=product))


if __name__ == "__main__":
    main()
