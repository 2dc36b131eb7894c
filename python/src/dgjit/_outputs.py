"""The outputs that a caller leaves out."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native

# A shape, a type, and strides unless it is row-major.
Layout = tuple[tuple[int, ...], torch.dtype, tuple[int, ...] | None]
Layouts = tuple[Layout | None, ...]
Rule = Callable[..., Layouts]


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= max(extent, 1)
    return tuple(reversed(strides))


def _is_usual(shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None) -> bool:
    sizes = (*shape, *(strides or ()))
    return type(dtype) is torch.dtype and all(type(size) is int and 0 <= size < 1 << 48 for size in sizes)


def _for_allocator(rule: Rule, arguments: tuple[Any, ...]) -> tuple[object, ...] | None:
    """It checks nothing, so whatever is unusual is left to `Tensor.new_empty`, which refuses it in its own words."""
    layouts = rule(*arguments)
    if not all(layout is None or _is_usual(*layout) for layout in layouts):
        return None
    return tuple(layout and (tuple(layout[0]), layout[2] or _row_major(layout[0]), layout[1]) for layout in layouts)


def _new_tensor(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None) -> Tensor:
    return (
        like.new_empty(size=shape, dtype=dtype)
        if strides is None
        else like.new_empty_strided(shape, strides, dtype=dtype)
    )


def new_outputs(rule: Rule, *arguments: Any) -> tuple[Tensor, ...]:
    """Uninitialized tensors that lie as `rule(*arguments)` says, on the first argument's device. None stays None.

    The answer is remembered, so a rule reads only its arguments, and of a tensor only its shape and type.
    """
    tensors = None if is_compiling() else _native.new_outputs(_for_allocator, rule, arguments)
    if tensors is not None:
        return tensors
    made = tuple(None if layout is None else _new_tensor(arguments[0], *layout) for layout in rule(*arguments))
    return cast("tuple[Tensor, ...]", made)


def zero(output: Tensor) -> None:
    """For a result of `new_outputs`, whose gaps are its own. `Tensor.zero_` takes the host longer than a GEMM does."""
    if is_compiling() or not _native.zero_output(output):
        output.zero_()


def contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Layouts:
    """A rule's answer for one row-major output."""
    return ((shape, dtype, None),)


def as_input(input: Tensor) -> Layouts:
    return contiguous(input.shape, input.dtype)


def row_count(matrix: Tensor) -> int:
    """It never raises, so a wrong rank reaches the library."""
    shape = matrix.shape
    return shape[0] if shape else 0
