"""What the tensors of one projection mean, in each format of checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ._constants import DG
from ._errors import InvalidError, UnsupportedError

CheckpointFormat = Literal[
    "compressed-tensors", "awq", "gptq", "gptq_v2", "modelopt", "mxfp4", "fp8", "fbgemm_fp8", "w4afp8", "plain"
]

_HALVES = (torch.bfloat16, torch.float16)
_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu)
_E4M3 = torch.float8_e4m3fn
_CODES_IN_WORD = 8

# They say how activations and KV caches were quantized, which is the caller's part and changes no weight.
_OF_ACTIVATIONS = {"input_scale", "input_global_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale"}
_REMEDIES = {
    "bias": ". Leave it out, and give it to the GEMM",
    "pre_quant_scale": ". Leave it out, and multiply the activations by it",
}


class Encoding(NamedTuple):
    """One way in which a format stores weights."""

    names: Mapping[str, str]
    """The checkpoint's name for each role. Those of _OPTIONAL may be missing."""
    code_types: tuple[torch.dtype, ...]
    scale_types: tuple[torch.dtype, ...]
    codes: int
    """Their dtype in C."""
    layout: int = DG.LAYOUT_ROWS
    flags: int = 0


_OPTIONAL = ("g_idx", "weight_g_idx", "weight_zero_point")
_PLAIN = [
    Encoding({"codes": "weight"}, (torch.bfloat16,), (), DG.BF16),
    Encoding({"codes": "weight"}, (torch.float16,), (), DG.FP16),
]
_AWQ_NAMES = {"codes": "qweight", "scales": "scales", "zero_points": "qzeros"}


def _fp8(scales: str) -> Encoding:
    return Encoding(
        {"codes": "weight", "scales": scales}, (_E4M3,), (torch.float32, *_HALVES, *_POWERS_OF_TWO), DG.E4M3
    )


def _mxfp4(codes: str, scales: str) -> Encoding:
    return Encoding({"codes": codes, "scales": scales}, _BYTES, _POWERS_OF_TWO, DG.E2M1X2)


def _nvfp4(codes: str, tensor_scale: str, flags: int = 0) -> Encoding:
    names = {"codes": codes, "scales": "weight_scale", "tensor_scale": tensor_scale}
    return Encoding(names, _BYTES, (_E4M3,), DG.E2M1X2, flags=flags)


def _int4_in_words(layout: int, **names: str) -> Encoding:
    return Encoding(names, (torch.int32,), _HALVES, DG.INT32, layout)


_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale")
FORMATS = {
    "compressed-tensors": [
        _int4_in_words(
            DG.LAYOUT_COMPRESSED_TENSORS,
            codes="weight_packed",
            scales="weight_scale",
            zero_points="weight_zero_point",
            group_index="weight_g_idx",
            shape="weight_shape",
        ),
        _nvfp4("weight_packed", "weight_global_scale", DG.PACK_TENSOR_SCALE_DIVIDES),
        _mxfp4("weight_packed", "weight_scale"),
        _fp8("weight_scale"),
    ],
    "awq": [_int4_in_words(DG.LAYOUT_AWQ, **_AWQ_NAMES)],
    "gptq": [_int4_in_words(DG.LAYOUT_GPTQ, **_AWQ_NAMES, group_index="g_idx")],
    "gptq_v2": [_int4_in_words(DG.LAYOUT_GPTQ_V2, **_AWQ_NAMES, group_index="g_idx")],
    "modelopt": [_nvfp4("weight", "weight_scale_2"), _mxfp4("weight", "weight_scale"), _fp8("weight_scale")],
    "mxfp4": [_mxfp4("blocks", "scales"), *(_mxfp4("weight", scales) for scales in _FP8_SCALES)],
    "fp8": [_fp8(scales) for scales in _FP8_SCALES],
    "fbgemm_fp8": [_fp8("weight_scale")],
    "w4afp8": [
        Encoding(
            {"codes": "weight", "scales": "weight_scale_inv"},
            (torch.int8,),
            _HALVES,
            DG.UINT4X2,
            flags=DG.PACK_SIGNED_CODES,
        )
    ],
    "plain": _PLAIN,
}


@dataclass
class Projection:
    """Its tensors as dg_weights_part takes them."""

    encoding: Encoding
    n: int
    k: int
    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    tensor_scale: Tensor | None
    group_index: Tensor | None

    @property
    def groups(self) -> int:
        """The scales along K."""
        if self.scales is None or self.scales.ndim != self.codes.ndim:
            return 1
        return self.scales.shape[-1 if self.encoding.layout in (DG.LAYOUT_ROWS, DG.LAYOUT_COMPRESSED_TENSORS) else -2]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _either(choices: list[object]) -> str:
    return " or ".join(map(str, dict.fromkeys(choices)))


def _find_encoding(tensors: Mapping[str, Tensor], format: str) -> Encoding:
    """The types of the codes and then of the scales tell a format's encodings apart."""
    encodings = FORMATS[format]
    for role in ("codes", "scales") if format != "plain" else ("codes",):
        named = [each for each in encodings if each.names[role] in tensors]
        if not named:
            wanted = _either([each.names[role] for each in encodings])
            raise InvalidError(f"{wanted} is missing from {list(tensors)}: the format {format!r} needs it")
        name = named[0].names[role]
        types = [(each, each.code_types if role == "codes" else each.scale_types) for each in named]
        encodings = [each for each, taken in types if tensors[each.names[role]].dtype in taken]
        if not encodings:
            wanted = _either([dtype for _, taken in types for dtype in taken])
            raise UnsupportedError(f"{name}.dtype = {tensors[name].dtype}: in the format {format!r}, must be {wanted}")
    return encodings[0]


def _without_placeholders(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Older compressed-tensors saved symmetric weights' zero points, unpacked, and an unused order as -1."""
    kept = dict(tensors)
    zero_points, order = kept.get("weight_zero_point"), kept.get("weight_g_idx")
    if zero_points is not None and zero_points.dtype != torch.int32 and not zero_points.float().any():
        del kept["weight_zero_point"]
    if order is not None and (order == -1).all():
        del kept["weight_g_idx"]
    return kept


def _check_names(tensors: Mapping[str, Tensor], encoding: Encoding, format: str) -> None:
    names = encoding.names.values()
    for name in tensors:
        if name not in names and name not in _OF_ACTIVATIONS:
            raise UnsupportedError(
                f"{name} would not be applied: these {format!r} weights have only {', '.join(names)}"
                + _REMEDIES.get(name, "")
            )
    for name in names:
        if name not in tensors and name not in _OPTIONAL:
            raise InvalidError(f"{name} is missing from {list(tensors)}: these {format!r} weights need it")


def _size_of(encoding: Encoding, codes: Tensor) -> tuple[int, int]:
    rows, columns = codes.shape[-2:]
    if encoding.layout == DG.LAYOUT_AWQ:
        return columns * _CODES_IN_WORD, rows
    if encoding.layout in (DG.LAYOUT_GPTQ, DG.LAYOUT_GPTQ_V2):
        return columns, rows * _CODES_IN_WORD
    return rows, columns * {DG.INT32: _CODES_IN_WORD, DG.E2M1X2: 2, DG.UINT4X2: 2}.get(encoding.codes, 1)


def _stated_k(shape: Tensor, n: int, k: int) -> int:
    """Only weight_shape tells 4-bit codes from wider ones, and where a row ends in its last word."""
    for_each_expert = torch.atleast_2d(shape).flatten(0, -2)[:, -2:].tolist()  # type: ignore[no-untyped-call]
    sizes = [list(size) for size in dict.fromkeys(map(tuple, for_each_expert))]
    if len(sizes) != 1 or len(sizes[0]) != 2 or sizes[0][0] != n or not k - _CODES_IN_WORD < sizes[0][1] <= k:
        raise InvalidError(f"weight_shape = {sizes}: must be [{n}, {k}], which weight_packed holds as 4-bit codes")
    return int(sizes[0][1])


def read_projection(tensors: Mapping[str, Tensor], format: str) -> Projection:
    """Checks the names and the types. The library checks the shapes."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InvalidError(f"{name} is of {type(tensor)}: must be a tensor")
    tensors = _without_placeholders(tensors)
    encoding = _find_encoding(tensors, format)
    _check_names(tensors, encoding, format)
    found = {role: tensors[name] for role, name in encoding.names.items() if name in tensors}
    codes, scales, tensor_scale = found["codes"], found.get("scales"), found.get("tensor_scale")
    if encoding.names["codes"] == "blocks":
        if codes.ndim not in (3, 4) or codes.shape[-1] != 16:
            raise InvalidError(f"blocks is {_describe(codes)}: must be [N, K / 32, 16], or [G, N, K / 32, 16]")
        codes = codes.flatten(-2)
    if codes.ndim not in (2, 3):
        raise InvalidError(f"{encoding.names['codes']} is {_describe(codes)}: must have 2 dimensions, or 3 for experts")
    n, k = _size_of(encoding, codes)
    if "shape" in found:
        k = _stated_k(found["shape"], n, k)
    # ModelOpt stores FP8 blocks' scales as [N / 128, 1, K / 128, 1].
    if scales is not None and scales.ndim == codes.ndim + 2 and scales.shape[-1] == scales.shape[-3] == 1:
        scales = scales[..., 0, :, 0]
    if tensor_scale is not None and tensor_scale.ndim > 1 and tensor_scale.numel() == len(tensor_scale):
        tensor_scale = tensor_scale.flatten()
    return Projection(encoding, n, k, codes, scales, found.get("zero_points"), tensor_scale, found.get("group_index"))
