"""Prints the host time of a warm call, in microseconds. Run it on an idle GPU, with both packages installed."""

import statistics
import time
from functools import partial

import torch

import deep_gemm
import dgjit
from reference import E4M3, ints, randn, to_fp8

# Few enough calls that the driver's launch queue never fills.
CALLS, ROUNDS = 100, 25
TOKENS, WIDTH, EXPERTS = 16, 256, 8


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def packed(*shape):
    return dgjit.pack_weights({"weight": randn(*shape)}, "plain")


def both(function, *inputs, outputs, **keywords):
    """A function's call with its outputs given, and one that allocates them. `outputs` names their keywords."""
    allocating = partial(function, *inputs, **keywords)
    results = allocating()
    given = dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
    return function.__name__, partial(allocating, **given), allocating


def gemms(x):
    (a, a_scale), (b, b_scale) = dgjit.quantize(x), to_fp8(randn(WIDTH, WIDTH), (128, 128))
    batch, counts = randn(2, TOKENS, WIDTH), ints([TOKENS, TOKENS])
    yield both(dgjit.gemm, a, b, a_scale=a_scale, b_scale=b_scale, outputs=["d"])
    yield both(dgjit.batched_gemm, batch, batch, outputs=["d"])
    yield both(dgjit.batch_reduce_gemm, batch, batch, outputs=["d"])
    yield both(dgjit.grouped_gemm, batch, batch, counts, "masked", outputs=["d"])
    by_ids = partial(dgjit.grouped_gemm, x, batch, ints([0] * TOKENS), "ids")
    yield "grouped_gemm by ids", partial(by_ids, by_ids()), by_ids
    yield "deep_gemm.fp8_gemm_nt", partial(deep_gemm.fp8_gemm_nt, (a, a_scale), (b, b_scale), randn(*x.shape)), None
    yield both(torch.mm, x, x.T, outputs=["out"])


def token_operators(x):
    cache, slots = ints([0] * 64 * 132, torch.uint8).view(1, -1), ints(range(TOKENS))
    yield both(dgjit.quantize, x, outputs=["out"])
    yield both(dgjit.swiglu_quantize, x, outputs=["out"])
    yield both(dgjit.rms_norm, x, x[0], outputs=["normalized"])
    yield both(dgjit.rms_norm_quantize, x, x[0], outputs=["out"])
    yield both(dgjit.transform_scales, floats(TOKENS, 2), outputs=["output"])
    yield "kv_store", partial(dgjit.kv_store, x[:, :128], cache, slots, format="indexer", page_size=64), None
    store = partial(dgjit.fused_store_cache, x[:, :128], cache, slots, page_size=64, type="indexer")
    yield "fused_store_cache", store, None
    yield both(dgjit.moe_gate, x, 8, outputs=["weights", "ids"])
    yield "moe_fused_gate", None, partial(dgjit.moe_fused_gate, x, None, 8)
    yield both(dgjit.moe_router, x[:1], x[:EXPERTS], 2, outputs=["weights", "ids"])


def indexer(x):
    q, weights, keys = randn(TOKENS, 32, 128, dtype=E4M3), floats(TOKENS, 32), randn(64, 128, dtype=E4M3)
    zeros, ends, logits = ints([0] * TOKENS), ints([64] * TOKENS), floats(TOKENS, 64)
    cache, table = ints([0] * 64 * 132, torch.uint8).view(1, 64, 1, 132), zeros[:, None]
    yield both(dgjit.mqa_logits, q, keys, floats(64), weights, zeros, ends, outputs=["logits"])
    yield both(dgjit.paged_mqa_logits, q[:, None], cache, weights, ends, table, 64, outputs=["logits"])
    yield both(dgjit.topk_logits, logits, 8, outputs=["positions"])
    yield both(dgjit.topk_slots, logits, 8, table, 64, outputs=["slots"])
    yield both(dgjit.hc_prenorm_gemm, x, floats(24, WIDTH), outputs=["d", "square_sums"])


def layers(token):
    experts = dgjit.Experts(packed(EXPERTS, 2 * WIDTH, WIDTH), packed(EXPERTS, WIDTH, WIDTH))
    routing = ints([[0, 1]]), floats(1, 2)
    yield both(dgjit.linear, token, experts.l2[0], outputs=["y"])
    yield both(dgjit.mlp, token, dgjit.Experts(experts.l1[0], experts.l2[0]), outputs=["y"])
    yield both(dgjit.moe_layer, token, *routing, experts, outputs=["y"])

    shape = {"experts": EXPERTS, "max_tokens": TOKENS, "topk": 2, "hidden": WIDTH}
    buffer = dgjit.MoeBuffer(None, **shape, intermediate=WIDTH, weight_format="e4m3")
    linears = [to_fp8(randn(EXPERTS, rows, WIDTH), (128, 128)) for rows in (2 * WIDTH, WIDTH)]
    yield "MoeBuffer.load_tokens", partial(buffer.load_tokens, token, *routing), None
    mega_moe = partial(dgjit.mega_moe, buffer, *linears)
    yield "mega_moe", partial(mega_moe, randn(1, WIDTH)), partial(mega_moe, 1)
    buffer = dgjit.MoeBuffer(None, **shape, weight_format="packed")
    yield both(dgjit.mega_moe_layer, buffer, token, *routing, experts, outputs=["y"])


def deep_gemm_calls(x):
    """What the engines call in each step, beside the dense GEMM."""
    a, b = dgjit.quantize(randn(2, TOKENS, WIDTH)), to_fp8(randn(2, WIDTH, WIDTH), (128, 128))
    d, rows, ends = randn(2, TOKENS, WIDTH), ints([0] * TOKENS), ints([64] * TOKENS)
    yield "deep_gemm, BF16", partial(deep_gemm.bf16_gemm_nt, x, randn(WIDTH, WIDTH), d[0]), None
    yield "deep_gemm, masked", partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, a, b, d, ints([1, 2]), 2), None
    contiguous = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, dgjit.quantize(x), b, d[0], rows)
    yield "deep_gemm, contiguous", contiguous, None

    q, weights, keys = randn(TOKENS, 32, 128, dtype=E4M3), floats(TOKENS, 32), (randn(64, 128, dtype=E4M3), floats(64))
    paged = q[:, None], ints([0] * 64 * 132, torch.uint8).view(1, 64, 1, 132), weights, ends, rows[:, None], None, 64
    yield "deep_gemm, logits", None, partial(deep_gemm.fp8_mqa_logits, q, keys, weights, rows, ends)
    yield "deep_gemm, paged logits", None, partial(deep_gemm.fp8_paged_mqa_logits, *paged)

    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, EXPERTS, TOKENS, 2, WIDTH, WIDTH, mma_type="fp8xfp8")
    tokens = x[:1], ints([[0, 1]]), floats(1, 2), buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    linears = [to_fp8(randn(EXPERTS, rows, WIDTH), (128, 128)) for rows in (2 * WIDTH, WIDTH)]
    yield "deep_gemm, pre-dispatch", partial(deep_gemm.mega_moe_pre_dispatch_sm90, *tokens, 1), None
    yield "deep_gemm, Mega MoE", partial(deep_gemm.fp8_mega_moe, randn(1, WIDTH), *linears, buffer), None


def calls():
    """For each operator: its name, a call with its outputs given, and one that allocates them. Either may be None."""
    x = randn(TOKENS, WIDTH)
    for family in (gemms(x), token_operators(x), indexer(x), layers(x[:1]), deep_gemm_calls(x)):
        yield from family


def microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    operators = list(calls())
    times = {call: [] for _, *forms in operators for call in forms if call}
    # Each round takes every call, so that a slow spell of the machine falls on all alike.
    for _ in range(ROUNDS):
        for call, rounds in times.items():
            rounds.append(microseconds(call))
    print(f"{'':24} {'given':>10} {'allocating':>10}")
    for name, *forms in operators:
        print(f"{name:24}", *(f"{statistics.median(times[call]):10.2f}" if call else " " * 10 for call in forms))


if __name__ == "__main__":
    main()
