"""Holds the readers of checkpoints.py, and so the GPU tests of packed weights, to the packages that define each format.

Each package quantizes and stores a layer. The reader must then give the bits that the package's dequantizer does.
"""

import pytest
import torch

import checkpoints
from checkpoints import BF16, F16, F32, Layer
from reference import E4M3, randn
from wheels import part_of

pytestmark = pytest.mark.usefixtures("gpu")
N, K = 64, 256


def assert_reads_as(layer, dequantized, original=None):
    """Zeros may have either sign. Given the weights from before quantizing, also shows that those were stored."""
    assert torch.equal(layer.read().exact.float().to(dequantized.dtype), dequantized)
    if original is not None:
        assert (dequantized.float() - original.float()).norm() < 0.2 * original.float().norm()
    assert layer.pack().shape == dequantized.shape


@pytest.fixture(scope="module")
def compressed_tensors():
    for needed in ("numpy", "pydantic", "safetensors"):
        pytest.importorskip(needed)
    mocked = ["huggingface_hub", "loguru", "psutil", "tqdm", "transformers"]
    with part_of("compressed_tensors", ["compressed_tensors*"], mocked):
        import compressed_tensors

        yield compressed_tensors


def compress(package, format, weight, **arguments):
    """Returns the stored tensors, and what the package makes of them."""
    utilities = package.quantization.utils
    args = package.quantization.QuantizationArgs(**arguments)
    scheme = package.quantization.QuantizationScheme(targets=["Linear"], weights=args)
    rows, columns = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, args.group_size or K)
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = utilities.generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = utilities.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale")
    )
    compressor = package.compressors.BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 64, 128, -1])
def test_compressed_int4(compressed_tensors, group, symmetric, dtype):
    weight = randn(N - 3, K, dtype=dtype)
    arguments = {"symmetric": symmetric} | ({"group_size": group} if group > 0 else {"strategy": "channel"})
    stored, dequantized = compress(compressed_tensors, "pack-quantized", weight, num_bits=4, **arguments)
    assert ("weight_zero_point" in stored) != symmetric
    assert_reads_as(Layer("compressed-tensors", stored, group), dequantized, weight)


@pytest.mark.parametrize(
    ("format", "arguments", "block"),
    [
        ("float-quantized", {"strategy": "tensor"}, None),
        ("float-quantized", {"strategy": "channel"}, None),
        ("float-quantized", {"strategy": "block", "block_structure": [32, 32]}, (32, 32)),
        ("mxfp8-quantized", {"group_size": 32, "scale_dtype": torch.uint8}, (1, 32)),
        ("mxfp4-pack-quantized", {"num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8}, None),
    ],
)
def test_compressed_floats(compressed_tensors, format, arguments, block):
    weight = randn(N, K)
    stored, dequantized = compress(compressed_tensors, format, weight, type="float", **arguments)
    assert_reads_as(Layer("compressed-tensors", stored, block), dequantized, weight)


def test_compressed_nvfp4(compressed_tensors):
    weight, arguments = randn(N, K), {"num_bits": 4, "group_size": 16, "strategy": "tensor_group", "scale_dtype": E4M3}
    stored, dequantized = compress(compressed_tensors, "nvfp4-pack-quantized", weight, type="float", **arguments)
    assert_reads_as(Layer("compressed-tensors", stored), dequantized, weight)


def linear_of(weight):
    linear = torch.nn.Linear(K, N, bias=False, dtype=weight.dtype)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize("group", [32, 128])
def test_awq(group):
    real = ["awq.modules.linear.gemm", "awq.quantize.quantizer", "awq.utils.packing_utils"]
    with part_of("autoawq", real, ["tqdm", "transformers"]):
        import awq.utils.module
        import awq.utils.utils

        awq.utils.module.try_import.return_value = None, ""
        awq.utils.utils.get_best_device.return_value = "cpu"
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.quantize.quantizer import AwqQuantizer
        from awq.utils.packing_utils import dequantize_gemm
    weight, quantizer = randn(N, K, dtype=F16), object.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, group, True
    rounded, scales, zeros = quantizer.pseudo_quantize_tensor(weight)
    stored = WQLinear_GEMM.from_linear(linear_of(rounded), 4, group, False, scales.T, zeros.T).state_dict()
    assert_reads_as(Layer("awq", stored, group), dequantize_gemm(**stored, bits=4, group_size=group).T, weight)


@pytest.fixture(scope="module")
def auto_gptq():
    pytest.importorskip("numpy")
    real = ["auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq.quantization.quantizer"]
    with part_of("auto_gptq", real, ["autogptq_cuda_64", "autogptq_cuda_256", "transformers"]):
        import transformers
        from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
        from auto_gptq.quantization.quantizer import Quantizer
    transformers.pytorch_utils.Conv1D = torch.nn.Conv1d
    return Quantizer, QuantLinear


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 128])
def test_gptq(auto_gptq, group, symmetric, reordered):
    quantizer, module = auto_gptq[0](), auto_gptq[1](4, group, K, N, False)
    weight, order = randn(N, K, dtype=F16), torch.randperm(K) if reordered else torch.arange(K)
    groups = weight[:, order].reshape(-1, group).float()
    quantizer.configure(4, perchannel=True, sym=symmetric)
    quantizer.find_params(groups, weight=True)
    rounded = quantizer.quantize(groups).view(N, K)[:, order.argsort()].half()
    scales, zeros = quantizer.scale.view(N, -1), quantizer.zero.view(N, -1)
    module.pack(linear_of(rounded), scales, zeros.clone(), (order.argsort() // group).int())
    stored, dequantized = module.state_dict(), module(torch.eye(K, dtype=F16)).T
    assert_reads_as(Layer("gptq", stored, group), dequantized, weight)

    # The second version stores the quantizer's own zero points.
    as_they_are = sum(zeros.T[:, nibble::8].int() << 4 * nibble for nibble in range(8))
    assert_reads_as(Layer("gptq_v2", stored | {"qzeros": as_they_are}, group), dequantized)


def test_gptq_zero_points_reach_16(auto_gptq):
    layer, module = checkpoints.gptq(N, K), auto_gptq[1](4, 128, K, N, False)
    assert (checkpoints.nibbles(layer.tensors["qzeros"]) == 15).any()
    module.load_state_dict(layer.tensors)
    assert_reads_as(layer, module(torch.eye(K, dtype=F16)).T)


@pytest.fixture(scope="module")
def modelopt():
    real = ["qtensor.*tensor", "utils", "utils.core_utils", "utils.numeric_utils"]
    with part_of("nvidia_modelopt", [f"modelopt.torch.quantization.{name}" for name in real]):
        from modelopt.torch.quantization.qtensor.fp8_tensor import FP8QTensor
        from modelopt.torch.quantization.qtensor.mxfp4_tensor import MXFP4QTensor
        from modelopt.torch.quantization.qtensor.mxfp8_tensor import MXFP8QTensor
        from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor
    return {"fp8": FP8QTensor, "mxfp4": MXFP4QTensor, "mxfp8": MXFP8QTensor, "nvfp4": NVFP4QTensor}


def test_modelopt_nvfp4(modelopt):
    weight = randn(N, K)
    quantized, scales, factor = modelopt["nvfp4"].quantize(weight, 16)
    stored = {"weight": quantized._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    dequantized = quantized.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    assert_reads_as(Layer("modelopt", stored), dequantized, weight)


@pytest.mark.parametrize(
    ("kind", "arguments", "block"),
    [
        ("fp8", {}, None),
        ("fp8", {"axis": 0}, None),
        ("fp8", {"block_sizes": {-1: 64, -2: 64}}, (64, 64)),
        ("mxfp8", {}, (1, 32)),
        ("mxfp4", {"block_size": 32}, None),
    ],
)
def test_modelopt_with_one_kind_of_scales(modelopt, kind, arguments, block):
    weight = randn(2 * N, K, dtype=F32)
    quantized, scales = modelopt[kind].quantize(weight, **arguments)
    sizes = {-1: 32} if kind == "mxfp4" else arguments.get("block_sizes")
    dequantized = quantized.dequantize(scale=scales, block_sizes=sizes)
    if kind == "mxfp4":  # As the exporter does.
        scales = scales.view(len(weight), -1)
    stored = {"weight": quantized._quantized_data, "weight_scale": scales}
    assert_reads_as(Layer("modelopt", stored, block), dequantized, weight)


def test_mxfp4_blocks():
    with part_of("transformers", ["transformers.integrations.mxfp4"]):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    layer = checkpoints.mxfp4_blocks(3, N, K)
    assert_reads_as(layer, convert_moe_packed_tensors(**layer.tensors).mT)
