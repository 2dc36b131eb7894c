"""What the vLLM and SGLang plugins must both do, through the engine's own config, layer classes and weight loaders.

The `engine` fixture of each one's test file drives it. Ranks run one after another, with no collective.
"""

import json
import logging

import pytest
import torch
from transformers import AutoConfig

import dgjit
from checkpoints import BF16, F32
from layer_cases import EXPERTS, TOPK, Experts, assert_right, gpt_oss, projections, routing, share
from reference import assert_same, randn
from saved import FORMATS, OF_EXPERTS, fp8, gpt_oss_experts, uneven

HIDDEN, WIDTH, HEAD, HEADS, MAX_TOKENS = 256, 384, 64, 4, 16
STEM = "model.layers.0"
RANKS = [(0, 1), (0, 2), (1, 2)]


def write_config(folder, quantization, kind="qwen3_moe", **fields):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "head_dim": HEAD}
    counts = {"num_attention_heads": HEADS, "num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 1024}
    counts |= {"num_experts": EXPERTS, "num_experts_per_tok": TOPK, "norm_topk_prob": True}
    config = AutoConfig.for_model(kind, **sizes | counts | fields).to_dict() | {"dtype": "bfloat16"}
    names = {"qwen3_moe": "Qwen3Moe", "gpt_oss": "GptOss", "deepseek_v3": "DeepseekV3"}
    config["architectures"] = [f"{names[kind]}ForCausalLM"]
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )


def load(layer, tensors, shard_ids):
    """As models' `load_weights` do. `shard_ids` has each projection's, or None."""
    for key, tensor in tensors.items():
        projection, _, name = key.partition(".")
        parameter, shard_id = getattr(layer, name), shard_ids[projection]
        parameter.weight_loader(parameter, tensor.cpu(), *([] if shard_id is None else [shard_id]))


def linear(engine, kind, name, *sizes, **keywords):
    return getattr(engine.linear, kind)(
        *sizes, quant_config=engine.quant_config, prefix=f"{STEM}.{name}", **{"bias": False} | keywords
    )


@pytest.fixture
def log(engine, monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger(f"{engine.name}.dgjit"), "info", lines.append)
    return lines


@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers_on_each_rank(engine, name, device, log):
    """Halves of WIDTH cut blocks of 128, both ranks hold the one key-value head, and 320 rows end inside a block."""
    fused = {"q": (HEADS * HEAD, HIDDEN), "k": (HEAD, HIDDEN), "v": (HEAD, HIDDEN)}
    cases = {
        "qkv": projections(name, fused, device),
        "gate_up": projections(name, {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN)}, device),
        "down": projections(name, {"down": (HIDDEN, WIDTH)}, device),
        "whole": projections(name, {"whole": (320, HIDDEN)}, device),
    }
    shard_ids = {"q": "q", "k": "k", "v": "v", "gate": 0, "up": 1, "down": None, "whole": None}
    x, inner, bias = randn(5, HIDDEN), randn(5, WIDTH), randn(320)
    cases["whole"][0]["whole.bias"] = bias
    for rank, ranks in RANKS:
        with engine.start(FORMATS[name].config, rank, ranks):
            layers = {
                "qkv": linear(engine, "QKVParallelLinear", "self_attn.qkv_proj", HIDDEN, HEAD, HEADS, 1),
                "gate_up": linear(engine, "MergedColumnParallelLinear", "mlp.gate_up_proj", HIDDEN, [WIDTH] * 2),
                "down": linear(engine, "RowParallelLinear", "mlp.down_proj", WIDTH, HIDDEN, reduce_results=False),
                "whole": linear(engine, "ReplicatedLinear", "self_attn.q_a_proj", HIDDEN, 320, bias=True),
            }
            for key, layer in layers.items():
                load(layer, cases[key][0], shard_ids)
            engine.finish(*layers.values())
            (q, k, v), gate_up, [down], [whole] = (exact for _, exact in cases.values())
            own = share(WIDTH, rank, ranks)
            expected = {
                "qkv": x.double() @ torch.cat((q[share(len(q), rank, ranks)], k, v)).T,
                "gate_up": x.double() @ torch.cat([each[own] for each in gate_up]).T,
                "down": inner[:, own].double() @ down[:, own].T,
                "whole": x.double() @ whole.T + bias,
            }
            for key, layer in layers.items():
                assert_right(layer(inner[:, own] if key == "down" else x)[0], expected[key], name)
        line = log.pop()
        assert not log and "linears: " in line and "keeps" not in line


@pytest.mark.parametrize("name", sorted(OF_EXPERTS.keys() - {"gptq_reordered"}))
def test_expert_layers_on_each_rank(engine, name, device, log):
    experts, x, logits = Experts(name, HIDDEN, WIDTH, device), randn(13, HIDDEN), randn(13, EXPERTS, dtype=F32)
    for rank, ranks, by_expert in [*((*each, False) for each in RANKS), (1, 2, True)]:
        with engine.start(OF_EXPERTS[name].config, rank, ranks, expert_parallel=by_expert):
            layer = engine.experts(HIDDEN, WIDTH)
            engine.load_experts(layer, experts.tensors)
            engine.finish(layer)
            y = engine.run_experts(layer, x, logits)
        own = (
            {"held": range(EXPERTS)[share(EXPERTS, rank, ranks)]}
            if by_expert
            else {"columns": share(WIDTH, rank, ranks)}
        )
        assert_right(y, experts(x, *routing(logits), **own), name, 2)
        assert "expert layers: 1" in log[-1] and "keeps" not in log[-1]


def test_grouped_routing_with_a_bias_and_a_factor(engine, device):
    experts, x = Experts("int4", HIDDEN, WIDTH, device), randn(13, HIDDEN)
    logits, bias = randn(13, EXPERTS, dtype=F32), randn(EXPERTS, dtype=F32) / 4
    with engine.start(FORMATS["int4"].config):
        grouping = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1, "scoring_func": "sigmoid"}
        layer = engine.experts(HIDDEN, WIDTH, grouping, bias, routed_scaling_factor=2.5)
        engine.load_experts(layer, experts.tensors)
        engine.finish(layer)
        y = engine.run_experts(layer, x, logits)
    ranks = (logits.sigmoid() + bias).view(13, 2, 4)
    ranks[range(13), ranks.topk(2).values.sum(2).argmin(1)] = -torch.inf
    ids = ranks.flatten(1).topk(TOPK).indices
    scores = logits.sigmoid().gather(1, ids)
    assert_right(y, experts(x, ids, 2.5 * scores / scores.sum(1, keepdim=True)), "int4", 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_gpt_oss_experts_whose_last_rank_is_padded(engine, device, ranks):
    """The last of four has only padding."""
    (tensors, exact), x, logits = (
        gpt_oss_experts(EXPERTS, HIDDEN, 160, device),
        randn(9, HIDDEN),
        randn(9, EXPERTS, dtype=F32),
    )
    y = 0
    for rank in range(ranks):
        config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
        with engine.start(config, rank, ranks, kind="gpt_oss", intermediate_size=160, num_local_experts=EXPERTS):
            layer = engine.gpt_oss_experts(HIDDEN, 160, tensors)
            engine.finish(layer)
            y += engine.run_experts(layer, x, logits).double()
    assert_right(y, gpt_oss(tensors, exact, x, *routing(logits)), "mxfp4", 2)


def loaded_linear(engine, name, device, leaf="mlp.down_proj", without=None):
    tensors, [exact] = projections(name, {"a": (HIDDEN, 2048)}, device)
    layer = linear(engine, "RowParallelLinear", leaf, 2048, HIDDEN)
    load(layer, {key: tensor for key, tensor in tensors.items() if key != without}, {"a": None})
    engine.finish(layer)
    return layer, tensors, exact


def test_a_layer_that_the_config_leaves_out_has_16_bit_weights(engine, device):
    config = FORMATS["fp8_blocks"].config | {"modules_to_not_convert": [f"{STEM}.mlp.down_proj"]}
    with engine.start(config):
        (layer, _, exact), x = loaded_linear(engine, "plain", device), randn(3, 2048)
        assert_right(layer(x)[0], x.double() @ exact.T, "plain")
        with pytest.raises(
            dgjit.InvalidError, match=r"weight is torch.bfloat16 in the checkpoint: must be torch.float8"
        ):
            loaded_linear(engine, "plain", device, "self_attn.o_proj")


def test_scales_of_blocks_load_under_the_name_that_deepseek_v41_gives_them(engine, device):
    (tensors, [exact]), x = projections("fp8_blocks_of_32", {"a": (HIDDEN, WIDTH)}, device), randn(3, WIDTH)
    with engine.start(FORMATS["fp8_blocks_of_32"].config):
        layer = linear(engine, "RowParallelLinear", "mlp.down_proj", WIDTH, HIDDEN)
        load(layer, {key.removesuffix("_inv"): tensor for key, tensor in tensors.items()}, {"a": None})
        engine.finish(layer)
        assert_right(layer(x)[0], x.double() @ exact.T, "fp8_blocks_of_32")


def test_missing_scales_other_blocks_and_updates_are_refused(engine, device):
    with engine.start(FORMATS["fp8_blocks"].config):
        with pytest.raises(dgjit.InvalidError, match=r"down_proj.weight_scale_inv is missing"):
            loaded_linear(engine, "fp8_blocks", device, without="a.weight_scale_inv")
        with pytest.raises(dgjit.InvalidError, match="the config means 16 for each 128 rows"):
            loaded_linear(engine, "fp8_blocks_of_32", device)
        layer, tensors, _ = loaded_linear(engine, "fp8_blocks", device)
        with pytest.raises(dgjit.UnsupportedError, match="weights cannot be updated"):
            load(layer, tensors, {"a": None})
        experts, layer = Experts("fp8_blocks", HIDDEN, WIDTH, device), engine.experts(HIDDEN, WIDTH)
        del experts.tensors["5.up_proj.weight_scale_inv"]
        engine.load_experts(layer, experts.tensors)
        with pytest.raises(dgjit.InvalidError, match="w13_weight_scale_inv is missing from the checkpoint, in part"):
            engine.finish(layer)


@pytest.mark.parametrize("name", sorted(OF_EXPERTS.keys() - {"gptq_reordered"}))
def test_experts_that_the_checkpoint_lacks_are_refused(engine, name, device):
    tensors = Experts(name, HIDDEN, WIDTH, device).tensors

    def loaded(without):
        with engine.start(OF_EXPERTS[name].config):
            layer = engine.experts(HIDDEN, WIDTH)
            engine.load_experts(layer, {key: each for key, each in tensors.items() if f"{without}." not in f"{key}."})
            engine.finish(layer)
        return next(module.dgjit for module in layer.modules() if hasattr(module, "dgjit"))

    cases = {"5.up_proj": "w13", "0.down_proj": "w2", "down_proj": "w2"}
    unused = ("input_scale", "input_global_scale", "weight_shape", "g_idx")
    cases |= {key: "w13" for key in tensors if key.startswith("3.up") and not key.endswith(unused)}
    for without, matrix in cases.items():
        with pytest.raises(dgjit.InvalidError, match=rf"experts\.{matrix}_\w+ is missing from the checkpoint, in part"):
            loaded(without)
    empty = loaded(without="proj")
    with pytest.raises(dgjit.InvalidError, match=r"mlp\.experts has no weights"):
        empty(randn(3, HIDDEN), *routing(randn(3, EXPERTS, dtype=F32)))


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"plain"}))
def test_projections_that_the_checkpoint_lacks_are_refused(engine, name, device):
    """A layer with none may be one that the model never runs."""
    tensors, _ = projections(name, {"gate": (WIDTH, HIDDEN)}, device)
    with engine.start(FORMATS[name].config):
        empty, half = (
            linear(engine, "MergedColumnParallelLinear", "mlp.gate_up_proj", HIDDEN, [WIDTH] * 2) for _ in range(2)
        )
        engine.finish(empty)
        with pytest.raises(dgjit.InvalidError, match=r"mlp\.gate_up_proj has no weights"):
            empty(randn(3, HIDDEN))
        load(half, tensors, {"gate": 0})
        with pytest.raises(dgjit.InvalidError, match=r"gate_up_proj\.\w+ is missing from the checkpoint, in part"):
            engine.finish(half)


def test_a_checkpoint_that_stores_projections_fused(engine, device):
    stored, x = fp8(uneven(2 * WIDTH, HIDDEN, device), (128, 128)), randn(3, HIDDEN)
    with engine.start(FORMATS["fp8_blocks"].config, 1, 2):
        layer = linear(engine, "MergedColumnParallelLinear", "mlp.gate_up_proj", HIDDEN, [WIDTH] * 2)
        load(layer, {f"a.{key}": tensor for key, tensor in stored.tensors.items()}, {"a": None})
        engine.finish(layer)
        own = stored.read().exact.view(2, 2, -1, HIDDEN)[:, 1].flatten(0, 1)
        assert_right(layer(x)[0], x.double() @ own.T, "fp8_blocks")


def test_what_dgjit_does_not_serve_stays_with_the_engine(engine, monkeypatch):
    with engine.start(FORMATS["fp8_blocks"].config):
        chooser, layer = engine.quant_config.get_quant_method, linear(engine, "ReplicatedLinear", "a", HIDDEN, HIDDEN)
        assert type(engine.quant_config).__name__ == "Fp8Config"
        monkeypatch.setattr(type(engine.quant_config), "get_quant_method", lambda config, layer, prefix: prefix)
        assert chooser(layer, "self_attn.kv_b_proj") == "self_attn.kv_b_proj"
        assert chooser(torch.nn.Embedding(1, 1), "embed_tokens") == "embed_tokens"
        assert "keeps linears (attention reads their weights): 1" in str(chooser.report)


def test_experts_that_nobody_serves_are_refused_by_name(engine):
    config = FORMATS["gptq_reordered"].config | {"quant_method": "unheard_of"}
    with (
        engine.start(config),
        pytest.raises(dgjit.UnsupportedError, match=r"mlp\.experts: quant_method = 'unheard_of'"),
    ):
        engine.experts(HIDDEN, WIDTH)


def test_without_the_flag_nothing_changes(engine):
    with engine.start(FORMATS["fp8_blocks"].config, flag=None):
        assert "get_quant_method" not in vars(engine.quant_config)


def test_another_version_is_refused_unless_allowed(engine, monkeypatch):
    monkeypatch.setattr(f"{engine.name}.__version__", "9.9.9")
    with engine.start(FORMATS["fp8_blocks"].config, flag=None):
        pass
    with pytest.raises(Exception, match=r"and this is 9\.9\.9\. Install that version"), engine.start(None):
        pass
    monkeypatch.setenv("DG_ALLOW_UNTESTED_ENGINE", "1")
    with pytest.warns(match="check the results"), engine.start(None):
        pass


def test_the_deterministic_mode_is_batch_invariant(engine, device):
    with engine.start(FORMATS["int4"].config, deterministic=True):
        (layer, _, _), x = loaded_linear(engine, "int4", device), randn(MAX_TOKENS, 2048)
        assert layer.dgjit.options.batch_invariant
        if device == "cuda":
            assert_same(layer(x[3:4])[0], layer(x)[0][3:4])


def test_layers_are_captured_and_compiled(engine, on_gpu, device):
    x, logits, graph = randn(7, 2048), randn(7, EXPERTS, dtype=BF16), torch.cuda.CUDAGraph()
    with engine.start(FORMATS["fp8_blocks"].config):
        first, layer = loaded_linear(engine, "fp8_blocks", device)[0], engine.experts(HIDDEN, WIDTH)
        engine.load_experts(layer, Experts("fp8_blocks", HIDDEN, WIDTH, device).tensors)
        engine.finish(layer)
        engine.run_experts(layer, first(x)[0], logits)
        with torch.cuda.graph(graph):
            y = engine.run_experts(layer, first(x)[0], logits)
        x.copy_(randn(7, 2048))
        graph.replay()
        assert_same(y, engine.run_experts(layer, first(x)[0], logits))
        assert_same(torch.compile(first, fullgraph=True, dynamic=True, backend="aot_eager")(x)[0], first(x)[0])
