#include "support/compiling.h"

#include "support/scratch.h"
#include "support/test.h"

#include <elf.h>
#include <stdio.h>

void test_compiler_open(test_compiler *opened) {
    assert_ok(settings_read(NULL, &opened->settings));
    assert_ok(jit_compiler_create(&opened->settings, &opened->compiler));
}

void test_compiler_close(test_compiler *opened) {
    jit_compiler_destroy(opened->compiler);
    settings_free(&opened->settings);
}

dg_status get_small_kernel(const test_compiler *opened, int value, jit_target target, jit_cubin *cubin) {
    char source[128];
    snprintf(source, sizeof source, "extern \"C\" __global__ void " SMALL_KERNEL_NAME "(int *out) { *out = %d; }\n",
             value);
    return jit_get_cubin(opened->compiler, source, SMALL_KERNEL_NAME, target, cubin);
}

static const char *expect_origin(const test_compiler *opened, int value, cubin_origin origin) {
    jit_cubin cubin;
    assert_ok(get_small_kernel(opened, value, HOPPER, &cubin));
    assert_int_equal(cubin.compiled, origin == COMPILED);
    assert_true(cubin.bytes > sizeof(Elf64_Ehdr));
    assert_memory_equal(cubin.data, ELFMAG, SELFMAG);
    const char *path = scratch_format("%s", text_string(&cubin.path));
    jit_cubin_free(&cubin);
    return path;
}

const char *expect_small_kernel(int value, cubin_origin origin) {
    test_compiler opened;
    test_compiler_open(&opened);
    const char *path = expect_origin(&opened, value, origin);
    test_compiler_close(&opened);
    return path;
}

void expect_misses_served_from_memory(int value) {
    test_compiler opened;
    test_compiler_open(&opened);
    assert_string_equal(expect_origin(&opened, value, COMPILED), "");
    assert_string_equal(expect_origin(&opened, value + 1, COMPILED), "");
    test_compiler_close(&opened);
}

dg_status get_with_new_compiler(const char *source, const char *name, jit_cubin *cubin) {
    test_compiler opened;
    test_compiler_open(&opened);
    jit_cubin unwanted = {0};
    const dg_status status = jit_get_cubin(opened.compiler, source, name, HOPPER, cubin ? cubin : &unwanted);
    jit_cubin_free(&unwanted);
    test_compiler_close(&opened);
    return status;
}
