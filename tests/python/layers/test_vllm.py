"""The plugin in vLLM, as its entry point registers it. engine_tests.py has most of the tests."""

import pickle
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch

from stand_ins import make_importable

if make_importable(
    "vllm", "vllm._C_stable_libtorch vllm._moe_C_stable_libtorch vllm.vllm_flash_attn gguf mistral_common xgrammar"
):
    from vllm import platforms

    # CUDA's platform needs the compiled kernels.
    platforms.builtin_platform_plugins.clear()
    platforms.current_platform.device_type = "cuda" if torch.cuda.is_available() else "cpu"
    platforms.current_platform.dispatch_key = platforms.current_platform.device_type.upper()

from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear as linear_layers
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.model_executor.models.gpt_oss import GptOssModel
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from engine_tests import *  # noqa: F403
from engine_tests import BF16, EXPERTS, FORMATS, MAX_TOKENS, STEM, TOPK, linear, load, loaded_linear, write_config
from layer_cases import assert_right, projections
from reference import randn

load_general_plugins()


class Vllm:
    name, linear = "vllm", linear_layers

    def __init__(self, folder, device, monkeypatch):
        self.folder, self.device, self.monkeypatch = folder, torch.device(device), monkeypatch
        # Another process would have no stand-ins.
        monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(folder))

    @contextmanager
    def start(self, quantization, rank=0, ranks=1, flag="dgjit", expert_parallel=False, deterministic=False, **fields):
        write_config(self.folder, quantization, **fields)
        self.monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(deterministic)))
        self.model_config = ModelConfig(str(self.folder), quantization=flag, skip_tokenizer_init=True)
        # As a worker gets it.
        self.quant_config = pickle.loads(
            pickle.dumps(VllmConfig._get_quantization_config(self.model_config, LoadConfig()))
        )
        self.config = VllmConfig()
        self.config.model_config = self.model_config
        self.config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
        self.config.parallel_config.enable_expert_parallel = expert_parallel
        for name, (own, size) in {"_TP": (rank, ranks), "_EP": (rank, ranks), "_DP": (0, 1), "_PCP": (0, 1)}.items():
            self.monkeypatch.setattr(parallel_state, name, SimpleNamespace(rank_in_group=own, world_size=size))
        with ExitStack() as stack:
            for each in (
                set_current_vllm_config(self.config),
                set_default_torch_dtype(BF16),
                self.device,
                torch.no_grad(),
            ):
                stack.enter_context(each)
            yield

    def finish(self, *layers):
        process_weights_after_loading(torch.nn.ModuleList(layers), self.model_config, self.device)

    def experts(self, hidden, width, grouping=None, bias=None, **more):
        how = {"quant_config": self.quant_config, "prefix": f"{STEM}.mlp.experts", "reduce_results": False}
        return FusedMoEFactory(
            EXPERTS, TOPK, hidden, width, e_score_correction_bias=bias, **how, **grouping or {}, **more
        )

    def load_experts(self, layer, tensors):
        list(layer.load_weights((key, tensor.cpu()) for key, tensor in tensors.items()))

    def gpt_oss_experts(self, hidden, width, tensors):
        layer, model = (
            self.experts(hidden, width, has_bias=True, activation="swigluoai"),
            GptOssModel.__new__(GptOssModel),
        )
        torch.nn.Module.__init__(model)
        model.config, model.parallel_config = self.model_config.hf_config, self.config.parallel_config
        model.mlp = torch.nn.ModuleDict({"experts": layer})
        names = (
            {"gate_up_proj": "w13", "down_proj": "w2"},
            {"blocks": "weight", "scales": "weight_scale", "bias": "bias"},
        )
        keys = ("_".join(table[part] for table, part in zip(names, key.rsplit("_", 1), strict=True)) for key in tensors)
        weights = [(f"mlp.experts.{key}", tensor) for key, tensor in zip(keys, tensors.values(), strict=True)]
        assert len(model._load_weights_mxfp4(EXPERTS, 0, weights, [])) == len(tensors)
        return layer

    def run_experts(self, layer, x, logits):
        with set_forward_context(None, self.config):
            return layer(x, logits)


@pytest.fixture
def engine(tmp_path, device, monkeypatch):
    return Vllm(tmp_path, device, monkeypatch)


def test_latent_attention_can_read_weights_that_vllm_itself_cannot_load(engine, device):
    tensors, [exact] = projections("gptq_reordered", {"a": (256, 128)}, device)
    with engine.start(FORMATS["gptq_reordered"].config):
        layer = linear(engine, "ColumnParallelLinear", "self_attn.kv_b_proj", 128, 256)
        load(layer, tensors, {"a": None})
        engine.finish(layer)
        assert_right(get_and_maybe_dequant_weights(layer, BF16), exact, "gptq_reordered")


@pytest.mark.parametrize("name", ["plain", "fp8_blocks"])
def test_a_linear_layer_is_traced_whole(engine, name, device):
    graphs = []
    with engine.start(FORMATS[name].config):
        layer = loaded_linear(engine, name, device)[0]
    torch.compiler.reset()
    torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: [None]))(
        randn(5, 2048)
    )
    assert "dgjit.gemm" in {str(node.target) for node in graphs[0].graph.nodes}
