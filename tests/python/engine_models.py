"""Whole models in vLLM and SGLang: the engine builds, loads and runs each, with PyTorch for attention and the norms."""

import json

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from saved import FORMATS
from saved_models import NARROW, REAL, SMALL, assert_same_rows, new_model, save

DEEPSEEK = REAL["deepseek_v3"] | NARROW["deepseek_v3"]
GLM = SMALL | {"moe_intermediate_size": 128, "n_routed_experts": 16, "head_dim": 64, "routed_scaling_factor": 2.5}
# Each is a kind of model and its fields. SGLang makes a lone shared expert a routed one: DeepSeek's only beside 256.
MODELS = {
    "llama": ("llama", SMALL),
    "qwen3_moe": ("qwen3_moe", REAL["qwen3_moe"] | NARROW["qwen3_moe"]),
    "glm4_moe": ("glm4_moe", GLM),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3_256": ("deepseek_v3", DEEPSEEK | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4}),
}
CASES = {
    "llama": "plain fp8_blocks awq",
    "qwen3_moe": "fp8_blocks mxfp4 int4",
    "glm4_moe": "fp8_channels int4",
    "deepseek_v3": "plain fp8_blocks fp8_static nvfp4 compressed_nvfp4",
    "deepseek_v3_256": "fp8_weights_only",
}


def attend(q, k, v, scale):
    """Causal, over one sequence of [tokens, heads, size]."""
    heads_first = (each.transpose(0, 1).float() for each in (q, k, v))
    output = scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).flatten(1).to(q.dtype)


def leave_out_routers(model, folder):
    """As real checkpoints do. vLLM would otherwise expect Qwen's to be quantized."""
    config = json.loads((folder / "config.json").read_text())
    if quantization := config.get("quantization_config"):
        key = "ignore" if "ignore" in quantization else "modules_to_not_convert"
        quantization[key] = ["lm_head", *(name for name, _ in model.named_modules() if name.endswith(".gate"))]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("model", "name"), [(model, name) for model, names in CASES.items() for name in names.split()])
def test_a_whole_model_from_safetensors(engine, model, name, device, log, monkeypatch):
    kind, fields = MODELS[model]
    exact, ids = new_model(kind, device, **fields), torch.randint(0, 1024, (16,), device=device)
    for key, tensor in exact.state_dict().items():
        # The engines fuse it with q_a_proj, whose scale must not serve for both.
        tensor *= 2 if "kv_a_proj" in key else 1
    save(exact, name, engine.folder)
    leave_out_routers(exact, engine.folder)
    # The engines' own methods for kv_b_proj need their compiled kernels.
    monkeypatch.setattr("dgjit.plugins._methods._ABSORBED", ())
    with engine.start("saved"):
        states = engine.run_model(ids)
    assert_same_rows(states, exact.model(ids[None]).last_hidden_state[0], FORMATS[name].rounds_inputs)
    [line] = log
    assert "keeps" not in line and ("expert layers: " in line) == (kind != "llama")


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"gptq_reordered"}))
def test_dummy_weights_run(engine, name, device, log):
    model = new_model("qwen3_moe", device, **MODELS["qwen3_moe"][1], num_hidden_layers=1)
    save(model, name, engine.folder)
    leave_out_routers(model, engine.folder)
    with engine.start("saved"):
        states = engine.run_model(torch.arange(4, device=device), "dummy")
    [line] = log
    assert states.isfinite().all() and "expert layers: 1" in line and "keeps" not in line
