"""Packed weights are the checkpoint's. With an identity for A, a GEMM gives each one back."""

import copy

import pytest
import torch

import dgjit
import reference
from checkpoints import BF16, F16, F32, FOR_E4M3, MAKERS, compressed_int4, count, fp8_blocks, gptq, plain
from dgjit import PackedWeights, Shard
from reference import E4M3, assert_close, assert_same, ints, randn

G, N, K = 3, 136, 384


def multiply(name, a, packed, *grouping, **more):
    """An E4M3 `a` gets scales of 1, of the kind that such weights take."""
    if a.dtype == E4M3:
        group = FOR_E4M3[name]
        ones = torch.ones(*a.shape[:-1], count(a.shape[-1], group), device=a.device)
        more["a_scale"] = (127 * ones).to(torch.uint8) if name == "mxfp8" else ones
    return (dgjit.grouped_gemm if grouping else dgjit.gemm)(a, packed, *grouping, out_dtype=F32, **more)


def identity(k, dtype):
    return torch.eye(k, device=reference.DEVICE).to(dtype)


def assert_equal(name, actual, expected):
    # A scale that divides is first inverted, which rounds once more.
    tolerance = 2**-22 if name == "compressed_nvfp4" else 0
    torch.testing.assert_close(actual, expected.float(), rtol=tolerance, atol=0)


def assert_holds(name, packed, dtype, expected):
    assert packed.shape == expected.shape
    assert_equal(name, multiply(name, identity(packed.shape[-1], dtype), packed).T, expected)


def cases(*in_bf16, e4m3=()):
    return pytest.mark.parametrize(
        ("name", "dtype"), [*((name, BF16) for name in in_bf16), *((name, E4M3) for name in e4m3)], ids=str
    )


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", MAKERS)
def test_every_format_with_16_bit_activations(name, dtype):
    layer = MAKERS[name](N, K)
    assert_holds(name, layer.pack(), dtype, layer.read().as_multiplied_by(dtype))


@pytest.mark.parametrize("name", FOR_E4M3)
def test_every_format_with_e4m3_activations(name):
    layer = MAKERS[name](N, K)
    assert_holds(name, layer.pack(activations=E4M3), E4M3, layer.read().exact)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1076), (67, 43)])
def test_plain_weights_of_any_size(shape, dtype):
    layer = plain(*shape, dtype=dtype)
    assert_holds("plain", layer.pack(), dtype, layer.read().exact)


@cases("int4", "int4_g32_zero_points", "fp8_blocks", "fp8_channels", e4m3=["int4", "fp8_blocks"])
def test_quantized_weights_of_any_size(name, dtype):
    layer = MAKERS[name](67, 139)
    assert_holds(name, layer.pack(activations=dtype), dtype, layer.read().as_multiplied_by(dtype))


@cases("awq", "gptq", "nvfp4", "compressed_nvfp4", "fp8_tensors", e4m3=["int4", "fp8_tensors"])
def test_fused_projections_keep_their_own_scales_and_shards(name, dtype):
    query, key, value = (MAKERS[name](n, K) for n in (160, 48, 48))
    packed = query.pack(key, value, activations=dtype, n_shard=[Shard(3, 4), Shard(1, 2), range(8, 48)])
    rows = [layer.read().as_multiplied_by(dtype) for layer in (query, key, value)]
    assert_holds(name, packed, dtype, torch.cat([rows[0][120:], rows[1][24:], rows[2][8:]]))


def test_fused_projections_share_an_activation_order():
    gate, up = gptq(72, K, reordered=True), gptq(72, K)
    up.tensors["g_idx"] = gate.tensors["g_idx"].clone()
    assert_holds("gptq", gate.pack(up), F16, torch.cat([each.read().as_multiplied_by(F16) for each in (gate, up)]))


@cases("int4_g32_zero_points", "awq", "gptq_reordered", "mxfp4_blocks", "fp8_blocks", e4m3=["mxfp4_blocks"])
def test_shards_of_n(name, dtype):
    layer = MAKERS[name](512, K)
    for rank, expected in enumerate(layer.read().as_multiplied_by(dtype).chunk(2)):
        assert_holds(name, layer.pack(activations=dtype, n_shard=Shard(rank, 2)), dtype, expected)


@cases("int4_g32_zero_points", "int4_g64_reordered", "awq", "gptq", "mxfp4_blocks", "nvfp4", "fp8_channels")
def test_shards_of_k_that_cut_groups(name, dtype):
    layer = MAKERS[name](72, 2880)
    for rank, expected in enumerate(layer.read().as_multiplied_by(dtype).chunk(8, 1)):
        assert_holds(name, layer.pack(k_shard=Shard(rank, 8)), dtype, expected)


@cases("gptq_reordered", "fp8_blocks", "mxfp8", e4m3=["int4", "mxfp4_blocks", "fp8_blocks"])
def test_a_range_of_both(name, dtype):
    layer = MAKERS[name](256, 768)
    packed = layer.pack(activations=dtype, n_shard=range(128, 256), k_shard=range(256, 640))
    assert_holds(name, packed, dtype, layer.read().as_multiplied_by(dtype)[128:, 256:640])


def test_blocks_of_128_that_ranks_cut_to_192():
    layer = fp8_blocks(384, 384)
    packed = layer.pack(n_shard=Shard(1, 2), k_shard=Shard(1, 2))
    for dtype in (BF16, E4M3):
        assert_holds("fp8_blocks_of_64", packed, dtype, layer.read().as_multiplied_by(dtype)[192:, 192:])


def test_activation_order_with_e4m3_activations():
    layer = compressed_int4(N, K, reordered=True)
    assert_holds("int4", layer.pack(activations=E4M3, k_shard=Shard(1, 2)), E4M3, layer.read().exact[:, K // 2 :])


@cases("int4", "gptq_reordered", "mxfp4_blocks", "nvfp4", "fp8_tensors", e4m3=["int4", "mxfp4_blocks", "fp8_blocks"])
def test_experts(name, dtype):
    layer, rows, counts = MAKERS[name](G, N, K), identity(K, F32), [K, 0, 5]
    packed, expected = layer.pack(activations=dtype), layer.read().as_multiplied_by(dtype).mT
    masked = multiply(name, rows.repeat(G, 1, 1).to(dtype), packed, ints(counts), "masked")
    for expert, used in enumerate(counts):
        assert_equal(name, masked[expert, :used], expected[expert, :used])
    offsets = multiply(name, torch.cat([rows[:5], rows]).to(dtype), packed[1:], ints([0, 5, 5 + K]), "offsets")
    assert_equal(name, offsets, torch.cat([expected[1, :5], expected[2]]))
    ids = multiply(name, rows.to(dtype), packed, ints([2] * 128 + [0] * (K - 128)), "ids")
    assert_equal(name, ids, torch.cat([expected[2, :128], expected[0, 128:]]))
    assert_holds(name, packed[1], dtype, expected[1].T)


def test_experts_may_be_packed_one_by_one():
    layer = MAKERS["nvfp4"](G, N, K)
    apart = [{name: tensor[expert] for name, tensor in layer.tensors.items()} for expert in range(G)]
    stacked = PackedWeights.stack([dgjit.pack_weights(tensors, layer.format) for tensors in apart])
    assert stacked.format == layer.pack().format
    assert_same(stacked.data, layer.pack().data)


@pytest.mark.parametrize("name", ["int4", "gptq_reordered"])
def test_graphs_replay_with_new_inputs_and_weights(name):
    packed, later, a, graph = MAKERS[name](N, K).pack(), MAKERS[name](N, K), randn(5, K), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d = dgjit.gemm(a, packed, out_dtype=F32)
    a.copy_(randn(5, K))
    packed.load_state_dict(later.pack().state_dict())
    graph.replay()
    assert_close(d, a.double() @ later.read().as_multiplied_by(BF16).T)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.experts = gptq(K, K, reordered=True).pack(), MAKERS["nvfp4"](G, N, K).pack()

    def forward(self, x, offsets):
        return dgjit.grouped_gemm(dgjit.gemm(x, self.dense), self.experts, offsets, "offsets")


def test_a_model_compiles_and_moves_with_its_weights():
    block, x, offsets = Block(), randn(20, K), ints([0, 5, 6, 20])
    expected = block(x, offsets)
    moved = copy.deepcopy(block).cpu()
    assert moved.experts.data.device.type == "cpu"
    torch.compiler.reset()
    compiled = torch.compile(moved.to(x.device), fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # It warms up, captures, and replays.
        assert_same(compiled(x, offsets), expected)


@cases("awq", "gptq_reordered", "nvfp4", e4m3=["int4"])
def test_a_row_has_the_same_bits_in_any_batch(name, dtype):
    packed, a = MAKERS[name](N, 2048).pack(activations=dtype), randn(200, 2048, dtype=dtype)
    options = dgjit.Options(batch_invariant=True)
    whole = multiply(name, a, packed, options=options)
    for rows in (1, 33):
        assert_same(multiply(name, a[:rows], packed, options=options), whole[:rows])
