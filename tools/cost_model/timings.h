/* Measured times of candidate configs, matched with the candidates that the planner offers today. */
#pragma once

#include "harness/cases.h"

enum { MAX_CANDIDATES = 4096 };

typedef struct {
    op_call call;
    char text[CASE_TEXT_BYTES];
    int count;             /* Of candidates. */
    double *microseconds;  /* For each, in the planner's order. 0: it was not measured. */
    double best, previous; /* The least of those, and the time of an earlier pick of the planner. */
    bool offers_previous;  /* That pick is still a candidate. */
    bool in_benchmark;     /* It is a default case of `dgjit bench`. */
} timed_call;

typedef struct {
    device_info device; /* That they were measured on. */
    timed_call *calls;
    int count;
} timings;

/* Reads the times of the calls in docs/performance/SET.txt from tools/cost_model/SET-times.txt, both under the current
 * folder. Times of configs that are no longer candidates are passed over, and so are calls that have none. */
dg_status timings_read(const char *set, timings *all);
void timings_free(timings *all);

/* The cost of each of the call's candidates. */
void timed_call_costs(const timings *all, const timed_call *timed, double *costs);

typedef struct {
    double loss;   /* 0.02: it takes 2% longer than the best measured candidate. */
    bool measured; /* If not, `loss` is that of the cheapest that was, with other hints to L2 if there is one. */
} pick_result;

pick_result timed_call_pick(const timings *all, const timed_call *timed);

typedef enum {
    FAMILY_DENSE,
    FAMILY_REDUCED,
    FAMILY_MASKED,
    FAMILY_CONTIGUOUS,
    FAMILY_MXFP4,
    FAMILY_PACKED,
    FAMILY_MEGA_MOE,
    FAMILY_COUNT
} call_family;

/* The losses of one family's picks. Start from {0}. */
typedef struct {
    int calls, unmeasured, beyond_tenth;
    double sum, worst;
    const timed_call *worst_call;
} family_losses;

void add_loss(family_losses losses[FAMILY_COUNT], const timed_call *timed, pick_result pick);
/* A line for each family, and one for all. */
void print_losses(const char *title, const family_losses losses[FAMILY_COUNT]);
