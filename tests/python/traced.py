"""One function that calls every operator, for torch.compile."""

import torch

import deep_gemm
import dgjit
from checkpoints import awq
from reference import E4M3, ints, randn, to_fp4, to_fp8


def make_inputs(tokens):
    return {
        "x": randn(tokens, 512),
        "fp8": to_fp8(randn(2, 256, 512), (128, 128)),
        "fp4": to_fp4(randn(256, 512)),
        "int4": awq(64, 512).pack(),
        "experts": dgjit.Experts(awq(2, 256, 512).pack(), awq(2, 512, 128).pack()),
        "bf16": randn(4, 64, 128),
        "fp32": randn(24, 512, dtype=torch.float32),
        "q": randn(tokens, 32, 128, dtype=E4M3),
        "total": randn(tokens, 256, dtype=torch.float32),
        "cache": ints([0] * 64 * 132, torch.uint8).view(1, 64, 1, 132),
        "slots": ints(range(tokens)),
        "ends": ints([tokens] * tokens),
        "zeros": ints([0] * tokens),
    }


def every_operator(x, fp8, fp4, int4, experts, bf16, fp32, q, total, cache, slots, ends, zeros):
    """Also writes to `total` and `cache`."""
    tokens, a = x.shape[0], dgjit.quantize(x)
    dense, grouped, heads = x.new_empty(tokens, 256), x.new_empty(tokens, 256), x.new_empty(tokens, 4, 64)
    deep_gemm.fp8_gemm_nt(a, (fp8[0][0], fp8[1][0]), dense, recipe=(1, 128, 128))
    deep_gemm.fp8_gemm_nt(a, (fp8[0][1], fp8[1][1]), total, c=total)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(deep_gemm.per_token_cast_to_fp8(x, False), fp8, grouped, zeros)
    deep_gemm.einsum("bhr,hdr->bhd", x.view(tokens, 4, 128), bf16, heads)
    packed, packed_scale = dgjit.pack_fp4(*fp4)
    narrow = dgjit.gemm(a[0], packed, a_scale=a[1], b_scale=packed_scale, options=dgjit.Options(pdl=True))

    weights, ids = dgjit.moe_fused_gate(total, None, 32)
    keys, key_scales = dgjit.swiglu_quantize(dense, limit=7.0)
    logits = deep_gemm.fp8_mqa_logits(q, (keys, key_scales), weights, zeros, ends)
    dgjit.fused_store_cache(dense[:, :128], cache, slots, page_size=64, type="indexer")
    paged = deep_gemm.fp8_paged_mqa_logits(q[:, None], cache, weights, ends, zeros[:, None], None, 64, True)
    return (
        *(dense, grouped, heads, narrow, weights, ids, logits, paged),
        *dgjit.hc_prenorm_gemm(x, fp32),
        dgjit.gemm(x, int4),
        dgjit.linear(x, int4, activation="gelu"),
        dgjit.moe_layer(x, ids[:, :2] % 2, weights[:, :2], experts, limit=7.0),
        dgjit.topk_logits(paged, 4),
        dgjit.topk_slots(paged, 4, zeros[:, None], 64),
        *dgjit.moe_router(x, bf16.view(64, 512), 4),
        dgjit.rms_norm(x, x[0], residual=x * 2),
        dgjit.batch_reduce_gemm(bf16, bf16),
    )
