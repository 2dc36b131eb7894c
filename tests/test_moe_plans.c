/* Mega MoE without a GPU: the buffer's layout, the arguments' rules, and properties of the plans. */
#include "support/arguments.h"

#include "base/arith.h"
#include "harness/configs.h"
#include "manifest/call.h"
#include "ops/moe/problems.h"
#include "ops/tensor.h"
#include "support/planning.h"

#include <math.h>
#include <stdio.h>

static _Alignas(DG_MOE_BUFFER_ALIGNMENT) char memory[2][DG_MOE_BUFFER_ALIGNMENT];

static dg_moe_layout layout_of(dg_moe_shape shape) {
    dg_moe_layout layout = {.size = sizeof layout};
    assert_ok(dg_moe_buffer_layout(&shape, &layout));
    return layout;
}

static void buffers_have_the_documented_sizes(void **state) {
    (void)state;
    static const struct {
        dg_moe_shape shape;
        int64_t pool_tokens;
        uint64_t bytes;
    } cases[] = {{{1, 32, 384, 8, 7168, 2048, DG_E2M1X2}, 9216, 134597120},
                 {{8, 256, 384, 6, 4096, 2048, DG_E4M3}, 24576, 176476928},
                 {{8, 384, 8448, 6, 7168, 3072, DG_E2M1X2_PACKED}, 414720, 5173108480}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const dg_moe_layout layout = layout_of(cases[i].shape);
        assert_int_equal(layout.bytes, cases[i].bytes);
        assert_int_equal(layout.pool_tokens, cases[i].pool_tokens);
    }
}

static void views_are_aligned_and_apart(void **state) {
    (void)state;
    const dg_moe_layout layout = layout_of((dg_moe_shape){4, 12, 77, 5, 1408, 768, DG_E2M1X2});
    assert_int_equal(layout.pool_tokens, 2304);
    const struct {
        dg_moe_view view;
        int32_t dtype;
        int64_t rows, columns;
        bool column_major;
    } views[] = {{layout.x, DG_E4M3, 77, 1408},         {layout.x_sf, DG_UE8M0X4, 77, 11},
                 {layout.topk_idx, DG_INT64, 77, 5},    {layout.topk_weights, DG_FP32, 77, 5},
                 {layout.l1_acts, DG_E4M3, 2304, 1408}, {layout.l1_acts_sf, DG_FP32, 2304, 11, true},
                 {layout.l2_acts, DG_E4M3, 2304, 768},  {layout.l2_acts_sf, DG_FP32, 2304, 6, true}};
    uint64_t end = sizeof(MoeHeader);
    for (int i = 0; i < COUNT_OF(views); i++) {
        const dg_moe_view *view = &views[i].view;
        assert_true(view->offset >= end && view->offset % DG_MOE_BUFFER_ALIGNMENT == 0);
        assert_true(view->dtype == views[i].dtype && view->shape[0] == views[i].rows &&
                    view->shape[1] == views[i].columns);
        assert_int_equal(view->stride[0], views[i].column_major ? 1 : views[i].columns);
        assert_int_equal(view->stride[1], views[i].column_major ? views[i].rows : 1);
        end = view->offset + (uint64_t)(views[i].rows * views[i].columns * dtype_bytes(view->dtype));
    }
    assert_true(layout.bytes >= end + UINT64_C(2) * 5 * 77 * 1408);
    assert_int_equal(layout_of((dg_moe_shape){4, 12, 77, 5, 1408, 768, DG_E4M3}).x_sf.dtype, DG_FP32);
}

static void only_the_pool_pads_short_blocks(void **state) {
    (void)state;
    const dg_moe_layout layout = layout_of((dg_moe_shape){1, 4, 77, 4, 2880, 360, DG_E2M1X2});
    assert_true(layout.x.shape[1] == 2880 && layout.x.stride[0] == 2880);
    assert_true(layout.x_sf.shape[1] == 23 && layout.x_sf.stride[0] == 23);
    assert_true(layout.l1_acts.shape[1] == 2880 && layout.l1_acts.stride[0] == 2944);
    assert_true(layout.l2_acts.shape[1] == 360 && layout.l2_acts.stride[0] == 384);
    assert_true(layout.l1_acts_sf.shape[1] == 23 && layout.l2_acts_sf.shape[1] == 3);
    assert_true(layout.l1_acts_sf.offset >= layout.l1_acts.offset + 2944 * (uint64_t)layout.pool_tokens);
    assert_true(layout.l2_acts_sf.offset >= layout.l2_acts.offset + 384 * (uint64_t)layout.pool_tokens);
}

static void bad_shapes_are_refused(void **state) {
    (void)state;
    static const struct {
        dg_moe_shape shape;
        const char *words;
        bool malformed;
    } cases[] = {{{0, 8, 1, 1, 128, 128, DG_E4M3}, "dg_moe_buffer_layout: shape.ranks = 0: must be from 1 to 16", true},
                 {{17, 17, 1, 1, 128, 128, DG_E4M3}, "shape.ranks = 17"},
                 {{3, 8, 1, 1, 128, 128, DG_E4M3}, "shape.experts = 8: must be a multiple of the 3 ranks"},
                 {{1, 1025, 1, 1, 128, 128, DG_E4M3}, "shape.experts = 1025"},
                 {{1, 8, -1, 1, 128, 128, DG_E4M3}, "shape.max_tokens = -1", true},
                 {{1, 8, INT32_MAX, 1, 128, 128, DG_E4M3}, "shape.max_tokens = 2147483647"},
                 {{1, 8, 1, 33, 128, 128, DG_E4M3}, "shape.topk = 33"},
                 {{1, 8, 1, 1, 2896, 128, DG_E4M3}, "shape.hidden = 2896: must be a multiple of 32"},
                 {{1, 8, 1, 1, 128, 180, DG_E4M3}, "shape.intermediate = 180: must be a multiple of 8"},
                 {{1, 8, 1, 1, 128, 0, DG_E4M3}, "shape.intermediate = 0", true},
                 {{1, 8, 1, 1, 128, 128, DG_FP32}, "shape.weight_type = 1"},
                 {{1, 8, 1, 1, 132, 0, DG_BF16}, "shape.hidden = 132: must be a multiple of 8"},
                 {{1, 8, 1, 1, 128, 128, DG_E4M3, 1}, "reserved = 1", true},
                 {{16, 1024, 1 << 20, 32, 65536, 65536, DG_E4M3}, "may have 2^38"}};
    dg_moe_layout layout = {.size = sizeof layout};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_fails(dg_moe_buffer_layout(&cases[i].shape, &layout), cases[i].malformed ? DG_INVALID : DG_UNSUPPORTED,
                     cases[i].words);
    assert_int_equal(layout.bytes, 0);
    const dg_moe_shape good = {1, 8, 1, 1, 128, 128, DG_E4M3};
    assert_fails(dg_moe_buffer_layout(NULL, &layout), DG_INVALID, "shape is null");
    assert_fails(dg_moe_buffer_layout(&good, NULL), DG_INVALID, "layout is null");
    assert_fails(dg_moe_buffer_layout(&good, &(dg_moe_layout){0}), DG_INVALID, "layout.size = 0");
}

static void every_member_of_a_shape_changes_its_fingerprint(void **state) {
    (void)state;
    const moe_shape shape = {2, 8, 384, 6, 768, 1408, 0};
    for (size_t member = 0; member < sizeof shape / sizeof(int64_t); member++) {
        moe_shape other = shape;
        ((int64_t *)&other)[member]++;
        assert_int_not_equal(moe_fingerprint(&other), moe_fingerprint(&shape));
    }
}

static void layer_arguments(void **state) {
    (void)state;
    const dg_function function = DG_FN_MEGA_MOE;
    const dg_mega_moe_args good = {.size = sizeof good,
                                   .shape = {2, 8, 100, 3, 768, 256, DG_E4M3},
                                   .buffers = (void *[]){memory[0], memory[1]},
                                   .rank = 1,
                                   .l1_weights = TENSOR(DG_E4M3, 4, 512, 768),
                                   .l1_scales = TENSOR(DG_FP32, 4, 4, 6),
                                   .l2_weights = TENSOR(DG_E4M3, 4, 768, 256),
                                   .l2_scales = TENSOR(DG_FP32, 4, 6, 2),
                                   .y = TENSOR(DG_BF16, 9, 768)};
    dg_mega_moe_args args;
    ACCEPTED(3, args.y.stride[0] = 776, args.received = TENSOR(DG_INT32, 4), args.l1_scales.stride[0] = 99);
    ACCEPTED(3, args.y.shape[0] = 0, args.y.data = NULL);
    ACCEPTED(0, args.y.shape[0] = args.rank = 0, args.shape.ranks = 1, args.shape.experts = 4, args.buffers = NULL);
    ACCEPTED(3, args.flags = DG_MOE_CLAMP | DG_MOE_FAST_MATH, args.expected_tokens = 100);
    assert_fails(OUTCOME(args.flags = 8), DG_UNSUPPORTED, "flags = 0x8");
    REFUSED("reserved = 1", args.reserved = 1);
    REFUSED("shape.topk = 0", args.shape.topk = 0);
    REFUSED("rank = 2: must be from 0 to 1", args.rank = 2);
    REFUSED("rank = -1", args.rank = -1);
    REFUSED("first_expert = -1", args.first_expert = -1);
    REFUSED("timeout_ms = -1", args.timeout_ms = -1);
    REFUSED("expected_tokens = 101", args.expected_tokens = 101);
    REFUSED("limit = -1", args.flags = DG_MOE_CLAMP, args.limit = -1);
    REFUSED("limit = nan", args.flags = DG_MOE_CLAMP, args.limit = NAN);
    REFUSED("buffers is null", args.buffers = NULL);
    REFUSED("buffers[0] is null", args.buffers = ((void *[]){NULL, memory[1]}));
    REFUSED("must be aligned to 256", args.buffers = ((void *[]){memory[0], memory[1] + 16}));
    REFUSED("must differ from buffers[0]", args.buffers = ((void *[]){memory[0], memory[0]}));
    UNSERVED("l1_weights.dtype = 5", args.l1_weights.dtype = DG_E2M1X2);
    REFUSED("l1_weights.shape[0] = 8: must be 4 (E / R)", args.l1_weights.shape[0] = 8);
    REFUSED("l1_weights.shape[1] = 256: must be 512 (2 I)", args.l1_weights.shape[1] = 256);
    ACCEPTED(3, args.l2_weights.stride[1] = 272, args.l2_weights.stride[0] = 1 << 20);
    UNSERVED("l2_weights.stride[1] = 264: must be a multiple of 16 bytes", args.l2_weights.stride[1] = 264);
    UNSERVED("l2_weights.data", args.l2_weights.data = somewhere + 8);
    REFUSED("l1_scales.shape[2] = 24", args.l1_scales.shape[2] = 24);
    REFUSED("l2_scales.data is null", args.l2_scales.data = NULL);
    ACCEPTED_AS("OUTPUT_TYPE", args.y.dtype, DG_FP16);
    UNSERVED("y.dtype = 1", args.y.dtype = DG_FP32);
    REFUSED("y.shape[0] = 101: must be from 0 to max_tokens = 100", args.y.shape[0] = 101);
    UNSERVED("y.stride[0] = 772", args.y.stride[0] = 772);
    REFUSED("overlap", args.y.stride[0] = 760);
    REFUSED("received.shape[0] = 8", args.received = TENSOR(DG_INT32, 8));

#define MXFP4                                                                                                          \
    args.shape.weight_type = DG_E2M1X2, args.l1_weights = TENSOR(DG_E2M1X2_PACKED, 4, 512, 384),                       \
    args.l2_weights = TENSOR(DG_E2M1X2_PACKED, 4, 768, 128), args.l1_scales = TENSOR(DG_UE8M0X4, 4, 512, 6),           \
    args.l2_scales = TENSOR(DG_UE8M0X4, 4, 768, 2)
    ACCEPTED(3, MXFP4);
    ACCEPTED(3, MXFP4, args.l1_weights.dtype = args.l2_weights.dtype = DG_E2M1X2);
    UNSERVED("l2_weights.dtype = 5", MXFP4, args.l2_weights.dtype = DG_E2M1X2);
    REFUSED("l1_weights.shape[2] = 768: must be 384 (H / 2)", MXFP4, args.l1_weights.shape[2] = 768);
    UNSERVED("l1_scales.dtype = 1", MXFP4, args.l1_scales.dtype = DG_FP32);

#define REORDERED args.flags = DG_MOE_DEEP_GEMM_ORDER
    ACCEPTED(3, REORDERED, args.l2_weights.stride[0] = 1 << 20);
    ACCEPTED(3, REORDERED, MXFP4, args.shape.weight_type = DG_E4M3);
    REFUSED("must be E4M3 in DeepGEMM's order", REORDERED, MXFP4);
    UNSERVED("l1_weights.stride[0] = 1048576: must be 393216", REORDERED, args.l1_weights.stride[0] = 1 << 20);
    UNSERVED("hidden = 768 and inter = 240: must be multiples of 128", REORDERED, args.shape.intermediate = 240,
             args.l1_weights = TENSOR(DG_E4M3, 4, 480, 768), args.l2_weights = TENSOR(DG_E4M3, 4, 768, 240));
}

static void arguments_for_widths_that_end_inside_a_block(void **state) {
    (void)state;
    const dg_function function = DG_FN_MEGA_MOE;
    dg_mega_moe_args good = {.size = sizeof good,
                             .shape = {1, 2, 100, 4, 2880, 360, DG_E4M3},
                             .buffers = (void *[]){memory[0]},
                             .first_expert = 286,
                             .l1_weights = TENSOR(DG_E4M3, 2, 720, 2880),
                             .l1_scales = TENSOR(DG_FP32, 2, 6, 23),
                             .l2_weights = TENSOR(DG_E4M3, 2, 2880, 368),
                             .l2_scales = TENSOR(DG_FP32, 2, 23, 3),
                             .y = TENSOR(DG_BF16, 9, 2880)};
    dg_mega_moe_args args;
    ACCEPTED(3, args.l2_weights.shape[2] = 360);
    UNSERVED("l2_weights.stride[1] = 360", args.l2_weights = TENSOR(DG_E4M3, 2, 2880, 360));
    REFUSED("l1_scales.shape[2] = 22: must be 23 (H / 128, rounded up)", args.l1_scales.shape[2] = 22);

    good.shape.weight_type = DG_E2M1X2;
    good.l1_weights = TENSOR(DG_E2M1X2_PACKED, 2, 720, 1440), good.l1_scales = TENSOR(DG_UE8M0X4, 2, 720, 23);
    good.l2_weights = TENSOR(DG_E2M1X2_PACKED, 2, 2880, 192), good.l2_scales = TENSOR(DG_UE8M0X4, 2, 2880, 3);
    ACCEPTED(3, args.first_expert = 0);
    REFUSED("l2_weights.shape[2] = 180: must be 192", args.l2_weights.shape[2] = 180);
    ACCEPTED(3, args.l1_weights.dtype = args.l2_weights.dtype = DG_E2M1X2, args.l2_weights.shape[2] = 180);
}

static void arguments_for_loading_tokens(void **state) {
    (void)state;
    const dg_function function = DG_FN_MOE_LOAD_TOKENS;
    const dg_moe_load_tokens_args good = {.size = sizeof good,
                                          .shape = {2, 8, 100, 3, 768, 256, DG_E4M3},
                                          .buffer = memory[0],
                                          .x = TENSOR(DG_BF16, 9, 768),
                                          .topk_idx = TENSOR(DG_INT32, 9, 3),
                                          .topk_weights = TENSOR(DG_FP32, 9, 3)};
    dg_moe_load_tokens_args args;
    ACCEPTED(1, args.x.stride[0] = 776, args.topk_idx.stride[0] = 5);
    ACCEPTED(0, args.x.shape[0] = args.topk_idx.shape[0] = args.topk_weights.shape[0] = 0, args.buffer = NULL);
    REFUSED("x.shape[0] = 9: must be from 0 to max_tokens = 8", args.shape.max_tokens = 8);
    REFUSED("x.shape[1] = 640", args.x.shape[1] = 640);
    UNSERVED("x.data", args.x.data = somewhere + 2);
    REFUSED("topk_idx.shape[1] = 4", args.topk_idx.shape[1] = 4);
    UNSERVED("topk_weights.dtype = 2", args.topk_weights.dtype = DG_BF16);
    REFUSED("buffer is null", args.buffer = NULL);
}

/* The other rank answers as this one did. */
static int gather_an_echo(void *calls, const void *mine, void *all, uint64_t bytes) {
    ++*(int *)calls;
    for (uint64_t i = 0; i < 2 * bytes; i++)
        ((char *)all)[i] = ((const char *)mine)[i % bytes];
    return 0;
}

static void host_functions_refuse_bad_arguments(void **state) {
    (void)state;
    dg_context *context = NULL;
    assert_ok(dg_context_create(&(dg_context_options){sizeof(dg_context_options), .device = "h100"}, &context));
    assert_fails(dg_moe_check(context, NULL, NULL, NULL), DG_INVALID, "dg_moe_check: buffer is null");
    assert_fails(dg_moe_reset(context, memory[0] + 1, NULL), DG_INVALID, "must be aligned to 256");

    const dg_moe_transform_weights_args good = {sizeof good,
                                                0,
                                                TENSOR(DG_E2M1X2, 2, 8, 128),
                                                TENSOR(DG_UE8M0, 2, 8, 8),
                                                TENSOR(DG_E2M1X2_PACKED, 2, 8, 128),
                                                TENSOR(DG_UE8M0X4, 2, 8, 2)};
    dg_moe_transform_weights_args args = good;
    args.out_scales.shape[1] = 9;
    assert_fails(dg_moe_transform_weights(context, &args, NULL), DG_INVALID, "out_scales.shape[1] = 9");
    args = good, args.out_weights.dtype = DG_E4M3;
    assert_fails(dg_moe_transform_weights(context, &args, NULL), DG_UNSUPPORTED, "output.dtype = 4");
    args = good, args.scales.shape[2] = 4;
    assert_fails(dg_moe_transform_weights(context, &args, NULL), DG_INVALID, "shape[2]");

    /* A rank that fails still tells the others, who would otherwise wait for it forever. */
    dg_moe_shape shape = {2, 8, 100, 3, 768, 256, DG_E4M3};
    dg_moe_group *group = NULL;
    int gathers = 0;
    assert_fails(dg_moe_group_create(context, &shape, 0, NULL, NULL, &group), DG_INVALID, "all_gather is null");
    assert_fails(dg_moe_group_create(context, &shape, 2, gather_an_echo, &gathers, &group), DG_INVALID, "rank = 2");
    shape.hidden = 100;
    assert_fails(dg_moe_group_create(context, &shape, 0, gather_an_echo, &gathers, &group), DG_UNSUPPORTED,
                 "hidden = 100");
    assert_int_equal(gathers, 2);
    assert_null(group);
    dg_moe_group_destroy(group, gather_an_echo, &gathers);
    dg_context_destroy(context);
}

static int below(uint64_t *random, int limit) {
    return (int)random_below(random, limit);
}

static void expect_launches_that_fit(const op_call *call, const device_info *device) {
    config_list configs;
    assert_ok(configs_select(call, device, (config_request){.sweep = true}, &configs));
    assert_true(configs.count > 0);
    for (int i = 0; i < configs.count; i++) {
        assert_true(isfinite(configs.choices[i].cost));
        assert_ok(op_make_plan(call, device, &configs.choices[i].config, NULL, &plan));
        assert_true(plan.step_count == 3 && plan.workspace_bytes == 0);
        const plan_step *experts = &plan.steps[1], *combine = &plan.steps[2];
        assert_in_range(experts->grid[0], 1, device->sm_budget);
        assert_true(experts->shared_bytes <= (uint32_t)device->shared_bytes_per_block);
        assert_true(experts->cluster <= 2 && experts->grid[0] % experts->cluster == 0);
        assert_in_range(combine->grid[0], 1, device->sm_budget);
        assert_in_range(combine->threads, 32, 1024);
    }
    configs_free(&configs);
}

static void the_type_of_y_changes_only_the_last_kernel(void **state) {
    (void)state;
    const device_info device = h100();
    const op_call bf16 = parsed_call("moe_fp8 tokens=9 experts=8 topk=3 hidden=768 inter=256");
    const op_call fp16 = parsed_call("moe_fp8 tokens=9 experts=8 topk=3 hidden=768 inter=256 out=fp16");
    kernel_set warmed = {0};
    assert_ok(kernel_set_add_call(&warmed, &bf16, 9, 9, &device));
    assert_ok(op_make_plan(&fp16, &device, NULL, NULL, &plan));
    assert_int_equal(plan.step_count, 3);
    for (int step = 0; step < 3; step++)
        assert_int_equal(count_kernel(&warmed, &plan.steps[step].kernel), step < 2);
    kernel_set_free(&warmed);
}

static void warmed_kernels_serve_every_count_and_budget(void **state) {
    (void)state;
    uint64_t random = 6;
    const device_info whole = h100();
    for (int shape = 0; shape < 60; shape++) {
        const int ranks = 1 << below(&random, 5), most = 1 + below(&random, 1 << below(&random, 15));
        char line[200];
        snprintf(line, sizeof line, "moe_fp%d tokens=1..%d ranks=%d experts=%d topk=%d hidden=%d inter=%d",
                 shape % 2 ? 8 : 4, most, ranks, ranks * (1 + below(&random, 64)), 1 + below(&random, 32),
                 32 * (1 + below(&random, 256)), (8 << shape % 5) * (1 + below(&random, 64)));
        const call_range range = parsed_range(line);
        kernel_set warmed = {0};
        assert_ok(kernel_set_add_call(&warmed, &range.call, 1, most, &whole));
        const int count = warmed.count;
        assert_in_range(count, 3, 10);
        for (int i = 0; i < 8; i++) {
            device_info device = whole;
            device.sm_budget = i == 0 ? whole.sm_count : i == 1 ? 1 : 1 + below(&random, whole.sm_count);
            const op_call call = call_with_rows(&range, i == 2 && ranks > 1 ? 0 : 1 + below(&random, most));
            expect_launches_that_fit(&call, &device);
            assert_ok(configs_add_kernels(&call, &device, (config_request){.sweep = true}, &warmed));
        }
        if (warmed.count != count)
            fail_test("%s needs a kernel that was not warmed", line);
        kernel_set_free(&warmed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(buffers_have_the_documented_sizes),
                                       cmocka_unit_test(views_are_aligned_and_apart),
                                       cmocka_unit_test(only_the_pool_pads_short_blocks),
                                       cmocka_unit_test(bad_shapes_are_refused),
                                       cmocka_unit_test(every_member_of_a_shape_changes_its_fingerprint),
                                       cmocka_unit_test(layer_arguments),
                                       cmocka_unit_test(arguments_for_widths_that_end_inside_a_block),
                                       cmocka_unit_test(arguments_for_loading_tokens),
                                       cmocka_unit_test(host_functions_refuse_bad_arguments),
                                       cmocka_unit_test(the_type_of_y_changes_only_the_last_kernel),
                                       cmocka_unit_test(warmed_kernels_serve_every_count_and_budget)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
