"""What reaches the library, and the driver, from each kind of call."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch

import deep_gemm
import dgjit
from experts import Layer, make_tokens
from shapes import bf16, cache, f32, fp4, fp8, i32, transposed

F32 = torch.float32


CALLS = {
    "fp8_dense m=3 n=256 k=384": lambda: deep_gemm.fp8_gemm_nt(fp8(3, 384), fp8(256, 384, rows=128), bf16(3, 256)),
    "fp8_dense m=4 n=256 k=384 out=fp32 c=1 b_scale=row": lambda: deep_gemm.fp8_gemm_tn(
        transposed(fp8(4, 384)), transposed(fp8(256, 384)), f32(4, 256), f32(4, 256), recipe=(1, 1, 128)
    ),
    "fp8_dense m=5 n=256 k=128 head_left=96 head_mid=16 head_right=32": lambda: deep_gemm.fp8_gemm_nt_skip_head_mid(
        fp8(5, 128), fp8(256, 128, rows=128), bf16(5, 288), (96, 16, 32)
    ),
    "bf16_dense m=6 n=64 k=32 b_major=mn": lambda: deep_gemm.bf16_gemm_nn(bf16(6, 32), bf16(32, 64), bf16(6, 64)),
    "bf16_dense m=8 n=64 k=32 a_major=mn": lambda: deep_gemm.bf16_gemm_tt(bf16(32, 8), bf16(64, 32), bf16(8, 64)),
    "fp4_dense m=7 n=64 k=256 b_layout=checkpoint": lambda: deep_gemm.fp8_fp4_gemm_nt(
        fp8(7, 256), fp4(64, 256), bf16(7, 64), recipe_a=(1, 128), recipe_b=(1, 32)
    ),
    "fp4_dense m=7 n=64 k=512": lambda: dgjit.gemm(fp8(7, 512)[0], i32(64, 64), a_scale=f32(7, 4), b_scale=i32(64, 4)),
    "fp8_contiguous groups=2 rows=9 n=128 k=128 m=256 layout=prefix_sums keep_padding=1": lambda: (
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            *(fp8(256, 128), fp8(2, 128, 128, rows=128), bf16(256, 128), i32(2)),
            *(None, None, None, "nk", False, True, False, 9),
        )
    ),
    "bf16_masked groups=2 rows=5 n=64 k=32 max_m=40": lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(
        bf16(2, 40, 32), bf16(2, 64, 32), bf16(2, 40, 64), i32(2), 5
    ),
    "fp8_k_grouped groups=2 m=16 n=24 k=384": lambda: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(
        fp8(16, 384), fp8(24, 384), f32(2, 16, 24), [128, 256], i32(2)
    ),
    "bmk_bnk_mn s=3 m=16 n=64 k=32 out=bf16 c=0": lambda: deep_gemm.einsum(
        "bmk,bnk->mn", bf16(3, 16, 32), bf16(3, 64, 32), bf16(16, 64)
    ),
    "bhd_hdr_bhr b=3 h=2 r=64 d=32": lambda: deep_gemm.einsum(
        "bhd,hdr->bhr", bf16(3, 2, 32), bf16(2, 32, 64), bf16(3, 2, 64)
    ),
    "bhr_hdr_bhd b=3 h=2 r=128 d=64 type=fp8": lambda: deep_gemm.fp8_einsum(
        "bhr,hdr->bhd", fp8(3, 2, 128), fp8(2, 64, 128, rows=128), bf16(3, 2, 64)
    ),
    "moe_gate tokens=3 experts=64 topk=5 score=sqrtsoftplus shared_experts=1 groups=8 topk_groups=4 renormalize=0 "
    "scale_output=1 factor=2.5": lambda: dgjit.moe_fused_gate(
        f32(3, 64), f32(64), 5, "sqrtsoftplus", 1, False, 2.5, True, 8, 4
    ),
    "kv_store_indexer tokens=3 page=32": lambda: dgjit.fused_store_cache(
        bf16(3, 128), cache(2, 32, 1, 132), i32(3), page_size=32, type="indexer"
    ),
    "quantize tokens=3 k=64 out=e2m1 block=1x32 scales=ue8m0x4": lambda: dgjit.quantize(
        bf16(3, 64), block="1x32", format="e2m1", scale_format="ue8m0x4"
    ),
    "quantize tokens=3 k=64 out=e2m1 ties_to_even=1": lambda: dgjit.quantize(
        bf16(3, 64), format="e2m1", ties_to_even=True
    ),
    "swiglu_quantize tokens=3 inter=32 out=e2m1 ties_to_even=1": lambda: dgjit.swiglu_quantize(
        bf16(3, 64), format="e2m1", ties_to_even=True
    ),
    "swiglu_quantize tokens=64 inter=128 power_of_two=1 groups=2 rows=prefix_sums alignment=32 limit=0.5": lambda: (
        dgjit.swiglu_quantize(
            bf16(64, 256), limit=0.5, rows="prefix_sums", layout=i32(2), alignment=32, power_of_two=True
        )
    ),
    "transform_scales tokens=96 blocks=8 out=ue8m0x4 repeat=32": lambda: deep_gemm.transform_sf_into_required_layout(
        f32(3, 8), 96, 256, (32, 32)
    ),
    "mqa_logits q=3 kv=50 heads=32 dim=64 out=bf16 max_seqlen=20": lambda: deep_gemm.fp8_fp4_mqa_logits(
        (fp8(3, 32, 64)[0], None), fp8(50, 64), f32(3, 32), i32(3), i32(3), False, 20, torch.bfloat16
    ),
    "paged_mqa_logits batch=3 next_n=2 context=100 heads=64 dim=128 page=32 clean=1": lambda: (
        deep_gemm.fp8_paged_mqa_logits(
            fp8(3, 2, 64, 128)[0], cache(9, 32, 1, 132), f32(6, 64), i32(3), i32(3, 4), None, 100, True
        )
    ),
    "topk_logits rows=3 columns=70 k=8 relative=1 ranges=1": lambda: dgjit.topk_logits(
        f32(3, 70), 8, starts=i32(3), relative=True
    ),
    "hc_prenorm m=3 n=24 k=512 splits=2": lambda: deep_gemm.tf32_hc_prenorm_gemm(
        bf16(3, 512), f32(24, 512), f32(2, 3, 24), f32(2, 3), 2
    ),
    "moe_fp4 tokens=3 experts=8 topk=3 hidden=512 inter=384 max_tokens=384 limit=7": lambda: Layer("fp8xfp4")(
        *make_tokens(3), activation_clamp=7
    ),
    "moe_fp8 tokens=3 experts=8 topk=3 hidden=512 inter=384 max_tokens=384 fast_math=0": lambda: Layer("fp8xfp8")(
        *make_tokens(3), fast_math=False
    ),
    "hc_prenorm m=3 n=24 k=512 type=fp16": lambda: dgjit.hc_prenorm_gemm(bf16(3, 512).half(), f32(24, 512)),
    "topk_logits rows=3 columns=70 k=8 type=fp16": lambda: dgjit.topk_logits(bf16(3, 70).half(), 8),
    "moe_gate tokens=3 experts=64 topk=4 score=sigmoid type=fp16 bias=fp16": lambda: dgjit.moe_gate(
        bf16(3, 64).half(), 4, bias=bf16(64).half()
    ),
    "moe_fp8 tokens=3 experts=8 topk=3 hidden=512 inter=384 max_tokens=384 fast_math=0 out=fp16": lambda: (
        dgjit.mega_moe((layer := Layer("fp8xfp8")).buffer, layer.l1, layer.l2, 3, out_dtype=torch.float16)
    ),
    "moe_load_tokens tokens=3 topk=3 hidden=512 weights=fp4": lambda: Layer("fp8xfp4").buffer.load_tokens(
        *make_tokens(3)
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_library_sees_the_call_that_was_meant(gpu, capfd, monkeypatch, call):
    monkeypatch.setattr(deep_gemm._settings, "options", replace(deep_gemm._settings.options, prepare_rows=0))
    gpu.use_new_context()  # The library prints a call only when it first sees it.
    before = gpu.launches()
    CALLS[call]()
    assert re.findall(r"dgjit: (.*) on \d+ SMs", capfd.readouterr().err)[-1] == call
    assert gpu.launches() > before


def dense(m, n=256):
    deep_gemm.fp8_gemm_nt(fp8(m, 512), fp8(n, 512, rows=128), bf16(m, n))


def contiguous(m):
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(fp8(m, 128), fp8(4, 384, 128, rows=128), bf16(m, 384), i32(m))


def test_after_one_call_no_row_count_budget_or_alignment_loads_a_kernel(gpu):
    dense(1)
    contiguous(128)
    loads = gpu.loads()
    for sms, alignment in [(0, 128), (1, 16), (66, 64), (131, 32)]:
        deep_gemm.set_num_sms(sms)
        deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
        for m in [*range(1, 70), *range(70, 16384, 509), 16384, 300000]:
            dense(m)
            contiguous(deep_gemm.align(m, alignment))
    assert gpu.loads() == loads


def test_settings_reach_the_launch(gpu):
    dense(4096, 4096)
    assert (gpu.last_blocks() > 20, gpu.last_overlaps()) == (True, False)
    deep_gemm.set_num_sms(20)
    deep_gemm.set_pdl(True)
    dense(4096, 4096)
    assert (gpu.last_blocks(), gpu.last_overlaps(), deep_gemm.get_pdl()) == (20, True, True)


def test_compile_mode_checks_and_compiles_but_launches_nothing(gpu):
    def masked(rows, counts):
        deep_gemm.m_grouped_bf16_gemm_nt_masked(bf16(2, rows, 64), bf16(2, 64, 64), f32(2, rows, 64), counts, rows)

    launches, loads = gpu.launches(), gpu.loads()
    deep_gemm.set_compile_mode(1)
    masked(1, i32(2))
    with pytest.raises(dgjit.InvalidError, match=r"^dg_grouped_gemm: masked_m\.shape"):
        masked(1, i32(3))
    assert (deep_gemm.get_compile_mode(), gpu.launches(), gpu.loads() > loads) == (1, launches, True)

    loads = gpu.loads()
    deep_gemm.set_compile_mode(0)
    masked(500, i32(2))
    assert (gpu.launches(), gpu.loads()) == (launches + 1, loads)


def test_workspace_comes_from_the_framework_on_the_current_stream(gpu):
    gpu.attach(exchange=None)
    gpu.stream, from_driver = gpu.stream_of(0), gpu.driver_allocations()
    contiguous(256)
    assert (gpu.allocations, gpu.driver_allocations(), gpu.last_stream()) == (1, from_driver, gpu.stream)


@pytest.mark.parametrize("status", [0, 1])
def test_workspace_comes_from_c_functions_unless_they_fail(gpu, status):
    released = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
    def allocate(size, address):
        address[0] = 1 << 40
        return status

    release = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(lambda address: released.append(address) or status)
    gpu.attach(c_allocator=tuple(ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, release)))
    contiguous(256)
    assert (gpu.allocations, released) == ((1, [1 << 32]) if status else (0, [1 << 40]))


def test_calls_with_and_without_workspace_take_turns(gpu):
    a, b, from_driver = bf16(128, 64), bf16(1, 64, 64), gpu.driver_allocations()
    for turn in range(3):
        launches = gpu.launches()
        dgjit.grouped_gemm(a, b, i32(2), "offsets")
        dgjit.grouped_gemm(a, b, i32(2), "offsets")
        assert (gpu.allocations, gpu.launches()) == (turn, launches + 2)
        dgjit.grouped_gemm(a, b, i32(128), "ids")
        assert (gpu.allocations, gpu.launches()) == (turn + 1, launches + 4)
    assert gpu.driver_allocations() == from_driver


def test_logits_have_rows_of_whole_kibibytes(gpu):
    for keys, dtype in [(1, F32), (256, F32), (257, F32), (513, torch.bfloat16)]:
        q, ranges = (fp8(3, 32, 64)[0], None), i32(3)
        logits = deep_gemm.fp8_fp4_mqa_logits(q, fp8(keys, 64), f32(3, 32), ranges, ranges, logits_dtype=dtype)
        assert (logits.shape, logits.dtype, logits.stride(0) * dtype.itemsize % 1024) == ((3, keys), dtype, 0)
