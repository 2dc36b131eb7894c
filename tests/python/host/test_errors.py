"""A bad argument is named as its caller wrote it, and nothing is launched."""

import pytest
import torch

import deep_gemm
import dgjit
from experts import Layer, make_tokens
from shapes import bf16, cache, f32, fp4, fp8, i32


def dense(**changes):
    (a, a_scale), (b, b_scale) = fp8(4, 256), fp8(128, 256, rows=128)
    given = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, "d": bf16(4, 128)} | changes
    deep_gemm.fp8_gemm_nt((given.pop("a"), given.pop("a_scale")), (given.pop("b"), given.pop("b_scale")), **given)


def paged(**changes):
    given = {"q": fp8(1, 1, 64, 128)[0], "kv_cache": cache(2, 64, 1, 132), "weights": f32(1, 64)}
    given |= {"context_lens": i32(1), "block_table": i32(1, 2), "schedule_meta": None, "max_context_len": 128}
    deep_gemm.fp8_paged_mqa_logits(**given | changes)


def along_k(ks, **changes):
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(bf16(256, 64), bf16(256, 64), f32(2, 64, 64), ks, i32(2), **changes)


INVALID = {
    r"dg_gemm: b\.dtype = .*FP16.*must be E4M3": lambda: dense(b=torch.empty(128, 256, dtype=torch.float16)),
    r"dg_gemm: b\.dtype = torch\.float8_e5m2": lambda: dense(b=torch.empty(128, 256, dtype=torch.float8_e5m2)),
    r"dg_gemm: a_scale\.dtype = torch\.float64": lambda: dense(a_scale=f32(4, 2).double()),
    r"dg_gemm: b_scale\.shape ends with \[1, 3\]: must be \[1, 2\]": lambda: dense(b_scale=f32(1, 3)),
    r"dg_gemm: b\.stride": lambda: dense(b=fp8(256, 128)[0].T),
    r"dg_gemm: d\.stride": lambda: dense(d=bf16(4, 256)[:, ::2]),
    r"dg_gemm: d\.ndim = 5": lambda: dense(d=bf16(1, 1, 1, 4, 128)),
    r"dg_gemm: a\b.*align": lambda: dense(a=fp8(4, 272)[0][:, 1:257]),
    r"dg_gemm: c is of <class 'list'>": lambda: dense(c=[1.0]),
    r"dg_gemm: c\.device = meta|dg_gemm: c must be a dense": lambda: dense(c=bf16(4, 128).to("meta")),
    r"dg_gemm: c must be a dense tensor": lambda: dense(c=bf16(4, 128).to_sparse()),
    r"dg_gemm: a\.ndim = 1": lambda: dgjit.gemm(bf16(8), bf16(8, 8)),
    r"dg_gemm: d\.dtype = 0": lambda: dense(d=None),
    r"d is None": lambda: deep_gemm.bf16_gemm_nt(bf16(8, 8), bf16(8, 8), None),
    r"dg_gemm: a_scale\.dtype = 0": lambda: dense(a_scale=None, recipe=(1, 128, 128)),
    r"a is of .*must be a pair": lambda: deep_gemm.fp8_gemm_nt(fp8(2, 128)[0], fp8(8, 128), bf16(2, 8)),
    r"b_scale\.shape = \[1, 2\]: must end with \[128, 2\]": lambda: dense(recipe=(1, 1, 128)),
    r"recipe = .*give either": lambda: dense(recipe=(1, 128, 128), recipe_a=(1, 128)),
    r"dg_grouped_gemm: grouped_layout\.dtype": lambda: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(
        bf16(128, 64), bf16(2, 64, 64), bf16(128, 64), i32(128).long()
    ),
    r"dg_grouped_gemm: expected_m = 4294967297": lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(
        bf16(2, 8, 64), bf16(2, 64, 64), bf16(2, 8, 64), i32(2), (1 << 32) + 1
    ),
    r"grouping = 'rows': must be 'ids' or": lambda: dgjit.grouped_gemm(bf16(8, 8), bf16(1, 8, 8), i32(8), "rows"),
    r"ks_cpu\[0\] = -1": lambda: along_k([-1, 156]),
    r"ks_cpu adds up to 257: must be at most a's K, 256": lambda: along_k([100, 157]),
    r"a_scale\.shape\[1\] = 2: must be at least 3": lambda: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(
        fp8(16, 256), fp8(24, 256), f32(2, 16, 24), [100, 156], i32(2)
    ),
    r"dg_moe_gate: scores\.dtype": lambda: dgjit.moe_fused_gate(i32(2, 8), None, 2),
    r"scoring_func = 'tanh'": lambda: dgjit.moe_fused_gate(f32(2, 8), None, 2, "tanh"),
    r"dg_moe_gate: routed_scaling_factor = None": lambda: dgjit.moe_gate(f32(2, 8), 2, routed_scaling_factor=None),
    r"type = 'mla'": lambda: dgjit.fused_store_cache(bf16(1, 128), cache(1, 132), i32(1), page_size=1, type="mla"),
    r"page_size = 2097152": lambda: dgjit.kv_page_bytes("indexer", 1 << 21),
    r"dg_paged_mqa_logits: kv_cache\.stride\[1\] = 144": lambda: paged(kv_cache=cache(2, 64, 1, 144)[..., :132]),
    r"dg_paged_mqa_logits: context_lens\.shape": lambda: paged(context_lens=i32(2)),
    r"dg_mqa_logits: cu_seq_len_k_end\.dtype": lambda: deep_gemm.fp8_mqa_logits(
        fp8(1, 32, 64)[0], fp8(8, 64), f32(1, 32), i32(1), f32(1)
    ),
    r"d\.shape = \[1, 8\]: must be \[4, M, N\]": lambda: deep_gemm.tf32_hc_prenorm_gemm(
        bf16(1, 64), f32(8, 64), f32(1, 8), f32(1), 4
    ),
    r"sf\.shape = \[8, 3\]": lambda: deep_gemm.transform_sf_into_required_layout(f32(8, 3), 8, 128, (1, 32)),
    r"a\.device = cpu": lambda: deep_gemm.cublaslt_gemm_nt(bf16(8, 8), bf16(8, 8), bf16(8, 8)),
    r"dg_moe_.*: num_topk = 33": lambda: deep_gemm.get_symm_buffer_for_mega_moe(None, 64, 1, 33, 128, 128),
    r"dg_mega_moe: cumulative_local_expert_recv_stats\.dtype": lambda: Layer("fp8xfp8")(
        *make_tokens(1), cumulative_local_expert_recv_stats=f32(8)
    ),
    r"l2_weights\[0\]\.dtype = torch.bfloat16": lambda: deep_gemm.fp8_fp4_mega_moe(
        bf16(1, 128), fp4(1, 256, 128), (bf16(1, 128, 128), None), None
    ),
    r"weights has shape \[8, 9\]": lambda: dgjit.pack_fp4(fp4(8, 18)[0], f32(8, 1)),
    r"new_value = 100": lambda: deep_gemm.set_mk_alignment_for_contiguous_layout(100),
    r"new_num_sms = -1": lambda: deep_gemm.set_num_sms(-1),
    r"new_compile_mode = 2": lambda: deep_gemm.set_compile_mode(2),
    r"prepare_rows = -1": lambda: dgjit.Options(prepare_rows=-1),
}

UNSUPPORTED = {
    r"dg_gemm: a\.dtype = .*FP32": lambda: dgjit.gemm(f32(8, 8), f32(8, 8)),
    r"dg_gemm: a\.dtype = torch\.float64": lambda: dgjit.gemm(f32(8, 8).double(), bf16(8, 8)),
    r"dg_gemm: b\.stride\[0\] = 7: .* dg_pack_weights": lambda: dgjit.gemm(bf16(8, 7), bf16(8, 7)),
    r"dg_moe_gate: .*experts = 1025": lambda: dgjit.moe_gate(f32(2, 1025), 2),
    r"mma_type = 'bf16xbf16'": lambda: deep_gemm.SymmBuffer(None, 8, 1, 2, 128, 128, mma_type="bf16xbf16"),
    r"activation = 'geglu'": lambda: deep_gemm.transform_weights_for_mega_moe(None, None, "geglu"),
    r"indices is given": lambda: paged(indices=i32(1)),
    r"q has scales": lambda: deep_gemm.fp8_fp4_mqa_logits(fp4(1, 32, 64), fp8(8, 64), f32(1, 32), i32(1), i32(1)),
    r"recipe = \(1, 1, 32\), for a of": lambda: dense(recipe=(1, 1, 32)),
    r"expr = 'ij,jk->ik'": lambda: deep_gemm.einsum("ij,jk->ik", bf16(8, 8), bf16(8, 8), bf16(8, 8)),
    r"use_psum_layout = True": lambda: along_k(None, use_psum_layout=True),
}


@pytest.mark.parametrize("access", [{}, {"exchange": None}], ids=["dlpack", "python"])
@pytest.mark.parametrize("message", [*INVALID, *UNSUPPORTED])
def test_refusals(gpu, access, message):
    gpu.attach(**access)
    launches = gpu.launches()
    with pytest.raises(dgjit.InvalidError if message in INVALID else dgjit.UnsupportedError, match=f"^(?:{message})"):
        (INVALID | UNSUPPORTED)[message]()
    assert gpu.launches() == launches


def test_only_a_well_formed_call_is_unsupported(gpu):
    gpu.attach()
    for b, unsupported in ((f32(8, 8), True), (bf16(8, 16), False)):
        with pytest.raises(dgjit.InvalidError) as refusal:
            dgjit.gemm(bf16(8, 8), b)
        assert isinstance(refusal.value, dgjit.UnsupportedError) == unsupported


def test_a_host_tensor_is_refused_without_touching_cuda():
    with pytest.raises(RuntimeError, match=r"^dg_gemm: a\.device = cpu: must be a CUDA device"):
        dense()
    assert not torch.cuda.is_initialized()


def test_a_tensor_of_another_gpu_is_refused(gpu):
    gpu.device = 1
    with pytest.raises(dgjit.InvalidError, match=r"^dg_gemm: a\.device = .*must be the current device, cuda:1"):
        dense()


@pytest.mark.parametrize("compile_mode", [0, 1])
def test_a_gpu_that_is_not_served_says_so(gpu, compile_mode):
    gpu.use_gpu(1, 100)
    deep_gemm.set_compile_mode(compile_mode)
    with pytest.raises(dgjit.UnsupportedError, match=r"has compute capability 10\.0: GEMMs need 9\.0"):
        dense()


def test_the_allocators_error_is_passed_on(gpu):
    def out_of_memory(size, stream):
        raise torch.OutOfMemoryError("no room")

    gpu.attach(allocate=out_of_memory)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        dgjit.grouped_gemm(bf16(128, 64), bf16(2, 64, 64), i32(128), "ids")
