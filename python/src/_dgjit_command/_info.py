"""The Python environment's part of `dgjit info`. It imports no engine, since that takes many seconds."""

import os
import sys
from importlib.metadata import distributions, entry_points
from importlib.util import find_spec

from ._deep_gemm import find_deep_gemm
from ._engines import ENGINES, UNTESTED_SWITCH, Engine


def _plugin_line(engine: Engine, version: str) -> str:
    plugin = engine.plugin
    allowed = os.getenv(plugin.filter) if plugin.filter else None
    if plugin.group and not entry_points(group=plugin.group, name="dgjit"):
        return "Plugin: not found. Install dgjit with pip, beside the engine."
    # vLLM takes an empty list for none, and SGLang for all.
    if (
        allowed is not None
        and (allowed or engine.module == "vllm")
        and "dgjit" not in map(str.strip, allowed.split(","))
    ):
        return f"Plugin: left out by {plugin.filter}={allowed}. Add dgjit to that."
    if not engine.is_tested(version) and os.getenv(UNTESTED_SWITCH) != "1":
        return f"Plugin: tested only with {engine.version}, so it refuses this version unless {UNTESTED_SWITCH}=1."
    return f"Plugin: {plugin.usage}.{plugin.remark}"


def _section(engine: Engine, deep_gemm_is_ours: bool) -> dict[str, str]:
    spec = find_spec(engine.module)
    # A bare folder of that name, which an uninstall may leave, has no origin.
    if spec is None or spec.origin is None:
        return {"TEXT": f"{engine.name} is not installed"}
    version = next((found.version for found in distributions(name=engine.module)), None) or "of unknown version"
    obstacles = engine.obstacles(deep_gemm_is_ours)
    verdict = (
        "does not use dgjit without its plugin" if obstacles else "can use dgjit on a Hopper GPU, through deep_gemm"
    )
    lines = [f"{engine.name} {version} {verdict}", *(obstacles or [engine.bypass])]
    if not engine.is_tested(version):
        lines.append(f"That is how {engine.version} behaves, and this version may differ.")
    section = {"TEXT": "\n".join([*lines, _plugin_line(engine, version)])}
    if engine.cache:
        section["CACHE_VARIABLE"], section["CACHE"] = engine.cache()
    return section


def findings() -> dict[str, str]:
    """The variables from which src/cli/info.c prints them, along with what each cache holds."""
    deep_gemm = find_deep_gemm()
    sections = [{"TEXT": "\n".join([sys.executable, *deep_gemm.lines])}]
    sections += [_section(engine, deep_gemm.is_ours) for engine in ENGINES]
    return {f"_DGJIT_INFO_{i}_{field}": value for i, section in enumerate(sections) for field, value in section.items()}
