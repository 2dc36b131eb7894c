/* The scheduling hints that are set in a cubin. */
#include "jit/cubin_sections.h"
#include "jit/yields.h"
#include "support/compiling.h"
#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

#define KEEPS_SCHEDULER (UINT64_C(1) << 45)
#define HINTS (KEEPS_SCHEDULER | UINT64_C(15) << 58)

static const char source[] = "extern \"C\" __global__ void scale(float *values, float x, float y) {\n"
                             "    float held[64];\n"
                             "    for (int i = 0; i < 64; i++) held[i] = values[64 * threadIdx.x + i];\n"
                             "    for (int turn = 0; turn < values[0]; turn++)\n"
                             "        for (float &value : held) value = __fmaf_rn(__fmul_rn(value, x), x, y);\n"
                             "    for (int i = 0; i < 64; i++) values[64 * threadIdx.x + i] = held[i];\n"
                             "}\n";

static uint64_t word_at(const void *cubin, size_t offset) {
    uint64_t word;
    memcpy(&word, (const char *)cubin + offset, sizeof word);
    return word;
}

/* Whether the instruction is an FMUL or FFMA that stalls for one cycle. */
static bool multiplies(const void *cubin, size_t offset) {
    const uint64_t opcode = word_at(cubin, offset) & 0x1ff;
    return (opcode == 0x20 || opcode == 0x23) && (word_at(cubin, offset + 8) >> 41 & 15) == 1;
}

/* The most multiplications in a row of which none yields. */
static int longest_run(const jit_cubin *cubin, const char *name) {
    const cubin_section code = cubin_find_section(cubin->data, ".text.", name);
    int longest = 0, run = 0;
    for (size_t at = code.offset; at < code.offset + code.bytes; at += 16) {
        run = multiplies(cubin->data, at) && word_at(cubin->data, at + 8) & KEEPS_SCHEDULER ? run + 1 : 0;
        longest = run > longest ? run : longest;
    }
    return longest;
}

static void only_the_hints_of_multiplications_change(void **state) {
    (void)state;
    jit_cubin before, after;
    assert_ok(get_with_new_compiler(source, "scale", &before));
    assert_ok(get_with_new_compiler(source, "scale", &after));
    cubin_add_yields(after.data, "no_such_kernel");
    assert_memory_equal(before.data, after.data, before.bytes);

    cubin_add_yields(after.data, "scale");
    assert_true(longest_run(&before, "scale") > 2); /* A user's kernel is left as it was compiled. */
    assert_int_equal(longest_run(&after, "scale"), 1);
    const cubin_section code = cubin_find_section(before.data, ".text.", "scale");
    for (size_t at = 0; at + 8 <= before.bytes; at += 8) {
        const uint64_t old = word_at(before.data, at), new = word_at(after.data, at);
        if (old == new)
            continue;
        assert_true(at - code.offset < code.bytes && (at - code.offset) % 16 == 8);
        assert_true((word_at(before.data, at - 8) & 0x1fc) == 0x20);
        assert_int_equal(new, old & ~HINTS);
    }
    jit_cubin_free(&before);
    jit_cubin_free(&after);
}

static void a_gemm_is_cached_with_its_yields(void **state) {
    (void)state;
    static op_plan plan;
    const op_call call = parsed_call("fp8_wgrad m=4096 n=4096 k=2048");
    const device_info device = h100();
    assert_ok(op_make_plan(&call, &device, NULL, NULL, &plan));
    const kernel_spec *kernel = &plan.steps[0].kernel;
    test_compiler opened;
    test_compiler_open(&opened);
    for (int hit = 0; hit < 2; hit++) {
        jit_cubin cubin;
        assert_ok(jit_get_spec_cubin(opened.compiler, kernel, HOPPER, &cubin));
        assert_int_equal(cubin.compiled, !hit);
        assert_int_equal(longest_run(&cubin, kernel->name), 1);
        jit_cubin_free(&cubin);
    }
    test_compiler_close(&opened);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(only_the_hints_of_multiplications_change),
        scratch_test(a_gemm_is_cached_with_its_yields),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
