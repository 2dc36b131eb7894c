"""GPU kernels for LLM serving on Hopper, compiled at run time. docs/python.md is the manual.

Operators take PyTorch tensors on the current device, and run on the current stream. Importing touches no CUDA.
"""

from . import _native, nn
from ._errors import (
    CompileError,
    CudaError,
    EarlierFailureError,
    Error,
    InvalidError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from ._gate import moe_gate, moe_router
from ._gemm import batch_reduce_gemm, batched_gemm, gemm, grouped_gemm
from ._indexer import hc_prenorm_gemm, mqa_logits, paged_mqa_logits, topk_logits, topk_slots
from ._jit import Kernel, TensorMap, cache_kernel
from ._kv_store import kv_page_bytes, kv_store
from ._linear import linear, mlp
from ._mega_moe_layer import mega_moe_layer
from ._moe import MOE_TOKEN_ALIGNMENT, MoeBuffer, mega_moe
from ._moe_layer import Experts, moe_layer
from ._options import Options
from ._packing import Shard, pack_weights
from ._quantize import pack_fp4, quantize, rms_norm, rms_norm_quantize, swiglu_quantize, transform_scales
from ._sglang import fused_store_cache, moe_fused_gate
from ._warmup import WarmupResult, warmup
from ._weights import PackedWeights, WeightsFormat

__version__: str = _native.VERSION

__all__ = [
    "MOE_TOKEN_ALIGNMENT",
    "CompileError",
    "CudaError",
    "EarlierFailureError",
    "Error",
    "Experts",
    "InvalidError",
    "Kernel",
    "MoeBuffer",
    "Options",
    "OutOfMemoryError",
    "PackedWeights",
    "Shard",
    "TensorMap",
    "UnavailableError",
    "UnsupportedError",
    "WarmupResult",
    "WeightsFormat",
    "batch_reduce_gemm",
    "batched_gemm",
    "cache_kernel",
    "fused_store_cache",
    "gemm",
    "grouped_gemm",
    "hc_prenorm_gemm",
    "kv_page_bytes",
    "kv_store",
    "linear",
    "mega_moe",
    "mega_moe_layer",
    "mlp",
    "moe_fused_gate",
    "moe_gate",
    "moe_layer",
    "moe_router",
    "mqa_logits",
    "nn",
    "pack_fp4",
    "pack_weights",
    "paged_mqa_logits",
    "quantize",
    "rms_norm",
    "rms_norm_quantize",
    "swiglu_quantize",
    "topk_logits",
    "topk_slots",
    "transform_scales",
    "warmup",
]
