"""After a warm-up, a shape's first call loads no kernel."""

import json

import pytest
import torch

import deep_gemm
import dgjit
from experts import Layer, make_tokens
from shapes import bf16, cache, f32, fp4, fp8, i32

WARM_UP = dgjit.Options(launch=False)


@pytest.fixture
def fresh_context(gpu):
    """A CUDA context in which nothing is loaded yet."""
    gpu.use_new_context()
    return gpu


def paged(next_n, options):
    q = fp8(5, next_n, 32, 128)[0]
    dgjit.paged_mqa_logits(q, cache(9, 32, 1, 132), f32(5 * next_n, 32), i32(5), i32(5, 4), 99, options=options)


# Each takes a size that changes its kernels.
CALLS = {
    "gemm": (lambda m, options: dgjit.gemm(bf16(m, 72), bf16(264, 72), options=options), [0, 1, 40, 700]),
    "batched": (lambda m, options: dgjit.batched_gemm(bf16(2, m, 72), bf16(2, 64, 72), options=options), [1, 700]),
    "masked": (
        lambda m, options: dgjit.grouped_gemm(bf16(2, m, 72), bf16(2, 64, 72), i32(2), "masked", options=options),
        [8, 700],
    ),
    "along_k": (
        lambda m, options: dgjit.grouped_gemm(
            bf16(128, m), bf16(128, 72), i32(2), "along_k", f32(2, m, 72), options=options
        ),
        [8, 704],
    ),
    "paged": (paged, [1, 2, 3, 4, 8]),
    "prenorm": (
        lambda splits, options: dgjit.hc_prenorm_gemm(
            bf16(3, 8192), f32(16, 8192), f32(splits, 3, 16), options=options
        ),
        [64, 16, 1],
    ),
    "gate": (lambda tokens, options: dgjit.moe_gate(f32(tokens, 24), 3, options=options), [1, 5000]),
    "quantize": (lambda tokens, options: dgjit.quantize(bf16(tokens, 384), options=options), [1, 5000]),
    "topk": (lambda rows, options: dgjit.topk_logits(f32(rows, 3333), 9, options=options), [1, 500]),
    "pack": (lambda n, options: dgjit.pack_fp4(*fp4(n, 384), options=options), [8, 512]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_does_not_launch_loads_its_kernels(fresh_context, name):
    gpu, (call, sizes) = fresh_context, CALLS[name]
    at_first = gpu.loads()
    for size in sizes:
        launches = gpu.launches()
        call(size, WARM_UP)
        loads = gpu.loads()
        assert gpu.launches() == launches
        call(size, dgjit.Options())
        assert gpu.loads() == loads > at_first, size


def test_a_warm_up_covers_its_own_rows_beyond_prepare_rows(fresh_context):
    a, b = bf16(700, 88), bf16(264, 88)
    dgjit.gemm(a, b, options=dgjit.Options(prepare_rows=1, launch=False))
    loads = fresh_context.loads()
    dgjit.gemm(a, b)
    assert fresh_context.loads() == loads


def test_a_warm_up_of_mega_moe_covers_the_buffers_tokens(fresh_context):
    layer = Layer("fp8xfp8")
    layer.buffer.load_tokens(*make_tokens(1), options=WARM_UP)
    dgjit.mega_moe(layer.buffer, layer.l1, layer.l2, 0, options=WARM_UP)
    loads = fresh_context.loads()
    for tokens in (1, 50, 384):
        layer.buffer.load_tokens(*make_tokens(tokens))
        dgjit.mega_moe(layer.buffer, layer.l1, layer.l2, tokens, expected_tokens=384 // tokens)
    assert fresh_context.loads() == loads


def test_compile_mode_covers_the_conversion_of_scales(fresh_context):
    def linear(m):
        deep_gemm.fp8_gemm_nt((fp8(m, 512)[0], i32(m, 1)), fp8(392, 512, rows=128), bf16(m, 392), recipe=(1, 128, 128))

    deep_gemm.set_compile_mode(1)
    linear(1)
    deep_gemm.set_compile_mode(0)
    loads = fresh_context.loads()
    for m in (2, 100, 5000):
        linear(m)
    assert fresh_context.loads() == loads


def test_a_custom_kernel_is_loaded_on_the_gpu_that_warms_it(gpu):
    kernel = dgjit.Kernel('extern "C" __global__ void idle() {}', "idle")
    gpu.use_new_context()
    kernel.launch(grid=1, block=1, options=WARM_UP)
    loads = gpu.loads()
    kernel.launch(grid=1, block=1)
    assert gpu.loads() == loads


@pytest.mark.parametrize("uses_cuda", [False, True])
def test_warmup_loads_into_a_process_that_uses_cuda(fresh_context, monkeypatch, uses_cuda):
    run = dgjit._warmup._run
    # The command is another process, which has no fake driver.
    monkeypatch.setattr(dgjit._warmup, "_run", lambda command: run([*command, "--device=h100"]))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: uses_cuda)
    at_first = fresh_context.loads()
    result = dgjit.warmup(calls=[{"op": "bf16_dense", "m": "1..700", "n": 264, "k": 104}])
    assert fresh_context.loads() - at_first == (result.kernels if uses_cuda else 0)
    for m in (1, 40, 700) if uses_cuda else ():
        dgjit.gemm(bf16(m, 104), bf16(264, 104))
    assert fresh_context.loads() - at_first == (result.kernels if uses_cuda else 0)


def test_warmup_of_a_model_takes_redundant_experts(monkeypatch, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"num_experts": 8, "num_experts_per_tok": 2}))
    with pytest.raises(dgjit.InvalidError, match="makes that 10, which --ep = 3 does not divide"):
        dgjit.warmup(model=tmp_path, ep=3, redundant_experts=2, device="h100")

    # Without a compiler, the command names each call whose kernels are missing.
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DG_JIT_NO_COMPILE", "1")
    with pytest.raises(dgjit.Error, match="bf16_contiguous groups=4 "):
        dgjit.warmup(model=tmp_path, ep=3, redundant_experts=4, max_tokens=8, device="h100")


def test_a_call_as_text_is_checked(gpu):
    with pytest.raises(dgjit.InvalidError, match="multiple of 8"):
        dgjit._native.prepare_call("bmk_bnk_mn s=1 m=1 n=9 k=8")
    with pytest.raises(dgjit.InvalidError, match="no_such_call"):
        dgjit._native.prepare_call("no_such_call")
