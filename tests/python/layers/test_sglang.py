"""The plugin in SGLang, as its entry point registers it. engine_tests.py has most of the tests."""

import os
from argparse import ArgumentParser
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from stand_ins import make_importable

make_importable("sglang", "dill gguf IPython sgl_kernel sglang.srt.entrypoints")

if not torch.cuda.is_available():
    # So that SGLang takes the paths that it would on a GPU.
    hopper = SimpleNamespace(major=9, minor=0, name="H100", multi_processor_count=132, total_memory=80 << 30)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_properties": hopper}
    answers |= {"get_device_capability": (9, 0), "get_device_name": "H100", "is_current_stream_capturing": False}
    for function, answer in (answers | dict.fromkeys(("Event", "Stream", "set_device"))).items():
        setattr(torch.cuda, function, Mock(return_value=answer))

from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import linear as linear_layers
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.deepseek_v2 import AttnForwardMethod
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_model, get_parallel
from sglang.srt.server_args import ServerArgs

import deep_gemm
import experts
from dgjit.plugins import _methods
from dgjit.plugins import sglang as plugin
from engine_models import attend, test_a_whole_model_from_safetensors, test_dummy_weights_run  # noqa: F401
from engine_tests import *  # noqa: F403
from engine_tests import BF16, EXPERTS, FORMATS, MAX_TOKENS, STEM, TOPK, linear, loaded_linear, write_config
from layer_cases import assert_best
from reference import assert_close, assert_same, randn
from saved_models import NARROW, REAL, new_model, save

load_plugins()


def plain_attention(q, k, v, layer, *_, **__):
    return attend(q.view(len(q), layer.tp_q_head_num, -1), k, v, layer.scaling)


def unfused(operator, *arguments, **keywords):
    """On CUDA, TopK calls the gate that the plugin takes over."""
    return (operator.forward_cuda if isinstance(operator, TopK) else operator.forward_native)(*arguments, **keywords)


def with_shared_rope(attention, k, k_rope, batch):
    return torch.cat((k, k_rope.expand(-1, k.shape[1], -1)), 2)


# For what would call SGLang's compiled kernels.
STAND_INS = {
    "kernels.fused_op.BaseFusedOp.forward": unfused,
    "srt.layers.dual_gemm.is_cuda": lambda: False,
    "srt.layers.qk_norm._is_cuda": False,
    "srt.layers.rotary_embedding.factory.get_rope_cpu": lambda *arguments: get_rope(*arguments[:-1]),
    "srt.layers.rotary_embedding.base.RotaryEmbedding.can_fuse_kv_store": lambda *_: False,
    "srt.models.deepseek_v2.fused_a_gemm_weight_eligible": lambda *_, **__: False,
    "srt.models.deepseek_v2.MoEGate.forward": lambda gate, x, *_, **__: x.float() @ gate.weight.float().T,
    "srt.models.deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method": lambda *_: AttnForwardMethod.MHA,
    "srt.models.deepseek_v2.DeepseekV2AttentionMLA._set_mla_kv_buffer": Mock(),
    "srt.models.deepseek_v2.DeepseekV2AttentionMLA._concat_and_cast_mha_k": with_shared_rope,
    "srt.models.deepseek_v2.DeepseekV2ForCausalLM.post_load_weights": Mock(),
}


class Sglang:
    name, linear = "sglang", linear_layers

    def __init__(self, folder, device, monkeypatch):
        self.folder, self.device, self.monkeypatch = folder, torch.device(device), monkeypatch

    @contextmanager
    def start(self, quantization, rank=0, ranks=1, flag="dgjit", expert_parallel=False, deterministic=False, **fields):
        if quantization != "saved":
            write_config(self.folder, quantization, **fields)
        group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
        alone = SimpleNamespace(rank_in_group=0, world_size=1, is_first_rank=True, is_last_rank=True)
        places = {"tp": group, "attn_tp": group, "attn_cp": alone, "pp": alone}
        places |= {"moe_ep": group, "moe_tp": alone} if expert_parallel else {"moe_ep": alone, "moe_tp": group}
        parallel = {"attn_dp_rank": 0}
        for name, place in places.items():
            parallel |= {f"{name}_group": place, f"{name}_rank": place.rank_in_group, f"{name}_size": place.world_size}
        arguments = {"chunked_prefill_size": MAX_TOKENS, "max_prefill_tokens": MAX_TOKENS, "device": self.device.type}
        with ExitStack() as stack:
            stack.enter_context(
                get_context().override_server_args(enable_deterministic_inference=deterministic, **arguments)
            )
            stack.enter_context(get_parallel().override(**parallel))
            self.model_config = ModelConfig(str(self.folder), quantization=flag)
            self.quant_config = loader._get_quantization_config(self.model_config, LoadConfig())
            for each in (set_default_torch_dtype(BF16), self.device, torch.no_grad()):
                stack.enter_context(each)
            yield

    def finish(self, *layers):
        loader.DefaultModelLoader.postprocess_weights(torch.nn.ModuleList(layers), self.device)

    def experts(self, hidden, width, grouping=None, bias=None, **more):
        self.grouping, self.bias = grouping or {"scoring_func": "softmax"}, bias
        return FusedMoE(
            EXPERTS, hidden, width, 0, TOPK, quant_config=self.quant_config, prefix=f"{STEM}.mlp.experts", **more
        )

    def load_experts(self, layer, tensors):
        mapping = FusedMoE.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", EXPERTS)
        for prefix, stored, expert, shard_id in mapping:
            for key, tensor in tensors.items():
                if f"experts.{key}".startswith(stored):
                    name = f"experts.{key}".replace(stored, prefix)
                    parameter = getattr(layer, name.removeprefix("experts."))
                    parameter.weight_loader(parameter, tensor.cpu(), name, shard_id=shard_id, expert_id=expert)

    def gpt_oss_experts(self, hidden, width, tensors):
        layer = self.experts(hidden, width, with_bias=True, gemm1_alpha=1.702, gemm1_clamp_limit=7.0)
        model = torch.nn.ModuleDict({"experts": layer})
        model.config, model._is_on_this_pp_rank = self.model_config.hf_config, lambda name: True
        weights = [(f"experts.{key}", tensor) for key, tensor in tensors.items()]
        assert len(GptOssForCausalLM._load_mxfp4_experts_weights(model, weights)) == len(tensors)
        return layer

    def run_experts(self, layer, x, logits):
        """Calls the gate as SGLang's TopK does on CUDA."""
        from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

        how = {key: value for key, value in self.grouping.items() if key != "use_grouped_topk"}
        return layer(x, StandardTopKOutput(*moe_fused_gate(logits, self.bias, TOPK, **how), logits))

    def load_model(self, load_format="auto"):
        config = LoadConfig(load_format)
        with get_model().override(shared_experts=loader.resolve_model_shared_experts(self.model_config, config)):
            return loader.get_model_loader(config).load_model(
                model_config=self.model_config, device_config=DeviceConfig(self.device.type)
            )

    def run_model(self, ids, load_format="auto"):
        for name, stand_in in STAND_INS.items():
            self.monkeypatch.setattr(f"sglang.{name}", stand_in)
        model, positions = self.load_model(load_format), torch.arange(len(ids))
        sequence = {"req_pool_indices": positions[:1], "seq_lens": positions[-1:] + 1, "seq_lens_sum": len(ids)}
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND, batch_size=1, input_ids=ids, out_cache_loc=positions, **sequence
        )
        backend = SimpleNamespace(forward=plain_attention, resolve=lambda mode: None)
        with forward_context(ForwardContext(backend)), torch.compiler.set_stance("force_eager"):
            return model.model(ids, positions, batch)


@pytest.fixture
def engine(tmp_path, device, monkeypatch):
    monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: device)
    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", Mock())
    return Sglang(tmp_path, device, monkeypatch)


def test_the_flag_is_a_choice():
    parser = ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "model", "--quantization", "dgjit"]).quantization == "dgjit"


@pytest.mark.parametrize("users", ["/new:/baked", ""])
def test_dgjit_sees_the_users_cache_and_sglang_its_own(engine, device, monkeypatch, users):
    seen = []
    monkeypatch.setenv("DG_JIT_CACHE_DIR", "/sglangs")
    monkeypatch.setenv(plugin.USERS_CACHE_VARIABLE, users)
    monkeypatch.setattr(_methods, "linear", lambda *_, **__: seen.append(os.environ["DG_JIT_CACHE_DIR"]))
    with engine.start(None):
        loaded_linear(engine, "plain", device)
    assert set(seen) == {users or "/sglangs"}
    assert os.environ["DG_JIT_CACHE_DIR"] == "/sglangs"


def test_the_indexers_top_k(engine, device):
    with engine.start(None):
        from sglang.kernels.ops.attention.dsv4 import topk
        from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod

        def integers(*values):
            return torch.tensor(values, dtype=torch.int32, device=device)

        logits, lengths = randn(4, 1024, dtype=torch.float32)[:, :1000], integers(700, 0, 33, 512)
        starts, zeros, sequences = integers(300, 5, 7, 0), integers(0, 0, 0, 0), integers(3, 3, 0, 1)
        table = torch.randperm(64, device=device).int().view(4, 16)
        step = SimpleNamespace(real_page_table=table, page_size=64, topk_v2_plan=torch.empty(5, 2))
        step.token_to_batch_idx, step.prefill_cp_sharded = sequences, False

        def transform(method, **keywords):
            return DSATopKBackend.SGL_KERNEL.topk_transform(logits, lengths, 512, method, step, **keywords)

        def slots(row, positions):
            return table[row, positions // 64] * 64 + positions % 64

        assert_best(transform(TopkTransformMethod.PAGED), logits, zeros, lengths, slots)
        packed = transform(TopkTransformMethod.PAGED, row_starts=starts)
        assert_best(packed, logits, starts, lengths, lambda row, positions: slots(sequences[row], positions))
        ragged = transform(TopkTransformMethod.RAGGED, row_starts=starts, topk_indices_offset=starts + 9)
        assert_best(ragged, logits, starts, lengths, lambda row, positions: positions + starts[row] + 9)
        topk.topk_transform_paged(logits, lengths, table, packed, 64, ragged)
        assert_best(packed, logits, zeros, lengths, slots)
        assert_best(ragged, logits, zeros, lengths)
        topk.topk_transform_paged_v2(logits, lengths, None, packed, 1, step.topk_v2_plan, deterministic=True)
        assert_best(packed, logits, zeros, lengths)


@pytest.mark.parametrize(("count", "groups", "chosen", "shared"), [(256, 8, 4, 0), (256, 8, 4, 1), (128, 1, 1, 0)])
def test_the_routers_of_deepseek_v3_and_glm_4_run_on_dgjit(engine, monkeypatch, count, groups, chosen, shared):
    from sglang.srt.layers.moe import topk

    monkeypatch.setattr(topk, "fused_topk_deepseek", Mock(side_effect=AssertionError("FlashInfer's router ran")))
    monkeypatch.setattr("sglang.kernels.ops.moe.moe_route_warp.covered", Mock(side_effect=AssertionError("SGLang's")))
    logits, bias = randn(9, count, dtype=torch.float32), randn(count, dtype=torch.float32) / 4
    how = {"num_expert_group": groups, "topk_group": chosen, "correction_bias": bias, "routed_scaling_factor": 2.5}
    with engine.start(None), torch.compiler.set_stance("force_eager"):
        fusion = topk.SharedExpertsConfig(num_fused_shared_experts=shared)
        config = topk.TopKConfig(8 + shared, use_grouped_topk=True, shared_experts=fusion, **how)
        weights, ids, _ = topk.select_experts(logits, logits, config)
        expected = topk.biased_grouped_topk_impl(
            logits, logits, topk=8 + shared, renormalize=True, num_fused_shared_experts=shared, **how
        )
    got, want = (logits.new_zeros(9, count + 1).scatter(1, i.long(), w) for w, i in ((weights, ids), expected))
    assert_close(got, want.double(), 1e-5)


def test_latent_attention_gets_its_weights_in_sglangs_own_layout(engine, device, log):
    exact = new_model("deepseek_v3", device, **REAL["deepseek_v3"] | NARROW["deepseek_v3"])
    save(exact, "fp8_blocks", engine.folder)
    with engine.start("saved"):
        absorbed = engine.load_model().model.layers[1].self_attn.w_kc
    assert_close(absorbed, exact.model.layers[1].self_attn.kv_b_proj.weight.view(4, 256, -1)[:, :128].double())
    assert log[0].endswith("keeps linears (attention reads their weights): 2.")


@pytest.mark.parametrize("name", ["int4", "gptq"])
def test_a_packed_layer_tells_the_type_of_its_codes_as_glm_4_asks(engine, name, device):
    with engine.start(FORMATS[name].config):
        assert loaded_linear(engine, name, device)[0].weight.dtype == torch.int32


def test_a_fused_layer_is_left_out_by_the_names_of_its_parts(engine):
    """SGLang has no config for this format."""
    parts = [f"{STEM}.mlp.{name}_proj" for name in ("gate", "up")]
    with engine.start(FORMATS["fbgemm"].config | {"modules_to_not_convert": parts}):
        layer = linear(engine, "MergedColumnParallelLinear", "mlp.gate_up_proj", 256, [384] * 2)
        assert layer.weight.dtype == BF16


def test_shared_experts_of_an_unknown_format_stay_apart_from_the_routed_ones():
    from dgjit.plugins._sglang_layers import DgjitConfig

    assert DgjitConfig.from_config({}).can_fuse_shared_expert()
    assert not DgjitConfig.from_config({"quant_method": "w4afp8"}).can_fuse_shared_expert()


def test_mega_moe_through_deep_gemm(engine, device, monkeypatch):
    from sglang.srt.layers.moe import mega_moe, mega_moe_sm90

    monkeypatch.setattr(deep_gemm._mega_moe, "_has_transformed", False)
    (pairs, exact), (x, ids, weights) = experts.make_linears(False), experts.make_tokens(50)
    names = "w13_weight", "w13_weight_scale_inv", "w2_weight", "w2_weight_scale_inv"
    layer = SimpleNamespace(**dict(zip(names, (part.clone() for pair in pairs for part in pair), strict=True)))
    mega_moe_sm90.build_sm90_mega_moe_experts_weights(layer)
    assert mega_moe_sm90.is_sm90_fp8_mega_moe_available(layer)
    for got, want in zip(layer.mega_l1_weights, experts.in_deep_gemm_order(pairs)[0], strict=True):
        assert_same(got, want)
    sizes = experts.EXPERTS, 50, experts.TOPK, experts.HIDDEN, experts.WIDTH
    buffer = mega_moe._get_mega_moe_symm_buffer(None, *sizes, mma_type="fp8xfp8")
    how = {"hidden_size": experts.HIDDEN, "routed_scaling_factor": 2.5}
    y = mega_moe_sm90.run_sm90_mega_routed(layer, x, ids.int(), weights, buffer, 50, **how)
    assert_same(buffer.topk_weights[:50], 2.5 * weights)
    if device == "cuda":
        assert_close(y, experts.expected_y(exact, False, x, ids, 2.5 * weights), experts.TOLERANCE)
