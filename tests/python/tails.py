"""Inputs with heavy tails and outlier channels. They are drawn on the CPU, so that every machine gets the same."""

import torch

import reference

RANDOM_KINDS = ["normal", "student", "lognormal", "outliers", "offset_outliers", "positive"]
KINDS = [*RANDOM_KINDS, "worst"]


def outlier_gains(channels):
    """1, but 100 to 10,000 for one channel in 64."""
    gains, count = torch.ones(channels), max(channels // 64, 1)
    gains[torch.randperm(channels)[:count]] = torch.logspace(4, 2, count)
    return gains.to(reference.DEVICE)


def draw(kind, *shape):
    """FP32 values whose bulk is near 1. The last dimension holds the channels."""
    if kind in ("student", "positive"):
        values = torch.distributions.StudentT(3.0).sample(shape)
    elif kind == "lognormal":
        values = (2 * torch.randn(shape)).exp() * torch.randn(shape).sign()
    else:
        values = torch.randn(shape)
    values = (values.abs() if kind == "positive" else values).to(reference.DEVICE)
    return values * outlier_gains(shape[-1]) if kind.endswith("outliers") else values


def rows_of(patterns, period, shape):
    """Rows that follow the patterns in turn. A pattern's last value fills the period, which repeats along the row."""
    places = torch.arange(shape[-1]) % period
    rows = torch.stack([torch.tensor(pattern)[places.clamp(max=len(pattern) - 1)] for pattern in patterns]).float()
    return rows[torch.arange(shape[-2]) % len(patterns)].expand(shape).contiguous().to(reference.DEVICE)


def worst_factors(a_shape, b_shape, in_16_bits, run):
    """One large product, then small ones just under the last bit that the tensor cores keep beside it."""
    if in_16_bits:
        k = a_shape[-1]
        return rows_of([[1, 255 * 2**-20]], k, a_shape), rows_of([[1, 2**-13]], k, b_shape)
    # In the odd rows, the product that sets the alignment has a subnormal E4M3 factor, and is 8 times smaller than
    # its exponent says. With scales that are powers of two, quantizing to E4M3 changes none of these values.
    return (
        rows_of([[256, 1.25 * 2**-4], [256, 2**-9, 1.25 * 2**-6]], run, a_shape),
        rows_of([[4, 1.5], [0, 4, 1.5 * 2**-12]], run, b_shape),
    )


def factors(kind, a_shape, b_shape, in_16_bits=False, run=128):
    """Both sides of a product over the last dimension. `run` 8-bit products share a sum in the tensor cores."""
    if kind == "worst":
        return worst_factors(a_shape, b_shape, in_16_bits, run)
    if kind == "offset_outliers":
        # Small weights meet the outliers, so the result rests on the values beside them.
        gains = outlier_gains(a_shape[-1])
        return draw("normal", *a_shape) * gains, draw("normal", *b_shape) / gains
    return draw(kind, *a_shape), draw(kind, *b_shape)
