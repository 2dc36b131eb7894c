/* The binary interface that built programs rely on: symbols and their types, struct layouts, and constants.
 * Nothing here may change. What a release adds must be added here, and raises DG_ABI_VERSION. */
#include "base/arith.h"
#include "dgjit/dgjit.h"
#include "support/scratch.h"
#include "support/test.h"

#include <dlfcn.h>
#include <glob.h>
#include <regex.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
    const char *name;
    bool unchanged;
    size_t bytes; /* Of a member. */
} pin;

typedef int (*all_gather)(void *, const void *, void *, uint64_t);
typedef void *(*get_workspace)(void *, uint64_t);
typedef void (*log_callback)(void *, int32_t, const char *);

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-sizeof-expression): the arguments are names and types
// clang-format off
#define HAS_TYPE(value, type) __builtin_types_compatible_p(__typeof__(value), type)
#define CONSTANT(name, value) {#name, name == value}
#define FUNCTION(name, result, ...) {#name, HAS_TYPE(name, result(__VA_ARGS__))}
#define OPERATOR(name, args) FUNCTION(name, int32_t, dg_context *, const args *, const dg_queue *)
#define AT(offset, type, name) \
    {#name, offsetof(pinned, name) == offset && HAS_TYPE(((pinned *)NULL)->name, type), sizeof(type)}
#define STRUCT(name, bytes, ...) \
    do { \
        typedef name pinned; \
        expect_struct(#name, sizeof(pinned), bytes, (const pin[]){__VA_ARGS__, {0}}, &names); \
    } while (0)
// NOLINTEND(bugprone-macro-parentheses,bugprone-sizeof-expression)

static const pin functions[] = {
    FUNCTION(dg_abi_version, uint32_t, void),
    FUNCTION(dg_version, const char *, void),
    FUNCTION(dg_status_name, const char *, int32_t),
    FUNCTION(dg_last_error, const char *, void),
    FUNCTION(dg_set_log_callback, int32_t, log_callback, void *),
    FUNCTION(dg_context_create, int32_t, const dg_context_options *, dg_context **),
    FUNCTION(dg_context_destroy, void, dg_context *),
    FUNCTION(dg_workspace_size, int32_t, dg_context *, int32_t, const void *, const dg_queue *, uint64_t *),
    FUNCTION(dg_prepare, int32_t, dg_context *, int32_t, const void *, int64_t, int64_t),
    FUNCTION(dg_prepare_call, int32_t, dg_context *, const char *),
    OPERATOR(dg_moe_gate, dg_moe_gate_args),
    OPERATOR(dg_moe_router, dg_moe_router_args),
    OPERATOR(dg_gemm, dg_gemm_args),
    OPERATOR(dg_batch_reduce_gemm, dg_gemm_args),
    OPERATOR(dg_batched_gemm, dg_gemm_args),
    OPERATOR(dg_grouped_gemm, dg_grouped_gemm_args),
    OPERATOR(dg_mqa_logits, dg_mqa_logits_args),
    OPERATOR(dg_paged_mqa_logits, dg_paged_mqa_logits_args),
    OPERATOR(dg_topk_logits, dg_topk_logits_args),
    OPERATOR(dg_hc_prenorm_gemm, dg_hc_prenorm_gemm_args),
    FUNCTION(dg_kernel_get, int32_t, dg_context *, const dg_kernel_args *, dg_kernel **),
    FUNCTION(dg_tensor_map_encode, int32_t, dg_context *, const dg_tensor_map_args *, dg_tensor_map *),
    OPERATOR(dg_launch, dg_launch_args),
    OPERATOR(dg_kv_store, dg_kv_store_args),
    FUNCTION(dg_kv_page_bytes, int64_t, int32_t, int32_t),
    FUNCTION(dg_moe_buffer_layout, int32_t, const dg_moe_shape *, dg_moe_layout *),
    OPERATOR(dg_moe_load_tokens, dg_moe_load_tokens_args),
    OPERATOR(dg_moe_layer, dg_moe_layer_args),
    OPERATOR(dg_moe_dispatch, dg_moe_exchange_args),
    OPERATOR(dg_moe_combine, dg_moe_exchange_args),
    OPERATOR(dg_linear, dg_linear_args),
    OPERATOR(dg_mega_moe, dg_mega_moe_args),
    OPERATOR(dg_moe_transform_weights, dg_moe_transform_weights_args),
    FUNCTION(dg_moe_check, int32_t, dg_context *, const void *, const dg_queue *, dg_moe_failure *),
    FUNCTION(dg_moe_reset, int32_t, dg_context *, void *, const dg_queue *),
    FUNCTION(dg_moe_group_create, int32_t, dg_context *, const dg_moe_shape *, int32_t, all_gather, void *, dg_moe_group **),
    FUNCTION(dg_moe_group_buffers, void *const *, const dg_moe_group *),
    FUNCTION(dg_moe_group_destroy, void, dg_moe_group *, all_gather, void *),
    OPERATOR(dg_quantize, dg_quantize_args),
    OPERATOR(dg_swiglu_quantize, dg_swiglu_quantize_args),
    OPERATOR(dg_rms_norm, dg_rms_norm_args),
    OPERATOR(dg_transform_scales, dg_transform_scales_args),
    OPERATOR(dg_pack_fp4, dg_pack_fp4_args),
    FUNCTION(dg_packed_format, int32_t, const dg_pack_weights_args *, dg_weights_format *, uint64_t *),
    OPERATOR(dg_pack_weights, dg_pack_weights_args),
};

static const pin constants[] = {
    CONSTANT(DG_OK, 0), CONSTANT(DG_INVALID, 1), CONSTANT(DG_UNSUPPORTED, 2), CONSTANT(DG_UNAVAILABLE, 3),
    CONSTANT(DG_COMPILE_FAILED, 4), CONSTANT(DG_CUDA_FAILED, 5), CONSTANT(DG_OUT_OF_MEMORY, 6), CONSTANT(DG_NONE, 0),
    CONSTANT(DG_FP32, 1), CONSTANT(DG_BF16, 2), CONSTANT(DG_FP16, 3), CONSTANT(DG_E4M3, 4), CONSTANT(DG_E2M1X2, 5),
    CONSTANT(DG_UE8M0, 6), CONSTANT(DG_UE8M0X4, 7), CONSTANT(DG_UINT8, 8), CONSTANT(DG_INT32, 9),
    CONSTANT(DG_INT64, 10), CONSTANT(DG_E2M1X2_PACKED, 11), CONSTANT(DG_UINT4X2, 12),
    CONSTANT(DG_CONTEXT_NO_COMPILE, 1),
    CONSTANT(DG_CONTEXT_DEBUG, 2), CONSTANT(DG_CONTEXT_JITTER, 4),
    CONSTANT(DG_QUEUE_PDL, 1), CONSTANT(DG_QUEUE_BATCH_INVARIANT, 2),
    CONSTANT(DG_FN_MOE_GATE, 16), CONSTANT(DG_SCORE_SIGMOID, 0), CONSTANT(DG_SCORE_SQRT_SOFTPLUS, 1),
    CONSTANT(DG_SCORE_SOFTMAX, 2), CONSTANT(DG_GATE_RENORMALIZE, 1), CONSTANT(DG_GATE_SCALE_OUTPUT, 2),
    CONSTANT(DG_FN_MOE_ROUTER, 25), CONSTANT(DG_ROUTER_CONSTANT_WEIGHTS, 4), CONSTANT(DG_ROUTER_RANK_LOGITS, 8),
    CONSTANT(DG_KV_V32, 2), CONSTANT(DG_KV_V41, 3), CONSTANT(DG_KV_V41_FP4, 4), CONSTANT(DG_KV_V41_INTERLEAVED, 5),
    CONSTANT(DG_KV_V41_FP4_INTERLEAVED, 6),
    CONSTANT(DG_FN_GEMM, 1), CONSTANT(DG_FN_BATCH_REDUCE_GEMM, 2), CONSTANT(DG_FN_BATCHED_GEMM, 3),
    CONSTANT(DG_FN_GROUPED_GEMM, 4), CONSTANT(DG_GROUP_BY_IDS, 0), CONSTANT(DG_GROUP_BY_PREFIX_SUMS, 1),
    CONSTANT(DG_GROUP_BY_OFFSETS, 2), CONSTANT(DG_GROUP_MASKED, 3), CONSTANT(DG_GROUP_ALONG_K, 4),
    CONSTANT(DG_GROUPED_KEEP_PADDING, 1), CONSTANT(DG_GROUPED_ZERO_ALL_PADDING, 2),
    CONSTANT(DG_FN_MQA_LOGITS, 32), CONSTANT(DG_FN_PAGED_MQA_LOGITS, 33),
    CONSTANT(DG_FN_TOPK_LOGITS, 34), CONSTANT(DG_FN_HC_PRENORM_GEMM, 35), CONSTANT(DG_LOGITS_CLEAN, 1),
    CONSTANT(DG_LOGITS_FROM_START, 2), CONSTANT(DG_TOPK_RELATIVE, 1), CONSTANT(DG_CONSTANT_INTEGER, 0),
    CONSTANT(DG_CONSTANT_BOOLEAN, 1), CONSTANT(DG_CONSTANT_REAL, 2), CONSTANT(DG_FN_KV_STORE, 17),
    CONSTANT(DG_KV_FLASHMLA, 0), CONSTANT(DG_KV_INDEXER, 1), CONSTANT(DG_FN_MEGA_MOE, 48),
    CONSTANT(DG_FN_MOE_LOAD_TOKENS, 49), CONSTANT(DG_MOE_MAX_RANKS, 16), CONSTANT(DG_MOE_TOKEN_ALIGNMENT, 384),
    CONSTANT(DG_MOE_BUFFER_ALIGNMENT, 256), CONSTANT(DG_MOE_CLAMP, 1), CONSTANT(DG_MOE_FAST_MATH, 2),
    CONSTANT(DG_MOE_DEEP_GEMM_ORDER, 4),
    CONSTANT(DG_FN_MOE_DISPATCH, 50), CONSTANT(DG_FN_MOE_COMBINE, 51), CONSTANT(DG_FN_LINEAR, 29),
    CONSTANT(DG_LINEAR_ACTIVATED, 16), CONSTANT(DG_LINEAR_CONSTANT_WEIGHTS, 32), CONSTANT(DG_GEMM_CONSTANT_WEIGHTS, 8),
    CONSTANT(DG_FN_MOE_LAYER, 30), CONSTANT(DG_LAYER_MAX_EXPERTS, 1024),
    CONSTANT(DG_LAYER_MAX_TOPK, 64), CONSTANT(DG_PRECISION_DEFAULT, 0),
    CONSTANT(DG_PRECISION_16_BIT, 1), CONSTANT(DG_PRECISION_E4M3_BLOCK, 2),
    CONSTANT(DG_PRECISION_E4M3_TOKEN, 3), CONSTANT(DG_EXPERT_SILU, 0),
    CONSTANT(DG_EXPERT_GELU, 1), CONSTANT(DG_EXPERT_GELU_TANH, 2),
    CONSTANT(DG_EXPERT_RELU2, 3), CONSTANT(DG_EXPERT_SWIGLU_OAI, 4),
    CONSTANT(DG_EXPERT_SWIGLUSTEP, 5), CONSTANT(DG_EXPERT_SITU, 6),
    CONSTANT(DG_LAYER_INTERLEAVED, 1), CONSTANT(DG_LAYER_UNGATED, 2),
    CONSTANT(DG_LAYER_WEIGHTS_ON_INPUT, 4), CONSTANT(DG_LAYER_POWER_OF_TWO_SCALES, 8),
    CONSTANT(DG_MOE_NO_FAILURE, 0), CONSTANT(DG_MOE_RANK_ABSENT, 1), CONSTANT(DG_MOE_RANK_STALLED, 2),
    CONSTANT(DG_MOE_BLOCKS_STALLED, 3), CONSTANT(DG_MOE_SHAPES_DIFFER, 4), CONSTANT(DG_FN_QUANTIZE, 18),
    CONSTANT(DG_FN_SWIGLU_QUANTIZE, 19), CONSTANT(DG_FN_TRANSFORM_SCALES, 20), CONSTANT(DG_FN_PACK_FP4, 21),
    CONSTANT(DG_BLOCK_1X128, 0), CONSTANT(DG_BLOCK_1X32, 1), CONSTANT(DG_BLOCK_128X1, 2),
    CONSTANT(DG_BLOCK_128X128, 3), CONSTANT(DG_QUANTIZE_POWER_OF_TWO, 1), CONSTANT(DG_SWIGLU_CLAMP, 2),
    CONSTANT(DG_BLOCK_1X64, 4), CONSTANT(DG_BLOCK_TOKEN, 5), CONSTANT(DG_BLOCK_STATIC, 6),
    CONSTANT(DG_FN_RMS_NORM, 23), CONSTANT(DG_RMS_NORM_GEMMA, 8),
    CONSTANT(DG_ROWS_DENSE, 0), CONSTANT(DG_ROWS_MASKED, 1), CONSTANT(DG_ROWS_PREFIX_SUMS, 2),
    CONSTANT(DG_QUANTIZE_TIES_TO_EVEN, 4), CONSTANT(DG_WHOLE, -1), CONSTANT(DG_GEMM_ALPHA, 4),
    CONSTANT(DG_ACTIVATION_IDENTITY, 0), CONSTANT(DG_ACTIVATION_RELU, 1), CONSTANT(DG_ACTIVATION_RELU2, 2),
    CONSTANT(DG_ACTIVATION_SILU, 3), CONSTANT(DG_ACTIVATION_GELU, 4), CONSTANT(DG_ACTIVATION_GELU_TANH, 5),
    CONSTANT(DG_EARLIER_FAILURE, 7), CONSTANT(DG_TRANSFORM_SCALES_ROUND_UP, 1),
    CONSTANT(DG_TRANSFORM_SCALES_NO_REPORT, 2),
    CONSTANT(DG_LOG_ERROR, 1), CONSTANT(DG_LOG_WARNING, 2), CONSTANT(DG_LOG_INFO, 3),
    CONSTANT(DG_FN_PACK_WEIGHTS, 22), CONSTANT(DG_WEIGHTS_VERSION, 1), CONSTANT(DG_WEIGHTS_ZERO_POINTS, 1),
    CONSTANT(DG_WEIGHTS_REORDERED, 2), CONSTANT(DG_WEIGHTS_FOR_E4M3, 4), CONSTANT(DG_LAYOUT_ROWS, 0),
    CONSTANT(DG_LAYOUT_COMPRESSED_TENSORS, 1), CONSTANT(DG_LAYOUT_AWQ, 2), CONSTANT(DG_LAYOUT_GPTQ, 3),
    CONSTANT(DG_LAYOUT_GPTQ_V2, 4), CONSTANT(DG_PACK_SIGNED_CODES, 1), CONSTANT(DG_PACK_TENSOR_SCALE_DIVIDES, 2),
    CONSTANT(DG_MAX_WEIGHTS_PARTS, 8),
};
// clang-format on

/* Whatever the pattern's first group matches in a public header is among the `names`, which each end with a space. */
static void expect_all_pinned(const char *pattern, const char *names) {
    glob_t headers;
    regex_t declaration;
    assert_int_equal(glob(TEST_SOURCE_DIR "/include/dgjit/*.h", 0, NULL, &headers), 0);
    assert_int_equal(regcomp(&declaration, pattern, REG_EXTENDED | REG_NEWLINE), 0);
    int found = 0;
    regmatch_t match[2];
    for (size_t i = 0; i < headers.gl_pathc; i++)
        for (const char *at = scratch_read(headers.gl_pathv[i]); regexec(&declaration, at, 2, match, REG_NOTBOL) == 0;
             at += match[0].rm_eo, found++) {
            const char *name = scratch_format(" %.*s ", (int)(match[1].rm_eo - match[1].rm_so), at + match[1].rm_so);
            if (!strstr(names, name))
                fail_test("%s:%sis not pinned in tests/test_abi.c", headers.gl_pathv[i], name);
        }
    assert_true(found >= count_occurrences(names, " ") - 1);
    regfree(&declaration);
    globfree(&headers);
}

/* Returns their names, between spaces. */
static const char *expect_unchanged(const pin *pins, int count) {
    const char *names = " ";
    for (int i = 0; i < count; i++) {
        if (!pins[i].unchanged)
            fail_test("%s has changed", pins[i].name);
        names = scratch_format("%s%s ", names, pins[i].name);
    }
    return names;
}

static void expect_struct(const char *name, size_t bytes, size_t pinned_bytes, const pin *members, const char **names) {
    size_t covered = 0;
    for (const pin *member = members; member->name; member++) {
        if (!member->unchanged)
            fail_test("%s.%s has moved or changed its type", name, member->name);
        covered += member->bytes;
    }
    if (bytes != pinned_bytes || covered != bytes)
        fail_test("%s has %zu bytes: %zu are pinned, and members cover %zu", name, bytes, pinned_bytes, covered);
    *names = scratch_format("%s%s ", *names, name);
}

/* Returns their names. */
static const char *pin_expert_structs(void) {
    const char *names = " ";
    // clang-format off
    STRUCT(dg_moe_shape, 32, AT(0, int32_t, ranks), AT(4, int32_t, experts), AT(8, int32_t, max_tokens),
        AT(12, int32_t, topk), AT(16, int32_t, hidden), AT(20, int32_t, intermediate), AT(24, int32_t, weight_type),
        AT(28, int32_t, reserved));
    STRUCT(dg_moe_view, 48, AT(0, uint64_t, offset), AT(8, int32_t, dtype), AT(12, int32_t, reserved),
        AT(16, int64_t[2], shape), AT(32, int64_t[2], stride));
    STRUCT(dg_moe_layout, 552, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, uint64_t, bytes),
        AT(16, int64_t, pool_tokens), AT(24, dg_moe_view, x), AT(72, dg_moe_view, x_sf),
        AT(120, dg_moe_view, topk_idx), AT(168, dg_moe_view, topk_weights), AT(216, dg_moe_view, l1_acts),
        AT(264, dg_moe_view, l1_acts_sf), AT(312, dg_moe_view, l2_acts), AT(360, dg_moe_view, l2_acts_sf),
        AT(408, dg_moe_view, pool_idx), AT(456, dg_moe_view, pool_weights), AT(504, dg_moe_view, expert_map));
    STRUCT(dg_moe_exchange_args, 384, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_moe_shape, shape),
        AT(40, void *const *, buffers), AT(48, int32_t, rank), AT(52, int32_t, first_expert), AT(56, dg_tensor, y),
        AT(136, dg_tensor, shared), AT(216, dg_tensor, shared_gate), AT(296, dg_tensor, received),
        AT(376, int32_t, most_tokens), AT(380, int32_t, timeout_ms));
    STRUCT(dg_linear_args, 680, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, x),
        AT(88, dg_experts, linears), AT(496, dg_tensor, y), AT(576, dg_tensor, y_scale), AT(656, int32_t, activation),
        AT(660, float, limit), AT(664, float, alpha), AT(668, float, beta), AT(672, float, linear_beta),
        AT(676, int32_t, reserved));
    STRUCT(dg_moe_load_tokens_args, 288, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_moe_shape, shape),
        AT(40, void *, buffer), AT(48, dg_tensor, x), AT(128, dg_tensor, topk_idx), AT(208, dg_tensor, topk_weights));
    STRUCT(dg_mega_moe_args, 552, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_moe_shape, shape),
        AT(40, void *const *, buffers), AT(48, int32_t, rank), AT(52, int32_t, first_expert),
        AT(56, dg_tensor, l1_weights), AT(136, dg_tensor, l1_scales), AT(216, dg_tensor, l2_weights),
        AT(296, dg_tensor, l2_scales), AT(376, dg_tensor, y), AT(456, dg_tensor, received), AT(536, float, limit),
        AT(540, int32_t, expected_tokens), AT(544, int32_t, timeout_ms), AT(548, int32_t, reserved));
    STRUCT(dg_moe_transform_weights_args, 328, AT(0, uint32_t, size), AT(4, uint32_t, flags),
        AT(8, dg_tensor, weights), AT(88, dg_tensor, scales), AT(168, dg_tensor, out_weights),
        AT(248, dg_tensor, out_scales));
    STRUCT(dg_experts, 408, AT(0, dg_weights, l1), AT(120, dg_weights, l2), AT(240, dg_tensor, l1_bias),
        AT(320, dg_tensor, l2_bias), AT(400, int32_t, precision), AT(404, int32_t, reserved));
    STRUCT(dg_moe_layer_args, 1328, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, x),
        AT(88, dg_tensor, topk_idx), AT(168, dg_tensor, topk_weights), AT(248, dg_tensor, y),
        AT(328, dg_experts, routed), AT(736, dg_experts, shared), AT(1144, dg_tensor, shared_gate),
        AT(1224, dg_tensor, expert_map), AT(1304, int32_t, activation), AT(1308, float, limit), AT(1312, float, alpha),
        AT(1316, float, beta), AT(1320, float, linear_beta), AT(1324, int32_t, reserved));
    STRUCT(dg_moe_failure, 16, AT(0, int32_t, kind), AT(4, int32_t, reporter), AT(8, int32_t, culprit),
        AT(12, uint32_t, call));
    // clang-format on
    return names;
}

static void structs_keep_their_layouts_and_have_no_padding(void **state) {
    (void)state;
    const char *names = pin_expert_structs();
    // clang-format off
    STRUCT(dg_tensor, 80, AT(0, void *, data), AT(8, int32_t, dtype), AT(12, int32_t, ndim), AT(16, int64_t[4], shape),
        AT(48, int64_t[4], stride));
    STRUCT(dg_context_options, 24, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, const char *, cache_dirs),
        AT(16, const char *, device));
    STRUCT(dg_queue, 56, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, void *, stream),
        AT(16, void *, workspace), AT(24, uint64_t, workspace_bytes), AT(32, int32_t, sm_budget),
        AT(36, int32_t, reserved), AT(40, get_workspace, get_workspace), AT(48, void *, user));
    STRUCT(dg_moe_gate_args, 352, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, logits),
        AT(88, dg_tensor, bias), AT(168, dg_tensor, weights), AT(248, dg_tensor, ids), AT(328, int32_t, score),
        AT(332, int32_t, shared_experts), AT(336, int32_t, groups), AT(340, int32_t, topk_groups),
        AT(344, float, routed_scaling_factor), AT(348, int32_t, reserved));
    STRUCT(dg_moe_router_args, 832, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, x),
        AT(88, dg_tensor, router), AT(168, dg_tensor, bias), AT(248, dg_tensor, weights), AT(328, dg_tensor, ids),
        AT(408, int32_t, score), AT(412, int32_t, shared_experts), AT(416, int32_t, groups),
        AT(420, int32_t, topk_groups), AT(424, float, routed_scaling_factor), AT(428, float, softcap),
        AT(432, dg_tensor, logit_bias), AT(512, dg_tensor, expert_scales), AT(592, dg_tensor, token_ids),
        AT(672, dg_tensor, expert_table), AT(752, dg_tensor, logits));
    STRUCT(dg_scale_block, 8, AT(0, int32_t, rows), AT(4, int32_t, k));
    STRUCT(dg_epilogue, 88, AT(0, dg_tensor, bias), AT(80, float, alpha), AT(84, int32_t, activation));
    STRUCT(dg_weights_format, 40, AT(0, int32_t, version), AT(4, int32_t, flags), AT(8, int32_t, n), AT(12, int32_t, k),
        AT(16, int32_t, codes), AT(20, int32_t, scales), AT(24, dg_scale_block, block), AT(32, int32_t, k_lead),
        AT(36, int32_t, packed_k));
    STRUCT(dg_weights, 120, AT(0, dg_tensor, data), AT(80, dg_weights_format, format));
    STRUCT(dg_weights_part, 336, AT(0, dg_tensor, codes), AT(80, dg_tensor, scales), AT(160, dg_tensor, zero_points),
        AT(240, dg_tensor, tensor_scale), AT(320, int64_t, first_row), AT(328, int64_t, rows));
    STRUCT(dg_pack_weights_args, 2896, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_weights_part[8], parts),
        AT(2696, int32_t, part_count), AT(2700, int32_t, layout), AT(2704, dg_tensor, group_index),
        AT(2784, int64_t, first_k), AT(2792, int64_t, k), AT(2800, dg_scale_block, block),
        AT(2808, int32_t, activations), AT(2812, int32_t, reserved), AT(2816, dg_tensor, output));
    STRUCT(dg_gemm_args, 728, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, a),
        AT(88, dg_tensor, a_scale), AT(168, dg_tensor, b), AT(248, dg_tensor, b_scale), AT(328, dg_tensor, c),
        AT(408, dg_tensor, d), AT(488, int32_t, head_left), AT(492, int32_t, head_mid), AT(496, int32_t, head_right),
        AT(500, int32_t, reserved),
        AT(504, dg_scale_block, a_block), AT(512, dg_scale_block, b_block), AT(520, dg_epilogue, epilogue),
        AT(608, dg_weights, weights));
    STRUCT(dg_grouped_gemm_args, 808, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, a),
        AT(88, dg_tensor, a_scale), AT(168, dg_tensor, b), AT(248, dg_tensor, b_scale), AT(328, dg_tensor, c),
        AT(408, dg_tensor, d), AT(488, dg_tensor, layout), AT(568, int32_t, grouping), AT(572, int32_t, alignment),
        AT(576, int32_t, expected_m), AT(580, int32_t, reserved),
        AT(584, dg_scale_block, a_block), AT(592, dg_scale_block, b_block), AT(600, dg_epilogue, epilogue),
        AT(688, dg_weights, weights));
    STRUCT(dg_mqa_logits_args, 568, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, q),
        AT(88, dg_tensor, k), AT(168, dg_tensor, k_scale), AT(248, dg_tensor, weights), AT(328, dg_tensor, starts),
        AT(408, dg_tensor, ends), AT(488, dg_tensor, logits));
    STRUCT(dg_paged_mqa_logits_args, 496, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, q),
        AT(88, dg_tensor, cache), AT(168, dg_tensor, weights), AT(248, dg_tensor, lengths),
        AT(328, dg_tensor, block_table), AT(408, dg_tensor, logits), AT(488, int32_t, page_size),
        AT(492, int32_t, reserved));
    STRUCT(dg_topk_logits_args, 576, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, logits),
        AT(88, dg_tensor, starts), AT(168, dg_tensor, ends), AT(248, dg_tensor, positions),
        AT(328, dg_tensor, slots), AT(408, dg_tensor, block_table), AT(488, dg_tensor, sequences),
        AT(568, int32_t, page_size), AT(572, int32_t, reserved));
    STRUCT(dg_hc_prenorm_gemm_args, 328, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, a),
        AT(88, dg_tensor, b), AT(168, dg_tensor, d), AT(248, dg_tensor, square_sums));
    STRUCT(dg_constant, 32, AT(0, const char *, name), AT(8, int32_t, kind), AT(12, int32_t, reserved),
        AT(16, int64_t, integer), AT(24, double, real));
    STRUCT(dg_kernel_args, 40, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, const char *, source),
        AT(16, const char *, entry), AT(24, const dg_constant *, constants), AT(32, int32_t, constant_count),
        AT(36, int32_t, reserved));
    STRUCT(dg_tensor_map, 128, AT(0, uint64_t[16], opaque));
    STRUCT(dg_tensor_map_args, 112, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, tensor),
        AT(88, int32_t[4], box), AT(104, int32_t, swizzle_bytes), AT(108, int32_t, l2_promotion_bytes));
    STRUCT(dg_param, 16, AT(0, const void *, value), AT(8, uint64_t, bytes));
    STRUCT(dg_launch_args, 72, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_kernel *, kernel),
        AT(16, uint32_t[3], grid), AT(28, uint32_t[3], block), AT(40, uint32_t[3], cluster),
        AT(52, uint32_t, shared_bytes), AT(56, const dg_param *, params), AT(64, int32_t, param_count),
        AT(68, int32_t, reserved));
    STRUCT(dg_kv_store_args, 416, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, input),
        AT(88, dg_tensor, indices), AT(168, dg_tensor, cache), AT(248, int32_t, format), AT(252, int32_t, page_size),
        AT(256, dg_tensor, rope), AT(336, dg_tensor, tail));
    STRUCT(dg_quantize_args, 344, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, input),
        AT(88, dg_tensor, output), AT(168, dg_tensor, scales), AT(248, int32_t, block), AT(252, int32_t, reserved),
        AT(256, dg_tensor, static_scale), AT(336, float, scale_ub), AT(340, int32_t, reserved2));
    STRUCT(dg_swiglu_quantize_args, 512, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, input),
        AT(88, dg_tensor, output), AT(168, dg_tensor, scales), AT(248, dg_tensor, row_weights),
        AT(328, dg_tensor, layout), AT(408, int32_t, block), AT(412, int32_t, rows), AT(416, int32_t, alignment),
        AT(420, float, limit), AT(424, dg_tensor, static_scale), AT(504, float, scale_ub), AT(508, int32_t, reserved));
    STRUCT(dg_rms_norm_args, 584, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, input),
        AT(88, dg_tensor, weight), AT(168, dg_tensor, residual), AT(248, dg_tensor, normalized),
        AT(328, dg_tensor, output), AT(408, dg_tensor, scales), AT(488, dg_tensor, static_scale),
        AT(568, int32_t, block), AT(572, float, scale_ub), AT(576, float, epsilon), AT(580, int32_t, reserved));
    STRUCT(dg_transform_scales_args, 176, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, input),
        AT(88, dg_tensor, output), AT(168, int32_t, repeat), AT(172, int32_t, reserved));
    STRUCT(dg_pack_fp4_args, 168, AT(0, uint32_t, size), AT(4, uint32_t, flags), AT(8, dg_tensor, input),
        AT(88, dg_tensor, output));
    // clang-format on
    expect_all_pinned("^typedef struct (dg_[a-z0-9_]+) \\{", names);
}

static void constants_keep_their_values(void **state) {
    (void)state;
    assert_int_equal(DG_ABI_VERSION, 3);
    expect_all_pinned("[ {](DG_[A-Z0-9_]+) = ", expect_unchanged(constants, COUNT_OF(constants)));
}

/* That the library exports nothing but what its headers declare is a case of tests/package/check. */
static void functions_keep_their_types_and_are_exported(void **state) {
    (void)state;
    expect_all_pinned("^DG_API [^(]*[ *](dg_[a-z0-9_]+)\\(", expect_unchanged(functions, COUNT_OF(functions)));
    void *library = dlopen(TEST_BUILD_DIR "/libdgjit.so.1", RTLD_NOW);
    if (!library)
        fail_test("%s", dlerror());
    for (int i = 0; i < COUNT_OF(functions); i++)
        if (!dlsym(library, functions[i].name))
            fail_test("%s is not exported", functions[i].name);
    dlclose(library);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(structs_keep_their_layouts_and_have_no_padding),
                                       scratch_test(constants_keep_their_values),
                                       scratch_test(functions_keep_their_types_and_are_exported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
