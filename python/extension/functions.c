#include "functions.h"

#include "gemm.h"
#include "weights.h"

#include <stddef.h>

// clang-format off
#define MEMBER(name, ...) {#name, offsetof(ARGS, name), __VA_ARGS__}
#define TENSOR(name, traits) MEMBER(name, MEMBER_TENSOR, traits, HOLDS_PLAIN)
#define VALUES(name, traits) MEMBER(name, MEMBER_TENSOR, traits, HOLDS_VALUES)
#define SCALES(name, traits) MEMBER(name, MEMBER_TENSOR, traits, HOLDS_SCALES)
#define INTEGER(name) MEMBER(name, MEMBER_INTEGER)
#define HINT(name) MEMBER(name, MEMBER_INTEGER, CALL_SHAPED)
#define REAL(name) MEMBER(name, MEMBER_REAL)
#define WORD(name, path, read) \
    {#name, offsetof(ARGS, path), MEMBER_WORD, .read_word = (read), .bytes = sizeof((ARGS){0}.path)}

/* Defines `name`, for the function dg_name, whose struct is ARGS. */
#define FUNCTION(name, id, ...) COMPLETED_FUNCTION(name, id, NULL, __VA_ARGS__)
#define COMPLETED_FUNCTION(name, id, complete, ...) \
    _Static_assert(sizeof(ARGS) <= FUNCTION_MAX_BYTES, "the struct fits"); \
    static dg_status run_##name(dg_context *context, const void *args, const dg_queue *queue) { \
        return dg_##name(context, args, queue); \
    } \
    static const member name##_members[] = {__VA_ARGS__}; \
    _Static_assert(COUNT_OF(name##_members) <= FUNCTION_MAX_MEMBERS, "the members fit"); \
    static const function name = { \
        "dg_" #name, id, run_##name, sizeof(ARGS), name##_members, COUNT_OF(name##_members), complete}

#define EPILOGUE \
    {"alpha", offsetof(ARGS, epilogue.alpha), MEMBER_REAL}, {"bias", offsetof(ARGS, epilogue.bias), MEMBER_TENSOR}, \
    WORD(activation, epilogue.activation, gemm_read_activation)
#define PRODUCT(b_traits) \
    VALUES(a, 0), SCALES(a_scale, 0), VALUES(b, b_traits), SCALES(b_scale, b_traits), TENSOR(c, 0), \
    TENSOR(d, WRITTEN | ROWS_OF_MATRIX), WORD(a_block, a_block, gemm_read_block), \
    WORD(b_block, b_block, gemm_read_block), EPILOGUE
#define PACKED_WEIGHTS \
    {"weights", offsetof(ARGS, weights.data), MEMBER_TENSOR, MODEL_SHAPED}, \
    WORD(weights_format, weights.format, weights_read_format)

#define ARGS dg_gemm_args
COMPLETED_FUNCTION(gemm, DG_FN_GEMM, gemm_complete, PRODUCT(MODEL_SHAPED), INTEGER(head_left), INTEGER(head_mid),
                   INTEGER(head_right), PACKED_WEIGHTS, INTEGER(flags));
COMPLETED_FUNCTION(batched_gemm, DG_FN_BATCHED_GEMM, gemm_complete, PRODUCT(MODEL_SHAPED));
COMPLETED_FUNCTION(batch_reduce_gemm, DG_FN_BATCH_REDUCE_GEMM, gemm_complete, TENSOR(a, ROWS_FIRST), TENSOR(b, 0),
                   TENSOR(c, 0), TENSOR(d, WRITTEN | MODEL_SHAPED), EPILOGUE);
#undef ARGS

#define ARGS dg_grouped_gemm_args
COMPLETED_FUNCTION(grouped_gemm, DG_FN_GROUPED_GEMM, gemm_complete_grouped, PRODUCT(MODEL_SHAPED), TENSOR(layout, 0),
                   INTEGER(grouping), INTEGER(alignment), HINT(expected_m), INTEGER(flags), PACKED_WEIGHTS);
#undef ARGS

#define ARGS dg_moe_gate_args
FUNCTION(moe_gate, DG_FN_MOE_GATE, TENSOR(logits, ROWS_FIRST), TENSOR(bias, 0), TENSOR(weights, WRITTEN),
         TENSOR(ids, WRITTEN), INTEGER(score), INTEGER(shared_experts), INTEGER(groups), INTEGER(topk_groups),
         REAL(routed_scaling_factor), INTEGER(flags));
#undef ARGS

#define ARGS dg_moe_router_args
FUNCTION(moe_router, DG_FN_MOE_ROUTER, TENSOR(x, ROWS_FIRST), TENSOR(router, MODEL_SHAPED), TENSOR(bias, 0),
         TENSOR(weights, WRITTEN), TENSOR(ids, WRITTEN), INTEGER(score), INTEGER(shared_experts), INTEGER(groups),
         INTEGER(topk_groups), REAL(routed_scaling_factor), REAL(softcap), TENSOR(logit_bias, 0),
         TENSOR(expert_scales, 0), TENSOR(token_ids, CALL_SHAPED), TENSOR(expert_table, 0), TENSOR(logits, WRITTEN),
         INTEGER(flags));
#undef ARGS

#define ARGS dg_kv_store_args
FUNCTION(kv_store, DG_FN_KV_STORE, TENSOR(input, ROWS_FIRST), TENSOR(indices, 0), TENSOR(cache, WRITTEN | PAGED),
         INTEGER(format), INTEGER(page_size), TENSOR(rope, 0), TENSOR(tail, 0));
#undef ARGS

#define ARGS dg_quantize_args
FUNCTION(quantize, DG_FN_QUANTIZE, TENSOR(input, ROWS_OF_MATRIX), VALUES(output, WRITTEN), SCALES(scales, WRITTEN),
         INTEGER(block), INTEGER(flags), TENSOR(static_scale, 0), REAL(scale_ub));
#undef ARGS

#define ARGS dg_swiglu_quantize_args
FUNCTION(swiglu_quantize, DG_FN_SWIGLU_QUANTIZE, TENSOR(input, ROWS_OF_MATRIX), VALUES(output, WRITTEN),
         SCALES(scales, WRITTEN), TENSOR(row_weights, CALL_SHAPED), TENSOR(layout, 0), INTEGER(block), INTEGER(rows),
         INTEGER(alignment), REAL(limit), INTEGER(flags), TENSOR(static_scale, 0), REAL(scale_ub));
#undef ARGS

#define ARGS dg_rms_norm_args
FUNCTION(rms_norm, DG_FN_RMS_NORM, TENSOR(input, ROWS_OF_MATRIX), TENSOR(weight, 0), TENSOR(residual, WRITTEN),
         TENSOR(normalized, WRITTEN), VALUES(output, WRITTEN), SCALES(scales, WRITTEN), TENSOR(static_scale, 0),
         INTEGER(block), REAL(scale_ub), REAL(epsilon), INTEGER(flags));
#undef ARGS

#define ARGS dg_transform_scales_args
FUNCTION(transform_scales, DG_FN_TRANSFORM_SCALES, SCALES(input, 0), SCALES(output, WRITTEN | ROWS_OF_MATRIX),
         INTEGER(repeat), INTEGER(flags));
#undef ARGS

#define ARGS dg_pack_fp4_args
FUNCTION(pack_fp4, DG_FN_PACK_FP4, VALUES(input, 0), VALUES(output, WRITTEN));
#undef ARGS

#define ARGS dg_pack_weights_args
FUNCTION(pack_weights, DG_FN_PACK_WEIGHTS,
         {"layer", 0, MEMBER_OBJECT, .read_object = weights_read_layer, .bytes = offsetof(ARGS, output)},
         TENSOR(output, WRITTEN));
#undef ARGS

#define ARGS dg_mqa_logits_args
FUNCTION(mqa_logits, DG_FN_MQA_LOGITS, TENSOR(q, ROWS_FIRST), TENSOR(k, 0), TENSOR(k_scale, 0), TENSOR(weights, 0),
         TENSOR(starts, 0), TENSOR(ends, 0), TENSOR(logits, WRITTEN | CALL_SHAPED), INTEGER(flags));
#undef ARGS

#define ARGS dg_paged_mqa_logits_args
static bool find_page_size(const call_site *Py_UNUSED(site), void *any_args) {
    ARGS *args = any_args;
    args->page_size = (int32_t)min64(args->cache.shape[1] / dg_kv_page_bytes(DG_KV_INDEXER, 1), INT32_MAX);
    return true;
}
COMPLETED_FUNCTION(paged_mqa_logits, DG_FN_PAGED_MQA_LOGITS, find_page_size, TENSOR(q, ROWS_FIRST),
                   TENSOR(cache, PAGED), TENSOR(weights, 0), TENSOR(lengths, 0), TENSOR(block_table, CALL_SHAPED),
                   TENSOR(logits, WRITTEN | CALL_SHAPED), INTEGER(flags));
#undef ARGS

#define ARGS dg_topk_logits_args
FUNCTION(topk_logits, DG_FN_TOPK_LOGITS, TENSOR(logits, CALL_SHAPED | ROWS_FIRST), TENSOR(starts, 0), TENSOR(ends, 0),
         TENSOR(positions, WRITTEN), INTEGER(flags), TENSOR(slots, WRITTEN), TENSOR(block_table, CALL_SHAPED),
         TENSOR(sequences, 0), INTEGER(page_size));
#undef ARGS

#define ARGS dg_hc_prenorm_gemm_args
FUNCTION(hc_prenorm_gemm, DG_FN_HC_PRENORM_GEMM, TENSOR(a, ROWS_FIRST), TENSOR(b, MODEL_SHAPED), TENSOR(d, WRITTEN),
         TENSOR(square_sums, WRITTEN | CALL_SHAPED));
#undef ARGS

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define LINEAR(mlp, linear) \
    {#mlp "_" #linear, offsetof(ARGS, mlp.linear.data), MEMBER_TENSOR, MODEL_SHAPED}, \
    WORD(mlp##_##linear##_format, mlp.linear.format, weights_read_format)
#define OF_EXPERTS(mlp, name, kind) {#mlp "_" #name, offsetof(ARGS, mlp.name), kind}
// NOLINTEND(bugprone-macro-parentheses)
#define EXPERTS(mlp) \
    LINEAR(mlp, l1), LINEAR(mlp, l2), OF_EXPERTS(mlp, l1_bias, MEMBER_TENSOR), \
    OF_EXPERTS(mlp, l2_bias, MEMBER_TENSOR), OF_EXPERTS(mlp, precision, MEMBER_INTEGER)

#define ARGS dg_moe_layer_args
FUNCTION(moe_layer, DG_FN_MOE_LAYER, TENSOR(x, ROWS_FIRST), TENSOR(topk_idx, 0), TENSOR(topk_weights, 0),
         TENSOR(y, WRITTEN), EXPERTS(routed), EXPERTS(shared), TENSOR(shared_gate, 0), TENSOR(expert_map, 0),
         INTEGER(activation), REAL(limit), REAL(alpha), REAL(beta), REAL(linear_beta), INTEGER(flags));
#undef ARGS

#define ARGS dg_linear_args
FUNCTION(linear, DG_FN_LINEAR, TENSOR(x, ROWS_FIRST), EXPERTS(linears), TENSOR(y, WRITTEN), TENSOR(y_scale, WRITTEN),
         INTEGER(activation), REAL(limit), REAL(alpha), REAL(beta), REAL(linear_beta), INTEGER(flags));
#undef ARGS

#define MOE_SHAPE \
    INTEGER(shape.ranks), INTEGER(shape.experts), INTEGER(shape.max_tokens), INTEGER(shape.topk), \
    INTEGER(shape.hidden), INTEGER(shape.intermediate), INTEGER(shape.weight_type)

#define ARGS dg_moe_load_tokens_args
FUNCTION(moe_load_tokens, DG_FN_MOE_LOAD_TOKENS, MEMBER(buffer, MEMBER_GPU_ADDRESS), MOE_SHAPE, TENSOR(x, 0),
         TENSOR(topk_idx, 0), TENSOR(topk_weights, 0));
#undef ARGS

/* This rank's buffer is given only to have its device checked: the next member overwrites it. */
#define PEERS \
    {"buffer", offsetof(ARGS, buffers), MEMBER_GPU_ADDRESS}, MEMBER(buffers, MEMBER_HOST_ADDRESS), HINT(rank), MOE_SHAPE
#define EXCHANGE \
    PEERS, TENSOR(y, WRITTEN), TENSOR(shared, 0), TENSOR(shared_gate, 0), TENSOR(received, WRITTEN), \
    HINT(first_expert), HINT(most_tokens), HINT(timeout_ms)

#define ARGS dg_moe_exchange_args
FUNCTION(moe_dispatch, DG_FN_MOE_DISPATCH, EXCHANGE);
FUNCTION(moe_combine, DG_FN_MOE_COMBINE, EXCHANGE);
#undef ARGS

#define ARGS dg_mega_moe_args
FUNCTION(mega_moe, DG_FN_MEGA_MOE, PEERS, VALUES(l1_weights, 0), SCALES(l1_scales, 0),
         VALUES(l2_weights, 0), SCALES(l2_scales, 0), TENSOR(y, WRITTEN), TENSOR(received, WRITTEN),
         HINT(first_expert), REAL(limit), HINT(expected_tokens), HINT(timeout_ms), INTEGER(flags));
#undef ARGS

const function *const all_functions[] = {
    &pack_weights,
    &gemm, &batched_gemm, &batch_reduce_gemm, &grouped_gemm, &moe_gate, &moe_router, &kv_store, &quantize,
    &swiglu_quantize, &rms_norm, &transform_scales, &pack_fp4, &mqa_logits, &paged_mqa_logits, &topk_logits,
    &hc_prenorm_gemm, &moe_layer, &linear, &moe_load_tokens, &moe_dispatch, &moe_combine, &mega_moe, NULL};
// clang-format on
