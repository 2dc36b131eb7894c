"""When the memory of a Mega MoE buffer is unmapped and freed."""

import gc
from types import SimpleNamespace

import pytest
import torch

import dgjit
from checkpoints import plain
from dgjit import _moe, _moe_memory
from experts import HIDDEN, TOPK, make_tokens


@pytest.fixture
def memory(gpu, moe_memory):
    gc.collect()
    moe_memory.events.clear()
    return moe_memory


def make_buffer(group=None):
    return dgjit.MoeBuffer(group, experts=2, max_tokens=4, topk=TOPK, hidden=HIDDEN, intermediate=128)


def test_a_buffer_keeps_the_views_of_only_a_few_token_counts(memory):
    buffer = dgjit.MoeBuffer(None, experts=2, max_tokens=32, topk=TOPK, hidden=HIDDEN, weight_format="packed")
    experts = dgjit.Experts(plain(2, 128, HIDDEN).pack(), plain(2, HIDDEN, 64).pack())
    for most_tokens in range(17, 33):
        dgjit.mega_moe_layer(buffer, *make_tokens(2), experts, most_tokens=most_tokens)
        assert len(buffer._cut_views[most_tokens][0]) == most_tokens
        assert len(buffer._cut_views) <= _moe._MOST_CUTS


def test_the_last_view_frees_it_after_queued_work(memory):
    view = make_buffer().topk_idx[1:]
    gc.collect()
    assert memory.events == []
    del view
    assert memory.events == ["synchronize", "free"]


@pytest.mark.parametrize("destroys", [False, True])
@pytest.mark.parametrize("reclaims", [gc.collect, make_buffer])
def test_a_graph_keeps_it_until_the_graph_ends(memory, reclaims, destroys):
    buffer, graph = make_buffer(), []
    memory.capturing = graph
    buffer.load_tokens(*make_tokens(2))
    memory.capturing = None
    if destroys:
        buffer.destroy()
    del buffer
    gc.collect()
    assert memory.events == []
    graph.pop().clear()
    kept = reclaims()
    assert memory.events == ["synchronize", "free"], kept


def test_a_drop_during_a_capture_waits_for_its_end(memory):
    buffer = make_buffer()
    memory.capturing = []
    del buffer
    gc.collect()
    memory.capturing = None
    assert memory.events == []
    gc.collect()
    assert memory.events == ["synchronize", "free"]


def make_ranks(monkeypatch, store):
    monkeypatch.setattr(_moe_memory, "_all_gather", lambda group, mine: bytes(2 * len(mine)))
    groups = [SimpleNamespace(rank=lambda at=at: at, size=lambda: 2, get_group_store=lambda: store) for at in range(2)]
    return [make_buffer(group) for group in groups]


def test_no_rank_frees_before_all_have_unmapped(memory, monkeypatch):
    ranks = make_ranks(monkeypatch, torch.distributed.HashStore())
    ranks.pop()
    gc.collect()
    assert memory.events == ["synchronize", "unmap"]
    ranks.pop()
    gc.collect()
    assert memory.events == ["synchronize", "unmap", "synchronize", "unmap", "free", "free"]


def test_it_is_kept_if_the_other_ranks_cannot_be_asked(memory, monkeypatch):
    def add(key, amount):
        raise torch.distributed.DistNetworkError("connection reset")

    ranks = make_ranks(monkeypatch, SimpleNamespace(add=add))
    with pytest.warns(RuntimeWarning, match="kept until the process ends: connection reset"):
        ranks.clear()
    gc.collect()
    assert memory.events == ["synchronize", "unmap"] * 2
