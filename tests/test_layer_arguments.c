/* What dg_moe_layer refuses, and how its arguments become a call. */
#include "base/arith.h"
#include "manifest/call.h"
#include "ops/layer/problem.h"
#include "support/packed_arguments.h"

#include <math.h>

/* With so many tokens, the plan is the chain. */
enum { T = 9, E = 12, TOPK = 4, H = 256, INTER = 384 };

static const dg_function function = DG_FN_MOE_LAYER;
static dg_moe_layer_args good, args;

static dg_experts experts_of(dg_weights_format format, int64_t experts) {
    return (dg_experts){weights_of(format, experts, 2 * INTER, H), weights_of(format, experts, H, INTER)};
}

static int set_up(void **state) {
    (void)state;
    good = (dg_moe_layer_args){.size = sizeof good,
                               .x = TENSOR(DG_BF16, T, H),
                               .topk_idx = TENSOR(DG_INT32, T, TOPK),
                               .topk_weights = TENSOR(DG_FP32, T, TOPK),
                               .y = TENSOR(DG_BF16, T, H),
                               .routed = experts_of(fp8, E)};
    return 0;
}

static void tokens(void **state) {
    (void)state;
    ACCEPTED(5, (void)0);
    ACCEPTED(5, args.x.stride[0] = H + 1, args.y.stride[0] = H + 3, args.x.data = somewhere + 2);
    ACCEPTED(2, args.x.shape[0] = args.y.shape[0] = args.topk_idx.shape[0] = args.topk_weights.shape[0] = 1);
    ACCEPTED(0, args.x.shape[0] = args.y.shape[0] = args.topk_idx.shape[0] = args.topk_weights.shape[0] = 0,
             args.x.data = args.y.data = args.topk_idx.data = args.topk_weights.data = NULL);
    UNSERVED("x.dtype", args.x.dtype = DG_FP32);
    UNSERVED("y.dtype", args.y.dtype = DG_FP16);
    UNSERVED("topk_weights.dtype", args.topk_weights.dtype = DG_BF16);
    UNSERVED("topk_idx.dtype", args.topk_idx.dtype = DG_UINT8);
    UNSERVED("x.stride[1]", args.x.stride[1] = 2);
    UNSERVED("topk = 65", args.topk_idx = TENSOR(DG_INT64, T, 65), args.topk_weights = TENSOR(DG_FP32, T, 65));
    REFUSED("y.shape[0]", args.y.shape[0]--);
    REFUSED("y.shape[1]", args.y.shape[1]--);
    REFUSED("topk_weights.shape[1]", args.topk_weights.shape[1]--);
    REFUSED("y", args.y.stride[0] = H - 1);
    REFUSED("topk_idx", args.topk_idx.data = NULL);
}

static void weights(void **state) {
    (void)state;
    ACCEPTED(5, args.routed.l1.data.stride[0] += 16);
    ACCEPTED(7, args.routed = experts_of(with_flags(int4, DG_WEIGHTS_REORDERED | DG_WEIGHTS_ZERO_POINTS), E));
    REFUSED("routed.l2.format.version = 0", args.routed.l2 = (dg_weights){0});
    REFUSED("routed.l1.format has n = 384, k = 256: must have 768 and 256",
            args.routed.l1 = weights_of(fp8, E, INTER, H));
    REFUSED("routed.l2.format has n = 128", args.routed.l2 = weights_of(fp8, E, 128, INTER));
    REFUSED("routed.l2.data.shape[0] = 11", args.routed.l2.data.shape[0]--);
    REFUSED("routed.l1.data.shape[1]", args.routed.l1.data.shape[1]--);
    REFUSED("shared.l1.data.ndim = 2", args.shared = experts_of(fp8, 1));
    UNSERVED("routed.l2.data", args.routed.l2.data.data = somewhere + 8);
    UNSERVED("experts = 1025", args.routed = experts_of(fp8, 1025));
    UNSERVED("has BF16 weights: must be FP16", args.routed = experts_of(bf16, E),
             args.x.dtype = args.y.dtype = DG_FP16);
}

static void optional_tensors(void **state) {
    (void)state;
    ACCEPTED(5, args.routed.l2_bias = TENSOR(DG_FP32, E, H), args.expert_map = TENSOR(DG_INT32, 48));
    ACCEPTED(8, args.shared = experts_of(bf16, 0), args.shared_gate = TENSOR(DG_BF16, H));
    REFUSED("routed.l1_bias.shape[1]", args.routed.l1_bias = TENSOR(DG_BF16, E, INTER));
    UNSERVED("routed.l2_bias.stride[0]", args.routed.l2_bias = TENSOR(DG_BF16, E, H), args.routed.l2_bias.stride[0]++);
    REFUSED("shared.l1.format.version", args.shared.l2_bias = TENSOR(DG_BF16, H));
    REFUSED("needs shared experts", args.shared_gate = TENSOR(DG_BF16, H));
    REFUSED("shared_gate.shape[0]", args.shared = experts_of(bf16, 0), args.shared_gate = TENSOR(DG_BF16, H + 1));
    UNSERVED("expert_map.dtype", args.expert_map = TENSOR(DG_INT64, 48));
    REFUSED("expert_map.shape[0] = 0", args.expert_map = TENSOR(DG_INT32, 0));
}

static void options(void **state) {
    (void)state;
    ACCEPTED_AS("EXPERT_ACTIVATION", args.activation, DG_EXPERT_SITU);
    ACCEPTED(5, args.flags = DG_LAYER_UNGATED, args.routed.l1 = weights_of(fp8, E, INTER, H));
    UNSERVED("activation = 7", args.activation = 7);
    UNSERVED("flags", args.flags = 16);
    REFUSED("no up rows", args.flags = DG_LAYER_UNGATED | DG_LAYER_INTERLEAVED);
    REFUSED("activation = swiglustep: needs up rows", args.flags = DG_LAYER_UNGATED,
            args.activation = DG_EXPERT_SWIGLUSTEP, args.routed.l1 = weights_of(fp8, E, INTER, H));
    ACCEPTED(5, args.limit = INFINITY);
    REFUSED("limit = -1", args.limit = -1);
    REFUSED("limit = nan", args.limit = NAN);
    REFUSED("alpha = 2: must be 0, unless the activation is swiglu_oai", args.alpha = 2);
    REFUSED("linear_beta = 2", args.linear_beta = 2, args.activation = DG_EXPERT_SWIGLU_OAI);
}

static void the_precision_follows_the_weights(void **state) {
    (void)state;
    const struct {
        dg_weights_format format;
        int precision, scale_k;
    } cases[] = {{fp8, DG_PRECISION_DEFAULT, 128},
                 {fp8, DG_PRECISION_16_BIT, NO_SCALES},
                 {fp8, DG_PRECISION_E4M3_TOKEN, ROW_SCALE},
                 {{.codes = DG_E4M3, .scales = DG_FP32, .block = {64, 64}}, DG_PRECISION_DEFAULT, 64},
                 {{.codes = DG_E4M3, .scales = DG_UE8M0, .block = {1, 32}}, DG_PRECISION_DEFAULT, 32},
                 {channels, DG_PRECISION_DEFAULT, ROW_SCALE},
                 {channels, DG_PRECISION_E4M3_BLOCK, 128},
                 {mxfp4, DG_PRECISION_DEFAULT, NO_SCALES},
                 {with_flags(mxfp4, DG_WEIGHTS_FOR_E4M3), DG_PRECISION_DEFAULT, 128},
                 {with_flags(mxfp4, DG_WEIGHTS_FOR_E4M3), DG_PRECISION_E4M3_TOKEN, ROW_SCALE},
                 {int4, DG_PRECISION_DEFAULT, NO_SCALES},
                 {with_flags(int4, DG_WEIGHTS_FOR_E4M3), DG_PRECISION_DEFAULT, ROW_SCALE},
                 {bf16, DG_PRECISION_DEFAULT, NO_SCALES}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        ACCEPTED(5, args.routed = experts_of(cases[i].format, E), args.routed.precision = cases[i].precision);
        assert_int_equal(planned_constant("SCALE_K"), cases[i].scale_k);
    }
    REFUSED("routed.precision = 4", args.routed.precision = 4);
    UNSERVED("routed.l1 was packed for 16-bit", args.routed = experts_of(mxfp4, E),
             args.routed.precision = DG_PRECISION_E4M3_BLOCK);
    UNSERVED("routed.l2 was packed for E4M3", args.routed = experts_of(mxfp4, E),
             args.routed.l2.format.flags = DG_WEIGHTS_FOR_E4M3,
             args.routed.l2 = weights_of(args.routed.l2.format, E, H, INTER));
    UNSERVED("shared.l1: BF16 weights take no e4m3_token inputs", args.shared = experts_of(bf16, 0),
             args.shared.precision = DG_PRECISION_E4M3_TOKEN);
    UNSERVED("take no e4m3_block inputs", args.routed = experts_of(with_flags(int4, DG_WEIGHTS_FOR_E4M3), E),
             args.routed.precision = DG_PRECISION_E4M3_BLOCK);
}

static void assert_described_as(const char *line) {
    op_call call;
    call_range parsed;
    assert_ok(op_describe(op_find_function(function), &args, true, &call));
    assert_ok(call_parse(line, &parsed));
    assert_memory_equal(&call.problem, &parsed.call.problem, sizeof call.problem);
}

/* So a tuned entry or a manifest's line meets the real call, however it was spelled. */
static void a_call_has_one_problem(void **state) {
    (void)state;
#define SIZES " tokens=9 experts=12 topk=4 hidden=256 inter=384"
    args = good;
    assert_described_as("moe_layer weights=fp8" SIZES);
    assert_described_as("moe_layer weights=e4m3_block acts=e4m3_block l2_weights=fp8 shared_weights=int4" SIZES);
    args.routed = experts_of(mxfp4, E);
    args.routed.l1_bias = TENSOR(DG_BF16, E, 2 * (int64_t)INTER);
    args.shared = experts_of(fp8, 0);
    args.shared.l2 = weights_of(channels, 0, H, INTER);
    assert_described_as(
        "moe_layer weights=mxfp4 acts=16_bit bias=bf16 l2_bias=none shared_inter=384 shared_weights=fp8 "
        "shared_bias=none shared_l2_weights=e4m3_channel" SIZES);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(tokens),
                                       cmocka_unit_test(weights),
                                       cmocka_unit_test(optional_tensors),
                                       cmocka_unit_test(options),
                                       cmocka_unit_test(the_precision_follows_the_weights),
                                       cmocka_unit_test(a_call_has_one_problem)};
    return cmocka_run_group_tests(tests, set_up, NULL);
}
