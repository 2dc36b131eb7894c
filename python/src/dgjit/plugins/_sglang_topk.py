"""The top-k kernels of SGLang's indexers, with its signatures. Lengths count from `row_starts`.

Ties always go to the lowest position, which is what `deterministic` asks for.
"""

from collections.abc import Callable

from torch import Tensor

from .._indexer import topk_logits, topk_slots
from ._common import options_for

# The selection is exact, so it never depends on the batch.
_OPTIONS = options_for(batch_invariant=False)


def _ends(lengths: Tensor, starts: Tensor | None) -> Tensor:
    return lengths if starts is None else starts + lengths


def topk_transform_paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
) -> None:
    k = out_page_indices.shape[-1]
    if page_tables is None:
        topk_logits(scores, k, ends=seq_lens, positions=out_page_indices, options=_OPTIONS)
    else:
        topk_slots(
            scores,
            k,
            page_tables,
            page_size,
            ends=seq_lens,
            slots=out_page_indices,
            positions=out_raw_indices,
            options=_OPTIONS,
        )


def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """`metadata` is a schedule, which the kernel makes itself."""
    topk_transform_paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)


def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    topk_slots(
        scores,
        out_page_indices.shape[-1],
        page_tables,
        page_size,
        starts=row_starts,
        ends=_ends(seq_lens, row_starts),
        sequences=row_to_batch,
        slots=out_page_indices,
        options=_OPTIONS,
    )


def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    k, ends = out_indices.shape[-1], _ends(seq_lens, row_starts)
    topk_logits(scores, k, starts=row_starts, ends=ends, relative=True, positions=out_indices, options=_OPTIONS)
    out_indices.addcmul_(out_indices >= 0, out_offsets[:, None])


# Each with the most arguments that it takes by position.
KERNELS: dict[Callable[..., None], int] = {
    topk_transform_paged: 6,
    topk_transform_paged_v2: 7,
    topk_transform_packed_v2: 5,
    topk_transform_ragged_v2: 2,
}
