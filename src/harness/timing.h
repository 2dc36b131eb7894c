/* GPU time of a call, from replays of a CUDA graph. docs/benchmarking.md describes the method. */
#pragma once

#include "harness/graph.h"
#include "harness/workload.h"

typedef enum { TIMING_FULL, TIMING_QUICK } timing_mode;

/* Microseconds for one call. */
typedef struct {
    double best, with_pdl;
    double without_pdl; /* 0 under TIMING_QUICK. */
} call_time;

/* `config` is null for the planner's pick. */
dg_status time_trial(op_trial *trial, const op_config *config, timing_mode mode, call_time *time);
dg_status time_peer(op_trial *trial, const trial_peer *peer, timing_mode mode, double *microseconds);

/* Times many configs of one call, with PDL, in about a millisecond each. All have graphs of one length, so that their
 * times compare well. The GPU replays one while the host captures the next. */
typedef struct {
    op_trial *trial;
    int calls;
    void *filler; /* Of L2. */
    call_graph running, prepared;
} brief_timer;

/* `typical` sets the length. The timer must be closed, even after a failure. */
dg_status brief_timer_open(op_trial *trial, const op_config *typical, brief_timer *timer);
dg_status brief_timer_prepare(brief_timer *timer, const op_config *config);
/* Gives the time of a call of the running graph, if there is one, and starts any prepared one. */
dg_status brief_timer_advance(brief_timer *timer, double *microseconds);
void brief_timer_close(brief_timer *timer);

/* How many calls of `call_microseconds` each go into one graph. */
int timing_graph_calls(const op_trial *trial, timing_mode mode, double call_microseconds, int64_t l2_bytes);
/* How long the GPU idles after `calls` timed calls. */
double timing_rest_seconds(const op_trial *trial, int calls, double call_microseconds);
/* Sorts the values. */
double median(double *values, int count);
