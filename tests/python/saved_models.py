"""Small transformers models with random weights, and saving them as quantized checkpoints."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints import BF16, F32
from reference import E4M3
from saved import FORMATS, OF_EXPERTS, rounded

SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
# As Qwen3-30B-A3B and DeepSeek-V3, but for the layers, the vocabulary and the count of DeepSeek's experts.
REAL = {
    "qwen3_moe": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "head_dim": 128}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_routed_experts": 16, "n_group": 4, "topk_group": 3}
    | {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
NARROW = {
    "qwen3_moe": SMALL | {"moe_intermediate_size": 128, "num_experts": 16},
    "deepseek_v3": SMALL
    | {"moe_intermediate_size": 128, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128},
}


def new_model(kind, device, **fields):
    """In FP32, with values that BF16 holds. Every layer changes the logits about as much as any other."""
    config = AutoConfig.for_model(kind, **{"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": None} | fields)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=F32, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            # A table of each token's experts.
            tensor.random_(config.n_routed_experts)
        elif tensor.ndim == 1:
            tensor.normal_(0 if "bias" in name else 1, 0.1)
        else:
            tensor.normal_(0, 1 if "embed" in name else tensor.shape[-1] ** -0.5)
        tensor.copy_(tensor.to(BF16))
    return model.eval().requires_grad_(False)


def assert_same_rows(actual, expected, rounds_inputs):
    """By the median over tokens, since rounding sends a few to another expert."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    print(f"Median error {errors.median():.4f}, largest {errors.max():.4f}")
    assert errors.median() < (0.09 if rounds_inputs else 0.015)
    assert errors.max() < 0.7


def is_linear(module):
    return type(module) is torch.nn.Linear or type(module).__name__.endswith("GroupedLinear")


def linears_of(model):
    """Those that `save` quantizes."""
    head = model.get_output_embeddings()
    return {key: each for key, each in model.named_modules() if is_linear(each) and each is not head}


def calibrate(model, ids):
    """Gives each the static scale that just holds its inputs on these tokens. Returns those as a checkpoint's."""

    def measure(module, inputs):
        module.input_scale = inputs[0].abs().max() / 448

    hooks = [each.register_forward_pre_hook(measure) for each in linears_of(model).values()]
    model(ids)
    for hook in hooks:
        hook.remove()
    return {f"{key}.input_scale": each.input_scale.cpu() for key, each in linears_of(model).items()}


def round_inputs(model, name):
    """From now on, they round their inputs as the format does. A static scale needs `calibrate` first."""

    def round_input(module, inputs):
        if name == "fp8_static":
            return (inputs[0] / module.input_scale).clamp(-448, 448).to(E4M3).to(inputs[0].dtype) * module.input_scale
        return rounded(inputs[0], name).to(inputs[0].dtype)

    for each in linears_of(model).values():
        each.register_forward_pre_hook(round_input)


def save(model, name, folder, dtype=BF16, expert_names=("gate_proj", "up_proj", "down_proj")):
    """Leaves the model with the weights that were saved, dequantized. Beside a format of experts alone, FP8 is used."""
    tensors, linears = {}, {f"{key}.weight" for key in linears_of(model)}

    def add(prefix, weights, name=name):
        layer = OF_EXPERTS[name].quantize(weights.contiguous())
        weights.copy_(layer.read().exact)
        tensors.update({f"{prefix}.{key}": tensor.cpu() for key, tensor in layer.tensors.items()})

    for key, tensor in model.state_dict().items():
        stem, _, leaf = key.rpartition(".")
        if key in linears:
            add(stem, tensor, name if name in FORMATS else "fp8_ue8m0")
        elif leaf in ("gate_up_proj", "down_proj"):
            names = expert_names[:2] if leaf == "gate_up_proj" else expert_names[2:]
            # Llama-4 holds them transposed, and quantizers store each expert as a linear layer.
            for expert, weights in enumerate(tensor.mT if model.config.model_type == "llama4_text" else tensor):
                for projection, part in zip(names, weights.chunk(len(names)), strict=True):
                    add(f"{stem}.{expert}.{projection}", part)
        else:
            keeps_type = "correction" in key or not tensor.is_floating_point()
            tensors[key] = tensor.to("cpu", tensor.dtype if keeps_type else dtype, copy=True)
    write(model, tensors, OF_EXPERTS[name].config, folder, dtype)
    return tensors


def write(model, tensors, quantization, folder, dtype=BF16):
    config = model.config.to_dict() | {
        "dtype": str(dtype).removeprefix("torch."),
        "architectures": [type(model).__name__],
    }
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    save_file(tensors, folder / "model.safetensors")
