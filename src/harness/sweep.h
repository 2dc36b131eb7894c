/* A sweep of one call's candidates under a time limit. It looks widely first, then closely at the fastest, and times
 * those again: the least of many single timings is mostly luck. */
#pragma once

#include "harness/configs.h"
#include "harness/workload.h"

/* The `most` of the request for its configs. */
enum { SWEEP_MOST_CONFIGS = 512 };

/* Start with only the first two members set. The list is not empty. */
typedef struct {
    const op_definition *op;
    const config_list *configs;
    /* For each config: the timings that have started and ended, and the sum of those. */
    int started[SWEEP_MOST_CONFIGS], ended[SWEEP_MOST_CONFIGS];
    double sums[SWEEP_MOST_CONFIGS];
    uint64_t kinds[SWEEP_MOST_CONFIGS];
    int timings, repeats;
} sweep;

/* The config to time next, once this share of the time has passed, or -1 at the end. It counts as started. */
int sweep_next(sweep *state, double share);
void sweep_add_time(sweep *state, int config, double microseconds);
/* The mean of a config's times. 0: it has none. */
double sweep_time_of(const sweep *state, int config);

/* Takes about `seconds`, but always times a few configs, and stops once more timings would tell little. */
dg_status sweep_run(sweep *state, op_trial *trial, double seconds);
