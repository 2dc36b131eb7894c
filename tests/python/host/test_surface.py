"""The names and signatures that engines rely on, and the helpers that need no GPU."""

import importlib
import inspect

import pytest
import torch

import deep_gemm
import dgjit
from reference import E4M3, assert_same, from_fp4, to_fp4, to_fp8, ue8m0x4

RECIPES = "recipe=None recipe_a=None recipe_b=None compiled_dims disable_ue8m0_cast=False"
PSUM = "use_psum_layout=False ensure_zero_padding=True"
PSUM_HINT = f"{PSUM} expected_m_for_psum_layout=None"
RAGGED = "q kv weights cu_seq_len_k_start cu_seq_len_k_end clean_logits=True max_seqlen_k=0"
PAGED = "q kv_cache weights context_lens block_table schedule_meta max_context_len clean_logits=True"
OVERLAP = "enable_overlap=False max_block_n=256 signal=None"
MEGA_MOE = (
    "y l1_weights l2_weights sym_buffer cumulative_local_expert_recv_stats=None recipe={} activation=swiglu "
    "activation_clamp=None fast_math=True"
)
LAYOUTS = ["nt", "nn", "tn", "tt"]
FP8 = ["fp8", "fp8_fp4"]

OPERATORS = {
    **{f"{fp8}_gemm_{layout}": f"a b d c=None {RECIPES}" for fp8 in FP8 for layout in LAYOUTS},
    **{f"m_grouped_{fp8}_gemm_nt_contiguous": f"a b d grouped_layout {RECIPES} {PSUM_HINT}" for fp8 in FP8},
    **{f"m_grouped_{fp8}_gemm_nn_contiguous": f"a b d grouped_layout {RECIPES} {PSUM}" for fp8 in FP8},
    **{f"m_grouped_{fp8}_gemm_nt_masked": f"a b d masked_m expected_m {RECIPES} {OVERLAP}" for fp8 in FP8},
    "fp8_m_grouped_gemm_nt_masked": f"a b d masked_m expected_m {RECIPES} {OVERLAP}",
    "k_grouped_fp8_gemm_nt_contiguous": (
        "a b d ks_cpu grouped_layout c=None recipe=(1,1,128) compiled_dims use_psum_layout=False"
    ),
    "fp8_gemm_nt_skip_head_mid": "a b d head_splits recipe=None compiled_dims disable_ue8m0_cast=False",
    **{f"bf16_gemm_{layout}": "a b d c=None compiled_dims" for layout in LAYOUTS},
    **{f"m_grouped_bf16_gemm_{x}_contiguous": f"a b d grouped_layout compiled_dims {PSUM_HINT}" for x in LAYOUTS[:2]},
    "m_grouped_bf16_gemm_nt_masked": "a b d masked_m expected_m compiled_dims",
    "bf16_m_grouped_gemm_nt_masked": "a b d masked_m expected_m compiled_dims",
    "k_grouped_bf16_gemm_tn_contiguous": "a b d ks_cpu grouped_layout c=None compiled_dims use_psum_layout=False",
    **{f"cublaslt_gemm_{layout}": "a b d c=None" for layout in LAYOUTS},
    "einsum": "expr a b d c=None use_cublaslt=False",
    "fp8_einsum": "expr a b d c=None recipe=(1,128,128) use_128x4_sfd_layout=False",
    "fp8_mqa_logits": RAGGED,
    "fp8_fp4_mqa_logits": f"{RAGGED} logits_dtype=torch.float32 schedule_meta=None",
    "fp8_fp4_mqa_logits_legacy": f"{RAGGED} logits_dtype=torch.float32 schedule_meta=None",
    "get_mqa_logits_metadata_legacy": "cu_seq_len_k_start cu_seq_len_k_end num_kv_tokens num_heads",
    "get_paged_mqa_logits_metadata": "context_lens block_kv num_sms indices=None",
    "fp8_paged_mqa_logits": f"{PAGED} indices=None",
    "fp8_fp4_paged_mqa_logits": f"{PAGED} logits_dtype=torch.float32 indices=None",
    "tf32_hc_prenorm_gemm": "a b d sqr_sum num_splits=None",
    "get_token_alignment_for_mega_moe": "",
    "get_symm_buffer_for_mega_moe": (
        "group num_experts num_max_tokens_per_rank num_topk hidden intermediate_hidden use_fp8_dispatch=None "
        "mma_type=fp8xfp4 activation=swiglu num_shared_experts=None later_keywords"
    ),
    "transform_weights_for_mega_moe": "l1_weights l2_weights activation=swiglu",
    "fp8_fp4_mega_moe": MEGA_MOE.format("(1,1,32)")
    + " shared_l1_weights=None shared_l2_weights=None num_tokens_for_block_m=None"
    + " activation_alpha=1.0 activation_beta=0.0",
    "mega_moe_pre_dispatch_sm90": (
        "x topk_idx topk_weights buf_x buf_x_sf buf_topk_idx buf_topk_weights num_tokens group_size=128 "
        "routed_scaling_factor=1.0"
    ),
    "get_block_m_for_mega_moe": "num_ranks num_experts num_max_tokens_per_rank num_tokens num_topk mma_type",
    "requantize_fp8_weights_for_sm90_mega_moe": "weights is_sf_transposed_for_utccp=False",
    "relayout_fp4_weights_for_sm90_mega_moe": "w",
    "transform_fp4_sf_for_sm90_mega_moe": "sf w=None",
    "transform_fp8_block_sf_for_sm90_mega_moe": "w sf is_l1",
    "fp8_mega_moe": MEGA_MOE.format("(128,128,128)"),
    **{f"get_{setting}": "" for setting in ["num_sms", "pdl", "tc_util", "compile_mode", "deterministic_algorithms"]},
    "use_deterministic_algorithms": "enabled",
    "set_num_sms": "new_num_sms",
    "set_pdl": "new_enable_pdl",
    "set_tc_util": "new_tc_util",
    "set_compile_mode": "new_compile_mode",
    "set_ignore_compile_dims": "new_value",
    "set_block_size_multiple_of": "new_value",
}
LAYOUT_HELPERS = {
    "transform_sf_into_required_layout": (
        "sf mn k recipe num_groups=None is_sfa=None disable_ue8m0_cast=False psum_layout=None"
    ),
    "get_tma_aligned_size": "n element_size",
    "get_mn_major_tma_aligned_tensor": "sf",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": "sf psum_layout=None",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor": (
        "sf grouped_layout ks_cpu gran_k k_alignment=128 use_psum_layout=False"
    ),
    **{f"get_{axes}_alignment_for_contiguous_layout": "" for axes in ["m", "k", "mk"]},
    "set_mk_alignment_for_contiguous_layout": "new_value",
    "get_theoretical_mk_alignment_for_contiguous_layout": "expected_m=None num_groups=None",
}
MATH_HELPERS = {
    "ceil_div": "x y",
    "align": "x y",
    "ceil_to_ue8m0": "x",
    "pack_ue8m0_to_int": "x",
    "per_token_cast_to_fp8": "x use_ue8m0 gran_k=128 use_packed_ue8m0=False",
    "per_token_cast_to_fp4": "x use_ue8m0 gran_k=128 use_packed_ue8m0=False",
    "per_block_cast_to_fp8": "x use_ue8m0 gran_k=128",
    "per_channel_cast_to_fp8": "x use_ue8m0 gran_k=128",
    "per_custom_dims_cast_to_fp8": "x dims use_ue8m0",
    "cast_back_from_fp4": "packed sf gran_k=128 use_packed_ue8m0=False",
    "transpose_packed_fp4": "a",
}


def signature(function):
    return " ".join(
        name if given.default is given.empty or name == "compiled_dims" else f"{name}={given.default}".replace(" ", "")
        for name, given in inspect.signature(function).parameters.items()
    )


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("deep_gemm", OPERATORS | LAYOUT_HELPERS | MATH_HELPERS),
        ("deep_gemm.utils", LAYOUT_HELPERS | MATH_HELPERS),
        ("deep_gemm.utils.layout", LAYOUT_HELPERS),
        ("deep_gemm.utils.math", MATH_HELPERS),
    ],
)
def test_signatures_are_deepgemms(module, expected):
    found = importlib.import_module(module)
    assert {name: signature(getattr(found, name)) for name in expected} == expected


def test_probing_finds_no_other_function():
    public = {name for name, value in vars(deep_gemm).items() if inspect.isfunction(value)}
    assert public == set(OPERATORS | LAYOUT_HELPERS | MATH_HELPERS)


def test_signatures_are_sglangs():
    assert signature(dgjit.moe_fused_gate) == (
        "scores bias topk scoring_func=sigmoid num_fused_shared_experts=0 renormalize=True routed_scaling_factor=1.0 "
        "apply_routed_scaling_factor_on_output=False num_expert_group=1 topk_group=1 moe_softcapping=0.0 "
        "bias_alt=None input_ids=None bias_alt_token_id=None num_token_non_padded=None dp_real_rows=None "
        "renormalize_epsilon=0.0 packed_out=None sqrtsoftplus_log1p=False"
    )
    assert signature(dgjit.fused_store_cache) == "input cache indices page_size type layout=v4 freqs_cis=None"


def test_settings():
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128
    deep_gemm.set_mk_alignment_for_contiguous_layout(32)
    assert deep_gemm.get_m_alignment_for_contiguous_layout() == deep_gemm.get_k_alignment_for_contiguous_layout() == 32
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(8, 256) == 128
    deep_gemm.set_tc_util(80)
    deep_gemm.set_ignore_compile_dims(True)
    deep_gemm.set_block_size_multiple_of((64, 16))
    assert (deep_gemm.get_tc_util(), deep_gemm.get_pdl(), deep_gemm.get_compile_mode()) == (80, False, 0)


def test_sizes():
    assert [deep_gemm.get_tma_aligned_size(n, size) for n, size in [(0, 4), (5, 4), (5, 1), (16, 2)]] == [0, 8, 16, 16]
    assert (dgjit.kv_page_bytes("flashmla", 64), dgjit.kv_page_bytes("indexer", 64)) == (37440, 8448)


def test_ue8m0():
    x = torch.tensor([0, 1e-40, 0.3, -0.5, 1.0000001, 3e38])
    assert deep_gemm.ceil_to_ue8m0(x).log2().tolist() == [-126, -126, -1, -1, 1, 127]
    assert deep_gemm.pack_ue8m0_to_int(torch.tensor([[1, 2, 4, 0.5, 1]])).tolist() == [[0x7E81807F, 0x7F]]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("shape", [(1, 2), (130, 200), (256, 128)])
def test_casts_of_host_tensors(shape, power_of_two):
    x = torch.randn(shape).bfloat16()
    for actual, expected in [
        (deep_gemm.per_token_cast_to_fp8(x, power_of_two, 64), to_fp8(x, (1, 64), power_of_two)),
        (deep_gemm.per_block_cast_to_fp8(x, power_of_two), to_fp8(x, (128, 128), power_of_two)),
        (deep_gemm.per_channel_cast_to_fp8(x, power_of_two), to_fp8(x, (128, 1), power_of_two)),
        (deep_gemm.per_token_cast_to_fp4(x, power_of_two, 32), to_fp4(x, 32, power_of_two)),
    ]:
        assert_same(actual[0], expected[0])
        assert_same(actual[1], expected[1])


def test_a_scale_for_each_index_of_custom_dims():
    x = torch.randn(3, 5, 64)
    values, scales = deep_gemm.per_custom_dims_cast_to_fp8(x, (0, 1), False)
    expected_values, expected_scales = to_fp8(x, (1, 64))
    assert values.dtype == E4M3
    assert_same(values, expected_values)
    assert_same(scales, expected_scales[..., 0])


def test_fp4_comes_back_and_transposes():
    x = torch.randn(6, 160)
    values, scales = deep_gemm.per_token_cast_to_fp4(x, True, 32, use_packed_ue8m0=True)
    assert_same(scales, ue8m0x4(to_fp4(x)[1]))
    assert torch.equal(deep_gemm.cast_back_from_fp4(values, scales, 32, True), from_fp4(to_fp4(x)).float())
    unscaled = deep_gemm.cast_back_from_fp4(values, torch.ones(6, 2))
    transposed = deep_gemm.transpose_packed_fp4(values)
    assert transposed.dtype == torch.int8
    assert torch.equal(deep_gemm.cast_back_from_fp4(transposed, torch.ones(160, 1)), unscaled.T)
