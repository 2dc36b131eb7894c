#include "base/arith.h"
#include "jit/settings.h"
#include "support/scratch.h"
#include "support/test.h"

#include <string.h>
#include <unistd.h>

static const struct {
    const char *name;
    size_t offset;
} flags[] = {
    {"DG_JIT_DEBUG", offsetof(jit_settings, debug)},
    {"DG_PRINT_CONFIGS", offsetof(jit_settings, print_configs)},
    {"DG_JIT_NO_COMPILE", offsetof(jit_settings, no_compile)},
    {"DG_JIT_PRINT_COMPILER_COMMAND", offsetof(jit_settings, print_compiler_command)},
    {"DG_JIT_PRINT_LOAD_TIME", offsetof(jit_settings, print_load_time)},
    {"DG_JIT_PTXAS_VERBOSE", offsetof(jit_settings, ptxas_verbose)},
    {"DG_JIT_PTXAS_CHECK", offsetof(jit_settings, ptxas_check)},
    {"DG_JIT_WITH_LINEINFO", offsetof(jit_settings, with_lineinfo)},
    {"DG_JIT_WITH_JITTER", offsetof(jit_settings, with_jitter)},
    {"DG_BATCH_INVARIANT", offsetof(jit_settings, batch_invariant)},
    {"DG_JIT_DUMP_PTX", offsetof(jit_settings, dump_ptx)},
    {"DG_JIT_DUMP_SASS", offsetof(jit_settings, dump_sass)},
    {"DG_COMM_KERNEL_DEBUG", offsetof(jit_settings, comm_kernel_debug)},
};

/* A bit for each flag that is set while the variable has this value. */
static unsigned flags_set_by(const char *name, const char *value) {
    jit_settings settings;
    setenv(name, value, 1);
    assert_ok(settings_read(NULL, &settings));
    unsetenv(name);
    unsigned bits = 0;
    for (int i = 0; i < COUNT_OF(flags); i++)
        bits |= (unsigned)((const bool *)&settings)[flags[i].offset] << i;
    settings_free(&settings);
    return bits;
}

static void each_variable_sets_its_own_flag(void **state) {
    (void)state;
    unsetenv("DG_COMM_KERNEL_DEBUG");
    unsetenv("DG_BATCH_INVARIANT");
    for (int i = 0; i < COUNT_OF(flags); i++) {
        assert_int_equal(flags_set_by(flags[i].name, "1"), 1U << i);
        assert_int_equal(flags_set_by(flags[i].name, "True"), 1U << i);
        assert_int_equal(flags_set_by(flags[i].name, "y"), 1U << i); /* As SGLang takes it. */
        assert_int_equal(flags_set_by(flags[i].name, "N"), 0);
        assert_int_equal(flags_set_by(flags[i].name, "0"), 0);
        assert_int_equal(flags_set_by(flags[i].name, "off"), 0);
        assert_int_equal(flags_set_by(flags[i].name, ""), 0);
        jit_settings settings;
        setenv(flags[i].name, "maybe", 1);
        assert_fails(settings_read(NULL, &settings), DG_INVALID, scratch_format("%s = \"maybe\"", flags[i].name));
        unsetenv(flags[i].name);
    }
    const unsigned ptx = flags_set_by("DG_JIT_DUMP_PTX", "1"), sass = flags_set_by("DG_JIT_DUMP_SASS", "1");
    assert_int_equal(flags_set_by("DG_JIT_DUMP_ASM", "1"), ptx | sass);
    setenv("DG_JIT_DUMP_PTX", "1", 1);
    assert_int_equal(flags_set_by("DG_JIT_DUMP_ASM", "0"), ptx);
}

static const char *cache_dirs_given(const char *replacement) {
    jit_settings settings;
    assert_ok(settings_read(replacement, &settings));
    const char *joined = "";
    for (int i = 0; i < settings.cache_dir_count; i++)
        joined = scratch_format("%s[%s]", joined, settings.cache_dirs[i]);
    settings_free(&settings);
    return joined;
}

static void cache_folders_come_from_the_first_source_that_has_any(void **state) {
    (void)state;
    setenv("DG_JIT_CACHE_DIR", ":/a b::/c:", 1);
    setenv("XDG_CACHE_HOME", "/xdg", 1);
    setenv("HOME", "/home/user", 1);
    assert_string_equal(cache_dirs_given("/x:/y"), "[/x][/y]");
    assert_string_equal(cache_dirs_given(""), "[/a b][/c]");
    setenv("DG_JIT_CACHE_DIR", ":", 1);
    assert_string_equal(cache_dirs_given(NULL), "[/xdg/dgjit]");
    setenv("XDG_CACHE_HOME", "relative", 1);
    assert_string_equal(cache_dirs_given(NULL), "[/home/user/.cache/dgjit]");
    unsetenv("HOME");
    assert_string_equal(cache_dirs_given(NULL), "");
}

static void relative_paths_are_fixed_when_read(void **state) {
    (void)state;
    assert_int_equal(chdir("/usr"), 0);
    assert_string_equal(cache_dirs_given("a:/b"), "[/usr/a][/b]");
    setenv("DG_JIT_RECORD", "calls.json", 1);
    jit_settings settings;
    assert_ok(settings_read(NULL, &settings));
    assert_string_equal(settings.record_path, "/usr/calls.json");
    settings_free(&settings);
}

static void a_leading_tilde_is_the_home_folder(void **state) {
    (void)state;
    setenv("HOME", "/home/user", 1);
    assert_string_equal(cache_dirs_given("~/dg:~:/a/~/it's $5"), "[/home/user/dg][/home/user][/a/~/it's $5]");
    const char *const names[] = {"DG_JIT_CACHE_DIR", "DG_JIT_RECORD", "DG_JIT_TUNED_TABLE", "DG_JIT_NVRTC_LIBRARY",
                                 "CUDA_HOME"};
    for (int i = 0; i < COUNT_OF(names); i++)
        setenv(names[i], "~/x", 1);
    jit_settings settings;
    assert_ok(settings_read(NULL, &settings));
    const char *const paths[] = {settings.cache_dirs[0], settings.record_path, settings.tuned_table,
                                 settings.nvrtc_library, settings.cuda_home};
    for (int i = 0; i < COUNT_OF(paths); i++) {
        assert_string_equal(paths[i], "/home/user/x");
        unsetenv(names[i]);
    }
    settings_free(&settings);
    unsetenv("HOME");
    assert_fails(settings_read("~/dg", &settings), DG_INVALID, "HOME is not set");
}

static void what_a_shell_would_have_removed_is_refused_by_name(void **state) {
    (void)state;
    const char *const names[] = {"DG_JIT_CACHE_DIR", "DG_JIT_RECORD", "DG_JIT_TUNED_TABLE", "DG_JIT_NVRTC_LIBRARY"};
    const char *const cases[][2] = {{"\"/a\"", "quotes"},       {"'/a'", "quotes"},   {"'a'", "quotes"},
                                    {" /a", "space"},           {"/a ", "space"},     {"/a\r", "carriage return"},
                                    {"/a\n", "character 0x0a"}, {"$HOME/a", "shell"}, {"~user/a", "~NAME"}};
    jit_settings settings;
    for (int i = 0; i < COUNT_OF(names); i++) {
        for (int j = 0; j < COUNT_OF(cases); j++) {
            setenv(names[i], cases[j][0], 1);
            assert_fails(settings_read(NULL, &settings), DG_INVALID, cases[j][1]);
            assert_contains(error_text(), names[i]);
        }
        unsetenv(names[i]);
    }
    assert_fails(settings_read("/a: /b", &settings), DG_INVALID, "space");
}

static void a_colon_inside_a_folders_path_is_refused(void **state) {
    (void)state;
    jit_settings settings;
    assert_int_equal(chdir("/usr"), 0);
    assert_fails(settings_read("/runs/12:30/cache", &settings), DG_INVALID, "a colon separates folders");
    assert_contains(error_text(), "\"30/cache\"");
    assert_fails(settings_read("s3://no-such-bucket/cache", &settings), DG_INVALID, "a colon separates folders");
    assert_string_equal(cache_dirs_given("/a:lib:./absent"), "[/a][/usr/lib][/usr/./absent]");
}

static void lists_past_the_limits_are_refused(void **state) {
    (void)state;
    const char *list = "";
    for (int i = 0; i < SETTINGS_MAX_CACHE_DIRS; i++)
        list = scratch_format("%s/%d:", list, i);
    assert_int_equal(count_occurrences(cache_dirs_given(list), "["), SETTINGS_MAX_CACHE_DIRS);
    jit_settings settings;
    assert_fails(settings_read(scratch_format("%s/more", list), &settings), DG_INVALID, "more than 16 folders");
    setenv("DG_JIT_CACHE_DIR", scratch_format("/a:/%05000d", 0), 1);
    assert_fails(settings_read(NULL, &settings), DG_INVALID, "DG_JIT_CACHE_DIR: a path of 5001 bytes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(each_variable_sets_its_own_flag),
        scratch_test(cache_folders_come_from_the_first_source_that_has_any),
        scratch_test(relative_paths_are_fixed_when_read),
        scratch_test(a_leading_tilde_is_the_home_folder),
        scratch_test(what_a_shell_would_have_removed_is_refused_by_name),
        scratch_test(a_colon_inside_a_folders_path_is_refused),
        scratch_test(lists_past_the_limits_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
