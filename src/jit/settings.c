#include "jit/settings.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/text.h"
#include "jit/path_setting.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* Long enough for a slow compile on a busy machine, short enough that a stopped peer is only a delay. */
#define PEER_WAIT_SECONDS 10.0

/* Null if unset or empty. A set-user-ID program sees none, since these variables choose code to run. */
static const char *variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

/* Only ever sets `flag`, so that several variables may share one. */
static dg_status read_flag(const char *name, bool *flag) {
    static const char *const words[][2] = {{"0", "1"}, {"false", "true"}, {"no", "yes"}, {"n", "y"}, {"off", "on"}};
    const char *value = variable(name);
    if (!value)
        return DG_OK;
    for (int i = 0; i < COUNT_OF(words); i++) {
        const bool on = strcasecmp(value, words[i][1]) == 0;
        *flag |= on;
        if (on || strcasecmp(value, words[i][0]) == 0)
            return DG_OK;
    }
    return FAIL(DG_INVALID, "%s = \"%.80s\": must be 0 or 1 (or false, true, no, yes, n, y, off, on)", name, value);
}

/* vLLM takes any integer but 0 for on. The variable is its own, so it is left to judge other values. */
static bool vllm_is_batch_invariant(void) {
    const char *value = variable("VLLM_BATCH_INVARIANT");
    char *rest = NULL;
    return value && strtol(value, &rest, 10) != 0 && rest[strspn(rest, " \t\r\n")] == '\0';
}

static dg_status read_flags(jit_settings *settings) {
    const struct {
        const char *name;
        bool *flag;
    } flags[] = {
        {"DG_JIT_DEBUG", &settings->debug},
        {"DG_PRINT_CONFIGS", &settings->print_configs},
        {"DG_JIT_NO_COMPILE", &settings->no_compile},
        {"DG_JIT_PRINT_COMPILER_COMMAND", &settings->print_compiler_command},
        {"DG_JIT_PRINT_LOAD_TIME", &settings->print_load_time},
        {"DG_JIT_PTXAS_VERBOSE", &settings->ptxas_verbose},
        {"DG_JIT_PTXAS_CHECK", &settings->ptxas_check},
        {"DG_JIT_WITH_LINEINFO", &settings->with_lineinfo},
        {"DG_JIT_WITH_JITTER", &settings->with_jitter},
        {"DG_BATCH_INVARIANT", &settings->batch_invariant},
        {"SGLANG_ENABLE_DETERMINISTIC_INFERENCE", &settings->batch_invariant},
        {"DG_JIT_DUMP_PTX", &settings->dump_ptx},
        {"DG_JIT_DUMP_SASS", &settings->dump_sass},
        {"DG_JIT_DUMP_ASM", &settings->dump_ptx},
        {"DG_JIT_DUMP_ASM", &settings->dump_sass},
        {"DG_COMM_KERNEL_DEBUG", &settings->comm_kernel_debug},
    };
    settings->batch_invariant = vllm_is_batch_invariant();
    for (int i = 0; i < COUNT_OF(flags); i++)
        TRY(read_flag(flags[i].name, flags[i].flag));
    return DG_OK;
}

/* Leaves `kept` null if `value` is. */
static dg_status keep_joined(const char *value, const char *suffix, char **kept) {
    text joined = {0};
    if (value)
        text_printf(&joined, "%s%s", value, suffix);
    *kept = joined.data;
    return joined.failed ? FAIL(DG_OUT_OF_MEMORY, "out of memory reading the environment") : DG_OK;
}

static dg_status split_cache_dirs(const char *name, const char *list, jit_settings *settings) {
    for (const char *at = list + strspn(list, ":"); *at; at += strspn(at, ":")) {
        if (settings->cache_dir_count == SETTINGS_MAX_CACHE_DIRS)
            return FAIL(DG_INVALID, "%s: names more than %d folders", name, SETTINGS_MAX_CACHE_DIRS);
        const size_t length = strcspn(at, ":");
        char **folder = &settings->cache_dirs[settings->cache_dir_count++];
        TRY(path_setting_read(name, at, length, folder));
        /* Later folders are never created, so a relative one that is absent is the rest of a name such as run-12:30. */
        const bool is_stray = !strchr("/~.", at[0]) || strncmp(at, "//", 2) == 0;
        if (settings->cache_dir_count > 1 && is_stray && access(*folder, F_OK) != 0)
            return FAIL(DG_INVALID,
                        "%s: a colon separates folders, so no folder's path may hold one, and \"%.*s\" after it is no "
                        "folder. Start a relative one with ./ if it may be absent",
                        name, (int)length, at);
        at += length;
    }
    return DG_OK;
}

static dg_status keep_path(const char *name, const char *path, char **kept) {
    return path ? path_setting_read(name, path, strlen(path), kept) : DG_OK;
}

/* A name without a slash is for the dynamic loader to find. */
static dg_status read_nvrtc_library(jit_settings *settings) {
    const char *name = "DG_JIT_NVRTC_LIBRARY", *library = variable(name);
    if (!library || strchr(library, '/'))
        return keep_path(name, library, &settings->nvrtc_library);
    TRY(path_setting_check(name, library, strlen(library)));
    return keep_joined(library, "", &settings->nvrtc_library);
}

/* Other tools read CUDA_HOME too, so no value of it is refused. */
static dg_status read_cuda_home(jit_settings *settings) {
    const char *folder = variable("CUDA_HOME"), *home = variable("HOME");
    const bool in_home = folder && home && strncmp(folder, "~/", 2) == 0;
    return keep_joined(in_home ? home : folder, in_home ? folder + 1 : "", &settings->cuda_home);
}

static dg_status choose_default_cache_dir(jit_settings *settings) {
    const char *cache_home = variable("XDG_CACHE_HOME"), *home = variable("HOME");
    /* The XDG rules say to ignore a relative path. */
    if (cache_home && cache_home[0] == '/')
        TRY(keep_joined(cache_home, "/dgjit", &settings->cache_dirs[0]));
    else if (home && home[0] == '/')
        TRY(keep_joined(home, "/.cache/dgjit", &settings->cache_dirs[0]));
    settings->cache_dir_count = settings->cache_dirs[0] != NULL;
    settings->default_cache_dir = true;
    return DG_OK;
}

static dg_status read_all(const char *cache_dirs, jit_settings *settings) {
    TRY(read_flags(settings));
    TRY(read_nvrtc_library(settings));
    TRY(read_cuda_home(settings));
    TRY(keep_joined(variable("VIRTUAL_ENV"), "", &settings->python_prefixes[0]));
    TRY(keep_joined(variable("CONDA_PREFIX"), "", &settings->python_prefixes[1]));
    TRY(keep_joined(variable("HOME"), "/.local", &settings->python_prefixes[2]));
    TRY(keep_path("DG_JIT_RECORD", variable("DG_JIT_RECORD"), &settings->record_path));
    const char *table = variable("DG_JIT_TUNED_TABLE"), *listed = variable("DG_JIT_CACHE_DIR");
    settings->no_tuned_table = table && strcasecmp(table, "none") == 0;
    if (!settings->no_tuned_table)
        TRY(keep_path("DG_JIT_TUNED_TABLE", table, &settings->tuned_table));
    if (cache_dirs && *cache_dirs)
        TRY(split_cache_dirs("cache_dirs", cache_dirs, settings));
    else if (listed)
        TRY(split_cache_dirs("DG_JIT_CACHE_DIR", listed, settings));
    return settings->cache_dir_count > 0 ? DG_OK : choose_default_cache_dir(settings);
}

dg_status settings_read(const char *cache_dirs, jit_settings *settings) {
    *settings = (jit_settings){.peer_wait_seconds = PEER_WAIT_SECONDS};
    const dg_status status = read_all(cache_dirs, settings);
    if (status != DG_OK)
        settings_free(settings);
    return status;
}

void settings_free(jit_settings *settings) {
    free(settings->record_path);
    free(settings->tuned_table);
    free(settings->nvrtc_library);
    free(settings->cuda_home);
    for (int i = 0; i < SETTINGS_PYTHON_PREFIXES; i++)
        free(settings->python_prefixes[i]);
    for (int i = 0; i < settings->cache_dir_count; i++)
        free(settings->cache_dirs[i]);
    *settings = (jit_settings){0};
}
