"""Tests of `dgjit.nn` and the plugins. They run on the GPU if there is one, and else on the fake driver, emulated.

Each engine patches other libraries as it is imported, so each has a process of its own.
"""

import os
from pathlib import Path

import pytest

ON_GPU = Path("/dev/nvidiactl").exists() or os.environ.get("DG_TEST_REQUIRE_GPU") == "1"

if ON_GPU:
    from gpu.conftest import hopper  # noqa: F401
else:
    from host.conftest import gpu, moe_memory  # noqa: F401

    os.environ |= {"DG_JIT_NO_COMPILE": "1", "DG_PRINT_CONFIGS": "0"}

    @pytest.fixture(autouse=True)
    def emulated(gpu, monkeypatch):  # noqa: F811
        from emulation import emulate

        emulate(monkeypatch)


@pytest.fixture
def device():
    return "cuda" if ON_GPU else "cpu"


@pytest.fixture
def on_gpu():
    if not ON_GPU:
        pytest.skip("needs a GPU")
