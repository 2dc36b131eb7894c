#include "base/parallel.h"

#include "base/arith.h"
#include "base/error.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Address space only: pages that are never touched cost nothing. */
enum { LARGE_STACK_BYTES = 64 << 20 };

int parallel_cpu_count(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
    return (int)max64(1, sysconf(_SC_NPROCESSORS_ONLN));
}

/* The thread blocks the signals that are sent to a process, which belong to the application's own threads. */
static int start_thread(pthread_t *thread, void *(*body)(void *), void *argument) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error)
        return error;
    pthread_attr_setstacksize(&attributes, LARGE_STACK_BYTES);
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (int i = 0; i < COUNT_OF(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    error = pthread_create(thread, &attributes, body, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

typedef struct {
    void (*body)(void *context, int index);
    void *context;
    int count;
    atomic_int next;
} shared_loop;

static void *run_loop(void *argument) {
    shared_loop *loop = argument;
    for (int index = loop->next++; index < loop->count; index = loop->next++)
        loop->body(loop->context, index);
    return NULL;
}

void parallel_for(int count, int threads, void (*body)(void *context, int index), void *context) {
    shared_loop loop = {.body = body, .context = context, .count = count};
    const int wanted = (int)min64(count, threads > 0 ? threads : parallel_cpu_count()) - 1;
    pthread_t *workers = wanted > 0 ? calloc((size_t)wanted, sizeof *workers) : NULL;
    int started = 0;
    while (workers && started < wanted && start_thread(&workers[started], run_loop, &loop) == 0)
        started++;
    run_loop(&loop);
    for (int i = 0; i < started; i++)
        pthread_join(workers[i], NULL);
    free(workers);
}

typedef struct {
    dg_status (*body)(void *context);
    void *context;
    dg_status status;
    char *error;
} stack_job;

static void *run_job(void *argument) {
    stack_job *job = argument;
    job->status = job->body(job->context);
    if (job->status != DG_OK)
        job->error = strdup(error_text());
    return NULL;
}

dg_status run_on_large_stack(dg_status (*body)(void *context), void *context) {
    stack_job job = {.body = body, .context = context};
    pthread_t thread;
    const int error = start_thread(&thread, run_job, &job);
    if (error)
        return FAIL(DG_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
    pthread_join(thread, NULL);
    if (job.status != DG_OK)
        error_set("%s", job.error ? job.error : "out of memory");
    free(job.error);
    return job.status;
}
