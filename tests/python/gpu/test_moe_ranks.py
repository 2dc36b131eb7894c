"""Two processes on one GPU, over gloo. Each runs this file's `main`."""

import gc
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import deep_gemm
import dgjit
import mlps
from checkpoints import BF16, MAKERS
from experts import EXPERTS, HIDDEN, TOLERANCE, TOPK, WIDTH, Layer, is_allocated, make_tokens
from reference import assert_close

TESTS = Path(__file__).parents[1]


def layers_match_the_reference(rank):
    for mma_type in ("fp8xfp4", "fp8xfp8"):
        torch.manual_seed(0)
        layer = Layer(mma_type, dist.group.WORLD)
        torch.manual_seed(1 + rank)
        for counts in [(7, 133), (0, 20)]:
            tokens = make_tokens(counts[rank])
            y = layer(*tokens)
            if counts[rank]:
                assert_close(y, layer.expected(*tokens), TOLERANCE)
        layer.buffer.check()
        address = layer.buffer.buffer.data_ptr()
        layer.buffer.destroy()
        assert not is_allocated(address)


def packed_layers_match_the_reference(rank):
    torch.manual_seed(0)
    routed, shared = mlps.mlp(MAKERS["nvfp4"], mlps.EXPERTS, hidden=2176), mlps.mlp(MAKERS["int4"], hidden=2176)
    own = dgjit.Experts(*(weights[3 * rank : 3 * rank + 3] for weights in routed.packed[:2]))
    shape = {"experts": mlps.EXPERTS, "max_tokens": 140, "topk": mlps.TOPK, "hidden": 2176}
    buffer = dgjit.MoeBuffer(dist.group.WORLD, **shape, weight_format="packed")
    torch.manual_seed(1 + rank)
    for counts, most in [((7, 133), 0), ((0, 20), 20), ((2, 1), 2), ((20, 9), 31)]:
        x, ids, weights = (given[: counts[rank]] for given in mlps.tokens_for(routed, 140))
        for more in (None, shared):
            y = dgjit.mega_moe_layer(buffer, x, ids, weights, own, shared=more and more.packed, most_tokens=most)
            mlps.assert_close(y, mlps.expected(routed, x, ids, weights) + (more(x.double()) if more else 0), BF16)
    buffer.check()
    assert dgjit.mega_moe_layer(buffer, x, ids, weights, own, most_tokens=30 + rank).isnan().all()
    with pytest.raises(dgjit.InvalidError, match="shape"):
        buffer.check()
    buffer.reset()
    y = dgjit.mega_moe_layer(buffer, x, ids, weights, own)
    mlps.assert_close(y, mlps.expected(routed, x, ids, weights), BF16)
    buffer.destroy()


def an_absent_rank_is_reported_and_the_buffer_reset(rank):
    torch.manual_seed(0)
    layer, tokens = Layer("fp8xfp8", dist.group.WORLD), make_tokens(5)
    if rank == 0:
        assert dgjit.mega_moe(layer.buffer, layer.l1, layer.l2, 5, timeout_ms=20).isnan().all()
        with pytest.raises(dgjit.UnavailableError, match="rank 1"):
            layer.buffer.check()
    layer.buffer.reset()
    assert_close(layer(*tokens), layer.expected(*tokens), TOLERANCE)
    layer.buffer.destroy()


def a_dropped_buffer_stays_until_every_rank_drops_it(rank):
    for dropper in range(2):
        layer = Layer("fp8xfp8", dist.group.WORLD)
        address = layer.buffer.buffer.data_ptr()
        if rank == dropper:
            del layer
        dist.barrier()
        gc.collect()
        assert is_allocated(address), "freed while a rank maps it"
        if rank != dropper:
            # This writes to the other rank's header.
            assert dgjit.mega_moe(layer.buffer, layer.l1, layer.l2, 5, timeout_ms=20).isnan().all()
            with pytest.raises(dgjit.UnavailableError):
                layer.buffer.check()
        dist.barrier()
        if rank != dropper:
            del layer
        gc.collect()
        dist.barrier()
        gc.collect()
        assert not is_allocated(address), "kept after both ranks dropped it"


def a_bad_shape_fails_on_every_rank(rank):
    with pytest.raises(dgjit.InvalidError, match="hidden = 513"):
        deep_gemm.get_symm_buffer_for_mega_moe(dist.group.WORLD, EXPERTS, 1, TOPK, HIDDEN + rank, WIDTH)


def the_example_across_nodes_sums_to_the_whole(rank):
    assert runpy.run_path(TESTS.parents[1] / "examples/moe_across_nodes.py")["relative_error"]() < 5e-3


STEPS = [
    layers_match_the_reference,
    packed_layers_match_the_reference,
    an_absent_rank_is_reported_and_the_buffer_reset,
    a_dropped_buffer_stays_until_every_rank_drops_it,
    a_bad_shape_fails_on_every_rank,
    the_example_across_nodes_sums_to_the_whole,
]


def test_two_ranks(tmp_path):
    path = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), tmp_path / "store"],
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        for rank in range(2)
    ]
    try:
        for process in ranks:
            printed, _ = process.communicate(timeout=300)
            passed = [line.removeprefix("passed ") for line in printed.splitlines() if line.startswith("passed ")]
            assert (passed, process.returncode) == ([step.__name__ for step in STEPS], 0)
    finally:
        for process in ranks:
            process.kill()


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for step in STEPS:
        step(rank)
        print("passed", step.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
