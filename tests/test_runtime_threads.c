/* Many threads in one dg_context, on the fake driver. Also runs under ThreadSanitizer. */
#include "dgjit/jit.h"
#include "fake_driver/toy_operator.h"
#include "runtime/memo.h"
#include "support/scratch.h"
#include "support/test.h"

#include <pthread.h>
#include <string.h>

enum { THREADS = 16 };

typedef struct {
    int index;
    bool (*work)(int index);
    pthread_barrier_t *start;
    bool passed;
} worker;

static void *run_worker(void *argument) {
    worker *self = argument;
    pthread_barrier_wait(self->start);
    self->passed = self->work(self->index);
    return NULL;
}

/* What the C API promises. AddressSanitizer keeps data of its own there, and makes printf's frames larger. */
#ifdef __SANITIZE_ADDRESS__
enum { STACK_BYTES = (64 + 16) << 10 };
#else
enum { STACK_BYTES = 64 << 10 };
#endif

/* Each thread has such a stack and no current CUDA context. Returns how many passed. */
static int run_threads(bool (*work)(int index)) {
    pthread_attr_t attributes;
    pthread_barrier_t start;
    pthread_t threads[THREADS];
    worker workers[THREADS];
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){i, work, &start, false};
        assert_int_equal(pthread_create(&threads[i], &attributes, run_worker, &workers[i]), 0);
    }
    int passed = 0;
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        passed += workers[i].passed;
    }
    pthread_barrier_destroy(&start);
    pthread_attr_destroy(&attributes);
    return passed;
}

/* The launch has this thread's own shape and addresses. */
static bool call_is_right(int index, int64_t rows) {
    toy_args args = toy_make_args(rows, TOY_TWO_STEPS);
    args.input = fake_memory(0, UINT64_C(0x1000) * (uint64_t)index);
    if (runtime_call(toy_context, &toy_function, &args, NULL, NULL) != DG_OK)
        return false;
    const toy_params params = toy_recent_params(1);
    size_t bytes = 0;
    return params.rows == rows && params.input.extent[1] == (uint64_t)rows && params.input.address == args.input &&
           (uintptr_t)params.workspace == fake_recent_allocation(&bytes);
}

static bool call_or_prepare_one_shape(int index) {
    const toy_args args = toy_make_args(8, TOY_TWO_STEPS);
    return (index % 4 != 0 || runtime_prepare(toy_context, &toy_function, &args, 1, 8) == DG_OK) &&
           call_is_right(index, 8);
}

static void one_cold_shape_compiles_once(void **state) {
    (void)state;
    toy_new_context(DG_CONTEXT_DEBUG, NULL);
    capture_stderr();
    const int passed = run_threads(call_or_prepare_one_shape);
    const char *output = captured_stderr();
    assert_int_equal(passed, THREADS);
    assert_int_equal(count_occurrences(output, "cache miss"), 2);
    assert_int_equal(fake_driver.loads, 2);
    assert_int_equal(fake_driver.launches, 2 * THREADS);
    assert_int_equal(fake_driver.live_pools, 1);
}

static bool call_many_shapes(int index) {
    enum { SHAPES = 2 * MEMO_SETS * MEMO_WAYS };
    bool right = true;
    for (int i = 0; right && i < SHAPES / 4; i++) {
        const toy_args args = toy_make_args(100 + (i + index * SHAPES / THREADS) % SHAPES, TOY_TWO_STEPS);
        uint64_t bytes = 0;
        right = runtime_workspace_size(toy_context, &toy_function, &args, NULL, NULL, &bytes) == DG_OK &&
                bytes == (uint64_t)args.rows * TOY_WORKSPACE_BYTES_PER_ROW && call_is_right(index, args.rows);
    }
    return right;
}

static void eviction_does_not_disturb_other_threads(void **state) {
    (void)state;
    assert_int_equal(run_threads(call_many_shapes), THREADS);
    assert_int_equal(fake_driver.loads, 2);
}

static bool call_on_own_gpu(int index) {
    CUcontext context = &fake_driver.primary[index % FAKE_GPUS];
    const dg_queue queue = {.size = sizeof queue, .stream = fake_stream(context)};
    return toy_call(8, TOY_ONE_STEP, &queue) == DG_OK && fake_recent_launch(0)->context_id == context->id;
}

static void threads_on_several_gpus(void **state) {
    (void)state;
    assert_int_equal(run_threads(call_on_own_gpu), THREADS);
    assert_int_equal(fake_driver.loads, FAKE_GPUS);
}

static bool fail_in_own_way(int index) {
    return index % 2 == 0
               ? toy_call(8, TOY_BROKEN_STEP, NULL) == DG_COMPILE_FAILED && strstr(dg_last_error(), "toy is broken")
               : toy_call(13, TOY_ONE_STEP, NULL) == DG_UNSUPPORTED && strstr(dg_last_error(), "unlucky");
}

static void every_waiter_gets_its_error(void **state) {
    (void)state;
    assert_int_equal(run_threads(fail_in_own_way), THREADS);
    assert_int_equal(fake_driver.launches, 0);
}

static bool get_and_launch_user_kernel(int index) {
    const dg_kernel_args source = {sizeof source, .source = "extern \"C\" __global__ void mine(int) {}",
                                   .entry = "mine"};
    dg_launch_args launch = {sizeof launch, .grid = {1}, .block = {32}, .params = &(dg_param){&index, sizeof index},
                             .param_count = 1};
    return dg_kernel_get(toy_context, &source, &launch.kernel) == DG_OK &&
           dg_launch(toy_context, &launch, NULL) == DG_OK &&
           memcmp(fake_recent_launch(0)->params, &index, sizeof index) == 0;
}

static void one_user_kernel_loads_once(void **state) {
    (void)state;
    fake_driver.param_bytes[0] = sizeof(int);
    assert_int_equal(run_threads(get_and_launch_user_kernel), THREADS);
    assert_int_equal(fake_driver.loads, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        toy_test(one_cold_shape_compiles_once), toy_test(eviction_does_not_disturb_other_threads),
        toy_test(threads_on_several_gpus),      toy_test(every_waiter_gets_its_error),
        toy_test(one_user_kernel_loads_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
