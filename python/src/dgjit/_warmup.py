"""`dgjit warmup`, as a function."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch

from _dgjit_command import program

from . import _native
from ._errors import Error, InvalidError, UnsupportedError

Path = str | os.PathLike[str]
_BAD_INPUT = 2


class WarmupResult(NamedTuple):
    kernels: int
    compiled: int
    cached: int
    seconds: float


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        reason = done.stderr.strip() or f"dgjit warmup ended with status {done.returncode}"
        raise InvalidError(reason) if done.returncode == _BAD_INPUT else Error(reason)
    return done


def _load(command: list[str]) -> None:
    for call in _run([*command, "--dry-run"]).stdout.splitlines():
        # A dry run lists a model's calls for Hopper. The real one has already named those that this GPU skips.
        with suppress(UnsupportedError):
            _native.prepare_call(call)


def warmup(
    *manifests: Path,
    calls: Iterable[Mapping[str, str | float]] = (),
    model: Path | None = None,
    tp: int | None = None,
    ep: int | None = None,
    redundant_experts: int | None = None,
    max_tokens: int | None = None,
    device: Path | None = None,
    jobs: int | None = None,
) -> WarmupResult:
    """Fills the cache with every kernel that the manifests, the `calls` and the `model` need.

    A call is as in a manifest: {"op": "fp8_dense", "m": "1..8192", "n": 4096, "k": 7168}. `model` is a config.json, a
    params.json or its folder. `redundant_experts` are copies of experts that the `ep` ranks hold beside the model's
    own. With `device` (a name such as "h100", or a profile file) no GPU is needed.

    Without `device`, a process that already uses CUDA, as after `torch.cuda.set_device`, also loads the kernels on its
    current GPU. Any other touches no CUDA, and so may still fork or choose its GPU.
    """
    if isinstance(model, torch.nn.Module):
        raise InvalidError(
            f"model is a {type(model).__name__}: must be a path. For a loaded model, call dgjit.nn.warmup"
        )
    named = {
        "model": model,
        "tp": tp,
        "ep": ep,
        "redundant-experts": redundant_experts,
        "max-tokens": max_tokens,
        "device": device,
        "jobs": jobs,
    }
    command = [str(program()), "warmup"]
    for name, value in named.items():
        if value is not None:
            command.append(f"--{name}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    # An absolute path is never taken for an option.
    command += map(os.path.abspath, manifests)
    with ExitStack() as stack:
        if listed := [dict(call) for call in calls]:
            file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="calls-", suffix=".json"))
            json.dump({"version": 1, "calls": listed}, file)
            file.flush()
            command.append(file.name)
        done = _run([*command, "--json"])
        if device is None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            _load(command)
    sys.stderr.write(done.stderr)
    counts = json.loads(done.stdout)
    return WarmupResult(*(counts[name] for name in WarmupResult._fields))
