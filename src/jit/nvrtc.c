#include "jit/nvrtc.h"

#include "base/error.h"
#include "base/log.h"
#include "jit/nvrtc_search.h"
#include "jit/signal_actions.h"

#include <dlfcn.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OLDEST_VERSION = 12000,   /* The first with sm_90a. */
    NO_CACHE_VERSION = 12090, /* The first with a cache of its own, for which it calls cuInit. */
    MAX_OPTIONS = 16
};

#define NVRTC_FUNCTIONS(X)                                                                                             \
    X(nvrtcVersion)                                                                                                    \
    X(nvrtcGetErrorString)                                                                                             \
    X(nvrtcCreateProgram)                                                                                              \
    X(nvrtcDestroyProgram)                                                                                             \
    X(nvrtcCompileProgram)                                                                                             \
    X(nvrtcGetProgramLogSize)                                                                                          \
    X(nvrtcGetProgramLog)                                                                                              \
    X(nvrtcGetPTXSize)                                                                                                 \
    X(nvrtcGetPTX)                                                                                                     \
    X(nvrtcGetCUBINSize)                                                                                               \
    X(nvrtcGetCUBIN)

struct nvrtc_library {
#define DECLARE(name) __typeof__(name) *(name);
    NVRTC_FUNCTIONS(DECLARE)
#undef DECLARE
    int version;
    bool print_commands;
    text path;
};

typedef struct {
    nvrtc_library *library;
    int driver_version;
    text rejected, absent; /* Lines for the error. */
} opening;

/* Returns the name of a function that is missing, or null. */
static const char *find_functions(void *handle, nvrtc_library *library) {
#define FIND(name)                                                                                                     \
    library->name = (__typeof__(name) *)dlsym(handle, #name);                                                          \
    if (!library->name)                                                                                                \
        return #name;
    NVRTC_FUNCTIONS(FIND)
#undef FIND
    return NULL;
}

static bool is_usable(opening *state, void *handle, const char *path) {
    nvrtc_library *library = state->library;
    const char *missing = find_functions(handle, library);
    if (missing) {
        text_printf(&state->rejected, "\n  %s: has no %s", path, missing);
        return false;
    }
    int major = 0, minor = 0;
    library->nvrtcVersion(&major, &minor);
    library->version = major * 1000 + minor * 10;
    if (library->version < OLDEST_VERSION)
        text_printf(&state->rejected, "\n  %s: NVRTC %d.%d is too old", path, major, minor);
    else if (!driver_can_load(state->driver_version, library->version))
        text_printf(&state->rejected, "\n  %s: NVRTC %d.%d is too new for the driver, which supports CUDA %d.%d", path,
                    major, minor, cuda_major(state->driver_version), cuda_minor(state->driver_version));
    else
        return true;
    return false;
}

static bool try_library(void *context, const char *path, int flags) {
    opening *state = context;
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
    if (!handle) {
        const char *reason = dlerror();
        if (flags & RTLD_NOLOAD)
            return false;
        if (strchr(path, '/') && access(path, F_OK) != 0)
            text_printf(&state->absent, "\n  %s: not found", path);
        else
            text_printf(&state->rejected, "\n  %s", reason ? reason : path);
        return false;
    }
    if (!is_usable(state, handle, path)) {
        dlclose(handle);
        return false;
    }
    Dl_info loaded;
    char *real = dladdr((void *)state->library->nvrtcVersion, &loaded) ? realpath(loaded.dli_fname, NULL) : NULL;
    text_printf(&state->library->path, "%s", real ? real : path);
    free(real);
    return true;
}

/* NVRTC asks the loader for its builtins by name, which finds a copy beside it only if that is already loaded. */
static void open_builtins(const nvrtc_library *library) {
    const char *path = nvrtc_path(library), *slash = strrchr(path, '/');
    text builtins = {0};
    text_printf(&builtins, "%.*slibnvrtc-builtins%s.so.%d.%d", slash ? (int)(slash + 1 - path) : 0, path,
                strstr(path, "libnvrtc.alt.") ? ".alt" : "", cuda_major(library->version),
                cuda_minor(library->version));
    if (!builtins.failed)
        dlopen(builtins.data, RTLD_NOW | RTLD_LOCAL);
    text_free(&builtins);
}

dg_status nvrtc_open(const jit_settings *settings, int driver_version, nvrtc_library **library) {
    opening state = {.library = calloc(1, sizeof(nvrtc_library)), .driver_version = driver_version};
    *library = NULL;
    if (!state.library)
        return FAIL(DG_OUT_OF_MEMORY, "out of memory opening NVRTC");
    dg_status status = DG_OK;
    if (nvrtc_search(settings, try_library, &state)) {
        open_builtins(state.library);
        state.library->print_commands = settings->print_compiler_command || settings->debug;
        *library = state.library;
    } else {
        status = FAIL(DG_UNAVAILABLE,
                      "no usable NVRTC: set DG_JIT_NVRTC_LIBRARY to the path of a libnvrtc of version %d or later "
                      "whose major version is not above the driver's. Tried:%s%s",
                      cuda_major(OLDEST_VERSION), text_string(&state.rejected), text_string(&state.absent));
        nvrtc_close(state.library);
    }
    text_free(&state.rejected);
    text_free(&state.absent);
    return status;
}

void nvrtc_close(nvrtc_library *library) {
    if (library)
        text_free(&library->path);
    free(library);
}

int nvrtc_version(const nvrtc_library *library) {
    return library->version;
}

const char *nvrtc_path(const nvrtc_library *library) {
    return text_string(&library->path);
}

static void print_command(const nvrtc_library *library, const char *file_name, const char *const *options, int count) {
    text joined = {0};
    for (int i = 0; i < count; i++)
        text_printf(&joined, " %s", options[i]);
    log_line("NVRTC %d.%d (%s):%s %s", cuda_major(library->version), cuda_minor(library->version), nvrtc_path(library),
             text_string(&joined), file_name);
    text_free(&joined);
}

static nvrtcResult fetch(nvrtcProgram program, nvrtcResult (*get_size)(nvrtcProgram, size_t *),
                         nvrtcResult (*get)(nvrtcProgram, char *), bool is_string, text *to) {
    size_t size = 0;
    nvrtcResult result = get_size(program, &size);
    if (result != NVRTC_SUCCESS || size == 0)
        return result;
    char *data = calloc(size + 1, 1);
    if (!data)
        return NVRTC_ERROR_OUT_OF_MEMORY;
    result = get(program, data);
    *to = (text){.data = data, .length = is_string ? strlen(data) : size, .capacity = size + 1};
    return result;
}

dg_status nvrtc_compile(const nvrtc_library *library, const char *source, const char *file_name,
                        const char *const *options, int option_count, nvrtc_output *output) {
    const char *all_options[MAX_OPTIONS + 1];
    if (option_count > MAX_OPTIONS)
        return FAIL(DG_INVALID, "%d compiler options: the most is %d", option_count, MAX_OPTIONS);
    memcpy(all_options, options, (size_t)option_count * sizeof *options);
    if (library->version >= NO_CACHE_VERSION)
        all_options[option_count++] = "--no-cache";
    if (library->print_commands)
        print_command(library, file_name, all_options, option_count);

    nvrtcProgram program = NULL;
    nvrtcResult result = library->nvrtcCreateProgram(&program, source, file_name, 0, NULL, NULL);
    if (result == NVRTC_SUCCESS) {
        signal_actions actions;
        signal_actions_save(&actions);
        result = library->nvrtcCompileProgram(program, option_count, all_options);
        signal_actions_repair(&actions);
        const nvrtcResult logged =
            fetch(program, library->nvrtcGetProgramLogSize, library->nvrtcGetProgramLog, true, &output->log);
        if (result == NVRTC_SUCCESS)
            result = logged;
        if (result == NVRTC_SUCCESS)
            result = fetch(program, library->nvrtcGetPTXSize, library->nvrtcGetPTX, true, &output->ptx);
        if (result == NVRTC_SUCCESS)
            result = fetch(program, library->nvrtcGetCUBINSize, library->nvrtcGetCUBIN, false, &output->cubin);
        library->nvrtcDestroyProgram(&program);
    }
    if (result == NVRTC_SUCCESS && output->cubin.length > 0)
        return DG_OK;
    const dg_status status = result == NVRTC_ERROR_OUT_OF_MEMORY               ? DG_OUT_OF_MEMORY
                             : result == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE ? DG_UNAVAILABLE
                                                                               : DG_COMPILE_FAILED;
    return FAIL(status, "NVRTC %d.%d: %s\n%s", cuda_major(library->version), cuda_minor(library->version),
                result == NVRTC_SUCCESS ? "gave no cubin" : library->nvrtcGetErrorString(result),
                text_string(&output->log));
}

void nvrtc_output_free(nvrtc_output *output) {
    text_free(&output->cubin);
    text_free(&output->ptx);
    text_free(&output->log);
}
