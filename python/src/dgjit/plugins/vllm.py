"""vLLM's entry point, which every vLLM process runs. docs/vllm.md is the manual."""

import logging
from importlib.metadata import version

from .._errors import UnsupportedError
from ._common import check_version


def register() -> None:
    """Makes `--quantization dgjit` known, and changes nothing else."""
    try:
        from . import _vllm_config  # noqa: F401
    except ImportError as error:
        # vLLM would not start, even for those who do not ask for dgjit.
        try:
            check_version("vllm", version("vllm"))
        except UnsupportedError as mismatch:
            logging.getLogger("vllm.dgjit").warning("--quantization dgjit is not available: %s (%s)", mismatch, error)
        else:
            raise
