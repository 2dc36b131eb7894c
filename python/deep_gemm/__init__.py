"""DeepGEMM's Python interface, served by dgjit. docs/deep-gemm.md lists every difference.

Engines probe this module with `hasattr`, so it has only names that work, or whose refusal an engine must see.
"""

import typing as _typing

from . import _mega_moe
from . import utils as utils
from ._dense import *
from ._einsum import *
from ._grouped import *
from ._indexer import *
from ._mega_moe import *
from ._settings import *
from .utils.layout import *
from .utils.math import *

# The version of DeepGEMM whose signatures these are.
__version__ = "2.6.1+dgjit"

# Hidden from type checkers, which would take it to mean that every name exists.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if refusal := _mega_moe.refusal(name):
            return refusal
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
