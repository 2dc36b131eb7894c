"""Experts spread over several nodes: each GPU runs its own with Mega MoE, between two all-to-all exchanges.

    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-endpoint HOST:PORT --rdzv-backend c10d examples/moe_across_nodes.py

With `--backend gloo`, ranks may share a GPU. Each checks its result against one GPU that holds every expert.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import dgjit

Weights = tuple[Tensor, Tensor]
LOCAL_EXPERTS, TOPK, HIDDEN, WIDTH, MAX_TOKENS = 4, 3, 512, 256, 64


def all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Sends the next sent[r] rows to each rank r."""
    outgoing = rows.cpu() if dist.get_backend() == "gloo" else rows
    incoming = outgoing.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(incoming, outgoing, received, sent)
    return incoming.to(rows.device)


def expert_layer(buffer: dgjit.MoeBuffer, l1: Weights, l2: Weights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    ranks = dist.get_world_size()
    # A token goes once to each rank that has any of its experts, with all of its routing.
    wanted = (ids // LOCAL_EXPERTS == torch.arange(ranks, device="cuda")[:, None, None]).any(-1)
    tokens, counts = wanted.nonzero()[:, 1], wanted.sum(1)
    sent, received = counts.tolist(), all_to_all(counts, [1] * ranks, [1] * ranks).tolist()
    arrived_x, arrived_ids, arrived_weights = (all_to_all(part[tokens], sent, received) for part in (x, ids, weights))

    # Other ranks' ids are skipped, so the result is this rank's part of each token's sum.
    buffer.load_tokens(arrived_x, arrived_ids, arrived_weights)
    parts = dgjit.mega_moe(buffer, l1, l2, len(arrived_x), first_expert=dist.get_rank() * LOCAL_EXPERTS)

    total = torch.zeros_like(x, dtype=torch.float32)
    returned = all_to_all(parts, received, sent)
    for rows, part in zip(torch.split(tokens, sent), torch.split(returned, sent), strict=True):
        total[rows] += part
    return total.to(x.dtype)


def local_buffer(experts: int, max_tokens: int) -> dgjit.MoeBuffer:
    return dgjit.MoeBuffer(
        None, experts=experts, max_tokens=max_tokens, topk=TOPK, hidden=HIDDEN, intermediate=WIDTH, weight_format="e4m3"
    )


def relative_error() -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts, own = ranks * LOCAL_EXPERTS, slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
    torch.manual_seed(0)
    l1 = dgjit.quantize(torch.randn(experts, 2 * WIDTH, HIDDEN, device="cuda") / HIDDEN**0.5, block="128x128")
    l2 = dgjit.quantize(torch.randn(experts, HIDDEN, WIDTH, device="cuda") / WIDTH**0.5, block="128x128")

    torch.manual_seed(1 + rank)
    x = torch.randn(MAX_TOKENS - rank % 8, HIDDEN, device="cuda", dtype=torch.bfloat16)
    weights, ids = dgjit.moe_gate(torch.randn(len(x), experts, device="cuda"), TOPK)
    buffer = local_buffer(LOCAL_EXPERTS, ranks * MAX_TOKENS)
    y = expert_layer(buffer, (l1[0][own], l1[1][own]), (l2[0][own], l2[1][own]), x, ids, weights)

    whole = local_buffer(experts, MAX_TOKENS)
    whole.load_tokens(x, ids, weights)
    expected = dgjit.mega_moe(whole, l1, l2, len(x)).float()
    return float((y - expected).norm() / expected.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    backend = parser.parse_args().backend
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group(backend)
    error = relative_error()
    print(f"rank {dist.get_rank()}: relative error {error:.1e}")
    dist.destroy_process_group()
    # Each rank's part is rounded to BF16 before the sum.
    if not error < 5e-3:
        raise SystemExit("that is too large")


if __name__ == "__main__":
    main()
