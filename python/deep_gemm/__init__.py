"""DeepGEMM's Python interface, served by dgjit. docs/deep-gemm.md lists every difference.

Engines probe this module with `hasattr`, so it has only names that work.
"""

from . import utils as utils
from ._dense import *
from ._einsum import *
from ._grouped import *
from ._indexer import *
from ._mega_moe import *
from ._mega_moe_sm90 import *
from ._settings import *
from .utils.layout import *
from .utils.math import *

# The version of DeepGEMM whose signatures these are.
__version__ = "2.6.1+dgjit"
