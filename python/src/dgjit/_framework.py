"""Joins the extension to PyTorch, both ways."""

import ctypes
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _native
from ._errors import UnavailableError

_DLPACK_DEVICES = {"cpu": 1, "cuda": _native.DLPACK_CUDA}
# DLPack's code and the bits of an element.
_DLPACK_TYPES = {getattr(torch, name): element for name, element in _native.DLPACK_TYPES.items()}

_Description = tuple[int, int, int, tuple[int, int], tuple[int, ...], tuple[int, ...]]


class Framework(NamedTuple):
    """What python/extension/framework.c needs, in the order that it reads it."""

    tensor_type: type
    device_type: int
    exchange: object
    """DLPack's table of C functions. Without it, `describe` and `current_stream` are called."""
    describe: Callable[[Tensor], _Description]
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    bind_thread: Callable[[], None]
    allocate: Callable[[int, int], int]
    release: Callable[[int], None]
    raise_versions: Callable[[Iterable[Tensor]], None]
    dtype_type: type
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] | None
    """Without it, outputs come from `Tensor.new_empty`."""
    c_allocator: tuple[int, int]
    """The addresses of C functions that do what `allocate` and `release` do, or zeros."""


def _describe(tensor: Tensor) -> _Description:
    device = tensor.device
    element = _DLPACK_TYPES.get(tensor.dtype, (0, 0))
    kind = _DLPACK_DEVICES.get(device.type, 0)
    return tensor.data_ptr(), kind, device.index or 0, element, tensor.shape, tensor.stride()


def _bind_thread() -> None:
    if not torch.cuda.is_available():
        raise UnavailableError("PyTorch finds no CUDA GPU")
    torch.cuda.set_device(torch.cuda.current_device())


def _c_allocator() -> tuple[int, int]:
    """From PyTorch's stable C interface, where it has them."""
    try:
        library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
        allocate, release = (library[f"aoti_torch_cuda_caching_allocator_raw_{verb}"] for verb in ("alloc", "delete"))
    except (OSError, AttributeError):
        return 0, 0
    return ctypes.cast(allocate, ctypes.c_void_p).value or 0, ctypes.cast(release, ctypes.c_void_p).value or 0


# What torch.autograd.graph.increment_version calls. It passes over inference tensors, which have no version.
raise_versions = torch._C._increment_version

# The public wrappers of these four cost more than a launch. A PyTorch without CUDA has none, and never reaches them.
_bindings = vars(torch._C)
PYTORCH = Framework(
    tensor_type=Tensor,
    device_type=_native.DLPACK_CUDA,
    exchange=getattr(Tensor, "__dlpack_c_exchange_api__", None),
    describe=_describe,
    current_device=_bindings.get("_cuda_getDevice", _bind_thread),
    current_stream=_bindings.get("_cuda_getCurrentRawStream", _bind_thread),
    bind_thread=_bind_thread,
    allocate=_bindings.get("_cuda_cudaCachingAllocator_raw_alloc", _bind_thread),
    release=_bindings.get("_cuda_cudaCachingAllocator_raw_delete", _bind_thread),
    raise_versions=raise_versions,
    dtype_type=torch.dtype,
    # What Inductor's code allocates with. It passes by the argument parser and the dispatcher.
    empty_strided=vars(torch._C._dynamo.guards).get("_empty_strided_cuda"),
    c_allocator=_c_allocator(),
)
_native.attach(PYTORCH)

_library = torch.library.Library("dgjit", "DEF")  # type: ignore[no-untyped-call]


def define_operator(name: str, schema: str, function: Callable[..., None]) -> None:
    """Makes `torch.ops.dgjit.NAME`. It only writes to its arguments, so tracing has nothing to work out."""
    _library.define(name + schema, tags=(torch.Tag.needs_exact_strides,))  # type: ignore[no-untyped-call]
    _library.impl(name, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _library.impl(name, lambda *_: None, "Meta")  # type: ignore[no-untyped-call]


for _name, _schema in _native.SCHEMAS.items():
    define_operator(_name, _schema, getattr(_native, _name))


def backend() -> ModuleType:
    """The extension or, for torch.compile to trace, the same functions as PyTorch operators."""
    return torch.ops.dgjit if is_compiling() else _native
