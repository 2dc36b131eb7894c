/* Every kernel that the calls in kernel_variants/ can need compiles with no warning, no local memory and no note that
 * wgmma was serialized, for each capability that accepts the call. A file name as the argument limits the run to that
 * list. */
#include "base/arith.h"
#include "base/parallel.h"
#include "jit/device_profile.h"
#include "manifest/call.h"
#include "support/compiling.h"
#include "support/scratch.h"
#include "support/test.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    int capability, shared_bytes_per_block;
} architecture;

static architecture hopper = {90, 227 << 10}, ada = {89, 99 << 10}, blackwell = {100, 227 << 10},
                    blackwell_rtx = {120, 99 << 10};
static const char *list_pattern = "*.txt";

static void for_each_call(const char *pattern, void (*visit)(const call_range *range, void *context), void *context) {
    glob_t lists;
    if (glob(scratch_format("kernel_variants/%s", pattern), 0, NULL, &lists) != 0)
        fail_test("no list matches %s", pattern);
    for (size_t i = 0; i < lists.gl_pathc; i++) {
        char *rest = (char *)scratch_read(lists.gl_pathv[i]);
        for (char *line = strsep(&rest, "\n"); line; line = strsep(&rest, "\n")) {
            line[strcspn(line, "#")] = '\0';
            if (line[strspn(line, " \t\r")] == '\0')
                continue;
            call_range range;
            if (call_parse(line, &range) != DG_OK)
                fail_test("%s: %s: %s", lists.gl_pathv[i], line, error_text());
            visit(&range, context);
        }
    }
    globfree(&lists);
}

static void note_operator(const call_range *range, void *names) {
    text_printf(names, "[%s]", range->call.op->name);
}

static void every_operator_is_listed(void **state) {
    (void)state;
    text names = {0};
    for_each_call("*.txt", note_operator, &names);
    for (const op_definition *const *op = all_operators; *op; op++)
        assert_contains(text_string(&names), scratch_format("[%s]", (*op)->name));
    text_free(&names);
}

typedef struct {
    device_info device;
    kernel_set set;
} collection;

static void collect_kernels(const call_range *range, void *context) {
    collection *into = context;
    const dg_status status = call_check(range, &into->device);
    if (status == DG_UNSUPPORTED && into->device.capability != hopper.capability)
        return;
    assert_ok(status);
    assert_ok(kernel_set_add_call(&into->set, &range->call, range->min_rows, range->max_rows, &into->device));
}

static void judge_kernel(void *faults, const kernel_spec *kernel, jit_cubin *cubin, const jit_counts *counts) {
    (void)counts;
    const char *log = cubin ? text_string(&cubin->log) : error_text();
    if (cubin && cubin->local_bytes == 0 && !strstr(log, "C75") && !strstr(log, "warning"))
        return;
    ++*(int *)faults;
    fprintf(stderr, "%s", kernel->name);
    for (int i = 0; i < kernel->constant_count; i++)
        fprintf(stderr, " %s=%lld", kernel->constants[i].name, (long long)kernel->constants[i].value);
    fprintf(stderr, ":\n%s\n", log);
}

static void kernels_compile_cleanly(void **state) {
    const architecture *target = *state;
    collection found = {0};
    assert_ok(device_profile_load("h100", &found.device));
    found.device.capability = target->capability;
    found.device.shared_bytes_per_block = target->shared_bytes_per_block;
    found.device.shared_bytes_per_sm = target->shared_bytes_per_block + 1024;
    for_each_call(list_pattern, collect_kernels, &found);

    test_compiler opened;
    test_compiler_open(&opened);
    int faults = 0;
    jit_counts counts;
    const jit_batch_options options = {
        .threads = (int)max64(2, parallel_cpu_count()), .progress = judge_kernel, .context = &faults};
    assert_ok(
        jit_get_cubins(opened.compiler, &found.set, (jit_target){.capability = target->capability}, &options, &counts));
    print_message("sm_%d: %d kernels\n", target->capability, counts.kernels);
    assert_int_equal(faults, 0);
    assert_true(counts.compiled > 0 || target != &hopper);
    kernel_set_free(&found.set);
    test_compiler_close(&opened);
}

#define architecture_test(target)                                                                                      \
    { "kernels_compile_cleanly_for_" #target, kernels_compile_cleanly, scratch_setup, scratch_teardown, &(target) }

int main(int count, char **arguments) {
    if (count > 1)
        list_pattern = arguments[1];
    if (chdir(TEST_SOURCE_DIR "/tests") != 0)
        return 1;
    const struct CMUnitTest tests[] = {
        scratch_test(every_operator_is_listed), architecture_test(hopper),        architecture_test(ada),
        architecture_test(blackwell),           architecture_test(blackwell_rtx),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
