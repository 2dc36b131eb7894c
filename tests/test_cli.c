/* The command line itself, dgjit info and dgjit plan. */
#include "base/arith.h"
#include "jit/device_profile.h"
#include "manifest/call.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/test.h"

#define CALL "fp8_dense m=16 n=4096 k=7168"

static void every_command_has_help(void **state) {
    (void)state;
    static const char *const commands[] = {"info", "plan", "warmup", "cache", "check", "bench", "tune"};
    assert_string_equal(expect_dgjit(0, "--version").out, "dgjit " DGJIT_VERSION "\n");
    const char *overview = expect_dgjit(0, "--help").out;
    assert_contains(overview, "2 bad input or a call that is not served");
    expect_dgjit(2, "plan bmk_bnk_mn s=4 m=128 n=128 k=128 --device h100 --batch-invariant");
    for (int i = 0; i < COUNT_OF(commands); i++) {
        assert_contains(overview, scratch_format("\n  %s ", commands[i]));
        const char *help = expect_dgjit(0, "%s --help", commands[i]).out;
        assert_contains(help, scratch_format("Usage: dgjit %s ", commands[i]));
        assert_string_equal(expect_dgjit(0, "help %s", commands[i]).out, help);
    }
    const char *help = expect_dgjit(0, "plan -h").out;
    for (const op_definition *const *op = all_operators; *op; op++) {
        assert_contains(help, scratch_format("  %s: %s", (*op)->name, (*op)->summary));
        for (const op_field *field = (*op)->fields; field->name; field++)
            assert_contains(help, field->help);
    }
}

static void bad_usage_and_bad_input_exit_with_2(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "Usage: dgjit COMMAND"},
        {"frobnicate", "unknown command 'frobnicate'"},
        {"info extra", "unexpected 'extra'"},
        {"plan", "needs a call"},
        {"plan " CALL " --sauce", "unknown option '--sauce'"},
        {"plan " CALL " --sou", "unknown option '--sou'"},
        {"plan " CALL " -x", "unknown option '-x'"},
        {"plan " CALL " --source=1", "--source takes no value"},
        {"plan " CALL " --device", "--device needs a value"},
        {"plan " CALL " --device=", "--device= needs a value"},
        {"plan " CALL " --device a100", "neither a built-in profile"},
        {"plan " CALL " --device h100 --sm-budget 133", "--sm-budget '133': must be a whole number from 1 to 132"},
        {"plan fp8_dense m=16 n=4096", "k is missing"},
        {"plan bmk_bnk_mn s=1 m=16 n=4096 k=7 --device h100", "bmk_bnk_mn s=1 m=16 n=4096 k=7: "},
        {"warmup", "needs a manifest"},
        {"warmup a.json -j0", "--jobs '0'"},
        {"warmup -- --a.json", "--a.json: No such file"},
        {"cache", "needs list, verify or prune"},
        {"cache clean", "'clean' is not list, verify or prune"},
        {"cache list --outdated", "--outdated is only for prune"},
        {"cache list no-such-folder", "no such folder"},
        {"cache prune --max-size -1", "must be a size"},
        {"cache prune --max-size 1,5G", "must be a size"},
        {"cache prune --max-size 99999999999T", "must be a size"},
        {"cache prune --max-age 30", "one of s, m, h, d and w"},
        {"cache prune --max-age 6M", "one of s, m, h, d and w"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const command_result result = expect_command(2, cases[i][0]);
        assert_contains(result.err, cases[i][1]);
        assert_string_equal(result.out, "");
    }
}

static void output_that_cannot_be_written_is_a_failure(void **state) {
    (void)state;
    const command_result result = command_finish(command_start("--version", "/dev/full", NULL));
    assert_int_equal(result.status, 1);
    assert_contains(result.err, "cannot write to standard output");
}

static void with_no_gpu_it_says_what_to_do(void **state) {
    (void)state;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const char *report = expect_dgjit(0, "info").out;
    assert_contains(report, "GPU:     not found");
    assert_contains(report, "--device h100");
    assert_lacks(report, "compute capability");
    assert_contains(report, scratch_format("Cache:   %s, not created yet", scratch_path("cache")));
    assert_int_equal(count_files(scratch_folder(), "cache"), 0);
    assert_contains(expect_dgjit(1, "plan " CALL).err, "--device h100");
    assert_string_equal(expect_dgjit(1, "info --profile").out, "");
}

static void a_live_gpu_is_shown_and_can_be_saved_as_a_profile(void **state) {
    (void)state;
    const char *others = getenv("LD_LIBRARY_PATH");
    setenv("LD_LIBRARY_PATH",
           scratch_format(TEST_BUILD_DIR "/tests/fake_driver%s%s", others ? ":" : "", others ? others : ""), 1);
    const char *report = expect_dgjit(0, "info").out;
    assert_contains(report, "\nGPU 0: ");
    assert_int_equal(count_occurrences(report, ", compute capability 9.0, 132 SMs"), 2);
    const char *profile = scratch_file("gpu.json", expect_dgjit(0, "info --profile").out);
    assert_string_equal(expect_dgjit(0, "plan " CALL " --device %s", profile).out, expect_dgjit(0, "plan " CALL).out);
}

static void plan_shows_what_the_planner_chose(void **state) {
    (void)state;
    call_range range;
    device_info device;
    op_config config;
    op_plan plan;
    assert_ok(call_parse(CALL, &range));
    assert_ok(device_profile_load("h200", &device));
    device.sm_budget = 20;
    assert_ok(op_make_plan(&range.call, &device, NULL, &config, &plan));
    text chosen = {0};
    op_format_config(range.call.op, &config, &chosen);

    const char *shown = expect_dgjit(0, "plan --device=h200 " CALL " --sm-budget 20").out;
    assert_contains(shown, "NVIDIA H200, 20 of 132 SMs");
    assert_contains(shown, chosen.data);
    assert_contains(shown, plan.steps[0].kernel.name);
    assert_contains(shown, scratch_format("grid:           %u x ", plan.steps[0].grid[0]));
    assert_contains(shown, scratch_format("shared memory:  %u bytes", plan.steps[0].shared_bytes));
    text_free(&chosen);

    const char *source = expect_dgjit(0, "plan --device=h200 " CALL " --sm-budget 20 --source").out;
    assert_contains(source, plan.steps[0].kernel.name);
    assert_contains(source, "__global__");
    assert_contains(expect_dgjit(0, "plan fp8_dense m=0 n=8 k=16 --device h100").out, "nothing to compute");
}

static void plan_splits_k_unless_batch_invariant(void **state) {
    (void)state;
    assert_lacks(expect_dgjit(0, "plan fp8_dense m=1 n=576 k=7168 --device h100").out, " split=1 ");
    const char *shown = expect_dgjit(0, "plan fp8_dense m=1 n=576 k=7168 --device h100 --batch-invariant").out;
    assert_contains(shown, "132 SMs, batch-invariant");
    assert_contains(shown, " split=1 ");
    assert_contains(expect_dgjit(2, "plan bmk_bnk_mn s=9 m=8 n=8 k=8 --device h100 --batch-invariant").err,
                    "batch-invariant");
}

static void plan_lists_the_kernels_of_a_range(void **state) {
    (void)state;
    call_range range;
    device_info device;
    kernel_set set = {0};
    assert_ok(call_parse(CALL, &range));
    assert_ok(device_profile_load("h100", &device));
    assert_ok(kernel_set_add_call(&set, &range.call, 1, 8192, &device));
    const char *shown = expect_dgjit(0, "plan fp8_dense m=1..8192 n=4096 k=7168 --device h100").out;
    assert_contains(shown, scratch_format("kernels:    %d\n", set.count));
    assert_true(set.count > 0);
    for (int i = 0; i < set.count; i++)
        assert_contains(shown, scratch_format("  %s\n", set.kernels[i].name));
    kernel_set_free(&set);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(every_command_has_help),
        scratch_test(bad_usage_and_bad_input_exit_with_2),
        scratch_test(output_that_cannot_be_written_is_a_failure),
        scratch_test(plan_shows_what_the_planner_chose),
        scratch_test(plan_splits_k_unless_batch_invariant),
        scratch_test(plan_lists_the_kernels_of_a_range),
        /* These come last, as they leave the environment changed. */
        scratch_test(with_no_gpu_it_says_what_to_do),
        scratch_test(a_live_gpu_is_shown_and_can_be_saved_as_a_profile),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
