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
    if given is None:
        return rows.new_empty(size=(*rows.shape[:1], count), dtype=dtype)
    if given.shape[-1:] != (count,):
        raise InvalidError(f"{name}.shape = {list(given.shape)}: must end with {count_name}, {count}")
    return given
