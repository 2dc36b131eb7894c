/* The host's side of kernels' fault reports, on the fake driver. The tests play the kernels. */
#include "base/arith.h"
#include "base/embedded.h"
#include "dgjit/dgjit.h"
#include "fake_driver/fake_driver.h"
#include "moe/params.h"
#include "support/child.h"
#include "support/scratch.h"
#include "support/test.h"
#include "token/params.h"

#include <string.h>
#include <unistd.h>

static dg_context *context;
static const Fault bad_slot = {{128, 128, 3}};
#define BAD_SLOT_TEXT "dg_kv_store: indices[3] = 128: must be below the cache's 128 slots"

static int set_up(void **state) {
    static unsigned long long context_id = 100;
    const int failed = scratch_setup(state);
    fake_reset();
    fake_driver.primary[0].id = ++context_id;
    fake_driver.param_bytes[0] = sizeof(kv_store_params);
    assert_ok(dg_context_create(NULL, &context));
    return failed;
}

static void destroy_context(void) {
    dg_context_destroy(context);
    context = NULL;
}

static int tear_down(void **state) {
    destroy_context();
    return scratch_teardown(state);
}

static dg_kv_store_args store_args(int64_t pages) {
    return (dg_kv_store_args){.size = sizeof(dg_kv_store_args),
                              .input = {fake_memory(0, 1 << 20), DG_BF16, 2, {4, 128}, {128, 1}},
                              .indices = {fake_memory(0, 2 << 20), DG_INT32, 1, {4}, {1}},
                              .cache = {fake_memory(0, 3 << 20), DG_UINT8, 2, {pages, 8448}, {8448, 1}},
                              .format = DG_KV_INDEXER,
                              .page_size = 64};
}

static dg_status store(void) {
    const dg_kv_store_args args = store_args(2);
    return dg_kv_store(context, &args, NULL);
}

static FaultBoard *board_of_a_store(void) {
    assert_ok(store());
    kv_store_params params;
    memcpy(&params, fake_recent_launch(0)->params, sizeof params);
    assert_non_null(params.faults);
    return params.faults;
}

static bool has_room(const FaultBoard *board, int kind) {
    return __atomic_load_n(&board->taken[kind], __ATOMIC_ACQUIRE) == board->claimed[kind];
}

/* As ptx/report_fault.cuh does. */
static void post(FaultBoard *board, int kind, Fault fault) {
    if (!has_room(board, kind))
        return;
    board->faults[kind] = fault;
    __atomic_store_n(&board->posted[kind], ++board->claimed[kind], __ATOMIC_RELEASE);
    __atomic_store_n(&board->alert, 1, __ATOMIC_RELEASE);
}

static void wait_for_the_watcher(const FaultBoard *board, int kind) {
    for (int waits = 0; !has_room(board, kind); waits++) {
        assert_in_range(waits, 0, 60000);
        usleep(1000);
    }
}

static void the_next_call_returns_each_fault_once_and_launches_nothing(void **state) {
    (void)state;
    FaultBoard *board = board_of_a_store();
    const MoeFailure timeout = {.is = {RANK_ABSENT, .reporter = 0, .culprit = 1, .call = 2}};
    const struct {
        Fault fault;
        const char *words;
    } faults[FAULT_KINDS] = {
        [FAULT_KV_SLOT] = {bad_slot, "an earlier call failed on the GPU: " BAD_SLOT_TEXT},
        [FAULT_PAGE] = {{{90, 80, 5ULL << 32 | 7}}, "dg_paged_mqa_logits: block_table[5, 7] = 90: must be below"},
        [FAULT_SCALE] = {{{0x3FC00000, 1, 2ULL << 32 | 3}}, "dg_transform_scales: input[2, 3] = 1.5, in group 1"},
        [FAULT_GROUP_INDEX] = {{{~0ULL, 4, 2ULL << 32 | 9}}, "dg_pack_weights: group_index[9] = -1, in matrix 2: must"},
        [FAULT_GROUP_SIZE] = {{{33, 32, 3}}, "group_index puts 33 columns in group 3, in matrix 0: must put 32"},
        [FAULT_ROUTE] = {{{300, 256, 7ULL << 32 | 3}}, "dg_moe_router: expert_table[7, 2] = 300: must be below"},
        [FAULT_MEGA_MOE] = {{{timeout.bits, 0, 3}}, "dg_mega_moe: y is NaN on rank 3, since call 2 of rank 0 failed"}};
    for (int round = 0; round < 2; round++) {
        for (int kind = 0; kind < FAULT_KINDS; kind++)
            post(board, kind, faults[kind].fault);
        const int launches = fake_driver.launches;
        for (int kind = 0; kind < FAULT_KINDS; kind++)
            assert_fails(store(), DG_EARLIER_FAILURE, faults[kind].words);
        assert_int_equal(fake_driver.launches, launches);
        assert_ok(store());
        assert_int_equal(board->alert, 0);
    }
}

static void faults_are_logged_if_no_call_comes_and_ever_more_rarely(void **state) {
    (void)state;
    FaultBoard *board = board_of_a_store();
    capture_stderr();
    for (int replay = 0; replay < 5; replay++) {
        post(board, FAULT_KV_SLOT, bad_slot);
        wait_for_the_watcher(board, FAULT_KV_SLOT);
    }
    const dg_status later = store();
    const char *logged = captured_stderr();
    assert_fails(later, DG_EARLIER_FAILURE, BAD_SLOT_TEXT);
    assert_int_equal(count_occurrences(logged, "dgjit: " BAD_SLOT_TEXT), 3);
    assert_contains(logged, "seen 4 times");
    assert_ok(store());
}

static void destroying_a_context_logs_its_last_fault_and_ends_the_thread(void **state) {
    (void)state;
    FaultBoard *board = board_of_a_store();
    const int threads = count_files("/proc/self/task", "");
    capture_stderr();
    post(board, FAULT_KV_SLOT, bad_slot);
    destroy_context();
    assert_int_equal(count_occurrences(captured_stderr(), BAD_SLOT_TEXT), 1);
    /* The kernel lists a joined thread a moment longer. */
    for (int waits = 0; count_files("/proc/self/task", "") >= threads; usleep(1000))
        assert_in_range(waits++, 0, 60000);

    assert_ok(dg_context_create(NULL, &context));
    assert_ptr_equal(board_of_a_store(), board);
    assert_int_equal(fake_driver.pinnings, 1);
}

static void count_errors(void *count, int32_t level, const char *message) {
    *(int *)count += level == DG_LOG_ERROR && strstr(message, BAD_SLOT_TEXT) != NULL;
}

static void the_log_callback_gets_a_fault_as_an_error(void **state) {
    (void)state;
    static int errors;
    FaultBoard *board = board_of_a_store();
    assert_ok(dg_set_log_callback(count_errors, &errors));
    post(board, FAULT_KV_SLOT, bad_slot);
    wait_for_the_watcher(board, FAULT_KV_SLOT);
    destroy_context();
    assert_ok(dg_set_log_callback(NULL, NULL));
    assert_int_equal(errors, 1);
}

static void each_context_hears_only_of_its_own_kernels(void **state) {
    (void)state;
    dg_context *first = context;
    post(board_of_a_store(), FAULT_KV_SLOT, bad_slot);
    assert_ok(dg_context_create(NULL, &context));
    assert_ok(store());
    assert_ok(store());
    destroy_context();
    context = first;
    assert_fails(store(), DG_EARLIER_FAILURE, BAD_SLOT_TEXT);
}

static void post_and_exit(int unused) {
    (void)unused;
    post(board_of_a_store(), FAULT_KV_SLOT, bad_slot);
    exit(0);
}

static void exit_logs_the_last_fault(void **state) {
    (void)state;
    capture_stderr();
    child_run(post_and_exit, 0);
    assert_int_equal(count_occurrences(captured_stderr(), BAD_SLOT_TEXT), 1);
}

static void call_and_exit(int destroys) {
    assert_ok(store());
    if (destroys)
        destroy_context();
    exit(0);
}

static void a_forked_child_leaves_the_parents_faults_alone(void **state) {
    (void)state;
    FaultBoard *board = board_of_a_store();
    for (int destroys = 0; destroys <= 1; destroys++) {
        post(board, FAULT_KV_SLOT, bad_slot);
        child_run(call_and_exit, destroys);
        assert_fails(store(), DG_EARLIER_FAILURE, BAD_SLOT_TEXT);
    }
}

static void a_first_call_may_be_captured_and_a_refused_pinning_is_tried_again(void **state) {
    (void)state;
    fake_driver.capturing = true;
    fake_driver.pinning_result = CUDA_ERROR_OUT_OF_MEMORY;
    assert_fails(store(), DG_OUT_OF_MEMORY, "cuMemHostRegister failed");
    assert_int_equal(fake_driver.launches, 0);
    fake_driver.pinning_result = CUDA_SUCCESS;
    assert_ok(store());
}

static void preparing_pins_the_board_so_that_no_call_does(void **state) {
    (void)state;
    const dg_kv_store_args args = store_args(2), to_empty_cache = store_args(0);
    assert_ok(dg_prepare(context, DG_FN_KV_STORE, &args, 4, 4));
    assert_int_equal(fake_driver.pinnings, 1);
    assert_ok(store());
    assert_ok(dg_kv_store(context, &to_empty_cache, NULL));
    assert_int_equal(fake_driver.launches, 2);
    assert_int_equal(fake_driver.pinnings, 1);
}

/* Neither peers nor the host have native atomics over PCIe, where only loads and stores cross. */
static void no_kernel_needs_atomics_beyond_its_gpu(void **state) {
    (void)state;
    int crossings = 0;
    for (const embedded_file *file = embedded_templates; file->name != NULL; file++) {
        assert_lacks(file->data, "_system(");
        for (const char *at = file->data; (at = strstr(at, ".sys.")) != NULL; at++, crossings++) {
            const char *opcode = at;
            while (strchr(" \"", opcode[-1]) == NULL)
                opcode--;
            if (strncmp(opcode, "ld.", 3) != 0 && strncmp(opcode, "st.", 3) != 0)
                fail_test("%s has %.40s", file->name, opcode);
        }
    }
    assert_true(crossings > 0);
}

int main(void) {
#define fault_test(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        fault_test(the_next_call_returns_each_fault_once_and_launches_nothing),
        fault_test(faults_are_logged_if_no_call_comes_and_ever_more_rarely),
        fault_test(destroying_a_context_logs_its_last_fault_and_ends_the_thread),
        fault_test(the_log_callback_gets_a_fault_as_an_error),
        fault_test(each_context_hears_only_of_its_own_kernels),
        fault_test(exit_logs_the_last_fault),
        fault_test(a_forked_child_leaves_the_parents_faults_alone),
        fault_test(a_first_call_may_be_captured_and_a_refused_pinning_is_tried_again),
        fault_test(preparing_pins_the_board_so_that_no_call_does),
        cmocka_unit_test(no_kernel_needs_atomics_beyond_its_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
