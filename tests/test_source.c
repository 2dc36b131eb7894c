/* Filling templates, and that what is generated compiles. */
#include "base/arith.h"
#include "jit/source.h"
#include "jit/wgmma.h"
#include "support/compiling.h"
#include "support/scratch.h"
#include "support/test.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#define EMPTY_KERNEL "extern \"C\" __global__ void KERNEL_NAME() {}\n"

static const embedded_file files[] = {
    {.name = "base.cuh", .data = "#pragma once\n#include \"cycle.cuh\"\nconstexpr int base = 1;"},
    {.name = "cycle.cuh", .data = "#pragma once\n#include \"base.cuh\"\nconstexpr int cycle = 2;\n"},
    {.name = "ptx/middle.cuh", .data = "#pragma once\n\n  #  include \"base.cuh\" // why\n\nint middle();\n"},
    {.name = "kernel.cuh", .data = "#include \"ptx/middle.cuh\"\n#include \"base.cuh\"\n" EMPTY_KERNEL},
    {.name = "unused.cuh", .data = "int unused;\n"},
    {.name = "dangling.cuh", .data = "#include \"base\"\n"},
    {.name = "wrong.cuh", .data = "#pragma once\n\n#include \"base.cuh\"\n\nint wrong = undeclared;\n"},
    {.name = NULL}};

static void a_spec_becomes_one_source_with_each_file_once(void **state) {
    (void)state;
    const kernel_spec spec = {.name = "sample",
                              .template_count = 2,
                              .templates = {"kernel.cuh", "base.cuh"},
                              .constant_count = 2,
                              .constants = {{"TILE", 128}, {"SPAN", INT64_C(1) << 31}}};
    text source = {0};
    assert_ok(source_from_files(&spec, files, &source));
    assert_string_equal(source.data, "#define KERNEL_NAME sample\n"
                                     "constexpr int TILE = 128;\n"
                                     "constexpr long long SPAN = 2147483648LL;\n"
                                     "\n#line 3 \"cycle.cuh\"\nconstexpr int cycle = 2;\n"
                                     "\n#line 3 \"base.cuh\"\nconstexpr int base = 1;"
                                     "\n#line 5 \"ptx/middle.cuh\"\nint middle();\n"
                                     "\n#line 3 \"kernel.cuh\"\n" EMPTY_KERNEL);
    jit_cubin cubin;
    assert_ok(get_with_new_compiler(source.data, "sample", &cubin));
    assert_lacks(text_string(&cubin.log), "warning");
    jit_cubin_free(&cubin);
    text_free(&source);
}

static void errors_name_the_template_and_its_line(void **state) {
    (void)state;
    kernel_spec spec = {.name = "sample", .template_count = 1, .templates = {"wrong.cuh"}};
    text source = {0};
    assert_ok(source_from_files(&spec, files, &source));
    assert_fails(get_with_new_compiler(source.data, "sample", NULL), DG_COMPILE_FAILED, "wrong.cuh(5)");
    spec.templates[0] = "dangling.cuh";
    assert_fails(source_from_files(&spec, files, &source), DG_INVALID, "dangling.cuh: there is no template \"base\"");
    text_free(&source);

    const source_constant constant = {.name = "A", .integer = 1};
    assert_ok(source_from_template("mine", "\xEF\xBB\xBF// one\r\nint two = undeclared;", &constant, 1, &source));
    assert_fails(get_with_new_compiler(source.data, "mine", NULL), DG_COMPILE_FAILED, "mine.cu(2)");
    assert_lacks(error_text(), "mine.cu(1)");
    text_free(&source);
}

static void constants_keep_their_exact_values_and_types(void **state) {
    (void)state;
    static const int64_t integers[] = {0, -1, INT32_MAX, INT32_MIN, INT32_MAX + INT64_C(1), INT64_MAX, INT64_MIN};
    static const double reals[] = {0.0,     -0.0,     1.0,          0.1,      -1.0 / 3,  1e16, 12345678901234568.0,
                                   DBL_MAX, -DBL_MIN, DBL_TRUE_MIN, INFINITY, -INFINITY, NAN};
    source_constant constants[32] = {{.name = "YES", .kind = SOURCE_BOOLEAN, .integer = 256},
                                     {.name = "NO", .kind = SOURCE_BOOLEAN}};
    int count = 2;
    text checks = {0}, source = {0};
    text_printf(&checks, "static_assert(YES && !NO && sizeof YES == 1);\n" EMPTY_KERNEL);
    for (int i = 0; i < COUNT_OF(integers); i++) {
        constants[count++] = (source_constant){.name = scratch_format("I%d", i), .integer = integers[i]};
        text_printf(&checks, "static_assert((unsigned long long)I%d == %" PRIu64 "ULL && sizeof I%d == %d);\n", i,
                    (uint64_t)integers[i], i, integers[i] == (int32_t)integers[i] ? 4 : 8);
    }
    for (int i = 0; i < COUNT_OF(reals); i++) {
        constants[count++] = (source_constant){.name = scratch_format("R%d", i), .kind = SOURCE_REAL, .real = reals[i]};
        if (isnan(reals[i]))
            text_printf(&checks, "static_assert(R%d != R%d);\n", i, i);
        else if (isinf(reals[i]))
            text_printf(&checks, "static_assert(%sR%d > %a);\n", reals[i] < 0 ? "-" : "", i, DBL_MAX);
        else
            text_printf(&checks, "static_assert(R%d == %a);\n", i, reals[i]);
    }
    assert_ok(source_from_template("mine", checks.data, constants, count, &source));
    assert_contains(source.data, "R1 = -0.0");
    assert_ok(get_with_new_compiler(source.data, "mine", NULL));
    text_free(&checks);
    text_free(&source);
}

static void the_order_of_constants_does_not_matter(void **state) {
    (void)state;
    const source_constant constants[] = {{.name = "B", .integer = 2}, {.name = "A"}, {.name = "B", .integer = 2}};
    text first = {0}, second = {0};
    assert_ok(source_from_template("mine", EMPTY_KERNEL, constants, 2, &first));
    assert_ok(source_from_template("mine", EMPTY_KERNEL, constants + 1, 2, &second));
    assert_string_equal(first.data, second.data);
    assert_fails(source_from_template("mine", EMPTY_KERNEL, constants, 3, &first), DG_INVALID, "B: is given twice");
    text_free(&first);
    text_free(&second);
}

static void bad_names_and_sizes_are_refused_and_write_nothing(void **state) {
    (void)state;
    const char *too_long = scratch_format("n%0*d", SOURCE_MAX_NAME_LENGTH, 0);
    const char *const names[] = {NULL, "", "1a", "a b", "a=1;int b", "a\n", "../a", "caf\xC3\xA9", too_long};
    text source = {0};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const source_constant constant = {.name = names[i]};
        assert_fails(source_from_template(names[i], "", NULL, 0, &source), DG_INVALID, "kernel name");
        assert_fails(source_from_template("mine", "", &constant, 1, &source), DG_INVALID, "constant name");
        assert_fails(get_with_new_compiler("", names[i], NULL), DG_INVALID, "kernel name");
    }
    const source_constant taken = {.name = "KERNEL_NAME"}, odd = {.name = "A", .kind = (source_constant_kind)3};
    assert_fails(source_from_template("mine", "", &taken, 1, &source), DG_INVALID, "the kernel's");
    assert_fails(source_from_template("mine", "", &odd, 1, &source), DG_INVALID, "kind 3");
    assert_fails(source_from_template("mine", "", &odd, -1, &source), DG_INVALID, "-1 constants");
    assert_fails(source_from_template("mine", "", &odd, SOURCE_MAX_CONSTANTS + 1, &source), DG_INVALID, "0 to 1024");
    assert_fails(source_from_template("mine", "", NULL, 1, &source), DG_INVALID, "constants: is null");
    assert_fails(source_from_template("mine", NULL, NULL, 0, &source), DG_INVALID, "template: is null");
    const char *huge = scratch_format("%*s", SOURCE_MAX_TEMPLATE_BYTES + 1, "");
    assert_fails(source_from_template("mine", huge, NULL, 0, &source), DG_INVALID, "is longer than");
    assert_int_equal(source.length, 0);
    assert_int_equal(count_files(scratch_folder(), ""), 0);
}

static void the_longest_name_is_cached(void **state) {
    (void)state;
    const char *name = scratch_format("n%0*d", SOURCE_MAX_NAME_LENGTH - 1, 0);
    text source = {0};
    assert_ok(source_from_template(name, EMPTY_KERNEL, NULL, 0, &source));
    assert_ok(get_with_new_compiler(source.data, name, NULL));
    assert_int_equal(count_files(scratch_path("cache"), ".dgk"), 1);
    text_free(&source);
}

/* The key would not cover such a file, so a change to it would go unnoticed. */
static void a_template_cannot_include_files(void **state) {
    (void)state;
    write_file(scratch_path("near.h"), "\n", 1);
    text source = {0};
    assert_fails(
        source_from_template("mine", scratch_format("\n#include \"%s\"", scratch_path("near.h")), NULL, 0, &source),
        DG_INVALID, "line 2");
    assert_int_equal(chdir(scratch_folder()), 0);
    assert_ok(source_from_template("mine", "#include \"near.h\"\n" EMPTY_KERNEL, NULL, 0, &source));
    assert_fails(get_with_new_compiler(source.data, "mine", NULL), DG_COMPILE_FAILED, "near.h");
    assert_int_equal(chdir(TEST_SOURCE_DIR), 0);
    text_free(&source);
}

static const char mma_kernel[] =
    "extern \"C\" __global__ void mma(float *out, unsigned long long descriptor, unsigned word, bool accumulate) {\n"
    "    float d[WIDTH / 2] = {};\n"
    "    const unsigned registers[4] = {word, word + 1, word + 2, word + 3};\n"
    "    for (float &value : d) asm volatile(\"\" : \"+f\"(value));\n"
    "    asm volatile(\"wgmma.fence.sync.aligned;\");\n"
    "    Wgmma<WIDTH>::issue(d, A, descriptor + 8, accumulate);\n"
    "    asm volatile(\"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\");\n"
    "    for (float &value : d) asm volatile(\"\" : \"+f\"(value));\n"
    "    for (int i = 0; i < WIDTH / 2; i++) out[i * 128 + threadIdx.x] = d[i];\n"
    "}\n";

static void every_form_of_wgmma_compiles(void **state) {
    (void)state;
    static const struct {
        kernel_mma mma;
        const char *shape, *ending;
    } forms[] = {
        {{.width = 8, .dtype = DG_E4M3}, "m64n8k32.f32.e4m3.e4m3", "%4, %5, add, 1, 1; }"},
        {{.width = 256, .dtype = DG_E4M3}, "m64n256k32.f32.e4m3.e4m3", "%128, %129, add, 1, 1; }"},
        {{.width = 24, .dtype = DG_E4M3, .a_in_registers = true}, "m64n24k32", "%15}, %16, add, 1, 1; }"},
        {{.width = 8, .dtype = DG_E4M3, .a_is_e5m2 = true}, "m64n8k32.f32.e5m2.e4m3", "%4, %5, add, 1, 1; }"},
        {{.width = 136, .dtype = DG_BF16}, "m64n136k16.f32.bf16.bf16", "add, 1, 1, 0, 0; }"},
        {{.width = 64, .dtype = DG_BF16, .a_transposed = true}, "m64n64k16", "add, 1, 1, 1, 0; }"},
        {{.width = 64, .dtype = DG_BF16, .b_transposed = true}, "m64n64k16", "add, 1, 1, 0, 1; }"},
        {{.width = 16, .dtype = DG_BF16, .a_in_registers = true, .b_transposed = true}, "m64n16k16", "add, 1, 1, 1; }"},
    };
    for (int i = 0; i < COUNT_OF(forms); i++) {
        const kernel_mma mmas[] = {{.width = 40, .dtype = DG_BF16}, forms[i].mma};
        text source = {0};
        assert_ok(wgmma_write_wrappers(mmas, COUNT_OF(mmas), &source));
        assert_contains(source.data, forms[i].shape);
        assert_contains(source.data, forms[i].ending);
        text_printf(&source, "#define WIDTH %d\n#define A %s\n%s", forms[i].mma.width,
                    forms[i].mma.a_in_registers ? "registers" : "descriptor", mma_kernel);
        jit_cubin cubin;
        assert_ok(get_with_new_compiler(source.data, "mma", &cubin));
        assert_int_equal(cubin.local_bytes, 0);
        jit_cubin_free(&cubin);
        text_free(&source);
    }
}

static void forms_that_the_hardware_lacks_are_refused(void **state) {
    (void)state;
    static const kernel_mma refused[] = {
        {.width = 0, .dtype = DG_E4M3},
        {.width = 12, .dtype = DG_E4M3},
        {.width = 264, .dtype = DG_BF16},
        {.width = 8, .dtype = DG_FP32},
        {.width = 8, .dtype = DG_BF16, .a_is_e5m2 = true},
        {.width = 8, .dtype = DG_E4M3, .b_transposed = true},
        {.width = 8, .dtype = DG_BF16, .a_in_registers = true, .a_transposed = true},
    };
    const kernel_mma twice[] = {{.width = 8, .dtype = DG_E4M3}, {.width = 8, .dtype = DG_BF16}};
    text source = {0};
    for (int i = 0; i < COUNT_OF(refused); i++)
        assert_fails(wgmma_write_wrappers(&refused[i], 1, &source), DG_INVALID, "wgmma");
    assert_fails(wgmma_write_wrappers(twice, 2, &source), DG_INVALID, "twice");
    assert_ok(wgmma_write_wrappers(NULL, 0, &source));
    assert_int_equal(source.length, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_spec_becomes_one_source_with_each_file_once),
        scratch_test(errors_name_the_template_and_its_line),
        scratch_test(constants_keep_their_exact_values_and_types),
        scratch_test(the_order_of_constants_does_not_matter),
        scratch_test(bad_names_and_sizes_are_refused_and_write_nothing),
        scratch_test(the_longest_name_is_cached),
        scratch_test(a_template_cannot_include_files),
        scratch_test(every_form_of_wgmma_compiles),
        scratch_test(forms_that_the_hardware_lacks_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
