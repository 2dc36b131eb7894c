/* From a call to its launches, on the fake driver. */
#include "base/sized_struct.h"
#include "fake_driver/toy_operator.h"
#include "runtime/memo.h"
#include "support/scratch.h"
#include "support/test.h"

#include <glob.h>
#include <unistd.h>

static void launches_what_the_plan_says(void **state) {
    (void)state;
    const dg_queue queue = {.size = sizeof queue, .stream = fake_stream(&fake_driver.primary[0])};
    assert_ok(toy_call(100, TOY_ONE_STEP, &queue));
    assert_int_equal(fake_driver.launches, 1);
    const fake_launch *launch = fake_recent_launch(0);
    assert_string_equal(launch->kernel, "toy_tile_64");
    assert_ptr_equal(launch->stream, queue.stream);
    assert_memory_equal(launch->grid, ((unsigned[]){16, 2, 1}), sizeof launch->grid);
    assert_memory_equal(launch->block, ((unsigned[]){128, 1, 1}), sizeof launch->block);
    assert_memory_equal(launch->cluster, ((unsigned[]){16, 1, 1}), sizeof launch->cluster);
    assert_int_equal(launch->shared_bytes, TOY_SHARED_BYTES);

    const toy_params params = toy_recent_params(0);
    assert_int_equal(params.rows, 100);
    assert_ptr_equal(params.output, fake_memory(0, 0x2000 + TOY_OUTPUT_OFFSET));
    assert_ptr_equal(params.input.address, fake_memory(0, 0x1000));
    assert_int_equal(params.input.type, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
    assert_int_equal(params.input.swizzle, CU_TENSOR_MAP_SWIZZLE_128B);
    assert_int_equal(params.input.extent[1], 100);
    assert_int_equal(params.input.stride_bytes[0], 2 * TOY_COLUMNS);
    assert_int_equal(params.input.box[1], 64);
}

static void warm_call_only_rebinds_addresses(void **state) {
    (void)state;
    assert_ok(toy_call(8, TOY_ONE_STEP, NULL));
    toy_args args = toy_make_args(8, TOY_ONE_STEP);
    args.input = fake_memory(0, 0x5000);
    args.output = fake_memory(0, 0x6000);
    assert_ok(runtime_call(toy_context, &toy_function, &args, NULL, NULL));
    assert_ptr_equal(toy_recent_params(0).input.address, args.input);
    assert_ptr_equal(toy_recent_params(0).output, fake_memory(0, 0x6000 + TOY_OUTPUT_OFFSET));
    assert_int_equal(toy_plan_count, 1);
    assert_int_equal(fake_driver.encodes, 1);
}

static void empty_call_launches_nothing(void **state) {
    (void)state;
    assert_ok(toy_call(0, TOY_TWO_STEPS, NULL));
    assert_ok(toy_call(0, TOY_TWO_STEPS, NULL));
    assert_int_equal(fake_driver.loads + fake_driver.launches + fake_driver.allocations, 0);
}

static void later_steps_always_overlap(void **state) {
    (void)state;
    for (uint32_t flags = 0; flags <= DG_QUEUE_PDL; flags++) {
        assert_ok(toy_call(8, TOY_TWO_STEPS, &(dg_queue){.size = sizeof(dg_queue), .flags = flags}));
        assert_int_equal(fake_recent_launch(1)->overlaps, flags == DG_QUEUE_PDL);
        assert_true(fake_recent_launch(0)->overlaps);
        assert_string_equal(fake_recent_launch(0)->kernel, "toy_finish");
        assert_int_equal(fake_recent_launch(0)->cluster[0], 0);
    }
}

static void rings_and_brief_kernels_ask_for_most_shared_memory(void **state) {
    (void)state;
    assert_ok(toy_call(8, TOY_TWO_STEPS, NULL));
    assert_int_equal(fake_recent_launch(1)->carveout, 100);
    assert_int_equal(fake_recent_launch(0)->carveout, 100);
}

static void older_gpu_gets_no_attributes(void **state) {
    (void)state;
    fake_driver.capability[0] = 89;
    assert_ok(toy_call(8, TOY_TWO_STEPS, &(dg_queue){.size = sizeof(dg_queue), .flags = DG_QUEUE_PDL}));
    assert_int_equal(fake_driver.launches, 2);
    assert_false(fake_recent_launch(0)->overlaps || fake_recent_launch(1)->overlaps);
}

static void budget_and_forced_config_are_in_the_key(void **state) {
    (void)state;
    const int budgets[][2] = {{0, FAKE_SM_COUNT}, {20, 20}, {1000, FAKE_SM_COUNT}, {20, 20}};
    for (int i = 0; i < 4; i++) {
        assert_ok(toy_call(8, TOY_ONE_STEP, &(dg_queue){.size = sizeof(dg_queue), .sm_budget = budgets[i][0]}));
        assert_int_equal(toy_recent_params(0).sm_budget, budgets[i][1]);
    }
    assert_int_equal(toy_plan_count, 2);

    const toy_args args = toy_make_args(8, TOY_ONE_STEP);
    assert_ok(runtime_call(toy_context, &toy_function, &args, NULL, &(op_config){{16, 256}}));
    assert_int_equal(fake_recent_launch(0)->block[0], 256);
    assert_ok(toy_call(8, TOY_ONE_STEP, NULL));
    assert_int_equal(fake_recent_launch(0)->block[0], 128);

    const int launches = fake_driver.launches;
    assert_fails(runtime_call(toy_context, &toy_function, &args, NULL, &(op_config){{16, 64}}), DG_INVALID,
                 "no candidate of this call has tile=16 threads=64; the nearest is tile=16 threads=128");
    assert_int_equal(fake_driver.launches, launches);
}

static void batch_invariance_reaches_the_planner_and_is_in_the_key(void **state) {
    (void)state;
    for (int i = 0; i < 4; i++) {
        const dg_queue queue = {.size = sizeof queue, .flags = i % 2 ? DG_QUEUE_BATCH_INVARIANT : 0};
        assert_ok(toy_call(8, TOY_ONE_STEP, &queue));
        assert_int_equal(fake_recent_launch(0)->block[0], i % 2 ? 256 : 128);
        assert_false(fake_recent_launch(0)->overlaps);
    }
    assert_int_equal(toy_plan_count, 2);
}

static void memo_is_bounded_and_keeps_what_is_used(void **state) {
    (void)state;
    enum { FIRST = 100, SHAPES = 4 * MEMO_SETS * MEMO_WAYS };
    for (int rows = FIRST; rows < FIRST + SHAPES; rows++) {
        assert_ok(toy_call(rows, TOY_ONE_STEP, NULL));
        assert_ok(toy_call(17, TOY_ONE_STEP, NULL));
    }
    assert_int_equal(toy_plan_count, SHAPES + 1);

    toy_plan_count = 0;
    for (int rows = FIRST + SHAPES - 1; rows >= FIRST; rows--) {
        assert_ok(toy_call(rows, TOY_ONE_STEP, NULL));
        assert_int_equal(toy_recent_params(0).input.extent[1], rows);
    }
    assert_in_range(toy_plan_count, SHAPES - MEMO_SETS * MEMO_WAYS, SHAPES - MEMO_SETS * MEMO_WAYS / 2);
    assert_int_equal(fake_driver.loads, 1);
}

static void uses_the_callers_workspace(void **state) {
    (void)state;
    const toy_args unbound = {.size = sizeof unbound, .rows = 8, .kind = TOY_TWO_STEPS};
    dg_queue queue = {.size = sizeof queue, .workspace = fake_memory(0, 0x9000)};
    for (int repeat = 0; repeat < 2; repeat++)
        assert_ok(runtime_workspace_size(toy_context, &toy_function, &unbound, NULL, NULL, &queue.workspace_bytes));
    assert_int_equal(queue.workspace_bytes, 8 * TOY_WORKSPACE_BYTES_PER_ROW);
    assert_int_equal(toy_plan_count, 1);
    assert_int_equal(fake_driver.loads, 0);

    assert_ok(toy_call(8, TOY_TWO_STEPS, &queue));
    assert_ptr_equal(toy_recent_params(0).workspace, queue.workspace);
    assert_ptr_equal(toy_recent_params(1).workspace, queue.workspace);
    queue.workspace_bytes--;
    assert_fails(toy_call(8, TOY_TWO_STEPS, &queue), DG_INVALID, "workspace_bytes = 2047: this call needs 2048");
    queue.workspace = fake_memory(0, 0x9080);
    assert_fails(toy_call(8, TOY_TWO_STEPS, &queue), DG_INVALID, "must be 256-byte aligned");
    assert_int_equal(fake_driver.launches, 2);
    assert_int_equal(fake_driver.allocations, 0);
}

typedef struct {
    void *memory;
    uint64_t bytes;
    int requests;
} lender;

static void *lend(void *user, uint64_t bytes) {
    lender *from = user;
    from->bytes = bytes;
    from->requests++;
    return from->memory;
}

static void asks_the_caller_for_a_workspace_only_if_it_needs_one(void **state) {
    (void)state;
    lender from = {fake_memory(0, 0x9000)};
    dg_queue queue = {.size = sizeof queue, .get_workspace = lend, .user = &from};
    assert_ok(toy_call(8, TOY_ONE_STEP, &queue));
    assert_int_equal(from.requests, 0);
    for (int calls = 1; calls <= 2; calls++) {
        assert_ok(toy_call(8, TOY_TWO_STEPS, &queue));
        assert_int_equal(from.requests, calls);
        assert_int_equal(from.bytes, 8 * TOY_WORKSPACE_BYTES_PER_ROW);
        assert_ptr_equal(toy_recent_params(0).workspace, from.memory);
    }
    from.memory = NULL;
    assert_fails(toy_call(8, TOY_TWO_STEPS, &queue), DG_OUT_OF_MEMORY, "get_workspace gave no memory for 2048 bytes");
    from.memory = fake_memory(0, 0x9080);
    assert_fails(toy_call(8, TOY_TWO_STEPS, &queue), DG_INVALID, "must be 256-byte aligned");
    queue.workspace = fake_memory(0, 0x9000);
    assert_fails(toy_call(8, TOY_TWO_STEPS, &queue), DG_INVALID, "workspace_bytes = 0: this call needs 2048");
    assert_int_equal(from.requests, 4);
    assert_int_equal(fake_driver.launches, 5);
    assert_int_equal(fake_driver.allocations, 0);
}

static void takes_stream_ordered_workspace_even_in_a_capture(void **state) {
    (void)state;
    fake_driver.capturing = true;
    assert_ok(toy_call(8, TOY_TWO_STEPS, NULL));
    size_t bytes = 0;
    assert_int_equal((uintptr_t)toy_recent_params(0).workspace, fake_recent_allocation(&bytes));
    assert_int_equal(bytes, 8 * TOY_WORKSPACE_BYTES_PER_ROW);
    assert_int_equal(fake_driver.frees, 1);

    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    cuThreadExchangeStreamCaptureMode(&mode);
    assert_int_equal(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

static void refused_calls_launch_nothing(void **state) {
    (void)state;
    assert_fails(toy_call(13, TOY_ONE_STEP, NULL), DG_UNSUPPORTED, "dg_toy: rows = 13");
    assert_fails(toy_call(8, TOY_BROKEN_STEP, NULL), DG_COMPILE_FAILED, "the toy is broken");
    assert_contains(dg_last_error(), "dg_toy: toy rows=8 kind=2: ");
    toy_args args = toy_make_args(8, TOY_TWO_STEPS);
    assert_fails(runtime_call(NULL, &toy_function, &args, NULL, NULL), DG_INVALID, "dg_toy: context is null");
    assert_fails(runtime_call(toy_context, &toy_function, NULL, NULL, NULL), DG_INVALID, "dg_toy: args is null");
    args.input = fake_memory(0, 0x1008);
    assert_fails(runtime_call(toy_context, &toy_function, &args, NULL, NULL), DG_CUDA_FAILED, "ReplaceAddress");
    assert_fails(toy_call(8, TOY_BROKEN_MAP, NULL), DG_CUDA_FAILED, "(extent 8, stride 128 bytes, box 257)");
    fake_driver.allocation_result = CUDA_ERROR_OUT_OF_MEMORY;
    assert_fails(toy_call(8, TOY_TWO_STEPS, NULL), DG_OUT_OF_MEMORY, "no workspace of 2048 bytes was given");
    assert_int_equal(fake_driver.launches, 0);
}

static void driver_failures_are_reported_and_not_remembered(void **state) {
    (void)state;
    fake_driver.load_result = CUDA_ERROR_OUT_OF_MEMORY;
    assert_fails(toy_call(8, TOY_TWO_STEPS, NULL), DG_OUT_OF_MEMORY,
                 "cannot load kernel toy_tile_16: cuLibraryLoadData failed: CUDA_ERROR_OUT_OF_MEMORY (out of memory)");
    fake_driver.load_result = CUDA_SUCCESS;
    fake_driver.launch_result = CUDA_ERROR_LAUNCH_FAILED;
    assert_fails(toy_call(8, TOY_TWO_STEPS, NULL), DG_CUDA_FAILED, "dg_toy: kernel toy_tile_16, grid 16x1x1");
    fake_driver.launch_result = CUDA_SUCCESS;
    assert_ok(toy_call(8, TOY_TWO_STEPS, NULL));
}

static void the_driver_never_sees_a_damaged_entry(void **state) {
    (void)state;
    assert_ok(toy_call(8, TOY_ONE_STEP, NULL));
    glob_t entries;
    assert_int_equal(glob(scratch_path("cache/*.dgk"), 0, NULL, &entries), 0);
    assert_int_equal(truncate(entries.gl_pathv[0], 1000), 0); /* Its cubin still starts as one. */
    globfree(&entries);

    toy_new_context(DG_CONTEXT_NO_COMPILE, NULL);
    assert_fails(toy_call(8, TOY_ONE_STEP, NULL), DG_UNAVAILABLE, "is not cached");
    assert_int_equal(fake_driver.loads, 1);
    toy_new_context(0, NULL);
    assert_ok(toy_call(8, TOY_ONE_STEP, NULL));
    assert_int_equal(fake_driver.loads, 2);
    toy_new_context(DG_CONTEXT_NO_COMPILE, NULL);
    assert_ok(toy_call(8, TOY_ONE_STEP, NULL));
}

static void calls_launch_from_memory_when_the_cache_is_unusable(void **state) {
    (void)state;
    write_file(scratch_path("cache"), "a file", 6);
    capture_stderr();
    const dg_status status = toy_call(8, TOY_TWO_STEPS, NULL);
    assert_int_equal(count_occurrences(captured_stderr(), "warning"), 1);
    assert_ok(status);
    assert_int_equal(fake_driver.launches, 2);
}

static void queues_of_other_versions(void **state) {
    (void)state;
    struct {
        dg_queue queue;
        uint64_t added_later;
    } newer = {.queue = {.size = sizeof newer, .sm_budget = 7}};
    assert_ok(toy_call(8, TOY_ONE_STEP, &newer.queue));
    assert_int_equal(toy_recent_params(0).sm_budget, 7);
    newer.added_later = 1;
    assert_fails(toy_call(8, TOY_ONE_STEP, &newer.queue), DG_UNSUPPORTED, "queue sets byte 56");

    const uint32_t size = sizeof(dg_queue);
    assert_fails(toy_call(8, TOY_ONE_STEP, &(dg_queue){0}), DG_INVALID, "queue.size = 0");
    assert_fails(toy_call(8, TOY_ONE_STEP, &(dg_queue){.size = UINT32_MAX}), DG_INVALID, "queue.size = 4294967295");
    assert_fails(toy_call(8, TOY_ONE_STEP, &(dg_queue){.size = size, .flags = 4}), DG_UNSUPPORTED, "queue.flags = 0x4");
    assert_fails(toy_call(8, TOY_ONE_STEP, &(dg_queue){.size = size, .reserved = 1}), DG_INVALID, "queue.reserved = 1");
    assert_fails(toy_call(8, TOY_ONE_STEP, &(dg_queue){.size = size, .sm_budget = -1}), DG_INVALID, "sm_budget = -1");
    assert_int_equal(fake_driver.launches, 1);

    lender unseen = {0};
    const dg_queue older = {.size = SIZE_THROUGH(dg_queue, reserved), .get_workspace = lend, .user = &unseen};
    assert_ok(toy_call(8, TOY_TWO_STEPS, &older));
    assert_int_equal(unseen.requests, 0);
}

static void struct_of_an_older_program_gets_defaults(void **state) {
    (void)state;
    const struct_format format = {"grown", 12, 16, 0};
    const uint32_t older[] = {12, 0, 5};
    uint32_t copy[] = {9, 9, 9, 9};
    assert_ok(sized_struct_read(&format, older, copy));
    assert_memory_equal(copy, ((uint32_t[]){12, 0, 5, 0}), sizeof copy);
}

static void arguments_of_other_versions(void **state) {
    (void)state;
    op_function grown = toy_function;
    grown.first_args_bytes = offsetof(toy_args, kind);
    struct {
        toy_args args;
        uint64_t added_later;
    } given = {toy_make_args(8, TOY_TWO_STEPS), 0};

    given.args.size = (uint32_t)grown.first_args_bytes;
    assert_fails(runtime_call(toy_context, &toy_function, &given, NULL, NULL), DG_INVALID, "args.size = 32");
    assert_ok(runtime_call(toy_context, &grown, &given, NULL, NULL));
    assert_int_equal(fake_driver.launches, 1); /* `kind` lies past the older struct, so it counts as 0. */
    assert_int_equal(toy_recent_params(0).rows, 8);
    given.args.size -= 4;
    assert_fails(runtime_call(toy_context, &grown, &given, NULL, NULL), DG_INVALID, "args.size = 28");

    given.args.size = sizeof given;
    assert_ok(runtime_call(toy_context, &grown, &given, NULL, NULL));
    given.added_later = 1;
    assert_fails(runtime_call(toy_context, &grown, &given, NULL, NULL), DG_UNSUPPORTED, "args sets byte 40");
    assert_int_equal(fake_driver.launches, 3);
}

static const char *output_of_two_calls(const char *variable) {
    if (variable != NULL)
        setenv(variable, "1", 1);
    toy_new_context(0, NULL);
    capture_stderr();
    const dg_status first = toy_call(8, TOY_ONE_STEP, NULL);
    const dg_status second = toy_call(8, TOY_ONE_STEP, NULL);
    const char *output = captured_stderr();
    if (variable != NULL)
        unsetenv(variable);
    assert_ok(first);
    assert_ok(second);
    return output;
}

static void prints_only_what_was_asked_for(void **state) {
    (void)state;
    const char *config_line = "dgjit: toy rows=8 on 132 SMs: tile=16 threads=128 -> toy_tile_16\n";
    const char *cold = output_of_two_calls("DG_JIT_DEBUG");
    assert_int_equal(count_occurrences(cold, config_line), 1);
    assert_contains(cold, "miss");
    assert_contains(cold, scratch_path("cache/"));
    assert_contains(cold, "toy_tile_16: loaded in ");
    assert_contains(output_of_two_calls("DG_JIT_DEBUG"), "hit");
    assert_string_equal(output_of_two_calls("DG_PRINT_CONFIGS"), config_line);
    const char *load_time = output_of_two_calls("DG_JIT_PRINT_LOAD_TIME");
    assert_int_equal(count_occurrences(load_time, "toy_tile_16: loaded in "), 1);
    assert_lacks(load_time, "tile=16");
    assert_string_equal(output_of_two_calls(NULL), "");
}

static void debug_checks_where_memory_is(void **state) {
    (void)state;
    static _Alignas(256) char host[256];
    toy_new_context(DG_CONTEXT_DEBUG, NULL);
    toy_args args = toy_make_args(1, TOY_TWO_STEPS);
    args.input = host;
    assert_fails(runtime_call(toy_context, &toy_function, &args, NULL, NULL), DG_INVALID, "but is host memory");
    assert_contains(dg_last_error(), "dg_toy: input is at ");
    args = toy_make_args(1, TOY_TWO_STEPS);
    args.output = fake_memory(1, 0);
    assert_fails(runtime_call(toy_context, &toy_function, &args, NULL, NULL), DG_INVALID, "on GPU 1: must be on GPU 0");
    assert_contains(dg_last_error(), "dg_toy: output is at ");
    const dg_queue queue = {.size = sizeof queue, .workspace = host, .workspace_bytes = sizeof host};
    assert_fails(toy_call(1, TOY_TWO_STEPS, &queue), DG_INVALID, "queue.workspace is at ");
    assert_int_equal(fake_driver.launches, 0);
    assert_ok(toy_call(1, TOY_TWO_STEPS, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        toy_test(launches_what_the_plan_says),
        toy_test(warm_call_only_rebinds_addresses),
        toy_test(empty_call_launches_nothing),
        toy_test(later_steps_always_overlap),
        toy_test(rings_and_brief_kernels_ask_for_most_shared_memory),
        toy_test(older_gpu_gets_no_attributes),
        toy_test(budget_and_forced_config_are_in_the_key),
        toy_test(batch_invariance_reaches_the_planner_and_is_in_the_key),
        toy_test(memo_is_bounded_and_keeps_what_is_used),
        toy_test(uses_the_callers_workspace),
        toy_test(asks_the_caller_for_a_workspace_only_if_it_needs_one),
        toy_test(takes_stream_ordered_workspace_even_in_a_capture),
        toy_test(refused_calls_launch_nothing),
        toy_test(driver_failures_are_reported_and_not_remembered),
        toy_test(the_driver_never_sees_a_damaged_entry),
        toy_test(calls_launch_from_memory_when_the_cache_is_unusable),
        toy_test(queues_of_other_versions),
        toy_test(arguments_of_other_versions),
        cmocka_unit_test(struct_of_an_older_program_gets_defaults),
        toy_test(prints_only_what_was_asked_for),
        toy_test(debug_checks_where_memory_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
