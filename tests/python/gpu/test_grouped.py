import pytest
import torch

import deep_gemm
import dgjit
from reference import assert_close, assert_same, assert_untouched, from_fp8, ints, poisoned, randn, to_fp8

BLOCK = (128, 128)
N, K = 256, 384
COUNTS = [70, 0, 131, 5]


def operands(kind, *a_rows):
    """What the function takes, then the same in float64."""
    a, b = randn(*a_rows, K), randn(len(COUNTS), N, K)
    if kind == "bf16":
        return a, b, a.double(), b.double()
    a, b = to_fp8(a), to_fp8(b, BLOCK)
    return a, b, from_fp8(a), from_fp8(b, BLOCK)


def contiguous_layout(alignment):
    ids, ends = [], []
    for group, count in enumerate(COUNTS):
        ends.append(len(ids) + count)
        ids += [group] * count + [-1] * (-count % alignment)
    return ints(ids), ints(ends)


def rows_times_their_groups(a, b, ids):
    return sum((a @ b[group].T) * (ids == group)[:, None] for group in range(len(b)))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("alignment", [128, 16])
@pytest.mark.parametrize("psum", [False, True])
def test_contiguous(kind, alignment, psum):
    ids, ends = contiguous_layout(alignment)
    a, b, exact_a, exact_b = operands(kind, len(ids))
    d = poisoned(len(ids), N)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")(a, b, d, ends if psum else ids, use_psum_layout=psum)
    assert_close(d, rows_times_their_groups(exact_a, exact_b, ids))
    assert_same(d[ids < 0], torch.zeros_like(d[ids < 0]))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_contiguous_nn_can_keep_padding(kind):
    ids, ends = contiguous_layout(128)
    a, b, exact_a, exact_b = operands(kind, len(ids))
    b = b.mT.contiguous() if kind == "bf16" else (b[0].mT, b[1].mT)
    d = poisoned(len(ids), N)
    function = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nn_contiguous")
    function(a, b, d, ends, use_psum_layout=True, ensure_zero_padding=False)
    assert_close(d[ids >= 0], rows_times_their_groups(exact_a, exact_b, ids)[ids >= 0])
    assert_untouched(d[ids < 0])


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("alignment", [64, 1])
def test_ids_need_not_have_the_set_alignment(kind, alignment):
    ids, _ = contiguous_layout(alignment)
    a, b, exact_a, exact_b = operands(kind, len(ids))
    d = poisoned(len(ids), N)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")(a, b, d, ids)
    assert_close(d, rows_times_their_groups(exact_a, exact_b, ids))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("ensure", [False, True])
def test_all_rows_with_no_id_get_zeros(kind, ensure):
    ids = torch.cat((ints([-1] * 128), contiguous_layout(256)[0], ints([-1] * 384)))
    a, b, exact_a, exact_b = operands(kind, len(ids))
    d = poisoned(len(ids), N)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")(a, b, d, ids, ensure_zero_padding=ensure)
    assert_same(d[ids < 0], torch.zeros_like(d[ids < 0]))
    assert_close(d, rows_times_their_groups(exact_a, exact_b, ids))


def test_offsets():
    ids, ends = contiguous_layout(1)
    (a, a_scale), (b, b_scale), exact_a, exact_b = operands("fp8", len(ids))
    d = dgjit.grouped_gemm(a, b, torch.cat((ints([0]), ends)), "offsets", a_scale=a_scale, b_scale=b_scale)
    assert_close(d, rows_times_their_groups(exact_a, exact_b, ids))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("expected_m", [1, 64, 4096])
def test_masked(kind, expected_m):
    a, b, exact_a, exact_b = operands(kind, len(COUNTS), 160)
    d = poisoned(len(COUNTS), 160, N)
    getattr(deep_gemm, f"{kind}_m_grouped_gemm_nt_masked")(a, b, d, ints(COUNTS), expected_m)
    for group, count in enumerate(COUNTS):
        assert_close(d[group, :count], exact_a[group, :count] @ exact_b[group].T)
        assert_untouched(d[group, count:])


KS = [[256, 0, 384], [144, 16, 0, 304], [1, 128, 200, 0, 55]]


def quantized_slices(rows, ks):
    """Flat values and their scales, as the function takes them, then each slice in float64."""
    slices = [to_fp8(randn(rows, k)) for k in ks if k]
    exact = torch.cat([from_fp8(pair) for pair in slices], 1).split(ks, 1)
    values = torch.cat([values.flatten() for values, _ in slices])
    return (values, torch.cat([scales for _, scales in slices], 1)), exact


def assert_sliced_products(d, c, a_slices, b_slices):
    for group, (left, right) in enumerate(zip(a_slices, b_slices, strict=True)):
        assert_close(d[group], c[group] + left @ right.T)


@pytest.mark.parametrize("ks", KS, ids=str)
def test_fp8_along_k(ks):
    (a, exact_a), (b, exact_b) = quantized_slices(136, ks), quantized_slices(N, ks)
    c = randn(len(ks), 136, N, dtype=torch.float32)
    d = c.clone()
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, ks, ints(ks), c=d)
    assert_sliced_products(d, c, exact_a, exact_b)


@pytest.mark.parametrize("ks", KS, ids=str)
def test_bf16_along_k(ks):
    a, b, c = randn(sum(ks), 136), randn(sum(ks), N), randn(len(ks), 136, N, dtype=torch.float32)
    d = c.clone()
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks, ints(ks), c=d)
    assert_sliced_products(d, c, a.double().T.split(ks, 1), b.double().T.split(ks, 1))


def test_too_few_scales_for_the_sizes_give_nan():
    (a, _), (b, _) = quantized_slices(136, [384]), quantized_slices(N, [384])
    d = torch.zeros(2, 136, N, device="cuda")
    with pytest.raises(dgjit.InvalidError, match=r"a_scale\.shape\[1\] = 3: must be at least 4"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, [192, 192], ints([192, 192]))
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, None, ints([192, 192]))
    assert d.isnan().all()


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("ids", [[-1] * 300 + [2] * 5 + [7] * 140 + [0, -1, 3] * 9 + [-1] * 700, [-1] * 200])
def test_a_new_output_has_zeros_wherever_an_id_names_no_group(kind, ids):
    ids = ints(ids)
    a, b, exact_a, exact_b = operands(kind, len(ids))
    (a, a_scale), (b, b_scale) = (a, b) if kind == "fp8" else ((a, None), (b, None))
    freed = poisoned(len(ids), N).data_ptr()
    d = dgjit.grouped_gemm(a, b, ids, "ids", a_scale=a_scale, b_scale=b_scale)
    assert d.data_ptr() == freed
    is_padding = (ids < 0) | (ids >= len(COUNTS))
    assert_same(d[is_padding], torch.zeros_like(d[is_padding]))
    if not is_padding.all():
        assert_close(d, rows_times_their_groups(exact_a, exact_b, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_with_no_groups_every_row_is_zeroed_as_padding(dtype):
    a, b = (torch.ones(shape, dtype=dtype, device="cuda") for shape in [(300, 64), (0, N, 64)])
    d = torch.full((300, N), torch.nan, dtype=dtype, device="cuda")
    bias = torch.ones(N, device="cuda")
    dgjit.grouped_gemm(a, b, ints([0, -1, 5] * 100), "ids", d=d, bias=bias, zero_all_padding=True)
    assert_same(d, torch.zeros_like(d))
