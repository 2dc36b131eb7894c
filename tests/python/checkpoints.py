"""Layers as each format of checkpoint stores them, and readers of those in plain PyTorch.

host/test_readers.py holds the readers to the packages that define the formats.
"""

from functools import partial
from typing import NamedTuple

import torch

import dgjit
import reference
from reference import E2M1_VALUES, E4M3, expand

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's eight columns lies.


class Weights(NamedTuple):
    """In float64. A weight is its value times its scale, times its matrix's."""

    values: torch.Tensor  # [.., N, K]. For INT4, the code less the zero point.
    scales: torch.Tensor  # [.., N, K]
    tensor_scale: torch.Tensor | float = 1.0  # [.., 1, 1]
    is_rounded: bool = False

    @property
    def exact(self):
        return self.values * self.scales * self.tensor_scale

    def as_multiplied_by(self, dtype):
        """With 16-bit activations, INT4 weights and E4M3 ones in blocks are rounded once to their type."""
        return self.exact.float().to(dtype).double() if self.is_rounded and dtype != E4M3 else self.exact


def nibbles(packed):
    """Of bytes or words along the last dimension, lowest first."""
    octets = packed.contiguous().view(torch.uint8).long()
    return torch.stack((octets % 16, octets // 16), -1).flatten(-2)


def real(scales):
    return (scales.view(torch.uint8).double() - 127).exp2() if is_ue8m0(scales) else scales.double()


def is_ue8m0(scales):
    return scales.dtype in (torch.uint8, torch.float8_e8m0fnu)


def read_int4(codes, zero_points, scales, group, order=None):
    """From [.., N, K] and [.., N, groups]."""
    k = codes.shape[-1]
    order = torch.arange(k, device=codes.device) // (k if group == -1 else group) if order is None else order.long()
    places = order[..., None, :].expand(codes.shape)
    zero_points = 8 if zero_points is None else zero_points.gather(-1, places)
    return Weights((codes - zero_points).double(), scales.double().gather(-1, places), is_rounded=True)


def read_fp4(codes, scales, tensor_scale=None):
    values = torch.tensor(E2M1_VALUES, dtype=torch.float64, device=codes.device)[nibbles(codes)]
    spread = expand(real(scales), values.shape, (1, 32 if is_ue8m0(scales) else 16))
    return Weights(values, spread, 1.0 if tensor_scale is None else tensor_scale.reshape(*codes.shape[:-2], 1, 1))


def read_fp8(codes, scales, block):
    *experts, n, k = codes.shape
    if block is None:
        return Weights(codes.double(), real(scales).reshape(*experts, -1, 1).expand(codes.shape))
    spread = expand(real(scales).reshape(*experts, -(-n // block[0]), -1), (n, k), block)
    return Weights(codes.double(), spread, is_rounded=True)


def read_compressed_tensors(tensors, block):
    scales = tensors["weight_scale"]
    if "weight" in tensors:
        return read_fp8(tensors["weight"], scales, block)
    codes, divisor = tensors["weight_packed"], tensors.get("weight_global_scale")
    if codes.dtype != torch.int32:
        return read_fp4(codes, scales, None if divisor is None else 1 / divisor.double())
    n, k = tensors["weight_shape"].flatten()[-2:].tolist()
    zero_points = nibbles(tensors["weight_zero_point"].mT).mT[..., :n, :] if "weight_zero_point" in tensors else None
    return read_int4(nibbles(codes)[..., :k], zero_points, scales, block, tensors.get("weight_g_idx"))


def read_awq(tensors, block):
    codes, zero_points = (
        nibbles(tensors[name]).unflatten(-1, (-1, 8))[..., AWQ_NIBBLES].flatten(-2).mT for name in ("qweight", "qzeros")
    )
    return read_int4(codes, zero_points, tensors["scales"].mT, block)


def read_gptq(tensors, block, stored_less=1):
    zero_points = nibbles(tensors["qzeros"]).mT + stored_less
    return read_int4(nibbles(tensors["qweight"].mT), zero_points, tensors["scales"].mT, block, tensors.get("g_idx"))


def read_modelopt(tensors, block):
    codes, scales, factor = tensors["weight"], tensors["weight_scale"], tensors.get("weight_scale_2")
    if codes.dtype == E4M3:
        return read_fp8(codes, scales, block)
    return read_fp4(codes, scales, None if factor is None else factor.double())


def read_mxfp4(tensors, block):
    if "blocks" in tensors:
        return read_fp4(tensors["blocks"].flatten(-2), tensors["scales"])
    return read_fp4(tensors["weight"], tensors.get("weight_scale", tensors.get("weight_scale_inv")))


READERS = {
    "compressed-tensors": read_compressed_tensors,
    "awq": read_awq,
    "gptq": read_gptq,
    "gptq_v2": lambda tensors, block: read_gptq(tensors, block, stored_less=0),
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
    "fp8": lambda tensors, block: read_fp8(tensors["weight"], tensors["weight_scale_inv"], block),
    "w4afp8": lambda tensors, block: read_int4(
        nibbles(tensors["weight"]) ^ 8, None, tensors["weight_scale_inv"], block
    ),
    "plain": lambda tensors, block: Weights(tensors["weight"].double(), torch.ones_like(tensors["weight"]).double()),
}


class Layer(NamedTuple):
    format: str
    tensors: dict
    block: int | tuple[int, int] | None = None

    def read(self):
        return READERS[self.format](self.tensors, self.block)

    def pack(self, *fused, **more):
        tensors = [layer.tensors for layer in (self, *fused)] if fused else self.tensors
        return dgjit.pack_weights(tensors, self.format, block=self.block, **more)


# Random layers. Each maker takes the shape [N, K] or [G, N, K]. Every nonzero weight is normal in FP16.


def between(low, high, *shape, dtype=torch.uint8):
    return torch.randint(low, high, shape, dtype=dtype, device=reference.DEVICE)


def words(*shape):
    return between(0, 256, *shape, 4).view(torch.int32).squeeze(-1)


def some_scales(*shape, dtype=F32):
    """Of both signs, and with all their bits in use."""
    sizes = (-2 - 5 * torch.rand(shape, device=reference.DEVICE)).exp2()
    return (sizes * (2.0 * between(0, 2, *shape) - 1)).to(dtype)


def count(size, block):
    return 1 if block == -1 else -(-size // block)


def shuffled_groups(experts, k, group):
    return (torch.rand(*experts, k, device=reference.DEVICE).argsort() // group).int()


def compressed_int4(*shape, group=128, dtype=BF16, zero_points=False, reordered=False):
    *experts, n, k = shape
    tensors = {
        "weight_packed": words(*experts, n, count(k, 8)),
        "weight_scale": some_scales(*experts, n, count(k, group), dtype=dtype),
        "weight_shape": torch.tensor([n, k]).expand(*experts, 2),
    }
    if zero_points:
        tensors["weight_zero_point"] = words(*experts, count(n, 8), count(k, group))
    if reordered:
        tensors["weight_g_idx"] = shuffled_groups(experts, k, group)
    return Layer("compressed-tensors", tensors, group)


def awq(*shape, group=128):
    *experts, n, k = shape
    groups = count(k, group)
    scales = some_scales(*experts, groups, n, dtype=F16)
    tensors = {"qweight": words(*experts, k, n // 8), "qzeros": words(*experts, groups, n // 8), "scales": scales}
    return Layer("awq", tensors, group)


def gptq(*shape, group=128, format="gptq", symmetric=False, reordered=False):
    *experts, n, k = shape
    tensors = awq(*shape, group=group).tensors | {"qweight": words(*experts, k // 8, n)}
    if symmetric:
        tensors["qzeros"].view(torch.uint8).fill_(0x77 if format == "gptq" else 0x88)
    order = shuffled_groups(experts, k, k if group == -1 else group)
    return Layer(format, tensors | {"g_idx": order if reordered else order.sort().values}, group)


def signed_int4(*shape):
    *rows, k = shape
    codes, scales = between(-128, 128, *rows, k // 2, dtype=torch.int8), some_scales(*rows, count(k, 128), dtype=BF16)
    return Layer("w4afp8", {"weight": codes, "weight_scale_inv": scales}, 128)


def mxfp4_blocks(*shape):
    *rows, k = shape
    return Layer("mxfp4", {"blocks": between(0, 256, *rows, k // 32, 16), "scales": between(119, 127, *rows, k // 32)})


def compressed_mxfp4(*shape):
    blocks, scales = mxfp4_blocks(*shape).tensors.values()
    return Layer("compressed-tensors", {"weight_packed": blocks.flatten(-2), "weight_scale": scales})


def nvfp4(*shape, format="modelopt"):
    *experts, n, k = shape
    codes, scales = between(0, 256, *experts, n, k // 2), between(8, 127, *experts, n, k // 16).view(E4M3)
    factor = some_scales(*experts).abs() / 16
    if format == "modelopt":
        return Layer(format, {"weight": codes, "weight_scale": scales, "weight_scale_2": factor})
    return Layer(format, {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[..., None]})


def e4m3_codes(*shape):
    return (between(8, 127, *shape) + 128 * between(0, 2, *shape)).view(E4M3)


def fp8_blocks(*shape, size=128):
    *experts, n, k = shape
    scales = some_scales(*experts, count(n, size), count(k, size)).abs()
    return Layer("fp8", {"weight": e4m3_codes(*shape), "weight_scale_inv": scales}, (size, size))


def mxfp8(*shape):
    scales = between(119, 127, *shape[:-1], count(shape[-1], 32))
    return Layer("compressed-tensors", {"weight": e4m3_codes(*shape), "weight_scale": scales}, (1, 32))


def fp8_channels(*shape):
    scales = some_scales(*shape[:-1], 1, dtype=BF16).abs()
    return Layer("compressed-tensors", {"weight": e4m3_codes(*shape), "weight_scale": scales})


def fp8_tensors(*shape):
    scales = {name: some_scales(*shape[:-2]).abs() for name in ("weight_scale", "input_scale")}
    return Layer("modelopt", {"weight": e4m3_codes(*shape), **scales})


def plain(*shape, dtype=BF16):
    return Layer("plain", {"weight": some_scales(*shape, dtype=dtype)})


MAKERS = {
    "int4": compressed_int4,
    "int4_g32_zero_points": partial(compressed_int4, group=32, zero_points=True),
    "int4_g64_reordered": partial(compressed_int4, group=64, dtype=F16, reordered=True),
    "int4_channels": partial(compressed_int4, group=-1),
    "awq": awq,
    "gptq": gptq,
    "gptq_symmetric": partial(gptq, symmetric=True),
    "gptq_reordered": partial(gptq, reordered=True),
    "gptq_v2": partial(gptq, format="gptq_v2"),
    "signed_int4": signed_int4,
    "mxfp4_blocks": mxfp4_blocks,
    "compressed_mxfp4": compressed_mxfp4,
    "nvfp4": nvfp4,
    "compressed_nvfp4": partial(nvfp4, format="compressed-tensors"),
    "fp8_blocks": fp8_blocks,
    "fp8_blocks_of_64": partial(fp8_blocks, size=64),
    "fp8_blocks_of_32": partial(fp8_blocks, size=32),
    "mxfp8": mxfp8,
    "fp8_channels": fp8_channels,
    "fp8_tensors": fp8_tensors,
}
# Those that also take E4M3 activations, with the K that shares a scale of theirs.
FOR_E4M3 = {
    "int4": -1,
    "gptq_symmetric": -1,
    "signed_int4": -1,
    "mxfp4_blocks": 128,
    "fp8_blocks": 128,
    "fp8_blocks_of_64": 64,
    "fp8_blocks_of_32": 32,
    "mxfp8": 32,
    "fp8_channels": -1,
    "fp8_tensors": -1,
}
