import runpy
from pathlib import Path

import torch
import torch.distributed as dist

from dgjit._moe_memory import _all_gather
from reference import assert_same, randn

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_moe_block_matches_pytorch(capsys):
    runpy.run_path(EXAMPLES / "moe_block.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.06


def test_the_moe_block_replays_in_a_graph():
    block = runpy.run_path(EXAMPLES / "moe_block.py")["MoeBlock"](experts=64, hidden=1024, width=256)
    x, given, graph = randn(20, 1024), randn(20, 1024), torch.cuda.CUDAGraph()
    expected = block(x)
    with torch.cuda.graph(graph):
        y = block(given)
    given.copy_(x)
    graph.replay()
    assert_same(y, expected)


def test_the_decode_layer_prints_every_part(capsys):
    runpy.run_path(EXAMPLES / "decode_layer.py")["main"](token_counts=[1], layer_count=1)
    rows = [line.split(",") for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows[::2]] == ["layer_gemms_only", "layer_projections", "layer_route", "layer_moe_block"]
    assert [row[2] for row in rows] == ["dgjit", "limit"] * 4


def test_the_exchanges_run_over_nccl_with_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert runpy.run_path(EXAMPLES / "moe_across_nodes.py")["relative_error"]() < 5e-3
        assert _all_gather(dist.group.WORLD, b"\0\xffab") == b"\0\xffab"
    finally:
        dist.destroy_process_group()
