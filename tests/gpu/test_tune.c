/* Calls follow a tuned table on this GPU, and tuning replaces an entry that is slow. */
#include "gpu/support/gpu_test.h"

#include "harness/tuner.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/tuned_tables.h"

/* Few tiles and a long K: without a split it takes about twice as long. */
#define CALL "fp8_dense m=8 n=576 k=7168"

/* Checks the call in a new context, and returns the line that names its config. */
static const char *config_of_a_right_call(void) {
    op_trial trial;
    assert_ok(trial_create_from_text(test_gpu(), CALL, NULL, &trial));
    setenv("DG_PRINT_CONFIGS", "1", 1);
    assert_ok(dg_context_create(NULL, &trial.context));
    unsetenv("DG_PRINT_CONFIGS");
    trial_verdict verdict;
    capture_stderr();
    const dg_status status = trial_check(&trial, NULL, &verdict);
    const char *printed = captured_stderr();
    assert_ok(status);
    assert_false(verdict.wrong);
    dg_context_destroy(trial.context);
    return printed;
}

/* The table's config is the one to beat, so the test does not depend on a mistake of the planner. */
static tuning_counts tune_against_the_table(const char *path) {
    call_range range;
    case_list cases;
    case_session session;
    tuning_counts counts = {0};
    assert_ok(call_parse(CALL, &range));
    assert_ok(tuner_list_cases(&(manifest){&range, 1}, (tuning_rows){0}, gpu_device(test_gpu()), &cases));
    assert_ok(session_open_cases(&cases, (session_options){CASES_FOR_BENCH, {.sweep = true}}, &session));
    tuner_run(&session, path, &counts);
    assert_int_equal(session.failed, 0);
    session_close(&session);
    return counts;
}

static void a_slow_entry_is_followed_until_tuning_replaces_it(void **state) {
    (void)state;
    const device_info *device = gpu_device(test_gpu());
    if (device->capability != 90)
        skip();
    const char *path =
        scratch_file("table.json", table_text(device, "{\"call\": \"" CALL "\", \"config\": \"split=1\"}"));
    setenv("DG_JIT_TUNED_TABLE", path, 1);
    const char *before = config_of_a_right_call();
    assert_contains(before, ", tuned: ");
    assert_contains(before, " split=1 ");

    const tuning_counts counts = tune_against_the_table(path);
    assert_true(counts.timed == 1 && counts.improved == 1);
    const char *after = config_of_a_right_call();
    assert_contains(after, " split=");
    assert_lacks(after, " split=1 ");
    /* No entry is needed where the planner's own pick is the fastest. */
    assert_int_equal(count_occurrences(after, ", tuned: "), counts.entries);
}

static const struct CMUnitTest tests[] = {scratch_test(a_slow_entry_is_followed_until_tuning_replaces_it)};
GPU_TEST_MAIN(tests)
