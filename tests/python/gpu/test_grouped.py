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


KS = [256, 0, 384]


def sliced_products(a, b):
    return torch.stack([left @ right.T for left, right in zip(a.split(KS, 1), b.split(KS, 1), strict=True)])


def test_fp8_along_k():
    a, b, d = to_fp8(randn(136, sum(KS))), to_fp8(randn(N, sum(KS))), randn(len(KS), 136, N, dtype=torch.float32)
    expected = d + sliced_products(from_fp8(a), from_fp8(b))
    a, b = ((torch.cat([part.flatten() for part in values.split(KS, 1)]), scales) for values, scales in (a, b))
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, KS, ints(KS), c=d)
    assert_close(d, expected)


def test_bf16_along_k():
    a, b, d = randn(sum(KS), 136), randn(sum(KS), N), randn(len(KS), 136, N, dtype=torch.float32)
    expected = d + sliced_products(a.double().T, b.double().T)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, KS, ints(KS), c=d)
    assert_close(d, expected)
