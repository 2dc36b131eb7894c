"""The outputs of the operators that select the best few of each row."""

import torch
from torch import Tensor

from ._errors import InvalidError
from ._outputs import Layouts, new_outputs, row_count


def selections(rows: Tensor, count_name: str, count: int, *dtypes: torch.dtype) -> Layouts:
    """For each type, an output with `count` elements for each of the rows."""
    if count < 0:
        raise InvalidError(f"{count_name} = {count}: must not be negative")
    return tuple(((row_count(rows), count), dtype, None) for dtype in dtypes)


def new_or_given(
    name: str, given: Tensor | None, rows: Tensor, count_name: str, count: int, dtype: torch.dtype
) -> Tensor:
    if given is None or count < 0:
        return new_outputs(selections, rows, count_name, count, dtype)[0]
    if not (shape := given.shape) or shape[-1] != count:
        raise InvalidError(f"{name}.shape = {list(shape)}: must end with {count_name}, {count}")
    return given
