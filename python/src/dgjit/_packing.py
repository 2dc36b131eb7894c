"""From a layer's tensors in a checkpoint to one rank's packed weights. docs/weights.md has the formats."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _native
from ._checkpoints import FORMATS, CheckpointFormat, Projection, read_projection
from ._constants import DG
from ._errors import Error, InvalidError, UnsupportedError, choose
from ._options import DEFAULT, Options
from ._weights import PackedWeights, WeightsFormat

_ACTIVATIONS = {None: 0, torch.bfloat16: DG.BF16, torch.float16: DG.FP16, torch.float8_e4m3fn: DG.E4M3}
# Eight zero points of 8, as an int32 of each version of GPTQ.
_SYMMETRIC_WORDS = {DG.LAYOUT_GPTQ: 0x77777777, DG.LAYOUT_GPTQ_V2: 0x88888888 - (1 << 32)}
_MEMBER = re.compile(r"parts\[(\d+)\]\.(codes|scales|zero_points|tensor_scale)|\bgroup_index\b(?!=)")


@dataclass(frozen=True)
class Shard:
    """One of `world_size` equal shares of N or K."""

    rank: int
    world_size: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise InvalidError(f"rank = {self.rank}: must be at least 0, and below world_size = {self.world_size}")


Share = Shard | range | None


def span_of(name: str, share: object, size: int) -> tuple[int, int]:
    """The first of `size` rows or columns, and how many."""
    if share is None:
        return 0, size
    if isinstance(share, Shard):
        if size % share.world_size:
            raise InvalidError(f"{name} = {share}: world_size must divide {size}. For uneven shares, give a range")
        return share.rank * size // share.world_size, size // share.world_size
    # A pair could be a rank and a world size, or a start and a stop.
    if not isinstance(share, range):
        raise InvalidError(f"{name} = {share!r}: must be a dgjit.Shard, a range or None")
    if share.step != 1 or not 0 <= share.start < share.stop <= size:
        raise InvalidError(f"{name} = {share}: must lie in range({size}), not be empty, and have the step 1")
    return share.start, len(share)


def shares_of(n_shard: Share | list[Share], projections: int) -> list[Share]:
    shares = n_shard if isinstance(n_shard, list) else [n_shard] * projections
    if len(shares) != projections:
        raise InvalidError(f"n_shard has {len(shares)} shares: must have {projections}, one for each projection")
    return shares


def _block_sizes(block: int | Sequence[int] | None) -> tuple[int, ...]:
    if block is None:
        return 0, 0
    sizes = tuple(block) if isinstance(block, list | tuple) else (1, block)
    if len(sizes) != 2 or not all(isinstance(size, int) and (0 < size < 1 << 31 or size == DG.WHOLE) for size in sizes):
        raise InvalidError(f"block = {block!r}: must be a group size, -1 for channels, or rows and columns")
    return sizes


def _read_projections(layer: Sequence[Mapping[str, Tensor]], format: str) -> list[Projection]:
    if not 1 <= len(layer) <= DG.MAX_WEIGHTS_PARTS:
        raise InvalidError(f"tensors has {len(layer)} projections: must have 1 to {DG.MAX_WEIGHTS_PARTS}")
    projections: list[Projection] = []
    for index, tensors in enumerate(layer):
        try:
            if not isinstance(tensors, Mapping):
                raise InvalidError(f"is of {type(tensors)}: must map the checkpoint's names to tensors")
            projections.append(read_projection(tensors, format))
            first, latest = projections[0], projections[-1]
            if (latest.encoding, latest.k) != (first.encoding, first.k):
                raise InvalidError(
                    f"has K = {latest.k} and {latest.codes.dtype} codes: must have the K, the names and the types of "
                    f"tensors[0], which has {first.k} and {first.codes.dtype}"
                )
        except Error as error:
            error.args = (f"tensors[{index}]: {error}" if len(layer) > 1 else str(error),)
            raise
    return projections


def _drop_symmetric_zero_points(projections: list[Projection]) -> None:
    """GPTQ stores them even if each is 8. Without them a GEMM reads less, and may take E4M3 activations."""
    word = _SYMMETRIC_WORDS.get(projections[0].encoding.layout)
    stored = [each.zero_points for each in projections]
    if word and all(words is not None and words.dtype == torch.int32 and (words == word).all() for words in stored):
        for each in projections:
            each.zero_points = None


def _group_size(first: Projection, stated: int) -> int:
    """The library would also take a last group that is cut short, which leaves the size in doubt."""
    if first.groups <= 1:
        return max(first.k, 1)
    size, rest = divmod(first.k, first.groups)
    if not stated and (rest or size.bit_count() != 1) and first.encoding.codes != DG.E2M1X2:
        raise InvalidError(
            f"block is left out: must be given, as {first.groups} scales for K = {first.k} fit several group sizes"
        )
    return stated or size


def _shared_order(projections: list[Projection], group_size: int) -> Tensor | None:
    """Each column's group, or None if they are in order, as in most checkpoints that store them."""
    first = projections[0]
    name, orders = first.encoding.names.get("group_index"), [each.group_index for each in projections]
    if all(order is None for order in orders):
        return None
    shapes = list(dict.fromkeys([(first.k,), (*first.codes.shape[:-2], first.k)]))
    for order in orders:
        if order is not None and (order.dtype not in (torch.int32, torch.int64) or order.shape not in shapes):
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise InvalidError(f"{name} is {order.dtype} {list(order.shape)}: must be torch.int32 {wanted}")
    device = first.codes.device
    in_order = torch.arange(first.k, device=device) // group_size
    order, *others = (in_order if order is None else order.to(device) for order in orders)
    if any((other != order).any() for other in others):
        raise UnsupportedError(f"{name} differs between the projections: to be fused, they must share one order")
    if (order == in_order).all():
        return None
    if (order.sort().values != in_order).any():
        raise InvalidError(f"{name} must give {group_size} columns to each of the groups 0 to {first.groups - 1}")
    return order.int()


def _in_checkpoint_names(text: str, projections: list[Projection]) -> str:
    names = projections[0].encoding.names

    def rename(found: re.Match[str]) -> str:
        role = found[2] or found[0]
        name = names.get(role, role)
        return f"tensors[{found[1]}].{name}" if found[1] and len(projections) > 1 else name

    return _MEMBER.sub(rename, text.removeprefix("dg_packed_format: ").removeprefix("dg_pack_weights: "))


def pack_weights(
    tensors: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    format: CheckpointFormat,
    *,
    block: int | Sequence[int] | None = None,
    activations: torch.dtype | None = None,
    n_shard: Share | list[Share] = None,
    k_shard: Share = None,
    options: Options = DEFAULT,
) -> PackedWeights:
    """Packs a layer for `gemm` and `grouped_gemm`. No weight changes, and the result needs none of the tensors.

    `tensors` maps the checkpoint's names, such as "qweight", to tensors on the GPU. A list of those fuses projections,
    whose rows follow one another. For experts, each tensor has one more, leading dimension.

    `block` is the config's group_size or weight_block_size. It may be left out if K is whole groups of a power of two.
    `activations` of torch.float8_e4m3fn packs 4-bit weights for such an A. Otherwise they serve BF16 and FP16.
    `n_shard` and `k_shard` keep a `Shard` or a range. `n_shard` cuts each projection, and may list a share for each.

    It may wait for the GPU, to read zero points and the activation order.
    """
    choose("format", format, FORMATS)
    if activations not in _ACTIVATIONS:
        raise InvalidError(f"activations = {activations!r}: must be {' or '.join(map(str, _ACTIVATIONS))}")
    projections = _read_projections(tensors if isinstance(tensors, Sequence) else [tensors], format)
    first, sizes = projections[0], _block_sizes(block)
    shares = shares_of(n_shard, len(projections))
    rows = [span_of("n_shard", share, each.n) for share, each in zip(shares, projections, strict=True)]
    columns = span_of("k_shard", k_shard, first.k)

    def describe(order: Tensor | None, activations: torch.dtype | None, columns: tuple[int, int]) -> tuple[object, ...]:
        """As python/extension/weights.c reads it."""
        parts = tuple(
            (each.codes, each.encoding.codes, each.scales, each.zero_points, each.tensor_scale, *span)
            for each, span in zip(projections, rows, strict=True)
        )
        return parts, first.encoding.layout, first.encoding.flags, order, columns, sizes, _ACTIVATIONS[activations]

    try:
        # Checks every tensor, before any is read or dropped.
        _native.packed_format(describe(None, None, (0, 0)))
        _drop_symmetric_zero_points(projections)
        layer = describe(_shared_order(projections, _group_size(first, sizes[1])), activations, columns)
        members, size = _native.packed_format(layer)
        data = first.codes.new_empty((*first.codes.shape[:-2], size), dtype=torch.uint8)
        _native.pack_weights(options.code, layer, data)
    except Error as error:
        error.args = (_in_checkpoint_names(str(error), projections),)
        raise
    return PackedWeights(data, WeightsFormat(*members))
