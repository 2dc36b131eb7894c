/* dgjit warmup, with the real NVRTC. */
#include "base/arith.h"
#include "base/clock.h"
#include "manifest/manifest.h"
#include "support/child.h"
#include "support/command.h"
#include "support/compiling.h"
#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { MAX_ROWS = 33 };

static const char *dense_manifest(int max_rows) {
    return scratch_file("m.json", scratch_format("{\"version\": 1, \"calls\": [\n"
                                                 "{\"op\": \"fp8_dense\", \"m\": \"1..%d\", \"n\": 512, \"k\": 1024}]}",
                                                 max_rows));
}

static int cached_kernels(void) {
    return count_files(scratch_path("cache"), ".dgk") - count_files(scratch_path("cache"), ".dgk.tmp");
}

static jit_counts read_counts(const char *output) {
    static const char *const keys[] = {"kernels", "compiled", "cached", "failed", "seconds", "skipped", NULL};
    json_file file;
    int values[5] = {0};
    assert_ok(json_parse("output", output, strlen(output), &file));
    assert_ok(json_expect_keys(&file, file.root, keys));
    for (int i = 0; i < COUNT_OF(values); i++) {
        const cJSON *member = NULL;
        assert_ok(json_require(&file, file.root, keys[i], &member));
        assert_true(cJSON_IsNumber(member));
        values[i] = (int)member->valuedouble;
    }
    json_free(&file);
    return (jit_counts){values[0], values[1], values[2], values[3]};
}

static void expect_every_call_cached(const char *path) {
    device_info device = h100();
    manifest list = {0};
    test_compiler opened;
    assert_ok(manifest_add_file(&list, path, &device));
    setenv("DG_JIT_NO_COMPILE", "1", 1);
    test_compiler_open(&opened);
    for (int rows = 1; rows <= MAX_ROWS; rows++) {
        const op_call call = call_with_rows(list.calls, rows);
        op_plan plan;
        device.sm_budget = rows % 2 ? device.sm_count : rows;
        assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
        assert_true(plan.step_count > 0);
        for (int i = 0; i < plan.step_count; i++) {
            jit_cubin cubin;
            assert_ok(jit_get_spec_cubin(opened.compiler, &plan.steps[i].kernel, HOPPER, &cubin));
            jit_cubin_free(&cubin);
        }
    }
    test_compiler_close(&opened);
    manifest_free(&list);
}

static void an_interrupted_run_resumes_and_then_serves_every_row_count(void **state) {
    (void)state;
    const char *path = dense_manifest(MAX_ROWS);
    const char *line = scratch_format("warmup %s --device h100 --json", path);
    const pid_t first = command_start(scratch_format("%s -j1", line), NULL, NULL);
    for (const double deadline = clock_seconds() + 120; cached_kernels() == 0; usleep(1000))
        assert_true(clock_seconds() < deadline);
    kill(first, SIGINT);
    const command_result interrupted = command_finish(first);
    assert_int_equal(interrupted.status, -SIGINT);
    assert_contains(interrupted.err, "run it again to resume");
    const jit_counts before = read_counts(interrupted.out);
    assert_in_range(before.compiled, 1, before.kernels - 1);
    assert_int_equal(cached_kernels(), before.compiled);
    expect_dgjit(0, "cache verify");

    const command_result resumed = expect_command(0, line);
    assert_string_equal(resumed.err, "");
    assert_int_equal(read_counts(resumed.out).cached, before.compiled);
    assert_int_equal(read_counts(resumed.out).compiled, before.kernels - before.compiled);
    expect_every_call_cached(path);

    /* As a later layer, behind one that cannot be written, it still serves. */
    setenv("DG_JIT_CACHE_DIR", scratch_format("%s/below-a-file:%s", path, scratch_path("cache")), 1);
    assert_int_equal(read_counts(expect_command(0, line).out).cached, before.kernels);
}

static void all_input_is_checked_before_any_compile(void **state) {
    (void)state;
    const char *bad = scratch_file("bad.json", "{\"version\": 1, \"calls\": [\n"
                                               "{\"op\": \"bmk_bnk_mn\", \"s\": 1, \"m\": 1, \"n\": 512, \"k\": 7}]}");
    const command_result result = expect_dgjit(2, "warmup %s %s --device h100", dense_manifest(1), bad);
    assert_contains(result.err, "bad.json:2: bmk_bnk_mn s=1 m=1 n=512 k=7: ");
    assert_string_equal(result.out, "");
    expect_dgjit(2, "warmup %s --dry-run", bad);
    expect_dgjit(2, "warmup %s", scratch_file("cut.json", "{"));
    assert_int_equal(count_files(scratch_folder(), "cache"), 0);
}

static void a_dry_run_prints_the_calls_and_writes_nothing(void **state) {
    (void)state;
    static const char expected[] = "fp8_dense m=1..9 n=512 k=1024\n";
    assert_string_equal(expect_dgjit(0, "warmup %s --dry-run", dense_manifest(9)).out, expected);
    const char *copy = scratch_file("copy.json", expect_dgjit(0, "warmup %s --dry-run --json", dense_manifest(9)).out);
    assert_string_equal(expect_dgjit(0, "warmup %s --dry-run", copy).out, expected);
    assert_int_equal(count_files(scratch_folder(), "cache"), 0);
}

static void an_empty_manifest_is_done_at_once(void **state) {
    (void)state;
    const char *path = scratch_file("m.json", "{\"version\": 1, \"calls\": []}");
    assert_contains(expect_dgjit(0, "warmup %s --device h100", path).out, "0 kernels: 0 compiled");
}

static void a_cache_that_cannot_be_written_is_a_failure(void **state) {
    (void)state;
    const char *path = dense_manifest(MAX_ROWS);
    setenv("DG_JIT_CACHE_DIR", scratch_format("%s/below-a-file", path), 1);
    const command_result result = expect_dgjit(1, "warmup %s --device h100 --json -j 1", path);
    assert_contains(result.err, "cannot write to the cache");
    assert_int_equal(read_counts(result.out).compiled, 0);
    assert_int_equal(read_counts(result.out).failed, 1);
}

static void a_failed_kernel_names_its_call(void **state) {
    (void)state;
    setenv("DG_JIT_NO_COMPILE", "1", 1);
    const command_result result = expect_dgjit(1, "warmup %s --device h100 --json", dense_manifest(9));
    assert_contains(result.err, "dgjit: fp8_dense m=1..9 n=512 k=1024: ");
    const jit_counts counts = read_counts(result.out);
    assert_true(counts.failed > 0 && counts.failed == counts.kernels);
}

static void warm_up_without_nvrtc(int unused) {
    (void)unused;
    setenv("DG_JIT_NVRTC_LIBRARY", scratch_path("missing.so"), 1);
    const command_result result = expect_dgjit(1, "warmup %s --device h100 --json", dense_manifest(MAX_ROWS));
    assert_true(read_counts(result.out).failed > 1);
    assert_int_equal(count_occurrences(result.err, "no usable NVRTC"), 1);
}

static void a_cause_that_all_kernels_share_is_printed_once(void **state) {
    (void)state;
    child_run(warm_up_without_nvrtc, 0);
}

static void a_profile_keeps_the_driver_unloaded(void **state) {
    (void)state;
    setenv("DG_JIT_NO_COMPILE", "1", 1);
    setenv("LD_DEBUG", "files", 1);
    const char *line = scratch_format("warmup %s", dense_manifest(1));
    const command_result live = command_finish(command_start(line, NULL, NULL));
    const command_result profiled = command_finish(command_start(scratch_format("%s --device h100", line), NULL, NULL));
    unsetenv("LD_DEBUG");
    assert_int_equal(live.status, 1);
    assert_contains(live.err, "file=libcuda.so");
    assert_lacks(profiled.err, "file=libcuda.so");
}

static void a_terminal_gets_a_progress_bar(void **state) {
    (void)state;
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (terminal < 0 || unlockpt(terminal) != 0)
        skip();
    setenv("TERM", "xterm", 1);
    const char *line = scratch_format("warmup %s --device h100", dense_manifest(1));
    const command_result result = command_finish(command_start(line, NULL, ptsname(terminal)));
    char shown[4096] = {0};
    size_t length = 0;
    for (ssize_t got = 0; (got = read(terminal, shown + length, sizeof shown - 1 - length)) > 0;)
        length += (size_t)got;
    close(terminal);
    assert_int_equal(result.status, 0);
    assert_contains(shown, scratch_format("#] %d/%d kernels", cached_kernels(), cached_kernels()));
    assert_lacks(result.out, "\r");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(an_interrupted_run_resumes_and_then_serves_every_row_count),
        scratch_test(all_input_is_checked_before_any_compile),
        scratch_test(a_dry_run_prints_the_calls_and_writes_nothing),
        scratch_test(an_empty_manifest_is_done_at_once),
        scratch_test(a_cache_that_cannot_be_written_is_a_failure),
        scratch_test(a_failed_kernel_names_its_call),
        scratch_test(a_cause_that_all_kernels_share_is_printed_once),
        scratch_test(a_profile_keeps_the_driver_unloaded),
        scratch_test(a_terminal_gets_a_progress_bar),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
