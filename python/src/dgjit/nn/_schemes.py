"""How one layer is quantized, and how each method's config says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from .._checkpoints import CheckpointFormat
from .._constants import DG
from .._errors import UnsupportedError
from .._moe_layer import Precision
from .._options import DEFAULT, Options
from .._packing import Share, pack_weights
from .._weights import PackedWeights

Config = Mapping[str, Any]
Inputs = Literal["16_bit", "block", "token", "static"]

WHOLE: int = DG.WHOLE
TENSOR, CHANNEL, MX = (WHOLE, WHOLE), (1, WHOLE), (1, 32)
E4M3_BLOCKS = (TENSOR, CHANNEL, MX, (32, 32), (64, 64), (128, 128))
_PRECISIONS: dict[Inputs, Precision] = {
    "16_bit": "16_bit",
    "block": "e4m3_block",
    "token": "e4m3_token",
    "static": "e4m3_token",
}


@dataclass(frozen=True)
class Scheme:
    """What a layer's tensors mean, and how its input is quantized."""

    format: CheckpointFormat
    weights: Literal["16_bit", "e4m3", "mxfp4", "nvfp4", "int4"]
    block: tuple[int, int] = TENSOR
    """The rows and columns that share a scale. -1: all."""
    inputs: Inputs = "16_bit"
    """Any but "16_bit" is E4M3, with a scale for each block along K or each token, or with the checkpoint's."""
    power_of_two: bool = False
    """The inputs' scales are rounded up."""
    scale_ub: float = 0.0
    zero_points: bool = False
    reordered: bool = False
    """GPTQ's activation order."""

    def __post_init__(self) -> None:
        rows, columns = self.block
        if self.weights == "e4m3" and self.block not in E4M3_BLOCKS:
            raise UnsupportedError(f"FP8 has blocks of {rows} x {columns}: must be squares of 128, 64 or 32, or 1 x 32")
        if self.weights == "int4" and columns != WHOLE and (columns <= 0 or columns % 32):
            raise UnsupportedError(f"INT4 has groups of {columns}: must be a multiple of 32, or -1 for channels")

    @property
    def precision(self) -> Precision:
        """The nearest for calls that quantize their inputs themselves."""
        return _PRECISIONS[self.inputs]

    @property
    def has_own_scales(self) -> bool:
        """Whether the checkpoint sets or bounds the inputs' scales, which `precision` cannot say."""
        return self.inputs == "static" or (self.inputs == "token" and self.scale_ub > 0)

    @property
    def rounds_scales(self) -> bool:
        """MXFP8 implies `power_of_two`."""
        return self.power_of_two or (self.weights == "e4m3" and self.block == MX)

    def with_16_bit_inputs(self) -> "Scheme":
        return replace(self, inputs="16_bit")

    def pack(
        self,
        tensors: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
        *,
        n_shard: Share | list[Share] = None,
        k_shard: Share = None,
        options: Options = DEFAULT,
    ) -> PackedWeights:
        """`dgjit.pack_weights` for this scheme."""
        return pack_weights(
            tensors,
            self.format,
            block=self.block
            if self.weights == "int4" or (self.weights == "e4m3" and WHOLE not in self.block)
            else None,
            activations=torch.float8_e4m3fn if self.weights in ("int4", "mxfp4") and self.inputs != "16_bit" else None,
            n_shard=n_shard,
            k_shard=k_shard,
            options=options,
        )


PLAIN = Scheme("plain", "16_bit")


def int4(format: CheckpointFormat, bits: int, group: int, inputs: Inputs = "16_bit", **more: bool) -> Scheme:
    """E4M3 inputs are asked for, and kept where the kernels take them. Others are 16-bit, which is more exact."""
    if bits != 4:
        raise UnsupportedError(f"the weights are integers of {bits!r} bits: only 4 are served")
    takes_e4m3 = not more.get("zero_points") and (group == WHOLE or group % 128 == 0)
    inputs = "16_bit" if not takes_e4m3 else "token" if inputs == "block" else inputs
    reordered = more.get("reordered", False) and group != WHOLE
    return Scheme(format, "int4", (1, group), inputs, zero_points=more.get("zero_points", False), reordered=reordered)


def of_fp8(config: Config) -> Scheme:
    if "e4m3" not in (element := str(config.get("fmt") or "e4m3")):
        raise UnsupportedError(f"fmt = {element!r}: only E4M3 is served")
    rounds = config.get("scale_fmt") == "ue8m0"
    if block := config.get("weight_block_size"):
        if len(block) != 2:
            raise UnsupportedError(f"weight_block_size = {block}: must be rows and columns")
        return Scheme("fp8", "e4m3", (block[0], block[1]), "block", rounds)
    return Scheme("fp8", "e4m3", TENSOR, "static" if config.get("activation_scheme") == "static" else "token")


def of_awq(config: Config) -> Scheme:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if not layout.endswith("gemm") or config.get("zero_point") is False:
        raise UnsupportedError(f"AWQ has the layout {layout!r}: only 'gemm' with zero points is served")
    group = config.get("group_size", config.get("q_group_size", 128))
    return int4("awq", config.get("bits", config.get("w_bit", 4)), group, zero_points=True)


def of_gptq(config: Config) -> Scheme:
    stored = config.get("checkpoint_format") or config.get("format") or "gptq"
    if stored not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise UnsupportedError(f"checkpoint_format = {stored!r}: only 'gptq' and 'gptq_v2' are served, without Marlin")
    bits, group = config.get("bits", 4), config.get("group_size", 128)
    format: CheckpointFormat = "gptq" if stored == "gptq" else "gptq_v2"
    return int4(format, bits, group, zero_points=True, reordered=bool(config.get("desc_act")))


def of_compressed_group(group: Config) -> Scheme:
    """One of compressed-tensors' `config_groups`."""
    weights, given = group.get("weights"), group.get("input_activations") or {}
    if not weights:
        return PLAIN
    if given and given.get("type", "int") != "float":
        raise UnsupportedError(f"input_activations has the type {given.get('type')!r}: only 'float' is served")
    # Hopper multiplies no FP4 inputs.
    inputs: Inputs = "16_bit"
    if given.get("num_bits") == 8:
        inputs = "static" if not given.get("dynamic") else "block" if given.get("strategy") == "group" else "token"
    bits, size = weights.get("num_bits", 8), weights.get("group_size") or WHOLE
    strategy = weights.get("strategy") or (
        "group" if size > 0 else "channel" if weights.get("group_size") else "tensor"
    )
    if weights.get("type", "int") == "int" and (strategy in ("group", "channel") or bits != 4):
        reordered = weights.get("actorder") in (True, "group", "dynamic")
        zero_points = not weights.get("symmetric", True)
        return int4("compressed-tensors", bits, size, inputs, zero_points=zero_points, reordered=reordered)
    if weights.get("type") == "float" and (bits, size) == (4, 16):
        return Scheme("compressed-tensors", "nvfp4", (1, 16))
    if weights.get("type") == "float" and (bits, size) == (4, 32):
        return Scheme("compressed-tensors", "mxfp4", MX, "16_bit" if inputs == "16_bit" else "block")
    if weights.get("type") == "float" and bits == 8:
        blocks = {"tensor": TENSOR, "channel": CHANNEL, "group": (1, size), "block": weights.get("block_structure")}
        if block := blocks.get(strategy):
            return Scheme("compressed-tensors", "e4m3", (block[0], block[1]), inputs)
    raise UnsupportedError(
        f"weights of {bits!r} bits, type {weights.get('type')!r} and strategy {strategy!r}: not served"
    )


_MODELOPT = {
    "FP8": Scheme("modelopt", "e4m3", TENSOR, "static"),
    "W8A16_FP8": Scheme("modelopt", "e4m3", TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("modelopt", "e4m3", CHANNEL, "token"),
    "FP8_PB_WO": Scheme("modelopt", "e4m3", (128, 128), "block"),
    "MXFP8": Scheme("modelopt", "e4m3", MX, "block"),
    "MXFP4": Scheme("modelopt", "mxfp4", MX),
    "W4A8_MXFP4_FP8": Scheme("modelopt", "mxfp4", MX, "block"),
    "NVFP4": Scheme("modelopt", "nvfp4", (1, 16)),
    "W4A16_NVFP4": Scheme("modelopt", "nvfp4", (1, 16)),
}


def of_modelopt(config: Config) -> Scheme:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in _MODELOPT:
        raise UnsupportedError(f"quant_algo = {algorithm!r}: must be one of {', '.join(_MODELOPT)}")
    return _MODELOPT[algorithm]
