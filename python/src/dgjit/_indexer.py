"""The sparse-attention indexer, and the GEMM of hyper-connections. docs/indexer.md has the rules and limits."""

import torch
from torch import Tensor

from ._constants import DG
from ._errors import InvalidError
from ._framework import backend
from ._options import DEFAULT, Options
from ._outputs import Layouts, contiguous, new_outputs, row_count
from ._selections import new_or_given

_ROW_ALIGNMENT_BYTES = 1024  # Engines' own top-k kernels rely on it.


def _padded_logits(q: Tensor, is_paged: bool, name: str, columns: int, dtype: torch.dtype) -> Layouts:
    if columns < 0:
        raise InvalidError(f"{name} = {columns}: must not be negative")
    step = _ROW_ALIGNMENT_BYTES // dtype.itemsize
    rows = row_count(q) * (q.shape[1] if q.ndim > 1 else 0) if is_paged else row_count(q)
    return contiguous((rows, max((columns + step - 1) // step, 1) * step), dtype)


def _new_logits(q: Tensor, is_paged: bool, name: str, columns: int, dtype: torch.dtype) -> Tensor:
    # The last row keeps its padding too. Slicing would take twice as long.
    (padded,) = new_outputs(_padded_logits, q, is_paged, name, columns, dtype)
    rows, pitch = padded.shape
    return padded if columns == pitch else padded.as_strided((rows, columns), (pitch, 1))


def _prenorm_outputs(a: Tensor, b: Tensor) -> Layouts:
    return contiguous((row_count(a), row_count(b)), torch.float32) + contiguous((row_count(a),), torch.float32)


def _square_sums(d: Tensor) -> Layouts:
    return contiguous(tuple(d.shape)[:-1], torch.float32)


def mqa_logits(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    clean: bool = True,
    window: int = 0,
    out_dtype: torch.dtype = torch.float32,
    logits: Tensor | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """logits[i, j] = k_scale[j] * the sum over h of weights[i, h] * relu(q[i, h] . k[j]), for starts[i] <= j < ends[i].

    q is E4M3 [T, heads, dim] and k E4M3 [L, dim]. Other columns get -inf if `clean`, and are otherwise not written.
    With a `window`, the result is [T, window], and key j goes to column j - starts[i].
    """
    if logits is None:
        logits = _new_logits(q, False, "window", window or row_count(k), out_dtype)
    flags = (DG.LOGITS_CLEAN if clean else 0) + (DG.LOGITS_FROM_START if window else 0)
    backend().mqa_logits(options.code, q, k, k_scale, weights, starts, ends, logits, flags)
    return logits


def paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_length: int,
    *,
    clean: bool = True,
    out_dtype: torch.dtype = torch.float32,
    logits: Tensor | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """As `mqa_logits`, for q [batch, next_n, heads, 128] and keys in an indexer cache: [batch * next_n, max_length].

    `lengths` is [batch, next_n]; or [batch], the last token's, each earlier one being 1 shorter. Cleaning writes all
    `max_length` columns: `clean=False` saves that, if what reads the logits is given the lengths.
    """
    if logits is None:
        logits = _new_logits(q, True, "max_length", max_length, out_dtype)
    backend().paged_mqa_logits(
        options.code, q, cache, weights, lengths, block_table, logits, DG.LOGITS_CLEAN if clean else 0
    )
    return logits


def topk_logits(
    logits: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    relative: bool = False,
    positions: Tensor | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns int32 [T, k]: where each row's k largest logits are, in rising order, then -1 if its range has too few.

    With `relative`, positions count from the start of the row's range.
    """
    positions = new_or_given("positions", positions, logits, "k", k, torch.int32)
    flags = DG.TOPK_RELATIVE if relative else 0
    backend().topk_logits(options.code, logits, starts, ends, positions, flags, None, None, None, 0)
    return positions


def topk_slots(
    logits: Tensor,
    k: int,
    block_table: Tensor,
    page_size: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    sequences: Tensor | None = None,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns int32 [T, k]: where the keys of `topk_logits(..., relative=True)` lie in a paged cache, or -1.

    Row i looks up its pages in `block_table[sequences[i]]`. Without `sequences`, the table's rows share the rows of
    logits equally, in order. Any `positions` gets the positions too.
    """
    slots = new_or_given("slots", slots, logits, "k", k, torch.int32)
    backend().topk_logits(
        options.code, logits, starts, ends, positions, DG.TOPK_RELATIVE, slots, block_table, sequences, page_size
    )
    return slots


def hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor | None = None, square_sums: Tensor | None = None, *, options: Options = DEFAULT
) -> tuple[Tensor, Tensor]:
    """Returns FP32 d = a times b transposed, and the sum of squares of each row of a.

    a is BF16 or FP16 [M, K]. b is FP32 [N, K], and is rounded to TF32. Given `d` [splits, M, N], both results come in
    that many parts, for the caller to add up.
    """
    if d is None:
        d, made = new_outputs(_prenorm_outputs, a, b)
        square_sums = made if square_sums is None else square_sums
    elif square_sums is None:
        (square_sums,) = new_outputs(_square_sums, d)
    backend().hc_prenorm_gemm(options.code, a, b, d, square_sums)
    return d, square_sums
