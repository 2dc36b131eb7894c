"""Times decoding steps of a whole Qwen3-30B-A3B in transformers, on its own expert paths and on dgjit.

The weights are random and made on the GPU, which needs 70 GB. Every path runs transformers' model code and attention
under one CUDA graph. With --compile, each decoder layer first goes through torch.compile.
"""

import argparse
import statistics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

import dgjit
from dgjit.nn import Quantization
from dgjit.plugins.transformers import DgjitConfig, convert

CONTEXT, STEPS = 256, 30
OWN_PATHS = ("grouped_mm", "batched_mm")
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def new_model(layers: int) -> Any:
    config = Qwen3MoeConfig(num_hidden_layers=layers, head_dim=128, norm_topk_prob=True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    # So that tokens stay apart through the layers, and spread over the experts.
    model.model.embed_tokens.weight.normal_()
    return model


def quantized(layer: torch.nn.Module, format: str) -> dict[str, Tensor]:
    """The tensors that a checkpoint would have for the layer's attention and experts."""
    tensors = {}
    for name, weights in layer.named_parameters():
        if format != "bf16" and "proj" in name:
            if format == "fp8":
                pair = dgjit.quantize(weights, block="128x128")
            else:
                pair = dgjit.quantize(weights, block="1x32", format="e2m1", scale_format="ue8m0")
            tensors[name], tensors[f"{name}_scale_inv"] = pair
    return tensors


def move_to_dgjit(model: Any, format: str, config: DgjitConfig) -> None:
    for layer in model.model.layers:
        convert(layer, quantized(layer, format), Quantization(FORMATS[format]), config)
    convert(model, config=config)


@torch.no_grad()
def time_step(model: Any, batch: int, compiles: bool) -> float:
    """The median milliseconds for a token of each sequence, with a cache of CONTEXT tokens."""
    body, config = model.model, model.config
    tokens = torch.randint(
        config.vocab_size, (batch, 1), device="cuda", generator=torch.Generator("cuda").manual_seed(0)
    )
    positions = torch.full_like(tokens, CONTEXT // 2)
    mask = (torch.arange(CONTEXT, device="cuda") <= CONTEXT // 2).expand(batch, 1, 1, CONTEXT)
    # Each layer uses place 0 of a cache of its own, so that all of them share one compiled graph.
    one_layer, caches = Qwen3MoeConfig(num_hidden_layers=1), []
    for layer in body.layers:
        layer.self_attn.layer_idx = 0
        caches.append(StaticCache(one_layer, max_cache_len=CONTEXT))
        caches[-1].early_initialization(batch, config.num_key_value_heads, config.head_dim, model.dtype, "cuda")

    def run_layer(layer: Any, x: Tensor, rotation: tuple[Tensor, Tensor], cache: Any) -> Any:
        return layer(x, attention_mask=mask, position_embeddings=rotation, past_key_values=cache)

    torch.compiler.reset()
    run = torch.compile(run_layer, fullgraph=True, dynamic=False) if compiles else run_layer

    def step() -> None:
        x = body.embed_tokens(tokens)
        rotation = body.rotary_emb(x, positions)
        for layer, cache in zip(body.layers, caches, strict=True):
            x = run(layer, x, rotation, cache)
        tokens.copy_(model.lm_head(body.norm(x)).argmax(-1))

    step()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        step()
    for _ in range(STEPS):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", nargs="+", choices=[*OWN_PATHS, *FORMATS], default=[*OWN_PATHS, *FORMATS])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--inputs", choices=["checkpoint", "16_bit"], default="checkpoint")
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    for path in given.paths:
        model = new_model(given.layers)
        if path in OWN_PATHS:
            model.set_experts_implementation(path)
        else:
            move_to_dgjit(model, path, DgjitConfig(max_tokens=max(given.batches), inputs=given.inputs))
        for batch in given.batches:
            owner = "transformers" if path in OWN_PATHS else "dgjit"
            print(f"{owner} {path}, batch {batch}: {time_step(model, batch, given.compile):.2f} ms", flush=True)
        del model
        torch.compiler.reset()


if __name__ == "__main__":
    main()
