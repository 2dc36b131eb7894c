"""Calls as each engine and each release of DeepGEMM writes them."""

import enum
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import deep_gemm
import dgjit
from experts import Layer
from reference import E4M3
from shapes import bf16, cache, f32, fp8, i32

BF16, META = torch.bfloat16, i32(133, 2)


@pytest.fixture
def seen(gpu, monkeypatch):
    """The keywords of the latest call to either of dgjit's logits, which still run."""
    latest = {}

    def watch(function):
        return lambda *args, **kwargs: latest.update(kwargs) or function(*args, **kwargs)

    for name in ("mqa_logits", "paged_mqa_logits"):
        monkeypatch.setattr(deep_gemm._indexer, name, watch(getattr(dgjit, name)))
    return latest


def ragged(*args, **kwargs):
    return deep_gemm.fp8_fp4_mqa_logits(
        (fp8(8, 32, 64)[0], None), fp8(2000, 64), f32(8, 32), i32(8), i32(8), *args, **kwargs
    )


def paged(*args, **kwargs):
    given = cache(9, 64, 1, 132), f32(3, 64), i32(3, 1), i32(3, 4), META, 200
    return deep_gemm.fp8_fp4_paged_mqa_logits((fp8(3, 1, 64, 128)[0], None), *given, *args, **kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs", "clean", "window", "dtype"),
    [
        ((), {}, True, 0, torch.float32),
        ((False,), {}, False, 0, torch.float32),
        ((True, 1000), {}, True, 1000, torch.float32),
        ((False, 1000, BF16), {}, False, 1000, BF16),
        ((False, 1000), {"logits_dtype": BF16}, False, 1000, BF16),
        ((0, 1000), {}, False, 1000, torch.float32),
        ((1,), {"max_seqlen_k": 1000}, True, 1000, torch.float32),
        ((), {"clean_logits": 1}, True, 0, torch.float32),
        ((1000,), {"logits_dtype": BF16}, True, 1000, BF16),
        ((1,), {"logits_dtype": BF16}, True, 1, BF16),
        ((1000, BF16, META), {}, True, 1000, BF16),
        ((1000, META), {}, True, 1000, torch.float32),
        ((1000, None), {}, True, 1000, torch.float32),
        ((), {"max_seqlen_k": 1000, "schedule_meta": META}, True, 1000, torch.float32),
    ],
)
def test_forms_of_ragged_logits(seen, args, kwargs, clean, window, dtype):
    logits = ragged(*args, **kwargs)
    assert (logits.shape, logits.dtype, seen["clean"], seen["window"]) == ((8, window or 2000), dtype, clean, window)


def test_the_form_without_fp4_takes_a_width_too(gpu):
    assert deep_gemm.fp8_mqa_logits(fp8(8, 32, 64)[0], fp8(2000, 64), f32(8, 32), i32(8), i32(8), 9).shape == (8, 9)


@pytest.mark.parametrize(
    ("args", "kwargs", "clean", "dtype"),
    [
        ((), {}, True, torch.float32),
        ((False,), {"logits_dtype": BF16}, False, BF16),
        ((0, BF16, None), {}, False, BF16),
        ((BF16,), {}, True, BF16),
        ((BF16, None), {}, True, BF16),
        ((None,), {}, True, torch.float32),
    ],
)
def test_forms_of_paged_logits(seen, args, kwargs, clean, dtype):
    assert (paged(*args, **kwargs).dtype, seen["clean"]) == (dtype, clean)


def test_a_width_is_traced(gpu):
    def logits(q, kv, weights, ranges, width):
        return deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, ranges, ranges, width, logits_dtype=BF16)

    compiled = torch.compile(logits, fullgraph=True, backend="aot_eager", dynamic=True)
    for width in (70, 90):
        assert compiled(fp8(8, 32, 64)[0], fp8(200, 64), f32(8, 32), i32(8), width).shape == (8, width)


def launched(gpu, capfd, call):
    """The calls that the library saw, with their plans, then the launches that it made and the last one's blocks."""
    gpu.use_new_context()  # The library prints a call only when it first sees it.
    capfd.readouterr()
    before = gpu.launches()
    call()
    printed = re.findall(r"dgjit: .* on \d+ SMs.*", capfd.readouterr().err)
    assert printed and gpu.launches() > before
    return printed, gpu.launches() - before, gpu.last_blocks()


class KVLayout(str, enum.Enum):
    V4 = "v4"
    V41 = "v41"


def legacy_logits(weights):
    ranges = i32(8)
    meta = deep_gemm.get_mqa_logits_metadata_legacy(ranges, ranges, 2000, 32)
    q, kv = fp8(8, 32, 64)[0], fp8(2000, 64)
    return deep_gemm.fp8_fp4_mqa_logits_legacy(q, kv, weights, ranges, ranges, False, 0, BF16, meta)


def own_logits(**options):
    return dgjit.mqa_logits(fp8(8, 32, 64)[0], fp8(2000, 64)[0], f32(2000), f32(8, 32), i32(8), i32(8), **options)


def masked(**options):
    a, b = fp8(2, 130, 128), fp8(2, 128, 128, rows=128)
    return deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, bf16(2, 130, 128), i32(2), 5, **options)


def own_masked():
    (a, a_scale), (b, b_scale) = fp8(2, 130, 128), fp8(2, 128, 128, rows=128)
    dgjit.grouped_gemm(a, b, i32(2), "masked", bf16(2, 130, 128), a_scale=a_scale, b_scale=b_scale, expected_m=5)


def einsum(d, **options):
    deep_gemm.fp8_einsum("bhr,hdr->bhd", fp8(3, 2, 128), fp8(2, 64, 128, rows=128), d, **options)


def own_einsum():
    (a, a_scale), (b, b_scale) = fp8(3, 2, 128), fp8(2, 64, 128, rows=128)
    a, a_scale, d = (tensor.transpose(0, 1) for tensor in (a, a_scale, bf16(3, 2, 64)))
    dgjit.batched_gemm(a, b, d, a_scale=a_scale, b_scale=b_scale, a_block="blocks", b_block="blocks")


def store(**options):
    dgjit.fused_store_cache(bf16(3, 512), cache(2, 37440), i32(3), page_size=64, type="flashmla", **options)


TRANSLATIONS = {
    "legacy logits": (lambda: legacy_logits(bf16(8, 32)), lambda: own_logits(clean=False, out_dtype=BF16)),
    "queries that are no pair": (
        lambda: deep_gemm.fp8_fp4_mqa_logits(fp8(8, 32, 64)[0], fp8(2000, 64), f32(8, 32), i32(8), i32(8), 70),
        lambda: own_logits(window=70),
    ),
    "overlap": (lambda: masked(enable_overlap=True, max_block_n=160, signal=i32(6)), own_masked),
    "einsum": (lambda: einsum(bf16(3, 2, 64), use_128x4_sfd_layout=False), own_einsum),
    "store": (
        lambda: store(layout=KVLayout.V4, freqs_cis=None),
        lambda: dgjit.kv_store(bf16(3, 512), cache(2, 37440), i32(3), format="flashmla", page_size=64),
    ),
    "gate": (
        lambda: dgjit.moe_fused_gate(
            f32(3, 64), f32(64), 4, "sqrtsoftplus", routed_scaling_factor=None, sqrtsoftplus_log1p=True
        ),
        lambda: dgjit.moe_gate(f32(3, 64), 4, bias=f32(64), score="sqrtsoftplus", topk_groups=1),
    ),
    "gate with an epsilon": (
        lambda: dgjit.moe_fused_gate(f32(3, 64), f32(64), 4, "sigmoid", 1, True, 2.5, True, renormalize_epsilon=1e-20),
        lambda: dgjit.moe_gate(
            f32(3, 64), 4, bias=f32(64), topk_groups=1, shared_experts=1, renormalize=False, routed_scaling_factor=2.5
        ),
    ),
}


@pytest.mark.parametrize("name", TRANSLATIONS)
def test_a_translation_launches_what_dgjit_does(gpu, capfd, monkeypatch, name):
    monkeypatch.setattr(deep_gemm._settings, "options", dgjit.Options())
    theirs, ours = TRANSLATIONS[name]
    assert launched(gpu, capfd, theirs) == launched(gpu, capfd, ours)


def test_tokens_for_block_m_choose_the_tiles(gpu, capfd, monkeypatch):
    monkeypatch.setattr(deep_gemm._settings, "options", dgjit.Options())
    layer, y = Layer("fp8xfp4"), bf16(1, 512)
    l1, l2 = ((weights.view(torch.int32), scales) for weights, scales in (layer.l1, layer.l2))

    def theirs(tokens):
        hints = {"shared_l1_weights": None, "shared_l2_weights": None, "num_tokens_for_block_m": tokens}
        return launched(gpu, capfd, lambda: deep_gemm.fp8_fp4_mega_moe(y, layer.l1, layer.l2, layer.buffer, **hints))

    ours = launched(gpu, capfd, lambda: dgjit.mega_moe(layer.buffer, l1, l2, y, fast_math=True, expected_tokens=300))
    assert theirs(None) != theirs(300) == ours


def test_legacy_logits_widen_their_weights_exactly(gpu, monkeypatch):
    monkeypatch.setattr(deep_gemm._indexer, "mqa_logits", lambda q, k, k_scale, weights, *_, **__: weights)
    weights = torch.randn(8, 32).bfloat16()
    passed = legacy_logits(weights)
    assert passed.dtype == torch.float32 and torch.equal(passed.double(), weights.double())


def test_overlap_signals_every_block_once_the_gemm_is_queued(gpu, monkeypatch):
    signal, gemm = i32(2 * 3), deep_gemm._grouped.grouped_gemm

    def unsignalled_gemm(*args, **kwargs):
        assert not signal.any()
        gemm(*args, **kwargs)

    monkeypatch.setattr(deep_gemm._grouped, "grouped_gemm", unsignalled_gemm)
    assert masked(signal=signal) is None
    deep_gemm.set_compile_mode(1)
    masked(enable_overlap=True, signal=signal)
    deep_gemm.set_compile_mode(0)
    block_m, threshold = masked(enable_overlap=True, signal=signal)
    assert threshold > 0 and signal.tolist() == [threshold] * 2 * deep_gemm.ceil_div(130, block_m)


@pytest.mark.parametrize(
    ("value", "printed"), [("Off", "False False True"), ("2", "DG_CLEAN_PAGED_LOGITS = '2': must be '0' or")]
)
def test_a_variable_turns_off_cleaning_for_paged_logits_alone(value, printed):
    program = """if True:
        import inspect, deep_gemm as d
        functions = d.fp8_paged_mqa_logits, d.fp8_fp4_paged_mqa_logits, d.fp8_fp4_mqa_logits
        print(*(inspect.signature(function).parameters["clean_logits"].default for function in functions))"""
    environment = os.environ | {"DG_CLEAN_PAGED_LOGITS": value}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert printed in result.stdout + result.stderr


def activated_mega_moe(**how):
    buffer = deep_gemm.SymmBuffer(None, 8, 1, 2, 128, 128, mma_type="fp8xfp8")
    deep_gemm.fp8_fp4_mega_moe(bf16(1, 128), fp8(8, 256, 128), fp8(8, 128, 128), buffer, **how)


NEEDS_A_KERNEL = {
    r"activation = 'situ'": lambda: activated_mega_moe(activation="situ", activation_alpha=4.0, activation_beta=25.0),
    r"activation_alpha = 1.702": lambda: activated_mega_moe(activation_alpha=1.702),
    r"activation_beta = 1.0": lambda: activated_mega_moe(activation_beta=1.0),
    r"use_128x4_sfd_layout = True": lambda: einsum(fp8(3, 2, 64), use_128x4_sfd_layout=True),
    r"d is a pair": lambda: einsum(fp8(3, 2, 64)),
    r"layout = 'uniform_fp8'": lambda: store(layout="uniform_fp8"),
    r"num_expert_group = 8: under softmax": lambda: dgjit.moe_fused_gate(
        f32(3, 64), None, 4, "softmax", num_expert_group=8, topk_group=4
    ),
}


@pytest.mark.parametrize("message", NEEDS_A_KERNEL)
def test_what_needs_another_kernel_is_unsupported(gpu, message):
    launches = gpu.launches()
    with pytest.raises(dgjit.UnsupportedError, match=f"^{message}"):
        NEEDS_A_KERNEL[message]()
    assert gpu.launches() == launches


@pytest.mark.parametrize(("changed", "loads"), [("", True), ("view", False), ("weights", False)])
def test_pre_dispatch_into_a_buffers_own_views_is_load_tokens(gpu, capfd, changed, loads):
    gpu.use_new_context()
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, 2, 8, 2, 128, 128, mma_type="fp8xfp8")
    views = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights[:] if changed == "view" else buffer.topk_weights
    weights, launches = bf16(3, 2) if changed == "weights" else f32(3, 2), gpu.launches()
    deep_gemm.mega_moe_pre_dispatch_sm90(bf16(3, 128), i32(3, 2), weights, *views, 3)
    assert (gpu.launches() - launches, "moe_load_tokens" in capfd.readouterr().err) == (1, loads)


def pre_dispatch(tokens, topk=2, **keywords):
    views = fp8(8, 128)[0], f32(8, 1), i32(8, 2).long(), f32(8, 2)
    deep_gemm.mega_moe_pre_dispatch_sm90(bf16(3, 128), i32(3, topk), f32(3, topk), *views, tokens, **keywords)


MISPLACED = {
    r"signal is of <class 'NoneType'>": lambda: masked(enable_overlap=True),
    r"signal.dtype = torch.float32": lambda: masked(enable_overlap=True, signal=f32(6)),
    r"signal.device = meta": lambda: masked(enable_overlap=True, signal=i32(6).to("meta")),
    r"signal has 5 elements: must have 6": lambda: masked(enable_overlap=True, signal=i32(5)),
    r"indices is given": lambda: paged(i32(3)),
    r"a positional argument is of <class 'float'>: must be clean_logits or max_seqlen_k": lambda: ragged(1000.0),
    r"a positional argument is of <class 'int'>: must be logits_dtype": lambda: ragged(1000, 1000),
    r"a positional argument is of <class 'bool'>": lambda: ragged(1000, True),
    r"max_seqlen_k is given by name, and by position as 1000": lambda: ragged(1000, max_seqlen_k=5),
    r"use_fp8_dispatch = 1": lambda: deep_gemm.get_symm_buffer_for_mega_moe(None, 8, 1, 2, 128, 128, 1),
    r"use_cublaslt = 'swiglu'": lambda: deep_gemm.einsum(
        "bmk,bnk->mn", bf16(1, 8, 8), bf16(1, 8, 8), bf16(8, 8), None, "swiglu"
    ),
    r"shared_dtype = 1": lambda: deep_gemm.get_symm_buffer_for_mega_moe(None, 8, 1, 2, 128, 128, shared_dtype=1),
    r"group_size = 32": lambda: pre_dispatch(3, group_size=32),
    r"num_tokens = 4: x has 3 rows, and buf_x 8": lambda: pre_dispatch(4),
    r"topk_idx.shape = \[3, 1\]: must be \[3, 2\]": lambda: pre_dispatch(3, topk=1),
}


@pytest.mark.parametrize("message", MISPLACED)
def test_what_would_be_misread_is_refused(gpu, message):
    launches = gpu.launches()
    with pytest.raises((dgjit.InvalidError, dgjit.UnsupportedError), match=f"^{message}"):
        MISPLACED[message]()
    assert gpu.launches() == launches


def test_weights_of_two_orders_are_not_mixed(gpu, capfd, monkeypatch):
    gpu.use_new_context()
    monkeypatch.setattr(deep_gemm._mega_moe, "_has_transformed", False)
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, 2, 1, 2, 128, 128, mma_type="fp8xfp8", num_shared_experts=0)
    linears = [(fp8(2, n, 128)[0], f32(2, n // 128, 1)) for n in (256, 128)]
    deep_gemm.fp8_mega_moe(bf16(1, 128), *linears, buffer)
    assert "deep_gemm_order=1" in capfd.readouterr().err
    with pytest.raises(dgjit.InvalidError, match=r"^sym_buffer was made with num_shared_experts"):
        deep_gemm.fp8_mega_moe(bf16(1, 128), *deep_gemm.transform_weights_for_mega_moe(*linears), buffer)


def test_blocks_of_32_are_read_as_the_recipe_says(gpu, capfd):
    def product(a_scale, b_scale):
        deep_gemm.fp8_gemm_nt((fp8(3, 256)[0], a_scale), (fp8(64, 256)[0], b_scale), bf16(3, 64), recipe=(1, 32, 32))

    gpu.use_new_context()
    product(f32(3, 8), f32(2, 8))
    assert "weights=e4m3_block32 acts=e4m3 " in capfd.readouterr().err
    with pytest.raises(dgjit.InvalidError, match=r"^b_scale.shape = \[1, 2\]: must end with \[2, 8\]"):
        product(f32(3, 8), f32(1, 2))
    with pytest.raises(dgjit.InvalidError, match=r"^a_scale.shape = \[3, 2\]: must end with \[3, 8\]"):
        product(f32(3, 2), f32(2, 8))


def test_deterministic_algorithms_never_split_k(gpu, capfd, monkeypatch):
    def plan(m):
        deep_gemm.bf16_gemm_nn(bf16(m, 16384), bf16(16384, 128), bf16(m, 128))
        return capfd.readouterr().err

    monkeypatch.setattr(deep_gemm._settings, "options", replace(deep_gemm._settings.options, prepare_rows=0))
    assert not deep_gemm.get_deterministic_algorithms()
    deep_gemm.use_deterministic_algorithms(True)
    assert deep_gemm.get_deterministic_algorithms()
    assert re.search(r"batch-invariant.*\bsplit=1\b", plan(3))
    deep_gemm.use_deterministic_algorithms(False)
    assert int(re.search(r"\bsplit=(\d+)", plan(3))[1]) > 1


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_deterministic_algorithms_keep_unscaled_products_from_cublas(gpu, capfd, monkeypatch, dtype):
    monkeypatch.setattr(deep_gemm._dense, "_check_unscaled", lambda *_: None)  # It refuses host tensors.
    monkeypatch.setattr(deep_gemm._settings, "options", dgjit.Options(batch_invariant=True))
    deep_gemm.cublaslt_gemm_nt(bf16(5, 400).to(dtype), bf16(136, 400).to(dtype), bf16(5, 136))
    assert re.search(r"_dense m=5 n=136 k=400 .*batch-invariant", capfd.readouterr().err)
