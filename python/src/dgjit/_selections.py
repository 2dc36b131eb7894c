"""The outputs of the operators that select the best few of each row."""

import torch
from torch import Tensor

from ._errors import InvalidError
from ._framework import new_tensor


def row_count(matrix: Tensor) -> int:
    """It never raises, so a wrong rank reaches the library. Slicing the shape would take several times as long."""
    shape = matrix.shape
    return shape[0] if shape else 0


def new_or_given(
    name: str, given: Tensor | None, rows: Tensor, count_name: str, count: int, dtype: torch.dtype
) -> Tensor:
    """An output with `count` elements for each of the rows."""
    if count < 0:
        raise InvalidError(f"{count_name} = {count}: must not be negative")
    if given is None:
        return new_tensor(rows, (row_count(rows), count), dtype)
    if not (shape := given.shape) or shape[-1] != count:
        raise InvalidError(f"{name}.shape = {list(shape)}: must end with {count_name}, {count}")
    return given
