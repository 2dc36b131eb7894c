"""Packed weights, as the GEMMs take them and as they are stored."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from ._constants import DG
from ._errors import InvalidError, UnsupportedError


class WeightsFormat(NamedTuple):
    """C's dg_weights_format: what packed bytes mean."""

    version: int
    flags: int
    n: int
    k: int
    codes: int
    scales: int
    block_rows: int
    block_k: int
    k_lead: int
    packed_k: int


def _stored_format(state: Mapping[str, Tensor], prefix: str) -> WeightsFormat:
    for name in ("data", "format"):
        if prefix + name not in state:
            raise InvalidError(f"{prefix}{name} is missing: packed weights are stored as data and format")
    stored, count = state[prefix + "format"], len(WeightsFormat._fields)
    members = stored.tolist() if stored.dtype == torch.int32 and stored.ndim == 1 else []
    if members and members[0] > DG.WEIGHTS_VERSION:
        raise UnsupportedError(
            f"{prefix}format is of version {members[0]}: this dgjit reads packed weights of version "
            f"{DG.WEIGHTS_VERSION}"
        )
    if len(members) != count:
        raise InvalidError(f"{prefix}format is {stored.dtype} {list(stored.shape)}: must be torch.int32 [{count}]")
    return WeightsFormat(*members)


@final
class PackedWeights(torch.nn.Module):
    """A GEMM's B, from `pack_weights`: uint8 `data`, [bytes] or for experts [G, bytes], and its `format`.

    It is a module, so the model that holds it moves, saves and loads it, and torch.compile knows that its address is
    fixed. Indexing picks experts as in a tensor, and an integer gives one matrix.
    """

    data: Tensor

    def __init__(self, data: Tensor, format: WeightsFormat) -> None:
        super().__init__()
        if data.dtype != torch.uint8 or data.ndim not in (1, 2):
            raise InvalidError(f"data is {data.dtype} {list(data.shape)}: must be torch.uint8 [bytes] or [G, bytes]")
        self.register_buffer("data", data)
        self._format = format
        # For the extension. Unlike integers, torch.compile never makes a string symbolic.
        self._word = "".join(f"{member} " for member in format)

    @property
    def format(self) -> WeightsFormat:
        return self._format

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K] or [G, N, K]."""
        return (*self.data.shape[:-1], self._format.n, self._format.k)

    def __getitem__(self, experts: int | slice | list[int] | Tensor) -> "PackedWeights":
        if self.data.ndim != 2 or isinstance(experts, tuple):
            raise InvalidError(f"packed weights {list(self.shape)} are indexed only by expert, as [G, N, K]")
        return PackedWeights(self.data[experts], self._format)

    @staticmethod
    def stack(experts: Sequence["PackedWeights"]) -> "PackedWeights":
        """Copies matrices of one format into [G, N, K]."""
        formats = list(dict.fromkeys(expert.format for expert in experts))
        if len(formats) != 1:
            raise InvalidError(f"experts have the formats {formats}: must have one")
        return PackedWeights(torch.stack([expert.data for expert in experts]), formats[0])

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> "PackedWeights":
        """Takes what `state_dict` gave, and shares its memory."""
        format = _stored_format(state, prefix)
        return PackedWeights(state[prefix + "data"], format)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, format={self._format}"

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = torch.tensor(self._format, dtype=torch.int32, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if prefix + "data" in state_dict:
            # Another format may have as many bytes.
            if (stored := _stored_format(state_dict, prefix)) != self._format:
                raise InvalidError(f"{prefix}format = {stored}: must be {self._format}, as the weights it replaces")
            del state_dict[prefix + "format"]
        super()._load_from_state_dict(state_dict, prefix, *rest)
