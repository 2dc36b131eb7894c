"""Paged KV caches. docs/quantize.md has the page formats."""

from typing import Literal

import torch
from torch import Tensor

from . import _native
from ._constants import words_for
from ._errors import InvalidError, UnsupportedError, choose
from ._framework import backend
from ._options import DEFAULT, Options

CacheFormat = Literal["flashmla", "indexer", "v32", "v41", "v41_fp4", "v41_interleaved", "v41_fp4_interleaved"]
FORMATS = words_for("DG_KV_")


def kv_page_bytes(format: CacheFormat, page_size: int) -> int:
    """The bytes in one page of `page_size` slots."""
    page_bytes = _native.kv_page_bytes(choose("format", format, FORMATS), page_size)
    if page_bytes == 0:
        refusal = UnsupportedError if page_size > 0 else InvalidError
        raise refusal(f"page_size = {page_size}: must be from 1 to 2^20")
    return page_bytes


def kv_store(
    input: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    format: CacheFormat,
    page_size: int,
    rope: Tensor | None = None,
    tail: Tensor | None = None,
    options: Options = DEFAULT,
) -> None:
    """Quantizes each row of input into slot indices[row] of the uint8 cache, [pages, bytes] or [pages, P, 1, bytes].

    A negative index is skipped. So is one past the end, for which a later call raises `EarlierFailureError`. `rope`,
    complex [T, 32] or FP32 [T, 64], first rotates a row's last 64 values. For "v32", those may come apart, as `tail`.
    """
    if rope is not None and isinstance(rope, Tensor) and rope.is_complex():
        rope = torch.view_as_real(rope.resolve_conj()).flatten(-2)
    code = choose("format", format, FORMATS)
    backend().kv_store(options.code, input, indices, cache, code, page_size, rope, tail)
