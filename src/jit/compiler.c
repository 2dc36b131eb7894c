#include "jit/compiler.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/process_guard.h"
#include "jit/cache.h"
#include "jit/disassemble.h"
#include "jit/nvrtc.h"
#include "jit/source.h"
#include "jit/yields.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* It holds no lock and no thread, so a forked child can go on using it. */
struct jit_compiler {
    const jit_settings *settings;
    cubin_cache cache;
    atomic_bool warned_of_sass;
};

/* One kernel on its way from source to cubin. */
typedef struct {
    jit_compiler *compiler;
    const char *source, *name;
    jit_target target;
    bool is_from_spec, has_wgmma; /* The second is known only of a spec. */
    char architecture[32];
    const char *options[9];
    int option_count;
    cache_key key;
    text stem;
    text miss_notes;
    cache_entry entry;
    jit_cubin *result; /* Gets the entry's cubin last. */
} request;

dg_status jit_compiler_create(const jit_settings *settings, jit_compiler **compiler) {
    *compiler = calloc(1, sizeof **compiler);
    if (!*compiler)
        return FAIL(DG_OUT_OF_MEMORY, "out of memory creating a compiler");
    (*compiler)->settings = settings;
    cache_init(&(*compiler)->cache, settings);
    /* So that an exit that is already under way when the first miss comes keeps NVRTC from being loaded. */
    exit_guard_go_first();
    return DG_OK;
}

void jit_compiler_destroy(jit_compiler *compiler) {
    free(compiler);
}

static dg_status choose_options_and_key(request *job) {
    const int capability = job->target.capability;
    /* wgmma and setmaxnreg exist only in sm_90a. */
    snprintf(job->architecture, sizeof job->architecture, "-arch=sm_%d%s", capability, capability == 90 ? "a" : "");
    job->options[job->option_count++] = job->architecture;
    job->options[job->option_count++] = "-std=c++20";
    job->options[job->option_count++] = "-default-device";
    if (job->compiler->settings->with_lineinfo)
        job->options[job->option_count++] = "-lineinfo";
    if (job->compiler->settings->with_jitter)
        job->options[job->option_count++] = "-DWITH_JITTER";
    const bool keyed = cache_key_make(job->name, job->options, job->option_count, job->source, &job->key);
    cache_entry_stem(job->name, &job->key, &job->stem);

    /* These change no code. The first keeps out files that the key does not cover; 177 is an unused constant. */
    job->options[job->option_count++] = "-no-source-include";
    job->options[job->option_count++] = "-diag-suppress=177";
    job->options[job->option_count++] = "--ptxas-options=-v";
    /* It saves declaring textures and the device runtime, which only a user's kernel may want. */
    if (job->is_from_spec)
        job->options[job->option_count++] = "--minimal";
    return keyed && !job->stem.failed ? DG_OK : FAIL(DG_OUT_OF_MEMORY, "out of memory hashing kernel %s", job->name);
}

/* The largest N in ptxas's "N bytes stack frame" and its like. */
static uint32_t local_bytes_in_log(const char *log) {
    static const char *const labels[] = {" bytes stack frame", " bytes spill stores", " bytes cumulative stack"};
    int64_t most = 0;
    for (int i = 0; i < COUNT_OF(labels); i++) {
        for (const char *at = strstr(log, labels[i]); at; at = strstr(at + 1, labels[i])) {
            const char *digits = at;
            while (digits > log && isdigit((unsigned char)digits[-1]))
                digits--;
            most = max64(most, strtoll(digits, NULL, 10));
        }
    }
    return (uint32_t)min64(most, UINT32_MAX);
}

static bool defines_entry(const char *ptx, const char *name) {
    static const char keyword[] = ".entry ";
    for (const char *at = strstr(ptx, keyword); at; at = strstr(at + 1, keyword)) {
        const char *found = at + strlen(keyword);
        if (strcspn(found, "( \n") == strlen(name) && starts_with(found, name))
            return true;
    }
    return false;
}

static void dump(request *job, const char *suffix, const void *data, size_t length) {
    cache_store_dump(&job->compiler->cache, job->stem.data, suffix, data, length);
}

static bool lacks_dump(request *job, const char *suffix) {
    text path = {0};
    const bool lacks =
        cache_writable_path(&job->compiler->cache, job->stem.data, suffix, &path) && access(path.data, F_OK) != 0;
    text_free(&path);
    return lacks;
}

static void dump_sass(request *job) {
    jit_compiler *compiler = job->compiler;
    text cubin_path = {0}, sass = {0};
    dump(job, ".cubin", job->entry.cubin, job->entry.cubin_bytes);
    if (cache_writable_path(&compiler->cache, job->stem.data, ".cubin", &cubin_path) &&
        access(cubin_path.data, F_OK) == 0) {
        if (disassemble(compiler->settings->cuda_home, cubin_path.data, &sass) == DG_OK)
            dump(job, ".sass", sass.data, sass.length);
        else if (!atomic_exchange(&compiler->warned_of_sass, true))
            log_at(DG_LOG_WARNING, "no SASS is dumped: %s", error_text());
    }
    text_free(&cubin_path);
    text_free(&sass);
}

static dg_status run_nvrtc(request *job, const nvrtc_library *library, nvrtc_output *output) {
    job->entry.compiler_version = nvrtc_version(library);
    char file_name[SOURCE_MAX_NAME_LENGTH];
    snprintf(file_name, sizeof file_name, "%s.cu", job->stem.data);
    const dg_status status = nvrtc_compile(library, job->source, file_name, job->options, job->option_count, output);
    if (status == DG_OK && !defines_entry(text_string(&output->ptx), job->name))
        return FAIL(DG_COMPILE_FAILED, "the source defines no `extern \"C\" __global__ void %s`", job->name);
    return status;
}

static dg_status compile_and_store(request *job, const nvrtc_library *library) {
    const jit_settings *settings = job->compiler->settings;
    nvrtc_output output = {0};
    const dg_status status = run_nvrtc(job, library, &output);
    if (status != DG_OK) {
        nvrtc_output_free(&output);
        return status;
    }
    if (settings->ptxas_verbose)
        log_line("compiler log of %s:\n%s", job->name, text_string(&output.log));
    if (settings->dump_ptx)
        dump(job, ".ptx", output.ptx.data, output.ptx.length);
    text_free(&output.ptx);

    if (job->has_wgmma)
        cubin_add_yields(output.cubin.data, job->name);
    job->entry.key = job->key;
    job->entry.capability = job->target.capability;
    job->entry.local_bytes = local_bytes_in_log(text_string(&output.log));
    job->entry.cubin = output.cubin.data;
    job->entry.cubin_bytes = output.cubin.length;
    job->result->log = output.log;
    job->result->compiled = true;
    cache_store(&job->compiler->cache, job->stem.data, &job->entry, &job->result->path);
    return DG_OK;
}

/* NVRTC is looked up for each compile: once it is loaded that takes microseconds, and leaves no state to guard. The
 * exit guard covers the store too, so that an exit keeps the kernel that it waited for and leaves no temporary file. */
static dg_status open_and_compile(void *context) {
    request *job = context;
    nvrtc_library *library = NULL;
    dg_status status = nvrtc_open(job->compiler->settings, job->target.driver_version, &library);
    if (status == DG_OK)
        status = exit_guard_enter();
    if (status == DG_OK) {
        status = compile_and_store(job, library);
        exit_guard_leave();
    }
    nvrtc_close(library);
    return status;
}

static bool find_in_cache(request *job) {
    const jit_settings *settings = job->compiler->settings;
    /* An entry holds no PTX, so only a compile can dump it. */
    if (settings->dump_ptx && !settings->no_compile && lacks_dump(job, ".ptx"))
        return false;
    text_free(&job->miss_notes);
    return cache_find(&job->compiler->cache, job->stem.data, job->target.driver_version, &job->entry,
                      &job->result->path, &job->miss_notes);
}

static dg_status refuse_to_compile(const request *job) {
    const jit_settings *settings = job->compiler->settings;
    text folders = {0};
    for (int i = 0; i < settings->cache_dir_count; i++)
        text_printf(&folders, "%s%s", i ? ":" : " in ", settings->cache_dirs[i]);
    error_set("kernel %s is not cached, and DG_JIT_NO_COMPILE forbids compiling it: no usable %s%s%s%s", job->name,
              job->stem.data, CACHE_ENTRY_SUFFIX, text_string(&folders), text_string(&job->miss_notes));
    text_free(&folders);
    return DG_UNAVAILABLE;
}

/* The fork guard covers the claim too: a child that shared its file would keep it alive after the parent's death. */
static dg_status claim_and_compile(request *job) {
    TRY(fork_guard_enter());
    const cache_claim claim = cache_claim_key(&job->compiler->cache, &job->key);
    const dg_status status = find_in_cache(job) ? DG_OK : run_on_large_stack(open_and_compile, job);
    cache_release(claim);
    fork_guard_leave();
    return status;
}

static dg_status find_or_compile(request *job) {
    if (find_in_cache(job))
        return DG_OK;
    if (job->compiler->settings->no_compile)
        return refuse_to_compile(job);
    const dg_status status = claim_and_compile(job);
    return status == DG_OK ? DG_OK : FAIL(status, "cannot compile kernel %s: %s", job->name, error_text());
}

static dg_status serve(request *job) {
    const jit_settings *settings = job->compiler->settings;
    jit_cubin *result = job->result;
    const double start = clock_seconds();
    TRY(choose_options_and_key(job));
    /* First, as the source matters most when it does not compile. */
    if ((settings->dump_ptx || settings->dump_sass) && lacks_dump(job, ".cu"))
        dump(job, ".cu", job->source, strlen(job->source));
    TRY(find_or_compile(job));
    result->seconds = clock_seconds() - start;
    if (settings->debug)
        log_line("%s: cache %s in %.3f ms: %s%s", job->name, result->compiled ? "miss, compiled" : "hit",
                 result->seconds * 1e3, result->path.length ? result->path.data : "not stored",
                 text_string(&job->miss_notes));
    if (settings->dump_sass && (result->compiled || lacks_dump(job, ".sass")))
        dump_sass(job);
    if (settings->ptxas_check && job->entry.local_bytes > 0)
        return FAIL(DG_COMPILE_FAILED, "kernel %s uses %u bytes of local memory, which DG_JIT_PTXAS_CHECK forbids\n%s",
                    job->name, job->entry.local_bytes, text_string(&result->log));
    return DG_OK;
}

static dg_status get_cubin(request job, jit_cubin *cubin) {
    *cubin = (jit_cubin){0};
    TRY(source_check_name("kernel name", job.name));
    job.result = cubin;
    const dg_status status = serve(&job);
    cubin->data = job.entry.cubin;
    cubin->bytes = job.entry.cubin_bytes;
    cubin->local_bytes = job.entry.local_bytes;
    if (status != DG_OK)
        jit_cubin_free(cubin);
    text_free(&job.stem);
    text_free(&job.miss_notes);
    return status;
}

dg_status jit_get_cubin(jit_compiler *compiler, const char *source, const char *name, jit_target target,
                        jit_cubin *cubin) {
    return get_cubin((request){.compiler = compiler, .source = source, .name = name, .target = target}, cubin);
}

dg_status jit_get_spec_cubin(jit_compiler *compiler, const kernel_spec *spec, jit_target target, jit_cubin *cubin) {
    *cubin = (jit_cubin){0};
    text source = {0};
    dg_status status = source_from_spec(spec, &source);
    const request job = {.compiler = compiler,
                         .source = source.data,
                         .name = spec->name,
                         .target = target,
                         .is_from_spec = true,
                         .has_wgmma = spec->mma_count > 0};
    if (status == DG_OK)
        status = get_cubin(job, cubin);
    text_free(&source);
    return status;
}

void jit_cubin_free(jit_cubin *cubin) {
    free(cubin->data);
    text_free(&cubin->path);
    text_free(&cubin->log);
    *cubin = (jit_cubin){0};
}
