"""The helpers of `layout` and `math`."""

from . import layout as layout
from . import math as math
from .layout import *
from .math import *
