"""SGLang's entry point, which every SGLang process runs. docs/sglang.md is the manual.

Its hooks act only on a model whose quantization is "dgjit".
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.arg_groups.choices import add_quantization_method_choices
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ._common import NAME, check_version

CACHE_VARIABLE = "DG_JIT_CACHE_DIR"
# SGLang overwrites that variable on import, so the user's value is passed on to its workers in this one.
USERS_CACHE_VARIABLE = "_DGJIT_USERS_CACHE_DIR"
_hooked: set[str] = set()


def hook(target: str, around: Callable[..., Any]) -> None:
    """Takes effect at the next `HookRegistry.apply_hooks`, which imports the target."""
    if target not in _hooked:
        _hooked.add(target)
        HookRegistry.register(target, around, HookType.AROUND)


def _users_cache() -> str:
    if "sglang.srt.layers.deep_gemm_wrapper.compile_utils" not in sys.modules:
        return os.getenv(CACHE_VARIABLE, "")
    at_start = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return next((value for name, _, value in at_start if name == CACHE_VARIABLE), "")


def _verify_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
    """SGLang goes on with the method that it would take without the flag, since its models test for that name."""
    if model_config.quantization != NAME:
        return verify(model_config)
    check_version("sglang", sglang.__version__)
    model_config.quantization, model_config.runs_on_dgjit = None, True
    try:
        verify(model_config)
    except ValueError:
        # It has no method for this checkpoint.
        model_config.quantization = None
    hook("sglang.srt.model_loader.loader._get_quantization_config", _get_quantization_config)
    HookRegistry.apply_hooks()
    return None


def _get_quantization_config(get: Callable[[Any, Any], Any], model_config: Any, load_config: Any) -> Any:
    if not getattr(model_config, "runs_on_dgjit", False):
        return get(model_config, load_config)
    from ._sglang_layers import config_for

    return config_for(model_config, load_config, lambda: get(model_config, load_config))


def register() -> None:
    """Makes `--quantization dgjit` known."""
    add_quantization_method_choices([NAME])
    os.environ.setdefault(USERS_CACHE_VARIABLE, _users_cache())
    hook("sglang.srt.configs.model_config.ModelConfig._verify_quantization", _verify_quantization)
