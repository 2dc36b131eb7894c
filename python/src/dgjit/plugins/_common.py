"""What every plugin checks and reports."""

import os
import warnings
from collections import Counter

import torch

from _dgjit_command._engines import ENGINES, UNTESTED_SWITCH

from .._errors import UnsupportedError
from .._native import VERSION
from .._options import Options
from ..nn import Scheme

NAME = "dgjit"


def check_version(module: str, version: str) -> None:
    """The plugins rely on engines' internals, which change from one release to the next."""
    engine = next(engine for engine in ENGINES if engine.module == module)
    if engine.is_tested(version):
        return
    text = f"dgjit {VERSION} has been tested with {engine.name} {engine.version}, and this is {version}"
    if os.getenv(UNTESTED_SWITCH) != "1":
        raise UnsupportedError(f"{text}. Install that version, or set {UNTESTED_SWITCH}=1 and check the results")
    warnings.warn(f"{text}: check the results", stacklevel=2)


def check_gpu() -> None:
    """Refuses before any weight is read."""
    if torch.cuda.is_available() and (found := torch.cuda.get_device_capability()) != (9, 0):
        raise UnsupportedError(f"the GPU has compute capability {found[0]}.{found[1]}: dgjit's layers need 9.0")


def options_for(batch_invariant: bool) -> Options:
    """A decoding step is many short kernels, which gain from setting up while the previous one runs."""
    return Options(pdl=True, batch_invariant=batch_invariant)


def is_plain_matrix(weight: torch.Tensor) -> bool:
    """Whether a GEMM takes it as it is, without packing."""
    is_16_bit = weight.dtype in (torch.bfloat16, torch.float16)
    return is_16_bit and weight.ndim == 2 and weight.is_contiguous() and weight.numel() > 0 and weight.shape[1] % 8 == 0


class ConfigFacts:
    """What vLLM and SGLang both ask of a quantization config."""

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


class Report:
    """Counts layers for the one line that says what runs where."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.served: Counter[str] = Counter()
        self.left: Counter[str] = Counter()

    def serve(self, kind: str, scheme: Scheme | None = None) -> None:
        inputs = "" if scheme is None or scheme.inputs == "16_bit" else " x e4m3"
        self.served[kind if scheme is None else f"{scheme.weights.replace('_', '-')}{inputs} {kind}"] += 1

    def leave(self, kind: str, reason: object) -> None:
        self.left[f"{kind} ({reason})"] += 1

    def __str__(self) -> str:
        served, left = (", ".join(f"{kind}: {n}" for kind, n in part.items()) for part in (self.served, self.left))
        return f"dgjit {VERSION} runs {served or 'no layer'}." + (f" {self.engine} keeps {left}." if left else "")
