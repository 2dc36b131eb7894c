"""Quantizers that give real weights as each format of checkpoint stores them, with its `quantization_config`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from checkpoints import AWQ_NIBBLES, BF16, F16, Layer
from reference import E2M1_VALUES, E4M3, block_scales, expand, from_fp8, to_fp8, ue8m0


class Format(NamedTuple):
    config: dict | None
    quantize: Callable[[torch.Tensor], Layer]
    rounds_inputs: bool = False


def packed(codes, dtype=torch.int32):
    """Nibbles along the last dimension, lowest first."""
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).flatten().view(dtype).view(len(codes), -1)


def fp8(weights, block, format="fp8", name="weight_scale_inv", **more):
    sizes = [whole if size == -1 else size for size, whole in zip(block, weights.shape, strict=True)]
    codes, scales = to_fp8(weights, sizes, power_of_two=block == (1, 32))
    scales = ue8m0(scales) if block == (1, 32) else scales.reshape(()) if block == (-1, -1) else scales
    others = {key: torch.tensor(value, device=weights.device) for key, value in more.items()}
    return Layer(format, {"weight": codes, name: scales, **others}, None if -1 in block else block)


def fp8_in_powers_of_two(weights):
    codes, scales = to_fp8(weights, (128, 128), power_of_two=True)
    return Layer("fp8", {"weight": codes, "weight_scale_inv": ue8m0(scales).view(torch.float8_e8m0fnu)}, (128, 128))


def e2m1(scaled):
    steps = scaled.new_tensor(E2M1_VALUES[:8])
    return packed(torch.bucketize(scaled.abs(), (steps[1:] + steps[:-1]) / 2) + 8 * (scaled < 0), torch.uint8)


def mxfp4(weights):
    scales = block_scales(weights, (1, 32), 6, power_of_two=True)
    codes = e2m1(weights / expand(scales, weights.shape, (1, 32)))
    return Layer("compressed-tensors", {"weight_packed": codes, "weight_scale": ue8m0(scales)})


def nvfp4(weights, format):
    factor = weights.abs().max() / (6 * 448)
    scales = (block_scales(weights, (1, 16), 6, power_of_two=False) / factor).clamp(2**-6, 448).to(E4M3)
    codes = e2m1(weights / (expand(scales.float(), weights.shape, (1, 16)) * factor))
    if format == "modelopt":
        return Layer(
            format, {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor + 1}
        )
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}
    return Layer(format, tensors | {"input_global_scale": factor[None] + 1})


def int4(weights, group, dtype, symmetric):
    """Codes [N, K], and zero points and scales [N, groups]. No zero point is 0, which GPTQ cannot store."""
    group = weights.shape[1] if group == -1 else group
    groups = pad(weights, (0, -weights.shape[1] % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 14).clamp(min=1e-4).to(dtype)
    zero_points = torch.full_like(low, 8) if symmetric else (1 - low / scales).round().clamp(1, 15)
    codes = (groups / scales[..., None] + zero_points[..., None]).round().clamp(0, 15)
    return codes.flatten(1)[:, : weights.shape[1]].int(), zero_points.int(), scales


def compressed_int4(weights, group, symmetric=True, dtype=BF16):
    codes, zero_points, scales = int4(weights, group, dtype, symmetric)
    tensors = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor(weights.shape)}
    if not symmetric:
        tensors["weight_zero_point"] = packed(zero_points.T).T.contiguous()
    return Layer("compressed-tensors", tensors, group)


def signed_int4(weights):
    codes, _, scales = int4(weights, 128, BF16, symmetric=True)
    tensors = {"weight": packed(codes ^ 8, torch.int8), "weight_scale_inv": scales, "input_scale": scales.new_ones(1)}
    return Layer("w4afp8", tensors, 128)


def deepseek_fp4(weights):
    codes, scales = mxfp4(weights).tensors.values()
    return Layer("mxfp4", {"weight": codes.view(torch.int8), "weight_scale_inv": scales.view(torch.float8_e8m0fnu)})


def awq(weights, group):
    codes, zero_points, scales = int4(weights, group, F16, symmetric=False)
    order = sorted(range(8), key=AWQ_NIBBLES.__getitem__)
    words = (packed(each.T.unflatten(1, (-1, 8))[..., order].flatten(1)) for each in (codes, zero_points))
    return Layer("awq", dict(zip(("qweight", "qzeros"), words, strict=True)) | {"scales": scales.T.contiguous()}, group)


def gptq(weights, group, reordered=False):
    """Layers with the same K get the same order, as those that share an input do."""
    k = weights.shape[1]
    order = (
        torch.randperm(k, generator=torch.Generator().manual_seed(k), device="cpu") if reordered else torch.arange(k)
    )
    order = order.to(weights.device)
    codes, zero_points, scales = int4(weights[:, order], group, F16, symmetric=not reordered)
    tensors = {"qweight": packed(codes[:, order.argsort()]).T, "qzeros": packed(zero_points.T - 1), "scales": scales.T}
    tensors["g_idx"] = (order.argsort() // group).int()
    return Layer("gptq", {name: tensor.contiguous() for name, tensor in tensors.items()}, group)


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def in_blocks(size):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [size, size]}
    return Format(config, partial(fp8, block=(size, size)), True)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], "group_size": 16}


def grouped(bits, type, size, **more):
    return {"num_bits": bits, "type": type, "strategy": "group", "group_size": size, **more}


BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True, "symmetric": True}
BY_CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
FORMATS = {
    "plain": Format(None, lambda weights: Layer("plain", {"weight": weights.to(BF16)})),
    "fp8_blocks": in_blocks(128),
    "fp8_blocks_of_32": in_blocks(32),
    "fp8_ue8m0": Format(in_blocks(128).config | {"scale_fmt": "ue8m0"}, fp8_in_powers_of_two, True),
    "fbgemm": Format(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]},
        partial(fp8, block=(1, -1), format="compressed-tensors", name="weight_scale"),
        True,
    ),
    "mxfp8": Format(
        compressed("mxfp8-quantized", grouped(8, "float", 32), grouped(8, "float", 32, dynamic=True)),
        partial(fp8, block=(1, 32), format="compressed-tensors", name="weight_scale"),
        True,
    ),
    "fp8_channels": Format(
        compressed("float-quantized", BY_CHANNEL, BY_TOKEN),
        partial(fp8, block=(1, -1), format="compressed-tensors", name="weight_scale"),
        True,
    ),
    "fp8_weights_only": Format(
        compressed("float-quantized", BY_CHANNEL),
        partial(fp8, block=(1, -1), format="compressed-tensors", name="weight_scale"),
    ),
    "fp8_static": Format(
        modelopt("FP8"), partial(fp8, block=(-1, -1), format="modelopt", name="weight_scale", input_scale=0.5), True
    ),
    "mxfp4": Format(compressed("mxfp4-pack-quantized", grouped(4, "float", 32)), mxfp4),
    "mxfp4_for_fp8": Format(
        compressed("mxfp4-pack-quantized", grouped(4, "float", 32), grouped(8, "float", 32, dynamic=True)), mxfp4, True
    ),
    "nvfp4": Format(modelopt("NVFP4"), partial(nvfp4, format="modelopt")),
    "compressed_nvfp4": Format(
        compressed("nvfp4-pack-quantized", grouped(4, "float", 16, strategy="tensor_group")),
        partial(nvfp4, format="compressed-tensors"),
    ),
    "int4": Format(compressed("pack-quantized", grouped(4, "int", 32)), partial(compressed_int4, group=32)),
    "int4_zero_points": Format(
        compressed("pack-quantized", grouped(4, "int", 128, symmetric=False)),
        partial(compressed_int4, group=128, symmetric=False, dtype=F16),
    ),
    "int4_channels": Format(
        compressed("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "channel"}),
        partial(compressed_int4, group=-1),
    ),
    "int4_for_fp8": Format(
        compressed("pack-quantized", grouped(4, "int", 128), BY_TOKEN), partial(compressed_int4, group=128), True
    ),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        partial(awq, group=64),
    ),
    "gptq": Format(GPTQ | {"desc_act": False, "sym": True}, partial(gptq, group=64)),
    "gptq_reordered": Format(GPTQ | {"desc_act": True, "sym": False}, partial(gptq, group=64, reordered=True)),
}
# Under these configs, the other layers are FP8.
OF_EXPERTS = FORMATS | {
    "deepseek_fp4": Format(FORMATS["fp8_ue8m0"].config | {"expert_dtype": "fp4"}, deepseek_fp4, True),
    "w4afp8": Format({"quant_method": "w4afp8"}, signed_int4, True),
}
# How many of a token's inputs share a scale (None: all), and whether that is a power of two.
INPUT_SCALES = {
    **dict.fromkeys(("fp8_blocks", "mxfp4_for_fp8"), (128, False)),
    **dict.fromkeys(("fbgemm", "fp8_channels", "int4_for_fp8"), (None, False)),
    "fp8_blocks_of_32": (32, False),
    "fp8_ue8m0": (128, True),
    "mxfp8": (32, True),
}


def rounded(x, name):
    """Inputs of a format in INPUT_SCALES, rounded to E4M3 as docs/quantize.md says, in float64."""
    (width, power_of_two), bound = INPUT_SCALES[name], FORMATS[name].config.get("activation_scale_ub", torch.inf)
    block = (1, width or x.shape[-1])
    return from_fp8(to_fp8(x.flatten(0, -2).clamp(-bound, bound), block, power_of_two), block).view(x.shape)


def uneven(n, k, device):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""

    def sizes(count):
        return (3 * torch.rand(-(-count // 32), device=device) - 1.5).exp2().repeat_interleave(32)[:count]

    return torch.randn(n, k, device=device) * sizes(n)[:, None] * sizes(k) / (2 * k) ** 0.5


def gpt_oss_experts(experts, hidden, width, device):
    """The tensors, and both linears in float64."""
    tensors, exact = {}, []
    for name, shape in {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}.items():
        layers = [mxfp4(uneven(*shape, device)) for _ in range(experts)]
        tensors[f"{name}_blocks"] = torch.stack([each.tensors["weight_packed"] for each in layers]).unflatten(
            2, (-1, 16)
        )
        tensors[f"{name}_scales"] = torch.stack([each.tensors["weight_scale"] for each in layers])
        tensors[f"{name}_bias"] = torch.randn(experts, shape[0], device=device).to(BF16)
        exact.append(torch.stack([each.read().exact for each in layers]))
    return tensors, exact
