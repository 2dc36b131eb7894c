"""`dgjit warmup`, as a function."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from _dgjit_command import program

from ._errors import Error, InvalidError

Path = str | os.PathLike[str]
_BAD_INPUT = 2


class WarmupResult(NamedTuple):
    kernels: int
    compiled: int
    cached: int
    seconds: float


def warmup(
    *manifests: Path,
    calls: Iterable[Mapping[str, str | float]] = (),
    model: Path | None = None,
    tp: int | None = None,
    ep: int | None = None,
    max_tokens: int | None = None,
    device: Path | None = None,
    jobs: int | None = None,
) -> WarmupResult:
    """Fills the cache with every kernel that the manifests, the `calls` and the `model` need.

    A call is as in a manifest: {"op": "fp8_dense", "m": "1..8192", "n": 4096, "k": 7168}. `model` is a config.json or
    its folder. With `device` ("h100", "h200" or a profile file) no GPU is needed. It runs the `dgjit` command, so it
    touches no CUDA in this process.
    """
    named = {"model": model, "tp": tp, "ep": ep, "max-tokens": max_tokens, "device": device, "jobs": jobs}
    command = [str(program()), "warmup", "--json"]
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
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        reason = done.stderr.strip() or f"dgjit warmup ended with status {done.returncode}"
        raise InvalidError(reason) if done.returncode == _BAD_INPUT else Error(reason)
    sys.stderr.write(done.stderr)
    counts = json.loads(done.stdout)
    return WarmupResult(*(counts[name] for name in WarmupResult._fields))
