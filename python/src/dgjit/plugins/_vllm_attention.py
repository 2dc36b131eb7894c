"""The top-k of vLLM's sparse-attention indexer, and the stores to its latent cache, on dgjit."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk, get_indexer_topk
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backend import MLAAttentionImpl

from .._errors import InvalidError
from .._indexer import topk_logits
from .._kv_store import kv_page_bytes, kv_store
from .._options import Options
from ._common import NAME, options_for
from ._methods import Chooser, Settings

# The selection is exact, so it never depends on the batch.
_OPTIONS = options_for(batch_invariant=False)
_LATENT, _ROPE, _USUAL_PAGE = 512, 64, 64


class _Topk(SparseIndexerTopk):
    def forward(
        self, logits: Tensor, seq_lens: Tensor, next_n: int, topk_indices: Tensor, topk_tokens: int, max_seq_len: int
    ) -> None:
        self.forward_prefill(logits, None, self._row_ends(seq_lens, next_n, len(logits)), topk_indices, topk_tokens)

    def forward_prefill(
        self, logits: Tensor, row_starts: Tensor | None, row_ends: Tensor, topk_indices: Tensor, topk_tokens: int
    ) -> None:
        topk_logits(
            logits,
            topk_tokens,
            starts=row_starts,
            ends=row_ends,
            relative=True,
            positions=topk_indices,
            options=_OPTIONS,
        )


class DgjitIndexer(SparseAttnIndexer):
    """vLLM makes one in place of its own, also for a later model of the process that does not ask for dgjit."""

    topk_backend: str

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        chooser = getattr(get_current_vllm_config().quant_config, "get_quant_method", None)
        if not isinstance(chooser, Chooser):
            return
        if self.topk_backend != "auto" or self.candidate_blocks is not None:
            chooser.report.leave("top-k of indexers", "they name a backend, or choose blocks first")
            return
        try:
            logits = torch.empty((1, self.max_model_len), dtype=torch.float32)
            topk_logits(logits, self.topk_tokens, options=chooser.settings().warming)
        except InvalidError as error:
            chooser.report.leave("top-k of indexers", error)
            return
        # vLLM keeps one selector for each name of a backend, and looks it up in every call.
        get_indexer_topk(NAME).__class__ = _Topk
        self.topk_backend = NAME
        chooser.report.serve("top-k of indexers")


if SparseAttnIndexer.__name__ not in op_registry_oot:
    SparseAttnIndexer.register_oot(DgjitIndexer)


def _store(latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, options: Options) -> None:
    """Rows that pad a batch for its CUDA graph may have no slots."""
    rows, page_size = slots.numel(), cache.shape[1]
    tail = rope[:rows].flatten(1)
    kv_store(latent[:rows], cache, slots.flatten(), format="v32", page_size=page_size, tail=tail, options=options)


def _update_cache(impl: Any, options: Options, *arguments: Any) -> None:
    latent, rope, cache, slots, kv_cache_dtype, *_ = arguments
    # The cache is empty while vLLM measures its memory.
    if kv_cache_dtype == "fp8_ds_mla" and cache.numel():
        with suppress(InvalidError):
            return _store(latent, rope, cache, slots, options)
    type(impl).do_kv_cache_update(impl, *arguments)
    return None


def serve_stores(layer: Any, settings: Settings) -> None:
    """Takes those of a latent attention layer in DeepSeek-V3.2's format, unless its backend has a store of its own."""
    is_v32 = (layer.kv_cache_dtype, layer.kv_lora_rank, layer.qk_rope_head_dim) == ("fp8_ds_mla", _LATENT, _ROPE)
    if not is_v32 or type(layer.impl).do_kv_cache_update is not MLAAttentionImpl.do_kv_cache_update:
        return
    cache = layer._k_scale.new_empty((1, _USUAL_PAGE, kv_page_bytes("v32", 1)), dtype=torch.uint8)
    latent, rope = (cache.new_empty((1, size), dtype=torch.bfloat16) for size in (_LATENT, _ROPE))
    _store(latent, rope, cache, cache.new_empty(1, dtype=torch.int64), settings.warming)
    layer.impl.do_kv_cache_update = partial(_update_cache, layer.impl, settings.options)
