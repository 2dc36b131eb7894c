from collections.abc import Callable

from torch import Tensor

from ._framework import Framework

VERSION: str
SCHEMAS: dict[str, str]
MOE_TOKEN_ALIGNMENT: int

class KernelHandle: ...
class GroupHandle: ...

def attach(framework: Framework, /) -> None: ...
def kv_page_bytes(format: int, page_size: int, /) -> int: ...
def kernel_get(
    source: str, entry: str, constants: tuple[tuple[str, float], ...], device: str | None, /
) -> KernelHandle: ...
def tensor_map_encode(tensor: Tensor, box: tuple[int, ...], swizzle: int, promotion: int, /) -> bytes: ...
def kernel_launch(
    options: int,
    kernel: KernelHandle,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    cluster: tuple[int, ...],
    shared_bytes: int,
    params: tuple[bytes | Tensor, ...],
    /,
) -> None: ...
def moe_layout(
    shape: tuple[int, ...], /
) -> tuple[int, dict[str, tuple[int, int, tuple[int, int], tuple[int, int]]]]: ...
def moe_group_create(
    shape: tuple[int, ...], rank: int, all_gather: Callable[[bytes], bytes], /
) -> tuple[GroupHandle, int, int]: ...
def moe_group_destroy(group: GroupHandle, all_gather: Callable[[bytes], bytes], /) -> None: ...
def moe_inspect(buffer: Tensor, resets: bool, /) -> None: ...

# The operators of python/extension/functions.c.
def __getattr__(name: str) -> Callable[..., None]: ...
