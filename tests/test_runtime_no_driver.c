/* A process in which libcuda.so.1 cannot be opened. The linker sends dlopen here, so it runs beside a driver too. */
#include "runtime/runtime.h"
#include "support/scratch.h"
#include "support/test.h"

static int opens;

void *__real_dlopen(const char *path, int flags);

DG_API void *__wrap_dlopen(const char *path, int flags) {
    (void)path;
    opens++;
    return __real_dlopen("libabsent.so.1", flags);
}

static void first_use_says_what_was_tried(void **state) {
    (void)state;
    dg_context *context = NULL;
    device_info device;
    assert_ok(dg_context_create(NULL, &context));
    assert_int_equal(opens, 0);
    assert_fails(runtime_device(context, &device), DG_UNAVAILABLE, "no CUDA driver: tried libcuda.so.1");
    assert_contains(dg_last_error(), "libabsent.so.1");
    dg_context_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(first_use_says_what_was_tried)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
