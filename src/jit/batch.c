/* Many kernels at once. */
#include "jit/compiler.h"

#include "base/error.h"
#include "base/parallel.h"

#include <pthread.h>

typedef struct {
    jit_compiler *compiler;
    const kernel_set *set;
    jit_target target;
    jit_batch_options options;
    pthread_mutex_t lock; /* Guards what follows, and the progress callback. */
    jit_counts counts;
    int first_failed; /* The lowest index, so that the error does not depend on timing. */
    dg_status status;
    text error;
} batch;

static void note_failure(batch *work, int index, dg_status status) {
    work->counts.failed++;
    if (index > work->first_failed)
        return;
    work->first_failed = index;
    work->status = status;
    text_free(&work->error);
    text_printf(&work->error, "%s", error_text());
}

static void get_one(void *context, int index) {
    batch *work = context;
    if (work->options.stop && atomic_load(work->options.stop))
        return;
    const kernel_spec *kernel = &work->set->kernels[index];
    jit_cubin cubin;
    const dg_status status = jit_get_spec_cubin(work->compiler, kernel, work->target, &cubin);

    pthread_mutex_lock(&work->lock);
    if (status != DG_OK)
        note_failure(work, index, status);
    else if (cubin.compiled)
        work->counts.compiled++;
    else
        work->counts.cached++;
    if (work->options.progress)
        work->options.progress(work->options.context, kernel, status == DG_OK ? &cubin : NULL, &work->counts);
    pthread_mutex_unlock(&work->lock);
    jit_cubin_free(&cubin);
}

dg_status jit_get_cubins(jit_compiler *compiler, const kernel_set *set, jit_target target,
                         const jit_batch_options *options, jit_counts *counts) {
    batch work = {.compiler = compiler,
                  .set = set,
                  .target = target,
                  .options = options ? *options : (jit_batch_options){0},
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .counts = {.kernels = set->count},
                  .first_failed = set->count};
    parallel_for(set->count, work.options.threads, get_one, &work);
    pthread_mutex_destroy(&work.lock);
    if (counts)
        *counts = work.counts;
    if (work.status != DG_OK)
        error_set("%s", text_string(&work.error));
    text_free(&work.error);
    return work.status;
}
