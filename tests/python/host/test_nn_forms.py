"""What needs no results of dgjit.nn: reading configs, refusing tensors, warming up and tracing."""

import json

import pytest
import torch

import dgjit
from checkpoints import BF16
from dgjit import nn
from layer_cases import EXPERTS, TOPK, Experts, projections
from reference import randn
from saved import FORMATS, GPTQ, compressed, grouped

LAYER = "model.layers.3"
FP8 = FORMATS["fp8_blocks"].config
INT4 = FORMATS["int4"].config
CONVERTED = FP8 | {"quant_algo": "MIXED_PRECISION", "ignore": ["*.attn.*"], "scale_fmt": "ue8m0"}
TWO_GROUPS = INT4 | {
    "config_groups": INT4["config_groups"]
    | {"attention": FORMATS["fp8_channels"].config["config_groups"]["group_0"] | {"targets": [r"re:.*self_attn\..*"]}}
}


def summary(scheme):
    return f"{scheme.weights} {scheme.block[0]}x{scheme.block[1]} {scheme.inputs}"


@pytest.mark.parametrize(
    ("config", "name", "expected"),
    [
        (None, "mlp.up_proj", None),
        (FP8 | {"modules_to_not_convert": ["gate"]}, "mlp.gate", None),
        (FP8 | {"modules_to_not_convert": ["gate"]}, "mlp.gate_proj", "e4m3 128x128 block"),
        (FP8 | {"ignored_layers": ["model.language_model.layers.3.mlp"]}, "mlp.up_proj", None),
        (FP8 | {"ignored_layers": ["model.layers.33.mlp", "model.layers.3.ml"]}, "mlp.up_proj", "e4m3 128x128 block"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "mlp.up_proj", "e4m3 -1x-1 static"),
        ({"quant_method": "fbgemm_fp8"}, "mlp.up_proj", "e4m3 1x-1 token"),
        ({"quant_method": "mxfp8"}, "mlp.up_proj", "e4m3 1x32 block"),
        (FP8 | {"expert_dtype": "fp4"}, "mlp.experts", "mxfp4 1x32 block"),
        (FP8 | {"expert_dtype": "fp4"}, "mlp.shared_experts.up_proj", "e4m3 128x128 block"),
        ({"quant_method": "w4afp8"}, "mlp.experts", "int4 1x128 token"),
        ({"quant_method": "w4afp8"}, "self_attn.o_proj", "e4m3 128x128 block"),
        (
            CONVERTED | {"quantized_layers": {"layers.3.ffn.experts": {"quant_algo": "NVFP4"}}},
            "ffn.experts",
            "nvfp4 1x16 16_bit",
        ),
        (CONVERTED, "attn.wq_a", "e4m3 128x128 block"),
        (
            {"quantization": {"quant_algo": "FP8", "exclude_modules": ["model.layers.3.self_attn*"]}},
            "self_attn.q_proj",
            None,
        ),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "self_attn.q_proj", None),
        (INT4 | {"ignore": [r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]}, "mlp.experts", "int4 1x32 16_bit"),
        (INT4 | {"ignore": [f"{LAYER}.mlp.experts.0.down_proj"]}, "mlp.experts", None),
        (TWO_GROUPS, "self_attn.q_proj", "e4m3 1x-1 token"),
        (TWO_GROUPS, "mlp.up_proj", "int4 1x32 16_bit"),
        (GPTQ | {"dynamic": {r"-:.*\.3\..*attn": {}, r"+:.*mlp": {"group_size": 32}}}, "self_attn.q_proj", None),
        (
            GPTQ | {"dynamic": {r"-:.*\.3\..*attn": {}, r"+:.*mlp": {"group_size": 32}}},
            "mlp.up_proj",
            "int4 1x32 16_bit",
        ),
        ({"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, "mlp.up_proj", "int4 1x128 16_bit"),
    ],
)
def test_the_scheme_of_a_layer(config, name, expected):
    quantization = nn.Quantization(config)
    scheme = (quantization.expert_scheme if name.endswith(".experts") else quantization.scheme)(f"{LAYER}.{name}")
    assert summary(scheme) == (expected or summary(nn.PLAIN))


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes': must be one of fp8"),
        (FP8 | {"weight_block_size": [128, 64]}, "blocks of 128 x 64"),
        (FP8 | {"fmt": "e5m2"}, "only E4M3"),
        (GPTQ | {"bits": 8}, "integers of 8 bits"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (FORMATS["awq"].config | {"version": "gemv"}, "layout 'gemv'"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        (INT4 | {"transform_config": {"config_groups": {}}}, "rotated inputs"),
        (compressed("int-quantized", grouped(4, "int", 128), {"num_bits": 8, "type": "int"}), "only 'float'"),
        (INT4 | {"ignore": "lm_head"}, "must be a list of names"),
        (INT4 | {"config_groups": ["group_0"]}, "must be an object of objects"),
        (INT4 | {"ignore": ["re:("]}, "no regular expression"),
    ],
)
def test_configs_that_are_refused(config, text):
    with pytest.raises(dgjit.InvalidError, match=text):
        nn.Quantization(config).scheme(f"{LAYER}.mlp.up_proj")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_is_read_with_the_file_beside_its_config(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"expert_dtype": "fp4"}}), encoding)
    assert nn.Quantization.from_folder(tmp_path).scheme("a") == nn.PLAIN
    (tmp_path / "quant_config.json").write_text(json.dumps(FP8), encoding)
    assert nn.Quantization.from_folder(tmp_path).expert_scheme("a").weights == "mxfp4"
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(dgjit.InvalidError, match=r"config\.json cannot be read as JSON"):
        nn.Quantization.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda tensors: {**tensors, "0.router.weight": randn(1)}, r"0\.router\.weight names no tensor of an expert"),
        (
            lambda tensors: {key: each for key, each in tensors.items() if key != "2.up_proj.weight"},
            "expert 2 has nothing",
        ),
        (lambda tensors: {key: each for key, each in tensors.items() if "down" not in key}, "must have down"),
        (lambda tensors: {**tensors, "1.up_proj.weight": randn(1, 64)}, r"\[1, 64\]: must be as 0\.up_proj\.weight"),
    ],
)
def test_experts_that_are_refused(gpu, change, text):
    with pytest.raises(dgjit.InvalidError, match=text):
        nn.pack_experts(change(Experts("plain", 64, 32, "cpu").tensors), nn.PLAIN, device="cpu")


class Block(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        scheme, tensors = (
            nn.Quantization(FORMATS[name].config).scheme("a"),
            projections(name, {"a": (128, 128)}, "cpu")[0],
        )
        self.linear = nn.Linear.from_checkpoint({key[2:]: tensor for key, tensor in tensors.items()}, scheme)
        self.router = nn.Router(randn(EXPERTS, 128), TOPK)
        shapes = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), (128, 128))
        self.mlp = nn.Mlp(nn.pack_experts(projections(name, shapes, "cpu")[0], scheme, device="cpu"))
        self.experts = nn.ExpertLayer(
            nn.pack_experts(Experts(name, 128, 128, "cpu").tensors, scheme, device="cpu"), TOPK
        )

    def forward(self, x):
        weights, ids = self.router(x)
        return self.experts(self.mlp(self.linear(x)), ids.long(), weights.to(BF16))


def test_after_a_warm_up_no_batch_loads_a_kernel(gpu):
    gpu.use_new_context()
    block = Block("fp8_blocks")
    launches = gpu.launches()
    assert nn.warmup(block, 40) == 4
    assert gpu.launches() == launches
    with pytest.raises(dgjit.InvalidError, match=r"For a loaded model, call dgjit\.nn\.warmup"):
        dgjit.warmup(model=block)
    loads = gpu.loads()
    for tokens in range(41):
        assert block(randn(1, tokens, 256)[..., 128:]).shape == (1, tokens, 128)
    assert gpu.loads() == loads


def test_one_traced_graph_serves_every_batch(gpu):
    block = Block("fp8_blocks")
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 37):
        start = gpu.launches()
        block(randn(tokens, 128))
        eager_launches = gpu.launches() - start
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert compiled(randn(tokens, 128)).shape == (tokens, 128)
        assert gpu.launches() - start == 2 * eager_launches
