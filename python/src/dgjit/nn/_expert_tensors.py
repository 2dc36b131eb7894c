"""From the names under which checkpoints store experts to one rank's packed weights."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._checkpoints import read_projection
from .._errors import InvalidError
from .._moe_layer import Experts
from .._packing import Shard, Share, span_of
from ._linear import Tensors, adds_bias, fused_bias, without_bias
from ._schemes import Scheme

_ROLES = {
    **dict.fromkeys(("gate_up_proj", "w13"), "gate_up"),
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2"), "down"),
}
# "3.up_proj.weight_scale" is one expert's, and "down_proj", "down_proj_blocks" or "down_proj_scale_inv" all experts'.
_NAME = re.compile(rf"(?:(?P<expert>\d+)\.)?(?P<projection>{'|'.join(_ROLES)})(?:[._](?P<tensor>\w+))?")
_SUFFIXES = {None: "weight", "scale_inv": "weight_scale_inv"}


def _stack(tensors: Tensors, names: list[str], device: torch.device | str) -> Tensor:
    """Reads one at a time, so that only the result is ever on the device."""
    first = tensors[names[0]]
    stacked = first.new_empty((len(names), *first.shape), device=device)
    for place, name in enumerate(names):
        tensor = tensors[name] if place else first
        if (tensor.dtype, tensor.shape) != (first.dtype, first.shape):
            raise InvalidError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}: "
                f"must be as {names[0]}, {first.dtype} {list(first.shape)}"
            )
        stacked[place].copy_(tensor)
    return stacked


def _held(experts: Shard | Sequence[int] | None, count: int) -> list[int]:
    if experts is None or isinstance(experts, Shard):
        start, length = span_of("experts", experts, count)
        return list(range(start, start + length))
    if not experts or not all(0 <= expert < count for expert in experts):
        raise InvalidError(f"experts = {experts}: must be at least one id, each from 0 to {count - 1}")
    return list(experts)


def _by_role(
    tensors: Tensors, experts: Shard | Sequence[int] | None, device: torch.device | str
) -> dict[str, dict[str, Tensor]]:
    """Each projection's tensors, with a leading dimension for the experts that are held."""
    found: dict[tuple[str, str], dict[int | None, str]] = defaultdict(dict)
    for name in tensors:
        if not (parts := _NAME.fullmatch(name)):
            raise InvalidError(
                f"{name} names no tensor of an expert: must be like 0.up_proj.weight or down_proj_blocks"
            )
        key = _ROLES[parts["projection"]], _SUFFIXES.get(parts["tensor"], parts["tensor"])
        found[key][int(parts["expert"]) if parts["expert"] else None] = name
    count = 1 + max((expert for names in found.values() for expert in names if expert is not None), default=-1)
    roles: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for (role, tensor), names in found.items():
        if None in names:
            whole = tensors[names[None]]
            if experts is not None and whole.ndim:
                whole = torch.stack([whole[expert] for expert in _held(experts, len(whole))])
            roles[role][tensor] = whole.to(device)
        elif len(names) != count:
            missing = next(expert for expert in range(count) if expert not in names)
            raise InvalidError(f"expert {missing} has nothing like {next(iter(names.values()))}: all {count} must")
        else:
            roles[role][tensor] = _stack(tensors, [names[expert] for expert in _held(experts, count)], device)
    return roles


def pack_projections(
    first: Sequence[Tensors],
    down: Tensors,
    scheme: Scheme,
    n_shard: Share | list[Share] = None,
    k_shard: Share = None,
) -> Experts:
    """`first` has the projections of the first linear layer."""
    return Experts(
        scheme.pack([without_bias(each) for each in first], n_shard=n_shard),
        scheme.pack(without_bias(down), k_shard=k_shard),
        fused_bias(first, scheme.format, n_shard),
        fused_bias([down], scheme.format, None) if adds_bias(k_shard) else None,
        scheme.precision,
    )


def pack_experts(
    tensors: Mapping[str, Tensor],
    scheme: Scheme,
    *,
    interleaved: bool = False,
    shard: Share = None,
    experts: Shard | Sequence[int] | None = None,
    device: torch.device | str = "cuda",
) -> Experts:
    """Packs routed or shared experts from the tensors under their module's name, which may be anywhere.

    Names are like "3.gate_proj.weight" or "3.w1.weight", or for all experts "gate_up_proj" or "down_proj_blocks".
    Shared experts have no number. `interleaved` says that the rows of a fused gate_up_proj alternate.

    `shard` keeps a share of each expert's width, for tensor parallelism. `experts` keeps a share of them, or those
    listed, for expert parallelism. A `tensors` that reads on demand is asked for no other expert's.
    """
    roles = _by_role(tensors, experts, device)
    layouts = [["gate_up"], ["gate", "up"], ["up"], ["gate"]]
    first = next((layout for layout in layouts if {*layout, "down"} == roles.keys()), None)
    if first is None:
        raise InvalidError(
            f"the tensors have the projections {sorted(roles)}: must have down, and gate_up, gate and up, or up alone"
        )
    projections, n_shard = [roles[role] for role in first], [shard] * len(first)
    if first == ["gate_up"]:
        width = read_projection(without_bias(roles["gate_up"]), scheme.format).n // 2
        start, length = span_of("shard", shard, width)
        if interleaved:
            n_shard = [range(2 * start, 2 * (start + length))]
        elif shard is not None:
            projections *= 2
            n_shard = [range(half + start, half + start + length) for half in (0, width)]
    return pack_projections(projections, roles["down"], scheme, n_shard, shard)
