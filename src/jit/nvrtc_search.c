#include "jit/nvrtc_search.h"

#include "base/arith.h"
#include "base/text.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const char *const library_names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"};

typedef struct {
    nvrtc_visitor *visit;
    void *context;
} search;

static bool search_loader(const search *state, int flags) {
    for (int i = 0; i < COUNT_OF(library_names); i++)
        if (state->visit(state->context, library_names[i], flags))
            return true;
    return false;
}

/* `root` is a plain path, or null, and `folders` a glob pattern under it. */
static bool search_folders(const search *state, const char *root, const char *folders) {
    if (!root)
        return false;
    text pattern = {0};
    for (const char *at = root; *at; at++)
        text_printf(&pattern, "%s%c", strchr("\\*?[]{},", *at) ? "\\" : "", *at);
    text_printf(&pattern, "/%s/libnvrtc.so.[0-9][0-9]", folders);
    glob_t matches = {0};
    bool ended = false;
    /* With no match the pattern itself is visited, so that an error can show where we looked. */
    if (!pattern.failed && glob(pattern.data, GLOB_BRACE | GLOB_NOCHECK, NULL, &matches) == 0)
        for (size_t i = matches.gl_pathc; i > 0 && !ended; i--)
            ended = state->visit(state->context, matches.gl_pathv[i - 1], 0);
    globfree(&matches);
    text_free(&pattern);
    return ended;
}

static bool search_toolkit(const search *state, const char *root) {
    return search_folders(state, root, "{lib,lib64}");
}

static bool search_python_prefix(const search *state, const char *prefix) {
    return search_folders(state, prefix, "lib/python3*/*-packages/nvidia/*/lib");
}

/* The folder above the one that holds the file, or null. The caller frees it. A guess must not lead to a folder such
 * as /tmp, where anyone could plant a library. */
static char *guess_root(const char *file) {
    char *path = realpath(file, NULL);
    for (int level = 0; path && level < 2; level++) {
        char *slash = strrchr(path, '/');
        if (slash)
            *slash = '\0';
    }
    struct stat folder;
    if (path && stat(path, &folder) == 0 && !(folder.st_mode & S_IWOTH))
        return path;
    free(path);
    return NULL;
}

static bool search_pip(const search *state, const jit_settings *settings) {
    /* Inside a wheel this library lies in site-packages/dgjit. The program may be PREFIX/bin/python. */
    Dl_info self;
    char *packages = dladdr(library_names, &self) ? guess_root(self.dli_fname) : NULL;
    char *program_prefix = guess_root("/proc/self/exe");
    bool ended = search_folders(state, packages, "nvidia/*/lib");
    for (int i = 0; i < SETTINGS_PYTHON_PREFIXES && !ended; i++)
        ended = search_python_prefix(state, settings->python_prefixes[i]);
    ended = ended || search_python_prefix(state, program_prefix) || search_python_prefix(state, "/usr/local");
    free(packages);
    free(program_prefix);
    return ended;
}

bool nvrtc_search(const jit_settings *settings, nvrtc_visitor *visit, void *context) {
    if (settings->nvrtc_library)
        return visit(context, settings->nvrtc_library, 0);
    const search state = {visit, context};
    const bool other_home = settings->cuda_home && strcmp(settings->cuda_home, DEFAULT_CUDA_HOME) != 0;
    return search_loader(&state, RTLD_NOLOAD) || search_loader(&state, 0) ||
           (other_home && search_toolkit(&state, settings->cuda_home)) || search_toolkit(&state, DEFAULT_CUDA_HOME) ||
           search_pip(&state, settings);
}
