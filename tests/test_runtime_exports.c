/* A real operator through its public functions, on the fake driver. */
#include "dgjit/gemm.h"
#include "fake_driver/fake_driver.h"
#include "support/checkpoints.h"
#include "support/scratch.h"
#include "support/test.h"

enum { N = 2112, K = 7168, K_BLOCKS = K / 128, MAX_ROWS = 16 };

static dg_gemm_args gemm_args(int64_t m) {
    return (dg_gemm_args){.size = sizeof(dg_gemm_args),
                          .a = {fake_memory(0, 1 << 26), DG_E4M3, 2, {m, K}, {K, 1}},
                          .a_scale = {fake_memory(0, 2 << 26), DG_FP32, 2, {m, K_BLOCKS}, {K_BLOCKS, 1}},
                          .b = {fake_memory(0, 3 << 26), DG_E4M3, 2, {N, K}, {K, 1}},
                          .b_scale = {fake_memory(0, 4 << 26), DG_FP32, 2, {N / 128 + 1, K_BLOCKS}, {K_BLOCKS, 1}},
                          .d = {fake_memory(0, 5 << 26), DG_BF16, 2, {m, N}, {N, 1}}};
}

static void a_cache_filled_without_a_gpu_serves_every_row_count_and_budget(void **state) {
    (void)state;
    fake_reset();
    dg_context *context = NULL;
    dg_gemm_args args = gemm_args(1);
    assert_ok(dg_context_create(&(dg_context_options){sizeof(dg_context_options), .device = "h100"}, &context));
    assert_ok(dg_prepare(context, DG_FN_GEMM, &args, 1, MAX_ROWS));
    dg_context_destroy(context);

    assert_ok(
        dg_context_create(&(dg_context_options){sizeof(dg_context_options), .flags = DG_CONTEXT_NO_COMPILE}, &context));
    for (int m = 1; m <= MAX_ROWS; m++)
        for (int budget = 1; budget <= FAKE_SM_COUNT; budget++) {
            dg_queue queue = {.size = sizeof queue, .workspace = fake_memory(0, 0), .sm_budget = budget};
            const int launches = fake_driver.launches;
            args = gemm_args(m);
            assert_ok(dg_workspace_size(context, DG_FN_GEMM, &args, &queue, &queue.workspace_bytes));
            assert_ok(dg_gemm(context, &args, &queue));
            assert_true(fake_driver.launches > launches);
        }

    args = gemm_args(4096);
    assert_fails(dg_gemm(context, &args, NULL), DG_UNAVAILABLE, "dg_gemm: fp8_dense m=4096 n=2112 k=7168: ");
    args.b.dtype = DG_INT32;
    assert_fails(dg_prepare(context, DG_FN_GEMM, &args, 1, 2), DG_UNSUPPORTED, "dg_prepare: dg_gemm: b");
    dg_context_destroy(context);
}

static dg_context *recording_context_without_kernels(void) {
    fake_reset();
    setenv("DG_JIT_RECORD", scratch_path("calls.json"), 1);
    setenv("DG_JIT_NO_COMPILE", "1", 1);
    dg_context *context = NULL;
    assert_ok(dg_context_create(NULL, &context));
    return context;
}

static void calls_are_recorded_even_if_their_kernels_are_missing(void **state) {
    (void)state;
    dg_context *context = recording_context_without_kernels();
    const dg_gemm_args args = gemm_args(5);
    assert_fails(dg_gemm(context, &args, NULL), DG_UNAVAILABLE, "fp8_dense m=5");
    dg_context_destroy(context);
    assert_contains(scratch_read(scratch_path("calls.json")), "fp8_dense");
    assert_contains(scratch_read(scratch_path("calls.json")), "2112");
}

static void a_prepared_range_is_recorded(void **state) {
    (void)state;
    dg_context *context = recording_context_without_kernels();
    const dg_gemm_args args = gemm_args(5);
    assert_fails(dg_prepare(context, DG_FN_GEMM, &args, 2, 300), DG_UNAVAILABLE, "is not cached");
    assert_contains(scratch_read(scratch_path("calls.json")), "\"m\":\"2..300\",\"n\":2112");
    dg_context_destroy(context);
}

static void packing_runs_every_part_or_none(void **state) {
    (void)state;
    fake_reset();
    const char *keys = "codes=e4m3 scales=fp32";
    dg_pack_weights_args args = checkpoint_args(40, 256, keys);
    add_part(&args, checkpoint_args(24, 256, keys));
    for (int i = 0; i < args.part_count; i++) {
        args.parts[i].codes.data = fake_memory(0, 1 << 26);
        args.parts[i].scales.data = fake_memory(0, 2 << 26);
    }
    args.output = (dg_tensor){fake_memory(0, 3 << 26), DG_UINT8, 1, {64 * 256 + 64 * 4}, {1}};
    dg_context *context = NULL;
    assert_ok(dg_context_create(&(dg_context_options){sizeof(dg_context_options), .device = "h100"}, &context));
    assert_ok(dg_prepare(context, DG_FN_PACK_WEIGHTS, &args, 0, 0));
    dg_context_destroy(context);

    assert_ok(
        dg_context_create(&(dg_context_options){sizeof(dg_context_options), .flags = DG_CONTEXT_NO_COMPILE}, &context));
    assert_ok(dg_pack_weights(context, &args, NULL));
    assert_int_equal(fake_driver.launches, 4);
    args.parts[1].scales.data = NULL;
    assert_fails(dg_pack_weights(context, &args, NULL), DG_INVALID, "dg_pack_weights: parts[1].scales.data is null");
    assert_int_equal(fake_driver.launches, 4);
    dg_context_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_cache_filled_without_a_gpu_serves_every_row_count_and_budget),
        scratch_test(calls_are_recorded_even_if_their_kernels_are_missing),
        scratch_test(a_prepared_range_is_recorded),
        scratch_test(packing_runs_every_part_or_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
