/* Tuning on this GPU writes a table whose calls are right and faster. */
#include "gpu/support/gpu_test.h"

#include "harness/tuner.h"
#include "runtime/runtime.h"
#include "support/scratch.h"
#include "support/tuned_tables.h"

/* Few tiles and a long K: without a split it takes several times as long. */
#define CALL "fp8_dense m=8 n=576 k=7168"

/* A planner that takes memory to be very slow sees no gain in a split. */
static tuning_counts tune(const char *path, bool mislead_the_planner) {
    call_range range;
    case_list cases;
    case_session session;
    tuning_counts counts = {0};
    const session_options options = {
        .purpose = CASES_FOR_BENCH, .request = {.sweep = true, .most = 100}, .ignores_tuned_table = true};
    assert_ok(call_parse(CALL, &range));
    assert_ok(tuner_list_cases(&(manifest){&range, 1}, (tuning_rows){0}, gpu_device(test_gpu()), &cases));
    assert_ok(session_open_cases(&cases, options, &session));
    if (mislead_the_planner)
        session.device.memory_gb_per_s = 1;
    tuner_run(&session, path, &counts);
    assert_int_equal(session.failed, 0);
    session_close(&session);
    assert_int_equal(counts.timed, 1);
    assert_int_equal(counts.entries, counts.improved);
    return counts;
}

static void a_poor_pick_is_replaced_by_a_config_that_calls_follow(void **state) {
    (void)state;
    if (gpu_device(test_gpu())->capability != 90)
        skip();
    const char *path = scratch_path("table.json");
    assert_int_equal(tune(path, true).improved, 1);
    assert_lacks(scratch_read(path), " split=1 ");

    setenv("DG_JIT_TUNED_TABLE", path, 1);
    op_trial trial;
    const tuned_table *table = NULL;
    op_config config;
    assert_ok(trial_create_from_text(test_gpu(), CALL, NULL, &trial));
    assert_ok(dg_context_create(NULL, &trial.context));
    assert_ok(runtime_tuned_table(trial.context, &table));
    assert_true(tuned_table_find(table, &trial.call, gpu_device(test_gpu()), &config));
    assert_true(table->entries[0].microseconds < table->entries[0].default_microseconds / 1.02);
    assert_trial_right(&trial, NULL);
    dg_context_destroy(trial.context);

    /* Tuning again replaces the entry, or drops it. */
    assert_in_range(tune(path, false).entries, 0, 1);
}

static const struct CMUnitTest tests[] = {scratch_test(a_poor_pick_is_replaced_by_a_config_that_calls_follow)};
GPU_TEST_MAIN(tests)
