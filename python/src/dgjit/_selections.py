"""The outputs of the operators that select the best few of each row."""

import torch
from torch import Tensor

from ._errors import InvalidError


def new_or_given(
    name: str, given: Tensor | None, rows: Tensor, count_name: str, count: int, dtype: torch.dtype
) -> Tensor:
    """An output with `count` elements for each of the rows."""
    if count < 0:
        raise InvalidError(f"{count_name} = {count}: must not be negative")
    # Slicing a shape takes several times as long as indexing it. The library refuses `rows` of another rank.
    if given is None:
        shape = rows.shape
        return rows.new_empty(size=(shape[0] if shape else 0, count), dtype=dtype)
    if not (shape := given.shape) or shape[-1] != count:
        raise InvalidError(f"{name}.shape = {list(shape)}: must end with {count_name}, {count}")
    return given
