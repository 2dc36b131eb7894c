import pytest
import torch

import deep_gemm
import dgjit
from reference import DEVICE, E4M3, assert_close, assert_same, from_fp8, ints, poisoned, randn, to_fp8


def exact_logits(q, keys, weights):
    return torch.einsum("thj,th->tj", (q.double() @ keys.T).relu(), weights.double())


def ragged_problem():
    q, weights, (k, k_scale) = randn(9, 64, 128, dtype=E4M3), randn(9, 64, dtype=torch.float32), to_fp8(randn(700, 128))
    starts, ends = ints([0, 0, 3, 100, 100, 255, 256, 500, 700]), ints([1, 300, 3, 400, 350, 257, 512, 700, 700])
    columns = torch.arange(700, device=DEVICE)
    inside = (columns >= starts[:, None]) & (columns < ends[:, None])
    return q, (k, k_scale), weights, starts, ends, inside, exact_logits(q, from_fp8((k, k_scale)), weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ragged_logits(dtype):
    q, kv, weights, starts, ends, inside, expected = ragged_problem()
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, logits_dtype=dtype)
    assert (logits.dtype, logits.shape, logits.stride(0) * dtype.itemsize % 1024) == (dtype, (9, 700), 0)
    assert_close(logits[inside], expected[inside])
    assert_same(logits[~inside], torch.full_like(logits[~inside], -torch.inf))


def test_ragged_logits_from_each_rows_start():
    q, (k, k_scale), weights, starts, ends, inside, expected = ragged_problem()
    logits = deep_gemm.fp8_mqa_logits(q, (k, k_scale[:, 0]), weights, starts, ends, False, max_seqlen_k=300)
    assert logits.shape == (9, 300)
    assert_close(logits[torch.arange(300, device=DEVICE) < (ends - starts)[:, None]], expected[inside])


def test_a_width_as_the_sixth_argument():
    q, kv, weights, starts, ends, inside, expected = ragged_problem()
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, 300, logits_dtype=torch.float32)
    in_range = torch.arange(300, device=DEVICE) < (ends - starts)[:, None]
    assert logits.shape == (9, 300)
    assert_close(logits[in_range], expected[inside])
    assert logits[~in_range].eq(-torch.inf).all()


@pytest.mark.parametrize("lengths_for_each_token", [False, True])
def test_paged_logits_ignore_the_schedule(lengths_for_each_token):
    batch, next_n, pages = 3, 2, 12
    keys = to_fp8(randn(pages * 64, 128))
    cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in keys], 1).view(pages, 64, 1, 132)
    table = torch.randperm(pages, device=DEVICE).int().view(batch, 4)
    q, weights = randn(batch, next_n, 64, 128, dtype=E4M3), randn(batch * next_n, 64, dtype=torch.float32)
    lengths = ints([[255, 256], [0, 1], [64, 65]])
    given = lengths if lengths_for_each_token else lengths[:, -1].contiguous()
    schedule = deep_gemm.get_paged_mqa_logits_metadata(given, 64, 66)
    assert (schedule.dtype, schedule.shape) == (torch.int32, (67, 2))

    logits = deep_gemm.fp8_paged_mqa_logits(q, cache, weights, given, table, schedule.fill_(-7), 256)
    assert_same(dgjit.paged_mqa_logits(q, cache, weights, given, table, 256), logits)
    own_keys = from_fp8(keys).view(pages, 64, 128)[table].flatten(1, 2)
    expected = torch.cat([exact_logits(*parts) for parts in zip(q, own_keys, weights.chunk(batch), strict=True)])
    inside = torch.arange(256, device=DEVICE) < lengths.view(-1, 1)
    assert logits.stride(0) * 4 % 1024 == 0
    assert_close(logits[inside], expected[inside])
    assert_same(logits[~inside], torch.full_like(logits[~inside], -torch.inf))


@pytest.mark.parametrize(("heads", "page_size"), [(16, 16), (75, 128)])
def test_other_heads_and_pages(heads, page_size):
    keys, pages = to_fp8(randn(384, 128)), 384 // page_size
    q, weights = randn(1, heads, 128, dtype=E4M3), randn(1, heads, dtype=torch.float32)
    expected = exact_logits(q, from_fp8(keys), weights)
    assert_close(dgjit.mqa_logits(q, keys[0], keys[1][:, 0], weights, ints([0]), ints([384])), expected)
    cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in keys], 1).flip(0)
    table = ints([list(reversed(range(pages)))])
    assert_close(dgjit.paged_mqa_logits(q[None], cache, weights, ints([384]), table, 384), expected)


def test_topk_logits():
    logits = randn(2, 3000, dtype=torch.float32)
    positions = dgjit.topk_logits(logits, 64, starts=ints([100, 5]), ends=ints([3000, 8]), relative=True)
    assert_same(positions[0], logits[0, 100:].topk(64).indices.sort().values.int())
    assert_same(positions[1], ints([0, 1, 2] + [-1] * 61))


def test_topk_slots():
    logits, table = randn(4, 3000, dtype=torch.float32), torch.randperm(126, device=DEVICE).int().view(2, 63)
    ends, positions = ints([2999, 3000, 9, 10]), ints([[0] * 64] * 4)
    slots = dgjit.topk_slots(logits, 64, table, 48, ends=ends, positions=positions)
    assert_same(positions, dgjit.topk_logits(logits, 64, ends=ends))
    pages = table.repeat_interleave(2, 0).gather(1, positions.clamp(min=0).long() // 48)
    assert_same(slots, torch.where(positions < 0, -1, pages * 48 + positions % 48))
    assert_same(dgjit.topk_slots(logits, 64, table.flip(0), 48, ends=ends, sequences=ints([1, 1, 0, 0])), slots)


@pytest.mark.parametrize("splits", [None, 4])
def test_prenorm_gemm(splits):
    a, b, parts = randn(70, 2048), randn(24, 2048, dtype=torch.float32), (splits,) if splits else ()
    d, sums = poisoned(*parts, 70, 24, dtype=torch.float32), poisoned(*parts, 70, dtype=torch.float32)
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, sums, splits)
    assert_close(d.view(-1, 70, 24).sum(0), a.double() @ b.double().T)
    assert_close(sums.view(-1, 70).sum(0), a.double().square().sum(1), 1e-5)
