/* E4M3 operands with a scale for each 32 or 64 of K. */
#include "gpu/support/gemm_test.h"

#include "harness/configs.h"
#include "harness/token/reference.h"
#include "ops/tensor.h"
#include "runtime/runtime.h"

#include <math.h>
#include <string.h>

#define CALL(op, weights, rest) op " acts=e4m3 out=fp32 weights=" weights " " rest " "
#define DENSE(weights)                                                                                                 \
    CALL("quant_dense", weights, "m=5 n=584 k=3104")                                                                   \
    CALL("quant_dense", weights, "m=30 n=584 k=1232") CALL("quant_dense", weights, "m=301 n=584 k=912")
#define GROUPS(weights)                                                                                                \
    CALL("quant_masked", weights, "groups=5 rows=3 n=264 k=672")                                                       \
    CALL("quant_masked", weights, "groups=5 rows=24 n=264 k=656")                                                      \
    CALL("quant_contiguous", weights, "groups=5 rows=150 n=264 k=720")                                                 \
    CALL("quant_contiguous", weights, "groups=37 rows=12 n=264 k=672 layout=offsets")

/* Blocks that split K start in the middle of the scales, and padding rows hold NaN. */
static void every_candidate_sums_right(void **state) {
    (void)state;
    assert_gemms_right(DENSE("mxfp8") DENSE("e4m3_block32") DENSE("e4m3_block64") GROUPS("mxfp8")
                           GROUPS("e4m3_block64"),
                       (gemm_test){.config_step = 1});
    /* The widest tile has only 16-bit results. */
    assert_gemms_right("quant_contiguous weights=e4m3_block64 acts=e4m3 groups=5 rows=150 n=584 k=720",
                       (gemm_test){.config_step = 1});
}

static void blocks_take_several_tiles_of_strided_tensors(void **state) {
    (void)state;
    assert_gemms_right(DENSE("e4m3_block32") GROUPS("mxfp8") GROUPS("e4m3_block64"),
                       (gemm_test){.variation = {.strided = true, .flip_a_scale = true, .a_scale_type = DG_UE8M0},
                                   .sm_budget = 2,
                                   .config_step = 3});
}

static void scales_that_cover_k_and_other_options(void **state) {
    (void)state;
    assert_gemms_right(CALL("quant_dense", "mxfp8", "a_scale=token m=133 n=264 k=672 bias=bf16 activation=silu")
                           CALL("quant_dense", "e4m3_block64", "a_scale=tensor m=5 n=264 k=672 c=1")
                               CALL("quant_masked", "e4m3_channel", "a_scale=ue8m0 groups=5 rows=3 n=264 k=672")
                                   CALL("quant_dense", "mxfp8", "m=1..8 n=8 k=16")
                                       CALL("quant_dense", "mxfp8", "m=5 n=136 k=0"),
                       (gemm_test){0});
}

static void disturbed_repeats_give_the_same_bits(void **state) {
    (void)state;
    assert_gemms_right(DENSE("mxfp8") DENSE("e4m3_block32")
                           CALL("quant_masked", "mxfp8", "groups=32 rows=3 n=2048 k=2080"),
                       (gemm_test){.scenario = repeats_give_the_same_bits});
}

/* The rest passes plain tensors of small integers, whose groups wgmma sums exactly. So the host can tell each bit. */

enum { N = 264, ODD_ROWS = 11, NAN_ROW = 3, LEAST_SCALE_ROW = 5 };

typedef struct {
    int32_t type;
    int64_t block;
    bool by_columns;
    int gap; /* Elements after each row or column. */
} scale_form;

typedef struct {
    dg_tensor codes, scales;
    float *values, *scale_values; /* Both [rows, K]. */
} operand;

static uint64_t random_state = 17;

static void *on_gpu(const void *host, size_t bytes) {
    void *copy = gpu_alloc(test_gpu(), bytes);
    gpu_upload(test_gpu(), copy, host, bytes);
    return copy;
}

static void *host_array(int64_t count, size_t each) {
    void *array = gpu_alloc_host(test_gpu(), (size_t)count * each);
    assert_non_null(array);
    return array;
}

/* Some rows of exponents have a 255, and some only the least. */
static float draw_scale(const scale_form *form, int64_t row, bool is_last, uint8_t *to) {
    if (form->type == DG_FP32) {
        const float scale = (float)(random_below(&random_state, 1 << 24) - (1 << 22)) * 0x1p-23F;
        memcpy(to, &scale, sizeof scale);
        return scale;
    }
    *to = row % ODD_ROWS == LEAST_SCALE_ROW ? 0 : (uint8_t)(115 + random_below(&random_state, 24));
    if (row % ODD_ROWS == NAN_ROW && is_last)
        *to = UINT8_MAX;
    return *to == UINT8_MAX ? NAN : reference_decode(DG_UE8M0, *to);
}

/* All bytes around the scales are NaN, as are those of a word that lie past K. */
static void draw_scales(const scale_form *form, int64_t rows, int64_t k, operand *made) {
    const operand_format format = {DG_E4M3, form->type, form->block};
    const int64_t height = scale_rows_of(&format, rows), width = scale_columns_of(&format, k);
    const int64_t line = (form->by_columns ? round_up(height, 4) : width) + form->gap;
    const int64_t strides[] = {form->by_columns ? 1 : line, form->by_columns ? line : 1};
    const int64_t element = dtype_bytes(form->type), bytes = line * (form->by_columns ? width : height) * element;
    const int64_t together = values_per_element(form->type), groups = ceil_div(k, block_k(form->block));
    uint8_t *stored = memset(host_array(bytes, 1), POISON_BYTE, (size_t)bytes);
    float *drawn = host_array(height * groups, sizeof *drawn);
    for (int64_t row = 0; row < height; row++)
        for (int64_t group = 0; group < groups; group++)
            drawn[row * groups + group] =
                draw_scale(form, row, group == groups - 1,
                           stored + (row * strides[0] + group / together * strides[1]) * element + group % together);
    made->scales = (dg_tensor){on_gpu(stored, (size_t)bytes), form->type, 2, {height, width}, {strides[0], strides[1]}};
    made->scale_values = host_array(rows * k, sizeof(float));
    for (int64_t i = 0; i < rows * k; i++)
        made->scale_values[i] = drawn[i / k / block_rows(form->block) * groups + i % k / block_k(form->block)];
}

static operand draw_operand(const scale_form *form, int64_t rows, int64_t k) {
    operand made = {.values = host_array(rows * k, sizeof(float))};
    uint8_t *codes = host_array(rows * k, 1);
    for (int64_t i = 0; i < rows * k; i++) {
        made.values[i] = (float)(random_below(&random_state, 9) - 4);
        codes[i] = (uint8_t)reference_encode(DG_E4M3, made.values[i]);
    }
    made.codes = PACKED_TENSOR(on_gpu(codes, (size_t)(rows * k)), DG_E4M3, rows, k);
    draw_scales(form, rows, k, &made);
    return made;
}

static float *expected_product(const operand *a, const operand *b, int64_t group_k) {
    const int64_t m = a->codes.shape[0], k = a->codes.shape[1];
    float *sums = host_array(m * N, sizeof *sums);
    for (int64_t i = 0; i < m * N; i++) {
        const int64_t a_row = i / N * k, b_row = i % N * k;
        sums[i] = 0;
        for (int64_t first = 0; first < k; first += group_k) {
            float part = 0;
            for (int64_t at = first; at < min64(first + group_k, k); at++)
                part += a->values[a_row + at] * b->values[b_row + at];
            sums[i] = fmaf(part, a->scale_values[a_row + first] * b->scale_values[b_row + first], sums[i]);
        }
    }
    return sums;
}

static void expect_bits(const dg_gemm_args *args, const config_choice *choice, const float *expected, float *found) {
    gpu_rig *gpu = test_gpu();
    const int64_t count = args->d.shape[0] * N;
    const dg_queue queue = {sizeof queue, DG_QUEUE_BATCH_INVARIANT, gpu_stream(gpu)};
    text config = {0};
    op_format_config(&quant_dense_op, &choice->config, &config);
    test_announce("m=%d k=%d, %s and %s scales [%s]", (int)args->a.shape[0], (int)args->a.shape[1],
                  dtype_name(args->a_scale.dtype), dtype_name(args->b_scale.dtype), text_string(&config));
    text_free(&config);
    gpu_set_bytes(gpu, args->d.data, 1, (size_t)count * sizeof *found);
    assert_ok(runtime_call(gpu_context(gpu), op_find_function(DG_FN_GEMM), args, &queue, config_to_force(choice)));
    gpu_download(gpu, found, args->d.data, (size_t)count * sizeof *found);
    assert_ok(gpu_finish(gpu));
    for (int64_t i = 0; i < count; i++)
        if ((isnan(expected[i]) ? !isnan(found[i]) : found[i] != expected[i]) &&
            !is_ok(FAIL(DG_CUDA_FAILED, "D[%d][%d] is %a, not %a", (int)(i / N), (int)(i % N), found[i], expected[i])))
            fail();
}

/* The call states no blocks, so the shapes tell them. */
static void expect_exact(scale_form a_form, scale_form b_form, int64_t m, int64_t k, bool every_candidate) {
    gpu_rig *gpu = test_gpu();
    device_info device = *gpu_device(gpu);
    if (device.capability != 90)
        skip();
    device.batch_invariant = true;
    gpu_reset(gpu);
    const operand a = draw_operand(&a_form, m, k), b = draw_operand(&b_form, N, k);
    const float *expected = expected_product(&a, &b, min64(block_k(a_form.block), block_k(b_form.block)));
    float *found = host_array(m * N, sizeof *found);
    const dg_gemm_args args = {.size = sizeof args,
                               .a = a.codes,
                               .a_scale = a.scales,
                               .b = b.codes,
                               .b_scale = b.scales,
                               .d = PACKED_TENSOR(gpu_alloc(gpu, (size_t)(m * N) * sizeof *found), DG_FP32, m, N)};
    op_call call;
    config_list configs;
    assert_ok(op_describe(op_find_function(DG_FN_GEMM), &args, true, &call));
    assert_ok(
        configs_select(&call, &device, (config_request){.sweep = every_candidate, .samples_hints = true}, &configs));
    assert_true(configs.count > 0);
    for (int i = 0; i < configs.count; i++)
        expect_bits(&args, &configs.choices[i], expected, found);
    configs_free(&configs);
}

static const scale_form words = {DG_UE8M0X4, SCALE_1X32, true}, bytes = {DG_UE8M0, SCALE_1X32};
static const scale_form rows32 = {DG_FP32, SCALE_1X32, true}, rows64 = {DG_FP32, SCALE_1X64, true};
static const scale_form squares32 = {DG_FP32, SCALE_32X32}, squares64 = {DG_FP32, SCALE_64X64};

/* The last stage has one, two or three groups of 32. */
static void every_tile_adds_groups_in_order(void **state) {
    (void)state;
    static const int sizes[][2] = {{7, 400}, {30, 320}, {301, 336}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        expect_exact(words, words, sizes[i][0], sizes[i][1], true);
        expect_exact(rows32, squares32, sizes[i][0], sizes[i][1], true);
        expect_exact(rows64, squares64, sizes[i][0], sizes[i][1], true);
    }
}

static scale_form laid_out(scale_form form, bool by_columns, int gap) {
    form.by_columns = by_columns;
    form.gap = gap;
    return form;
}

/* At K = 384, rows of bytes with no gap are whole words. */
static void scales_lie_at_any_strides(void **state) {
    (void)state;
    for (int way = 0; way < 16; way++) {
        const int m = way & 1 ? 133 : 7, k = way & 2 ? 384 : 336, gap = way >> 2 & 1;
        const bool by_columns = way & 8;
        expect_exact(laid_out(bytes, by_columns, gap), laid_out(bytes, by_columns, gap), m, k, false);
        expect_exact(laid_out(words, by_columns, gap), laid_out(words, !by_columns, gap), m, k, false);
        expect_exact(laid_out(rows32, by_columns, gap), laid_out(squares32, by_columns, gap), m, k, false);
    }
}

static void the_finer_operand_sets_the_groups(void **state) {
    (void)state;
    const scale_form rows128 = {DG_FP32, SCALE_1X128, true}, squares128 = {DG_FP32, SCALE_128X128};
    const scale_form pairs[][2] = {{words, squares32},   {rows32, words},  {rows64, squares32},  {words, squares64},
                                   {rows128, squares64}, {rows128, words}, {rows64, squares128}, {words, squares128}};
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        expect_exact(pairs[i][0], pairs[i][1], 7, 288, false);
        expect_exact(pairs[i][0], pairs[i][1], 133, 336, false);
    }
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(every_candidate_sums_right),
    cmocka_unit_test(blocks_take_several_tiles_of_strided_tensors),
    cmocka_unit_test(scales_that_cover_k_and_other_options),
    cmocka_unit_test(disturbed_repeats_give_the_same_bits),
    cmocka_unit_test(every_tile_adds_groups_in_order),
    cmocka_unit_test(scales_lie_at_any_strides),
    cmocka_unit_test(the_finer_operand_sets_the_groups),
};
GPU_TEST_MAIN(tests)
