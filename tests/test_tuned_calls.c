/* Calls, size queries and dg_prepare follow a tuned table, on the fake driver. */
#include "dgjit/gemm.h"
#include "fake_driver/fake_driver.h"
#include "harness/workload.h"
#include "runtime/driver.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/test.h"
#include "support/tuned_tables.h"

#include <string.h>

#define CALL "bf16_dense m=4 n=512 k=8192"
#define DEFAULT_NAME "tuned-fake-gpu-0.json"

static device_info fake_gpu(void) {
    const cuda_driver *driver = NULL;
    device_info device;
    fake_reset();
    assert_ok(driver_open(&driver));
    assert_ok(driver_read_device(driver, 0, &device));
    return device;
}

static dg_gemm_args dense_args(void) {
    void *memory = fake_memory(0, 0);
    return (dg_gemm_args){.size = sizeof(dg_gemm_args),
                          .a = {memory, DG_BF16, 2, {4, 8192}, {9000, 1}},
                          .b = PACKED_TENSOR(memory, DG_BF16, 512, 8192),
                          .d = PACKED_TENSOR(memory, DG_BF16, 4, 512)};
}

static const char *table_with_split(int split) {
    const device_info device = fake_gpu();
    return table_text(&device, scratch_format("{\"call\": \"" CALL "\", \"config\": \"split=%d\"}", split));
}

static const char *printed;

/* Calls twice in a new context. A split is launched as a cluster. */
static int split_of_a_call(uint32_t queue_flags) {
    const dg_gemm_args args = dense_args();
    const dg_queue queue = {.size = sizeof queue, .flags = queue_flags};
    dg_context *context = NULL;
    fake_reset();
    capture_stderr();
    assert_ok(dg_context_create(NULL, &context));
    const dg_status first = dg_gemm(context, &args, &queue), second = dg_gemm(context, &args, &queue);
    dg_context_destroy(context);
    printed = captured_stderr();
    assert_ok(first);
    assert_ok(second);
    return fake_recent_launch(0)->cluster[0] ? (int)fake_recent_launch(0)->cluster[0] : 1;
}

static void calls_follow_the_first_table_that_is_found(void **state) {
    (void)state;
    const int untuned = split_of_a_call(0);
    assert_true(untuned > 3);
    setenv("DG_JIT_CACHE_DIR", scratch_format("%s:%s", scratch_path("cache"), scratch_path("image")), 1);
    scratch_file("image/" DEFAULT_NAME, table_with_split(2));
    assert_int_equal(split_of_a_call(0), 2);
    assert_string_equal(printed, "");
    scratch_file("cache/" DEFAULT_NAME, table_with_split(3));
    assert_int_equal(split_of_a_call(0), 3);
    assert_int_equal(split_of_a_call(DG_QUEUE_BATCH_INVARIANT), 1);

    setenv("DG_JIT_TUNED_TABLE", scratch_file("named.json", table_with_split(1)), 1);
    setenv("DG_PRINT_CONFIGS", "1", 1);
    assert_int_equal(split_of_a_call(0), 1);
    assert_contains(printed, CALL " on 132 SMs, tuned: ");
    setenv("DG_JIT_TUNED_TABLE", "none", 1);
    assert_int_equal(split_of_a_call(0), untuned);
    assert_lacks(printed, "tuned");
}

static void a_table_that_cannot_be_used_is_one_warning(void **state) {
    (void)state;
    const int untuned = split_of_a_call(0);
    const device_info h200 = profile_named("h200");
    const char *good = table_with_split(2);
    const char *const tables[][2] = {{scratch_format("%.*s", (int)strlen(good) - 2, good), DEFAULT_NAME ":"},
                                     {"", DEFAULT_NAME ":1: "},
                                     {"{\"version\": 9}", "needs a newer dgjit"},
                                     {table_text(&h200, entry_text(CALL, &h200, 1)), "made for another card"}};
    for (size_t i = 0; i < sizeof tables / sizeof tables[0]; i++) {
        scratch_file("cache/" DEFAULT_NAME, tables[i][0]);
        assert_int_equal(split_of_a_call(0), untuned);
        assert_int_equal(count_occurrences(printed, "warning: a tuned table is ignored: "), 1);
        assert_contains(printed, tables[i][1]);
    }
    scratch_file("cache/" DEFAULT_NAME, table_with_split(7));
    assert_int_equal(split_of_a_call(0), untuned);
    assert_string_equal(printed, "");
    setenv("DG_JIT_TUNED_TABLE", scratch_path("absent.json"), 1);
    assert_int_equal(split_of_a_call(0), untuned);
    assert_contains(printed, "absent.json: No such file");
}

static void a_cache_prepared_before_tuning_serves_the_tuned_call(void **state) {
    (void)state;
    const dg_gemm_args args = dense_args();
    dg_context *context = NULL;
    assert_ok(dg_context_create(&(dg_context_options){sizeof(dg_context_options), .device = "h100"}, &context));
    assert_ok(dg_prepare(context, DG_FN_GEMM, &args, 4, 4));
    dg_context_destroy(context);
    scratch_file("cache/" DEFAULT_NAME, table_with_split(2));
    setenv("DG_JIT_NO_COMPILE", "1", 1);
    assert_int_equal(split_of_a_call(0), 2);
}

static uint64_t batch_reduce_workspace(void) {
    const dg_gemm_args args = {.size = sizeof args,
                               .a = PACKED_TENSOR(NULL, DG_BF16, 1000, 128, 128),
                               .b = PACKED_TENSOR(NULL, DG_BF16, 1000, 128, 128),
                               .d = PACKED_TENSOR(NULL, DG_BF16, 128, 128)};
    dg_context *context = NULL;
    uint64_t bytes = 1;
    assert_ok(dg_context_create(&(dg_context_options){sizeof(dg_context_options), .device = "h100"}, &context));
    assert_ok(dg_workspace_size(context, DG_FN_BATCH_REDUCE_GEMM, &args, NULL, &bytes));
    dg_context_destroy(context);
    return bytes;
}

static void the_workspace_is_that_of_the_tuned_config(void **state) {
    (void)state;
    const device_info h100 = profile_named("h100");
    assert_true(batch_reduce_workspace() > 0);
    scratch_file("cache/tuned-nvidia-h100-80gb-hbm3.json",
                 table_text(&h100, "{\"call\": \"bmk_bnk_mn s=1000 m=128 n=128 k=128 out=bf16 c=0\","
                                   " \"config\": \"partials=1\"}"));
    assert_int_equal(batch_reduce_workspace(), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(calls_follow_the_first_table_that_is_found),
        scratch_test(a_table_that_cannot_be_used_is_one_warning),
        scratch_test(a_cache_prepared_before_tuning_serves_the_tuned_call),
        scratch_test(the_workspace_is_that_of_the_tuned_config),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
