/* GPU time of a call, from replays of a CUDA graph. docs/benchmarking.md describes the method. */
#pragma once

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

/* How many calls of `call_microseconds` each go into one graph. */
int timing_graph_calls(const op_trial *trial, timing_mode mode, double call_microseconds, int64_t l2_bytes);
/* How long the GPU idles after `calls` timed calls. */
double timing_rest_seconds(const op_trial *trial, int calls, double call_microseconds);
/* Sorts the values. */
double median(double *values, int count);
