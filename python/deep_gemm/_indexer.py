"""The sparse-attention indexer's logits, and the GEMM of hyper-connections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dgjit import InvalidError, UnsupportedError, hc_prenorm_gemm, mqa_logits, paged_mqa_logits
from dgjit._renaming import renames

from . import _settings
from ._arguments import told_apart_by_type
from ._dense import require_output
from ._recipes import Pair, unpack

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata_legacy",
    "get_paged_mqa_logits_metadata",
    "tf32_hc_prenorm_gemm",
]

Queries = Tensor | Sequence[Tensor | None]


def _fp8_queries(q: Queries) -> Tensor:
    if isinstance(q, Tensor):
        return q
    if not isinstance(q, (tuple, list)) or len(q) != 2 or q[0] is None:
        raise InvalidError(f"q is of {type(q)}: must be a tensor, or a pair, (values, None)")
    if q[1] is not None:
        raise UnsupportedError("q has scales, so it is FP4: only E4M3 queries are served, as (values, None)")
    return q[0]


def _refuse_indices(indices: Tensor | None) -> None:
    if indices is not None:
        raise UnsupportedError("indices is given: only None is served")


@renames(
    k="kv[0]",
    k_scale="kv[1]",
    starts="cu_seq_len_k_start",
    ends="cu_seq_len_k_end",
    window="max_seqlen_k",
    logits="logits_dtype: logits",
)
def _ragged(
    q: Queries, kv: Pair, weights: Tensor, starts: Tensor, ends: Tensor, clean: bool, window: int, dtype: torch.dtype
) -> Tensor:
    k, k_scale = unpack("kv", kv)
    return mqa_logits(
        _fp8_queries(q),
        k,
        k_scale.squeeze(1) if k_scale.ndim == 2 else k_scale,
        weights,
        starts,
        ends,
        clean=clean,
        window=window,
        out_dtype=dtype,
        options=_settings.options,
    )


@told_apart_by_type
def fp8_fp4_mqa_logits(
    q: Queries,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """Returns [T, L], or with `max_seqlen_k` that many columns, counted from each row's start.

    The sixth argument is `clean_logits` if it is a bool, and `max_seqlen_k` if it is a number.
    """
    return _ragged(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k, logits_dtype)


def get_mqa_logits_metadata_legacy(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty tensor. The kernel here schedules itself, and reads no `schedule_meta`."""
    return cu_seq_len_k_start.new_empty((0,), dtype=torch.int32)


def fp8_fp4_mqa_logits_legacy(
    q: Queries,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_mqa_logits`, which here also takes BF16 weights. Heads are still summed in FP32."""
    if isinstance(weights, Tensor) and weights.dtype == torch.bfloat16:
        weights = weights.float()
    return _ragged(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k, logits_dtype)


@told_apart_by_type
def fp8_mqa_logits(
    q: Tensor,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    return _ragged(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k, torch.float32)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros of DeepGEMM's shape. The kernel here schedules itself, and reads no `schedule_meta`."""
    _refuse_indices(indices)
    if num_sms < 0:
        raise InvalidError(f"num_sms = {num_sms}: must not be negative")
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


@renames(
    cache="kv_cache",
    page_size="kv_cache: page_size",
    lengths="context_lens",
    max_length="max_context_len",
    logits="logits_dtype: logits",
)
def _paged(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    max_length: int,
    clean: bool,
    dtype: torch.dtype,
    indices: Tensor | None,
) -> Tensor:
    _refuse_indices(indices)
    return paged_mqa_logits(
        _fp8_queries(q),
        cache,
        weights,
        lengths,
        table,
        max_length,
        clean=clean,
        out_dtype=dtype,
        options=_settings.options,
    )


@told_apart_by_type
def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = _settings.CLEANS_PAGED_LOGITS,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """Returns [batch * next_n, max_context_len] for keys in the uint8 cache [pages, page size, 1, 132]."""
    return _paged(q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, logits_dtype, indices)


@told_apart_by_type
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = _settings.CLEANS_PAGED_LOGITS,
    indices: Tensor | None = None,
) -> Tensor:
    return _paged(
        q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, torch.float32, indices
    )


@renames(square_sums="sqr_sum")
def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """d = a b^T, and each row's sum of squares. With `num_splits`, both have that many parts for the caller to add."""
    if require_output(d).shape[:-2] != (() if num_splits is None else (num_splits,)):
        wanted = "[M, N]" if num_splits is None else f"[{num_splits}, M, N]"
        raise InvalidError(f"d.shape = {list(d.shape)}: must be {wanted}, as num_splits = {num_splits}")
    if sqr_sum is None:
        raise InvalidError("sqr_sum is None: must be a tensor")
    hc_prenorm_gemm(a, b, d, sqr_sum, options=_settings.options)
