"""The plugin in vLLM, as its entry point registers it. engine_tests.py has most of the tests."""

import pickle
from contextlib import ExitStack, contextmanager
from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from stand_ins import make_importable

# flash_linear_attention asks the platform for the GPU's name as it is imported, which the one here cannot give.
if make_importable(
    "vllm",
    """vllm._C_stable_libtorch vllm._moe_C_stable_libtorch vllm.vllm_flash_attn vllm.third_party.flash_linear_attention
    vllm.renderers gguf mistral_common xgrammar""",
):
    from vllm import platforms

    # CUDA's platform needs the compiled kernels.
    platforms.builtin_platform_plugins.clear()
    platforms.current_platform.device_type = "cuda" if torch.cuda.is_available() else "cpu"
    platforms.current_platform.dispatch_key = platforms.current_platform.device_type.upper()

from vllm.config import CompilationMode, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear as linear_layers
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as mega
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.model_executor.models.gpt_oss import GptOssModel
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import MLAAttentionImpl

import deep_gemm
import dgjit
import experts
from engine_models import attend, test_a_whole_model_from_safetensors, test_dummy_weights_run  # noqa: F401
from engine_tests import *  # noqa: F403
from engine_tests import BF16, EXPERTS, FORMATS, MAX_TOKENS, STEM, TOPK, linear, load, loaded_linear, write_config
from layer_cases import Experts, assert_best, assert_right, projections, routing, share
from reference import assert_close, assert_same, randn, to_fp8, ue8m0

load_general_plugins()


def group(rank, ranks):
    ends = {"is_first_rank": rank == 0, "is_last_rank": rank == ranks - 1}
    device_group = SimpleNamespace(rank=lambda: rank, size=lambda: ranks)
    return SimpleNamespace(
        rank_in_group=rank, world_size=ranks, device_group=device_group, all_reduce=torch.clone, **ends
    )


def attention_backend(*_, **__):
    def make_impl(*arguments, **keywords):
        scale = arguments[2] if arguments else keywords["scale"]
        return MagicMock(scale=scale, supports_quant_query_input=False, dcp_world_size=1)

    return MagicMock(get_name=lambda: "TRITON_ATTN", get_impl_cls=lambda: make_impl)


def plain_attention(layer, q, k, v, **_):
    return attend(*(each.view(len(each), -1, layer.head_size) for each in (q, k, v)), layer.impl.scale)


def latent_attention(layer, q, latent, k_rope, **_):
    k, v = layer.kv_b_proj(latent)[0].view(len(q), layer.num_heads, -1).split(layer.qk_nope_head_dim, 2)
    return attend(q, torch.cat((k, k_rope.expand(-1, layer.num_heads, -1)), 2), v, layer.scale)


class Vllm:
    name, linear = "vllm", linear_layers

    def __init__(self, folder, device, monkeypatch):
        self.folder, self.device, self.monkeypatch = folder, torch.device(device), monkeypatch
        # Another process would have no stand-ins.
        monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(folder))

    @contextmanager
    def start(self, quantization, rank=0, ranks=1, flag="dgjit", expert_parallel=False, deterministic=False, **fields):
        if quantization != "saved":
            write_config(self.folder, quantization, **fields)
        self.monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(deterministic)))
        self.model_config = ModelConfig(str(self.folder), quantization=flag, skip_tokenizer_init=True)
        # As a worker gets it.
        self.quant_config = pickle.loads(
            pickle.dumps(VllmConfig._get_quantization_config(self.model_config, LoadConfig()))
        )
        self.config = VllmConfig()
        self.config.model_config, self.config.quant_config = self.model_config, self.quant_config
        self.config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
        self.config.parallel_config.enable_expert_parallel = expert_parallel
        places = dict.fromkeys(("_TP", "_EP"), (rank, ranks)) | dict.fromkeys(("_DP", "_PP", "_PCP", "_DCP"), (0, 1))
        for name, place in places.items():
            self.monkeypatch.setattr(parallel_state, name, group(*place))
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

    def run_model(self, ids, load_format="auto"):
        stand_ins = {
            "attention.get_attn_backend": attention_backend,
            "attention.Attention.forward": plain_attention,
            "mla_attention.get_attn_backend": attention_backend,
            "mla_attention.get_mla_prefill_backend": MagicMock(),
            "mla_attention.MLAAttention.forward": latent_attention,
            "mla_attention.MLAAttention.process_weights_after_loading": MagicMock(),
        }
        for name, stand_in in stand_ins.items():
            self.monkeypatch.setattr(f"vllm.model_executor.layers.attention.{name}", stand_in)
        self.config.compilation_config.mode, self.config.compilation_config.custom_ops = CompilationMode.NONE, ["none"]
        self.config.device_config.device, self.config.load_config.load_format = self.device, load_format
        model = get_model(vllm_config=self.config)
        with set_forward_context(None, self.config):
            return model(ids, torch.arange(len(ids)))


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


@pytest.mark.parametrize("name", ["plain", "fp8_blocks", "mxfp4", "int4"])
def test_experts_whose_shares_the_model_widens_as_kimi_k3_does(engine, name, device):
    own, x, logits = Experts(name, 256, 384, device), randn(13, 256), randn(13, EXPERTS, dtype=torch.float32)
    for rank in (0, 3):
        with engine.start(FORMATS[name].config, rank, 4):
            layer = engine.experts(256, 1024, intermediate_size_unpadded=384)
            assert not any(getattr(each, "fill_on_reload", False) for each in layer.parameters())
            engine.load_experts(layer, own.tensors)
            engine.finish(layer)
            assert_right(engine.run_experts(layer, x, logits), own(x, *routing(logits), share(384, rank, 4)), name, 2)


def test_a_decoder_that_reads_the_weights_itself_is_refused(engine):
    with engine.start(FORMATS["fp8_blocks"].config):
        engine.config.kernel_config.monokernel = True
        with pytest.raises(dgjit.UnsupportedError, match=r"^--monokernel reads"):
            linear(engine, "ReplicatedLinear", "a", 256, 256)


def test_the_indexers_top_k(engine, device, monkeypatch):
    def backend(flag="dgjit", named="auto"):
        with engine.start(FORMATS["fp8_blocks"].config, flag=flag):
            engine.config.kernel_config.sparse_indexer_topk_backend = named
            engine.config.kernel_config.enable_jit_warmup = False
            return sparse_attn_indexer.SparseAttnIndexer(None, 128, "ue8m0", 512, 128, 1000, 4000, chosen).topk_backend

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    monkeypatch.setattr(sparse_attn_indexer, "has_deep_gemm", lambda: True)
    logits, chosen = randn(4, 1024, dtype=torch.float32)[:, :1000], integers([[0] * 520] * 4)[:, :512]
    select, starts, zeros = sparse_attn_indexer.get_indexer_topk(backend()), integers([300, 5, 7, 0]), integers([0] * 4)
    assert (backend(flag=None), backend(named="torch")) == ("auto", "torch")
    lengths = integers([699, 700, 0, 1])
    for given in (lengths.view(2, 2), integers([[700], [1]])):
        select(logits, given, 2, chosen.zero_(), 512, 700)
        assert_best(chosen, logits, zeros, lengths)
    select.forward_prefill(logits, starts, starts + lengths, chosen, 512)
    assert_best(chosen, logits, starts, lengths)


def test_stores_to_the_latent_cache(engine, device, monkeypatch):
    """Its backends need compiled kernels, so the layer gets only what the store reads."""
    layer, left = MLAAttention.__new__(MLAAttention), []
    torch.nn.Module.__init__(layer)
    monkeypatch.setattr(MLAAttentionImpl, "__abstractmethods__", ())
    monkeypatch.setattr(
        "vllm._custom_ops.concat_and_cache_mla", lambda *_, kv_cache_dtype, **__: left.append(kv_cache_dtype)
    )
    vars(layer).update(kv_cache_dtype="fp8_ds_mla", kv_lora_rank=512, qk_rope_head_dim=64, _k_scale=randn(1))
    vars(layer).update(impl=object.__new__(MLAAttentionImpl), hisparse_cache=None, use_pcp=False, _k_scale_float=1.0)
    layer.pcp_shard_decode_requests = False
    with engine.start(FORMATS["fp8_blocks"].config):
        engine.quant_config.get_quant_method(layer, "attn")
    rows, slots = randn(5, 576), torch.tensor([70, -1, 3, 127], device=device)
    cache = torch.zeros(2, 64, 656, dtype=torch.uint8, device=device)
    for name in ("fp8_ds_mla", "fp8"):
        layer.update_kv_cache(rows[:, :512], rows[:, None, 512:], cache, slots, None, name, layer._k_scale)
    assert left == ["fp8"]
    expected, kept = torch.zeros_like(cache), rows[[0, 2, 3]]
    parts = *to_fp8(kept[:, :512], power_of_two=True), kept[:, 512:]
    expected.view(128, 656)[[70, 3, 127]] = torch.cat([each.contiguous().view(torch.uint8) for each in parts], 1)
    assert_same(cache, expected)


@pytest.mark.parametrize("name", ["plain", "fp8_blocks"])
def test_a_linear_layer_is_traced_whole(engine, name, device):
    graphs = []
    with engine.start(FORMATS[name].config):
        layer = loaded_linear(engine, name, device)[0]
    torch.compiler.reset()
    torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: [None]))(
        randn(5, 2048)
    )
    assert ("dgjit.gemm" if name == "plain" else "dgjit.linear") in {str(node.target) for node in graphs[0].graph.nodes}


def mega_moe_layer(engine, is_fp4, shared_pairs):
    from vllm.models.glm5next.nvidia.mega_moe import Glm5NextMegaMoEExperts

    sizes = {"num_experts": experts.EXPERTS, "num_local_experts": experts.EXPERTS, "experts_start_idx": 0}
    sizes |= {"top_k": experts.TOPK, "hidden_size": experts.HIDDEN, "intermediate_size": experts.WIDTH}
    sizes |= {"activation": mega.MegaMoEActivation("swiglu", 2.0), "max_num_tokens": 50}
    if not is_fp4:
        count = shared_pairs[1][0].shape[1] // experts.WIDTH if shared_pairs else 0
        return Glm5NextMegaMoEExperts(engine.config, weight_block_size=(128, 128), num_shared_experts=count, **sizes)
    if shared_pairs:
        l1, l2 = (SimpleNamespace(weight=codes, weight_scale=ue8m0(scales)) for codes, scales in shared_pairs)
        sizes["shared_experts"] = SimpleNamespace(gate_up_proj=l1, down_proj=l2)
    return mega.DeepGemmMegaMoEExperts(engine.config, weight_format=mega.MEGA_MOE_MXFP4, **sizes)


def load_mega_moe(layer, is_fp4, pairs, shared_pairs):
    def stored(codes, scales):
        return (
            {"weight": codes} | ({"weight_scale": ue8m0(scales)} if is_fp4 else {"weight_scale_inv": scales})
        ).items()

    for stem, shard_ids, pair in zip(("w13", "w2"), (("w1", "w3"), ("w2",)), pairs, strict=True):
        for (suffix, tensor), expert in product(stored(*pair), range(experts.EXPERTS)):
            parameter = getattr(layer, name := f"{stem}_{suffix}")
            for shard_id, shard in zip(shard_ids, tensor[expert].cpu().chunk(len(shard_ids)), strict=True):
                parameter.weight_loader(parameter, shard, name, shard_id, expert)
    stems = (("w1", "w3"), ("w2",)) if is_fp4 else (("gate_proj", "up_proj"), ("down_proj",))
    for names, pair in zip(stems, shared_pairs, strict=False):
        for suffix, tensor in stored(*pair):
            for name, shard in zip(names, tensor.cpu().chunk(len(names)), strict=True):
                layer.load_shared_expert_weight(f"mlp.shared_experts.{name}.{suffix}", shard)
    layer.process_weights_after_loading() if is_fp4 else layer.finalize_block_fp8_weights()


def stage_tokens(x, weights, ids, codes, scales, *_, shared_x_sf, shared_block_m, **__):
    """In place of vLLM's Triton kernel."""
    if shared_x_sf is not None:
        assert shared_x_sf.shape[1] == scales.shape[1] and len(shared_x_sf) >= shared_block_m >= len(x)
    for destination, part in zip((codes, scales), to_fp8(x), strict=True):
        destination.copy_(part)


@pytest.mark.parametrize("shared_count", [0, 2])
@pytest.mark.parametrize("is_fp4", [True, False])
def test_mega_moe_through_deep_gemm(engine, device, monkeypatch, is_fp4, shared_count):
    from vllm.utils import deep_gemm as wrapper

    pairs, exact = experts.make_linears(is_fp4)
    shared_pairs, shared_exact = experts.make_shared(is_fp4, shared_count) if shared_count else ((), None)
    monkeypatch.setattr(deep_gemm._mega_moe, "_has_transformed", False)
    monkeypatch.setattr(wrapper, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(mega.current_platform, "is_device_capability", lambda wanted, **_: wanted == 90)
    monkeypatch.setattr(mega, "get_ep_group", lambda: SimpleNamespace(device_group=None, world_size=1))
    monkeypatch.setattr(mega.DeepGemmMegaMoEExperts, "_symm_buffers", {})
    monkeypatch.setattr(mega.DeepGemmMegaMoEExperts, "_synchronize_first_launch", lambda self: None)
    if device == "cpu":
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(mega, "prepare_megamoe_inputs", stage_tokens)
    with engine.start(None, flag=None):
        layer = mega_moe_layer(engine, is_fp4, shared_pairs)
        load_mega_moe(layer, is_fp4, pairs, shared_pairs)

    assert layer.num_shared_experts == shared_count
    relayout = deep_gemm.relayout_fp4_weights_for_sm90_mega_moe if is_fp4 else torch.clone
    for (codes, scales), want in zip(
        (layer.l1_weights, layer.l2_weights), experts.in_deep_gemm_order(pairs), strict=True
    ):
        assert_same(codes, relayout(want[0]))
        assert_same(scales, want[1])
    x, ids, weights = experts.make_tokens(50)
    routed = experts.expected_y(exact, False, x, ids, weights, 2.0)
    experts.give_routed_result(monkeypatch, routed)
    shared = experts.expected_shared(shared_exact, x, 2.0) if shared_count else 0
    assert_close(layer(x, weights, ids), routed + shared, experts.TOLERANCE)
