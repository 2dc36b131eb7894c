#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/call_sources.h"
#include "cli/interrupt.h"
#include "cli/units.h"
#include "jit/compiler.h"
#include "runtime/driver.h"
#include "tuning/table_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OPTION_JOBS = CALL_SOURCE_OPTION_COUNT, OPTION_DRY_RUN, OPTION_JSON, OPTION_DEVICE };
enum { MAX_JOBS = 1024, BAR_WIDTH = 30 };

typedef struct {
    manifest calls;
    text skipped; /* The model's layers that have no calls, as lines of "LAYER: REASON". */
    device_info device;
    kernel_set kernels;
    int *kernels_after; /* For each call, the size of `kernels` once its own were added. */
    jit_settings settings;
    bool shows_bar;
    int unsaved; /* Kernels that compiled but are not in the cache. */
    text last_cause;
} warmup;

static atomic_bool stop_requested;

static int finished(const jit_counts *counts) {
    return counts->compiled + counts->cached + counts->failed;
}

static void erase_bar(const warmup *job) {
    if (job->shows_bar)
        fputs("\r\033[K", stderr);
}

static void draw_bar(const warmup *job, const jit_counts *counts) {
    if (!job->shows_bar || counts->kernels == 0)
        return;
    char bar[BAR_WIDTH + 1] = {0};
    memset(bar, '#', (size_t)BAR_WIDTH * (size_t)finished(counts) / (size_t)counts->kernels);
    fprintf(stderr, "\r[%-*s] %d/%d kernels", BAR_WIDTH, bar, finished(counts), counts->kernels);
}

static void report_failure(warmup *job, const kernel_spec *kernel) {
    /* With no NVRTC, for one, the errors differ only in the kernel's name. */
    const char *named = strstr(error_text(), kernel->name),
               *cause = named ? named + strlen(kernel->name) : error_text();
    if (strcmp(text_string(&job->last_cause), cause) == 0)
        return;
    text_free(&job->last_cause);
    text_printf(&job->last_cause, "%s", cause);

    /* The first call after which the set had this kernel. */
    int call = 0;
    for (int last = job->calls.count - 1; call < last;) {
        const int middle = (call + last) / 2;
        if (job->kernels_after[middle] <= kernel - job->kernels.kernels)
            call = middle + 1;
        else
            last = middle;
    }
    text line = {0};
    call_format(&job->calls.calls[call], &line);
    erase_bar(job);
    log_line("%s: %s", text_string(&line), error_text());
    text_free(&line);
}

static void on_kernel_done(void *context, const kernel_spec *kernel, jit_cubin *cubin, const jit_counts *counts) {
    warmup *job = context;
    if (!cubin) {
        report_failure(job, kernel);
    } else if (cubin->compiled && cubin->path.length == 0) {
        job->unsaved++;
        stop_requested = true;
    }
    draw_bar(job, counts);
}

static bool add_skipped(cJSON *object, const text *skipped) {
    cJSON *list = cJSON_AddArrayToObject(object, "skipped");
    char *lines = strdup(text_string(skipped)), *rest = NULL;
    bool complete = list && lines;
    for (char *line = lines ? strtok_r(lines, "\n", &rest) : NULL; line && complete;
         line = strtok_r(NULL, "\n", &rest)) {
        const char *layer = strsep(&line, ":");
        cJSON *item = cJSON_CreateObject();
        complete = cJSON_AddItemToArray(list, item) && cJSON_AddStringToObject(item, "layer", layer) &&
                   cJSON_AddStringToObject(item, "reason", line ? line + strspn(line, " ") : "");
    }
    free(lines);
    return complete;
}

static dg_status print_counts(const warmup *job, const jit_counts *counts, double seconds, bool as_json) {
    text out = {0};
    if (as_json) {
        cJSON *object = cJSON_CreateObject();
        const bool complete = cJSON_AddNumberToObject(object, "kernels", counts->kernels) &&
                              cJSON_AddNumberToObject(object, "compiled", counts->compiled) &&
                              cJSON_AddNumberToObject(object, "cached", counts->cached) &&
                              cJSON_AddNumberToObject(object, "failed", counts->failed) &&
                              cJSON_AddNumberToObject(object, "seconds", (double)(int64_t)(seconds * 1000) / 1000) &&
                              add_skipped(object, &job->skipped);
        json_append(&out, object, false);
        out.failed |= !complete;
    } else {
        text_printf(&out, "%d kernel%s: %d compiled, %d cached, %d failed in %.1f s", counts->kernels,
                    plural(counts->kernels), counts->compiled, counts->cached, counts->failed, seconds);
    }
    text_printf(&out, "\n");
    return cli_print(&out);
}

static dg_status print_calls(const manifest *calls, bool as_json) {
    text out = {0};
    if (as_json)
        manifest_format(calls, &out);
    for (int i = 0; !as_json && i < calls->count; i++) {
        call_format(&calls->calls[i], &out);
        text_printf(&out, "\n");
    }
    return cli_print(&out);
}

static dg_status collect_kernels(warmup *job) {
    job->kernels_after = calloc((size_t)job->calls.count + 1, sizeof *job->kernels_after);
    if (!job->kernels_after)
        return FAIL(DG_OUT_OF_MEMORY, "out of memory");
    for (int i = 0; i < job->calls.count; i++) {
        const call_range *range = &job->calls.calls[i];
        TRY(kernel_set_add_call(&job->kernels, &range->call, range->min_rows, range->max_rows, &job->device));
        job->kernels_after[i] = job->kernels.count;
    }
    return DG_OK;
}

static dg_status compile_kernels(warmup *job, bool live_gpu, int threads, jit_counts *counts) {
    jit_target target = {.capability = job->device.capability};
    if (live_gpu) {
        const cuda_driver *driver = NULL;
        TRY(driver_open(&driver));
        target.driver_version = driver->version;
    }
    jit_compiler *compiler = NULL;
    TRY(jit_compiler_create(&job->settings, &compiler));
    const char *terminal = getenv("TERM");
    job->shows_bar = isatty(STDERR_FILENO) && !job->settings.debug && !(terminal && strcmp(terminal, "dumb") == 0);
    *counts = (jit_counts){.kernels = job->kernels.count};
    interrupt_defer(&stop_requested);
    draw_bar(job, counts);
    const jit_batch_options options = {threads, &stop_requested, on_kernel_done, job};
    const dg_status status = jit_get_cubins(compiler, &job->kernels, target, &options, counts);
    erase_bar(job);
    jit_compiler_destroy(compiler);
    counts->compiled -= job->unsaved;
    counts->failed += job->unsaved;
    return counts->failed > 0 ? DG_OK : status; /* Failed kernels were reported as they ended. */
}

/* A model with no calls must not pass for one that the cache covers. */
static dg_status expect_calls(const warmup *job) {
    if (job->calls.count == 0 && job->skipped.length > 0)
        return FAIL(DG_UNSUPPORTED, "every layer of the model was skipped, so there is nothing to warm");
    return DG_OK;
}

static dg_status warm_up(const cli_args *args, warmup *job) {
    const double start = clock_seconds();
    const bool as_json = args->values[OPTION_JSON] != NULL;
    int64_t threads = 0;
    TRY(cli_integer(args, OPTION_JOBS, 1, MAX_JOBS, &threads));
    const char *profile = args->values[OPTION_DEVICE];
    if (!profile && args->values[OPTION_DRY_RUN])
        profile = USUAL_PROFILE;
    TRY(call_sources_read(args, profile, &job->device, &job->calls, &job->skipped));
    if (args->values[OPTION_DRY_RUN]) {
        TRY(expect_calls(job));
        return print_calls(&job->calls, as_json);
    }
    TRY(collect_kernels(job));
    TRY(settings_read(NULL, &job->settings));
    if (job->settings.cache_dir_count == 0)
        return FAIL(DG_UNAVAILABLE, "there is no cache to fill: set DG_JIT_CACHE_DIR or HOME");
    /* The kernels of a tuned table are among those collected. It is read for its warning, while that is cheap to act
     * on. */
    tuned_table table;
    tuned_table_open(&job->settings, &job->device, &table);
    tuned_table_free(&table);

    jit_counts counts;
    TRY(compile_kernels(job, !args->values[OPTION_DEVICE], (int)threads, &counts));
    TRY(print_counts(job, &counts, clock_seconds() - start, as_json));
    if (job->unsaved > 0)
        return FAIL(DG_UNAVAILABLE, "cannot write to the cache %s: put a writable folder first in DG_JIT_CACHE_DIR",
                    job->settings.cache_dirs[0]);
    if (finished(&counts) < counts.kernels)
        return FAIL(DG_UNAVAILABLE, "interrupted with %d of %d kernels left; run it again to resume",
                    counts.kernels - finished(&counts), counts.kernels);
    if (counts.failed > 0)
        return FAIL(DG_COMPILE_FAILED, "%d of %d kernels failed", counts.failed, counts.kernels);
    return expect_calls(job);
}

static int run(const cli_args *args) {
    const int misused = call_sources_check_usage(args);
    if (misused)
        return misused;
    interrupt_watch();
    warmup job = {0};
    const int status = cli_exit_status(warm_up(args, &job));
    manifest_free(&job.calls);
    text_free(&job.skipped);
    kernel_set_free(&job.kernels);
    free(job.kernels_after);
    settings_free(&job.settings);
    text_free(&job.last_cause);
    interrupt_finish();
    return status;
}

const cli_command warmup_command = {
    .name = "warmup",
    .usage = "[MANIFEST... | CALL] [--model CONFIG] [options]",
    .summary = "Fill the cache with every kernel that a model or the manifests' calls need.",
    .details =
        "--model derives a rank's calls from a model's config, and names what it skips or does not understand:\n\n"
        "  dgjit warmup --model /models/DeepSeek-V3 --tp 8 --ep 8 --device h100\n\n"
        "A manifest is a JSON file, written by hand or by running an engine with DG_JIT_RECORD=FILE:\n\n"
        "  {\"version\": 1, \"calls\": [{\"op\": \"fp8_dense\", \"m\": \"1..8192\", \"n\": 4096, \"k\": 7168}]}\n\n"
        "With --device it needs no GPU and no driver. Cached kernels are skipped, so an interrupted run resumes.",
    .options =
        (const cli_option[]){
            CALL_SOURCE_OPTIONS,
            {"jobs", 'j', "N", "Compile N kernels at once (default: one for each CPU)"},
            {"dry-run", 0, NULL, "Check the calls and print them, one a line; with --json, as one manifest"},
            {"json", 0, NULL, "Print one object with kernels, compiled, cached, failed, seconds and skipped"},
            {"device", 0, "NAME", DEVICE_OPTION_HELP},
            {0}},
    .takes_calls = true,
    .run = run,
};
