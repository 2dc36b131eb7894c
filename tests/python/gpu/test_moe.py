"""Mega MoE with one rank."""

import gc
import time

import pytest
import torch
from torch.nn.functional import pad

import deep_gemm
import dgjit
from experts import (
    EXPERTS,
    HIDDEN,
    TOLERANCE,
    TOPK,
    WIDTH,
    Layer,
    expected_y,
    in_deep_gemm_order,
    is_allocated,
    make_linears,
    make_tokens,
)
from reference import (
    E4M3,
    assert_close,
    assert_same,
    from_fp4,
    from_fp8,
    ints,
    poisoned,
    randn,
    to_fp4,
    to_fp8,
    ue8m0x4,
)


@pytest.mark.parametrize("mma_type", ["fp8xfp4", "fp8xfp8"])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_a_layer(mma_type, limit):
    layer, tokens, received = Layer(mma_type), make_tokens(133), ints([5] * EXPERTS)
    y = layer(*tokens, cumulative_local_expert_recv_stats=received, activation_clamp=limit)
    assert_close(y, layer.expected(*tokens, limit), TOLERANCE)
    assert_same(received, 5 + (tokens[1].flatten() + 1).bincount(minlength=EXPERTS + 1)[1:].int())
    # Not by the tolerance: in a single token, one large h that rounds the other way can exceed it.
    assert_same(layer(*(part[:1] for part in tokens), activation_clamp=limit), y[:1])
    layer.buffer.check()


@pytest.mark.parametrize("mma_type", ["fp8xfp4", "fp8xfp8"])
def test_weights_in_the_engines_order(mma_type, monkeypatch):
    monkeypatch.setattr(deep_gemm._mega_moe, "_has_transformed", False)
    sizes, is_fp4 = (EXPERTS, 100, TOPK, HIDDEN, WIDTH), mma_type == "fp8xfp4"
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, *sizes, mma_type=mma_type, num_shared_experts=0)
    (pairs, exact), (x, ids, weights), y = make_linears(is_fp4), make_tokens(133), poisoned(133, HIDDEN)
    relayout = deep_gemm.relayout_fp4_weights_for_sm90_mega_moe if is_fp4 else torch.clone
    linears = [(relayout(codes), scales) for codes, scales in in_deep_gemm_order(pairs)]
    views = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    deep_gemm.mega_moe_pre_dispatch_sm90(x, ids.int(), weights, *views, 133, routed_scaling_factor=2.5)
    deep_gemm.fp8_fp4_mega_moe(y, *linears, buffer)
    assert_close(y, expected_y(exact, False, x, ids, 2.5 * weights), TOLERANCE)

    deep_gemm.mega_moe_pre_dispatch_sm90(x[:0], ids[:0], weights[:0], *views, 0)
    deep_gemm.fp8_fp4_mega_moe(y[:1], *linears, buffer)
    assert not y[0].any()
    buffer.check()


@pytest.mark.parametrize("factor", [1.0, 2.5])
@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
def test_pre_dispatch_writes_the_same_to_a_buffers_views_as_to_other_tensors(factor, ids_dtype):
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, EXPERTS, 100, TOPK, HIDDEN, WIDTH, mma_type="fp8xfp8")
    buffer.load_tokens(*make_tokens(50))
    views, (x, ids, weights) = (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights), make_tokens(37)
    copies = [view.clone() for view in views]
    for outputs in (views, copies):
        deep_gemm.mega_moe_pre_dispatch_sm90(x, ids.to(ids_dtype), weights, *outputs, 37, routed_scaling_factor=factor)
    for view, copy in zip(views, copies, strict=True):
        assert_same(view, copy)


def with_aligned_rows(codes):
    """The same values, with NaN, or the largest codes, between the rows."""
    width = codes.shape[-1]
    return pad(codes.view(torch.uint8), (0, -width % 16), value=255).view(codes.dtype)[..., :width]


@pytest.mark.parametrize(("form", "width"), [("e4m3", 360), ("checkpoint", 360), ("packed", 96)])
def test_widths_that_end_inside_a_block(form, width):
    hidden, is_fp4 = 320, form != "e4m3"
    drawn = randn(EXPERTS, 2 * width, hidden) / hidden**0.5, randn(EXPERTS, hidden, width) / width**0.5
    pairs = [to_fp4(weights) if is_fp4 else to_fp8(weights, (128, 128)) for weights in drawn]
    exact = [from_fp4(pair) if is_fp4 else from_fp8(pair, (128, 128)) for pair in pairs]
    if form == "packed":
        linears = [dgjit.pack_fp4(*pair) for pair in pairs]
    else:
        linears = [(with_aligned_rows(codes), ue8m0x4(scales) if is_fp4 else scales) for codes, scales in pairs]
    sizes = {"experts": EXPERTS, "max_tokens": 133, "topk": TOPK, "hidden": hidden, "intermediate": width}
    buffer = dgjit.MoeBuffer(None, **sizes, weight_format="e2m1" if is_fp4 else "e4m3")
    tokens = make_tokens(133, hidden)
    buffer.load_tokens(*tokens)
    assert_close(dgjit.mega_moe(buffer, *linears, 133), expected_y(exact, is_fp4, *tokens), TOLERANCE)
    buffer.check()


def test_the_buffers_views():
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, EXPERTS, 385, TOPK, HIDDEN, WIDTH)
    pool = deep_gemm.align(768 * TOPK + 191 * EXPERTS, deep_gemm.get_token_alignment_for_mega_moe())
    expected = {
        "x": (E4M3, (768, HIDDEN)),
        "x_sf": (torch.int32, (768, HIDDEN // 128)),
        "topk_idx": (torch.int64, (768, TOPK)),
        "topk_weights": (torch.float32, (768, TOPK)),
        "l1_acts": (E4M3, (pool, HIDDEN)),
        "l1_acts_sf": (torch.float32, (pool, HIDDEN // 128)),
        "l2_acts": (E4M3, (pool, WIDTH)),
        "l2_acts_sf": (torch.float32, (pool, WIDTH // 128)),
    }
    assert {name: (getattr(buffer, name).dtype, getattr(buffer, name).shape) for name in expected} == expected
    assert (buffer.num_max_tokens_per_rank, buffer.l2_acts_sf.stride(0)) == (768, 1)
    buffer.topk_idx[-1, -1] = 7
    assert buffer.buffer.sum() == 7


def test_a_view_outlives_a_dropped_buffer_but_a_destroyed_one_is_refused():
    view = Layer("fp8xfp8").buffer.topk_idx[5:]
    gc.collect()
    assert view.fill_(1).sum() == view.numel()

    layer = Layer("fp8xfp8")
    layer.buffer.destroy()
    layer.buffer.destroy()
    assert layer.buffer.x is None
    with pytest.raises(dgjit.InvalidError, match="sym_buffer was destroyed"):
        deep_gemm.fp8_mega_moe(view.new_empty(1, HIDDEN), layer.l1, layer.l2, layer.buffer)


def test_bad_arguments_are_named():
    with pytest.raises(dgjit.InvalidError, match="intermediate_hidden = 100"):
        deep_gemm.get_symm_buffer_for_mega_moe(None, EXPERTS, 1, TOPK, HIDDEN, 100)
    layer = Layer("fp8xfp8")
    with pytest.raises(dgjit.InvalidError, match=r"cumulative_local_expert_recv_stats\.device = cpu"):
        layer(*make_tokens(1), cumulative_local_expert_recv_stats=torch.zeros(EXPERTS, dtype=torch.int32))


def test_compile_mode_prepares_for_the_buffers_tokens():
    deep_gemm.set_compile_mode(1)
    assert Layer("fp8xfp8")(*make_tokens(3)).isnan().all()


def load_and_run(layer, x, ids, weights):
    layer.buffer.load_tokens(x, ids, weights)
    return dgjit.mega_moe(layer.buffer, layer.l1, layer.l2, x.shape[0], fast_math=True)


def test_a_graph_replays_with_new_routing():
    layer, given, tokens, graph = Layer("fp8xfp8"), make_tokens(20), make_tokens(20), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = load_and_run(layer, *given)
    for old, new in zip(given, tokens, strict=True):
        old.copy_(new)
    graph.replay()
    assert_same(y, layer(*tokens))


def test_a_graph_keeps_a_dropped_buffer_and_then_lets_it_go():
    layer, tokens, graph = Layer("fp8xfp8"), make_tokens(20), torch.cuda.CUDAGraph()
    expected, address = layer(*tokens), layer.buffer.buffer.data_ptr()
    with torch.cuda.graph(graph):
        y = load_and_run(layer, *tokens)
    del layer.buffer
    gc.collect()
    assert is_allocated(address), "freed while a graph holds it"
    graph.replay()
    assert_same(y, expected)

    del graph
    # The driver reports a graph's end from a thread of its own.
    for _ in range(50):
        torch.cuda.synchronize()
        gc.collect()
        if not is_allocated(address):
            return
        time.sleep(0.1)
    pytest.fail("still allocated after its graph ended")


def test_a_buffer_dropped_with_work_queued_is_freed_after_it():
    layer, tokens = Layer("fp8xfp8"), make_tokens(20)
    expected, address = layer(*tokens), layer.buffer.buffer.data_ptr()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = load_and_run(layer, *tokens)
    del layer.buffer
    assert not is_allocated(address)
    assert_same(y, expected)


def test_a_buffer_dropped_during_a_capture_does_not_end_it():
    layer, x, graph = Layer("fp8xfp8"), ints([1]), torch.cuda.CUDAGraph()
    address = layer.buffer.buffer.data_ptr()
    with torch.cuda.graph(graph):
        del layer.buffer
        x += 1
    graph.replay()
    gc.collect()
    assert (x.item(), is_allocated(address)) == (2, False)
