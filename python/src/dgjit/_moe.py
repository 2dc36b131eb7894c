"""Mega MoE: a whole expert layer, across the GPUs of a node. docs/moe.md has the arithmetic and limits."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._constants import DG
from ._errors import InvalidError, choose
from ._framework import define_operator, raise_versions
from ._moe_memory import Lease, meet, reclaim
from ._options import DEFAULT, Options, launches, with_rows_up_to
from ._outputs import Layouts, contiguous, new_outputs
from ._quantize import ValueFormat

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MOE_TOKEN_ALIGNMENT: int = DG.MOE_TOKEN_ALIGNMENT

_WEIGHT_TYPES = {"e4m3": DG.E4M3, "e2m1": DG.E2M1X2, "packed": DG.NONE}
_TOKEN_TYPES = {torch.bfloat16: DG.BF16, torch.float16: DG.FP16}
_MOST_CUTS = 4

# A traced graph can hold a number, but no object.
_buffers: weakref.WeakValueDictionary[int, MoeBuffer] = weakref.WeakValueDictionary()
_keys = itertools.count()


class _Memory:
    """Lends GPU memory to PyTorch, whose tensor then keeps the owner alive."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {"version": 2, "data": (address, False), "shape": (size,), "typestr": "|i1"}


def _borrow(owner: object, address: int, size: int) -> Tensor:
    return torch.as_tensor(_Memory(owner, address, size), device="cuda")


class MoeBuffer:
    """One rank's symmetric buffer, on the current device. It serves every layer of its shape, one call at a time.

    Every rank of `group` makes one with the same arguments; they are processes on one node. None means a single rank.
    Its memory stays until no view, captured call, queued work or other rank can use it.
    """

    buffer: Tensor
    """All of it, as bytes."""
    x: Tensor
    x_sf: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    """These four are the inputs, a row for each token: write them, or call `load_tokens`."""
    l1_acts: Tensor
    l1_acts_sf: Tensor
    l2_acts: Tensor
    l2_acts_sf: Tensor
    """These four are the pool of tokens, which a call fills."""
    pool_idx: Tensor
    pool_weights: Tensor
    expert_map: Tensor
    """A buffer for packed weights has these three, and no scales or `l2_acts`."""

    def __init__(
        self,
        group: ProcessGroup | None,
        *,
        experts: int,
        max_tokens: int,
        topk: int,
        hidden: int,
        intermediate: int = 0,
        weight_format: ValueFormat | Literal["packed"] = "e2m1",
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """`experts` counts those of all ranks, and `max_tokens` those that one rank brings to a call.

        A "packed" buffer is for `mega_moe_layer`. Its tokens have `dtype`, and it needs no `intermediate`.
        """
        self.group = group
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        self.max_tokens, self.hidden = max_tokens, hidden
        weight_type = choose("weight_format", weight_format, _WEIGHT_TYPES)
        if weight_format == "packed":
            if dtype not in _TOKEN_TYPES:
                raise InvalidError(f"dtype = {dtype}: must be torch.bfloat16 or torch.float16")
            weight_type = _TOKEN_TYPES[dtype]
        self._shape = (self.ranks, experts, max_tokens, topk, hidden, intermediate, weight_type)
        self._lease = Lease(group, self.rank, self._shape)
        size, all_views = _native.moe_layout(self._shape)
        views = {name: view for name, view in all_views.items() if view}
        self.buffer = _borrow(self._lease, self._lease.address, size)
        # Each has a storage of its own, since torch.compile cannot write to inputs that share one across types.
        for name, (offset, type_name, shape, strides) in views.items():
            kind = getattr(torch, type_name)
            elements = (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] + 1
            memory = _borrow(self._lease, self._lease.address + offset, elements * kind.itemsize)
            setattr(self, name, memory.view(kind).as_strided(shape, strides).detach())
        self._view_names: tuple[str, ...] = ("buffer", *views)
        self._cut_views: dict[int, tuple[Tensor, ...]] = {}
        self._key = next(_keys)
        _buffers[self._key] = self
        vars(self.x)["_buffer_key"] = self._key

    def _inputs(self) -> list[Tensor]:
        if "x_sf" in self._view_names:
            return [self.x, self.x_sf, self.topk_idx, self.topk_weights]
        return [self.x, self.topk_idx, self.topk_weights]

    def _layer_inputs(self, rows: int) -> tuple[Tensor, ...]:
        """The first rows of a packed buffer's pool, ids and weights, and its map. Each slice costs about a launch."""
        if rows not in self._cut_views:
            if len(self._cut_views) >= _MOST_CUTS:
                self._cut_views.clear()
            cut = self.l1_acts[:rows], self.pool_idx[:rows], self.pool_weights[:rows], self.expert_map[0]
            self._cut_views[rows] = cut
        return self._cut_views[rows]

    def _expect_alive(self) -> None:
        if not self._view_names:
            raise InvalidError("buffer was destroyed")

    def load_tokens(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *, options: Options = DEFAULT) -> None:
        """Converts x [T, hidden] and writes it, with its routing [T, topk], to the first rows of the inputs."""
        self._expect_alive()
        if is_compiling():
            torch.ops.dgjit.moe_load_tokens(self._key, self._inputs(), options.code, x, topk_idx, topk_weights)
        else:
            self._load(options.code, x, topk_idx, topk_weights)

    def _load(self, code: int, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *also_written: Tensor) -> None:
        rows_code = with_rows_up_to(code, self.max_tokens)
        _native.moe_load_tokens(rows_code, self.buffer, *self._shape, x, topk_idx, topk_weights)
        self._note_call(code, *self._inputs(), *also_written)

    def _across_ranks(self, function: Callable[..., None], code: int, *arguments: object) -> None:
        where = with_rows_up_to(code, self.max_tokens), self.buffer, self._lease.peers, self.rank
        function(*where + self._shape + arguments)

    def _run(self, code: int, *arguments: object) -> None:
        self._across_ranks(_native.mega_moe, code, *arguments)
        self._note_call(code, self.l1_acts, self.l1_acts_sf, self.l2_acts, self.l2_acts_sf)

    def _note_call(self, code: int, *written: Tensor) -> None:
        """The extension sees the buffer only as an address, so it can do neither of these."""
        if launches(code):
            _native.graph_holds_add(self._lease.graph_holds)
            raise_versions((self.buffer, *written))

    def check(self) -> None:
        """Waits for the current stream, and raises if a call has failed on any rank. Its y is then NaN."""
        self._expect_alive()
        _native.moe_inspect(self.buffer, False)

    def reset(self) -> None:
        """Makes the buffer usable after a failure. Every rank calls it."""
        self._expect_alive()
        torch.cuda.synchronize(self.buffer.device)
        meet(self.group)
        _native.moe_inspect(self.buffer, True)
        raise_versions((self.buffer,))
        meet(self.group)

    def destroy(self) -> None:
        """Frees the buffer now, unless a view or a graph still holds it. Every rank calls it, while the group lives."""
        if not self._view_names:
            return
        for name in self._view_names:
            setattr(self, name, None)
        self._view_names = ()
        self._cut_views.clear()
        del self._lease
        meet(self.group)
        reclaim()


def buffer_with(x: Tensor, x_sf: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> MoeBuffer | None:
    """The buffer whose inputs these very tensors are, if there is one. A traced call never has one."""
    buffer = None if is_compiling() else _buffers.get(getattr(x, "_buffer_key", -1))
    if buffer is None or buffer.x is not x or getattr(buffer, "x_sf", None) is not x_sf:
        return None
    return buffer if buffer.topk_idx is topk_idx and buffer.topk_weights is topk_weights else None


def on_buffer(method: Callable[..., None]) -> Callable[..., None]:
    """A compiled graph may hand over copies of the inputs, while the other ranks know only the buffer's own."""

    def operator(key: int, given: Sequence[Tensor], *arguments: Any) -> None:
        buffer = _buffers[key]
        buffer._expect_alive()
        pairs = zip(buffer._inputs(), given, strict=True)
        copies = [(own, copy) for own, copy in pairs if own.data_ptr() != copy.data_ptr()]
        for own, copy in copies:
            own.copy_(copy)
        method(buffer, *arguments)
        for own, copy in copies:
            copy.copy_(own)

    return operator


# Both claim to write the inputs, which keeps the calls on one buffer in order.
ON_BUFFER = "SymInt key, Tensor(a!)[] inputs, SymInt options"
define_operator(
    "moe_load_tokens",
    f"({ON_BUFFER}, Tensor x, Tensor topk_idx, Tensor topk_weights) -> ()",
    on_buffer(MoeBuffer._load),
)
define_operator(
    "mega_moe",
    f"({ON_BUFFER}, Tensor l1_weights, Tensor l1_scales, Tensor l2_weights, Tensor l2_scales, Tensor(b!) y, "
    "Tensor(c!)? received, SymInt first_expert, float limit, SymInt expected_tokens, SymInt timeout_ms, SymInt flags) "
    "-> ()",
    on_buffer(MoeBuffer._run),
)


def _output(_: Tensor, tokens: int, hidden: int, dtype: torch.dtype) -> Layouts:
    return contiguous((tokens, hidden), dtype)


def mega_moe(
    buffer: MoeBuffer,
    l1: Sequence[Tensor],
    l2: Sequence[Tensor],
    y: Tensor | int,
    *,
    limit: float | None = None,
    fast_math: bool = False,
    deep_gemm_order: bool = False,
    received: Tensor | None = None,
    first_expert: int = 0,
    expected_tokens: int = 0,
    timeout_ms: int = 0,
    out_dtype: torch.dtype = torch.bfloat16,
    options: Options = DEFAULT,
) -> Tensor:
    """Returns y [T, hidden] for the buffer's first T tokens, given y or T. Every rank calls it, even with none.

    `l1` and `l2` are this rank's experts as (weights, scales): [E / R, 2 I, H], gate rows then up rows, and
    [E / R, H, I]. They are E4M3 in blocks of 128 x 128, or MXFP4 from `pack_fp4`. `limit` clamps gate and up.
    `received`, int32 [E / R], counts each expert's tokens. Ids outside the E from `first_expert` on are skipped.
    y is BF16 or FP16. Given T, it is made with `out_dtype`. With `deep_gemm_order`, the weights lie as vLLM and SGLang
    store them for DeepGEMM, and the buffer is an "e4m3" one.
    """
    buffer._expect_alive()
    for name, pair in (("l1", l1), ("l2", l2)):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise InvalidError(f"{name} is of {type(pair)}: must be a pair of tensors, (weights, scales)")
    if not isinstance(y, Tensor):
        if not isinstance(y, (int, torch.SymInt)) or y < 0:
            raise InvalidError(f"y = {y!r}: must be a tensor, or a count of tokens")
        (y,) = new_outputs(_output, buffer.x, y, buffer.hidden, out_dtype)
    flags = (0 if limit is None else DG.MOE_CLAMP) + (DG.MOE_FAST_MATH if fast_math else 0)
    flags += DG.MOE_DEEP_GEMM_ORDER if deep_gemm_order else 0
    arguments = (*l1, *l2, y, received, first_expert, limit or 0.0, expected_tokens, timeout_ms, flags)
    if is_compiling():
        torch.ops.dgjit.mega_moe(buffer._key, buffer._inputs(), options.code, *arguments)
    else:
        buffer._run(options.code, *arguments)
    return y
