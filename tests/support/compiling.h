/* Small kernels, and a compiler set up from the environment as it is at that moment. */
#pragma once

#include "jit/compiler.h"

#define HOPPER ((jit_target){.capability = 90})
#define SMALL_KERNEL_NAME "store_value"

typedef struct {
    jit_settings settings;
    jit_compiler *compiler;
} test_compiler;

void test_compiler_open(test_compiler *opened);
void test_compiler_close(test_compiler *opened);

/* Each `value` is another kernel. */
dg_status get_small_kernel(const test_compiler *opened, int value, jit_target target, jit_cubin *cubin);

typedef enum { HIT, COMPILED } cubin_origin;

/* Gets a small kernel for Hopper with a new compiler, and checks where it came from and that it is an ELF file.
 * Returns the entry's path, or "" if it was not stored, as a string that lives until scratch_teardown. */
const char *expect_small_kernel(int value, cubin_origin origin);
/* Gets the small kernels `value` and the next with one new compiler, and checks that neither is stored. */
void expect_misses_served_from_memory(int value);
/* Gets any source's cubin for Hopper with a new compiler. `cubin` may be null. */
dg_status get_with_new_compiler(const char *source, const char *name, jit_cubin *cubin);
