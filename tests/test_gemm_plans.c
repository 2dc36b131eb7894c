/* Properties of the GEMM planners, over seeded sweeps of every operator's fields. */
#include "support/test.h"

#include "base/arith.h"
#include "fake_driver/fake_driver.h"
#include "harness/configs.h"
#include "harness/workload.h"
#include "manifest/call.h"
#include "ops/gemm/sizes.h"
#include "ops/tensor.h"
#include "runtime/gpu_state.h"
#include "runtime/tensor_map.h"
#include "support/planning.h"
#include "support/scratch.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { CALLS_PER_OPERATOR = 60, MAX_ROWS = 131072, MAX_KERNELS = 16, MAX_CLUSTER = 8, MAX_RESIDENT = 3 };

typedef struct {
    call_range range;
    device_info device;
    uint64_t random;
    int too_large; /* Calls of the current operator that a test had to leave out. */
} sample;

/* Fails with the call that broke the rule. */
#define EXPECT(of, rule) ((rule) ? (void)0 : fail_sample(of, #rule))

static void fail_sample(const sample *of, const char *rule) {
    text call = {0};
    call_format_one(&of->range.call, &call);
    fail_test("%s on %d SMs: not %s (last error: %s)", call.data, of->device.sm_budget, rule, error_text());
}

static int64_t below(sample *from, int64_t limit) {
    return random_below(&from->random, limit);
}

/* From 1 to `most`, with every order of magnitude as likely. */
static int64_t up_to(sample *from, int64_t most) {
    return 1 + below(from, max64(most >> below(from, 64 - __builtin_clzll((uint64_t)most)), 1));
}

static int64_t random_integer(sample *from, const op_field *field) {
    if (field->counts_rows)
        return up_to(from, MAX_ROWS);
    if (strcmp(field->name, "groups") == 0 || strcmp(field->name, "h") == 0)
        return below(from, 10) ? up_to(from, 512) : 65536;
    if (strcmp(field->name, "alignment") == 0)
        return 16 * (1 + below(from, 16));
    if (strncmp(field->name, "head_", strlen("head_")) == 0)
        return below(from, 2) ? 0 : 8 << below(from, 5);
    if (!field->required && below(from, 2))
        return field->fallback;
    if (strcmp(field->name, "m") == 0 || strcmp(field->name, "max_m") == 0)
        return up_to(from, 32768);
    const int64_t unit = below(from, 6) ? 8 << below(from, 5) : 1;
    return unit * up_to(from, 32768 / unit);
}

static void set_at_random(sample *from, const op_field *field, call_builder *builder) {
    char value[32];
    int choices = 0;
    while (field->kind == FIELD_CHOICE && field->choices[choices].name)
        choices++;
    if (choices > 0)
        snprintf(value, sizeof value, "%s", field->choices[below(from, choices)].name);
    else
        snprintf(value, sizeof value, "%lld",
                 (long long)(field->kind == FIELD_FLAG ? below(from, 2) : random_integer(from, field)));
    assert_ok(call_set(builder, field->name, value));
}

static void draw_call(sample *from, const op_definition *op) {
    for (int attempt = 0; attempt < 1000; attempt++) {
        call_builder builder;
        assert_ok(call_begin(&builder, op->name));
        for (const op_field *field = op->fields; field->name; field++)
            set_at_random(from, field, &builder);
        assert_ok(call_finish(&builder, &from->range));
        if (op_check(&from->range.call, &from->device) == DG_OK)
            return;
    }
    fail_test("%s accepts no random call: %s", op->name, error_text());
}

static bool is_gemm(const op_definition *op) {
    return workload_find(op->name) == workload_find("fp8_dense");
}

static bool is_past_a_size_limit(sample *each, const op_call *call) {
    const bool refused = op_check(call, &each->device) != DG_OK;
    each->too_large += refused;
    return refused;
}

static void for_random_calls(uint64_t seed, void (*expect)(sample *each)) {
    const device_info devices[] = {h100(), profile_named("h200")};
    sample each = {.random = seed};
    int operators = 0;
    for (const op_definition *const *op = all_operators; *op; op++) {
        operators += is_gemm(*op);
        each.too_large = 0;
        for (int i = 0; i < CALLS_PER_OPERATOR && is_gemm(*op); i++) {
            each.device = devices[i % 2];
            draw_call(&each, *op);
            expect(&each);
        }
        assert_in_range(each.too_large, 0, CALLS_PER_OPERATOR / 2);
    }
    assert_true(operators >= 18);
}

static void expect_in_bounds(const sample *of, const op_plan *plan, const plan_step *step, const plan_address *hole,
                             size_t bytes) {
    EXPECT(of, hole->param_offset + bytes <= step->param_bytes && hole->param_offset % min64(bytes, 64) == 0);
    EXPECT(of, hole->slot != SLOT_WORKSPACE || hole->byte_offset < plan->workspace_bytes);
}

/* The fake driver holds a map to the rules of cuda.h. */
static void expect_a_legal_map(const sample *of, const plan_step *step, const plan_map *map) {
    static gpu_state gpu;
    gpu.device = of->device;
    assert_ok(driver_open(&gpu.driver));
    CUtensorMap encoded;
    EXPECT(of, tensor_map_encode(&gpu, &map->layout, fake_memory(0, map->base.byte_offset), &encoded) == DG_OK);
    int64_t box_bytes = dtype_bytes(map->layout.dtype);
    for (int dim = 0; dim < map->layout.rank; dim++)
        box_bytes *= map->layout.box[dim];
    EXPECT(of, step->shared_bytes == 0 || box_bytes <= step->shared_bytes);
}

static void expect_a_legal_step(const sample *of, const op_plan *plan, const plan_step *step) {
    EXPECT(of, step->shared_bytes <= (uint32_t)of->device.shared_bytes_per_block);
    EXPECT(of, step->threads >= 32 && step->threads <= 1024 && step->threads % 32 == 0);
    EXPECT(of, step->grid[0] >= 1 && step->grid[0] <= INT32_MAX);
    EXPECT(of, step->grid[1] >= 1 && step->grid[1] <= 65535 && step->grid[2] >= 1 && step->grid[2] <= 65535);
    EXPECT(of, step->cluster <= MAX_CLUSTER && step->grid[0] % max64(step->cluster, 1) == 0);
    for (int i = 0; i < step->address_count; i++)
        expect_in_bounds(of, plan, step, &step->addresses[i], sizeof(void *));
    for (int i = 0; i < step->map_count; i++) {
        expect_in_bounds(of, plan, step, &step->maps[i].base, sizeof(CUtensorMap));
        expect_a_legal_map(of, step, &step->maps[i]);
    }
}

static void for_each_step(sample *each, void (*expect)(const sample *, const op_plan *, const plan_step *)) {
    static op_plan plan;
    const op_call *call = &each->range.call;
    config_list configs;
    EXPECT(each, configs_select(call, &each->device, (config_request){.sweep = true}, &configs) == DG_OK);
    EXPECT(each, configs.count > 0);
    for (int i = 0; i < configs.count; i++) {
        EXPECT(each, isfinite(configs.choices[i].cost) && configs.choices[i].cost > 0);
        plan.workspace_bytes = plan.step_count = 0;
        call->op->plan(&call->problem, &each->device, &configs.choices[i].config, &plan);
        EXPECT(each, plan.step_count > 0);
        for (int step = 0; step < plan.step_count; step++)
            expect(each, &plan, &plan.steps[step]);
    }
    configs_free(&configs);
}

static void expect_legal_launches(sample *each) {
    for_each_step(each, expect_a_legal_step);
    each->device.sm_budget = (int)up_to(each, each->device.sm_count);
    for_each_step(each, expect_a_legal_step);
}

static void every_candidate_fits_the_gpu_and_has_legal_tensor_maps(void **state) {
    (void)state;
    fake_reset();
    for_random_calls(1, expect_legal_launches);
}

static bool multiplies(const kernel_spec *kernel) {
    return kernel->mma_count > 0;
}

/* Blocks spread over the SMs before they share one. The budget is for the multiplying kernel. */
static void expect_within_budget(const sample *of, const op_plan *plan, const plan_step *step) {
    (void)plan;
    const device_info *device = &of->device;
    if (!multiplies(&step->kernel))
        return;
    const int64_t resident = min64(device->shared_bytes_per_sm / step->shared_bytes, MAX_RESIDENT);
    EXPECT(of, (int64_t)step->grid[0] * step->grid[1] * step->grid[2] <=
                   device->sm_budget * (device->sm_budget == device->sm_count ? resident : 1));
}

static void expect_grids_within_budgets(sample *each) {
    const int budgets[] = {
        1, 2, 3, (int)up_to(each, each->device.sm_count), each->device.sm_count - 1, each->device.sm_count};
    for (int i = 0; i < COUNT_OF(budgets); i++) {
        each->device.sm_budget = budgets[i];
        for_each_step(each, expect_within_budget);
    }
}

static void grids_stay_within_the_sm_budget(void **state) {
    (void)state;
    for_random_calls(2, expect_grids_within_budgets);
}

static kernel_set kernels_of(const sample *of) {
    kernel_set set = {0};
    EXPECT(of, configs_add_kernels(&of->range.call, &of->device, (config_request){.sweep = true}, &set) == DG_OK);
    return set;
}

/* Frees `warmed`. */
static void expect_no_new_kernel(const sample *of, kernel_set warmed) {
    const int warmed_count = warmed.count;
    EXPECT(of, configs_add_kernels(&of->range.call, &of->device, (config_request){.sweep = true}, &warmed) == DG_OK);
    EXPECT(of, warmed_count > 0 && warmed.count == warmed_count);
    kernel_set_free(&warmed);
}

static void expect_budgets_to_add_no_kernel(sample *each) {
    const sample whole = *each;
    for (int i = 0; i < 2; i++) {
        each->device.sm_budget = i == 0 ? 1 : (int)up_to(each, each->device.sm_count);
        expect_no_new_kernel(each, kernels_of(&whole));
    }
}

static void a_smaller_sm_budget_adds_no_kernel(void **state) {
    (void)state;
    for_random_calls(3, expect_budgets_to_add_no_kernel);
}

static void expect_a_class_to_share_kernels(sample *each) {
    int64_t top = 1;
    while (top < each->range.max_rows)
        top *= 2;
    const int64_t rows[] = {top / 2 + 1, each->range.max_rows};
    sample warmed = *each;
    warmed.range.call = call_with_rows(&warmed.range, top);
    if (is_past_a_size_limit(each, &warmed.range.call))
        return;
    for (int i = 0; i < COUNT_OF(rows); i++) {
        each->range.call = call_with_rows(&warmed.range, rows[i]);
        expect_no_new_kernel(each, kernels_of(&warmed));
        /* A recorded manifest may hold any row count of the class. */
        expect_no_new_kernel(&warmed, kernels_of(each));
    }
}

static void row_counts_of_one_class_need_the_same_kernels(void **state) {
    (void)state;
    for_random_calls(4, expect_a_class_to_share_kernels);
}

static void expect_padding_to_add_no_kernel(sample *each) {
    sample recorded = *each;
    recorded.range = call_range_of(&each->range.call);
    if (is_past_a_size_limit(each, &recorded.range.call))
        return;
    expect_no_new_kernel(each, kernels_of(&recorded));
    for (const op_field *field = each->range.call.op->fields; field->name; field++)
        for (int alignment = 16; alignment <= 128 && strcmp(field->name, "alignment") == 0; alignment += 16) {
            *field_integer(&each->range.call.problem, field) = alignment;
            expect_no_new_kernel(each, kernels_of(&recorded));
        }
}

static void alignment_and_padded_sizes_add_no_kernel(void **state) {
    (void)state;
    for_random_calls(5, expect_padding_to_add_no_kernel);
}

static void expect_few_kernels(sample *each) {
    const op_call largest = call_with_rows(&each->range, MAX_ROWS);
    if (is_past_a_size_limit(each, &largest))
        return;
    kernel_set set = {0};
    EXPECT(each, kernel_set_add_call(&set, &each->range.call, 1, MAX_ROWS, &each->device) == DG_OK);
    EXPECT(each, set.count >= 1 && set.count <= MAX_KERNELS + gemm_copies_a(as_gemm(&largest.problem)));
    each->device.sm_budget = (int)up_to(each, each->device.sm_count);
    expect_no_new_kernel(each, set);
}

static void sixteen_kernels_serve_a_shape_at_every_row_count(void **state) {
    (void)state;
    for_random_calls(6, expect_few_kernels);
}

static void sixteen_kernels_serve_every_dense_shape(void **state) {
    (void)state;
    static const char *const operators[] = {"fp8_dense",
                                            "bf16_dense",
                                            "quant_dense weights=e4m3_block64 acts=e4m3",
                                            "quant_dense weights=mxfp8 acts=e4m3",
                                            "quant_dense weights=mxfp4 acts=bf16",
                                            "quant_dense weights=int4 acts=e4m3"};
    sample each = {.device = h100(), .random = 7};
    for (int op = 0; op < COUNT_OF(operators); op++) {
        kernel_set set = {0};
        for (int i = 0; i < CALLS_PER_OPERATOR; i++) {
            char call[100];
            const long long n = 8 * up_to(&each, 16384), k = 32 * up_to(&each, 2048);
            snprintf(call, sizeof call, "%s m=1 n=%lld k=%lld", operators[op], n, k);
            each.range = parsed_range(call);
            assert_ok(kernel_set_add_call(&set, &each.range.call, 1, MAX_ROWS, &each.device));
        }
        assert_in_range(set.count, 1, MAX_KERNELS);
        kernel_set_free(&set);
    }
}

static void expect_invariance_to_split_no_sum(sample *each) {
    const op_call *call = &each->range.call;
    const sample usual = *each;
    each->device.batch_invariant = true;
    each->device.sm_budget = below(each, 2) ? each->device.sm_count : (int)up_to(each, each->device.sm_count);
    if (strcmp(call->op->name, "bmk_bnk_mn") == 0) {
        assert_fails(op_check(call, &each->device), DG_UNSUPPORTED, "batch-invariant");
        return;
    }
    expect_no_new_kernel(each, kernels_of(&usual));
    config_list all, whole;
    assert_ok(configs_select(call, &each->device, (config_request){.sweep = true}, &all));
    assert_ok(configs_select(call, &each->device, (config_request){.sweep = true, .values = "split=1"}, &whole));
    EXPECT(each, all.count > 0 && whole.count == all.count);
    configs_free(&all);
    configs_free(&whole);
}

static void batch_invariance_splits_no_sum_and_adds_no_kernel(void **state) {
    (void)state;
    for_random_calls(10, expect_invariance_to_split_no_sum);
}

static void expect_no_launch_without_rows(sample *each) {
    static op_plan plan;
    for (const op_field *field = each->range.call.op->fields; field->name; field++)
        if (strcmp(field->name, "m") == 0 || strcmp(field->name, "max_m") == 0 || strcmp(field->name, "b") == 0)
            *field_integer(&each->range.call.problem, field) = 0;
    EXPECT(each, op_make_plan(&each->range.call, &each->device, NULL, NULL, &plan) == DG_OK);
    EXPECT(each, plan.step_count == 0 && plan.workspace_bytes == 0);
}

static void no_rows_need_no_launch(void **state) {
    (void)state;
    for_random_calls(8, expect_no_launch_without_rows);
}

/* The pipeline has each constant from the planner and an explanation of it in a header, or it has neither. */
static void constants_are_those_that_the_kernel_declares(void **state) {
    (void)state;
    static op_plan plan;
    const device_info device = h100();
    const op_call call = parsed_call("quant_dense weights=int4 acts=bf16 m=16 n=4096 k=7168");
    assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
    const kernel_spec *kernel = &plan.steps[0].kernel;
    const char *declared = "", *prefix = "extern const int";
    const char *at = scratch_format("%s%s%s", scratch_read(TEST_SOURCE_DIR "/kernel_templates/gemm/constants.cuh"),
                                    scratch_read(TEST_SOURCE_DIR "/kernel_templates/gemm/store_tile.cuh"),
                                    scratch_read(TEST_SOURCE_DIR "/kernel_templates/gemm/panel_unit.cuh"));
    while ((at = strstr(at, prefix)) != NULL) {
        at += strlen(prefix);
        declared = scratch_format("%s%.*s,", declared, (int)strcspn(at, ";"), at);
    }
    for (int i = 0; i < kernel->constant_count; i++)
        assert_contains(declared, scratch_format(" %s,", kernel->constants[i].name));
    assert_int_equal(count_occurrences(declared, ","), kernel->constant_count);
}

/* Otherwise a call with such weights would be refused for a value of the field that the caller never gave. */
static void every_dequantized_format_has_a_name(void **state) {
    (void)state;
    for (const gemm_format *format = gemm_formats; format->name; format++)
        for (const scale_option *option = format->b_scales; format->decoder && option->types; option++)
            for (uint32_t types = option->types; types != 0; types &= types - 1) {
                const operand_format weights = {__builtin_ctz(format->b_types), __builtin_ctz(types), option->block};
                const field_choice *choice = gemm_weights;
                while (choice->name && choice->value != gemm_weights_value(&weights))
                    choice++;
                if (!choice->name)
                    fail_test("%s with %s scales is not in gemm_weights", format->name, dtype_name(weights.scale_type));
            }
}

static void expect_hopper_only(sample *each) {
    static const int capabilities[] = {80, 89, 100, 120};
    each->device.capability = capabilities[below(each, COUNT_OF(capabilities))];
    assert_fails(op_check(&each->range.call, &each->device), DG_UNSUPPORTED, "need 9.0");
}

static void other_gpus_are_unsupported(void **state) {
    (void)state;
    for_random_calls(9, expect_hopper_only);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_candidate_fits_the_gpu_and_has_legal_tensor_maps),
        cmocka_unit_test(grids_stay_within_the_sm_budget),
        cmocka_unit_test(a_smaller_sm_budget_adds_no_kernel),
        cmocka_unit_test(row_counts_of_one_class_need_the_same_kernels),
        cmocka_unit_test(alignment_and_padded_sizes_add_no_kernel),
        cmocka_unit_test(sixteen_kernels_serve_a_shape_at_every_row_count),
        cmocka_unit_test(sixteen_kernels_serve_every_dense_shape),
        cmocka_unit_test(batch_invariance_splits_no_sum_and_adds_no_kernel),
        cmocka_unit_test(no_rows_need_no_launch),
        scratch_test(constants_are_those_that_the_kernel_declares),
        cmocka_unit_test(every_dequantized_format_has_a_name),
        cmocka_unit_test(other_gpus_are_unsupported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
