"""These tests run the real extension and library on the fake driver, with host tensors standing in for the GPU's.

So they need a process apart from the GPU tests.
"""

import ctypes
import os
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("DG_TEST_BUILD_DIR", Path(__file__).parents[3] / "build"))
DLPACK_CPU = 1

# First, so that it is this process's libcuda.so.1 even where there is a real one.
probe = ctypes.CDLL(str(BUILD / "tests/fake_driver/libfake_driver_probe.so"))
probe.probe_start()
for function in (probe.probe_stream_of, probe.probe_last_stream, probe.probe_last_params):
    function.restype = ctypes.c_void_p
os.environ["DG_PRINT_CONFIGS"] = "1"


class FakeGpu:
    def __init__(self):
        self.device, self.stream, self.workspaces, self.allocations = 0, 0, set(), 0

    def __getattr__(self, name):
        return getattr(probe, f"probe_{name}")

    def allocate(self, size, stream):
        assert size > 0 and stream == self.stream
        self.allocations += 1
        self.workspaces.add(self.allocations << 32)
        return self.allocations << 32

    def stand_in_for_moe_memory(self, monkeypatch):
        """The fake driver has none to give."""
        import torch

        from dgjit import _moe, _native

        def create(shape, rank, all_gather):
            memory = ctypes.create_string_buffer(_native.moe_layout(shape)[0] + 256)
            peers = (ctypes.c_void_p * 1)(-(-ctypes.addressof(memory) // 256) * 256)
            return (memory, peers), ctypes.addressof(peers), peers[0]

        def borrow(owner, address, size):
            return torch.frombuffer(owner[0], dtype=torch.int8, count=size, offset=address - ctypes.addressof(owner[0]))

        monkeypatch.setattr(_native, "moe_group_create", create)
        monkeypatch.setattr(_moe, "_borrow", borrow)

    def attach(self, **changes):
        from dgjit import _framework, _native

        framework = _framework.PYTORCH._replace(
            device_type=DLPACK_CPU,
            current_device=lambda: self.device,
            current_stream=lambda device: self.stream,
            bind_thread=lambda: probe.probe_use_gpu(0, 90),
            allocate=self.allocate,
            release=self.workspaces.remove,
        )
        _native.attach(framework._replace(**changes))


@pytest.fixture
def gpu(monkeypatch):
    import reference
    from dgjit import _framework, _native

    monkeypatch.setattr(reference, "DEVICE", "cpu")
    fake = FakeGpu()
    fake.attach()
    fake.stand_in_for_moe_memory(monkeypatch)
    yield fake
    probe.probe_use_gpu(0, 90)
    probe.probe_keep_params(0)
    _native.attach(_framework.PYTORCH)
    assert not fake.workspaces
