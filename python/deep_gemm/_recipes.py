"""A recipe states how many rows and columns share a scale. dgjit reads that from the scales' shapes and types.

DeepGEMM has scales only in blocks along K. So every call states `BLOCKS`, or dgjit would take a wrongly shaped scale as
one for each row or for the tensor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import dgjit
from dgjit import InvalidError, UnsupportedError

Pair = Sequence[Tensor]
Recipe = Sequence[int]

BLOCKS = "blocks"

_E4M3, _FP32 = torch.float8_e4m3fn, torch.float32
# The blocks of A and of B, for each type of B.
_FP8_BLOCKS = (((1, 128), (128, 128)), ((1, 128), (1, 128)))
_FP4_BLOCKS = (((1, 128), (1, 32)), ((1, 32), (1, 32)))


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def unpack(name: str, pair: Pair | None) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise InvalidError(f"{name} is of {type(pair)}: must be a pair of tensors, (values, scales)")
    return pair[0], pair[1]


def expect_scales(name: str, scales: Tensor, rows: int, k: int, block: Recipe) -> None:
    """Refuses scales that are not those of a [rows, k] matrix in blocks of that size."""
    if len(block) != 2 or block[0] < 1 or block[1] < 1:
        raise InvalidError(f"the recipe of {name} is {tuple(block)}: must be two positive sizes, (rows, k)")
    wanted = (ceil_div(rows, block[0]), ceil_div(k, block[1] * (4 if scales.dtype == torch.int32 else 1)))
    if scales.shape[-2:] != wanted:
        raise InvalidError(
            f"{name}.shape = {list(scales.shape)}: must end with {list(wanted)}, as the recipe has "
            f"blocks of {block[0]} x {block[1]} in a matrix of {rows} x {k}"
        )


def _blocks(recipe: Recipe | None, recipe_a: Recipe | None, recipe_b: Recipe | None) -> tuple[Recipe, Recipe]:
    if recipe is None and recipe_a is not None and recipe_b is not None:
        return tuple(recipe_a), tuple(recipe_b)
    if recipe is None or recipe_a is not None or recipe_b is not None or len(recipe) != 3:
        raise InvalidError(
            f"recipe = {recipe}, recipe_a = {recipe_a}, recipe_b = {recipe_b}: "
            "give either recipe as (m, n, k), or both of the others"
        )
    return (recipe[0], recipe[2]), (recipe[1], recipe[2])


def _converted(name: str, scales: Tensor, values: Tensor, block: Recipe) -> Tensor:
    """dgjit takes FP32 for scales of each 128 of K, and UE8M0 for those of each 32."""
    if values.ndim < 2:
        return scales  # The library says what is wrong.
    rows, k = values.shape[-2:]
    expect_scales(name, scales, rows, k, block)
    if scales.dtype not in (torch.float32, torch.int32, torch.uint8, torch.float8_e8m0fnu):
        raise UnsupportedError(f"{name}.dtype = {scales.dtype}: must be FP32, or UE8M0 as bytes or int32")
    if block[1] == 32:
        # Unused rows of A may hold anything, so only the outputs show a scale that is no power of two.
        return dgjit.transform_scales(scales, scale_format="ue8m0x4", inexact="nan")
    return dgjit.transform_scales(scales)[..., : ceil_div(k, 128)]


def is_by_32(recipe: Recipe | None, recipe_a: Recipe | None, recipe_b: Recipe | None) -> bool:
    """Whether E4M3 weights have blocks of 32 x 32, which only a dense GEMM takes."""
    return _blocks(recipe, recipe_a, recipe_b) == ((1, 32), (32, 32))


def operand_by_32(name: str, pair: Pair, rows: int) -> tuple[Tensor, Tensor, str]:
    """Its values, its scales, which may be any FP32, and the word for their blocks."""
    values, scales = unpack(name, pair)
    if not (isinstance(values, Tensor) and isinstance(scales, Tensor) and values.ndim == 2 and values.dtype == _E4M3):
        raise InvalidError(f"{name} must be an E4M3 matrix and its scales, as the recipe is (1, 32, 32)")
    # `transform_sf_into_required_layout` packs them row for row.
    rows = 1 if scales.dtype == torch.int32 else rows
    expect_scales(f"{name}_scale", scales, values.shape[0], values.shape[1], (rows, 32))
    return values, dgjit.transform_scales(scales) if rows > 1 and scales.itemsize == 1 else scales, f"{rows}x32"


def operands(
    a_pair: Pair, b_pair: Pair, recipe: Recipe | None, recipe_a: Recipe | None = None, recipe_b: Recipe | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns a, its scales, b and its scales, in forms that dgjit reads as the recipe means them."""
    # Every GEMM comes through here, so the usual case makes no further call.
    a, a_scale = a_pair if type(a_pair) is tuple and len(a_pair) == 2 else unpack("a", a_pair)
    b, b_scale = b_pair if type(b_pair) is tuple and len(b_pair) == 2 else unpack("b", b_pair)
    if recipe is None and recipe_a is None and recipe_b is None:
        return a, a_scale, b, b_scale
    a_block, b_block = blocks = _blocks(recipe, recipe_a, recipe_b)
    try:
        is_fp4, a_is_fp32, b_is_fp32 = b.dtype != _E4M3, a_scale.dtype == _FP32, b_scale.dtype == _FP32
        is_served = a.dtype == _E4M3 and blocks in (_FP4_BLOCKS if is_fp4 else _FP8_BLOCKS)
    except AttributeError:
        return a, a_scale, b, b_scale  # The library says which is no tensor.
    if not is_served:
        given = f"recipe_a = {a_block}, recipe_b = {b_block}" if recipe is None else f"recipe = {tuple(recipe)}"
        raise UnsupportedError(
            f"{given}, for a of {a.dtype} and b of {b.dtype}: the blocks served are "
            "E4M3 (1, 128) times E4M3 (128, 128) or (1, 128), and E4M3 (1, 128) or (1, 32) times FP4 (1, 32). "
            "A dense GEMM also has E4M3 (1, 32) times E4M3 (32, 32)"
        )
    if a_is_fp32 != (a_block[1] == 128):
        a_scale = _converted("a_scale", a_scale, a, a_block)
    if not is_fp4 and not b_is_fp32:
        b_scale = _converted("b_scale", b_scale, b, b_block)
    elif not is_fp4 and b.ndim == b_scale.ndim > 1 and b_scale.shape[-2] != ceil_div(b.shape[-2], b_block[0]):
        # The library would take the other block too.
        expect_scales("b_scale", b_scale, b.shape[-2], b.shape[-1], b_block)
    return a, a_scale, b, b_scale
