/* Measured times of candidate configs, matched with the candidates that the planner offers today. */
#pragma once

#include "harness/cases.h"

typedef struct {
    op_call call;
    char text[CASE_TEXT_BYTES];
    int count;             /* Of candidates. */
    double *microseconds;  /* For each, in the planner's order. 0: it was not measured. */
    double best, previous; /* The least of those, and the time of an earlier pick of the planner. */
    bool in_benchmark;     /* It is a default case of `dgjit bench`. */
} timed_call;

typedef struct {
    device_info device; /* That they were measured on. */
    timed_call *calls;
    int count;
} timings;

/* Reads the times of the calls in docs/performance/SET.txt from tools/cost_model/SET-times.txt, both under the current
 * folder. Times of configs that are no longer candidates are passed over. It fails if a call is left with none. */
dg_status timings_read(const char *set, timings *all);
void timings_free(timings *all);

/* The cost of each of the call's candidates. */
void timed_call_costs(const timings *all, const timed_call *timed, double *costs);

typedef struct {
    double loss;   /* 0.02: it takes 2% longer than the best measured candidate. */
    bool measured; /* If not, `loss` is that of the cheapest candidate that was. */
} pick_result;

pick_result timed_call_pick(const timings *all, const timed_call *timed);
