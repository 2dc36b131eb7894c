"""Checkpoints that from_pretrained loads onto dgjit give the logits of their dequantized selves."""

import copy
import json
import logging
import math
import os
import re
from pydoc_data.topics import topics

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import dgjit
from checkpoints import BF16, F32
from dgjit.plugins.transformers import DgjitConfig, convert
from reference import E4M3, assert_close
from saved import FORMATS, OF_EXPERTS, gpt_oss_experts
from saved_models import NARROW, REAL, SMALL, assert_same_rows, calibrate, new_model, round_inputs, save, write

PRETRAINED = os.environ.get("DG_TEST_PRETRAINED", "HuggingFaceTB/SmolLM2-135M-Instruct")
BRIEF = DgjitConfig(max_tokens=1)


def load(folder, device, **keywords):
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, output_loading_info=True, **keywords or {"quantization_config": BRIEF}
    )
    assert not any(info.values()), info
    return model


@torch.no_grad()
def assert_same_logits(model, exact, rounds_inputs=False):
    ids = torch.randint(0, 1024, (2, 24), device=exact.device)
    assert_same_rows(model(ids).logits, exact(ids).logits, rounds_inputs)


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger("transformers.dgjit"), "warning", lines.append)
    return lines


@pytest.fixture
def qwen(device):
    return new_model("qwen3_moe", device, **REAL["qwen3_moe"] | NARROW["qwen3_moe"])


@pytest.mark.parametrize("name", ["fp8_blocks", "mxfp4", "int4"])
@pytest.mark.parametrize("kind", REAL)
def test_real_architectures_generate(kind, name, device, tmp_path, log):
    exact = new_model(kind, device, **REAL[kind] | ({} if device == "cuda" else NARROW[kind]))
    save(exact, name, tmp_path)
    model = load(tmp_path, device)
    (tmp_path / "model.safetensors").unlink()
    [line] = log
    assert all(f"{part}: " in line for part in ("linears", "expert layers", "routers", "norms")) and "keeps" not in line
    assert_same_logits(model, exact, FORMATS[name].rounds_inputs)
    prompt = torch.randint(0, 1024, (2, 5), device=device)
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=6, max_new_tokens=6)
    # Each token that it chose is among the dequantized model's best.
    logits = exact(tokens).logits[:, 4:-1]
    assert (logits > logits.gather(2, tokens[:, 5:, None])).sum(2).max() < 10


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"fp8_blocks", "mxfp4", "int4"}))
def test_every_other_format(name, qwen, device, tmp_path):
    save(qwen, name, tmp_path)
    assert_same_logits(load(tmp_path, device), qwen, FORMATS[name].rounds_inputs)


def test_by_name_with_renamed_experts_and_modelopts_own_file(device, tmp_path, monkeypatch):
    exact = new_model("mixtral", device, **SMALL)
    tensors = save(exact, "nvfp4", tmp_path, expert_names=("w1", "w3", "w2"))
    write(exact, {key.replace(".mlp.", ".block_sparse_moe."): each for key, each in tensors.items()}, None, tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    monkeypatch.setitem(DgjitConfig.__init__.__kwdefaults__, "max_tokens", 1)
    assert_same_logits(load(tmp_path, device, experts_implementation="dgjit"), exact)


def test_gpt_oss(device, tmp_path):
    exact = new_model("gpt_oss", device, **SMALL, num_hidden_layers=1, num_local_experts=8)
    own, stem = exact.model.layers[0].mlp.experts, "model.layers.0.mlp.experts."
    experts, (gate_up, down) = gpt_oss_experts(8, 256, 256, device)
    biases = {key: each for key, each in experts.items() if "bias" in key}
    own.load_state_dict({"gate_up_proj": gate_up.mT, "down_proj": down.mT} | biases)
    tensors = {key: each.to(BF16).cpu() for key, each in exact.state_dict().items()}
    write(exact, tensors, None, tmp_path)
    assert_same_logits(load(tmp_path, device), exact)
    tensors = {key: each for key, each in tensors.items() if stem not in key}
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    write(exact, tensors | {stem + key: each.cpu() for key, each in experts.items()}, config, tmp_path)
    assert_same_logits(load(tmp_path, device), exact)


@pytest.fixture
def llama4(device):
    return new_model("llama4_text", device, **SMALL, intermediate_size_mlp=256, head_dim=64, num_experts_per_tok=2)


@pytest.mark.parametrize("name", ["fp8_channels", "int4"])
def test_llama4_with_each_experts_own_tensors(name, llama4, device, tmp_path, log):
    tensors = {f"language_model.{key}": each for key, each in save(llama4, name, tmp_path).items()}
    write(llama4, tensors, FORMATS[name].config, tmp_path)
    assert_same_logits(load(tmp_path, device), llama4, FORMATS[name].rounds_inputs)
    assert "expert layers: 2" in log[0]


def test_llama4_with_fused_experts(llama4, device, tmp_path, log):
    tensors = {key: each.to(BF16).cpu() for key, each in llama4.state_dict().items()}
    write(llama4, tensors, None, tmp_path)
    assert_same_logits(load(tmp_path, device), llama4)
    assert "expert layers: 2" in log[0]
    codes = {key: each.to(E4M3) for key, each in tensors.items() if each.ndim == 3}
    write(llama4, tensors | codes, FORMATS["fp8_static"].config, tmp_path)
    with pytest.raises(dgjit.UnsupportedError, match="down_proj holds the codes of all experts"):
        load(tmp_path, device)


def test_codes_under_unknown_names_are_refused_if_their_layer_needs_them(qwen, device, tmp_path):
    tensors, config = save(qwen, "int4", tmp_path), FORMATS["int4"].config
    spare = {key.replace("o_proj", "spare"): each.clone() for key, each in tensors.items() if "1.self_attn.o_p" in key}
    draft = {key.replace("layers.1", "layers.2"): each.clone() for key, each in spare.items()}
    write(qwen, tensors | spare | draft, config, tmp_path)
    assert_same_logits(
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device, quantization_config=BRIEF), qwen
    )
    write(qwen, {key.replace("1.mlp.experts", "1.mlp.others"): each for key, each in tensors.items()}, config, tmp_path)
    with pytest.raises(dgjit.UnsupportedError, match=r"1\.mlp\.others\.0\.down_proj\.weight_packed is quantized, but"):
        load(tmp_path, device)


def test_deepseek_v4_under_its_checkpoints_own_names(device, tmp_path, log):
    sizes = {"head_dim": 128, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "moe_intermediate_size": 128}
    sizes["layer_types"] = ["heavily_compressed_attention", "compressed_sparse_attention"]
    sizes["mlp_layer_types"] = ["hash_moe", "moe"]
    exact = new_model("deepseek_v4", device, hidden_size=256, num_attention_heads=4, n_routed_experts=16, **sizes)
    names = {"self_attn": "attn", "mlp": "ffn", "o_a_proj": "wo_a", "o_b_proj": "wo_b", "weight_scale_inv": "scale"}
    tensors = {
        ".".join(names.get(word, word) for word in key.removeprefix("model.").split(".")): each
        for key, each in save(exact, "deepseek_fp4", tmp_path, expert_names=("w1", "w3", "w2")).items()
    }
    write(exact, tensors, OF_EXPERTS["deepseek_fp4"].config, tmp_path)
    assert_same_logits(load(tmp_path, device, quantization_config=DgjitConfig(max_tokens=1, inputs="16_bit")), exact)
    assert "mxfp4 expert layers: 2" in log[0]


@pytest.mark.parametrize(
    ("kind", "fields", "leaf"),
    [
        ("hunyuan_v1_moe", SMALL | {"head_dim": 64, "num_experts": 8, "moe_topk": 2}, "mlp.gate.wg"),
        ("deepseek_v32", REAL["deepseek_v3"] | NARROW["deepseek_v3"], "self_attn.indexer.weights_proj"),
    ],
)
def test_models_that_ask_a_quantized_weight_for_its_type(kind, fields, leaf, device, tmp_path):
    exact = new_model(kind, device, **fields)
    save(exact, "int4", tmp_path)
    model = load(tmp_path, device)
    weight = model.model.layers[1].get_submodule(leaf).weight
    assert isinstance(weight, dgjit.PackedWeights) and (weight.dtype, weight.device) == (BF16, model.device)
    assert_same_logits(model, exact)


def test_16_bit_inputs_and_router_logits(qwen, device, tmp_path):
    save(qwen, "fp8_blocks", tmp_path)
    model = load(tmp_path, device, quantization_config=DgjitConfig(max_tokens=1, inputs="16_bit"))
    assert_same_logits(model, qwen)
    outputs = model(torch.zeros(1, 3, dtype=torch.long, device=device), output_router_logits=True)
    assert [each.shape for each in outputs.router_logits] == [(3, 16)] * 2


def test_a_model_in_memory_is_converted(qwen):
    model = copy.deepcopy(qwen).to(BF16)
    model.set_experts_implementation("dgjit")
    with pytest.raises(dgjit.InvalidError, match=r"pass it to dgjit\.plugins\.transformers\.convert"):
        assert_same_logits(model, qwen)
    assert "16-bit expert layers: 2" in convert(model, config=BRIEF)
    assert_same_logits(model, qwen)


@pytest.mark.parametrize(
    ("kind", "name", "fields", "served"),
    [
        ("llama", "fp8_blocks", {"attention_bias": True, "mlp_bias": True}, "fused linears: 2, MLPs: 2"),
        ("qwen2", "nvfp4", {}, "fused linears: 2, MLPs: 2"),
        ("mistral", "plain", {"hidden_act": "gelu_pytorch_tanh"}, "fused linears: 2, MLPs: 2"),
        ("llama", "fbgemm", {}, "fused linears: 2"),
        ("llama", "int4", {"hidden_act": "tanh"}, "fused linears: 2"),
        ("llama", "fp8_blocks", {"num_key_value_heads": 1}, "MLPs: 2"),
    ],
)
def test_dense_layers_are_fused_where_that_changes_no_scale(kind, name, fields, served, device, tmp_path, log):
    exact = new_model(kind, device, **SMALL | fields)
    save(exact, name, tmp_path)
    assert_same_logits(load(tmp_path, device), exact, FORMATS[name].rounds_inputs)
    assert ", ".join(re.findall(r"(?:fused linears|MLPs): \d+", log[0])) == served


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_padded_batch_decodes(attention, device, tmp_path):
    exact = new_model("qwen3", device, **SMALL, head_dim=64)
    save(exact, "plain", tmp_path)
    model = load(tmp_path, device, quantization_config=BRIEF, attn_implementation=attention)
    ids = torch.randint(0, 1024, (3, 8), device=device)
    mask = torch.arange(8, device=device) >= torch.tensor([[0], [2], [5]], device=device)
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    logits = model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits
    assert_close(logits, exact(ids, attention_mask=mask).logits[:, -1:].double(), 0.02)


def test_a_decoding_step_is_traced_whole_with_four_calls_a_layer(qwen, device, tmp_path):
    save(qwen, "fp8_blocks", tmp_path)
    model, ids, nodes = load(tmp_path, device), torch.zeros(2, 1, dtype=torch.long, device=device), []
    cache = transformers.StaticCache(model.config, max_cache_len=8)

    def record(graph, _):
        nodes.extend(str(node.target) for node in graph.graph.nodes)
        raise StopIteration

    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        model(ids, past_key_values=cache)
        torch.compile(model, fullgraph=True, backend=record)(ids, past_key_values=cache)
    calls = [node.removeprefix("dgjit.") for node in nodes if node.startswith("dgjit.")]
    assert calls == [*2 * ["linear", "linear", "moe_router", "moe_layer"], "gemm"]
    assert "expand" not in nodes[nodes.index("dgjit.linear") :]


def test_experts_that_are_not_served_stay(device, tmp_path, log):
    exact = new_model("qwen3_moe", device, **NARROW["qwen3_moe"], hidden_act="tanh")
    save(exact, "plain", tmp_path)
    assert_same_logits(load(tmp_path, device), exact)
    assert "transformers keeps expert layers (their activation is Tanh): 2" in log[0]


def test_the_import_alone_changes_nothing(qwen, device, tmp_path, log):
    save(qwen, "plain", tmp_path)
    model = load(tmp_path, device, dtype=BF16)
    assert not log and not [each for each in model.modules() if isinstance(each, dgjit.nn.Layer)]


@pytest.mark.parametrize(
    ("change", "keywords", "text"),
    [
        (
            lambda tensors: tensors.pop("model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"),
            {},
            "expert 3 has nothing",
        ),
        (lambda tensors: tensors.pop("model.layers.0.self_attn.q_proj.weight_scale_inv"), {}, r"q_proj: .* is missing"),
        (
            lambda tensors: tensors.update(
                {"model.embed_tokens.weight": torch.zeros(1024, 256).to(torch.float8_e4m3fn)}
            ),
            {},
            "embed_tokens.weight is quantized",
        ),
        (dict, {"dtype": F32}, "must be torch.bfloat16 or torch.float16"),
        (dict, {"device_map": {"model": 0, "lm_head": 1}}, "must be one GPU"),
    ],
)
def test_refusals(qwen, device, tmp_path, change, keywords, text):
    tensors = save(qwen, "fp8_blocks", tmp_path)
    change(tensors)
    write(qwen, tensors, FORMATS["fp8_blocks"].config, tmp_path)
    with pytest.raises(dgjit.InvalidError, match=text):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=BRIEF, **{"device_map": device} | keywords)


def test_generation_with_a_compiled_forward_and_cuda_graphs(on_gpu, qwen, device, tmp_path):
    save(qwen, "int4", tmp_path)
    model, prompt = load(tmp_path, device), torch.randint(0, 1024, (2, 5), device=device)
    how = {"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": "static"}
    tokens = model.generate(prompt, compile_config=transformers.CompileConfig(fullgraph=True), **how)
    assert hasattr(model, "_compiled_call")
    logits = qwen(tokens).logits[:, 4:-1]
    assert (logits > logits.gather(2, tokens[:, 5:, None])).sum(2).max() < 4


@torch.no_grad()
def perplexity(model, ids):
    return math.exp(sum(model(batch, labels=batch).loss.item() for batch in ids) / len(ids))


@pytest.mark.parametrize("name", FORMATS)
def test_a_pretrained_model_keeps_its_perplexity(on_gpu, name, device, tmp_path):
    try:
        tokenizer, config = AutoTokenizer.from_pretrained(PRETRAINED), AutoConfig.from_pretrained(PRETRAINED)
        exact = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=F32, device_map=device).requires_grad_(False)
    except OSError:
        pytest.skip(f"{PRETRAINED} cannot be downloaded: set DG_TEST_PRETRAINED to a small model's folder")
    # Python's own reference manual. Two runs round inputs differently, which over far fewer tokens would reach 1%.
    ids = tokenizer(" ".join(" ".join(topics.values()).split()[:32768]), return_tensors="pt").input_ids[0, :32768]
    tensors = save(exact, name, tmp_path, config.dtype)
    ids = ids.view(16, 4, 512).to(device)
    if name == "fp8_static":
        write(exact, tensors | calibrate(exact, ids[0]), FORMATS[name].config, tmp_path, config.dtype)
    for inputs in ("16_bit", "checkpoint") if FORMATS[name].rounds_inputs else ("16_bit",):
        if inputs == "checkpoint":
            # That loss is the format's own, and is 2 to 3% in the smallest models.
            round_inputs(exact, name)
        expected = perplexity(exact, ids)
        found = perplexity(load(tmp_path, device, quantization_config=DgjitConfig(max_tokens=1, inputs=inputs)), ids)
        print(f"Perplexity of {name} with {inputs} inputs: {found:.3f}, in PyTorch {expected:.3f}")
        assert found == pytest.approx(expected, rel=0.01)
