#include "harness/timing.h"

#include "base/arith.h"
#include "base/clock.h"
#include "harness/gpu_internal.h"
#include "harness/graph.h"

#include <math.h>
#include <stdlib.h>

enum { MIN_CALLS = 2, MAX_CALLS = 64, MAX_REPLAYS = 11 };

/* Tensor cores that work without a pause reach the power cap, and a case's time would depend on those before it. */
#define FULL_LOAD_BF16_FLOPS 700e12
#define REST_PER_BUSY_SECOND 4.0

typedef struct {
    double graph_microseconds;
    double spin_microseconds; /* Keeps the GPU busy while the host queues a replay, so that no host time is counted. */
    int warm_replays, replays;
} timing_method;

static const timing_method methods[] = {
    [TIMING_FULL] = {2000, 100, 2, MAX_REPLAYS},
    [TIMING_QUICK] = {400, 50, 1, 4},
};

static int compare_doubles(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static int calls_to_fill(timing_mode mode, double call_microseconds) {
    return (int)fmax(MIN_CALLS, fmin(MAX_CALLS, round(methods[mode].graph_microseconds / call_microseconds)));
}

int timing_graph_calls(const op_trial *trial, timing_mode mode, double call_microseconds, int64_t l2_bytes) {
    /* A short graph still needs enough copies that each has left L2 when the next replay reads it. */
    const int64_t to_miss_l2 = ceil_div(3 * l2_bytes, max64((int64_t)trial->rotating_bytes, 1));
    const int64_t needed = min64(min64(to_miss_l2, trial->copies), calls_to_fill(TIMING_FULL, call_microseconds));
    return (int)max64(calls_to_fill(mode, call_microseconds), needed);
}

double timing_rest_seconds(const op_trial *trial, int calls, double call_microseconds) {
    const double at_full_load = trial->flops / (trial->computes_in_fp8 ? 2 : 1) / FULL_LOAD_BF16_FLOPS;
    return REST_PER_BUSY_SECOND * calls * fmin(1e-6 * call_microseconds, at_full_load);
}

static void wait_until_rested(const gpu_rig *gpu) {
    const double seconds = gpu->rested_at - clock_seconds();
    if (seconds > 0)
        nanosleep(&(struct timespec){(time_t)seconds, (long)(1e9 * fmod(seconds, 1))}, NULL);
}

/* Waits for the stream, and gives the time between its two events. */
static dg_status elapsed(gpu_rig *gpu, double *microseconds) {
    TRY(gpu_finish(gpu));
    float milliseconds = 0;
    TRY(DRIVER_CALL(&gpu->cuda, cuEventElapsedTime, &milliseconds, gpu->start, gpu->stop));
    *microseconds = 1e3 * milliseconds;
    return DG_OK;
}

/* Times a replay of `graph` or, if that is null, one plain launch. */
static dg_status time_once(gpu_rig *gpu, timing_mode mode, const trial_peer *launcher, const call_graph *graph,
                           double *microseconds) {
    gpu_spin(gpu, methods[mode].spin_microseconds);
    TRY(DRIVER_CALL(&gpu->cuda, cuEventRecord, gpu->start, gpu->stream));
    TRY(graph ? graph_launch(gpu, graph) : launcher->launch(launcher->state, 0));
    TRY(DRIVER_CALL(&gpu->cuda, cuEventRecord, gpu->stop, gpu->stream));
    return elapsed(gpu, microseconds);
}

static dg_status time_graph(op_trial *trial, const trial_peer *launcher, timing_mode mode, int calls,
                            double *microseconds) {
    const timing_method *method = &methods[mode];
    call_graph graph;
    TRY(graph_capture(trial->gpu, launcher, calls, trial->copies, &graph));
    double times[MAX_REPLAYS] = {0};
    dg_status status = DG_OK;
    wait_until_rested(trial->gpu);
    for (int i = 0; i < method->replays && status == DG_OK; ++i)
        status = time_once(trial->gpu, mode, launcher, &graph, &times[i]);
    graph_destroy(trial->gpu, &graph);
    *microseconds = median(times + method->warm_replays, method->replays - method->warm_replays) / calls;
    trial->gpu->rested_at = clock_seconds() + timing_rest_seconds(trial, method->replays * calls, *microseconds);
    return status;
}

dg_status time_peer(op_trial *trial, const trial_peer *peer, timing_mode mode, double *microseconds) {
    const int64_t l2_bytes = trial->gpu->device.l2_bytes;
    if (mode == TIMING_FULL)
        TRY(peer->launch(peer->state, trial->copies - 1));
    TRY(time_once(trial->gpu, mode, peer, NULL, microseconds));
    const int calls = timing_graph_calls(trial, mode, *microseconds, l2_bytes);
    TRY(time_graph(trial, peer, mode, calls, microseconds));
    /* A first launch can be slow enough to give a graph that is much too short. */
    const int better = timing_graph_calls(trial, mode, *microseconds, l2_bytes);
    return better > 2 * calls ? time_graph(trial, peer, mode, better, microseconds) : DG_OK;
}

dg_status time_trial(op_trial *trial, const op_config *config, timing_mode mode, call_time *time) {
    trial_call call = {trial, config};
    const trial_peer launcher = peer_of(&call);
    *time = (call_time){0};
    TRY(trial_fit_workspace(trial, config));
    if (mode == TIMING_FULL) {
        trial->queue.flags &= ~(uint32_t)DG_QUEUE_PDL;
        TRY(time_peer(trial, &launcher, mode, &time->without_pdl));
    }
    trial->queue.flags |= DG_QUEUE_PDL;
    TRY(time_peer(trial, &launcher, mode, &time->with_pdl));
    time->best = mode == TIMING_FULL ? fmin(time->without_pdl, time->with_pdl) : time->with_pdl;
    return DG_OK;
}

/* ---- Brief timings ---- */

/* Of the usual rest: bursts of a millisecond draw too little to reach the power cap. */
#define BRIEF_REST_SHARE 0.3

static size_t filler_bytes(const gpu_rig *gpu) {
    return (size_t)gpu->device.l2_bytes / 4 * 5;
}

dg_status brief_timer_open(op_trial *trial, const op_config *typical, brief_timer *timer) {
    gpu_rig *gpu = trial->gpu;
    *timer = (brief_timer){trial, MIN_CALLS, gpu_alloc(gpu, filler_bytes(gpu))};
    trial->queue.flags |= DG_QUEUE_PDL;
    double microseconds = 0;
    /* The first graph is so short that its launch counts, so a second one is measured where that matters. */
    for (int round = 0; round < 2 && (round == 0 || timer->calls > 4 * MIN_CALLS); round++) {
        TRY(brief_timer_prepare(timer, typical));
        TRY(brief_timer_advance(timer, &microseconds));
        TRY(brief_timer_advance(timer, &microseconds));
        /* Short calls settle only over dozens of launches, so a shorter graph ranks their configs differently. */
        timer->calls = timing_graph_calls(trial, TIMING_QUICK, microseconds, gpu->device.l2_bytes);
    }
    return DG_OK;
}

dg_status brief_timer_prepare(brief_timer *timer, const op_config *config) {
    trial_call call = {timer->trial, config};
    const trial_peer launcher = peer_of(&call);
    TRY(trial_fit_workspace(timer->trial, config));
    return graph_capture(timer->trial->gpu, &launcher, timer->calls, timer->trial->copies, &timer->prepared);
}

/* Evict-first loads would keep finding the weights that another config left in L2, so a read of other memory comes
 * first. The warm replay hides the host's work. */
static dg_status queue_replays(const brief_timer *timer) {
    gpu_rig *gpu = timer->trial->gpu;
    wait_until_rested(gpu);
    gpu_queue_comparison(gpu, timer->filler, NULL, filler_bytes(gpu));
    TRY(graph_launch(gpu, &timer->running));
    TRY(DRIVER_CALL(&gpu->cuda, cuEventRecord, gpu->start, gpu->stream));
    TRY(graph_launch(gpu, &timer->running));
    return DRIVER_CALL(&gpu->cuda, cuEventRecord, gpu->stop, gpu->stream);
}

dg_status brief_timer_advance(brief_timer *timer, double *microseconds) {
    gpu_rig *gpu = timer->trial->gpu;
    call_graph ended = timer->running;
    if (ended.executable) {
        TRY(elapsed(gpu, microseconds));
        *microseconds /= timer->calls;
        gpu->rested_at =
            clock_seconds() + BRIEF_REST_SHARE * timing_rest_seconds(timer->trial, 2 * timer->calls, *microseconds);
    }
    timer->running = timer->prepared;
    timer->prepared = (call_graph){0};
    const dg_status status = timer->running.executable ? queue_replays(timer) : DG_OK;
    graph_destroy(gpu, &ended);
    return status;
}

void brief_timer_close(brief_timer *timer) {
    graph_destroy(timer->trial->gpu, &timer->running);
    graph_destroy(timer->trial->gpu, &timer->prepared);
}
