/* Properties of the planners of the indexer and the pre-norm GEMM, over row counts and SM budgets. */
#include "support/test.h"

#include "base/arith.h"
#include "harness/workload.h"
#include "indexer/params.h"
#include "support/planning.h"

#include <stdio.h>
#include <string.h>

enum { MAX_ROWS = 1 << 17 };

/* A call ends with the key that counts its rows. */
static const struct {
    const char *call;
    int kernels;
    bool keeps_to_budget;
} cases[] = {
    {"mqa_logits kv=65536 heads=64 dim=128 clean=1 q", 1, true},
    {"mqa_logits kv=1 heads=32 dim=32 out=bf16 max_seqlen=7 q", 1, true},
    {"paged_mqa_logits next_n=1 context=163840 heads=64 dim=128 batch", 1, true},
    {"paged_mqa_logits next_n=2 context=100 heads=32 dim=128 page=32 batch", 1, true},
    {"paged_mqa_logits next_n=3 context=100 heads=64 dim=128 batch", 1, true},
    {"paged_mqa_logits next_n=8 context=100 heads=64 dim=128 batch", 1, true},
    {"topk_logits columns=163840 k=2048 rows", 1, false},
    {"topk_logits columns=1048576 k=2048 ranges=1 rows", 1, false},
    {"hc_prenorm n=24 k=28672 m", 6, true},
    {"hc_prenorm n=24 k=16384 type=fp16 m", 6, true},
    {"hc_prenorm n=32 k=8 splits=64 m", 6, true},
};

static op_plan plan;

static op_call call_of(const char *call, int64_t rows) {
    char line[200];
    snprintf(line, sizeof line, "%s=%lld", call, (long long)rows);
    return parsed_call(line);
}

static void expect_a_legal_step(const plan_step *step, const device_info *device, const kernel_set *warmed) {
    const uint32_t cluster = step->cluster ? step->cluster : 1;
    assert_in_range(step->threads, 32, 1024);
    assert_in_range(step->grid[0], 1, INT32_MAX);
    assert_in_range(cluster, 1, 16);
    assert_int_equal(step->grid[0] % cluster, 0);
    assert_in_range(step->shared_bytes, 0, device->shared_bytes_per_block);
    assert_int_equal(count_kernel(warmed, &step->kernel), 1);
}

static void a_few_kernels_serve_every_row_count_and_budget(void **state) {
    (void)state;
    uint64_t random = 1;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        device_info device = h100();
        kernel_set warmed = {0};
        op_call call = call_of(cases[i].call, MAX_ROWS);
        assert_ok(kernel_set_add_call(&warmed, &call, 1, MAX_ROWS, &device));
        assert_in_range(warmed.count, 1, cases[i].kernels);
        for (int trial = 0; trial < 400; trial++) {
            call = call_of(cases[i].call, 1 + random_below(&random, MAX_ROWS >> trial % 17));
            device.sm_budget = trial % 2 ? device.sm_count : 1 + (int)random_below(&random, device.sm_count);
            device.batch_invariant = trial % 5 == 0;
            assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
            assert_true(plan.step_count > 0);
            for (const plan_step *step = plan.steps; step < plan.steps + plan.step_count; step++) {
                expect_a_legal_step(step, &device, &warmed);
                if (cases[i].keeps_to_budget && device.sm_budget < device.sm_count)
                    assert_in_range(step->grid[0], 1, device.sm_budget);
            }
        }
        kernel_set_free(&warmed);
    }
}

static void every_count_of_heads_and_page_size_has_a_launch(void **state) {
    (void)state;
    static const int pages[] = {16, 48, 64, 96, 256, 1 << 20};
    const device_info device = h100();
    for (int heads = 1; heads <= 128; heads++)
        for (int next_n = 0; next_n <= 5; next_n++) {
            char line[100];
            if (next_n == 0)
                snprintf(line, sizeof line, "mqa_logits kv=999 heads=%d dim=%d q", heads, 32 << heads % 3);
            else
                snprintf(line, sizeof line, "paged_mqa_logits next_n=%d context=999 heads=%d dim=128 page=%d batch",
                         next_n, heads, pages[heads % COUNT_OF(pages)]);
            const op_call call = call_of(line, 9);
            assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
            assert_in_range(plan.steps[0].shared_bytes, 1, device.shared_bytes_per_block);
            LogitsParams params;
            memcpy(&params, plan.steps[0].params, sizeof params);
            assert_true(params.stages >= 3);
        }
}

static void no_rows_need_no_launch_and_other_gpus_are_unsupported(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        device_info device = h100();
        const op_call call = call_of(cases[i].call, 0);
        assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
        assert_int_equal(plan.step_count, 0);
        device.capability = 100;
        assert_fails(op_check(&call, &device), DG_UNSUPPORTED, "10.0: must be 9.0");
    }
}

static int64_t blocks_of(const char *line, int64_t rows) {
    const device_info device = h100();
    const op_call call = call_of(line, rows);
    assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
    return plan.steps[0].grid[0];
}

static void one_row_is_spread_over_many_sms(void **state) {
    (void)state;
    assert_true(blocks_of("mqa_logits kv=65536 heads=64 dim=128 q", 1) >= h100().sm_count);
    assert_true(blocks_of("paged_mqa_logits next_n=1 context=65536 heads=64 dim=128 batch", 1) >= h100().sm_count);
    assert_true(blocks_of("hc_prenorm n=24 k=28672 m", 1) >= 64);
    assert_true(blocks_of("topk_logits columns=131072 k=2048 rows", 1) == 16);
}

static void only_long_paged_calls_have_two_blocks_on_an_sm(void **state) {
    (void)state;
    const char *const line = "paged_mqa_logits next_n=1 context=16384 heads=64 dim=128 batch";
    assert_int_equal(blocks_of(line, 8), h100().sm_count);
    assert_int_equal(blocks_of(line, 64), 2 * h100().sm_count);
}

/* Whichever of its rows turns out to be long, several blocks can share it. */
static void top_k_of_ranges_comes_in_clusters(void **state) {
    (void)state;
    device_info device = h100();
    const op_call call = call_of("topk_logits columns=1048576 k=2048 ranges=1 rows", 128);
    assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
    assert_in_range(plan.steps[0].cluster, 8, 16);
    device = profile_named("h20");
    assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
    assert_int_equal(plan.steps[0].cluster, 8);
}

static void sizes_past_the_limits_are_refused(void **state) {
    (void)state;
    const device_info device = h100();
    op_call call = call_of("mqa_logits kv=1048320 heads=64 dim=128 q", 1 << 17);
    assert_ok(op_check(&call, &device));
    call = call_of("mqa_logits kv=1048321 heads=64 dim=128 q", 1 << 17);
    assert_fails(op_check(&call, &device), DG_UNSUPPORTED, "at most 2^37");
    call = call_of("hc_prenorm n=24 k=8 splits=65536 m", 16385);
    assert_fails(op_check(&call, &device), DG_UNSUPPORTED, "at most 2^30");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_few_kernels_serve_every_row_count_and_budget),
                                       cmocka_unit_test(every_count_of_heads_and_page_size_has_a_launch),
                                       cmocka_unit_test(no_rows_need_no_launch_and_other_gpus_are_unsupported),
                                       cmocka_unit_test(one_row_is_spread_over_many_sms),
                                       cmocka_unit_test(only_long_paged_calls_have_two_blocks_on_an_sm),
                                       cmocka_unit_test(top_k_of_ranges_comes_in_clusters),
                                       cmocka_unit_test(sizes_past_the_limits_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
