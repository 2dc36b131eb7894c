"""What pack_weights takes and refuses, and packed weights as a part of a model."""

import copy
import io
import pickle
import re

import pytest
import torch

import checkpoints
import dgjit
from checkpoints import BF16, F16, FOR_E4M3, MAKERS, awq, compressed_int4, fp8_blocks, fp8_tensors, gptq, nvfp4
from dgjit import PackedWeights, Shard
from dgjit._constants import DG
from reference import E4M3, assert_same
from shapes import bf16, f16, f32, i32

pytestmark = pytest.mark.usefixtures("gpu")
G, M, N, K = 3, 5, 128, 384
CHECKS_ONLY = dgjit.Options(launch=False)


def changed(layer, **tensors):
    """None removes one."""
    return layer._replace(tensors={key: value for key, value in (layer.tensors | tensors).items() if value is not None})


def refusal(text, kind=dgjit.InvalidError):
    return pytest.raises(kind, match=re.escape(text))


@pytest.mark.parametrize("name", MAKERS)
def test_every_format_is_packed_with_or_without_its_block(name):
    layer = MAKERS[name](G, N, K)
    packed = layer.pack()
    assert packed.shape == (G, N, K) == layer.read().exact.shape
    assert packed.data.shape[0] == G
    assert dgjit.pack_weights(layer.tensors, layer.format).format == packed.format == MAKERS[name](N, K).pack().format
    if name in FOR_E4M3:
        for_e4m3 = layer.pack(activations=E4M3).format
        assert bool(for_e4m3.flags & DG.WEIGHTS_FOR_E4M3) == ("fp8" not in name)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("int4", "weights=int4"),
        ("awq", "weights=int4_fp16 zero_point=1"),
        ("gptq", "weights=int4_fp16 zero_point=1"),
        ("gptq_symmetric", "weights=int4_fp16"),
        ("gptq_reordered", "weights=int4_fp16 zero_point=1 reordered=1"),
        ("mxfp4_blocks", "weights=mxfp4"),
        ("compressed_nvfp4", "weights=nvfp4"),
    ],
)
def test_the_gemms_get_the_format(seen, name, meant):
    def format_words():
        return {word for word in seen() if re.fullmatch(r"quant_\w+|weights=.*|(zero_point|reordered)=1", word)}

    experts = MAKERS[name](G, N, K).pack()
    assert dgjit.gemm(bf16(M, K), experts[0]).shape == (M, N)
    assert format_words() == {"quant_dense", *meant.split()}
    assert dgjit.grouped_gemm(bf16(G, M, K), experts, i32(G), "masked").shape == (G, M, N)
    assert format_words() == {"quant_masked", *meant.split()}


@pytest.mark.parametrize(("n", "k"), [(1, 1076), (67, 43)])
def test_sizes_are_the_callers(n, k):
    for layer in (checkpoints.plain(n, k), compressed_int4(n, k)):
        assert dgjit.gemm(bf16(M, k), layer.pack()).shape == (M, n)


def test_a_gemm_refuses_what_does_not_fit_its_weights():
    packed = awq(N, K).pack()
    with pytest.raises(dgjit.InvalidError, match=f"{K + 128}"):
        dgjit.gemm(bf16(M, K + 128), packed)
    with pytest.raises(dgjit.InvalidError, match="b_scale"):
        dgjit.gemm(bf16(M, K), packed, b_scale=f32(N))
    with pytest.raises(dgjit.InvalidError, match=r"weights\.data"):
        dgjit.gemm(bf16(M, K), PackedWeights(packed.data[:-256], packed.format))
    with pytest.raises(dgjit.InvalidError, match="must be a tensor"):
        dgjit.batched_gemm(bf16(1, M, K), packed)


def test_shards_and_fused_projections_add_up():
    query, key = awq(256, K), awq(64, K)
    assert query.pack(key, key, n_shard=Shard(1, 4)).shape == (96, K)
    assert query.pack(key, key, n_shard=[Shard(7, 8), None, range(8, 24)]).shape == (112, K)
    shard = checkpoints.mxfp4_blocks(G, 64, 2880).pack(k_shard=Shard(3, 8))
    assert (shard.shape, shard.format.k_lead) == ((G, 64, 360), 3 * 360 % 32)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"n_shard": (0, 2)}, "n_shard = (0, 2): must be a dgjit.Shard"),
        ({"n_shard": Shard(0, 3)}, "world_size must divide 128"),
        ({"n_shard": [None, None]}, "n_shard has 2 shares: must have 1"),
        ({"k_shard": range(128, 128)}, "k_shard = range(128, 128): must lie in range(384), not be empty"),
        ({"k_shard": range(128, 512)}, "must lie in range(384)"),
        ({"k_shard": range(0, 128, 2)}, "have the step 1"),
        ({"activations": "e4m3"}, "activations = 'e4m3': must be"),
        ({"block": 0}, "block = 0: must be a group size"),
        ({"block": "1x128"}, "block = '1x128': must be a group size"),
        ({"block": 64}, "scales.shape"),
        ({"format": "gguf"}, "format = 'gguf': must be 'compressed-tensors' or"),
        ({"tensors": []}, "tensors has 0 projections"),
        ({"tensors": f32(1)}, "must map the checkpoint's names to tensors"),
    ],
)
def test_bad_arguments(arguments, text):
    with refusal(text):
        dgjit.pack_weights(**{"tensors": awq(N, K).tensors, "format": "awq"} | arguments)


def test_a_rank_is_below_the_world_size():
    with refusal("rank = 2: must be at least 0, and below world_size = 2"):
        Shard(2, 2)


@pytest.mark.parametrize(
    ("name", "tensors", "text"),
    [
        ("nvfp4", {"pre_quant_scale": f16(K)}, "pre_quant_scale would not be applied"),
        ("awq", {"bias": f16(N)}, "bias would not be applied"),
        ("awq", {"g_idx": i32(K)}, "g_idx would not be applied"),
        ("fp8_blocks", {"weight_scale": f32()}, "weight_scale would not be applied"),
        ("fp8_channels", {"weight_zero_point": torch.ones(N, 1)}, "weight_zero_point would not be applied"),
        ("compressed_mxfp4", {"weight_global_scale": f32(1)}, "weight_global_scale would not be applied"),
        ("awq", {"qweight": None}, "qweight is missing"),
        ("awq", {"qzeros": None}, "qzeros is missing"),
        ("nvfp4", {"weight_scale_2": None}, "weight_scale_2 is missing"),
        ("int4", {"weight_shape": None}, "weight_shape is missing"),
        ("awq", {"scales": 1.0}, "scales is of <class 'float'>: must be a tensor"),
        ("awq", {"scales": f32(3, N)}, "scales.dtype = torch.float32"),
        ("awq", {"qweight": i32(K)}, "qweight is torch.int32 [384]: must have 2 dimensions"),
        ("awq", {"qzeros": i32(3, N // 4)}, "qzeros.shape"),
        ("gptq_symmetric", {"qzeros": i32(3, N // 4) + 0x77777777}, "qzeros.shape"),
        ("int4", {"weight_scale": bf16(N + 1, 3)}, "weight_scale.shape"),
        ("nvfp4", {"weight_scale_2": f32(2)}, "weight_scale_2.shape"),
        ("fp8_tensors", {"weight_scale": f32(3)}, "weight_scale has [3, 1] for N = 128"),
        ("mxfp4_blocks", {"blocks": i32(N, K // 8).view(torch.uint8)}, "must be [N, K / 32, 16]"),
        # 8-bit codes, INT8 weights and ModelOpt's INT4.
        ("int4", {"weight_shape": torch.tensor([N, K // 2])}, "weight_shape = [[128, 192]]: must be [128, 384]"),
        ("fp8_channels", {"weight": torch.empty(N, K, dtype=torch.int8)}, "weight.dtype = torch.int8"),
        ("nvfp4", {"weight_scale": f32(N, 3)}, "weight_scale.dtype = torch.float32"),
        ("gptq", {"g_idx": i32(K + 1)}, "g_idx is torch.int32 [385]: must be torch.int32 [384]"),
        ("gptq", {"g_idx": i32(K)}, "g_idx must give 128 columns to each of the groups 0 to 2"),
        ("gptq", {"g_idx": torch.arange(K) // 128 + 1}, "g_idx must give 128 columns"),
    ],
)
def test_a_bad_tensor_is_named(gpu, name, tensors, text):
    layer, launches = changed(MAKERS[name](N, K), **tensors), gpu.launches()
    with refusal(text):
        layer.pack()
    assert gpu.launches() == launches


def test_errors_name_the_projection():
    layer = awq(N, K)
    with refusal("tensors[1].scales.shape"):
        layer.pack(changed(layer, scales=f16(3, N + 8)))
    with refusal("tensors[2]: qzeros is missing"):
        layer.pack(layer, changed(layer, qzeros=None))
    with refusal("tensors[1]: has K = 256"):
        layer.pack(awq(N, 256))
    with refusal("g_idx differs between the projections", dgjit.UnsupportedError):
        gptq(N, K, reordered=True).pack(gptq(N, K, reordered=True))
    with refusal("g_idx differs between the projections"):
        changed(gptq(N, K), g_idx=None).pack(gptq(N, K, reordered=True))


@pytest.mark.parametrize("make", [awq, fp8_blocks])
def test_a_group_size_is_not_guessed(make):
    """Groups of 96 would have the same shapes."""
    layer = make(N, 192)
    assert layer.pack().format.block_k == 128
    with refusal("block is left out: must be given, as 2 scales for K = 192 fit several group sizes"):
        dgjit.pack_weights(layer.tensors, layer.format)


def test_tensors_that_change_no_weight_are_passed_over():
    int4, unused = compressed_int4(N, K), {"input_scale": f32(), "weight_g_idx": i32(K) - 1}
    assert changed(int4, weight_zero_point=i32(N, 3).char(), **unused).pack().format == int4.pack().format
    for version in ("gptq", "gptq_v2"):
        assert gptq(N, K, format=version, symmetric=True).pack().format.flags == 0
    assert gptq(N, K, symmetric=True).pack(gptq(N, K)).format.flags == DG.WEIGHTS_ZERO_POINTS


@pytest.mark.parametrize("experts", [(), (G,)])
def test_the_shapes_of_fp8_scales(experts):
    def block_of(shape, dtype=torch.float32):
        layer = changed(fp8_tensors(*experts, 256, K), weight_scale=torch.empty(shape, dtype=dtype))
        return layer.pack().format[6:8]

    for shape in [(), (1,), experts, (*experts, 1), (*experts, 1, 1), (*experts, 256), (*experts, 256, 1)]:
        assert block_of(shape) == block_of(shape, BF16) == (1, DG.WHOLE)
    for dtype in (torch.float32, F16, torch.float8_e8m0fnu):
        assert block_of((*experts, 2, 3), dtype) == block_of((*experts, 2, 1, 3, 1), dtype) == (128, 128)


def test_options_may_only_check(gpu):
    layer, launches = awq(N, K), gpu.launches()
    dgjit.gemm(bf16(M, K), layer.pack(options=CHECKS_ONLY), options=CHECKS_ONLY)
    assert gpu.launches() == launches


def filled(layer):
    """No kernel runs here."""
    packed = layer.pack()
    packed.data.random_()
    return packed


def assert_same_weights(actual, expected):
    assert actual.format == expected.format
    assert_same(actual.data, expected.data)


def test_experts_are_indexed_and_stacked():
    packed = filled(nvfp4(G, N, K))
    assert [packed[index].shape for index in (1, slice(1, None), [2, 2, 0, 1])] == [(N, K), (2, N, K), (4, N, K)]
    assert packed[1].data.data_ptr() == packed.data[1].data_ptr()
    assert_same_weights(PackedWeights.stack(list(packed)), packed)
    for weights, index in ((packed[0], 0), (packed, (0, 1))):
        with refusal("are indexed only by expert"):
            weights[index]
    with refusal("must have one"):
        PackedWeights.stack([packed[0], awq(N, K).pack()])


def model_of(layer):
    return torch.nn.ModuleDict({"up": filled(layer)})


def test_a_model_saves_loads_and_moves_its_weights():
    saved, loaded, file = model_of(awq(G, N, K)), model_of(awq(G, N, K)), io.BytesIO()
    torch.save(saved.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded.load_state_dict(state)
    assert list(state) == ["up.data", "up.format"]
    copies = copy.deepcopy(saved).half(), pickle.loads(pickle.dumps(saved)), loaded
    for weights in (PackedWeights.from_state_dict(state, "up."), *(model.up for model in copies)):
        assert_same_weights(weights, saved.up)
    assert loaded.to("meta").up.data.is_meta


def test_safetensors_holds_them():
    safetensors, packed = pytest.importorskip("safetensors.torch"), filled(gptq(N, K, reordered=True))
    assert_same_weights(PackedWeights.from_state_dict(safetensors.load(safetensors.save(packed.state_dict()))), packed)


def test_a_stored_format_keeps_its_meaning():
    assert awq(N, K).pack().state_dict()["format"].tolist() == [1, 1, N, K, 12, 3, 1, 128, 0, K]


def test_a_state_of_another_format_is_refused():
    packed, other = filled(compressed_int4(N, K)), filled(compressed_int4(N, K, dtype=F16))
    before, state = copy.deepcopy(packed), packed.state_dict()
    assert other.data.shape == packed.data.shape
    with refusal("as the weights it replaces"):
        packed.load_state_dict(other.state_dict())
    with refusal("format is missing"):
        packed.load_state_dict({"data": other.data}, strict=False)
    assert_same_weights(packed, before)
    with refusal("format is of version 2", dgjit.UnsupportedError):
        PackedWeights.from_state_dict(state | {"format": torch.tensor([2] * 12, dtype=torch.int32)})
    with refusal("format is torch.float16 [10]: must be torch.int32 [10]"):
        PackedWeights.from_state_dict(state | {"format": state["format"].half()})
    with refusal("data is torch.float16"):
        PackedWeights.from_state_dict(state | {"data": state["data"].half()})


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_function_serves_several_formats(seen, dynamic):
    def call(a, experts, counts):
        return dgjit.gemm(a[0], experts[1]), dgjit.grouped_gemm(a, experts, counts, "masked")

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for name, n in (("mxfp4", N), ("nvfp4", 2 * N)):
        experts = MAKERS[name.replace("mxfp4", "mxfp4_blocks")](G, n, K).pack()
        assert [d.shape for d in compiled(bf16(G, M, K), experts, i32(G))] == [(M, n), (G, M, n)]
        assert {"quant_masked", f"weights={name}", f"n={n}"} <= seen()
