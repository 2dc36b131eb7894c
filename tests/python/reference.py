"""Inputs and float64 references, in plain PyTorch."""

import torch
from torch.nn.functional import gelu, pad, silu

DEVICE = "cuda"
E4M3 = torch.float8_e4m3fn
E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
}


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def expand(scales, shape, block):
    """A scale for each element."""
    rows = scales.repeat_interleave(block[0], dim=-2)[..., : shape[-2], :]
    return rows.repeat_interleave(block[1], dim=-1)[..., : shape[-1]]


def block_scales(x, block, largest, power_of_two):
    rows, columns = block
    padded = pad(x.float().abs(), (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    amax = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).amax((-3, -1))
    scales = (amax.clamp(min=1e-4).double() / largest).float()
    if power_of_two:
        fraction, exponent = torch.frexp(scales)
        scales = ((exponent - (fraction == 0.5).int() + 127) << 23).view(torch.float32)
    return scales


def to_fp8(x, block=(1, 128), power_of_two=False):
    scales = block_scales(x, block, 448, power_of_two)
    return (x.float() * expand(scales.reciprocal(), x.shape, block)).to(E4M3), scales


def from_fp8(pair, block=(1, 128)):
    values, scales = pair
    return values.double() * expand(scales.double(), values.shape, block)


def to_fp4(x, width=32, power_of_two=True):
    """int8 with two codes a byte, and FP32 scales."""
    scales = block_scales(x, (1, width), 6, power_of_two)
    scaled = x.float() * expand(scales.reciprocal(), x.shape, (1, width))
    # argmin takes the first of equals, so ties go toward zero.
    codes = (scaled.abs().double()[..., None] - scaled.new_tensor(E2M1_VALUES[:8])).abs().argmin(-1)
    codes += 8 * ((scaled < 0) & (codes > 0))
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.int8), scales


def from_fp4(pair, width=32):
    values, scales = pair
    packed = values.view(torch.uint8).long()
    decoded = scales.new_tensor(E2M1_VALUES).double()[torch.stack((packed % 16, packed // 16), -1).flatten(-2)]
    return decoded * expand(scales.double(), decoded.shape, (1, width))


def ue8m0(scales):
    return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def ue8m0x4(scales):
    return pad(ue8m0(scales), (0, -scales.shape[-1] % 4)).view(torch.int32)


def column_major(scales):
    rows = scales.shape[-2]
    return pad(scales.mT, (0, -rows % 4)).contiguous().mT[..., :rows, :]


def swiglu(x, limit=None):
    gate, up = x.double().chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return silu(gate) * up


def assert_close(actual, expected, tolerance=None):
    """By relative L2 error, so NaN never passes."""
    tolerance = tolerance or (2.5e-3 if actual.dtype == torch.bfloat16 else 1e-3)
    assert actual.shape == expected.shape
    error = ((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()
    assert error <= tolerance


def assert_same(actual, expected):
    """Bit for bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    copies = (tensor.flatten().clone(memory_format=torch.contiguous_format) for tensor in (actual, expected))
    assert torch.equal(*(copy.view(torch.uint8) for copy in copies))


def assert_untouched(part):
    assert_same(part, torch.full_like(part, torch.nan))
