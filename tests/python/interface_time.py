"""Prints the microseconds of the same calls through each interface. Run it as host_time.py.

A cell is the GPU's time in a CUDA graph, then the host's time without one. C's is from `dgjit bench`. As there, the
weights come from memory, and PDL is on. Each function makes several calls, so that a compiled one pays for its guards
less often. `dgjit` makes its outputs, and `deep_gemm` is given them.
"""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import deep_gemm
import dgjit
from _dgjit_command import program
from reference import ints, randn

CALLS, ROUNDS = 8, 9
GROUPS, TOPK, HIDDEN, WIDTH = 24, 4, 5120, 1536
PDL = dgjit.Options(pdl=True)

Pair = tuple[Tensor, Tensor]
Call = Callable[[int], object]
# The call as text, and as functions of its number for dgjit and deep_gemm.
Case = tuple[str, Call, Call | None]


def weights(*shape: int) -> Pair:
    return dgjit.quantize(randn(*shape), block="128x128")


def dense(m: int, n: int = 6144) -> Case:
    (a, a_scale), d = dgjit.quantize(randn(m, HIDDEN)), randn(m, n)
    b = [weights(n, HIDDEN) for _ in range(CALLS)]
    return (
        f"fp8_dense m={m} n={n} k={HIDDEN}",
        lambda i: dgjit.gemm(a, b[i][0], a_scale=a_scale, b_scale=b[i][1], options=PDL),
        lambda i: deep_gemm.fp8_gemm_nt((a, a_scale), b[i], d),
    )


def group_rows(rows: int) -> list[int]:
    return [round(rows * (0.7 + 0.6 * group / (GROUPS - 1))) for group in range(GROUPS)]


def masked(b: Pair, rows: int, most: int = 256) -> Case:
    (a, a_scale), counts = dgjit.quantize(randn(GROUPS, most, HIDDEN)), ints(group_rows(rows))
    d = randn(GROUPS, most, 2 * WIDTH)
    call = partial(dgjit.grouped_gemm, a_scale=a_scale, b_scale=b[1], expected_m=rows, options=PDL)
    return (
        f"fp8_masked groups={GROUPS} rows={rows} n={2 * WIDTH} k={HIDDEN}",
        lambda _: call(a, b[0], counts, "masked"),
        lambda _: deep_gemm.m_grouped_fp8_gemm_nt_masked((a, a_scale), b, d, counts, rows),
    )


def contiguous(b: Pair, rows: int) -> Case:
    ids = ints([id for group, count in enumerate(group_rows(rows)) for id in [group] * count + [-1] * (-count % 128)])
    (a, a_scale), d = dgjit.quantize(randn(len(ids), HIDDEN)), randn(len(ids), 2 * WIDTH)
    return (
        f"fp8_contiguous groups={GROUPS} rows={rows} n={2 * WIDTH} k={HIDDEN}",
        lambda _: dgjit.grouped_gemm(a, b[0], ids, "ids", a_scale=a_scale, b_scale=b[1], options=PDL),
        lambda _: deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a, a_scale), b, d, ids),
    )


def layers(l1: Pair, l2: Pair, tokens: int) -> Iterator[Case]:
    x, (scores, ids) = randn(tokens, HIDDEN), randn(tokens, GROUPS, dtype=torch.float32).topk(TOPK)
    experts = dgjit.Experts(*(dgjit.pack_weights({"weight": w, "weight_scale_inv": s}, "fp8") for w, s in (l1, l2)))
    shape = f"tokens={tokens} experts={GROUPS} topk={TOPK} hidden={HIDDEN} inter={WIDTH}"
    yield f"moe_layer weights=fp8 {shape}", lambda _: dgjit.moe_layer(x, ids, scores, experts, options=PDL), None

    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, GROUPS, tokens, TOPK, HIDDEN, WIDTH, mma_type="fp8xfp8")
    views = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    yield (
        f"moe_load_tokens weights=fp8 tokens={tokens} topk={TOPK} hidden={HIDDEN}",
        lambda _: buffer.load_tokens(x, ids, scores, options=PDL),
        lambda _: deep_gemm.mega_moe_pre_dispatch_sm90(x, ids, scores, *views, tokens),
    )
    buffer.load_tokens(x, ids, scores)
    yield (
        f"moe_fp8 {shape}",
        lambda _: dgjit.mega_moe(buffer, l1, l2, tokens, options=PDL),
        lambda _: deep_gemm.fp8_mega_moe(x, l1, l2, buffer),
    )


def cases() -> Iterator[Case]:
    l1, l2 = weights(GROUPS, 2 * WIDTH, HIDDEN), weights(GROUPS, HIDDEN, WIDTH)
    yield from (dense(6), dense(3000), masked(l1, 6), contiguous(l1, 400), *layers(l1, l2, 3), *layers(l1, l2, 1500))


def repeated(call: Call) -> Callable[[], object]:
    return lambda: [call(number) for number in range(CALLS)]


def median_time(function: Callable[[], object]) -> tuple[float, float]:
    """Of one call, on the GPU and on the host."""
    times, (start, end) = [], (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        torch.cuda._sleep(1 << 20)  # So that the GPU never waits for the host.
        start.record()
        before = time.perf_counter()
        function()
        host = time.perf_counter() - before
        end.record()
        end.synchronize()
        times.append((start.elapsed_time(end) * 1e3 / CALLS, host * 1e6 / CALLS))
        time.sleep(times[-1][0] * CALLS * 2e-6)  # To stay under the power cap.
    on_gpu, on_host = map(statistics.median, zip(*times, strict=True))
    return on_gpu, on_host


def cell(function: Callable[[], object]) -> str:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return f"{median_time(graph.replay)[0]:10.1f} {median_time(function)[1]:5.1f}"


def in_c(call: str) -> str:
    command = program(), "bench", call, "--csv", "--no-peers", "--quick"
    rows = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return next(row.split(",")[-1] for row in rows if ",dgjit," in row)


def main() -> None:
    deep_gemm.set_pdl(True)
    print(f"{'C':>8} {'dgjit':>16} {'deep_gemm':>16} {'torch.compile':>16}")
    for text, own, deep in cases():
        torch.compiler.reset()
        functions = repeated(own), deep and repeated(deep), torch.compile(repeated(own), fullgraph=True)
        print(f"{in_c(text):>8}", *(cell(function) if function else " " * 16 for function in functions), "", text)


if __name__ == "__main__":
    main()
