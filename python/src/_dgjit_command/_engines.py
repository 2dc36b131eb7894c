"""What each engine does with dgjit's plugin, `deep_gemm` and DG_JIT_CACHE_DIR, in this process's environment."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple

VLLM_OLDEST_NVCC = (12, 9)
NVCC_WAIT_SECONDS = 5
UNTESTED_SWITCH = "DG_ALLOW_UNTESTED_ENGINE"


class Cache(NamedTuple):
    variable: str  # The one with which the user chooses.
    folders: str  # What the engine leaves in DG_JIT_CACHE_DIR.


class Plugin(NamedTuple):
    usage: str
    group: str = ""  # Of its entry point.
    filter: str = ""  # The variable that lists the only plugins to load.
    remark: str = ""


class Engine(NamedTuple):
    name: str
    module: str
    version: str  # The one whose sources these rules follow, and that the plugin has been tested with.
    plugin: Plugin
    obstacles: Callable[[bool], list[str]]  # Takes whether deep_gemm is ours.
    bypass: str = ""  # What still goes around deep_gemm when nothing is in the way.
    cache: Callable[[], Cache] | None = None

    def is_tested(self, version: str) -> bool:
        return version.partition("+")[0] == self.version


def _nvcc_obstacle() -> str | None:
    """vLLM looks for DeepGEMM's compiler, whichever deep_gemm it has."""
    on_path = shutil.which("nvcc")
    beside_path = on_path and os.path.dirname(os.path.dirname(on_path))
    toolkit = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH") or beside_path or "/usr/local/cuda"
    chosen = os.getenv("DG_JIT_NVCC_COMPILER", os.getenv("DJ_JIT_NVCC_COMPILER")) or f"{toolkit}/bin/nvcc"
    rule = "It turns deep_gemm off without nvcc {}.{} or later".format(*VLLM_OLDEST_NVCC)
    if not os.path.exists(toolkit) or not shutil.which(chosen):
        return f"{rule}, and there is no {chosen if os.path.exists(toolkit) else toolkit}. Set CUDA_HOME to a toolkit."
    try:
        banner = subprocess.run([chosen, "--version"], capture_output=True, timeout=NVCC_WAIT_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        banner = b""  # vLLM accepts an nvcc whose version it cannot read.
    release = tuple(map(int, next(iter(re.findall(rb"release (\d+)\.(\d+)", banner)), VLLM_OLDEST_NVCC)))
    if release < VLLM_OLDEST_NVCC:
        return f"{rule}, and {chosen} is {release[0]}.{release[1]}. Set CUDA_HOME to a newer toolkit."
    return None


def _vllm_obstacles(is_ours: bool) -> list[str]:
    found = [] if is_ours else ["It takes the deep_gemm above, or else its own copy of DeepGEMM."]
    switch = os.getenv("VLLM_USE_DEEP_GEMM", "1")
    try:
        if int(switch) == 0:
            found.append(f"VLLM_USE_DEEP_GEMM={switch} turns deep_gemm off.")
    except ValueError:
        found.append(f"It refuses VLLM_USE_DEEP_GEMM={switch}, which must be an integer.")
    if nvcc := _nvcc_obstacle():
        found.append(nvcc)
    return found


def _vllm_cache() -> Cache:
    root = os.getenv("VLLM_CACHE_ROOT", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "vllm"))
    default = os.path.join(os.path.expanduser(root), "deep_gemm")
    return Cache("DG_JIT_CACHE_DIR", os.getenv("DG_JIT_CACHE_DIR") or default)


def _sglang_obstacles(is_ours: bool) -> list[str]:
    found = [] if is_ours else ["It needs dgjit's deep_gemm in place of sgl-deep-gemm, which installing it brings."]
    switch = os.getenv("SGLANG_ENABLE_JIT_DEEPGEMM") or "1"
    if switch.lower() in ("0", "false", "n", "no", "off"):
        found.append(f"SGLANG_ENABLE_JIT_DEEPGEMM={switch} turns deep_gemm off.")
    elif switch.lower() not in ("1", "true", "y", "yes", "on"):
        found.append(f"It refuses SGLANG_ENABLE_JIT_DEEPGEMM={switch}, which must be true or false.")
    return found


def _sglang_cache() -> Cache:
    """It overwrites DG_JIT_CACHE_DIR."""
    default = os.path.join(os.path.expanduser(os.getenv("SGLANG_CACHE_DIR", "~/.cache/sglang")), "deep_gemm")
    return Cache("SGLANG_DG_CACHE_DIR", os.getenv("SGLANG_DG_CACHE_DIR", default))


ENGINES = (
    Engine(
        "vLLM",
        "vllm",
        "0.36.0",
        Plugin("pass --quantization dgjit", "vllm.general_plugins", "VLLM_PLUGINS"),
        _vllm_obstacles,
        "By default, it prefers other kernels for MoE layers, and for linear layers under 32 tokens.",
        _vllm_cache,
    ),
    Engine(
        "SGLang",
        "sglang",
        "1.0.1",
        Plugin(
            "pass --quantization dgjit",
            "sglang.srt.plugins",
            "SGLANG_PLUGINS",
            " It reads DG_JIT_CACHE_DIR if that is set, and else the cache below.",
        ),
        _sglang_obstacles,
        "MoE layers need --moe-runner-backend deep_gemm, or an all-to-all backend such as DeepEP.",
        _sglang_cache,
    ),
    Engine(
        "transformers",
        "transformers",
        "5.17.0",
        Plugin('import dgjit.plugins.transformers, and load with experts_implementation="dgjit"'),
        lambda _: ["It never imports deep_gemm: it loads DeepGEMM from the Hugging Face Hub."],
    ),
)
