/* Ranks record their calls on the fake driver, dgjit warmup replays the file, and the cache then serves the same run.
 */
#include "dgjit/quantize.h"
#include "fake_driver/fake_driver.h"
#include "support/child.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/test.h"

enum { RANKS = 8, K = 1024, K_BLOCKS = K / 128 };

/* Odd ranks need another kernel than even ones. */
static void run_rank(int rank, dg_status expected) {
    const int32_t type = rank % 2 ? DG_FP16 : DG_BF16;
    dg_context *context = NULL;
    fake_reset();
    assert_ok(
        dg_context_create(&(dg_context_options){sizeof(dg_context_options), .flags = DG_CONTEXT_NO_COMPILE}, &context));
    for (int64_t rows = 1 + rank; rows < 5000; rows *= 3) {
        const dg_quantize_args args = {
            .size = sizeof args,
            .input = {fake_memory(0, 1 << 26), type, 2, {rows, K}, {K, 1}},
            .output = {fake_memory(0, 2 << 26), DG_E4M3, 2, {rows, K}, {K, 1}},
            .scales = {fake_memory(0, 3 << 26), DG_FP32, 2, {rows, K_BLOCKS}, {K_BLOCKS, 1}}};
        assert_int_equal(dg_quantize(context, &args, NULL), expected);
    }
    dg_context_destroy(context);
}

static void run_with_no_kernels(int rank) {
    run_rank(rank, DG_UNAVAILABLE);
}

static void a_replayed_recording_serves_every_rank(void **state) {
    (void)state;
    const char *path = scratch_path("calls.json");
    setenv("DG_JIT_RECORD", path, 1);
    pid_t ranks[RANKS];
    for (int rank = 0; rank < RANKS; rank++)
        ranks[rank] = child_start(run_with_no_kernels, rank);
    for (int rank = 0; rank < RANKS; rank++)
        child_expect_success(ranks[rank]);
    unsetenv("DG_JIT_RECORD");

    assert_contains(expect_dgjit(0, "warmup %s --device h100", path).out, " 0 cached, 0 failed");
    for (int rank = 0; rank < RANKS; rank++)
        run_rank(rank, DG_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(a_replayed_recording_serves_every_rank)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
