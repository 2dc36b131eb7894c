/* Many threads on one compiler. */
#include "base/parallel.h"
#include "support/command.h"
#include "support/compiling.h"
#include "support/scratch.h"
#include "support/test.h"

#include <limits.h>
#include <stdio.h>

enum { THREADS = 16, KERNELS = 6 };

static void count_visit(void *context, int index) {
    ((int *)context)[index]++;
}

static void parallel_for_visits_each_index_once(void **state) {
    (void)state;
    int visits[1000] = {0};
    parallel_for(0, 4, count_visit, NULL);
    parallel_for(999, 0, count_visit, visits);
    parallel_for(999, THREADS, count_visit, visits);
    for (int i = 0; i < 1000; i++)
        assert_int_equal(visits[i], i < 999 ? 2 : 0);
}

static void a_containers_quota_limits_the_cpus(void **state) {
    (void)state;
    assert_int_equal(parallel_cpu_quota(scratch_folder()), INT_MAX);
    scratch_file("cpu/cpu.cfs_period_us", "100000\n");
    scratch_file("cpu/cpu.cfs_quota_us", "-1\n");
    scratch_file("cpu.max", "max 100000\n");
    assert_int_equal(parallel_cpu_quota(scratch_folder()), INT_MAX);
    scratch_file("cpu/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(parallel_cpu_quota(scratch_folder()), 1);
    scratch_file("cpu.max", "350000 100000\n");
    assert_int_equal(parallel_cpu_quota(scratch_folder()), 4);
}

typedef struct {
    test_compiler opened;
    dg_status statuses[THREADS];
    jit_cubin cubins[THREADS];
} crowd;

static void get_the_same_kernel(void *context, int index) {
    crowd *threads = context;
    threads->statuses[index] = get_small_kernel(&threads->opened, 1, HOPPER, &threads->cubins[index]);
}

static void threads_on_one_cold_key_share_one_compile(void **state) {
    (void)state;
    crowd threads;
    test_compiler_open(&threads.opened);
    parallel_for(THREADS, THREADS, get_the_same_kernel, &threads);
    int compiles = 0;
    for (int i = THREADS - 1; i >= 0; i--) {
        assert_ok(threads.statuses[i]);
        compiles += threads.cubins[i].compiled;
        assert_int_equal(threads.cubins[i].bytes, threads.cubins[0].bytes);
        assert_memory_equal(threads.cubins[i].data, threads.cubins[0].data, threads.cubins[0].bytes);
        jit_cubin_free(&threads.cubins[i]);
    }
    assert_int_equal(compiles, 1);
    test_compiler_close(&threads.opened);
}

typedef struct {
    int calls, failures, stop_after;
    bool counts_agree;
    atomic_bool stop;
} observer;

static void observe(void *context, const kernel_spec *kernel, jit_cubin *cubin, const jit_counts *counts) {
    observer *seen = context;
    (void)kernel;
    seen->calls++;
    seen->failures += cubin == NULL;
    seen->counts_agree &= counts->compiled + counts->cached + counts->failed == seen->calls;
    seen->stop = seen->calls == seen->stop_after;
}

static dg_status run_batch(const kernel_set *set, int threads, int stop_after, jit_counts expected) {
    test_compiler opened;
    test_compiler_open(&opened);
    observer seen = {.stop_after = stop_after, .counts_agree = true};
    const jit_batch_options options = {.threads = threads, .stop = &seen.stop, .progress = observe, .context = &seen};
    jit_counts counts;
    const dg_status status = jit_get_cubins(opened.compiler, set, HOPPER, &options, &counts);
    test_compiler_close(&opened);
    assert_memory_equal(&counts, &expected, sizeof counts);
    assert_int_equal(seen.calls, counts.compiled + counts.cached + counts.failed);
    assert_int_equal(seen.failures, counts.failed);
    assert_true(seen.counts_agree);
    return status;
}

/* A spec has no text of its own, so the kernel rides in on the name of a constant. */
static kernel_spec small_spec(int number) {
    kernel_spec spec = {.constant_count = 1,
                        .constants = {{"A = 0; extern \"C\" __global__ void KERNEL_NAME() {} constexpr int B", 0}}};
    snprintf(spec.name, sizeof spec.name, "kernel_%d", number);
    return spec;
}

static void a_batch_stops_resumes_and_goes_on_past_failures(void **state) {
    (void)state;
    kernel_spec kernels[KERNELS];
    for (int i = 0; i < KERNELS; i++)
        kernels[i] = small_spec(i);
    const kernel_set set = {.kernels = kernels, .count = KERNELS};
    assert_ok(run_batch(&(kernel_set){0}, 4, 0, (jit_counts){0}));
    assert_ok(run_batch(&set, 1, 2, (jit_counts){.kernels = KERNELS, .compiled = 2}));
    assert_ok(run_batch(&set, 4, 0, (jit_counts){.kernels = KERNELS, .compiled = 4, .cached = 2}));

    kernels[1].constants[0].name = "not a name";
    kernels[4].templates[kernels[4].template_count++] = "missing.cuh";
    assert_fails(run_batch(&set, 4, 0, (jit_counts){.kernels = KERNELS, .cached = 4, .failed = 2}), DG_COMPILE_FAILED,
                 "kernel_1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parallel_for_visits_each_index_once),
        scratch_test(a_containers_quota_limits_the_cpus),
        scratch_test(threads_on_one_cold_key_share_one_compile),
        scratch_test(a_batch_stops_resumes_and_goes_on_past_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
