"""Parameters that an engine's own weight loaders fill with one rank's share of a layer, until that is packed.

Those loaders cut a tensor along N and K in proportion, and fail where a cut falls inside a scale's block. So a scale
is first repeated for each row, and along K until the cut falls between two. Packing drops the repeated rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._errors import InvalidError, UnsupportedError
from ..nn import Scheme
from ..nn._schemes import MX, TENSOR, WHOLE

Loader = Callable[..., Any]

_E4M3, _BYTE, _WORD, _HALF = torch.float8_e4m3fn, torch.uint8, torch.int32, torch.bfloat16
_HALVES = (torch.bfloat16, torch.float16)
_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
_IN_WORD = 8
# Bytes that no checkpoint starts a tensor with. Any 4-bit code is valid, so weights take a long, arbitrary run.
_NAN, _NO_CODES = (0xFF,) * 4, (0xFF, 0xFF, 0x0F, 0xE1, 0x2D, 0xF0, 0x1E, 0xD2)
# Some models' code in the engines renames the tensors of MX experts, and of linears with E4M3 in blocks, so.
_ALIASES = {"weight_scale": "weight_scale_inv", "weight_scale_inv": "weight_scale", "weight_packed": "weight"}


class Stored(NamedTuple):
    """One of a checkpoint's tensors."""

    dtype: torch.dtype
    columns: int = 1
    """How much of K an element covers, or -1 for all."""
    rows: int = 1
    """How much of N shares an element, or -1 for all."""
    packed_rows: int = 1
    """The rows whose values lie side by side in an element."""
    is_scale: bool = False
    is_transposed: bool = False


def _scales(dtype: torch.dtype, block: tuple[int, int], **more: Any) -> Stored:
    return Stored(dtype, block[1], block[0], is_scale=True, **more)


def _stored_tensors(scheme: Scheme, dtype: torch.dtype) -> dict[str, Stored]:
    format, block = scheme.format, scheme.block
    codes = "weight_packed" if format == "compressed-tensors" else "weight"
    if scheme.weights == "16_bit":
        return {"weight": Stored(dtype)}
    if scheme.weights == "e4m3":
        name = "weight_scale_inv" if format == "fp8" and block != TENSOR else "weight_scale"
        return {"weight": Stored(_E4M3), name: _scales(_BYTE if block == MX else torch.float32, block)}
    if scheme.weights == "mxfp4":
        return {codes: Stored(_BYTE, 2), "weight_scale": _scales(_BYTE, block)}
    if scheme.weights == "nvfp4":
        name = "weight_scale_2" if format == "modelopt" else "weight_global_scale"
        return {codes: Stored(_BYTE, 2), "weight_scale": _scales(_E4M3, block), name: _scales(torch.float32, TENSOR)}
    if format == "w4afp8":
        return {"weight": Stored(torch.int8, 2), "weight_scale_inv": _scales(_HALF, block)}
    zero_points = _scales(_WORD, block, packed_rows=_IN_WORD)
    if format == "compressed-tensors":
        stored = {codes: Stored(_WORD, _IN_WORD), "weight_scale": _scales(_HALF, block)}
        return stored | ({"weight_zero_point": zero_points} if scheme.zero_points else {})
    words = Stored(_WORD, packed_rows=_IN_WORD) if format == "awq" else Stored(_WORD, _IN_WORD)
    stored = {"qweight": words, "qzeros": zero_points, "scales": _scales(_HALF, block)}
    return {name: each._replace(is_transposed=True) for name, each in stored.items()}


def _order_name(scheme: Scheme) -> str | None:
    return {"gptq": "g_idx", "gptq_v2": "g_idx", "compressed-tensors": "weight_g_idx"}.get(scheme.format)


def _unused_names(scheme: Scheme) -> list[str]:
    """Tensors that the checkpoint may have, and the engine then wants a parameter for."""
    is_compressed = scheme.format == "compressed-tensors"
    names = ["input_global_scale" if is_compressed else "input_scale"] if scheme.weights == "nvfp4" else []
    names += ["input_scale"] if scheme.inputs == "static" or scheme.format == "w4afp8" else []
    names += ["weight_shape"] if is_compressed and scheme.weights == "int4" else []
    return names + (["g_idx"] if _order_name(scheme) == "g_idx" else [])


def after_cuts(scheme: Scheme, rows: Sequence[int], columns: Sequence[int]) -> Scheme:
    """The scheme whose blocks fit between cuts at multiples of each of `rows` along N and of `columns` along K."""
    height, width = scheme.block
    if height > 1:
        height = width = math.gcd(height, *rows, *columns)
    elif width != WHOLE:
        width = math.gcd(width, *columns)
    in_word = _IN_WORD if scheme.weights == "int4" else 1
    is_fixed = scheme.weights in ("mxfp4", "nvfp4") or scheme.block == MX
    if (height, width) != scheme.block and (is_fixed or width % 32):
        raise UnsupportedError(f"blocks of {scheme.block[1]} cannot be cut into shares of {sorted({*rows, *columns})}")
    if any(size % in_word for size in (*rows, *columns)):
        raise UnsupportedError(f"words of 8 codes cannot be cut into shares of {sorted({*rows, *columns})}")
    cut = replace(scheme, block=(height, width))
    return cut.with_16_bit_inputs() if scheme.weights == "int4" and width != WHOLE and width % 128 else cut


def _ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


class Matrix(NamedTuple):
    """A layer's weights on one rank."""

    parts: Sequence[int]
    """The rows of each fused projection."""
    k: int
    full_n: int
    """The most rows that a tensor of the checkpoint has."""
    full_k: int
    experts: tuple[int, ...] = ()

    def spans(self) -> list[tuple[int, int]]:
        """Where the rows of each projection that has any start and end."""
        return [(end - size, end) for size, end in zip(self.parts, accumulate(self.parts), strict=True) if size]


class Staging:
    """The parameters of one matrix, or of one for each expert, which are named `prefix` and the checkpoint's name.

    `cut` is `scheme` after this rank's cuts. `make_parameter` takes the data, its `Stored` and its loader.
    With `is_dummy` there is no checkpoint, and the engine fills whichever parameters it likes.
    """

    def __init__(
        self,
        layer: Module,
        prefix: str,
        matrix: Matrix,
        scheme: Scheme,
        cut: Scheme,
        dtype: torch.dtype,
        engine_loader: Loader,
        make_parameter: Callable[[Tensor, Stored | None, Loader], Parameter],
        is_dummy: bool,
    ) -> None:
        self.layer, self.prefix, self.matrix, self.scheme = layer, prefix, matrix, cut
        self.engine_loader, self.make_parameter = engine_loader, make_parameter
        self.given, self.held = _stored_tensors(scheme, dtype), _stored_tensors(cut, dtype)
        if scheme.inputs == "static" and not matrix.experts:
            self.given["input_scale"] = self.held["input_scale"] = _scales(torch.float32, TENSOR)
        # With an activation order, a share of K has columns of every group. So packing cuts it, not the engine.
        self.k = matrix.full_k if scheme.reordered else matrix.k
        self.order: Tensor | None = None
        self.is_dummy, self.is_released = is_dummy, False
        self.parameters = {name: self._add(name, self._new_data(each), each) for name, each in self.held.items()}
        # Marks show what has not arrived. Counting loads would not, as models' code may also write in place.
        for name in () if is_dummy else self.held:
            for corner, mark in self._corners(name):
                corner.copy_(mark)
        others = [*_unused_names(scheme), *filter(None, [_order_name(scheme) if scheme.reordered else None])]
        for name in dict.fromkeys(others):
            if name not in self.held:
                self._add(name, torch.empty(0), None)
        are_mx_experts = matrix.experts and scheme.weights in ("e4m3", "mxfp4") and scheme.block == MX
        if are_mx_experts or (not matrix.experts and scheme.weights == "e4m3" and scheme.block[1] != WHOLE):
            for name in filter(_ALIASES.__contains__, self.held):
                self._add(name, torch.empty(0, dtype=_BYTE), None, alias=_ALIASES[name])

    def _new_data(self, stored: Stored) -> Tensor:
        rows = _ceil_div(sum(self.matrix.parts), stored.packed_rows)
        columns = 1 if stored.columns == WHOLE else _ceil_div(self.k, stored.columns)
        shape = (*self.matrix.experts, *((columns, rows) if stored.is_transposed else (rows, columns)))
        if stored.is_scale and stored.dtype in (torch.float32, _HALF):
            # NaN in each of these types, so that a scale that was never loaded shows.
            return torch.full(shape, -1, dtype=torch.int16 if stored.dtype == _HALF else _WORD).view(stored.dtype)
        return torch.zeros(shape, dtype=stored.dtype)

    def _corners(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The first bytes of each projection, for every expert, and their mark. Later ones may be padding."""
        data, stored = self.parameters[name].data, self.held[name]
        mark = _NAN[: data.itemsize] if stored.is_scale and stored.dtype != _WORD else _NO_CODES
        for start, _ in self.matrix.spans():
            first = start // stored.packed_rows
            row = data[..., 0, first:] if stored.is_transposed else data[..., first, :]
            corner = row.view(_BYTE)[..., : len(mark)]
            yield corner, corner.new_tensor(mark[: corner.shape[-1]])

    def _are_unloaded(self, name: str) -> Tensor:
        return torch.stack([(corner == mark).all(-1) for corner, mark in self._corners(name)])

    def is_empty(self) -> bool:
        """Whether none of the matrix has arrived."""
        return all(self._are_unloaded(name).all() for name in self.held)

    def _add(self, name: str, data: Tensor, stored: Stored | None, alias: str | None = None) -> Parameter:
        def load(param: Parameter, loaded_weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
            return self._load(name, loaded_weight, arguments, keywords)

        # vLLM's Llama-4 looks for this.
        load.supports_moe_loading = bool(self.matrix.experts)  # type: ignore[attr-defined]
        parameter = self.make_parameter(data, stored, load)
        self.layer.register_parameter(self.prefix + (alias or name), parameter)
        return parameter

    def _load(self, name: str, tensor: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self.is_released:
            raise UnsupportedError(f"{self.prefix}{name} is already packed: under dgjit, weights cannot be updated")
        if self.scheme.reordered and name == _order_name(self.scheme):
            if self.order is not None and not torch.equal(self.order, tensor.cpu()):
                raise UnsupportedError(
                    f"{name} differs between the projections: to be fused, they must share one order"
                )
            self.order = tensor.to("cpu", copy=True)
        if name not in self.held:
            return True
        parameter, given = self.parameters[name], self.given[name]
        tensor = self._retyped(name, tensor)
        # This rank's share is all padding.
        if tensor.numel() == 0:
            parameter.data.zero_()
        # Three dimensions are all experts at once, which the model's code has already cut.
        if given.is_scale and tensor.ndim != 3:
            tensor = self._repeated(name, tensor)
        if self.k != self.matrix.k:
            parameter.data.copy_(tensor)
            return True
        if self.matrix.experts:
            # The experts' loaders choose how to cut by this name, and every tensor here is cut as weights are.
            if arguments:
                arguments = ("weight", *arguments[1:])
            else:
                keywords = keywords | {"weight_name": "weight"}
        return self.engine_loader(parameter, tensor, *arguments, **keywords)

    def _retyped(self, name: str, tensor: Tensor) -> Tensor:
        """A loader's copy would convert any type, and so round scales or take 16-bit weights for codes."""
        parameter, stored = self.parameters[name], self.held[name]
        if stored.dtype in (_BYTE, torch.int8) and tensor.dtype in _BYTES:
            return tensor.view(stored.dtype)
        if stored.is_scale and stored.dtype == _HALF and tensor.dtype in _HALVES:
            parameter.data = parameter.data.view(tensor.dtype)
            return tensor
        if stored.dtype == torch.float32 and tensor.dtype in (_BYTE, torch.float8_e8m0fnu):
            return tensor.view(torch.float8_e8m0fnu).float()
        takes_reals = stored.dtype == torch.float32 or self.scheme.weights == "16_bit"
        if tensor.dtype != stored.dtype and not (takes_reals and tensor.dtype in (torch.float32, *_HALVES)):
            raise InvalidError(
                f"{self.prefix}{name} is {tensor.dtype} in the checkpoint: must be {stored.dtype}, as the config gives "
                f"this layer {self.scheme.weights} weights"
            )
        return tensor

    def _repeated(self, name: str, scales: Tensor) -> Tensor:
        given, held, matrix = self.given[name], self.held[name], self.matrix
        # ModelOpt stores blocks' scales as [N / 128, 1, K / 128, 1].
        scales = scales.T if given.is_transposed else scales.reshape(len(scales) if scales.ndim else 1, -1)
        expected = 1 if given.columns == WHOLE else _ceil_div(matrix.full_k, given.columns)
        if scales.shape[1] != expected or (given.rows == WHOLE and len(scales) != 1):
            raise InvalidError(
                f"{self.prefix}{name} has {list(scales.shape)} scales: the config means {expected} for each "
                + ("tensor" if given.rows == WHOLE else f"{given.rows} rows")
            )
        if given.columns == WHOLE:
            scales = scales.expand(-1, matrix.full_k // self.k)
        elif given.columns != held.columns:
            scales = scales.repeat_interleave(given.columns // held.columns, 1)
            scales = scales[:, : _ceil_div(matrix.full_k, held.columns)]
        if given.rows == WHOLE:
            scales = scales.expand(matrix.full_n, -1)
        elif given.rows > 1:
            scales = scales.repeat_interleave(given.rows, 0)[: matrix.full_n]
        return scales.T if given.is_transposed else scales

    def _check_loaded(self, where: str) -> None:
        for name, parameter in self.parameters.items():
            has_gaps = self.held[name].is_scale and parameter.is_floating_point() and parameter.itemsize > 1
            if self._are_unloaded(name).any() or (has_gaps and parameter.data.isnan().any()):
                raise InvalidError(
                    f"{where}.{self.prefix}{name} is missing from the checkpoint, in part or whole, or NaN"
                )
        if self.scheme.reordered and self.order is None and not self.is_dummy:
            raise InvalidError(f"{where}.{_order_name(self.scheme)} is missing: the config has an activation order")

    def release(self, where: str) -> list[dict[str, Tensor]]:
        """Returns each projection's tensors, as `dgjit.pack_weights` takes them, and empties the parameters."""
        self._check_loaded(where)
        projections = []
        for start, end in self.matrix.spans():
            tensors = {name: self._rows(name, start, end) for name in self.held}
            if "weight_shape" in _unused_names(self.scheme):
                tensors["weight_shape"] = torch.tensor([end - start, self.k], device="cpu")
            if self.order is not None and (name := _order_name(self.scheme)):
                tensors[name] = self.order
            projections.append(tensors)
        self.discard()
        return projections

    def discard(self) -> None:
        """Frees the parameters' memory. Models' code still looks at their types and devices."""
        for parameter in self.parameters.values():
            parameter.data = parameter.data.new_empty((0,) * parameter.ndim)
        self.is_released = True

    def _rows(self, name: str, start: int, end: int) -> Tensor:
        data, stored = self.parameters[name].data, self.held[name]
        if stored.rows == WHOLE:
            return data[..., min(start, data.shape[-2] - 1), 0].contiguous()
        rows = slice(start // stored.packed_rows, _ceil_div(end, stored.packed_rows), stored.rows)
        return (data[..., rows] if stored.is_transposed else data[..., rows, :]).contiguous()
