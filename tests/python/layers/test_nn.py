"""The modules of dgjit.nn against float64, from checkpoints' configs and tensors."""

import copy

import pytest
import torch
from torch.nn.functional import silu

import dgjit
from checkpoints import BF16, F16, F32
from dgjit import nn
from layer_cases import EXPERTS, TOPK, Experts, assert_right, gpt_oss, projections, routing, share
from reference import assert_close, assert_same, randn
from saved import FORMATS, INPUT_SCALES, gpt_oss_experts, rounded


def scheme_of(name):
    return nn.Quantization(FORMATS[name].config).scheme("model.layers.0.mlp.up_proj")


def under(tensors, prefix):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers_fused_and_sharded(name, device):
    tensors, exact = projections(name, {"a": (256, 512), "b": (512, 512)}, device)
    parts, bias, x = [under(tensors, "a."), under(tensors, "b.")], randn(256), randn(2, 5, 512)
    parts[0]["bias"] = bias
    expected = [x.double() @ exact[0].T + bias, x.double() @ exact[1].T]
    y = nn.Linear.from_checkpoint(parts, scheme_of(name), n_shard=dgjit.Shard(1, 2))(x)
    assert y.dtype == BF16
    assert_right(y, torch.cat([each.chunk(2, -1)[1] for each in expected], -1), name)
    ranks = [nn.Linear.from_checkpoint(parts[0], scheme_of(name), k_shard=dgjit.Shard(rank, 2)) for rank in range(2)]
    assert_right(sum(rank(half).double() for rank, half in zip(ranks, x.chunk(2, -1), strict=True)), expected[0], name)


def test_fp16_inputs_give_fp16_through_fp8(device):
    tensors, [exact] = projections("fp8_blocks", {"a": (200, 384)}, device)
    layer, x = nn.Linear.from_checkpoint(under(tensors, "a."), scheme_of("fp8_blocks")), randn(7, 384, dtype=F16)
    assert layer(x).dtype == F16
    assert_right(layer(x), x.double() @ exact.T, "fp8_blocks")


@pytest.mark.parametrize(
    "name", ["plain", "fp8_blocks", "fp8_static", "mxfp4_for_fp8", "nvfp4", "awq", "gptq_reordered"]
)
def test_experts_across_tensor_and_expert_ranks(name, device):
    experts, x = Experts(name, 256, 384, device, names=("w1", "w3", "w2")), randn(19, 256)
    ids, weights = routing(randn(19, EXPERTS, dtype=F32))
    on_host = {key: tensor.cpu() for key, tensor in experts.tensors.items()}
    tp, ep = dgjit.Shard(1, 2), dgjit.Shard(1, 4)
    packed = nn.pack_experts(on_host, scheme_of(name), shard=tp, experts=ep, device=device)
    y = nn.ExpertLayer(packed, TOPK, expert_map=ep)(x, ids, weights)
    assert_right(y, experts(x, ids, weights, share(384, 1, 2), range(2, 4)), name, 2)


def test_stacked_experts_redundant_ones_and_a_shared_one(device):
    experts, x = Experts("plain", 128, 64, device), randn(9, 128)
    ids, weights = routing(randn(9, EXPERTS, dtype=F32))
    stacked = {"gate_up_proj": torch.cat((experts.gate, experts.up), 1).to(BF16), "down_proj": experts.down.to(BF16)}
    how = {"shard": dgjit.Shard(1, 2), "device": device}
    routed = nn.pack_experts(stacked, nn.PLAIN, experts=[*range(EXPERTS), 3], **how)
    layer = nn.ExpertLayer(routed, TOPK, shared=nn.pack_experts(under(experts.tensors, "5."), nn.PLAIN, **how))
    half, ones = share(64, 1, 2), torch.ones_like(ids[:, :1])
    expected = experts(x, ids, weights, half) + experts(x, 5 * ones, ones, half)
    assert_right(layer(x, torch.where(ids == 3, EXPERTS, ids), weights), expected, "plain", 2)


def test_gpt_oss_experts_cut_inside_their_groups(device):
    (tensors, exact), x = gpt_oss_experts(EXPERTS, 192, 160, device), randn(11, 192)
    ids, weights = routing(randn(11, EXPERTS, dtype=F32))
    scheme, y = nn.Quantization({"quant_method": "mxfp4"}).expert_scheme("model.layers.0.mlp.experts"), 0
    for rank in range(2):
        packed = nn.pack_experts(tensors, scheme, interleaved=True, shard=dgjit.Shard(rank, 2), device=device)
        y += nn.ExpertLayer(packed, TOPK, activation="swiglu_oai", gating="interleaved", limit=7)(
            x, ids, weights
        ).double()
    assert_right(y, gpt_oss(tensors, exact, x, ids, weights), "mxfp4", 2)


@pytest.mark.parametrize("name", ["plain", "fp8_blocks", "mxfp8", "int4"])
def test_an_mlp(name, device):
    shapes = {"gate_proj": (384, 256), "up_proj": (384, 256), "down_proj": (256, 384)}
    (tensors, (gate, up, down)), x, scheme = projections(name, shapes, device), randn(2, 3, 256), scheme_of(name)
    layer = nn.Mlp(nn.pack_experts(tensors, scheme, device=device), power_of_two=scheme.rounds_scales)
    assert_right(layer(x), (silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T, name, 2)


@pytest.mark.parametrize("name", INPUT_SCALES)
@pytest.mark.parametrize("tokens", [1, 10])
def test_inputs_are_rounded_as_the_scheme_says(name, tokens, device):
    """Any other rounding would be several times as far off. The first value passes fbgemm's bound."""
    (tensors, [exact]), x = projections(name, {"a": (256, 512)}, device), randn(tokens, 512) * 100
    x[:, 0] = 1500
    layer = nn.Linear.from_checkpoint(under(tensors, "a."), scheme_of(name))
    assert_close(layer(x), rounded(x, name) @ exact.T, 0.004)


def test_a_router():
    weight, bias, x = randn(EXPERTS, 128) / 8, randn(EXPERTS), randn(3, 7, 128)
    ids, weights = routing(x.flatten(0, 1).double() @ weight.double().T + bias)
    got = nn.Router(weight, TOPK, bias=bias, score="softmax", routed_scaling_factor=2.5)(x)
    assert got[1].tolist() == ids.tolist()
    assert_close(got[0], 2.5 * weights.double())


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        scheme = scheme_of("fp8_blocks")
        self.linear = nn.Linear.from_checkpoint(
            under(projections("fp8_blocks", {"a": (256, 256)}, device)[0], "a."), scheme
        )
        self.router = nn.Router(randn(EXPERTS, 256) / 16, TOPK)
        self.experts = nn.ExpertLayer(
            nn.pack_experts(Experts("fp8_blocks", 256, 128, device).tensors, scheme, device=device), TOPK
        )

    def forward(self, x):
        x = self.linear(x)
        weights, ids = self.router(x)
        return self.experts(x, ids, weights)


def test_a_model_is_copied_and_saved_with_its_layers(device):
    block, other, x = Block(device), Block(device), randn(5, 256)
    other.load_state_dict(block.state_dict())
    assert_same(other(x), block(x))
    assert_same(copy.deepcopy(block)(x), block(x))


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_warm_model_is_captured_and_compiled(on_gpu, device, tokens):
    block, x, graph = Block(device), randn(tokens, 256), torch.cuda.CUDAGraph()
    assert nn.warmup(block, 40) == 3
    with torch.cuda.graph(graph):
        y = block(x)
    x.copy_(randn(tokens, 256))
    graph.replay()
    assert_same(y, block(x))
    assert_same(torch.compile(block, fullgraph=True, dynamic=True)(x), y)
