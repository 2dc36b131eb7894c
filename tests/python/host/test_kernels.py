"""Custom kernels and warm-up."""

import ctypes
import json
import struct
import threading

import pytest

import dgjit
from shapes import f32

SOURCE = 'extern "C" __global__ void add(float *x) { x[0] += STEP; }'
GATE = {"op": "moe_gate", "tokens": "1..64", "experts": 8, "topk": 2, "score": "softmax"}


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


X = f32(4)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (X[1:], struct.pack("P", X.data_ptr() + 4)),
        (None, bytes(8)),
        (-2, b"\xfe\xff\xff\xff"),
        (True, b"\x01"),
        (1.0, b"\x00\x00\x80\x3f"),
        (ctypes.c_uint16(0x0102), b"\x02\x01"),
        (b"abc", b"abc"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_parameters_reach_the_driver(gpu, value, expected):
    gpu.keep_params(len(expected))
    source = f"{SOURCE} // {expected.hex()}"
    dgjit.Kernel(source, "add", {"STEP": 1.5}).launch(value, grid=(2, 3), block=32)
    assert (ctypes.string_at(gpu.last_params(), len(expected)), gpu.last_blocks()) == (expected, 6)


def test_a_tensor_map_holds_its_tensor(gpu):
    x = f32(8, 16)
    assert bytes(dgjit.TensorMap(x, (8, 16))).startswith(struct.pack("P", x.data_ptr()))
    with pytest.raises(dgjit.InvalidError, match=r"box\[1\] = 3"):
        dgjit.TensorMap(x, (8, 3))


def test_bad_templates_and_launches_are_named(gpu):
    with pytest.raises(dgjit.CompileError, match='"STEP" is undefined'):
        dgjit.Kernel(SOURCE, "add")
    with pytest.raises(dgjit.InvalidError, match="constant STEP = '1; }'"):
        dgjit.Kernel(SOURCE, "add", {"STEP": "1; }"})
    kernel = dgjit.Kernel(SOURCE, "add", {"STEP": 1})
    for message, params, grid in [
        (r"params\[0\] = 2147483648", [1 << 31], 1),
        ("65 params", [0] * 65, 1),
        ("grid", [], -1),
    ]:
        with pytest.raises(dgjit.InvalidError, match=message):
            kernel.launch(*params, grid=grid, block=1)


def test_python_runs_while_a_kernel_compiles(cache_dir):
    compiling = threading.Thread(
        target=dgjit.cache_kernel, args=(SOURCE, "add", {"STEP": 2}), kwargs={"device": "h100"}
    )
    compiling.start()
    turns = 0
    while compiling.is_alive():
        turns += cache_dir.exists() and not any(cache_dir.rglob("*.dgk"))
    assert turns > 0
    assert len(list(cache_dir.rglob("*.dgk"))) == 1


def test_warmup_takes_calls_and_manifests(cache_dir, tmp_path, monkeypatch):
    first = dgjit.warmup(calls=[GATE], device="h100", jobs=2)
    assert first.kernels == first.compiled == len(list(cache_dir.rglob("*.dgk"))) > 0
    monkeypatch.chdir(tmp_path)
    (tmp_path / "--help").write_text(json.dumps({"version": 1, "calls": [GATE]}))
    assert dgjit.warmup("--help", device="h100")[:3] == (first.kernels, 0, first.kernels)


def test_warmup_reports_bad_input(cache_dir, tmp_path):
    with pytest.raises(dgjit.InvalidError, match="experts"):
        dgjit.warmup(calls=[GATE | {"experts": 5000}], device="h100")
    with pytest.raises(dgjit.InvalidError, match="no such; model"):
        dgjit.warmup(model=tmp_path / "no such; model", tp=2, ep=2, max_tokens=8, device="h100")
