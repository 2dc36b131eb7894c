/* What dgjit tune does before it needs a GPU, and the other commands' use of its table. */
#include "base/arith.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/test.h"
#include "support/tuned_tables.h"

#include <string.h>

#define SHAPE " n=576 k=7168"
#define TABLE "cache/tuned-nvidia-h100-80gb-hbm3.json"

/* The row counts that a dry run lists. */
static const char *rows_timed(const char *arguments) {
    const char *rows = "";
    for (const char *at = expect_dgjit(0, "tune --dry-run %s", arguments).out; (at = strstr(at, " m=")); at++)
        rows = scratch_format("%s %ld", rows, strtol(at + strlen(" m="), NULL, 10));
    return rows;
}

static void ranges_are_timed_at_their_ends_and_at_usual_sizes(void **state) {
    (void)state;
    assert_string_equal(rows_timed("fp8_dense m=0..200" SHAPE), " 1 2 4 8 16 24 32 48 64 96 128 192 200");
    assert_string_equal(rows_timed("fp8_dense m=70..96" SHAPE), " 70 96");
    assert_string_equal(rows_timed("fp8_dense m=5..200" SHAPE " --rows 40,1,5,40,200,201"), " 5 40 200");
    const char *manifest = scratch_file("calls.json", "{\"version\": 1, \"calls\": ["
                                                      "{\"op\": \"fp8_dense\", \"m\": 40, \"n\": 576, \"k\": 7168},"
                                                      "{\"op\": \"fp8_dense\", \"m\": 36, \"n\": 576, \"k\": 7168}]}");
    assert_string_equal(rows_timed(scratch_format("%s %s", manifest, manifest)), " 40 36");
}

static void a_model_gives_its_calls(void **state) {
    (void)state;
    const char *model = TEST_SOURCE_DIR "/tests/fuzz/corpus/model_config/latent.json";
    const char *listed = expect_dgjit(0, "tune --dry-run --model %s --max-tokens 64 --rows 48", model).out;
    assert_contains(listed, "_dense m=48 ");
    assert_lacks(listed, "m=32 ");
}

static void bad_input_comes_before_the_missing_gpu(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"tune", "needs a manifest, a call or --model"},
        {"tune a.json --tp 2", "--tp needs --model"},
        {"tune a.json", "a.json: No such file"},
        {"tune bmk_bnk_mn s=1 m=1 n=7 k=16", "N = 7"},
        {"tune fp8_dense m=1" SHAPE " --rows 1,,2", "--rows ''"},
        {"tune fp8_dense m=1" SHAPE " --rows 1..8", "--rows '1..8'"},
        {"tune fp8_dense m=1" SHAPE " --rows 0", "--rows '0'"},
        {"tune fp8_dense m=1" SHAPE " --candidates 1", "--candidates '1'"},
        {"tune fp8_dense m=1" SHAPE " --dry-run --sm-budget 500", "--sm-budget '500'"},
        {"tune fp8_dense m=1" SHAPE " --dry-run --rows 2", "nothing to tune"},
        {"tune bmk_bnk_mn s=9 m=64 n=64 k=64 --dry-run --batch-invariant", "nothing to tune"},
    };
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(expect_command(2, cases[i][0]).err, cases[i][1]);
    const char *error = expect_dgjit(1, "tune fp8_dense m=1" SHAPE).err;
    assert_contains(error, "Tuning needs the GPU");
    assert_lacks(error, "--device");
    assert_int_equal(count_files(scratch_folder(), "cache"), 0);
}

static void plan_and_warmup_follow_the_table(void **state) {
    (void)state;
    const char *call = "bf16_dense m=1" SHAPE;
    const device_info h100 = profile_named("h100");
    const char *path = scratch_file(TABLE, table_text(&h100, entry_text(call, &h100, 1)));
    const char *shown = expect_dgjit(0, "plan %s --device h100", call).out;
    assert_contains(shown, scratch_format("tuned by:   %s\n", path));
    assert_contains(shown, config_text(call, ranked_config(call, &h100, 1)));
    assert_lacks(expect_dgjit(0, "plan %s --device h200", call).out, "tuned");

    assert_string_equal(expect_dgjit(0, "warmup %s --device h100", call).err, "");
    const char *kernel = strstr(shown, "dg_bf16");
    assert_int_equal(count_files(scratch_path("cache"), scratch_format("%.*s-", (int)strcspn(kernel, "\n"), kernel)),
                     1);
    expect_dgjit(0, "cache prune --max-age 1w");
    assert_int_equal(count_files(scratch_path("cache"), "tuned-"), 1);

    scratch_file(TABLE, "{\"version\": 1,");
    assert_contains(expect_dgjit(0, "warmup %s --device h100", call).err, "warning: a tuned table is ignored");
    assert_contains(expect_dgjit(0, "plan %s --device h100", call).err, "warning: a tuned table is ignored");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(ranges_are_timed_at_their_ends_and_at_usual_sizes),
        scratch_test(a_model_gives_its_calls),
        scratch_test(plan_and_warmup_follow_the_table),
        scratch_test(bad_input_comes_before_the_missing_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
