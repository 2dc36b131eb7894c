/* Under DG_QUEUE_BATCH_INVARIANT a row has the same bits in every batch, position and grouping, with every config. */
#include "gpu/support/gemm_test.h"

#include "harness/configs.h"
#include "harness/gpu_internal.h"
#include "harness/watchdog.h"
#include "ops/tensor.h"
#include "runtime/runtime.h"

#include <stdio.h>

enum { GROUPS = 4, GROUP_ROWS = 544, ROWS = GROUPS * GROUP_ROWS, N = 640, K = 2176 };

/* A masked trial lends its tensors, which every kind of call can view. */
typedef struct {
    op_trial trial;
    dg_grouped_gemm_args masked;
    size_t row_bytes;
    char *expected; /* [GROUPS, ROWS, N]: every row times every group's weights, from one dense call each. */
    int32_t *layout;
    uint64_t random;
} fixture;

/* `rows` rows of D from `d_row` are those of A from `a_row`, times the weights of `group`. */
typedef struct {
    int64_t group, a_row, d_row, rows;
} span;

/* One index of the first dimension. A tensor that is left out stays so. */
static dg_tensor of_group(dg_tensor tensor, int64_t group) {
    if (tensor.ndim == 0)
        return tensor;
    return (dg_tensor){(char *)tensor.data + group * tensor.stride[0] * dtype_bytes(tensor.dtype),
                       tensor.dtype,
                       tensor.ndim - 1,
                       {tensor.shape[1], tensor.shape[2]},
                       {tensor.stride[1], tensor.stride[2]}};
}

/* The groups' rows follow one another, so any run of them is a matrix. */
static dg_tensor rows_of(dg_tensor tensor, int64_t first, int64_t count) {
    if (tensor.ndim == 0)
        return tensor;
    tensor = of_group(tensor, 0);
    tensor.data = of_group(tensor, first).data;
    tensor.shape[0] = count;
    return tensor;
}

static dg_gemm_args dense_args(const fixture *in, span part) {
    dg_epilogue epilogue = in->masked.epilogue;
    epilogue.bias = of_group(epilogue.bias, part.group);
    return (dg_gemm_args){.size = sizeof(dg_gemm_args),
                          .flags = in->masked.flags,
                          .a = rows_of(in->masked.a, part.a_row, part.rows),
                          .a_scale = rows_of(in->masked.a_scale, part.a_row, part.rows),
                          .b = of_group(in->masked.b, part.group),
                          .b_scale = of_group(in->masked.b_scale, part.group),
                          .d = rows_of(in->masked.d, part.d_row, part.rows),
                          .epilogue = epilogue,
                          .weights = {of_group(in->masked.weights.data, part.group), in->masked.weights.format}};
}

static int64_t below(fixture *in, int64_t limit) {
    return random_below(&in->random, limit);
}

static int64_t count_different(fixture *in, dg_function function, const void *args, const op_config *config,
                               const span *parts, int part_count) {
    gpu_rig *gpu = in->trial.gpu;
    char *d = in->masked.d.data;
    gpu_set_bytes(gpu, d, POISON_BYTE, ROWS * in->row_bytes);
    assert_ok(runtime_call(in->trial.context, op_find_function(function), args, &in->trial.queue, config));
    for (const span *part = parts; part < parts + part_count; part++)
        gpu_queue_comparison(gpu, d + part->d_row * in->row_bytes,
                             in->expected + (part->group * ROWS + part->a_row) * in->row_bytes,
                             part->rows * in->row_bytes);
    const int64_t different = gpu_take_differences(gpu, NULL);
    assert_ok(gpu_finish(gpu));
    return different;
}

static config_list candidates_of(const fixture *in, dg_function function, const void *args, op_call *call) {
    device_info device = *gpu_device(in->trial.gpu);
    device.batch_invariant = (in->trial.queue.flags & DG_QUEUE_BATCH_INVARIANT) != 0;
    device.sm_budget = in->trial.queue.sm_budget ? in->trial.queue.sm_budget : device.sm_count;
    config_list configs;
    assert_ok(op_describe(op_find_function(function), args, true, call));
    assert_ok(configs_select(call, &device, (config_request){.sweep = true, .samples_hints = true}, &configs));
    assert_true(configs.count > 0);
    return configs;
}

static void expect_same_bits(fixture *in, dg_function function, const void *args, const span *parts, int part_count) {
    in->trial.queue.flags = DG_QUEUE_BATCH_INVARIANT | (below(in, 2) ? DG_QUEUE_PDL : 0);
    in->trial.queue.sm_budget = below(in, 4) ? 0 : 1 + (int)below(in, gpu_device(in->trial.gpu)->sm_count);
    op_call call;
    config_list configs = candidates_of(in, function, args, &call);
    for (int i = 0; i < configs.count; i++) {
        text config = {0};
        op_format_config(call.op, &configs.choices[i].config, &config);
        test_announce("%s, %lld rows first [%s]", call.op->name, (long long)parts[0].rows, text_string(&config));
        text_free(&config);
        const int64_t different =
            count_different(in, function, args, config_to_force(&configs.choices[i]), parts, part_count);
        if (!is_ok(different ? FAIL(DG_CUDA_FAILED, "%lld bytes differ", (long long)different) : DG_OK))
            fail();
    }
    configs_free(&configs);
}

static void set_up(fixture *in, const char *op, int fp4_scale_spread) {
    char call[200];
    snprintf(call, sizeof call, "%s groups=%d rows=%d max_m=%d n=%d k=%d", op, GROUPS, GROUP_ROWS, GROUP_ROWS, N, K);
    *in = (fixture){.random = 1};
    start_gemm(&in->trial, call, &(gemm_variation){.flip_a_scale = true, .b_scale_spread = fp4_scale_spread});
    gemm_set_group_sizes(&in->trial, (int32_t[GROUPS]){GROUP_ROWS, GROUP_ROWS, GROUP_ROWS, GROUP_ROWS});
    in->masked = *(const dg_grouped_gemm_args *)in->trial.workload->arguments(&in->trial, 0);
    in->row_bytes = (size_t)N * (size_t)dtype_bytes(in->masked.d.dtype);
    in->expected = gpu_alloc(in->trial.gpu, in->row_bytes * GROUPS * ROWS);
    in->layout = gpu_alloc(in->trial.gpu, ROWS * sizeof *in->layout);
    in->trial.queue = (dg_queue){sizeof(dg_queue), DG_QUEUE_BATCH_INVARIANT, in->trial.queue.stream};

    dg_gemm_args dense = dense_args(in, (span){.rows = ROWS});
    watchdog_stop(); /* On few cores, compiling takes minutes. */
    assert_ok(dg_prepare(in->trial.context, DG_FN_GEMM, &dense, 1, ROWS));
    assert_ok(dg_prepare(in->trial.context, DG_FN_GROUPED_GEMM, &in->masked, 1, GROUP_ROWS));
    assert_trial_right(&in->trial, NULL);
    in->trial.queue.workspace = NULL;
    for (int64_t group = 0; group < GROUPS; group++) {
        dense = dense_args(in, (span){.group = group, .rows = ROWS});
        dense.d.data = in->expected + group * ROWS * in->row_bytes;
        assert_ok(dg_gemm(in->trial.context, &dense, &in->trial.queue));
    }
}

static void in_dense_batches(fixture *in) {
    static const int counts[] = {1, 2, 7, 8, 13, 16, 31, 33, 64, 65, 128, 133, 300, 513, 1100, ROWS};
    for (int i = 0; i < COUNT_OF(counts); i++) {
        const span part = {below(in, GROUPS), below(in, ROWS - counts[i] + 1), 0, counts[i]};
        const dg_gemm_args args = dense_args(in, part);
        expect_same_bits(in, DG_FN_GEMM, &args, &part, 1);
    }
}

static void in_masked_groups(fixture *in, int expected_m) {
    int32_t counts[GROUPS];
    span parts[GROUPS];
    for (int64_t group = 0; group < GROUPS; group++) {
        counts[group] = (int32_t)(1 + below(in, min64(2 * (int64_t)expected_m, GROUP_ROWS)));
        parts[group] = (span){group, group * GROUP_ROWS, group * GROUP_ROWS, counts[group]};
    }
    dg_grouped_gemm_args args = in->masked;
    args.expected_m = expected_m;
    args.layout.data = in->layout;
    gpu_upload(in->trial.gpu, in->layout, counts, sizeof counts);
    expect_same_bits(in, DG_FN_GROUPED_GEMM, &args, parts, GROUPS);
}

static void in_contiguous_groups(fixture *in, int expected_m, int grouping) {
    const int64_t alignment = grouping == DG_GROUP_BY_OFFSETS ? 1 : 16 << below(in, 4), first = below(in, 100);
    static int32_t layout[ROWS];
    span parts[GROUPS];
    int64_t m = 0;
    layout[0] = 0;
    for (int64_t group = 0; group < GROUPS; group++) {
        const int64_t start = m, end = start + 1 + below(in, min64(2 * (int64_t)expected_m, 512));
        parts[group] = (span){group, first + start, start, end - start};
        m = round_up(end, alignment);
        for (int64_t row = start; row < m && grouping == DG_GROUP_BY_IDS; row++)
            layout[row] = row < end ? (int32_t)group : -1;
        if (grouping != DG_GROUP_BY_IDS)
            layout[group + (grouping == DG_GROUP_BY_OFFSETS)] = (int32_t)end;
    }
    dg_grouped_gemm_args args = in->masked;
    args.a = rows_of(args.a, first, m);
    args.a_scale = rows_of(args.a_scale, first, m);
    args.d = rows_of(args.d, 0, m);
    args.layout = PACKED_TENSOR(in->layout, DG_INT32,
                                grouping == DG_GROUP_BY_IDS ? m : GROUPS + (grouping == DG_GROUP_BY_OFFSETS));
    args.grouping = grouping;
    args.alignment = alignment > 1 ? (int32_t)alignment : 0;
    args.expected_m = expected_m;
    gpu_upload(in->trial.gpu, in->layout, layout, sizeof layout);
    expect_same_bits(in, DG_FN_GROUPED_GEMM, &args, parts, GROUPS);
}

static void in_batched_products(fixture *in, int64_t rows) {
    dg_gemm_args args = {sizeof args,  in->masked.flags,   in->masked.a,      in->masked.a_scale,
                         in->masked.b, in->masked.b_scale, .d = in->masked.d, .epilogue = in->masked.epilogue};
    args.a.shape[1] = args.d.shape[1] = rows;
    args.a_scale.shape[1] = args.a_scale.ndim ? rows : 0;
    span parts[GROUPS];
    for (int64_t group = 0; group < GROUPS; group++)
        parts[group] = (span){group, group * GROUP_ROWS, group * GROUP_ROWS, rows};
    expect_same_bits(in, DG_FN_BATCHED_GEMM, &args, parts, GROUPS);
}

static void expect_invariant_rows(const char *masked_op, int fp4_scale_spread) {
    static const int typical_rows[] = {3, 12, 30, 60, 100, 400};
    fixture in;
    set_up(&in, masked_op, fp4_scale_spread);
    in_dense_batches(&in);
    for (int i = 0; i < COUNT_OF(typical_rows); i++) {
        in_masked_groups(&in, typical_rows[i]);
        for (int grouping = DG_GROUP_BY_IDS; grouping <= DG_GROUP_BY_OFFSETS; grouping++)
            in_contiguous_groups(&in, typical_rows[i], grouping);
        if (in.masked.a.dtype == in.masked.b.dtype)
            in_batched_products(&in, typical_rows[i]);
    }
}

/* FP32 results show a change that rounding to BF16 would mostly hide. */
#define INVARIANCE_TEST(name, masked_op, fp4_scale_spread)                                                             \
    static void name(void **state) {                                                                                   \
        (void)state;                                                                                                   \
        expect_invariant_rows(masked_op, fp4_scale_spread);                                                            \
    }
INVARIANCE_TEST(fp8_rows_to_fp32, "fp8_masked out=fp32", 0)
INVARIANCE_TEST(fp8_rows_to_bf16, "fp8_masked", 0)
INVARIANCE_TEST(bf16_rows_to_fp32, "bf16_masked out=fp32", 0)
INVARIANCE_TEST(bf16_rows_to_bf16, "bf16_masked", 0)
INVARIANCE_TEST(fp8_rows_with_an_epilogue,
                "fp8_masked out=fp32 a_scale=token b_scale=channel alpha=0.03 bias=bf16 activation=silu", 0)
INVARIANCE_TEST(fp16_rows_with_an_epilogue, "bf16_masked type=fp16 out=fp16 alpha=0.03 bias=fp32 activation=gelu", 0)
INVARIANCE_TEST(rows_with_dequantized_weights, "quant_masked weights=mxfp4 acts=bf16 out=fp32", 0)
INVARIANCE_TEST(rows_with_int4_and_e4m3, "quant_masked weights=int4 acts=e4m3 out=fp32", 0)
INVARIANCE_TEST(rows_with_fine_scales, "quant_masked weights=mxfp8 acts=e4m3 out=fp32", 0)
INVARIANCE_TEST(fp4_rows_to_fp32, "fp4_masked out=fp32", 0)
INVARIANCE_TEST(fp4_rows_with_scales_far_apart, "fp4_masked out=fp32 a_scale=ue8m0", 40)

static void without_the_flag_a_split_changes_bits(void **state) {
    (void)state;
    fixture in;
    set_up(&in, "fp8_masked out=fp32", 0);
    in.trial.queue.flags = 0;
    const span part = {.rows = 8};
    const dg_gemm_args args = dense_args(&in, part);
    op_call call;
    config_list configs = candidates_of(&in, DG_FN_GEMM, &args, &call);
    int changed = 0;
    for (int i = 0; i < configs.count; i++)
        changed += count_different(&in, DG_FN_GEMM, &args, &configs.choices[i].config, &part, 1) > 0;
    assert_in_range(changed, 1, configs.count - 1);
    configs_free(&configs);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(fp8_rows_to_fp32),
    cmocka_unit_test(fp8_rows_to_bf16),
    cmocka_unit_test(bf16_rows_to_fp32),
    cmocka_unit_test(bf16_rows_to_bf16),
    cmocka_unit_test(fp8_rows_with_an_epilogue),
    cmocka_unit_test(fp16_rows_with_an_epilogue),
    cmocka_unit_test(rows_with_dequantized_weights),
    cmocka_unit_test(rows_with_int4_and_e4m3),
    cmocka_unit_test(rows_with_fine_scales),
    cmocka_unit_test(fp4_rows_to_fp32),
    cmocka_unit_test(fp4_rows_with_scales_far_apart),
    cmocka_unit_test(without_the_flag_a_split_changes_bits),
};
GPU_TEST_MAIN(tests)
