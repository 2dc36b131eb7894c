"""These tests run the real extension and library on the fake driver, with host tensors standing in for the GPU's.

So they need a process apart from the GPU tests.
"""

import ctypes
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

BUILD = Path(os.environ.get("DG_TEST_BUILD_DIR", Path(__file__).parents[3] / "build"))
DLPACK_CPU = 1

# First, so that it is this process's libcuda.so.1 even where there is a real one.
probe = ctypes.CDLL(str(BUILD / "tests/fake_driver/libfake_driver_probe.so"))
probe.probe_start()
for function in (probe.probe_stream_of, probe.probe_last_stream, probe.probe_last_params):
    function.restype = ctypes.c_void_p
os.environ["DG_PRINT_CONFIGS"] = "1"


class FakeContext(ctypes.Structure):
    _fields_ = (("id", ctypes.c_ulonglong), ("device", ctypes.c_int), ("active", ctypes.c_bool))


contexts = []


class FakeMoeMemory:
    """The fake driver has no memory to give, and no graphs. Buffers outlive their tests, so this is never undone."""

    def __init__(self):
        from dgjit import _moe, _moe_memory, _native

        self.events = []
        self.capturing = None  # During a capture, a list that gets the holds. Emptying one ends it.
        self.live = {}
        _native.moe_group_create, _native.moe_group_destroy, _moe._borrow = self.create, self.destroy, self.borrow
        _native.graph_holds_create, _native.graph_holds_add, _native.graph_holds_count = list, self.hold, len
        _moe_memory.torch = SimpleNamespace(
            cuda=SimpleNamespace(
                current_device=lambda: 0,
                synchronize=lambda device: self.events.append("synchronize"),
                is_current_stream_capturing=lambda: self.capturing is not None,
            )
        )

    def create(self, shape, rank, all_gather):
        from dgjit import _native

        memory = ctypes.create_string_buffer(_native.moe_layout(shape)[0] + 256)
        address = -(-ctypes.addressof(memory) // 256) * 256
        peers = (ctypes.c_void_p * shape[0])(*[address] * shape[0])
        self.live[address] = memory, peers
        return address, ctypes.addressof(peers), address

    def destroy(self, address, all_gather):
        if all_gather:
            self.events.append("unmap")
            all_gather(b"\0")
        self.events.append("free")
        del self.live[address]

    def borrow(self, owner, address, size):
        import torch

        memory = (ctypes.c_char * size).from_address(address)
        memory.owner = owner
        return torch.frombuffer(memory, dtype=torch.int8)

    def hold(self, holds):
        if self.capturing is not None:
            holds.append(None)
            self.capturing.append(holds)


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

    def use_new_context(self):
        """Until the test ends, in one that the library has not met."""
        self.attach(bind_thread=lambda: None)
        contexts.append(FakeContext(id=1000 + len(contexts), active=True))
        assert ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(ctypes.byref(contexts[-1])) == 0

    def attach(self, **changes):
        import torch

        from dgjit import _framework, _native

        framework = _framework.PYTORCH._replace(
            device_type=DLPACK_CPU,
            current_device=lambda: self.device,
            current_stream=lambda device: self.stream,
            bind_thread=lambda: probe.probe_use_gpu(0, 90),
            allocate=self.allocate,
            release=self.workspaces.remove,
            c_allocator=(0, 0),
            empty_strided=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
        )
        _native.attach(framework._replace(**changes))


@pytest.fixture(scope="session")
def moe_memory():
    return FakeMoeMemory()


@pytest.fixture
def gpu(monkeypatch, moe_memory):
    import reference
    from dgjit import _framework, _native

    monkeypatch.setattr(reference, "DEVICE", "cpu")
    fake = FakeGpu()
    fake.attach()
    yield fake
    probe.probe_use_gpu(0, 90)
    probe.probe_keep_params(0)
    _native.attach(_framework.PYTORCH)
    assert not fake.workspaces


@pytest.fixture
def seen(gpu, capfd):
    """Gives the words of the latest call that the library has not met before."""
    gpu.use_new_context()
    return lambda: set(re.findall(r"dgjit: (.*) on \d+ SMs", capfd.readouterr().err)[-1].split())
