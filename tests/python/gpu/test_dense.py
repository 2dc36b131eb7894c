import pytest
import torch

import deep_gemm
import dgjit
from reference import (
    E4M3,
    assert_close,
    assert_same,
    assert_untouched,
    column_major,
    from_fp8,
    poisoned,
    randn,
    to_fp8,
    ue8m0,
)

BLOCK = (128, 128)
LAYOUTS = ["nt", "nn", "tn", "tt"]


def fp8_problem(m, n, k):
    a, b = to_fp8(randn(m, k)), to_fp8(randn(n, k), BLOCK)
    return a, b, from_fp8(a) @ from_fp8(b, BLOCK).T


@pytest.mark.parametrize("m", [0, 1, 16, 133, 2049])
@pytest.mark.parametrize("layout", [column_major, torch.Tensor.contiguous])
def test_fp8_gemm(m, layout):
    (a, a_scale), b, expected = fp8_problem(m, 576, 1152)
    d = poisoned(m, 576)
    assert deep_gemm.fp8_gemm_nt((a, layout(a_scale)), b, d, disable_ue8m0_cast=True) is None
    assert_close(d, expected)


@pytest.mark.parametrize("form", ["fp32", "bytes", "transformed"])
def test_fp8_blocks_of_32(form):
    m, n, k, recipe, rounds = 5, 576, 1152, (1, 32, 32), form != "fp32"
    a, b = to_fp8(randn(m, k), (1, 32), rounds), to_fp8(randn(n, k), (32, 32), rounds)
    scales, d = (a[1], b[1]), poisoned(m, n)
    if form == "bytes":
        scales = [ue8m0(each) for each in scales]
    elif form == "transformed":
        transform = deep_gemm.transform_sf_into_required_layout
        scales = transform(a[1], m, k, recipe, is_sfa=True), transform(b[1], n, k, recipe, is_sfa=False)
    deep_gemm.fp8_gemm_nt((a[0], scales[0]), (b[0], scales[1]), d, recipe=recipe)
    assert_close(d, from_fp8(a, (1, 32)) @ from_fp8(b, (32, 32)).T)


def test_a_missing_output_is_made():
    (a, a_scale), (b, b_scale), expected = fp8_problem(5, 256, 7168)
    d = dgjit.gemm(a, b, a_scale=a_scale, b_scale=b_scale)
    assert d.dtype == torch.bfloat16
    assert_close(d, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_layouts_are_transposed_views(layout):
    a, b, expected = fp8_problem(40, 256, 384)
    a = a if layout[0] == "n" else [part.T for part in a]
    b = b if layout[1] == "t" else [part.T for part in b]
    d = poisoned(40, 256)
    getattr(deep_gemm, f"fp8_gemm_{layout}")(a, b, d, recipe=(1, 128, 128))
    assert_close(d, expected)


def test_weight_gradients_add_to_d():
    a, b, d = to_fp8(randn(200, 512)), to_fp8(randn(136, 512)), randn(200, 136, dtype=torch.float32)
    expected = d + from_fp8(a) @ from_fp8(b).T
    deep_gemm.fp8_gemm_nt(a, b, d, c=d, recipe=(1, 1, 128))
    assert_close(d, expected)


def test_head_gaps_are_left_alone():
    a, b, expected = fp8_problem(33, 4 * 256, 512)
    d = poisoned(33, 4, 128 + 64 + 128)
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d.flatten(1), (128, 64, 128))
    assert_close(torch.cat((d[..., :128], d[..., 192:]), -1).flatten(1), expected)
    assert_untouched(d[..., 128:192])


def in_layout(layout, a, b):
    return a if layout[0] == "n" else a.T.contiguous(), b if layout[1] == "t" else b.T.contiguous()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bf16_gemm(layout):
    a, b, d = randn(72, 320), randn(264, 320), poisoned(72, 264)
    getattr(deep_gemm, f"bf16_gemm_{layout}")(*in_layout(layout, a, b), d)
    assert_close(d, a.double() @ b.double().T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
@pytest.mark.parametrize(("out", "adds"), [(torch.bfloat16, False), (torch.float32, False), (torch.float32, True)])
def test_cublaslt_gemm(layout, dtype, out, adds):
    a, b, d = randn(48, 256, dtype=dtype), randn(128, 256, dtype=dtype), randn(48, 128, dtype=out)
    expected = a.double() @ b.double().T + d * adds
    getattr(deep_gemm, f"cublaslt_gemm_{layout}")(*in_layout(layout, a, b), d, d if adds else None)
    assert_close(d, expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bf16_gemm_nt", torch.bfloat16), ("cublaslt_gemm_nt", torch.bfloat16), ("cublaslt_gemm_nt", E4M3)],
)
def test_deterministic_algorithms_make_rows_independent_of_their_batch(name, dtype):
    a, b = randn(600, 8192, dtype=dtype), randn(128, 8192, dtype=dtype)
    whole, few = poisoned(600, 128, dtype=torch.float32), poisoned(3, 128, dtype=torch.float32)
    deep_gemm.use_deterministic_algorithms(True)
    getattr(deep_gemm, name)(a, b, whole)
    getattr(deep_gemm, name)(a[:3], b, few)
    assert_close(whole, a.double() @ b.double().T)
    assert torch.equal(few, whole[:3])


@pytest.mark.parametrize("out", [torch.float32, torch.bfloat16])
def test_batch_reduced_einsum(out):
    a, b, d = randn(37, 128, 128), randn(37, 64, 128), randn(128, 64, dtype=out)
    adds = out == torch.float32
    expected = torch.einsum("bmk,bnk->mn", a.double(), b.double()) + d * adds
    deep_gemm.einsum("bmk,bnk->mn", a, b, d, d if adds else None)
    assert_close(d, expected)


@pytest.mark.parametrize(("expr", "width", "out_width"), [("bhr,hdr->bhd", 256, 128), ("bhd,hdr->bhr", 128, 256)])
def test_einsum_for_each_head_reads_strided_views(expr, width, out_width):
    a, b, d = randn(9, 4, width), randn(4, 128, 256 + 64)[..., :256], poisoned(9, 4, out_width)
    deep_gemm.einsum(expr, a, b, d, use_cublaslt=True)
    assert_close(d, torch.einsum(expr, a.double(), b.double()))


def test_fp8_einsum():
    a, b, d = to_fp8(randn(9, 4, 512)), to_fp8(randn(4, 256, 512), BLOCK), poisoned(9, 4, 256)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, d)
    assert_close(d, torch.einsum("bhr,hdr->bhd", from_fp8(a), from_fp8(b, BLOCK)))


def test_batch_invariant_rows_keep_their_bits():
    (a, a_scale), (b, b_scale), _ = fp8_problem(300, 256, 7168)
    options = dgjit.Options(batch_invariant=True)
    whole = dgjit.gemm(a, b, a_scale=a_scale, b_scale=b_scale, options=options)
    assert_same(dgjit.gemm(a[:3], b, a_scale=a_scale[:3], b_scale=b_scale, options=options), whole[:3])
