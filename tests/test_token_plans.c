/* Properties of the per-token planners, over every token count. */
#include "support/test.h"

#include "base/arith.h"
#include "harness/workload.h"
#include "ops/token/common.h"
#include "support/planning.h"

#include <stdio.h>
#include <string.h>

enum { MAX_TOKENS = 1 << 20, MAX_KERNELS = 2 };

static const struct {
    const char *call;
    int64_t values_in_a_row; /* With padding to whole blocks. 0: the grid need not cover the rows. */
} cases[] = {
    {"moe_gate experts=256 topk=8 score=sigmoid groups=8 topk_groups=4", 256},
    {"moe_gate experts=1024 topk=32 score=softmax groups=1024 topk_groups=32", 1024},
    {"kv_store_mla page=64", 512},
    {"kv_store_mla page=1 type=fp32", 512},
    {"kv_store_mla page=48 format=v32 rope=1", 512},
    {"kv_store_indexer page=1 type=fp16 indices=int64", 128},
    {"quantize k=7168", 7168},
    {"quantize k=100 block=1x32 out=e2m1 scales=ue8m0x4", 128},
    {"quantize k=1000 block=128x1 groups=3", 1024},
    {"swiglu_quantize inter=2048 rows=prefix_sums groups=256", 2048},
    {"swiglu_quantize inter=2048 rows=masked groups=65535", 0},
    {"quantize k=1076 block=static", 1076},
    {"quantize k=7 block=token groups=3", 7},
    {"quantize k=1076 block=token", 1076},
    {"quantize k=65536 block=token", 65536},
    {"swiglu_quantize inter=14336 block=token rows=prefix_sums groups=8", 14336},
    {"rms_norm k=88", 128},
    {"rms_norm k=32768 residual=1", 32768},
    {"transform_scales blocks=57 out=ue8m0x4", 57},
};

static op_call call_of(int index, int64_t tokens) {
    char line[200];
    snprintf(line, sizeof line, "%s tokens=%lld", cases[index].call, (long long)tokens);
    return parsed_call(line);
}

static void expect_a_legal_launch(const op_plan *plan) {
    const plan_step *step = &plan->steps[0];
    assert_int_equal(plan->step_count, 1);
    assert_int_equal(plan->workspace_bytes, 0);
    assert_in_range(step->threads, 32, TEAM_MAX_THREADS);
    assert_int_equal(step->threads % 32, 0);
    assert_in_range(step->grid[0], 1, INT32_MAX);
    assert_in_range(step->grid[1], 1, 65535);
    assert_in_range(step->shared_bytes, 0, 99 << 10); /* The least of the supported GPUs. */
    assert_true(step->address_count > 0);
    for (int i = 0; i < step->address_count; i++)
        assert_in_range(step->addresses[i].param_offset, 0, step->param_bytes - sizeof(void *));
}

static void a_few_kernels_serve_every_token_count(void **state) {
    (void)state;
    const device_info device = h100();
    static op_plan plan;
    uint64_t random = 1;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        kernel_set set = {0};
        const op_call largest = call_of(i, MAX_TOKENS);
        assert_ok(kernel_set_add_call(&set, &largest, 1, MAX_TOKENS, &device));
        assert_in_range(set.count, 1, MAX_KERNELS);
        for (int trial = 0; trial < 300; trial++) {
            const int64_t tokens = 1 + random_below(&random, MAX_TOKENS >> trial % 20);
            const op_call call = call_of(i, tokens);
            op_config config;
            assert_ok(op_make_plan(&call, &device, NULL, &config, &plan));
            expect_a_legal_launch(&plan);
            assert_int_equal(count_kernel(&set, &plan.steps[0].kernel), 1);
            const int64_t covered =
                (int64_t)plan.steps[0].grid[0] * plan.steps[0].threads * config.values[CONFIG_VALUES];
            assert_true(covered >= tokens * cases[i].values_in_a_row);
        }
        kernel_set_free(&set);
    }
}

/* The launch decides the order of a row's sum, and so the result's bits. */
static void rms_norm_sums_in_one_order(void **state) {
    (void)state;
    static const char *const others[] = {"tokens=5000", "tokens=1 residual=1 block=1x32", "tokens=9 block=token"};
    const device_info device = h100();
    static op_plan plan;
    for (int k = 1; k <= 32768; k += 1 + k / 3) {
        op_config expected, config;
        char line[200];
        snprintf(line, sizeof line, "rms_norm k=%d tokens=1 out=none normalized=1", k);
        op_call call = parsed_call(line);
        assert_ok(op_make_plan(&call, &device, NULL, &expected, &plan));
        assert_true(expected.values[CONFIG_THREADS] * expected.values[CONFIG_VALUES] >= k);
        for (int i = 0; i < COUNT_OF(others); i++) {
            snprintf(line, sizeof line, "rms_norm k=%d %s", k, others[i]);
            call = parsed_call(line);
            assert_ok(op_make_plan(&call, &device, NULL, &config, &plan));
            assert_memory_equal(&config, &expected, sizeof config);
        }
    }
}

static void warm_up_covers_the_router_in_one_launch_and_in_two(void **state) {
    (void)state;
    static op_plan plan;
    device_info device = h100();
    op_call call = parsed_call("moe_router tokens=1 experts=256 topk=8 score=sigmoid hidden=7168");
    kernel_set set = {0};
    assert_ok(kernel_set_add_call(&set, &call, 1, 4096, &device));
    uint64_t random = 1;
    for (int trial = 0; trial < 400; trial++) {
        const int64_t tokens = ((gate_problem *)&call.problem)->tokens = 1 + random_below(&random, 4096 >> trial % 11);
        device.sm_budget = trial % 2 ? device.sm_count : 1 + (int)random_below(&random, device.sm_count);
        device.batch_invariant = trial % 5 == 0;
        assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
        for (int step = 0; step < plan.step_count; step++)
            assert_int_equal(count_kernel(&set, &plan.steps[step].kernel), 1);
        if (device.batch_invariant || tokens >= device.sm_budget)
            assert_int_equal(plan.step_count, 2);
        else if (tokens <= 8 && device.sm_budget == device.sm_count)
            assert_int_equal(plan.step_count, 1);
    }
    kernel_set_free(&set);
}

/* The kernel divides by multiplying. That is furthest off just below a multiple of the page size. */
static void every_slot_finds_its_page(void **state) {
    (void)state;
    static op_plan plan;
    const device_info device = h100();
    op_call call = parsed_call("kv_store_indexer tokens=1 page=1");
    for (uint32_t page = 1; page <= 1 << 20; page += 1 + page / 300) {
        ((kv_store_problem *)&call.problem)->page_size = page;
        assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
        kv_store_params params;
        memcpy(&params, plan.steps[0].params, sizeof params);
        const uint64_t last = INT32_MAX / page * (uint64_t)page;
        for (uint64_t slot = last - 1; slot <= last; slot++)
            assert_int_equal(slot * params.page_inverse >> params.page_shift, slot / page);
    }
}

static void no_tokens_need_no_launch(void **state) {
    (void)state;
    const device_info device = h100();
    static op_plan plan;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const op_call call = call_of(i, 0);
        assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
        assert_int_equal(plan.step_count, 0);
    }
}

static void every_gpu_with_fp8_is_served(void **state) {
    (void)state;
    static const int capabilities[] = {89, 90, 100, 120};
    device_info device = h100();
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const op_call call = call_of(i, 1);
        for (int j = 0; j < COUNT_OF(capabilities); j++) {
            device.capability = capabilities[j];
            assert_ok(op_check(&call, &device));
        }
        device.capability = 86;
        assert_fails(op_check(&call, &device), DG_UNSUPPORTED, "8.6: must be 8.9 or later");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_few_kernels_serve_every_token_count),
                                       cmocka_unit_test(rms_norm_sums_in_one_order),
                                       cmocka_unit_test(warm_up_covers_the_router_in_one_launch_and_in_two),
                                       cmocka_unit_test(every_slot_finds_its_page),
                                       cmocka_unit_test(no_tokens_need_no_launch),
                                       cmocka_unit_test(every_gpu_with_fp8_is_served)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
