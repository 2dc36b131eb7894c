"""Streams, graphs, threads, memory, and warming up as the engines do."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import deep_gemm
import dgjit
from dgjit import _framework, _native
from reference import E4M3, assert_close, assert_same, assert_untouched, from_fp8, ints, poisoned, randn, to_fp8

BLOCK = (128, 128)


@pytest.fixture(params=["dlpack", "python"])
def either_tensor_access(request):
    """The second is that of PyTorch before 2.10."""
    if request.param == "python":
        _native.attach(_framework.PYTORCH._replace(exchange=None))
    yield
    _native.attach(_framework.PYTORCH)


def split_problem():
    """So narrow and deep that the GEMM splits K."""
    x, b = randn(4, 16384), to_fp8(randn(128, 16384), BLOCK)
    return x, b, from_fp8(to_fp8(x)) @ from_fp8(b, BLOCK).T


def linear(x, b):
    d = x.new_empty(x.shape[0], b[0].shape[0])
    deep_gemm.fp8_gemm_nt(dgjit.quantize(x), b, d)
    return d


def test_calls_follow_the_current_stream(either_tensor_access):
    x, b, expected = split_problem()
    late = torch.zeros_like(x)
    linear(late, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(x)
        assert_close(linear(late, b), expected)


@pytest.mark.parametrize("pdl", [False, True])
def test_graphs_replay_with_new_inputs(either_tensor_access, pdl):
    x, b, expected = split_problem()
    deep_gemm.set_pdl(pdl)
    given, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d = linear(given, b)
    given.copy_(x)
    graph.replay()
    assert_close(d, expected)


def test_a_call_with_workspace_can_be_captured_and_its_layout_changed():
    a, b, d, ids = randn(256, 128), randn(2, 64, 128), poisoned(256, 64), ints([0] * 256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ids)
    ids.fill_(1)
    graph.replay()
    assert_close(d, a.double() @ b[1].double().T)


def test_workspace_is_pytorchs_and_is_given_back():
    a, b, d, ids = randn(256, 128), randn(2, 64, 128), poisoned(256, 64), ints([0] * 256)
    before = torch.cuda.memory_stats()
    dgjit.grouped_gemm(a, b, ids, "ids", d)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] == before["allocation.all.allocated"] + 1
    assert after["allocation.all.current"] == before["allocation.all.current"]


def test_a_workspace_that_does_not_fit_raises_pytorchs_error():
    a, b, d, ids = randn(1 << 22, 8), randn(2, 8, 8), poisoned(1 << 22, 8), ints([0]).repeat(1 << 22)
    with torch.cuda.stream(torch.cuda.Stream()):  # It has no cached memory.
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-6)
        try:
            with pytest.raises(torch.OutOfMemoryError):
                dgjit.grouped_gemm(a, b, ids, "ids", d)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


def test_new_threads_can_call():
    x, b, expected = split_problem()
    a, outputs = to_fp8(x), poisoned(8, 4, 128)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda d: deep_gemm.fp8_gemm_nt(a, b, d), outputs.unbind()))
    assert_close(outputs, expected.expand(8, -1, -1))


def test_sm_budgets_keep_the_result():
    x, b, expected = split_problem()
    all_sms = deep_gemm.get_num_sms()
    assert all_sms == torch.cuda.get_device_properties(0).multi_processor_count
    for sms in (1, 31, all_sms):
        deep_gemm.set_num_sms(sms)
        assert deep_gemm.get_num_sms() == sms
        assert_close(linear(x, b), expected)


@pytest.mark.parametrize("compile_mode", [0, 1])
def test_warming_up_on_junk_with_row_major_scales(compile_mode):
    a, a_scale = poisoned(600, 512, dtype=E4M3), torch.zeros(600, 4, device="cuda")
    b, d = (poisoned(384, 512, dtype=E4M3), poisoned(3, 4, dtype=torch.float32)), poisoned(600, 384)
    deep_gemm.set_compile_mode(compile_mode)
    for m in range(1, 601):
        deep_gemm.fp8_gemm_nt((a[:m], a_scale[:m]), b, d[:m])
    a, b = to_fp8(randn(600, 512)), to_fp8(randn(384, 512), BLOCK)
    deep_gemm.fp8_gemm_nt(a, b, d)
    if compile_mode:
        assert_untouched(d)
    else:
        assert_close(d, from_fp8(a) @ from_fp8(b, BLOCK).T)


def test_a_host_tensor_is_named(either_tensor_access):
    (a, a_scale), b, d = to_fp8(randn(4, 128)), to_fp8(randn(8, 128), BLOCK), poisoned(4, 8)
    with pytest.raises(dgjit.InvalidError, match=r"a_scale\.device = cpu"):
        deep_gemm.fp8_gemm_nt((a, a_scale.cpu()), b, d)
    assert_untouched(d)


def test_importing_starts_no_cuda_and_the_first_call_reads_the_settings_even_in_a_capture(tmp_path):
    script = """
import ctypes, os, sys, torch, deep_gemm, dgjit
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3, "CUDA is initialized"
os.environ.update(DG_JIT_CACHE_DIR=sys.argv[1], DG_JIT_USE_NVRTC="anything")
x, graph = torch.ones(1, 128).cuda(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    values, _ = deep_gemm.per_token_cast_to_fp8(x, False)
graph.replay()
assert values.cpu().float().eq(448).all()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert list(tmp_path.rglob("*.dgk"))


def test_a_custom_kernel_gets_each_kind_of_parameter():
    source = """
        extern "C" __global__ void fill(double *out, const float *none, int i, float f, bool b, long long wide) {
            const double values[] = {double(!none), double(i), f, double(b), double(wide), SCALE, double(FLAG + COUNT)};
            out[threadIdx.x] = values[threadIdx.x];
        }"""
    out = poisoned(7, dtype=torch.float64)
    kernel = dgjit.Kernel(source, "fill", {"SCALE": 0.1, "FLAG": True, "COUNT": 40})
    kernel.launch(out, None, -3, 0.5, True, ctypes.c_int64(1 << 40), grid=1, block=7)
    assert out.tolist() == [1, -3, 0.5, 1, 1 << 40, 0.1, 41]
    with pytest.raises(dgjit.InvalidError, match=r"params\[5\]"):
        kernel.launch(out, None, -3, 0.5, True, 1, grid=1, block=7)


def test_a_custom_kernel_reads_through_a_tensor_map():
    source = (Path(__file__).parents[3] / "examples/transpose.cu").read_text()
    x, out = randn(100, 72, dtype=torch.float32), poisoned(72, 100, dtype=torch.float32)
    kernel = dgjit.Kernel(source, "transpose", {"TILE": 32, "SCALE": 1.0})
    kernel.launch(dgjit.TensorMap(x, (32, 32)), out, 100, 72, grid=(3, 4), block=256)
    assert_same(out, x.T)


@pytest.mark.parametrize("captured", [False, True])
def test_new_outputs_are_zeroed_on_the_current_stream(captured):
    a, b, counts = randn(3, 50, 256), randn(3, 72, 256), ints([0, 0, 0])

    def call():
        for size in (1, 2, 24, 48):
            poisoned(size * 512).view(torch.uint8).fill_(0x7F)  # What the allocator hands out next.
        return dgjit.grouped_gemm(a, b, counts, "masked"), *dgjit.swiglu_quantize(a, rows="masked", layout=counts)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.graph(graph, stream=stream) if captured else torch.cuda.stream(stream):
        outputs = call()
    if captured:
        graph.replay()
    torch.cuda.synchronize()
    assert not any(output.float().any() for output in outputs)
